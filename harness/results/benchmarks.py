"""What the results of RULER, LongBench and the needles need besides those of any prompts."""

from collections.abc import Iterable, Sequence

import pandas as pd

from harness.metrics.benchmarks import BY_TASK
from harness.metrics.requested import ACCURACY
from harness.results.breakdown.grouping import break_down
from harness.results.collection import Results
from harness.store.saved_run import SavedRun


def has_needles(runs: Iterable[SavedRun]) -> bool:
    return any(run.settings.get("prompts.benchmark") == "needles" for run in runs)


def benchmark_metrics(results: Results) -> Sequence[str]:
    """Gives the score of each benchmark that some finished run was on."""
    finished = results.finished
    names = list(BY_TASK)
    if has_needles(finished.runs):
        names.append(ACCURACY)
    return [name for name in names if name in finished.metric_kinds and name not in finished.measured[0].replaced]


def tasks_table(results: Results) -> pd.DataFrame:
    """Gives a row for each setting and task."""
    tables = []
    for name in benchmark_metrics(results):
        table = break_down(results, name, ["setting", "category"]).table
        renamed = {"category": "task", name: "mean", f"{name}_low": "mean_low", f"{name}_high": "mean_high"}
        table = table.rename(columns=renamed)
        table.insert(2, "metric", name)
        tables.append(table)
    return pd.concat(tables) if tables else pd.DataFrame()
