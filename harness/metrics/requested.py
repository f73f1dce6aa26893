"""The metrics that a user asks for by the key `metrics`."""

import hashlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.metrics.answer import Answer
from harness.metrics.builtin import BUILT_IN, Kind
from harness.metrics.samples import is_sample_metric
from harness.user_code import cause_of, exit_as_failure, import_target, is_user_code, watch_module
from harness.wording import suggest

ACCURACY = "accuracy"
BUILT_IN_NAMES = (ACCURACY, *BUILT_IN)
_SHAPE = "each metric is a name, such as chrf or my_module.my_function, or a mapping with a _target_"


@dataclass(frozen=True)
class RequestedMetric:
    name: str
    source: Mapping[str, Any]  # its _target_ and arguments
    measure: Callable[[Answer], object] | None  # None for one that is built in
    code_sha256: str | None = None  # of the file that defines it, where there is one
    kind: Kind | None = None  # as the user declared it


def metric_entries(value: object) -> tuple[dict[str, Any], ...]:
    """Gives each metric as a mapping with `name` and `_target_`, from one metric, a list, or a mapping by name."""
    if isinstance(value, Mapping) and "_target_" not in value:
        entries = [_entry(item) | {"name": name} for name, item in value.items()]
    elif isinstance(value, list | tuple):
        entries = list(map(_entry, value))
    else:
        entries = [] if value is None else [_entry(value)]
    names = [entry["name"] for entry in entries]
    for entry in entries:
        name = entry["name"]
        target = entry["_target_"]
        if isinstance(target, str) and not is_user_code(target):
            if target not in BUILT_IN_NAMES and not is_sample_metric(target):
                raise ValueError(
                    f"there is no metric {target}. {suggest(target, BUILT_IN_NAMES)} Name your own as module.name"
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
    full_name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return {"name": re.split("[.:]", full_name)[-1]} | entry


def load_metrics(entries: Sequence[Mapping[str, Any]]) -> list[RequestedMetric]:
    """Imports the user's code."""
    return list(map(_load, entries))


def _load(entry: Mapping[str, Any]) -> RequestedMetric:
    name = entry["name"]
    target = entry["_target_"]
    arguments = {key: value for key, value in entry.items() if key not in ("name", "_target_")}
    source = {"_target_": target if isinstance(target, str) else repr(target), **arguments}
    if isinstance(target, str) and not is_user_code(target):
        return RequestedMetric(name, source, None)
    found = import_target("metrics", target) if isinstance(target, str) else target
    watch_module(getattr(found, "__module__", None) or "")
    try:
        with exit_as_failure():
            measure: Any = found(**arguments) if inspect.isclass(found) else partial(found, **arguments)
        with suppress(ValueError):  # some callables have no signature
            inspect.signature(measure).bind(Answer(""))
    except Exception as error:  # a class runs the user's code
        raise InputError(
            f"The metric {source['_target_']} cannot be called with an answer: {cause_of(error)}\n"
            "Write `def my_metric(answer): ...`, or a class whose objects are called so."
        ) from error
    kind = getattr(measure if inspect.isclass(found) else found, "kind", None)
    return RequestedMetric(name, source, measure, _file_sha256(found), kind if isinstance(kind, Kind) else None)


def _file_sha256(definition: Any) -> str | None:
    """Hashes the file that defines a metric. One that changed while this process ran may not be the code that runs."""
    with suppress(OSError, TypeError):
        file = Path(inspect.getfile(inspect.unwrap(definition)))
        content = file.read_bytes()
        if max(file.stat().st_mtime, file.stat().st_ctime) < _process_start():
            return hashlib.sha256(content).hexdigest()
    return None


def _process_start() -> float:
    import psutil  # here, so that reading a config does not wait for it

    return psutil.Process().create_time()
