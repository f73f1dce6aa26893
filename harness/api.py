"""The Python interface."""

import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, overload

import pandas as pd

from harness.analysis.decision import read_bounds
from harness.analysis.kept import AskedTurn
from harness.analysis.long_columns import long_columns, with_whole_texts
from harness.analysis.results import Results
from harness.analysis.run_diff import RunDiff
from harness.commands import analysis, listing
from harness.commands.judging import command as judging
from harness.commands.judging.command import JudgePlan
from harness.commands.judging.settings import read_command
from harness.commands.kept import kept_table
from harness.commands.sweeps import Outcome, Purpose, execute, saved_sweep
from harness.commands.verification.verdicts import Verification
from harness.config.compose import Arguments, Sweep, arguments_from, compose_sweep, typed_values
from harness.config.single_config import read_baseline
from harness.errors import InputError
from harness.views.charts.plot_options import PlotOptions

__all__ = [
    "JudgePlan",
    "Results",
    "RunDiff",
    "Verification",
    "compare",
    "diff",
    "export",
    "judge",
    "kept",
    "list_runs",
    "load",
    "plot",
    "read_turns",
    "report",
    "rerun",
    "resume",
    "run",
    "verify",
]

Place = str | os.PathLike[str]
Overrides = Sequence[str] | Mapping[str, Any]


def run(overrides: Overrides = (), *, config: Place | None = None, trust_code: bool = False) -> Results:
    """Runs what these command-line overrides describe, over a `config` file if given. A sweep needs no `-m`.

    A mapping gives each key one value, as for `ChatModel`. Bad input raises InputError. A run that fails does not
    raise: see `summary.status`.
    """
    arguments = arguments_from(overrides, None if config is None else Path(config), trust_code)
    return _execute(compose_sweep(arguments), _how_to_go_on).results


def rerun(path: Place, overrides: Sequence[str] = (), *, trust_code: bool = False) -> Results:
    """Repeats a saved sweep, or one of its `runs/RUN_ID`, into a new folder."""
    sweep = saved_sweep(Path(path), Arguments(overrides, trust_code=trust_code), in_place=False)
    return _execute(sweep, _how_to_go_on).results


def verify(path: Place, overrides: Sequence[str] = (), *, trust_code: bool = False) -> Verification:
    """Reruns, and compares with the saved tokens."""
    sweep = saved_sweep(Path(path), Arguments(overrides, trust_code=trust_code), in_place=False)
    verification = _execute(sweep, _how_to_go_on, "verify").verification
    assert verification is not None
    return verification


def resume(path: Place, overrides: Sequence[str] = (), *, trust_code: bool = False) -> Results:
    """Finishes the runs of a saved sweep in its own folder."""
    sweep = saved_sweep(Path(path), Arguments(overrides, trust_code=trust_code), in_place=True)
    return _execute(sweep, lambda out: f"harness.resume({str(out)!r})", "resume").results


def load(path: Place) -> Results:
    """Opens the results in a sweep's folder, or in one of its `runs/RUN_ID`."""
    folder = Path(path).expanduser()
    listing.require_results(folder, "load")
    return Results(folder)


def read_turns(*paths: Place, id: str | int) -> pd.DataFrame:
    """One prompt's rows of the results' `turns`. It holds no other prompt's whole text, as that table does."""
    folders = _folders(paths)
    analysis.require_sources(folders, None, "read_turns")
    results = Results(*folders)
    rows = results.brief_turns[results.brief_turns["prompt_id"] == str(id)]
    if rows.empty:
        raise InputError(f"No run has a prompt with the id {id}. The ids are in the column prompt_id of turns.csv.")
    return with_whole_texts(rows, long_columns(results.runs))


def kept(
    path: Place,
    run_id: str | None = None,
    prompt_id: str | int | None = None,
    turn: int | None = None,
    *,
    sample: int | None = None,
    trust_code: bool = False,
    overrides: Overrides = (),
) -> pd.DataFrame:
    """A row for each token of a turn's context, with the share of all heads that held it as the answer began.

    `run_id` may also be a label or a cache's name, and is needed only if several runs evicted. With no `prompt_id` it
    takes the turn on which the runs differ most, and with no `turn` the prompt's last. `overrides` are `compare`'s.
    """
    for name, number in (("turn", turn), ("sample", sample)):
        if not isinstance(number, Integral | None):
            raise InputError(f"{name} takes a whole number, counted from 0, and not {number!r}.")
    changes = typed_values(arguments_from(overrides, None, trust_code))
    analysis.require_model_keys(changes, "kept")
    asked = AskedTurn(None if prompt_id is None else str(prompt_id), turn, sample)
    return kept_table(_folders([path])[0], run_id, asked, trust_code, changes)


def list_runs(path: Place | None = None) -> pd.DataFrame:
    """Lists the sweeps below a folder, the newest last. It imports no torch.

    The folder is by default `outputs`, or the current one where there is none.
    """
    return listing.list_sweeps(listing.default_folder() if path is None else Path(path).expanduser())


def diff(a: Place, b: Place) -> RunDiff:
    """Finds what differs between two saved runs. Each is a `runs/RUN_ID`, or a sweep that has one run."""
    return analysis.diff(*_folders([a, b]))


