"""The built-in metrics' value for each turn, kept beside the journal so that they are computed once."""

import json
import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from harness.files.atomic import replacing
from harness.store.layout import METRIC_VALUES
from harness.store.parsing import DAMAGE, parse_object
from harness.store.saved_run import SavedRun

MetricValues = dict[str, NDArray[np.float64]]


def read_metric_values(run: SavedRun, code_sha256: str) -> MetricValues | None:
    """Gives None unless they were stored for this very journal, by this very code."""
    with suppress(OSError, *DAMAGE):
        stored = parse_object((run.path / METRIC_VALUES).read_bytes())
        if (stored["journal_sha256"], stored["code_sha256"]) == (run.journal.sha256, code_sha256):
            return {name: np.array(values, float).reshape(len(run.turns)) for name, values in stored["values"].items()}
    return None


def write_metric_values(run: SavedRun, code_sha256: str, values: MetricValues) -> None:
    """Stores the values. Call it under the folder's lock."""
    lists = {name: [None if math.isnan(value) else value for value in row.tolist()] for name, row in values.items()}
    stored = {"journal_sha256": run.journal.sha256, "code_sha256": code_sha256, "values": lists}
    with replacing(run.path / METRIC_VALUES) as unfinished:
        unfinished.write_text(json.dumps(stored) + "\n", encoding="utf-8")
