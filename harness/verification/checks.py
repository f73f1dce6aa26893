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
from harness.records import TurnRecord
from harness.store.journal import count_turns, journal_sha256
from harness.store.layout import CONFIG, MANIFEST, run_path, runs_folder, sweep_folder
from harness.store.saved_run import SavedRun, list_runs, open_run
from harness.verification.differences import Difference, changes, common_turns, differences, missing_turns
from harness.verification.near_ties import Mismatch
from harness.verification.replay import replay
from harness.verification.stored_tables import StoredTables, journal_flaws, metric_flaws
from harness.verification.verdicts import RunCheck, is_under_way, tolerance_of

_TOKENS_SHOWN = 10


def require_verifiable(cells: Sequence[Cell], plan: Plan) -> None:
    origins = {cell.origin.path for cell in cells if cell.origin}
    if not any(map(count_turns, origins)):
        raise InputError("The saved runs have no finished turn, so there is nothing to verify.")
    for home in {sweep_folder(path) for path in origins}:
        if home is None:
            continue
        saved = {run.run_id for run in list_runs(home)}
        lost = StoredTables(home).run_ids - saved if len(saved) == len(origins) else None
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


def check_runs(out: Path, cells: Sequence[Cell], plan: Plan, models: ModelSlot) -> list[RunCheck]:
    tables = cache(StoredTables)
    by_cell = zip(cells, plan.by_cell, strict=True)
    pairs = dict.fromkeys((cell.origin.path, run) for cell, run in by_cell if cell.origin)
    checks = {}
    for pair in sorted(pairs, key=lambda pair: str(pair[1].settings.model)):  # so that each model loads once
        path, run = pair
        stored = open_run(path)
        fresh = open_run(run_path(out, run.run_id))
        checks[pair] = _check(run, stored, fresh, tables(sweep_folder(path) or path), models)
    return [checks[pair] for pair in pairs]


def _check(run: PlannedRun, stored: SavedRun, fresh: SavedRun, tables: StoredTables, models: ModelSlot) -> RunCheck:
    common = common_turns(stored, fresh)
    check = RunCheck(
        saved_run_id=stored.run_id,
        run_id=run.run_id,
        verdict="identical",
        turns=len(common),
        tokens=sum(len(turn.tokens) for turn, _ in common),
        unchecked_turns=len(stored.turns) + len(fresh.turns) - 2 * len(common),
        tolerance=max(map(tolerance_of, (stored, fresh))),
        changes=changes(stored, fresh),
    )
    divergences = differences(stored, fresh)
    if divergences:
        check = _check_tokens(check, run, stored, fresh, divergences, models)
    if check.verdict != "different":
        diverged = {divergence.fresh.conversation for divergence in divergences}
        alike = [(old, new) for old, new in common if new.conversation not in diverged]
        check = _check_losses(check, alike, are_the_result=run.settings.task.scores_text)
    if check.verdict != "different":
        for flaw in _flaws(stored, fresh, tables):
            return replace(check, verdict="different", first_difference=flaw)
    return check if common else replace(check, verdict=None)


def _flaws(stored: SavedRun, fresh: SavedRun, tables: StoredTables) -> Iterator[str]:
    """Yields what makes a run different although its tokens agree."""
    if fresh.manifest.status != "done":
        yield f"the rerun failed: {fresh.manifest.error}"
    if stored.turns and not common_turns(stored, fresh):
        yield "the two runs have no turn in common."
    yield from journal_flaws(stored)
    yield from missing_turns(stored, fresh)
    # The rerun follows the config, and the tables take their labels from the manifest.
    manifest = stored.manifest
    labels = {"model.name": manifest.model, "model.dtype": manifest.dtype, "cache.name": manifest.cache}
    for key, value in read_keys(stored.config_file).items():
        for label in (stored.settings.get(key, value), labels.get(key, value)):
            if label != value:
                yield f"{key} is {value} in the saved {CONFIG}, and {label} in its {MANIFEST}."
    yield from tables.flaws(stored)
    yield from metric_flaws(stored)


