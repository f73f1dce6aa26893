"""A run's scores that its journal cannot give again: those of a user's metric, and of a judge."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError, writing
from harness.files.text import read_text
from harness.store.layout import SCORES, scores_lock
from harness.store.writer import write_text
from harness.verify.differences import TurnKey


@dataclass(frozen=True)
class Scores:
    source: Mapping[str, Any]  # a metric's _target_ and arguments, or the file that they came from
    values: Mapping[TurnKey, float] = field(default_factory=dict)  # none for a built-in metric that was asked for
    turns: int | None = None  # that the run had when a metric was computed


def read_scores(run: Path) -> dict[str, Scores]:
    """By name, the latest first."""
    if not (run / SCORES).is_file():
        return {}
    try:
        return {
            name: Scores(stored["source"], dict(map(_score, stored["values"])), stored.get("turns"))
            for name, stored in json.loads(read_text(run / SCORES)).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{run / SCORES} is damaged. Delete it, and add its scores again by `report`.") from error


def _score(row: list[Any]) -> tuple[TurnKey, float]:
    prompt_id, turn, sample, value = row
    return (prompt_id, turn, sample), value if isinstance(value, bool) else float(value)


def add_scores(run: Path, added: Mapping[str, Scores]) -> None:
    """Replaces those of the same name."""
    with writing(run / SCORES), scores_lock(run):
        every = dict(added) | {name: scores for name, scores in read_scores(run).items() if name not in added}
        stored = {
            name: {
                "source": scores.source,
                "turns": scores.turns,
                "values": [[*key, value] for key, value in scores.values.items()],
            }
            for name, scores in every.items()
        }
        write_text(run / SCORES, json.dumps(stored, default=repr) + "\n")
