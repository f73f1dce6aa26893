"""Computes a run's id from the settings that make it what it is.

The id is its `token_identity`. Where several runs in a folder share that, the planner gives them their `variant_id`.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from harness.files.text import text_sha256
from harness.settings.keys import CLASS_LATER_DEFAULTS, LATER_DEFAULTS, NO_EFFECT_KEYS, VARIANT_KEYS
from harness.settings.sampling import PROCESSORS

# A variant's id hashes these keys in this order. Any other key of VARIANT_KEYS follows them, sorted by name.
_FIRST_VARIANT_KEYS = (
    "runner.batch_size",
    "runner.chunk_size",
    "model.device",
    "cache.name",
    "model.name",
    "model.adapters",
    "model.attention",
    "model.num_gpus",
    "model.max_gpu_memory",
    "model.cpu_offloading",
    "model.max_cpu_memory",
    "model.kernels",
    "model.trust_remote_code",
)
_VARIANT_ORDER = (*_FIRST_VARIANT_KEYS, *sorted(set(VARIANT_KEYS) - set(_FIRST_VARIANT_KEYS)))


def token_identity(
    effective: Mapping[str, Any],
    prompts_sha256: str,
    template_source: str | None,
    code_hashes: Mapping[str, str] | None = None,
    keys_outside_id: Collection[str] = (),
) -> str:
    """Gives a hash that is equal for runs that must give the same tokens. It is a run's usual id."""
    left_out = {*VARIANT_KEYS, *NO_EFFECT_KEYS, *keys_outside_id, "model.sha256"}
    class_defaults = CLASS_LATER_DEFAULTS.get(effective.get("cache._target_", ""), {})
    left_out.update(key for key, default in class_defaults.items() if effective.get(key) == default)
    deciding = {key: value for key, value in effective.items() if key not in left_out and _is_hashed(key, value)}
    deciding["model.name"] = effective.get("model.sha256") or effective["model.name"]
    processors = [key for key in effective if key.startswith(PROCESSORS) and key.endswith("._target_")]
    if processors:  # their order matters, and the hash sorts its keys
        deciding[PROCESSORS] = processors
    if code_hashes:
        deciding["code"] = dict(code_hashes)
    return _short_hash([deciding, prompts_sha256, template_source])


def variant_id(identity: str, effective: Mapping[str, Any]) -> str:
    """Gives the id of a run among others with the same tokens, as in a sweep that times several batch sizes."""
    keys = [key for key in _VARIANT_ORDER if key in effective and _is_hashed(key, effective[key])]
    # A later key is left out at its default, so its place does not identify it. It is hashed with its name.
    values = [[key, effective[key]] if key in LATER_DEFAULTS else effective[key] for key in keys]
    return _short_hash([identity, values])


def batch_identity(effective: Mapping[str, Any], prompts_sha256: str, template_source: str | None) -> str:
    """Gives a hash that is equal for runs that differ only in sampling or seed, and so can share batches."""
    rest = {key: value for key, value in effective.items() if key != "seed" and not key.startswith("sampling.")}
    return variant_id(token_identity(rest, prompts_sha256, template_source), effective)


def _is_hashed(key: str, value: object) -> bool:
    return key not in LATER_DEFAULTS or value != LATER_DEFAULTS[key]


def _short_hash(value: object) -> str:
    return text_sha256(json.dumps(value, sort_keys=True))[:12]
