"""Finds and replaces the `_target_`s that lie at any depth of a run's settings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.files.user_code import is_user_code
from harness.schema import nested


def targets_in(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Yields each `_target_` in `value`, with the key of the mapping that holds it. A list's items go by number."""
    if isinstance(value, Mapping):
        if isinstance(value.get("_target_"), str):
            yield key, value["_target_"]
        for name, item in value.items():
            yield from targets_in(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        yield from targets_in(dict(enumerate(value)), key)


def retargeted(value: Any, key: str, change: Callable[[str, str], str]) -> Any:
    """Copies `value`, with `change(key, target)` in place of each `_target_`."""
    if isinstance(value, list | tuple):
        items = [retargeted(item, f"{key}.{number}", change) for number, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Mapping):
        return value
    copied = {name: retargeted(item, f"{key}.{name}", change) for name, item in value.items()}
    if isinstance(value.get("_target_"), str):
        copied["_target_"] = change(key, value["_target_"])
    return copied


def plugin_targets(values: Mapping[str, Any]) -> dict[str, str]:
    """Finds the plug-ins among dotted keys: the strategy, the classes inside it, and the logits processors."""
    cache = nested({key: value for key, value in values.items() if key.startswith("cache.")}).get("cache")
    targets = dict(targets_in(cache, "cache"))
    for name, target in values.items():
        key, _, leaf = name.rpartition(".")
        if key.rpartition(".")[0] == "sampling.processors" and leaf == "_target_" and isinstance(target, str):
            targets[key] = target
    return {key: target for key, target in targets.items() if is_user_code(target)}
