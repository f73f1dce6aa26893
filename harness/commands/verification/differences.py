"""Finds where a rerun diverges from a saved run, and what else has changed between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from harness.commands.verification.verdicts import tolerance_of
from harness.records import TurnRecord, first_difference
from harness.runner.plan import PlannedRun
from harness.store.manifest import environment_changes
from harness.store.migration import is_saved_response
from harness.store.saved_run import SavedRun
from harness.wording import describe_changes, listed

TurnPairs = Sequence[tuple[TurnRecord, TurnRecord]]  # the stored turn, and the rerun's


@dataclass(frozen=True)
class Difference:
    """The first place in one conversation at which two runs diverge."""

    stored: TurnRecord
    fresh: TurnRecord
    part: Literal["context", "response", "prompt", "response text", "finish reason"]
    index: int | None = None  # in `added_ids` or `response_ids`


class Rerun:
    """A rerun beside the saved run that it repeats."""

    def __init__(self, planned: PlannedRun, stored: SavedRun, fresh: SavedRun) -> None:
        self.planned = planned
        self.stored = stored
        self.fresh = fresh
        self.has_tokens = stored.capabilities.has_tokenizer and fresh.capabilities.has_tokenizer
        self.tolerance = max(map(tolerance_of, (stored, fresh))) if self.has_tokens else 0.0
        by_key = {turn.key: turn for turn in fresh.turns}
        self.common = [(turn, by_key[turn.key]) for turn in stored.turns if turn.key in by_key]
        self.alike = []  # the common turns that come before their conversation's divergence
        first: dict[int, Difference] = {}
        for old, new in self.common:
            if new.conversation in first:
                continue
            difference = compare_turns(old, new)
            if difference is None:
                self.alike.append((old, new))
            else:
                first[new.conversation] = difference
        self.divergences = list(first.values())

    @property
    def repeats_failure(self) -> bool:
        """Whether it got as far as the saved run, and failed for the same cause. An error's later lines name paths."""
        before, now = ((run.manifest.error or "").partition("\n")[0] for run in (self.stored, self.fresh))
        return bool(before) and before == now and len(self.common) == len(self.stored.turns)


def compare_turns(stored: TurnRecord, fresh: TurnRecord) -> Difference | None:
    if not (stored.has_token_ids and fresh.has_token_ids):
        return _compare_texts(stored, fresh)
    if stored.added != fresh.added:
        return Difference(stored, fresh, "context", first_difference(stored.added_ids, fresh.added_ids))
    if stored.kept_tokens != fresh.kept_tokens:
        return Difference(stored, fresh, "context", 0)
    if stored.response_ids != fresh.response_ids:
        return Difference(stored, fresh, "response", first_difference(stored.response_ids, fresh.response_ids))
    if stored.prompt_text != fresh.prompt_text:
        return Difference(stored, fresh, "prompt")
    if not is_saved_response(stored.response, fresh.response) or stored.parsed not in (None, fresh.parsed):
        return Difference(stored, fresh, "response text")
    if stored.finish_reason != fresh.finish_reason:
        return Difference(stored, fresh, "finish reason")
    return None


def missing_turns(stored: SavedRun, fresh: SavedRun) -> Iterator[str]:
    """Describes each turn that one side should have and lacks."""
    asked = {(run.manifest.prompts_sha256, run.spec.sampling.samples) for run in (stored, fresh)}
    if len(asked) > 1:
        return
    for name, run, other in (("the rerun", fresh, stored), ("the saved run", stored, fresh)):
        if run.is_done:
            keys = {turn.key for turn in run.turns}
            yield from (f"{turn.key}: it is missing from {name}." for turn in other.turns if turn.key not in keys)


def changes(stored: SavedRun, fresh: SavedRun) -> list[str]:
    """Describes every change in the code, the settings and the environment that could explain a difference."""
    unrecorded = set(fresh.manifest.keys_outside_id) - stored.spec.by_key.keys()

    def facts(run: SavedRun) -> dict[str, Any]:
        settings = {key: value for key, value in run.spec.by_key.items() if key not in unrecorded}
        return settings | {
            "hash of the prompts": run.manifest.prompts_sha256,
            "served model": run.manifest.served_model,
            "server's fingerprint": run.manifest.server_fingerprint,
            "back end": run.manifest.backend,
            "largest batch": round(run.largest_batch) if run.capabilities.has_cache else run.manifest.batch_limit,
            "attention kernel": run.manifest.attention,
            "compute path": run.manifest.compute_path,
            "processes that wrote it": len(run.manifest.processes),
        }

    environment_now = fresh.manifest.processes[0].environment
    moved = (
        change
        for process in stored.manifest.processes
        for change in environment_changes(process.environment, environment_now)
    )
    return [*_code_changes(stored, fresh), *describe_changes(facts(stored), facts(fresh)), *dict.fromkeys(moved)]


def _compare_texts(stored: TurnRecord, fresh: TurnRecord) -> Difference | None:
    if stored.prompt_text != fresh.prompt_text:
        return Difference(stored, fresh, "prompt")
    if stored.response != fresh.response:
        return Difference(stored, fresh, "response text")
    # A server does not tell an end token from a stop string.
    reasons = {stored.finish_reason, fresh.finish_reason}
    return Difference(stored, fresh, "finish reason") if len(reasons) > 1 and reasons != {"eos", "stop"} else None


def _code_changes(stored: SavedRun, fresh: SavedRun) -> Iterator[str]:
    before = stored.manifest
    now = fresh.manifest
    if before.sources and now.sources:
        yield from before.sources.changes_in(now.sources)
    for key, target in stored.spec.plugins.items():
        if key not in now.code or fresh.spec.plugins[key] != target:
            continue
        changed = f"the code of {target} has changed"
        if key not in before.code:
            if key == "cache" and before.has_other_strategy(now.code[key].sha256, now.strategy_sha256):
                yield changed
        elif before.code[key].sha256 != now.code[key].sha256:
            edited = sorted({path for path, _ in before.code[key].files.items() ^ now.code[key].files.items()})
            yield f"{changed}, in {listed(edited)}" if edited else changed
