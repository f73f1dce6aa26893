"""The shapes in which `sampling.processors` may be written."""

import re
from collections.abc import Mapping
from typing import Any

PROCESSORS = "sampling.processors."
_SHAPE = "each processor is a class's name, such as my_module.MySampler, or a mapping with a _target_"


def by_name(value: object) -> object:
    """Names the entries of a list by their place in it, so that a dotted key can reach their arguments."""
    if value is None:
        return {}
    if isinstance(value, str) or (isinstance(value, Mapping) and "_target_" in value):
        value = [value]
    if isinstance(value, list | tuple):
        value = {str(index): entry for index, entry in enumerate(value)}
    if not isinstance(value, Mapping):
        return value
    return {str(name): {"_target_": entry} if isinstance(entry, str) else entry for name, entry in value.items()}


def processor_entries(value: object) -> dict[str, dict[str, Any]]:
    """Gives the processors in their order. One that is null, or whose `_target_` is, is left out."""
    named = by_name(value)
    if not isinstance(named, dict):
        raise ValueError(_SHAPE)
    entries = {}
    for name, entry in named.items():
        if entry is None or (isinstance(entry, Mapping) and entry.get("_target_", "") is None):
            continue
        if not isinstance(entry, Mapping) or not isinstance(entry.get("_target_"), str):
            raise ValueError(f"the processor {name} has no _target_; {_SHAPE}")
        if not re.fullmatch(r"\w+", name):
            raise ValueError(f"{name} cannot name a processor; use letters, digits and _")
        entries[name] = dict(entry)
    return entries
