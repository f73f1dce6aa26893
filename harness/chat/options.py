"""The settings of one call, laid over those that the model was configured with."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from harness.errors import InputError
from harness.planning.unread_keys import unread_warnings
from harness.settings import ResolvedSettings, SamplingSettings, Settings
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.sampling import CallOptions
from harness.settings.validation import validated
from harness.wording import suggest

_LENGTH_LIMITS = ("max_new_tokens", "max_length")


class UnknownKeywordError(InputError, TypeError):
    """A TypeError too, as for any function."""


def with_options(settings: ResolvedSettings, options: Mapping[str, Any]) -> ResolvedSettings:
    if "history" in options:
        raise UnknownKeywordError("A session takes no history: it keeps its own.")
    for name in options:
        if name not in CallOptions.__annotations__:
            raise UnknownKeywordError(
                f"There is no setting {name} for a call. {suggest(name, CallOptions.__annotations__)}"
            )
    given = {name: _plain(value) for name, value in options.items() if value is not None}
    do_sample = given.pop("do_sample", None)
    seed = given.pop("seed", settings.seed)
    if not isinstance(do_sample, bool | None):
        raise InputError(f"do_sample={do_sample!r} is not valid: it must be true or false.")

    values = settings.sampling.model_dump()
    if given.keys() & _LENGTH_LIMITS:
        values |= dict.fromkeys(_LENGTH_LIMITS)
    if do_sample and not values["temperature"]:
        values["temperature"] = 1.0
    sampling = validated(SamplingSettings, values | given, "sampling")
    if isinstance(sampling.temperature, str):
        raise InputError(f"temperature={sampling.temperature!r} is not valid in a chat: it must be a number.")
    if do_sample is False:
        sampling = sampling.model_copy(update={"temperature": 0.0})
    return validated(ResolvedSettings, dict(settings) | {"sampling": sampling, "seed": seed})


def option_warnings(settings: Settings, options: Mapping[str, Any]) -> Iterator[str]:
    """Warns of the options that have no effect. They must already be applied to `settings`."""
    if options.get("do_sample") is False and options.get("temperature"):
        yield "Warning: do_sample=False makes the answer greedy, whatever the temperature."
    if options.get("do_sample") and not settings.sampling.temperature:
        yield "Warning: temperature=0 makes the answer greedy, although do_sample=True."
    values = {name if name == "seed" else f"sampling.{name}": value for name, value in options.items()}
    unread = [key for key in unread_keys(settings.sampling) if values.get(key) not in (None, DEFAULTS[key])]
    yield from unread_warnings(unread)


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
