"""What `--verify` finds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from harness.results.collection import Results

Verdict = Literal["identical", "equal up to near ties", "different"]
_BEST_FIRST: tuple[Verdict, ...] = ("identical", "equal up to near ties", "different")

# How far rounding may move a logit or a loss, in nats. docs/reproduction.md has the measurements behind these.
TOLERANCES = {"float32": 0.01, "float16": 0.25, "bfloat16": 1.0}


@dataclass(frozen=True)
class RunCheck:
    saved_run_id: str
    run_id: str
    verdict: Verdict | None  # None if the saved run never finished a turn
    turns: int  # that both runs have
    tokens: int
    unchecked_turns: int  # that only one has, because the saved run is unfinished or an override picks other prompts
    tolerance: float
    near_ties: int = 0
    widest_gap: float = 0.0  # of those ties, or under task=score between two losses
    first_difference: str | None = None
    changes: Sequence[str] = field(default_factory=tuple)  # in the settings and the environment


@dataclass(frozen=True)
class Verification:
    runs: Sequence[RunCheck]
    results: Results  # of the rerun

    @property
    def verdict(self) -> Verdict:
        return max((run.verdict for run in self.runs if run.verdict), key=_BEST_FIRST.index)
