"""Converts between nested settings and dotted keys."""

import copy
from collections.abc import Mapping
from typing import Any

from harness.schema import Tree


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"cache": {"budget": 64}}` into `{"cache.budget": 64}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in dotted(value).items()}
        else:
            flat[key] = value
    return flat


def nested(values: Mapping[str, Any], tree: Tree | None = None) -> Tree:
    """Lays dotted keys into `tree`, or into a new one."""
    tree = {} if tree is None else tree
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[leaf] = copy.deepcopy(value)
    return tree


def group_of(values: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Picks one group's keys from dotted ones, and drops their prefix."""
    prefix = f"{group}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
