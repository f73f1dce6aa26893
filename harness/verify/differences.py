"""Where a rerun leaves a saved run, and what else has changed between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from harness.records import first_difference
from harness.store.saved_run import SavedRun, Turn, attempts_of, environment

TurnKey = tuple[str, int, int]


@dataclass(frozen=True)
class Difference:
    """The first place in one conversation at which two runs part."""

    stored: Turn
    fresh: Turn
    part: Literal["context", "response", "prompt", "response text", "finish reason"]
    index: int | None = None  # in `added_ids` or `response_ids`


def key_of(turn: Mapping[Any, Any]) -> TurnKey:
    return turn["prompt_id"], turn["turn"], turn["sample_index"]


def common_turns(stored: SavedRun, fresh: SavedRun) -> list[tuple[Turn, Turn]]:
    by_key = {key_of(turn): turn for turn in fresh.turns}
    return [(turn, by_key[key_of(turn)]) for turn in stored.turns if key_of(turn) in by_key]


def differences(stored: SavedRun, fresh: SavedRun) -> list[Difference]:
    found: dict[int, Difference] = {}
    for old, new in common_turns(stored, fresh):
        if new["conversation"] not in found and (difference := compare_turns(old, new)):
            found[new["conversation"]] = difference
    return list(found.values())


def compare_turns(stored: Turn, fresh: Turn) -> Difference | None:
    if (index := first_difference(stored["added_ids"], fresh["added_ids"])) is not None:
        return Difference(stored, fresh, "context", index)
    if stored["kept_tokens"] != fresh["kept_tokens"]:
        return Difference(stored, fresh, "context", 0)
    if (index := first_difference(stored["response_ids"], fresh["response_ids"])) is not None:
        return Difference(stored, fresh, "response", index)
    if stored["prompt"] != fresh["prompt"]:
        return Difference(stored, fresh, "prompt")
    if stored["response"] != fresh["response"]:
        return Difference(stored, fresh, "response text")
    return Difference(stored, fresh, "finish reason") if stored["finish_reason"] != fresh["finish_reason"] else None


def place(turn: Mapping[Any, Any]) -> str:
    sample = f", sample {turn['sample_index']}" if turn["sample_index"] else ""
    return f"prompt {turn['prompt_id']}, turn {turn['turn']}{sample}"


def missing_turns(stored: SavedRun, fresh: SavedRun) -> Iterator[str]:
    """Turns that one side should have and lacks."""
    asked = {
        (run.manifest["prompts_sha256"], run.manifest["settings"].get("sampling.samples")) for run in (stored, fresh)
    }
    for name, run, other in (("the rerun", fresh, stored), ("the saved run", stored, fresh)):
        if len(asked) == 1 and run.manifest["status"] == "done":
            keys = {key_of(turn) for turn in run.turns}
            yield from (
                f"{place(turn)}: it is missing from {name}." for turn in other.turns if key_of(turn) not in keys
            )


def changes(stored: SavedRun, fresh: SavedRun) -> list[str]:
    """All that could explain a difference."""

    def facts(run: SavedRun) -> dict[str, Any]:
        own = {"back end": run.manifest["backend"], "largest batch": round(run.largest_batch)}
        own |= {"compute path": run.manifest.get("compute_path")}
        own |= {"processes that wrote it": len(attempts_of(run.manifest))}
        return {**run.manifest["settings"], "hash of the prompts": run.manifest["prompts_sha256"], **own}

    before, after = attempts_of(stored.manifest), attempts_of(fresh.manifest)
    moved = dict.fromkeys(change for attempt in before for change in environment_changes(attempt, after[0]))
    return [*_changes(facts(stored), facts(fresh)), *moved]


def environment_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    old, new = environment(before), environment(after)
    return _changes(old, {name: new.get(name) for name in old})


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    def shown(value: object) -> str:
        return "none" if value is None else str(value)

    return [
        f"{name} was {shown(old.get(name))}, now {shown(new.get(name))}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
