"""Finds the plug-ins in a run's settings: a user's cache strategy, and its logits processors."""

from collections.abc import Mapping
from typing import Any

from harness.files.user_code import is_user_code


def plugin_targets(values: Mapping[str, Any]) -> dict[str, str]:
    """Gives each plug-in's `_target_` by its key, `cache` or `sampling.processors.NAME`. It takes dotted keys."""
    targets = {}
    for name, target in values.items():
        key, _, leaf = name.rpartition(".")
        is_plugin = key == "cache" or key.rpartition(".")[0] == "sampling.processors"
        if is_plugin and leaf == "_target_" and isinstance(target, str) and is_user_code(target):
            targets[key] = target
    return targets
