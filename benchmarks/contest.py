"""Runs contenders in turn, again and again, so that a machine's changing load falls on all of them."""

import multiprocessing
import pkgutil
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    work: str
    peer: str
    unit: str
    ours: Sequence[float]
    theirs: Sequence[float]  # less is better on both sides
    target: str = ""

    def row(self) -> list[str]:
        ratios = [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        scale = {"ms": 1e3, "MB": 1e-6}.get(self.unit, 1)
        sides = (f"{_spread([value * scale for value in side])} {self.unit}" for side in (self.ours, self.theirs))
        return [self.work, self.peer, *sides, _spread(ratios), self.target, str(len(ratios))]


HEADINGS = ("Work", "Peer", "Ours", "Peer's", "Ratio", "Target", "Rounds")


def _spread(values: Sequence[float]) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(figures) if number % 2 else figures:
            figures[name].append(contenders[name]())
    return figures


class Worker(ProcessPoolExecutor):
    """A process for one module, so that no contender meets another's allocator settings or thread pool."""

    def __init__(self, module: str) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self._module = module

    def call(self, function: str, *arguments: object) -> Any:
        return self.submit(_call, f"benchmarks.{self._module}:{function}", *arguments).result()


def _call(function: str, *arguments: object) -> Any:
    return pkgutil.resolve_name(function)(*arguments)
