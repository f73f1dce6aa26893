"""The metrics that a user asks for by the key `metrics`."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.errors import InputError, cause_of, suggest
from harness.metrics.answer import Answer
from harness.metrics.builtin import BUILT_IN
from harness.user_code import import_target, is_outside

ACCURACY = "accuracy"
OWN_NAMES = (ACCURACY, *BUILT_IN)
_SHAPE = "each metric is a name, such as chrf or my_module.my_function, or a mapping with a _target_"


@dataclass(frozen=True)
class AskedMetric:
    name: str
    source: Mapping[str, Any]  # its _target_ and arguments
    measure: Callable[[Answer], object] | None  # None for one that is built in


def metric_entries(value: object) -> tuple[dict[str, Any], ...]:
    """Each metric as a mapping with `name` and `_target_`, from one metric, a list, or a mapping by name."""
    if isinstance(value, Mapping) and "_target_" not in value:
        entries = [_entry(item) | {"name": name} for name, item in value.items()]
    else:
        entries = list(map(_entry, () if value is None else value if isinstance(value, list | tuple) else [value]))
    names = [entry["name"] for entry in entries]
    for entry in entries:
        name, target = entry["name"], entry["_target_"]
        if isinstance(target, str) and not is_outside(target):
            if target not in OWN_NAMES:
                raise ValueError(
                    f"there is no metric {target}. {suggest(target, OWN_NAMES)} Name your own as module.name"
                )
            if entry != {"name": target, "_target_": target}:
                raise ValueError(f"{target} takes no other name, and no arguments")
        elif not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name):
            raise ValueError(f"{name} cannot name a column; give the metric a `name` of letters, digits and _")
        if names.count(name) > 1:
            raise ValueError(f"two metrics are called {name}; give one another `name`")
    return tuple(entries)


def _entry(item: object) -> dict[str, Any]:
    entry = dict(item) if isinstance(item, Mapping) else {"_target_": item}
    target = entry.get("_target_")
    if not isinstance(target, str) and not callable(target):
        raise ValueError(_SHAPE)
    own_name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return {"name": re.split("[.:]", own_name)[-1]} | entry


def load_metrics(entries: Sequence[Mapping[str, Any]]) -> list[AskedMetric]:
    """Imports the user's code."""
    return list(map(_load, entries))


def _load(entry: Mapping[str, Any]) -> AskedMetric:
    name, target = entry["name"], entry["_target_"]
    arguments = {key: value for key, value in entry.items() if key not in ("name", "_target_")}
    source = {"_target_": target if isinstance(target, str) else repr(target), **arguments}
    if isinstance(target, str) and not is_outside(target):
        return AskedMetric(name, source, None)
    found = import_target("metrics", target) if isinstance(target, str) else target
    try:
        measure: Any = found(**arguments) if inspect.isclass(found) else partial(found, **arguments)
        with suppress(ValueError):  # some callables have no signature
            inspect.signature(measure).bind(Answer(""))
    except Exception as error:  # a class runs the user's code
        raise InputError(
            f"The metric {source['_target_']} cannot be called with an answer: {cause_of(error)}\n"
            "Write `def my_metric(answer): ...`, or a class whose objects are called so."
        ) from error
    return AskedMetric(name, source, measure)
