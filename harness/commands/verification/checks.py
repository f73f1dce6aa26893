"""Gives a verdict on each rerun against its saved run."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.commands.verification.differences import (
    Difference,
    TurnPairs,
    changes,
    common_turns,
    differences,
    missing_turns,
    turns_before,
)
from harness.commands.verification.prediction_checks import prediction_findings
from harness.commands.verification.tables import DerivedTables, StoredTables, journal_flaws, metric_flaws
from harness.commands.verification.turn_figures import loss_finding, turn_findings
from harness.commands.verification.verdicts import (
    UNNOTICED,
    Finding,
    Flaw,
    Rounding,
    RunCheck,
    Unchecked,
    is_under_way,
    tolerance_of,
)
from harness.config.config_files import read_keys
from harness.errors import InputError
from harness.records import first_difference
from harness.runner.cells import Cell
from harness.runner.plan import Plan, PlannedRun
from harness.runner.provider import Providers
from harness.store.journal import count_turns, journal_sha256
from harness.store.layout import CONFIG, MANIFEST, run_path, runs_folder, sweep_folder
from harness.store.saved_run import SavedRun, list_runs, open_run

_CHARACTERS_SHOWN = 40
_NEVER_CHECKED = (
    Unchecked("times, speeds, speed ratios, peak memory and batch sizes, which no rerun repeats"),
    Unchecked("the page, its figures and any exports"),
)


def require_verifiable(cells: Sequence[Cell], plan: Plan) -> None:
    origins = {cell.origin.path for cell in cells if cell.origin}
    if not any(map(count_turns, origins)):
        raise InputError("The saved runs have no finished turn, so there is nothing to verify.")
    for home in {sweep_folder(path) for path in origins}:
        if home is None:
            continue
        saved = {run.run_id for run in list_runs(home)}
        if len(saved) != len(origins):  # only one of its runs is verified
            continue
        lost = StoredTables(home).run_ids - saved
        if lost:
            raise InputError(
                f"The tables in {home} hold the run {min(lost)}, and {runs_folder(home).name}/ does not. "
                "Restore it first."
            )

    # Turns from any other command, or from a verification that has ended, would prove nothing about today.
    journals = {journal_sha256(path) for path in origins}
    for run in (plan.saved[run.run_id] for run in plan.runs if run.run_id in plan.saved):
        is_rerun = run.manifest.rerun_of is not None and run.manifest.rerun_of.journal_sha256 in journals
        if not (is_rerun and is_under_way(run.path.parent.parent)):
            raise InputError(f"{run.path} is there already, and --verify generates afresh. Name a new out.")


def check_runs(out: Path, cells: Sequence[Cell], plan: Plan, providers: Providers) -> list[RunCheck]:
    tables = cache(StoredTables)
    derived = cache(DerivedTables)
    by_cell = zip(cells, plan.by_cell, strict=True)
    pairs = dict.fromkeys((cell.origin.path, run) for cell, run in by_cell if cell.origin)
    checks = {}
    for pair in sorted(pairs, key=lambda pair: str(pair[1].spec.model)):  # so that each model loads once
        path, run = pair
        stored = open_run(path)
        fresh = open_run(run_path(out, run.run_id))
        home = sweep_folder(path) or path
        checks[pair] = _check(run, stored, fresh, tables(home), derived(home), plan, providers)
    return [checks[pair] for pair in pairs]


def _check(
    run: PlannedRun,
    stored: SavedRun,
    fresh: SavedRun,
    tables: StoredTables,
    derived: DerivedTables,
    plan: Plan,
    providers: Providers,
) -> RunCheck:
    common = common_turns(stored, fresh)
    has_tokens = stored.capabilities.has_tokenizer and fresh.capabilities.has_tokenizer
    check = RunCheck(
        saved_run_id=stored.run_id,
        run_id=run.run_id,
        verdict="identical",
        turns=len(common),
        tokens=sum(len(turn.tokens) for turn, _ in common) if has_tokens else 0,
        unchecked_turns=len(stored.turns) + len(fresh.turns) - 2 * len(common),
        tolerance=max(map(tolerance_of, (stored, fresh))) if has_tokens else 0.0,
        changes=changes(stored, fresh),
        compared="tokens" if has_tokens else "texts",
    )
    divergences = differences(common)
    if divergences and not has_tokens:
        check = replace(check, verdict="different", first_difference=_describe_text(divergences[0]))
    elif divergences:
        from harness.commands.verification.replay import check_tokens  # it needs torch
        from harness.providers.local.provider import model_slot

        check = check_tokens(check, run, stored, fresh, divergences, model_slot(providers, run.spec.model))
    alike = turns_before(common, divergences)
    if check.verdict != "different":
        check = _check_losses(check, alike, are_the_result=run.spec.task.has_column("perplexity"))
    if check.verdict != "different":
        flaw = next(_flaws(stored, fresh, common, tables), None)
        if flaw is not None:
            return replace(check, verdict="different", first_difference=flaw)
    if not common:
        return replace(check, verdict=None)
    if check.verdict == "different":
        return check
    findings = itertools.chain(
        _NEVER_CHECKED,
        turn_findings(stored, fresh, common, alike),
        prediction_findings(run, stored, fresh, derived.runs, plan, providers, check.tolerance),
        derived.findings(stored),
    )
    return _with_findings(check, findings)


def _with_findings(check: RunCheck, findings: Iterable[Finding]) -> RunCheck:
    unchecked = []
    for finding in findings:
        if isinstance(finding, Flaw):
            return replace(check, verdict="different", first_difference=finding.where)
        if isinstance(finding, Rounding):
            check = _with_rounding(check, finding)
        else:
            unchecked.append(finding.what)
    return replace(check, unchecked=tuple(dict.fromkeys(unchecked)))


def _with_rounding(check: RunCheck, rounding: Rounding) -> RunCheck:
    gap = max(check.widest_gap, rounding.gap)
    where = check.first_difference or rounding.where
    return replace(check, verdict="equal up to near ties", widest_gap=gap, first_difference=where)


def _flaws(stored: SavedRun, fresh: SavedRun, common: TurnPairs, tables: StoredTables) -> Iterator[str]:
    """Yields what makes a run different although its tokens agree."""
    if not fresh.is_done:
        yield f"the rerun failed: {fresh.manifest.error}"
    if stored.turns and not common:
        yield "the two runs have no turn in common."
    yield from journal_flaws(stored)
    yield from missing_turns(stored, fresh)
    # The rerun follows the config, and the tables take their labels from the manifest.
    manifest = stored.manifest
    labels = {"model.name": manifest.model, "model.dtype": manifest.dtype, "cache.name": manifest.cache}
    for key, value in read_keys(stored.config_file).items():
        for label in (stored.spec.by_key.get(key, value), labels.get(key, value)):
            if label != value:
                yield f"{key} is {value} in the saved {CONFIG}, and {label} in its {MANIFEST}."
    yield from tables.flaws(stored)
    yield from metric_flaws(stored)


def _check_losses(check: RunCheck, alike: TurnPairs, are_the_result: bool) -> RunCheck:
    """Compares the losses of equal tokens. Under task=score they are the result, so only equal ones are identical."""
    finding = loss_finding(alike, check.tolerance, unnoticed=0.0 if are_the_result else UNNOTICED)
    if isinstance(finding, Flaw):
        return replace(check, verdict="different", first_difference=finding.where)
    return check if finding is None else _with_rounding(check, finding)


def _describe_text(difference: Difference) -> str:
    stored = difference.stored
    fresh = difference.fresh
    if difference.part == "finish reason":
        return f"{stored.key}: the finish reason was {stored.finish_reason!r}, now {fresh.finish_reason!r}."
    name = "prompt" if difference.part == "prompt" else "response"
    before = getattr(stored, name)
    now = getattr(fresh, name)
    index = first_difference(before, now) or 0
    shown = slice(index, index + _CHARACTERS_SHOWN)
    lines = [f"{stored.key}, character {index} of the {name}"]
    if index:
        lines.append(f"after {before[max(0, index - _CHARACTERS_SHOWN) : index]!r}")
    return "\n".join([*lines, f"stored {before[shown]!r}, now {now[shown]!r}"])
