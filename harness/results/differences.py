"""Where a rerun leaves a saved run, and what else has changed between them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from harness.errors import InputError, first_line
from harness.records import first_difference
from harness.results.folder import JOURNAL, TOKENS_PARQUET, TURNS_PARQUET
from harness.results.saved import SavedRun, Turn, attempts_of, environment

TurnKey = tuple[str, int, int]
# By run_id and turn: the token ids that each table holds.
TableIds = dict[tuple[str, TurnKey], dict[str, list[int]]]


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


def place(turn: Turn) -> str:
    sample = f", sample {turn['sample_index']}" if turn["sample_index"] else ""
    return f"prompt {turn['prompt_id']}, turn {turn['turn']}{sample}"


def flaws(stored: SavedRun, fresh: SavedRun, tables: TableIds) -> Iterator[str]:
    """Turns that are lost or doubled, and stored copies of a token that disagree with one another."""
    keys: set[TurnKey] = set()
    for turn in stored.turns:
        if key_of(turn) in keys:
            yield f"{place(turn)} is in the saved journal twice."
        keys.add(key_of(turn))
        scored = stored.manifest["settings"]["task.kind"] == "score"
        ids = turn["added_ids"][1:] if scored else turn["response_ids"]
        copies = {JOURNAL: [token["token_id"] for token in turn["tokens"]]}
        for file, copy in (copies | tables.get((stored.manifest["run_id"], key_of(turn)), {})).items():
            index = first_difference(copy, turn["response_ids"] if file == TURNS_PARQUET else ids)
            if index is not None:
                own, other = (values[index] if index < len(values) else "nothing" for values in (copy, ids))
                yield f"{place(turn)}, token {index}: {file} holds {own}, where the turn's own ids have {other}."

    if _same_turns_asked(stored, fresh):
        fresh_keys = {key_of(turn) for turn in fresh.turns}
        yield from (
            f"{place(turn)} is missing from the rerun." for turn in stored.turns if key_of(turn) not in fresh_keys
        )
        if stored.manifest["status"] == "done":
            yield from (
                f"{place(turn)} is missing from the saved run." for turn in fresh.turns if key_of(turn) not in keys
            )


def _same_turns_asked(stored: SavedRun, fresh: SavedRun) -> bool:
    one, other = (
        (run.manifest["prompts_sha256"], run.manifest["settings"].get("sampling.samples")) for run in (stored, fresh)
    )
    return one == other


def table_ids(out: Path) -> TableIds:
    """The token ids in a folder's Parquet tables. A sweep that was killed has none, or only its earlier turns."""
    found: TableIds = {}
    for file, column in ((TURNS_PARQUET, "response_ids"), (TOKENS_PARQUET, "token_id")):
        if not (out / file).is_file():
            continue
        try:
            table = pd.read_parquet(out / file, columns=["run_id", "prompt_id", "turn", "sample_index", column])
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{out / file} is damaged: {first_line(error)}\nDelete it to verify the rest.") from error
        for run_id, prompt_id, turn, sample, value in table.itertuples(index=False, name=None):
            ids = found.setdefault((run_id, (prompt_id, turn, sample)), {}).setdefault(file, [])
            ids += [int(token_id) for token_id in value] if file == TURNS_PARQUET else [value]
    return found


def changes(stored: SavedRun, fresh: SavedRun) -> list[str]:
    """All that could explain a difference."""

    def facts(run: SavedRun) -> dict[str, Any]:
        widest = max((turn["measures"]["batch_size"] or 1 for turn in run.turns), default=1)
        own = {"back end": run.manifest["backend"], "largest batch": round(widest)}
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
