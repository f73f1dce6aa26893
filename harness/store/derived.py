"""Files that only spare work, and say what they were made from. Each may be deleted at any time."""

import hashlib
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from harness.errors import WriteError, writing
from harness.files.text import text_sha256
from harness.files.writing import replacing, write_json
from harness.store.layout import (
    FINDING,
    JOURNAL,
    METRIC_VALUES,
    REPLAYED,
    SCORES,
    TABLE_RECORD,
    TEACHER_FORCED,
    TIMINGS,
    folder_lock,
    scores_lock,
)
from harness.store.manifest import harness_sha256
from harness.store.parsing import DAMAGE, parse_object, read_stored
from harness.store.saved_run import SavedRun

MetricValues = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class ScoredTurns:
    """The built-in metrics of a run's turns, kept beside the journal so that they are computed once."""

    values: MetricValues  # each metric that some turn has; NaN stands for a turn that lacks it
    extracted: list[str | None]
    failures: dict[str, str]  # for a metric that raised, where and why


def read_metric_values(run: SavedRun, code_sha256: str) -> ScoredTurns | None:
    """They count only if they were stored for this very journal, by this very code."""
    with suppress(OSError, *DAMAGE):
        stored = parse_object((run.path / METRIC_VALUES).read_bytes())
        if (stored["journal_sha256"], stored["code_sha256"]) == (run.journal.sha256, code_sha256):
            values = {name: np.array(row, float).reshape(len(run.turns)) for name, row in stored["values"].items()}
            extracted = [text for text, _ in zip(stored["extracted"], run.turns, strict=True)]
            return ScoredTurns(values, extracted, dict(stored["failures"]))
    return None


def write_metric_values(run: SavedRun, code_sha256: str, scored: ScoredTurns) -> None:
    """Stores the values. Call it under the folder's lock."""
    lists = {
        name: [None if math.isnan(value) else value for value in row.tolist()] for name, row in scored.values.items()
    }
    stored = {"journal_sha256": run.journal.sha256, "code_sha256": code_sha256, **vars(scored), "values": lists}
    with replacing(run.path / METRIC_VALUES) as unfinished:
        unfinished.write_text(json.dumps(stored) + "\n", encoding="utf-8")


class TableRecord(BaseModel):
    """Which tables were last written into a folder, and from what.

    A command that writes its tables elsewhere can replace a run's scores or timings, and so outdate the folder's own.
    """

    csv_files: list[str]
    scores_and_timings_sha256: str
    harness_sha256: str | None = None  # of the code that wrote them


def read_table_record(out: Path) -> TableRecord | None:
    try:
        return TableRecord.model_validate_json((out / TABLE_RECORD).read_bytes())
    except (OSError, ValidationError):
        return None


def write_table_record(out: Path, record: TableRecord) -> None:
    """Stores the record. Call it under the folder's lock."""
    write_json(out / TABLE_RECORD, record.model_dump())


def scores_and_timings_sha256(runs: Sequence[SavedRun]) -> str:
    files = [run.path / name for run in runs for name in (SCORES, TIMINGS)]
    hashes = [hashlib.sha256(read_stored(file)).hexdigest() if file.is_file() else None for file in files]
    return text_sha256(json.dumps(hashes))


def write_finding(out: Path, runs: Sequence[SavedRun], finding: str) -> None:
    """Saves a sweep's finding, so that `list` need not read its journals."""
    with writing(out), folder_lock(out):
        write_json(out / FINDING, {"finding": finding, "state": _state(runs)})


def read_finding(out: Path, runs: Sequence[SavedRun]) -> str | None:
    """There is none once the runs or the harness have changed since."""
    with suppress(OSError, *DAMAGE):
        stored = parse_object((out / FINDING).read_bytes())
        if stored["state"] == _state(runs):
            return str(stored["finding"])
    return None


def _state(runs: Sequence[SavedRun]) -> str:
    """Hashes what a finding rests on. The large files only grow, so their sizes stand for them."""
    states = []
    for run in runs:
        files = [run.path / JOURNAL, run.path / TEACHER_FORCED]
        sizes = [file.stat().st_size if file.is_file() else None for file in files]
        states.append([run.run_id, run.manifest.status, sizes])
    return text_sha256(json.dumps([harness_sha256(), states, scores_and_timings_sha256(runs)]))


def read_replayed(run: SavedRun) -> dict[str, object]:
    """The code under which a replay last gave the run's saved turns."""
    with suppress(OSError, *DAMAGE):
        return parse_object((run.path / REPLAYED).read_bytes())
    return {}


def write_replayed(run: SavedRun, state: dict[str, object]) -> None:
    """A folder that cannot be written is replayed again the next time."""
    with suppress(WriteError), writing(run.path), scores_lock(run.path):
        write_json(run.path / REPLAYED, state)
