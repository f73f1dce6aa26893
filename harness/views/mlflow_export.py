"""Copies runs into MLflow, with their settings, metrics and files."""

import datetime
import logging
import os
import re
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from harness.analysis.columns import SUMMARY_COLUMNS
from harness.analysis.labels import as_typed, varying_keys
from harness.analysis.results import Results
from harness.analysis.table_files import write_csv
from harness.analysis.timing import has_own_times
from harness.errors import InputError, RunError, first_line
from harness.files.secrets import redacted
from harness.records import LABEL_COLUMNS
from harness.store.contexts import files_of
from harness.store.layout import CONTEXTS, TURNS_CSV, sweep_folder
from harness.store.saved_run import SavedRun
from harness.wording import Note, counted

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_SQLITE = "sqlite:///"
_DEFAULT_EXPERIMENT = "harness"
# These hold during an export, unless the user has set them. MLflow's own retries wait minutes for a dead server.
_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2"}

# A metric's values, by its name and MLflow's step.
Figures = dict[tuple[str, int], float]

# A rerun has its original's id, and is told from it by its journal. A folder that was moved keeps both.
_IDENTITY = "harness.identity"
_LONGEST_VALUE = 6000  # MLflow's limit for a parameter, in characters
_LONGEST_NAME = 250
_PER_BATCH = [column.name for column in SUMMARY_COLUMNS if column.is_per_batch]


@dataclass(frozen=True)
class Experiment:
    client: "MlflowClient"
    id: str
    name: str
    uri: str  # of its store, without any login


def log_runs(results: Results, to: str, note: Note, notice: str) -> list[str]:
    """Returns MLflow's id for each run. A run that the experiment holds already is brought up to date."""
    caveats = [notice, *results.caveats] if notice else results.caveats
    figures = {run: _figures(results, run) for run in results.runs}
    with open_experiment(to) as experiment:
        ids = []
        added = 0
        for run in results.runs:
            logged, is_new = _find_or_create(experiment, run, results.labels[run.run_id])
            added += is_new
            _log_settings(experiment, logged, run, note)
            _log_metrics(experiment, logged, figures[run])
            _log_tags(experiment, logged, run, results)
            _log_files(experiment, logged, run, results, caveats)
            _log_contexts(experiment, logged, run, note)
            experiment.client.set_terminated(logged.info.run_id, "FINISHED", _milliseconds(run.manifest.ended))
            ids.append(str(logged.info.run_id))
    note(f"Added {counted(added, 'run')} to the experiment {experiment.name} in {experiment.uri}")
    if added < len(ids):
        note(f"Updated {counted(len(ids) - added, 'run')} that it held already.")
    return ids


@contextmanager
def open_experiment(to: str) -> Iterator[Experiment]:
    """Finds or makes the experiment. Whatever MLflow raises within the block becomes a message for the user."""
    database = _local_database(to)
    if database is None:
        uri = to if _is_uri(to) else Path(to).expanduser().resolve().as_uri()
    else:
        uri = f"{_SQLITE}{database}"
        _require_writable(database)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _DEFAULT_EXPERIMENT
    with _quiet_mlflow():
        try:
            from mlflow import MlflowClient

            client = MlflowClient(uri)
            experiment_id = _experiment_id(client, name, database)
        except Exception as error:  # each kind of store raises errors of its own
            raise InputError(redacted(f"The MLflow store {uri} cannot be used: {first_line(error)}")) from error
        try:
            yield Experiment(client, experiment_id, name, redacted(uri))
        except (InputError, RunError, BrokenPipeError):
            raise
        except Exception as error:
            cause = f"The export to {uri} stopped: {first_line(error)}\nThe same command goes on from there."
            raise RunError(redacted(cause)) from error


