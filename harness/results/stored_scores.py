"""A run's scores that its journal cannot give again: those of a user's metric, and of a judge."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.results.differences import TurnKey
from harness.results.folder import SCORES, scores_lock
from harness.results.writer import write_text
from harness.textfile import read_text


@dataclass(frozen=True)
class Scores:
    source: Mapping[str, Any]  # a metric's _target_ and arguments, or the file that they came from
    values: Mapping[TurnKey, float] = field(default_factory=dict)  # none for a built-in metric that was asked for


def read_scores(run: Path) -> dict[str, Scores]:
    """By name, the latest first."""
    if not (run / SCORES).is_file():
        return {}
    try:
        return {
            name: Scores(stored["source"], {(row[0], row[1], row[2]): float(row[3]) for row in stored["values"]})
            for name, stored in json.loads(read_text(run / SCORES)).items()
        }
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{run / SCORES} is damaged. Delete it, and add its scores again by `report`.") from error


def add_scores(run: Path, added: Mapping[str, Scores]) -> None:
    """Replaces those of the same name."""
    try:
        with scores_lock(run):
            every = dict(added) | {name: scores for name, scores in read_scores(run).items() if name not in added}
            stored = {
                name: {"source": scores.source, "values": [[*key, value] for key, value in scores.values.items()]}
                for name, scores in every.items()
            }
            write_text(run / SCORES, json.dumps(stored, default=repr) + "\n")
    except OSError as error:
        raise InputError(f"Scores cannot be saved in {run}: {error.strerror}.") from error
