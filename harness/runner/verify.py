"""Gives a verdict on each rerun against its saved run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from harness.engine.model import ModelSlot
from harness.engine.referee import Ruling
from harness.errors import InputError
from harness.results import differences as diff
from harness.results.folder import RUNS, sweep_folder
from harness.results.saved import RunFolder, SavedRun, Turn, journal_lines, journal_sha256, read_runs
from harness.results.verdicts import TOLERANCES, RunCheck
from harness.runner.cells import Cell
from harness.runner.plan import Plan, PlannedRun
from harness.runner.replay import replay

_TOKENS_SHOWN = 10


def require_verifiable(cells: Sequence[Cell], plan: Plan) -> None:
    origins = [cell.origin for cell in cells if cell.origin]
    if not any(journal_lines(origin.path) for origin in origins):
        raise InputError("The saved runs have no finished turn, so there is nothing to verify.")
    journals = {journal_sha256(origin.path) for origin in origins}
    for saved in (plan.saved[run.run_id] for run in plan.runs if run.run_id in plan.saved):
        # Turns that some other command made would prove nothing about this rerun.
        if (saved.manifest.get("rerun_of") or {}).get("journal_sha256") not in journals:
            raise InputError(f"{saved.path} is there already, and is no rerun of these runs. Name a new out.")


def check_runs(out: Path, cells: Sequence[Cell], plan: Plan, models: ModelSlot) -> list[RunCheck]:
    tables = cache(diff.table_ids)
    pairs: dict[tuple[Path, PlannedRun], RunFolder] = {
        (cell.origin.path, run): cell.origin for cell, run in zip(cells, plan.by_cell, strict=True) if cell.origin
    }
    checks = {}
    for pair in sorted(pairs, key=lambda pair: str(pair[1].settings.model)):  # so that each model loads once
        path, run = pair
        (stored,), (fresh,) = read_runs(path), read_runs(out / RUNS / run.run_id)
        checks[pair] = _check(run, stored, fresh, tables(sweep_folder(path) or path), models)
    return [checks[pair] for pair in pairs]


def _check(run: PlannedRun, stored: SavedRun, fresh: SavedRun, tables: diff.TableIds, models: ModelSlot) -> RunCheck:
    common = diff.common_turns(stored, fresh)
    check = RunCheck(
        saved_run_id=stored.manifest["run_id"],
        run_id=run.run_id,
        verdict="identical",
        turns=len(common),
        tokens=sum(len(turn["tokens"]) for turn, _ in common),
        unchecked_turns=len(stored.turns) + len(fresh.turns) - 2 * len(common),
        tolerance=max(TOLERANCES[saved.manifest["dtype"]] for saved in (stored, fresh)),
        changes=diff.changes(stored, fresh),
    )
    if partings := diff.differences(stored, fresh):
        check = _check_tokens(check, run, stored, fresh, partings, models)
    elif run.settings.task.kind == "score":
        check = _check_losses(check, common)
    if check.verdict != "different":
        nothing = None if common or not stored.turns else "The two runs have no turn in common."
        if flaw := next(diff.flaws(stored, fresh, tables), nothing):
            return replace(check, verdict="different", first_difference=flaw)
    return check if common else replace(check, verdict=None)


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


def _check_losses(check: RunCheck, common: Sequence[tuple[Turn, Turn]]) -> RunCheck:
    """Under task=score the tokens are given, and the losses are the result."""
    for stored, fresh in common:
        for old, new in zip(stored["tokens"], fresh["tokens"], strict=False):
            if old["nll"] == new["nll"]:
                continue
            gap = math.inf if None in (old["nll"], new["nll"]) else abs(old["nll"] - new["nll"])
            where = f"{diff.place(stored)}, position {old['position']}: the loss was {old['nll']}, now {new['nll']}."
            if not gap <= check.tolerance:
                return replace(check, verdict="different", first_difference=where)
            check = replace(
                check,
                verdict="equal up to near ties",
                widest_gap=max(check.widest_gap, gap),
                first_difference=check.first_difference or where,
            )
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