def _figures(results: Results, run: SavedRun) -> Figures:
    summary = results.summary
    if not has_own_times(run):
        summary = summary.drop(columns=_PER_BATCH)
    labels = [*LABEL_COLUMNS, *varying_keys([one.spec.by_key for one in results.runs])]
    figures: Figures = {}
    for prefix, table, step_column in (
        ("", summary, None),
        ("comparison/", results.comparison, None),
        ("speed/", results.speed, "context_tokens"),
        ("recall/", results.recall, "distance"),
    ):
        rows = table[table["run_id"] == run.run_id].drop(columns=labels, errors="ignore")
        for row in rows.select_dtypes("number").to_dict("records"):
            step = int(row.pop(step_column)) if step_column else 0
            for name, value in row.items():
                if pd.notna(value):
                    figures[prefix + _mlflow_name(str(name)), step] = float(value)
    return figures


def _mlflow_name(name: str) -> str:
    """Replaces the characters that MLflow refuses in a name. Users name their own metrics and template variables."""
    return re.sub(r"[^\w.\- ]", "_", name)


def _find_or_create(experiment: Experiment, run: SavedRun, label: str) -> tuple["Run", bool]:
    """MLflow's copy of the run, and whether it is new."""
    identity = f"{run.saved_id}-{run.journal.sha256}"
    found = experiment.client.search_runs([experiment.id], f"tags.`{_IDENTITY}` = '{identity}'", max_results=1)
    if found:
        return found[0], False
    started = _milliseconds(run.manifest.started)
    return experiment.client.create_run(experiment.id, started, {_IDENTITY: identity}, label[:_LONGEST_NAME]), True


def _milliseconds(moment: str | None) -> int | None:
    return None if moment is None else int(1000 * datetime.datetime.fromisoformat(moment).timestamp())


def _log_settings(experiment: Experiment, logged: "Run", run: SavedRun, note: Note) -> None:
    from mlflow.entities import Param

    settings = {"cache": run.manifest.cache, "template": run.manifest.template} | run.spec.by_key
    params = []
    for key, value in settings.items():
        text = as_typed(value)
        if len(text) > _LONGEST_VALUE:
            note(f"Warning: MLflow keeps {_LONGEST_VALUE:,} characters of {key}. The run's config.yaml has it whole.")
        if _mlflow_name(key) not in logged.data.params:  # MLflow lets no parameter change
            params.append(Param(_mlflow_name(key), text[:_LONGEST_VALUE]))
    experiment.client.log_batch(logged.info.run_id, params=params, synchronous=True)


def _log_metrics(experiment: Experiment, logged: "Run", figures: Figures) -> None:
    """Logs only what is new or has changed, since MLflow would add a point to a metric's history each time."""
    from mlflow.entities import Metric

    held: Figures = {(name, 0): value for name, value in logged.data.metrics.items()}
    for name in {name for name, step in figures if step} & logged.data.metrics.keys():
        history = experiment.client.get_metric_history(logged.info.run_id, name)
        held |= {(name, point.step): point.value for point in sorted(history, key=lambda point: point.timestamp)}
    now = int(1000 * time.time())
    changed = [
        Metric(name, value, now, step) for (name, step), value in figures.items() if held.get((name, step)) != value
    ]
    experiment.client.log_batch(logged.info.run_id, metrics=changed, synchronous=True)


def _log_tags(experiment: Experiment, logged: "Run", run: SavedRun, results: Results) -> None:
    from mlflow.entities import RunTag

    tags = {"harness.run_id": run.saved_id, "harness.sweep": str(sweep_folder(run.path) or run.path.resolve())}
    baseline = next((pair.baseline for pair in results.pairs if pair.run is run), None)
    if baseline is not None:
        tags["harness.baseline_run_id"] = baseline.saved_id
    environment = run.manifest.processes[-1].environment
    tags |= {_mlflow_name(f"environment.{name}"): str(fact) for name, fact in environment.items() if fact is not None}
    experiment.client.log_batch(logged.info.run_id, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)


