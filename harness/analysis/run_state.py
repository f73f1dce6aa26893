"""What became of a run: how far it got, and what its cache really removed."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from harness.records import TurnRecord
from harness.store.migration import removed_share_of
from harness.store.saved_run import SavedRun, once_a_run
from harness.wording import counted

WITHIN_ROUNDING = "within rounding"
EVICTED_NOTHING = "evicted nothing"
# Shares are shown in whole percent.
_DECIMALS = 2


def is_finished(run: SavedRun) -> bool:
    """The turns are counted too, since a power cut can take a journal's end and leave the status."""
    return run.is_done and len(run.turns) >= (run.manifest.planned_turns or 0)


def state_of(run: SavedRun) -> str:
    """How far a run has come, as in "stopped after 2 of 12 turns". It is empty for a finished run."""
    if is_finished(run):
        return ""
    status = run.manifest.status
    if status == "pending" and not run.turns:
        return "not started"
    if status == "failed" and not run.turns:
        return "failed"
    planned = run.manifest.planned_turns
    turns = counted(len(run.turns), "turn") if planned is None else f"{len(run.turns):,} of {counted(planned, 'turn')}"
    if status == "running":  # a killed process leaves this status too
        return f"running or killed, at {turns}"
    return f"{'failed' if status == 'failed' else 'stopped'} after {turns}"


def completed_share(runs: Sequence[SavedRun]) -> float:
    """The share of their turns that have an answer, even one that was cut short."""
    turns = [turn for run in runs for turn in run.turns]
    return sum(turn.is_answered for turn in turns) / max(1, len(turns))


def completed_turns(runs: Sequence[SavedRun]) -> str:
    """Such as "8 of 16 turns"."""
    turns = [turn for run in runs for turn in run.turns]
    return f"{sum(turn.is_answered for turn in turns):,} of {counted(len(turns), 'turn')}"


def unanswered_turns(run: SavedRun) -> list[TurnRecord]:
    """The turns that failed or did not fit the context, and that its figures therefore lack."""
    return [turn for turn in run.task.evaluated_turns(run.turns) if not turn.is_answered]


def answering_runs(runs: Iterable[SavedRun]) -> list[SavedRun]:
    """The runs that answer the user's prompts. Only these have metrics, and can be judged or exported."""
    return [run for run in runs if run.task.answers_prompts]


def removed_shares(run: SavedRun) -> list[float | None]:
    schedule = run.spec.schedule or ("after_prompt" if _has_compressed(run) else None)
    return [removed_share_of(turn, schedule) for turn in run.turns]


@once_a_run
def removed_share(run: SavedRun) -> float | None:
    shares = [share for share in removed_shares(run) if share is not None]
    return fmean(shares) if shares else None


def measured_ratios(runs: Iterable[SavedRun]) -> dict[str, float]:
    """By run_id, the share that was removed, where rounding does not explain its gap to `cache.ratio`.

    Runs that differ only in their seed get their mean, so that they stay one setting.
    """
    by_setting = defaultdict(list)
    for run in runs:
        if (run.spec.ratio, run.spec.threshold) != (None, None) and removed_share(run) is not None:
            by_setting[json.dumps(keys_without(run, run.spec.seed_keys), sort_keys=True)].append(run)
    found: dict[str, float] = {}
    for seeds in by_setting.values():
        share = fmean(removed_share(run) or 0 for run in seeds)
        ratio = seeds[0].spec.ratio
        if ratio is None or (isinstance(ratio, int | float) and abs(share - ratio) > _rounding(seeds[0])):
            found |= {run.run_id: round(share, _DECIMALS) for run in seeds}
    return found


def keys_without(run: SavedRun, ignored: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in run.spec.by_key.items() if key not in ignored}


def is_one_stream(run: SavedRun) -> bool:
    return run.spec.prompts.conversation == "continuous"


@once_a_run
def has_evicted(run: SavedRun) -> bool:
    return any(turn.measures.evicted_tokens for turn in run.turns)


@once_a_run
def evicted_nothing(run: SavedRun) -> bool:
    """Whether a cache that has a budget, a ratio or a threshold answered without ever removing a token."""
    has_output = any(turn.has_output for turn in run.task.evaluated_turns(run.turns))
    return can_evict(run) and has_output and not has_evicted(run)


def can_evict(run: SavedRun) -> bool:
    return any(limit is not None for limit in (run.spec.budget, run.spec.ratio, run.spec.threshold))


def schedule_of(run: SavedRun) -> str | None:
    """None for a run that compressed its prompts and did not record when."""
    return run.spec.schedule or (None if _has_compressed(run) else "every_token")


@once_a_run
def _has_compressed(run: SavedRun) -> bool:
    return any(turn.measures.compressed_cache_bytes is not None for turn in run.turns)


@once_a_run
def _rounding(run: SavedRun) -> float:
    """A head keeps whole tokens, so a prompt's share can be off by one token's."""
    one_token = [1 / turn.span.compressed_at(run.spec.schedule or "") for turn in run.turns if turn.span]
    return fmean(one_token or [0]) + 0.5 * 10.0**-_DECIMALS
