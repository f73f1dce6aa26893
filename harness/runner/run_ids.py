"""Computes a run's id from the settings that make it what it is.

The id is its `token_identity`. Where several runs in a folder share that, the planner gives them their `variant_id`.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from harness.cache import Strategy
from harness.files.text import text_sha256
from harness.files.user_code import is_user_code
from harness.settings.keys import NO_EFFECT_KEYS, VARIANT_KEYS
from harness.settings.sampling import PROCESSORS
from harness.store.migration import FIRST_KEYS, FIRST_VARIANT_KEYS, LATER_DEFAULTS, later_defaults

_VARIANT_ORDER = (*FIRST_VARIANT_KEYS, *sorted(set(VARIANT_KEYS) - set(FIRST_VARIANT_KEYS)))


def token_identity(
    by_key: Mapping[str, Any],
    prompts_sha256: str,
    template_source: str | None,
    code_hashes: Mapping[str, str] | None = None,
    inherited_keys: Collection[str] = (),
) -> str:
    """A hash that is equal for runs that must give the same tokens. It is a run's usual id."""
    left_out = {*VARIANT_KEYS, *NO_EFFECT_KEYS, *inherited_keys, "model.sha256"}
    deciding = {key: value for key, value in _hashed(by_key).items() if key not in left_out}
    deciding["model.name"] = by_key.get("model.sha256") or by_key["model.name"]
    processors = [key for key in by_key if key.startswith(PROCESSORS) and key.endswith("._target_")]
    if processors:  # their order matters, and the hash sorts its keys
        deciding[PROCESSORS] = processors
    if code_hashes:
        deciding["code"] = dict(code_hashes)
    return _short_hash([deciding, prompts_sha256, template_source])


def variant_id(identity: str, by_key: Mapping[str, Any]) -> str:
    """The id of a run among others with the same tokens, as in a sweep that times several batch sizes."""
    hashed = _hashed(by_key)
    # A later key is left out at its default, so its place does not identify it. It is hashed with its name.
    values = [hashed[key] if key in FIRST_KEYS else [key, hashed[key]] for key in _VARIANT_ORDER if key in hashed]
    return _short_hash([identity, values])


def keys_outside_id(strategy: Strategy) -> list[str]:
    """The later keys that a user's class inherits and leaves at their default. Only the class can tell which."""
    if not is_user_code(strategy.target()):
        return []
    inherited = (name for name in type(strategy).model_fields if strategy.has_built_in(name))
    unchanged = (
        f"cache.{name}" for name in inherited if getattr(strategy, name) == type(strategy).model_fields[name].default
    )
    return [key for key in unchanged if key not in FIRST_KEYS and key not in LATER_DEFAULTS]


def _hashed(by_key: Mapping[str, Any]) -> dict[str, Any]:
    defaults = later_defaults(by_key)
    return {key: value for key, value in by_key.items() if key not in defaults or value != defaults[key]}


def _short_hash(value: object) -> str:
    return text_sha256(json.dumps(value, sort_keys=True))[:12]
