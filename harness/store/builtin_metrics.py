"""The built-in metrics' value for each turn, kept beside the journal so that they are computed once."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from harness.files.atomic import replacing
from harness.store.layout import METRIC_VALUES
from harness.store.parsing import DAMAGE, parse_object
from harness.store.saved_run import SavedRun

MetricValues = dict[str, NDArray[np.float64]]


@dataclass(frozen=True)
class ScoredTurns:
    values: MetricValues  # each metric that some turn has; NaN stands for a turn that lacks it
    extracted: list[str | None]
    failures: dict[str, str]  # for a metric that raised, where and why


def read_metric_values(run: SavedRun, code_sha256: str) -> ScoredTurns | None:
    """Gives None unless they were stored for this very journal, by this very code."""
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
