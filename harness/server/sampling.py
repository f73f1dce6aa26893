"""Turns the sampling settings into a request's fields, and refuses those that the server would drop."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

from harness.errors import InputError
from harness.records import TurnKey
from harness.server.dialects import DIALECTS
from harness.settings import SamplingSettings
from harness.settings.keys import unread_keys
from harness.wording import listed

_NEUTRAL = SamplingSettings()
# Every server takes the first two, and the harness applies the third by itself.
_APPLIED_APART = ("max_new_tokens", "stop", "samples")


def _in_use(sampling: SamplingSettings) -> dict[str, Any]:
    """Gives the values that can change an answer."""
    unread = unread_keys(sampling)
    return {
        name: value
        for name, value in sampling
        if value != getattr(_NEUTRAL, name) and name not in _APPLIED_APART and f"sampling.{name}" not in unread
    }


def require_taken(sampling: SamplingSettings, server: str) -> None:
    dialect = DIALECTS[server]
    if sampling.from_checkpoint:
        raise InputError("sampling=checkpoint reads the model's files, and a server shows none. Set the keys yourself.")
    for name, value in _in_use(sampling).items():
        if name not in dialect.fields:
            takers = [other for other in DIALECTS if name in DIALECTS[other].fields]
            where = f"model.server={listed(takers, 'or')}, or a local model" if takers else "a local model"
            raise InputError(
                f"sampling.{name} cannot be applied by model.server={server}, which would drop it. "
                f"Leave it out, or use {where}."
            )
        low, high = dialect.ranges.get(name, (-math.inf, math.inf))
        if isinstance(value, float | int) and not low <= value <= high:
            span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise InputError(f"sampling.{name}={value:g} is out of range for model.server={server}: it must be {span}.")


def differences(sampling: SamplingSettings, server: str) -> Iterator[str]:
    """Describes where the server will treat these settings otherwise than the engine."""
    in_use = _in_use(sampling)
    for keys, difference in DIALECTS[server].differences:
        if all(key in in_use for key in keys):
            yield f"Warning: model.server={server} {difference}."


def sampling_fields(sampling: SamplingSettings, server: str) -> dict[str, Any]:
    """Gives every value that the server takes. One that is left out would get the server's own default."""
    dialect = DIALECTS[server]
    values = dict(_NEUTRAL) | _in_use(sampling)
    values["suppress_tokens"] = dict.fromkeys(map(str, sampling.suppress_tokens), dialect.ban)
    fields = {}
    for name, field in dialect.fields.items():
        if values[name] != {}:
            fields[field] = values[name] or dialect.off.get(name, values[name])
    return fields | dict(dialect.fixed)


def turn_seed(seed: int, key: TurnKey) -> int:
    """Gives each turn and sample a seed of its own, in the 31 bits that every server takes."""
    digest = hashlib.sha256(json.dumps([seed, *key]).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