def _check_tokens(
    check: RunCheck,
    run: PlannedRun,
    stored: SavedRun,
    fresh: SavedRun,
    divergences: Sequence[Difference],
    models: ModelSlot,
) -> RunCheck:
    tokenizer = run.checkpoint.tokenizer
    for divergence in divergences:
        # Rounding cannot reach a prompt, the text of equal tokens, or tokens that were given.
        if divergence.part != "response" or run.settings.task.measures_speed:
            return replace(check, verdict="different", first_difference=_describe(divergence, None, tokenizer))

    replays = replay(run, models.get(run.checkpoint), stored, fresh, divergences, check.tolerance)
    ties = [mismatch for conversation in replays for mismatch in conversation.ties]
    check = replace(check, near_ties=len(ties), widest_gap=max((mismatch.gap for mismatch in ties), default=0.0))
    for conversation in replays:
        failure = conversation.failure()
        if failure:
            return replace(check, verdict="different", first_difference=_describe(*failure, tokenizer))
    first = _describe(divergences[0], next(iter(replays[0].ties), None), tokenizer)
    return replace(check, verdict="equal up to near ties", first_difference=first)


def _check_losses(check: RunCheck, common: Sequence[tuple[TurnRecord, TurnRecord]], are_the_result: bool) -> RunCheck:
    """Compares the losses of equal tokens.

    Under task=score the tokens are given, so only equal losses are identical.
    """
    for stored, fresh in common:
        for position, old, new in zip(
            stored.tokens.position, stored.tokens.losses(), fresh.tokens.losses(), strict=False
        ):
            if old == new:
                continue
            gap = math.inf if old is None or new is None else abs(old - new)
            where = f"{stored.key}, position {position}: the loss was {old}, now {new}."
            if not gap <= check.tolerance:
                return replace(check, verdict="different", first_difference=where)
            if are_the_result:
                gap = max(check.widest_gap, gap)
                where = check.first_difference or where
                check = replace(check, verdict="equal up to near ties", widest_gap=gap, first_difference=where)
    return check


def _describe(difference: Difference, mismatch: Mismatch | None, tokenizer: PreTrainedTokenizerBase) -> str:
    stored = difference.stored
    fresh = difference.fresh
    index = difference.index
    if index is None:
        name = {"prompt": "prompt", "response text": "response"}.get(difference.part, "finish_reason")
        return f"{stored.key}: the {difference.part} was {getattr(stored, name)!r}, now {getattr(fresh, name)!r}."

    def text(ids: Sequence[int]) -> str:
        known = all(isinstance(token_id, int) and 0 <= token_id < len(tokenizer) for token_id in ids)
        return repr(tokenizer.decode(list(ids))) if known else "(no such token)"

    def token(ids: Sequence[int]) -> str:
        return f"{ids[0]} {text(ids[:1])}" if ids else "the end"

    in_response = difference.part == "response"
    stored_ids, fresh_ids = (turn.response_ids if in_response else turn.added_ids for turn in (stored, fresh))
    position = index + (stored.context_tokens if in_response else stored.kept_tokens)
    now = fresh_ids[index:]
    if not now and mismatch and mismatch.chosen is not None:
        now = [mismatch.chosen]
    lines = [f"{stored.key}, token {index} of the {difference.part} (position {position})"]
    before = stored_ids[max(0, index - _TOKENS_SHOWN) : index]
    if before:
        lines.append(f"after {text(before)}")
    lines.append(f"stored {token(stored_ids[index:])}, now {token(now)}")
    if mismatch is not None:
        apart = f"the gap is {mismatch.gap:.2g} in logits"
        lines[-1] += f"; {apart if math.isfinite(mismatch.gap) else 'the sampling settings rule one of them out'}"
    return "\n".join(lines)
