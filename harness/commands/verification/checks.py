"""`--verify`: checks each rerun against its saved run, from its tokens to its folder's tables."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.commands.verification.differences import Difference, Rerun, changes, missing_turns
from harness.commands.verification.figures import loss_findings, prediction_findings, turn_findings
from harness.commands.verification.tables import DerivedTables, StoredTables, journal_flaws, metric_flaws
from harness.commands.verification.verdicts import (
    UNNOTICED,
    Finding,
    Flaw,
    RunCheck,
    Unchecked,
    is_under_way,
)
from harness.config.config_files import read_keys
from harness.errors import InputError
from harness.records import first_difference
from harness.runner.cells import Cell
from harness.runner.plan import Plan
from harness.runner.provider import Providers
from harness.store.journal import count_turns, journal_sha256
from harness.store.layout import CONFIG, MANIFEST, run_path, runs_folder, sweep_folder
from harness.store.saved_run import distinct_contents, list_runs, open_run

_CHARACTERS_SHOWN = 40
_NEVER_CHECKED = (
    Unchecked("times, speeds, speed ratios, peak memory and batch sizes, which no rerun repeats"),
    Unchecked("the page, its figures and any exports"),
)


def require_verifiable(cells: Sequence[Cell], plan: Plan) -> None:
    origins = {cell.origin.path for cell in cells if cell.origin}
    if not any(map(count_turns, origins)):
        raise InputError("The saved runs have no finished turn, so there is nothing to verify.")
    # The rerun is held to their hashes, so this ties the files to it. A run that was copied out has only the hashes.
    in_sweeps = [open_run(path) for path in origins if sweep_folder(path)]
    for content in distinct_contents(in_sweeps):
        content.read()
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
        rerun = Rerun(run, open_run(path), open_run(run_path(out, run.run_id)))
        home = sweep_folder(path) or path
        checks[pair] = _verdict(rerun, _findings(rerun, tables(home), derived(home), plan, providers))
    return [checks[pair] for pair in pairs]


def _verdict(rerun: Rerun, findings: Iterable[Finding]) -> RunCheck:
    """Reads the findings only as far as the first flaw."""
    common = rerun.common
    check = RunCheck(
        saved_run_id=rerun.stored.run_id,
        run_id=rerun.planned.run_id,
        verdict="identical" if common else None,
        turns=len(common),
        tokens=sum(len(turn.tokens) for turn, _ in common) if rerun.has_tokens else 0,
        unchecked_turns=len(rerun.stored.turns) + len(rerun.fresh.turns) - 2 * len(common),
        tolerance=rerun.tolerance,
        changes=changes(rerun.stored, rerun.fresh),
        compared="tokens" if rerun.has_tokens else "texts",
        error=rerun.fresh.manifest.error,
    )
    unchecked = []
    for finding in findings:
        if isinstance(finding, Flaw):
            return replace(check, verdict="different", first_difference=finding.where)
        if isinstance(finding, Unchecked):
            unchecked.append(finding.what)
            continue
        check = replace(
            check,
            verdict="equal up to near ties",
            near_ties=check.near_ties + finding.near_ties,
            widest_gap=max(check.widest_gap, finding.gap),
            first_difference=check.first_difference or finding.where,
        )
    return replace(check, unchecked=tuple(dict.fromkeys(unchecked)))


def _findings(
    rerun: Rerun, tables: StoredTables, derived: DerivedTables, plan: Plan, providers: Providers
) -> Iterator[Finding]:
    if rerun.divergences and not rerun.has_tokens:
        yield Flaw(_describe_text(rerun.divergences[0]))
    elif rerun.divergences:
        from harness.commands.verification.replay import token_findings  # it needs torch

        yield from token_findings(rerun, providers)
    # Where the losses are the result, only equal ones are identical.
    unnoticed = 0.0 if rerun.planned.spec.task.has_column("perplexity") else UNNOTICED
    yield from loss_findings(rerun.alike, rerun.tolerance, unnoticed)
    yield from map(Flaw, _flaws(rerun, tables))
    if rerun.common:
        yield from _NEVER_CHECKED
        yield from turn_findings(rerun)
        yield from prediction_findings(rerun, derived.runs, plan, providers)
        yield from derived.findings(rerun.stored)


def _flaws(rerun: Rerun, tables: StoredTables) -> Iterator[str]:
    """Yields what makes a run different although its tokens agree."""
    stored, fresh = rerun.stored, rerun.fresh
    if not (fresh.is_done or rerun.repeats_failure):
        yield f"the rerun failed: {fresh.manifest.error}"
    if stored.turns and not rerun.common:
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
