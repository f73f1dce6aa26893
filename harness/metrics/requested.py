"""The metrics that the key `metrics` asks for, and those of all a turn's samples: pass@k and the majority vote."""

import hashlib
import inspect
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from harness.errors import InputError
from harness.files.user_code import (
    cause_of,
    copy_behind,
    exit_as_failure,
    files_read,
    import_target,
    is_user_code,
    plain_target,
    watch_module,
)
from harness.files.user_sources import Code, find_sources, is_installed, process_start
from harness.metrics.answer import Answer
from harness.metrics.builtin import BUILT_IN, Kind
from harness.metrics.marks import Mark, same_answer
from harness.wording import suggest

MAJORITY = "majority_accuracy"

ACCURACY = "accuracy"
ANSWERED = "answered"
BUILT_IN_NAMES = (ACCURACY, ANSWERED, *BUILT_IN)
_SHAPE = "each metric is a name, such as chrf or my_module.my_function, or a mapping with a _target_"


@dataclass(frozen=True)
class RequestedMetric:
    name: str
    source: Mapping[str, Any]  # its _target_ and arguments
    measure: Callable[[Answer], object] | None  # None for one that is built in
    code: Code | None = None  # None where it has no file, as in a notebook
    kind: Kind | None = None  # as the user declared it
    module: str = ""  # under which it runs
    checked_runs: set[Path] = field(default_factory=set)  # those whose saved scores are known to be its own

    @property
    def data_files(self) -> dict[str, str]:
        """The hash of each file that its code has read so far."""
        return files_read(self.module)


def metric_entries(value: object) -> tuple[dict[str, Any], ...]:
    """Makes each metric a mapping with `name` and `_target_`, from one metric, a list, or a mapping by name."""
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


def load_metrics(entries: Sequence[Mapping[str, Any]]) -> list[RequestedMetric]:
    """Imports the user's code."""
    return list(map(_load, entries))


def sample_metric_names(samples: int) -> list[str]:
    return [*(f"pass_at_{k}" for k in _sizes(samples)), MAJORITY] if samples > 1 else []


def is_sample_metric(name: str) -> bool:
    return name == MAJORITY or bool(re.fullmatch(r"pass_at_[1-9]\d*", name))


def sample_metrics(marks: Sequence[Mark], samples: int) -> dict[str, float]:
    """`marks` are one turn's. They may be fewer than `samples`, in an unfinished run or where some overflowed."""
    right = sum(bool(mark.correct) for mark in marks)
    values = {f"pass_at_{k}": pass_at(k, right, len(marks)) for k in _sizes(samples) if k <= len(marks)}
    if len(marks) == samples:
        values[MAJORITY] = majority(marks)
    return values


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples hold a right one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def majority(marks: Sequence[Mark]) -> float:
    """Marks the commonest answer. A tie gets the mean of the tied answers' marks, as a random pick would on average."""
    votes: dict[Mark, int] = {}
    for mark in marks:
        if mark.extracted is not None:
            # 30 equals both 30 hours and 30 minutes, of which only one may be right.
            alike = (other for other in votes if other.correct == mark.correct)
            same = (other for other in alike if same_answer(mark.kind, str(other.extracted), mark.extracted))
            first = next(same, mark)
            votes[first] = votes.get(first, 0) + 1
    most = max(votes.values(), default=0)
    return fmean([bool(mark.correct) for mark, count in votes.items() if count == most] or [0])


def _sizes(samples: int) -> list[int]:
    return sorted({*(2**power for power in range(samples.bit_length())), samples})


def _entry(item: object) -> dict[str, Any]:
    entry = dict(item) if isinstance(item, Mapping) else {"_target_": item}
    target = entry.get("_target_")
    if not isinstance(target, str) and not callable(target):
        raise ValueError(_SHAPE)
    full_name = target if isinstance(target, str) else getattr(target, "__name__", type(target).__name__)
    return {"name": re.split("[.:]", full_name)[-1]} | entry


def _load(entry: Mapping[str, Any]) -> RequestedMetric:
    name = entry["name"]
    target = _importable_name(entry["_target_"])
    arguments = {key: value for key, value in entry.items() if key not in ("name", "_target_")}
    is_named = isinstance(target, str)
    source = {"_target_": plain_target(target) if is_named else repr(target), **arguments}
    if is_named and not is_user_code(target):
        return RequestedMetric(name, source, None)
    found = import_target("metrics", target) if is_named else target
    module = getattr(found, "__module__", None) or ""
    watch_module(module)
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
    kind = kind if isinstance(kind, Kind) else None
    code = (copy_behind(target) or find_sources(target)) if is_named else None
    return RequestedMetric(name, source, measure, code or _installed_code(found), kind, target if is_named else module)


def _importable_name(target: Any) -> Any:
    """Names a module's function or class, so that its source can be saved. Anything else stays as it is."""
    module = sys.modules.get(getattr(target, "__module__", None) or "")
    name = getattr(target, "__name__", "")
    if module is None or module.__name__ == "__main__" or getattr(module, name, None) is not target:
        return target
    full_name = f"{module.__name__}.{name}"
    return full_name if is_user_code(full_name) and find_sources(full_name) else target


def _installed_code(definition: Any) -> Code | None:
    """Hashes the file of a metric from an installed package. One that changed while this process ran may not run."""
    with suppress(OSError, TypeError):
        file = Path(inspect.getfile(inspect.unwrap(definition)))
        content = file.read_bytes()
        if is_installed(file) and max(file.stat().st_mtime, file.stat().st_ctime) < process_start():
            return Code(hashlib.sha256(content).hexdigest())
    return None