def compare(
    *paths: Place,
    baseline: Mapping[str, Any] | None = None,
    out: Place | None = None,
    trust_code: bool = False,
    metric: str | None = None,
    ascending: bool = False,
    within: Mapping[str, float] | Sequence[str] | str = (),
    overrides: Overrides = (),
) -> Results:
    """Pairs the runs of these folders with those that have the `baseline` settings, by default `{"cache": "full"}`.

    With a `metric`, it ranks their settings instead: see the results' `ranking`. With bounds, as in
    `within={"kl": 0.02}`, the results' `decision` marks the smallest cache that stays within them. `overrides` may
    give `model.name` and `model.device`: where the runs' model is now, and what to run it on.
    """
    wanted = _baseline(baseline)
    place = None if out is None else os.fspath(out)
    bounds = read_bounds(within)
    changes = typed_values(arguments_from(overrides, None, trust_code))
    if metric is not None and bounds:
        raise InputError("metric ranks settings, and within picks a cache. Give one of them.")
    if metric is not None:
        return analysis.rank(_folders(paths), metric, ascending, wanted, place, trust_code, changes)
    if ascending:
        raise InputError("ascending goes with metric.")
    return analysis.compare(_folders(paths), wanted, place, trust_code, changes, bounds)


def report(
    *paths: Place, out: Place | None = None, metrics: object = None, scores: Place | Sequence[Place] = ()
) -> Results:
    """Rebuilds the tables, figures and page, which are then in the results' `path`. It imports no torch.

    `metrics` are as the key of that name, or functions. They and the files of `scores` are first added to the runs.
    """
    files = [Path(file).expanduser() for file in ([scores] if isinstance(scores, str | os.PathLike) else scores)]
    return analysis.report(_folders(paths), None if out is None else os.fspath(out), metrics, files)


@overload
def judge(
    path: Place | Sequence[Place], overrides: Overrides = (), *, dry_run: Literal[False] = False, **keys: Any
) -> Results: ...
@overload
def judge(
    path: Place | Sequence[Place], overrides: Overrides = (), *, dry_run: Literal[True], **keys: Any
) -> JudgePlan: ...
def judge(
    path: Place | Sequence[Place],
    overrides: Overrides = (),
    *,
    dry_run: bool = False,
    baseline: Mapping[str, Any] | None = None,
    out: Place | None = None,
    **keys: Any,
) -> Results | JudgePlan:
    """Has a model judge the answers in a folder, or in a list of them. See the results' `judge` and `verdicts`.

    The judge's keys are keywords, as in `name="NAME"`, or come in `overrides` as on the command line, as a list or a
    mapping. With `dry_run`, it sends nothing, and gives the number of `requests`.
    """
    values = {f"judge.{key}": value for key, value in keys.items()} | ({} if out is None else {"out": out})
    if isinstance(overrides, Mapping):
        arguments = Arguments(values={**overrides, **values})
    else:
        arguments = Arguments(overrides, values=values)
    folders = _folders([path] if isinstance(path, str | os.PathLike) else path)
    wanted = _baseline(baseline)
    work = judging.preview if dry_run else judging.judge
    return work(folders, read_command(arguments), wanted)


def export(
    *paths: Place,
    format: str,
    to: Place,
    metric: str | None = None,
    rows: str | None = None,
    columns: str | None = None,
    ascending: bool = False,
) -> list[Path] | list[str]:
    """Writes answers for FastChat's judge (`fastchat`) or tables (`latex`, `markdown`), and gives the files.

    With `rows`, it writes one pivoted table of the `metric`. With `mlflow`, `to` is a folder or a tracking URI, and it
    gives MLflow's ids. Unfinished runs are left out.
    """
    if ascending and metric is None:
        raise InputError("ascending goes with metric.")
    if rows is not None:
        return analysis.export_pivot(_folders(paths), format, Path(to).expanduser(), rows, columns, metric, ascending)
    if columns is not None:
        raise InputError("columns goes with rows.")
    return analysis.export(_folders(paths), format, os.fspath(to), metric, ascending)


def plot(
    *paths: Place,
    x: str,
    y: str,
    to: Place,
    hue: str | None = None,
    facet: str | None = None,
    xlabel: str | None = None,
    ylabel: str | None = None,
    title: str | None = None,
    log: str | Sequence[str] | None = None,
) -> list[Path]:
    """Draws `y` against `x` into a PDF, SVG or PNG file, and gives that file and the CSV of its data.

    `log` is "x", "y", or a list of both.
    """
    axes = list(log) if isinstance(log, list | tuple) else [] if log is None else [str(log)]
    return analysis.plot(
        _folders(paths), x, y, hue, facet, Path(to).expanduser(), PlotOptions(xlabel, ylabel, title, axes)
    )


def _execute(sweep: Sweep, how_to_go_on: Callable[[Path], str], purpose: Purpose = "run") -> Outcome:
    outcome = execute(sweep, how_to_go_on, purpose)
    listing.save_finding(outcome.results)
    return outcome


def _baseline(baseline: Mapping[str, Any] | None) -> dict[str, Any]:
    if baseline and not isinstance(baseline, Mapping):
        raise InputError('baseline takes a mapping, such as {"cache": "full"}.')
    return read_baseline(Arguments(values=baseline or {}))


def _folders(paths: Sequence[Place]) -> list[Path]:
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise InputError("Give each results folder as an argument of its own.")
    return [Path(path).expanduser() for path in paths]


def _how_to_go_on(out: Path) -> str:
    return f"repeat the call with the override {f'out={out}'!r}"
