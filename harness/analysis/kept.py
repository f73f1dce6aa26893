"""Chooses the turn and the runs for which `kept` shows what a cache held."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.analysis.featured import featured_turns, most_telling_first
from harness.analysis.results import Results
from harness.analysis.run_state import has_evicted
from harness.errors import InputError
from harness.records import TurnKey, TurnRecord
from harness.store.saved_run import SavedRun
from harness.wording import counted, listed

_MOST_NAMED = 12


class AskedTurn(NamedTuple):
    """None stands for what is left open."""

    prompt_id: str | None = None
    turn: int | None = None
    sample: int | None = None


def turn_of(run: SavedRun, key: TurnKey) -> TurnRecord | None:
    """A run's turn, if it has an answer's first token."""
    return next((turn for turn in run.turns if turn.key == key and turn.has_output), None)


def asked_runs(results: Results, name: str | None) -> list[SavedRun]:
    """The runs with this id, label or cache. With no name, those that evicted, or all if none did."""
    runs = results.runs if name is None else _named(results, name)
    shown = [run for run in runs if _why_not_shown(run) is None]
    if not shown:
        raise InputError(f"kept cannot show {results.labels[runs[0].run_id]}: {_why_not_shown(runs[0])}.")
    return (name is None and list(filter(has_evicted, shown))) or shown


def only_run(results: Results, name: str | None) -> SavedRun:
    runs = asked_runs(results, name)
    if len(runs) > 1:
        raise InputError(f"kept takes one run, and {len(runs):,} fit. Name one by run_id: {_choices(results, runs)}.")
    return runs[0]


def asked_key(results: Results, runs: Sequence[SavedRun], asked: AskedTurn) -> TurnKey:
    """Fills in what is left open: the first featured prompt, its last turn, and that turn's first sample."""
    keys = list(dict.fromkeys(turn.key for run in runs for turn in run.turns))
    if asked.prompt_id is not None:
        of_prompt = [key for key in keys if key.prompt_id == asked.prompt_id]
        if not of_prompt:
            ids = list(dict.fromkeys(key.prompt_id for key in keys))
            raise InputError(
                f"There is no prompt with the id {asked.prompt_id} among {counted(len(ids), 'prompt')} such as "
                f"{listed(ids[:3])}. The ids are in the column prompt_id of turns.csv."
            )
        keys = sorted(of_prompt, key=lambda key: (-key.turn, key.sample_index))
    for noun, field, number in (("turn", "turn", asked.turn), ("sample", "sample_index", asked.sample)):
        last = max(getattr(key, field) for key in keys)
        keys = [key for key in keys if number in (None, getattr(key, field))]
        if not keys:
            owner = "No prompt has a" if asked.prompt_id is None else f"Prompt {asked.prompt_id} has no"
            hint = " --id picks a prompt, also within one long conversation." if asked.prompt_id is None else ""
            raise InputError(f"{owner} {noun} {number}. They count from 0, and the last is {last}.{hint}")
    answered = {turn.key for run in runs for turn in run.turns if turn.has_output}.intersection(keys)
    if not answered:
        raise InputError(f"No answer began in {keys[0]}: the turn failed, or did not fit the model's context.")
    if asked.prompt_id is None:
        keys = [*featured_turns(results), *most_telling_first(results), *keys]
    return next(filter(answered.__contains__, keys))


def _why_not_shown(run: SavedRun) -> str | None:
    if not run.capabilities.has_cache:
        return "it ran on a server, which keeps its cache to itself"
    if run.task.measures_speed:
        return f"task={run.task.kind} feeds it random tokens"
    return None if run.turns else "it has no finished turn"


def _named(results: Results, name: str) -> list[SavedRun]:
    exact = [run for run in results.runs if name in (run.run_id, results.labels[run.run_id])]
    runs = exact or [run for run in results.runs if name == run.manifest.cache]
    if not runs:
        raise InputError(f"No run has the id, label or cache {name}. The runs are {_choices(results, results.runs)}.")
    return runs


def _choices(results: Results, runs: Sequence[SavedRun]) -> str:
    names = [f"{run.run_id} ({results.labels[run.run_id]})" for run in runs]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED:,} more in summary.csv"]
    return listed(names)
