"""Reads the fields of a benchmark's record, and names those that every benchmark adds to a prompt's `meta`."""

from collections.abc import Collection, Mapping
from typing import Any

from harness.errors import InputError
from harness.metrics.benchmarks import BENCHMARK

TASK = "task"


class RecordFields:
    """A record that must be laid out as its benchmark's are."""

    def __init__(self, fields: Mapping[str, Any], benchmark: str) -> None:
        self._fields = fields
        self._benchmark = benchmark

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def text(self, name: str, default: str | None = None) -> str:
        value = self._fields[name] if name in self else default
        if not isinstance(value, str):
            raise self._error(name, "text")
        return value

    def texts(self, name: str) -> tuple[str, ...]:
        value = self._fields.get(name)
        items = value if isinstance(value, list) else [value]
        if not items or not all(type(item) in (str, int) for item in items):
            raise self._error(name, "a list of one or more texts")
        return tuple(map(str, items))

    def count(self, name: str, default: int) -> int:
        value = self._fields[name] if name in self else default
        if type(value) is not int or value < 1:
            raise self._error(name, "a whole number above 0")
        return value

    def meta(self, task: str, read: Collection[str]) -> dict[str, Any]:
        others = {name: value for name, value in self._fields.items() if name not in (*read, BENCHMARK, TASK)}
        return {BENCHMARK: self._benchmark, TASK: task, **others}

    def _error(self, name: str, expected: str) -> InputError:
        if name in self:
            return InputError(f"{name} must be {expected}.")
        return InputError(f"it has no {name}, which prompts={self._benchmark} needs.")
