"""Gives a verdict on each rerun against its saved run."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from harness.config.yaml_file import read_keys
from harness.engine.loaded_model import ModelSlot
from harness.errors import InputError
from harness.planning.cells import Cell
from harness.planning.planner import Plan, PlannedRun
from harness.store.layout import CONFIG, MANIFEST, RUNS, sweep_folder
from harness.store.saved_run import SavedRun, Turn, journal_lines, journal_sha256, list_runs, read_runs
from harness.verify import differences as diff
from harness.verify.near_ties import Ruling
from harness.verify.replay import replay
from harness.verify.stored_tables import StoredTables, journal_flaws
from harness.verify.verdicts import RunCheck, is_under_way, tolerance_of

_TOKENS_SHOWN = 10


def require_verifiable(cells: Sequence[Cell], plan: Plan) -> None:
    origins = {cell.origin.path for cell in cells if cell.origin}
    if not any(journal_lines(path) for path in origins):
        raise InputError("The saved runs have no finished turn, so there is nothing to verify.")
    for home in {sweep_folder(path) for path in origins}:
        saved = {run.manifest["run_id"] for run in list_runs(home)} if home else set()
        if home and len(saved) == len(origins) and (lost := StoredTables(home).run_ids - saved):
            raise InputError(f"The tables in {home} hold the run {min(lost)}, and {RUNS}/ does not. Restore it first.")

    # Turns from any other command, or from a verification that has ended, would prove nothing about today.
    journals = {journal_sha256(path) for path in origins}
    for run in (plan.saved[run.run_id] for run in plan.runs if run.run_id in plan.saved):
        is_rerun = (run.manifest.get("rerun_of") or {}).get("journal_sha256") in journals
        if not (is_rerun and is_under_way(run.path.parent.parent)):
            raise InputError(f"{run.path} is there already, and --verify generates afresh. Name a new out.")


def check_runs(out: Path, cells: Sequence[Cell], plan: Plan, models: ModelSlot) -> list[RunCheck]:
    tables = cache(StoredTables)
    by_cell = zip(cells, plan.by_cell, strict=True)
    pairs = dict.fromkeys((cell.origin.path, run) for cell, run in by_cell if cell.origin)
    checks = {}
    for pair in sorted(pairs, key=lambda pair: str(pair[1].settings.model)):  # so that each model loads once
        path, run = pair
        (stored,), (fresh,) = read_runs(path), read_runs(out / RUNS / run.run_id)
        checks[pair] = _check(run, stored, fresh, tables(sweep_folder(path) or path), models)
    return [checks[pair] for pair in pairs]


def _check(run: PlannedRun, stored: SavedRun, fresh: SavedRun, tables: StoredTables, models: ModelSlot) -> RunCheck:
    common = diff.common_turns(stored, fresh)
    check = RunCheck(
        saved_run_id=stored.manifest["run_id"],
        run_id=run.run_id,
        verdict="identical",
        turns=len(common),
        tokens=sum(len(turn["tokens"]) for turn, _ in common),
        unchecked_turns=len(stored.turns) + len(fresh.turns) - 2 * len(common),
        tolerance=max(map(tolerance_of, (stored, fresh))),
        changes=diff.changes(stored, fresh),
    )
    partings = diff.differences(stored, fresh)
    if partings:
        check = _check_tokens(check, run, stored, fresh, partings, models)
    if check.verdict != "different":
        parted = {parting.fresh["conversation"] for parting in partings}
        alike = [(old, new) for old, new in common if new["conversation"] not in parted]
        check = _check_losses(check, alike, are_the_result=run.settings.task.kind == "score")
    if check.verdict != "different" and (flaw := next(_flaws(stored, fresh, tables), None)):
        return replace(check, verdict="different", first_difference=flaw)
    return check if common else replace(check, verdict=None)


def _flaws(stored: SavedRun, fresh: SavedRun, tables: StoredTables) -> Iterator[str]:
    """What makes a run different although its tokens agree."""
    if fresh.manifest["status"] != "done":
        yield f"the rerun failed: {fresh.manifest['error']}"
    if stored.turns and not diff.common_turns(stored, fresh):
        yield "the two runs have no turn in common."
    yield from journal_flaws(stored)
    yield from diff.missing_turns(stored, fresh)
    # The rerun follows the config, and the tables take their labels from the manifest.
    labels = {"model.name": "model", "model.dtype": "dtype", "cache.name": "cache"}
    for key, value in read_keys(stored.path / CONFIG).items():
        for label in (stored.manifest["settings"].get(key, value), stored.manifest.get(labels.get(key, ""), value)):
            if label != value:
                yield f"{key} is {value} in the saved {CONFIG}, and {label} in its {MANIFEST}."
    yield from tables.flaws(stored)


def _check_tokens(
    check: RunCheck,
    run: PlannedRun,
    stored: SavedRun,
    fresh: SavedRun,
    partings: Sequence[diff.Difference],
    models: ModelSlot,
) -> RunCheck:
    tokenizer = run.checkpoint.tokenizer
    for parting in partings:
        if parting.part != "response":  # rounding cannot reach a prompt or the text of equal tokens
            return replace(check, verdict="different", first_difference=_describe(parting, None, tokenizer))

    replays = replay(run, models.get(run.checkpoint), stored, fresh, partings, check.tolerance)
    ties = [ruling for own in replays for ruling in own.ties]
    check = replace(check, near_ties=len(ties), widest_gap=max((ruling.gap for ruling in ties), default=0.0))
    for own in replays:
        if failure := own.failure():
            return replace(check, verdict="different", first_difference=_describe(*failure, tokenizer))
    first = _describe(partings[0], next(iter(replays[0].ties), None), tokenizer)
    return replace(check, verdict="equal up to near ties", first_difference=first)


def _check_losses(check: RunCheck, common: Sequence[tuple[Turn, Turn]], are_the_result: bool) -> RunCheck:
    """Under task=score the tokens are given, so only equal losses are identical."""
    for stored, fresh in common:
        for old, new in zip(stored["tokens"], fresh["tokens"], strict=False):
            if old["nll"] == new["nll"]:
                continue
            gap = math.inf if None in (old["nll"], new["nll"]) else abs(old["nll"] - new["nll"])
            where = f"{diff.place(stored)}, position {old['position']}: the loss was {old['nll']}, now {new['nll']}."
            if not gap <= check.tolerance:
                return replace(check, verdict="different", first_difference=where)
            if are_the_result:
                gap, where = max(check.widest_gap, gap), check.first_difference or where
                check = replace(check, verdict="equal up to near ties", widest_gap=gap, first_difference=where)
    return check


def _describe(difference: diff.Difference, ruling: Ruling | None, tokenizer: PreTrainedTokenizerBase) -> str:
    stored, fresh, index = difference.stored, difference.fresh, difference.index
    if index is None:
        name = {"prompt": "prompt", "response text": "response"}.get(difference.part, "finish_reason")
        return f"{diff.place(stored)}: the {difference.part} was {stored[name]!r}, now {fresh[name]!r}."

    def text(ids: Sequence[int]) -> str:
        known = all(isinstance(token_id, int) and 0 <= token_id < len(tokenizer) for token_id in ids)
        return repr(tokenizer.decode(list(ids))) if known else "(no such token)"

    def token(ids: Sequence[int]) -> str:
        return f"{ids[0]} {text(ids[:1])}" if ids else "the end"

    field = "response_ids" if difference.part == "response" else "added_ids"
    position = stored["kept_tokens"] + index + (len(stored["added_ids"]) if difference.part == "response" else 0)
    now = fresh[field][index:] or ([ruling.chosen] if ruling and ruling.chosen is not None else [])
    lines = [f"{diff.place(stored)}, token {index} of the {difference.part} (position {position})"]
    if before := stored[field][max(0, index - _TOKENS_SHOWN) : index]:
        lines.append(f"after {text(before)}")
    lines.append(f"stored {token(stored[field][index:])}, now {token(now)}")
    if ruling is not None:
        apart = f"the gap is {ruling.gap:.2g} in logits"
        lines[-1] += f"; {apart if math.isfinite(ruling.gap) else 'the sampling settings rule one of them out'}"
    return "\n".join(lines)
