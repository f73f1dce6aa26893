"""What `--verify` finds, the tolerances that it goes by, and how its verdict is saved and printed."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.text import Text

from harness.analysis.results import Results
from harness.files.writing import write_json
from harness.store.layout import VERIFICATION, folder_lock
from harness.store.parsing import DAMAGE
from harness.store.saved_run import SavedRun
from harness.views.terminal.progress import printable
from harness.wording import counted

Verdict = Literal["identical", "equal up to near ties", "different"]
_STYLES = {"identical": "green", "equal up to near ties": "yellow", "different": "red"}  # the best comes first

# How far rounding may move a logit or a loss, in nats. docs/measurements.md#rounding has the measurements.
_TOLERANCES = {"float32": 0.01, "float16": 0.25, "bfloat16": 1.0}
_BITS_TOLERANCES = {None: 0.0, 8: 0.25, 4: 1.0, 2: 2.0}  # rounding can move a quantised number by a whole step
# In nats. The order of a batch's sums moves a float32 loss by about as much, and no printed figure shows it.
UNNOTICED = 1e-4
# The shifts of single tokens mostly cancel, so a mean gets only this share of the tolerance.
SHARE_FOR_MEANS = 0.1


@dataclass(frozen=True)
class Flaw:
    """A saved figure is wrong, which makes its run different."""

    where: str


@dataclass(frozen=True)
class Rounding:
    """A saved figure differs by no more than rounding explains."""

    where: str
    gap: float
    near_ties: int = 0


@dataclass(frozen=True)
class Unchecked:
    """Saved figures that this rerun can neither confirm nor refute."""

    what: str


Finding = Flaw | Rounding | Unchecked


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
    changes: Sequence[str] = ()  # in the settings and the environment
    compared: Literal["tokens", "texts"] = "tokens"  # a server gives only texts
    unchecked: Sequence[str] = ()  # the saved figures that this rerun could not check
    error: str | None = None  # with which the rerun failed; unless the run is different, the saved one did so too


@dataclass(frozen=True)
class Verification:
    runs: Sequence[RunCheck]
    results: Results  # of the rerun

    @property
    def verdict(self) -> Verdict:
        return max((run.verdict for run in self.runs if run.verdict), key=list(_STYLES).index)


def tolerance_of(run: SavedRun) -> float:
    return max(_TOLERANCES[str(run.manifest.dtype)], _BITS_TOLERANCES[run.spec.bits])


def save_verification(out: Path, verification: Verification | None) -> None:
    """Saves the verdicts. None marks a verification that has begun."""
    runs = [asdict(run) for run in verification.runs] if verification else []
    with folder_lock(out):
        write_json(out / VERIFICATION, {"verdict": verification and verification.verdict, "runs": runs})


def is_under_way(out: Path) -> bool:
    try:
        return json.loads((out / VERIFICATION).read_bytes())["verdict"] is None
    except (OSError, *DAMAGE):
        return False


def print_verification(verification: Verification) -> None:
    """Prints a line for each run, the details of any that differ, and the verdict."""
    console = Console(highlight=False, soft_wrap=True)
    runs = verification.runs
    for run in runs:
        line = Text(printable(f"{run.saved_run_id}  {verification.results.labels[run.run_id]}: "))
        console.print(line.append(run.verdict or "no saved turn to compare", _STYLES.get(run.verdict or "")))
        if run.error and run.verdict != "different":
            cause = run.error.partition("\n")[0]
            console.print(Text(printable(f"    It failed again, as the saved run had: {cause}")))
        if run.verdict not in ("identical", None):
            console.print(Text(textwrap.indent(printable(_details(run)), "    ")))

    console.print(Text(printable("\n".join(_summary(runs)))))
    console.print(Text(printable(f"Results: {verification.results.path}")))
    console.print(Text(f"Verdict: {verification.verdict}", f"bold {_STYLES[verification.verdict]}"))


def _summary(runs: Sequence[RunCheck]) -> Iterator[str]:
    harmless = dict.fromkeys(change for run in runs if run.verdict == "identical" for change in run.changes)
    if harmless:
        yield "\n  ".join(["\nChanges that left the runs identical:", *harmless])
    yield ""
    by_tokens = [run for run in runs if run.compared == "tokens"]
    if by_tokens:
        yield f"Compared {sum(run.tokens for run in by_tokens):,} tokens in {_turns_of(by_tokens)}."
    by_texts = [run for run in runs if run.compared == "texts"]
    if by_texts:
        yield f"Compared the texts of {_turns_of(by_texts)}, since a server gives no tokens."
    unchecked_turns = sum(run.unchecked_turns for run in runs)
    if unchecked_turns:
        yield f"Not compared: {unchecked_turns:,} turns that only the saved runs or only the rerun have."
    passed = sum(bool(run.unchecked) for run in runs)
    if passed:
        yield "Not checked:"
    for what, count in Counter(what for run in runs for what in run.unchecked).items():
        yield f"  {what}" if count == passed else f"  in {counted(count, 'run')}, {what}"


def _turns_of(runs: list[RunCheck]) -> str:
    return f"{sum(run.turns for run in runs):,} turns of {counted(len(runs), 'run')}"


def _details(run: RunCheck) -> str:
    lines = [f"First difference: {run.first_difference}".replace("\n", "\n  ")]
    if run.verdict == "equal up to near ties":
        found = f"Near ties: {run.near_ties}" if run.near_ties else "Rounding only"
        lines.append(f"{found}; the widest gap is {run.widest_gap:.2g}, and the tolerance {run.tolerance:g}.")
    elif run.compared == "texts" and not run.error:
        lines.append("A server's texts cannot show whether rounding explains this. Its batches can change an answer.")
    elif not run.error:
        lines.append(f"Rounding explains a gap of up to {run.tolerance:g}.")
    if not run.changes:
        return "\n".join([*lines, "No change is on record in the settings, code, data files, versions or hardware."])
    return "\n".join([*lines, "Changed:", *(f"  {change}" for change in run.changes)])
