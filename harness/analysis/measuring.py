"""Applies functions to runs' turns. One that raises loses only its own value, and a long prompt is read once."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from harness.content import Text
from harness.files.user_code import cause_of, exit_as_failure
from harness.store.contexts import ContextError, MissingContextError
from harness.store.saved_run import SavedRun

_Value = TypeVar("_Value")


class Measuring(Generic[_Value]):
    """One function's values for some of a run's turns, by their index. `measure_all` fills them in."""

    def __init__(self, run: SavedRun, indices: Iterable[int], measure: Callable[[int], _Value]) -> None:
        self.run = run
        self.indices = indices
        self._measure = measure
        self._values: dict[int, _Value] = {}
        self._causes: dict[int, str] = {}
        self._missing: MissingContextError | None = None

    @property
    def values(self) -> dict[int, _Value]:
        """There are none if a prompt that it needs is missing, or the short prompts would stand for all."""
        return {} if self._missing else dict(sorted(self._values.items()))

    @property
    def failure(self) -> str | None:
        """Describes the first turn on which it raised."""
        if self._missing:
            return f"the run {self.run.run_id}, which has none at all. {self._missing}"
        if not self._causes:
            return None
        index = min(self._causes)
        first = f"{self.run.turns[index].key}: {self._causes[index]}"
        return f"{len(self._causes):,} turns, the first of them {first}" if len(self._causes) > 1 else first

    def require_prompts(self) -> None:
        if self._missing:
            raise self._missing

    def measure(self, index: int) -> None:
        try:
            with exit_as_failure():
                self._values[index] = self._measure(index)
        except MissingContextError as error:
            self._missing = self._missing or error
        except ContextError:
            raise
        except Exception as error:  # a user's metric, or a library that meets a text which it did not foresee
            self._causes[index] = cause_of(error)


def measure_all(measurings: Iterable[Measuring[_Value]]) -> None:
    """Takes all the work on a long prompt together, so that what the marks find in it serves every run."""
    waiting: dict[int, tuple[list[Measuring[_Value]], list[int]]] = defaultdict(lambda: ([], []))
    texts: dict[int, Text] = {}
    for measuring in measurings:
        for index in measuring.indices:
            text = measuring.run.turns[index].prompt_text
            if text.is_long:
                texts[id(text)] = text
                waiting[id(text)][0].append(measuring)
                waiting[id(text)][1].append(index)
            else:
                measuring.measure(index)
    for key, text in texts.items():
        with text.read_once():
            for measuring, index in zip(*waiting[key], strict=True):
                measuring.measure(index)
