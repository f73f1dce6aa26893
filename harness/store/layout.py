"""The files of a results folder, and its locks. docs/results.md shows the tree."""

from pathlib import Path

from filelock import BaseFileLock, FileLock

DEFAULT_FOLDER = "outputs"  # holds the sweeps that name no `out`
_RUNS = "runs"
PROMPTS = "prompts"
CONTEXTS = "contexts"
KEPT = "kept"
FOLDER_LOCK = ".harness.lock"

# In a run's own folder.
CONFIG = "config.yaml"
MANIFEST = "manifest.json"
JOURNAL = "journal.jsonl"
TEMPLATE = "template.jinja"
CODE = "code"
TEACHER_FORCED = "followed.jsonl"
TIMINGS = "timings.json"
KEPT_TURNS = "kept.jsonl"
SCORES = "scores.json"
VERDICTS = "verdicts.jsonl"
METRIC_VALUES = "metrics.json"
REPLAYED = ".replayed.json"

# In the sweep's folder. All of these are made from the runs' own files.
TURNS_PARQUET = "turns.parquet"
TURNS_CSV = "turns.csv"
TOKENS_PARQUET = "tokens.parquet"
SUMMARY_CSV = "summary.csv"
COMPARISON_CSV = "comparison.csv"
PAIRED_TURNS_CSV = "paired_turns.csv"
METRICS_CSV = "metrics.csv"
RANKING_CSV = "ranking.csv"
SPEED_CSV = "speed.csv"
DECISION_CSV = "decision.csv"
TASKS_CSV = "tasks.csv"
JUDGE_CSV = "judge.csv"
VERDICTS_CSV = "verdicts.csv"
TABLE_RECORD = ".tables.json"
FINDING = ".finding.json"
VERIFICATION = "verification.json"
SEARCH_RESULTS = "optimization_results.yaml"
LAUNCHER_LOGS = "launcher"
REPORT = "report.html"
FIGURES = "figures"
# In the order of the page, where the first that applies leads.
FIGURE_NAMES = (
    "recall_by_distance",
    "what_a_budget_buys",
    "metric_by_key",
    "needles_by_depth",
    "metric_by_setting",
    "quality_against_memory",
    "metric_by_memory",
    "two_keys",
    "speed_by_budget",
    "speed_by_batch_size",
    "speed_by_context",
    "loss_along_stream",
    "kl_along_stream",
    "time_along_stream",
    "memory_along_stream",
    "by_category",
    "by_turn",
    "kept_tokens",
)
REPORT_FILES = (REPORT, *(f"{FIGURES}/{name}.{suffix}" for name in FIGURE_NAMES for suffix in ("pdf", "png", "csv")))
REPLACED_FILES = (
    TURNS_PARQUET,
    TURNS_CSV,
    TOKENS_PARQUET,
    SUMMARY_CSV,
    COMPARISON_CSV,
    PAIRED_TURNS_CSV,
    METRICS_CSV,
    RANKING_CSV,
    SPEED_CSV,
    DECISION_CSV,
    TASKS_CSV,
    JUDGE_CSV,
    VERDICTS_CSV,
    TABLE_RECORD,
    FINDING,
    VERIFICATION,
    SEARCH_RESULTS,
    *REPORT_FILES,
)


def runs_folder(out: Path) -> Path:
    return out / _RUNS


def run_path(out: Path, run_id: str) -> Path:
    return runs_folder(out) / run_id


def sweep_folder(run: Path) -> Path | None:
    """The folder of the sweep that holds a run, or None for a run that was taken out of it."""
    runs = run.resolve().parent
    return runs.parent if runs.name == _RUNS else None


def is_run(path: Path) -> bool:
    return (path / JOURNAL).is_file() or ((path / MANIFEST).is_file() and (path / CONFIG).is_file())


def run_of_config(file: Path) -> Path | None:
    """The run whose saved config this file is, or None for any other file."""
    return file.parent if file.name == CONFIG and is_run(file.parent) else None


# The locks that let processes share a results folder. The system releases a lock when its process dies.


def folder_lock(out: Path) -> BaseFileLock:
    """Held to add runs or to write the tables."""
    return FileLock(out / FOLDER_LOCK, preserve_lock_file=True)


def run_lock(run: Path) -> BaseFileLock:
    """Held for a moment to claim a run's conversations, or to write its journal, manifest or comparison."""
    return FileLock(run / FOLDER_LOCK, preserve_lock_file=True, poll_interval=0.005)


def worker_lock(out: Path, launch: str, number: int) -> BaseFileLock:
    """Held by a launcher's worker for as long as it works."""
    return FileLock(out / LAUNCHER_LOGS / f".{launch}-{number}.lock", preserve_lock_file=True, poll_interval=0.25)


def scores_lock(run: Path) -> BaseFileLock:
    """A second lock, so that scores can be added while the run goes on."""
    return FileLock(run / ".scores.lock", preserve_lock_file=True)


def verdicts_lock(run: Path) -> BaseFileLock:
    """Held while a run is judged, so that two processes do not pay for the same verdict."""
    return FileLock(run / ".verdicts.lock", preserve_lock_file=True)
