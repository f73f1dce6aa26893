"""Runs contenders in turn, again and again, so that a machine's changing load falls on all of them."""

import multiprocessing
import pkgutil
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Result:
    work: str
    peer: str
    unit: str
    our_figures: Sequence[float]  # one for each round; less is better
    peer_figures: Sequence[float]
    target: str = ""

    def row(self) -> list[str]:
        sides = (self.our_figures, self.peer_figures)
        rounds = " and ".join(dict.fromkeys(str(len(side)) for side in sides))
        return [self.work, self.peer, *map(self._in_unit, sides), _spread(self._ratios()), self.target, rounds]

    def _in_unit(self, figures: Sequence[float]) -> str:
        scale = {"ms": 1e3, "MB": 1e-6}.get(self.unit, 1)
        return f"{_spread([figure * scale for figure in figures])} {self.unit}"

    def _ratios(self) -> list[float]:
        """A slow peer has fewer rounds, and each of ours is set against the one nearest to it."""
        peer_rounds = len(self.peer_figures)
        return [
            self.peer_figures[number * peer_rounds // len(self.our_figures)] / figure
            for number, figure in enumerate(self.our_figures)
        ]


HEADINGS = ("Work", "Peer", "Ours", "Peer's", "Ratio", "Target", "Rounds")


def _spread(values: Sequence[float]) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2 if middle >= 2 else 3
    return f"{middle:,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def interleaved(
    contenders: Mapping[str, Callable[[], float]], rounds: int, slow: Collection[str] = ()
) -> dict[str, list[float]]:
    """Gives each contender's figures. The `slow` ones take part in every second round."""
    figures: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(figures) if number % 2 else figures:
            if name not in slow or number % 2 == 0:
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
