"""The points of a sweep: every combination of its values, except that the keys in `zip` advance together."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from harness.config.overrides import Axis
from harness.errors import InputError
from harness.settings.keys import GROUPS, LIST_KEYS
from harness.settings.other_tools import our_key
from harness.settings.validation import how_to_sweep
from harness.wording import counted, listed, nearest

ZIP = "zip"

Point = dict[str, Any]


def points(axes: Mapping[str, Axis]) -> Iterator[Point]:
    for parts in itertools.product(*_dimensions(axes)):
        yield {key: value for part in parts for key, value in part.items()}


def point_count(axes: Mapping[str, Axis]) -> int:
    return math.prod(map(len, _dimensions(axes)))


def _dimensions(axes: Mapping[str, Axis]) -> list[list[Point]]:
    """Groups come first, and so change slowest. Zipped keys are one dimension, at the place of the first of them."""
    zipped = _zipped(axes)
    members: dict[str | None, list[str]] = {}
    for key in sorted(axes, key=lambda key: key not in GROUPS):
        members.setdefault(None if key in zipped else key, []).append(key)
    return [
        [dict(zip(keys, values, strict=True)) for values in zip(*(axes[key].values for key in keys), strict=False)]
        for keys in members.values()
    ]


def _named(axes: Mapping[str, Axis]) -> list[str]:
    names, *others = axes[ZIP].values if ZIP in axes else [None]
    if names in (None, []) and not others:
        return []
    if others or not (isinstance(names, list) and len(names) > 1 and all(isinstance(name, str) for name in names)):
        raise InputError("zip takes one list of two or more swept keys, as in 'zip=[cache.budget,cache.interval]'.")
    return list(map(our_key, names))


def _zipped(axes: Mapping[str, Axis]) -> list[str]:
    return [key for key in _named(axes) if key in axes and len(axes[key].values) > 1]


def check_zip(axes: Mapping[str, Axis], swept_by_any: Collection[str], searching: bool) -> list[str]:
    """Refuses a `zip` that cannot apply, and returns its warnings. A key whose sweep was overridden only leaves it."""
    named = _named(axes)
    for key in named:
        if named.count(key) > 1:
            raise InputError(f"zip names {key} twice.")
        if key not in swept_by_any:
            meant = None if key in axes else nearest(key, swept_by_any)
            advice = f"Did you mean {meant}?" if meant else "Give it several values, or take it out of zip."
            of_list = how_to_sweep(key, axes[key].values[0]) if key in axes and key not in LIST_KEYS else ""
            raise InputError(f"zip names {key}, which is not swept. {of_list or advice}")
    zipped = _zipped(axes)
    if searching and len(zipped) > 1:
        raise InputError(
            f"A search picks each key's value by itself, so it cannot zip {listed(zipped)}. "
            f"Set 'zip=[]', and to tie one key to another type '{zipped[1]}=${{{zipped[0]}}}'."
        )
    if len({len(axes[key].values) for key in zipped}) > 1:
        lengths = listed([f"{key} has {counted(len(axes[key].values), 'value')}" for key in zipped])
        raise InputError(f"zip needs lists of one length, but {lengths}. Give them equally many, or set 'zip=[]'.")
    fixed = [key for key in named if key not in zipped]
    if fixed and zipped:
        return [f"Warning: {key} is not swept here, so its one value goes with each {zipped[0]}." for key in fixed]
    return []