def _log_files(experiment: Experiment, logged: "Run", run: SavedRun, results: Results, caveats: Sequence[str]) -> None:
    for file in _files_below(run.path):
        below = file.parent.relative_to(run.path)
        experiment.client.log_artifact(logged.info.run_id, str(file), below.as_posix() if below.parts else None)
    turns = results.brief_turns[results.brief_turns["run_id"] == run.run_id]
    with tempfile.TemporaryDirectory() as folder:
        turns = turns.assign(response_ids=turns["response_ids"].map(str))
        write_csv(Path(folder, TURNS_CSV), turns, always_marked=True)
        # Written even when it is empty, so that it replaces the caveats of an earlier export.
        Path(folder, "caveats.txt").write_text("".join(f"{caveat}\n" for caveat in caveats), "utf-8", "replace")
        experiment.client.log_artifacts(logged.info.run_id, folder)


def _log_contexts(experiment: Experiment, logged: "Run", run: SavedRun, note: Note) -> None:
    """Puts the run's long prompts where a run outside any sweep has them, so that a download of its files is whole."""
    lacking = []
    for file in files_of(run.contents):
        if file.is_symlink() or not file.is_file():
            lacking.append(file)
        elif file.parent.parent != run.path.resolve():  # or it went with the run's folder
            experiment.client.log_artifact(logged.info.run_id, str(file), CONTEXTS)
    if lacking:
        note(
            f"Warning: MLflow's copy of {run.saved_id} lacks {counted(len(lacking), 'file')} with long prompts, "
            f"such as {lacking[0]}, which is missing or is a link."
        )


def _files_below(folder: Path) -> Iterator[Path]:
    """Follows no link, since one in someone else's results could lead to a private file."""
    for path in sorted(folder.glob("[!.]*")):
        if path.is_symlink():
            continue
        if path.is_dir():
            yield from _files_below(path)
        elif path.is_file():
            yield path


def _local_database(to: str) -> Path | None:
    """The SQLite file that `to` stands for, or None for any other store."""
    if to.startswith(_SQLITE):
        return Path(to.removeprefix(_SQLITE)).expanduser().resolve()
    path = Path(to).expanduser().resolve()
    is_file_store = any(path.glob("*/meta.yaml"))  # MLflow's older kind, which a database beside it would hide
    if _is_uri(to) or is_file_store:
        return None
    return path if path.suffix == ".db" else path / "mlflow.db"


def _is_uri(to: str) -> bool:
    return "://" in to or to.startswith("file:") or to == "databricks"


def _require_writable(database: Path) -> None:
    """Refuses a database that cannot be opened. MLflow would retry a file that it cannot open for over a minute."""
    if "?" in str(database):
        raise InputError(f"{database} has a question mark, which ends the path in a URI. Name another place by --to.")
    try:
        database.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA schema_version")
    except OSError as error:
        raise InputError(f"{database.parent} cannot be made: {error.strerror}. Name another place by --to.") from error
    except sqlite3.Error as error:
        raise InputError(f"{database} cannot be opened: {error}. Name another place by --to.") from error


@contextmanager
def _quiet_mlflow() -> Iterator[None]:
    """Turns off MLflow's telemetry and its notes on database tables, and leaves the process as it was found."""
    added = {name: value for name, value in _ENVIRONMENT.items() if name not in os.environ}
    logger = logging.getLogger("mlflow.store.db.utils")
    os.environ.update(added)
    logger.addFilter(_is_warning)
    try:
        yield
    finally:
        logger.removeFilter(_is_warning)
        for name in added:
            del os.environ[name]


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


def _experiment_id(client: "MlflowClient", name: str, database: Path | None) -> str:
    found = client.get_experiment_by_name(name)
    if found is None:
        # MLflow would put a local store's files below the working folder, wherever the database is.
        files = None if database is None else (database.parent / "mlartifacts").as_uri()
        return str(client.create_experiment(name, artifact_location=files))
    if found.lifecycle_stage != "active":
        raise InputError(f"its experiment {name} was deleted. Restore it, or name another by MLFLOW_EXPERIMENT_NAME.")
    return str(found.experiment_id)
