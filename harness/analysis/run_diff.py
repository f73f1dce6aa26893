"""What `diff` finds: the settings, versions, code and results in which two runs differ."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from harness.analysis.columns import ENDS, SUMMARY_COLUMNS
from harness.analysis.labels import turn_names, varying_keys
from harness.analysis.results import Results
from harness.analysis.run_state import is_finished, state_of, unanswered_turns
from harness.analysis.timing import has_own_times, unlike_batches_caveat, why_no_own_times
from harness.content import Text
from harness.records import TurnKey, TurnRecord
from harness.store.migration import unhashed_plugins
from harness.store.saved_run import SavedRun
from harness.store.scores import read_scores

# A's value and B's, by name. None stands for a value that a run does not have.
Changes = dict[str, tuple[Any, Any]]

# These say which option a run has. `varying_keys` leaves them to the tables' own columns.
_OPTION_KEYS = ("cache.name", "cache._target_", "template.kind")
_MACHINE_COLUMNS = ("device", "dtype", "attention", "compute_path", "backend")
_NUMBERS = [column for column in SUMMARY_COLUMNS if column.is_number]
_MEASURES = [column.name for column in _NUMBERS if not column.is_per_batch and column.name != "disturbed_share"]
_TIMES = [column.name for column in _NUMBERS if column.is_per_batch and column.heading]


@dataclass(frozen=True)
class RunDiff:
    a: Path
    b: Path
    settings: Changes
    versions: Changes
    machine: Changes
    code: Changes  # hashes of the prompts, the template and users' code
    results: Changes  # columns of the summary. One that has an interval comes with its `_low` and `_high`
    times: Changes  # those columns that also vary between two runs of the same settings
    has_figures: bool  # False if a run did not finish, since its figures would be partial
    shared_turns: int  # that both runs answered, for the same prompt
    answers: list[tuple[TurnRecord, TurnRecord]]  # those of them whose responses differ
    turn_names: Mapping[TurnKey, str]
    caveats: list[str]

    def __repr__(self) -> str:
        parts = ("settings", "versions", "machine", "code", "results", "times", "caveats")
        shown = [f"{part}={getattr(self, part)!r}" for part in parts if getattr(self, part)]
        shown.append(f"answers=<{len(self.answers)} of {self.shared_turns} differ>")
        return f"RunDiff({', '.join(shown)})"


def diff_runs(results: Results) -> RunDiff:
    """Compares the first of these runs with the last, which is the same one if a folder was named twice."""
    a = results.runs[0]
    b = results.runs[-1]
    shared = _shared_turns(a, b)
    are_finished = is_finished(a) and is_finished(b)
    has_comparable_times = has_own_times(a) and has_own_times(b)
    figures = _figures(results, [*results.metric_kinds, *_MEASURES]) if are_finished else {}
    times = _figures(results, _TIMES) if are_finished and has_comparable_times else {}
    return RunDiff(
        a=a.path,
        b=b.path,
        settings=_settings(a, b),
        versions=_changes(_recorded(a, "versions"), _recorded(b, "versions")),
        machine=_changes(_machine(a), _machine(b)),
        code=_changes(_code(a, b), _code(b, a)),
        results=_changes(_outcome(a), _outcome(b)) | figures,
        times=times,
        has_figures=are_finished,
        shared_turns=len(shared),
        answers=[(one, other) for one, other in shared if one.response != other.response],
        turn_names=turn_names([a, b]),
        caveats=list(_caveats(a, b)),
    )


def _changes(a: Mapping[str, Any], b: Mapping[str, Any]) -> Changes:
    return {name: (a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)}


def _settings(a: SavedRun, b: SavedRun) -> Changes:
    keys = {*_OPTION_KEYS, *varying_keys([a.spec.by_key, b.spec.by_key])}
    return {key: values for key, values in _changes(a.spec.by_key, b.spec.by_key).items() if key in keys}


def _recorded(run: SavedRun, field: str) -> dict[str, Any]:
    """The versions or the hardware. A run that was resumed elsewhere has several values for a name."""
    recorded = [getattr(process, field) for process in run.manifest.processes]
    facts = {}
    for name in dict.fromkeys(name for values in recorded for name in values):
        distinct = list(dict.fromkeys(values.get(name) for values in recorded))
        facts[name] = distinct[0] if len(distinct) == 1 else ", then ".join(map(str, distinct))
    return facts


def _machine(run: SavedRun) -> dict[str, Any]:
    facts = _recorded(run, "hardware") | {name: getattr(run.manifest, name) for name in _MACHINE_COLUMNS}
    return facts | {"largest_batch": round(run.largest_batch)}


def _code(run: SavedRun, other: SavedRun) -> dict[str, str | None]:
    manifest = run.manifest
    hashes = {"prompts": manifest.prompts_sha256, "template": manifest.template_sha256}
    unhashed = {key for side in (run, other) for key in unhashed_plugins(side.spec.plugins, side.manifest.code)}
    if "cache" in unhashed:
        hashes["class of cache"] = manifest.strategy_sha256
    for key, code in manifest.code.items():
        if key not in unhashed:
            hashes[key] = code.sha256
            hashes |= {f"{key}: {path}": sha256 for path, sha256 in code.files.items()}
    return hashes | {f"metric {name}": scores.code_sha256 for name, scores in read_scores(run.path).items()}


def _outcome(run: SavedRun) -> dict[str, str | None]:
    return {"status": state_of(run) or "finished", "error": run.manifest.error}


def _figures(results: Results, names: Sequence[str]) -> Changes:
    rows = results.summary.to_dict("records")
    a = {name: value for name, value in rows[0].items() if pd.notna(value)}
    b = {name: value for name, value in rows[-1].items() if pd.notna(value)}
    figures: Changes = {}
    for name in names:
        if a.get(name) != b.get(name):
            ends = ENDS if name in results.metric_kinds else ENDS[:1]
            figures |= {name + end: (a.get(name + end), b.get(name + end)) for end in ends}
    return figures


def _shared_turns(a: SavedRun, b: SavedRun) -> list[tuple[TurnRecord, TurnRecord]]:
    answers_of_a = _turns_with_a_response(a)
    answers_of_b = _turns_with_a_response(b)
    return [(turn, answers_of_b[question]) for question, turn in answers_of_a.items() if question in answers_of_b]


def _turns_with_a_response(run: SavedRun) -> dict[tuple[TurnKey, Text], TurnRecord]:
    """By each turn's key and prompt."""
    return {(turn.key, turn.prompt_text): turn for turn in run.turns if run.task.response(turn) is not None}


def _caveats(a: SavedRun, b: SavedRun) -> Iterator[str]:
    sides = {"A": a, "B": b}
    for name, run in sides.items():
        for key in sorted(unhashed_plugins(run.spec.plugins, run.manifest.code)):
            target = run.spec.plugins[key]
            yield f"{name} did not record the whole code of {target}, so a change in it may not show here."
        if not is_finished(run):
            yield f"{name} did not finish ({state_of(run)}), so the two runs' figures are left out."
    if not (is_finished(a) and is_finished(b)):
        return
    if a.manifest.prompts_sha256 != b.manifest.prompts_sha256:
        yield "The runs had different prompts, which may explain a difference in their figures."
    for name, run in sides.items():
        if unanswered_turns(run):
            yield f"Some turns of {name} overflowed the context or failed, so its figures cover only the others."
    yield from filter(None, [why_no_own_times([a, b]), unlike_batches_caveat([a, b])])
