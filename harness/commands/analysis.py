"""`compare`, `report`, `export`, `plot` and `diff`: work on saved runs, from one folder or several."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.analysis.baselines import Baseline, Pair, require_pairs, unforced
from harness.analysis.comparison import is_comparison_column
from harness.analysis.decision import Bound, require_known_names
from harness.analysis.labels import run_labels
from harness.analysis.measures import main_measure
from harness.analysis.ranking import Order, require_metric
from harness.analysis.results import Results
from harness.analysis.run_diff import RunDiff, diff_runs
from harness.analysis.score_files import add_outside_scores
from harness.analysis.table_files import write_tables
from harness.analysis.timing import awaits_timing
from harness.analysis.turn_metrics import apply_metrics, require_free_names
from harness.commands.kept import store_featured
from harness.commands.listing import require_results, save_finding
from harness.errors import InputError, WriteError, named_place, writing
from harness.metrics.requested import load_metrics
from harness.settings.validation import checked_metrics
from harness.store.folders import claim_folder, require_usable
from harness.store.layout import is_run, run_of_config
from harness.store.saved_run import list_runs
from harness.views.charts.plot_options import PlotOptions
from harness.views.exports import (
    MLFLOW,
    TABLE_FORMATS,
    require_format,
    warn_of_unfinished,
    with_notice,
    write_export,
    write_files,
)
from harness.views.page.writing import write_report
from harness.views.pivot import pivot
from harness.views.terminal.progress import TerminalObserver
from harness.wording import listed

# They say where the saved runs' model is now, and what to run it on.
MODEL_KEYS = ("model.name", "model.device")
_FIGURE_SUFFIXES = (".pdf", ".svg", ".png")
_DATA_HEADER_END = b",observations,run_ids"  # it tells a plot's data from any other CSV
_MOST_OFFERED = 30


def compare(
    paths: Sequence[Path],
    baseline: Baseline | None = None,
    out: str | None = None,
    trust_code: bool = False,
    changes: Mapping[str, Any] | None = None,
    bounds: Sequence[Bound] = (),
    order: Order | None = None,
    is_verbose: bool = False,
) -> Results:
    """Pairs saved runs, and teacher-forces and times what is missing. An `order` ranks them by a column of that.

    It writes tables and a page into `out`, or into the one sweep that it has added to.
    """
    require_sources(paths, out, "compare")
    require_model_keys(changes or {}, "compare")
    wanted = baseline or {"cache": "full"}
    results = Results(*paths, baseline=wanted, order=order, bounds=bounds)
    require_pairs(results.runs, wanted)
    require_known_names(bounds, results.metric_kinds)
    pairs = [pair for pair in results.pairs if not pair.has_failed and (unforced(pair) or awaits_timing(pair))]
    with TerminalObserver() as observer:
        has_added = bool(pairs) and _measure(results, pairs, observer, trust_code, changes)
        if has_added and out is None and _is_one_sweep(paths):
            _write_results(paths, paths[0])
        if order is not None:
            _ = results.main_ranking
        if out is not None:
            results = _write_results(paths, claim_folder(out), wanted, order, bounds)
        for caveat in results.caveats_to_print(is_verbose or order is not None):
            observer.note(f"Warning: {caveat}")
    return results


def _measure(
    results: Results,
    pairs: Sequence[Pair],
    observer: TerminalObserver,
    trust_code: bool,
    changes: Mapping[str, Any] | None,
) -> bool:
    """Tells whether anything was added to the runs. A pair that lacks only its timing is compared without it."""
    observer.working_on("Preparing")
    # Imported only now, since torch takes seconds.
    from harness.commands.verification.reuse import in_doubt, planned_again, require_repeatable
    from harness.engine.loaded_model import ModelSlot
    from harness.providers.local.sides import SavedSides
    from harness.providers.local.teacher_forcing import TeacherForcingPass
    from harness.providers.local.timing_plan import Allowance

    sides = SavedSides((), trust_code, changes)
    models = ModelSlot(observer.working_on)
    runs = dict.fromkeys(run for pair in pairs for run in (pair.run, pair.baseline))
    doubted = [run for run in runs if in_doubt(run) and (trust_code or not run.spec.needs_trust)]
    require_repeatable(planned_again(doubted, changes or {}), models, observer, adds_turns=True)
    forcing = TeacherForcingPass(models, observer, sides)
    to_force = [pair for pair in pairs if unforced(pair)]
    forcing.run(to_force, Allowance(_sweep_seconds(to_force), is_asked_for=True))

    to_time = []
    for pair in pairs:
        if pair in to_force:
            continue
        if sides.lacks_device(pair.run.spec.model.device):
            observer.note(
                f"Warning: no speed ratio is measured for the runs on {pair.run.manifest.device}, which this machine "
                "lacks. To time them on another device, name it by model.device."
            )
        else:
            to_time.append(pair)
    try:
        forcing.run(to_time, Allowance(_sweep_seconds(to_time), is_asked_for=True))
    except (InputError, WriteError) as error:
        observer.note(f"Warning: the speed ratios could not be measured. {error}")
    if to_force:  # the turns that are featured depend on what has just been measured
        measured = Results(*results.sources, baseline=results.baseline, order=results.order, opened=results.runs)
        store_featured(measured, sides, models, observer, _sweep_seconds(to_force))
    return bool(to_force) or not all(map(awaits_timing, to_time))


def require_model_keys(changes: Mapping[str, Any], command: str) -> None:
    unknown = next((key for key in changes if key not in MODEL_KEYS), None)
    if unknown:
        raise InputError(
            f"{command} works on the runs as they were saved, and takes only {listed(MODEL_KEYS)}, not {unknown}."
        )


def _sweep_seconds(pairs: Sequence[Pair]) -> float:
    """The seconds that the pairs' runs took, of which paired timing gets a share."""
    runs = {run for pair in pairs for run in (pair.run, pair.baseline)}
    return sum(run.step_seconds or 0 for run in runs)


def rank(
    paths: Sequence[Path],
    metric: str,
    ascending: bool,
    baseline: Baseline | None = None,
    out: str | None = None,
    trust_code: bool = False,
    changes: Mapping[str, Any] | None = None,
) -> Results:
    """Ranks the settings of saved runs. By a metric, it needs no model and writes only into `out`."""
    require_sources(paths, out, "compare")
    if is_comparison_column(metric, Results(*paths).metric_kinds):
        return compare(paths, baseline, out, trust_code, changes, order=Order(metric, ascending))
    if changes:
        raise InputError(f"Ranking by {metric} needs no model, so {listed(list(changes))} would have no effect.")
    order = Order(metric, ascending, baseline or None)
    results = _ranked(paths, order)
    if out is not None:
        results = _write_results(paths, claim_folder(out), order=order)
    warn_of_caveats(results)
    return results


def report(
    paths: Sequence[Path],
    out: str | None = None,
    metrics: object = None,
    scores: Sequence[Path] = (),
    metric: str | None = None,
    ascending: bool = False,
) -> Results:
    """Rebuilds the tables and the page. One sweep's stay where they are, and those of several folders get a new one."""
    require_sources(paths, out, "report")
    asked = load_metrics(checked_metrics(metrics))
    require_free_names(asked)
    if asked or scores:
        results = Results(*paths)
        note = TerminalObserver().note
        if asked and not results.answering_runs:
            raise InputError("metrics belong to task=generate, and none of these runs is of that task.")
        for name in (one.name for one in asked if one.measure is None):
            require_metric(name, results.metric_kinds)
        for file in scores:
            add_outside_scores(file, results.runs, note)
        apply_metrics(asked, results.runs, afresh=True)
    order = None if metric is None else Order(metric, ascending)
    if order is not None:
        _ranked(paths, order)
    results = _write_results(paths, _report_folder(paths, out), order=order)
    if asked or scores or order:
        warn_of_caveats(results)
    return results


def rebuild(paths: Sequence[Path], out: str | None) -> Results:
    """Writes the tables and the page again once scores have been added, where `report` would."""
    results = _write_results(paths, _report_folder(paths, out))
    warn_of_caveats(results)
    return results


def require_sources(paths: Sequence[Path], out: str | None, command: str) -> None:
    """Refuses a path that holds no results, and an `out` that cannot take their tables."""
    require_usable(out)
    if out is not None and list_runs(Path(out).expanduser()):
        raise InputError(f"out={out} holds runs, whose own tables would be replaced. Name another folder.")
    for path in paths:
        require_results(path, command)


def _report_folder(paths: Sequence[Path], out: str | None) -> Path:
    return paths[0] if out is None and _is_one_sweep(paths) else claim_folder(out)


def export(
    paths: Sequence[Path], format_name: str, to: str, metric: str | None = None, ascending: bool = False
) -> list[Path] | list[str]:
    require_format(format_name)
    if format_name == "fastchat" and (metric is not None or len(paths) > 1):
        raise InputError("The format fastchat takes one folder at a time, and no --metric.")
    if format_name == MLFLOW and metric is not None:
        raise InputError(f"The format {MLFLOW} takes every metric and ranks nothing, so it takes no --metric.")
    require_sources(paths, None, "export")
    results = Results(*paths) if metric is None else _ranked(paths, Order(metric, ascending))
    written = write_export(results, format_name, to, TerminalObserver().note)
    if format_name != "fastchat":
        warn_of_caveats(results.finished)
    return written


def _ranked(paths: Sequence[Path], order: Order) -> Results:
    """Refuses an order that these runs cannot have, before anything is written."""
    results = Results(*paths, order=order)
    _ = results.main_ranking
    return results


def warn_of_caveats(results: Results) -> None:
    observer = TerminalObserver()
    for caveat in results.caveats:
        observer.note(f"Warning: {caveat}")


def _is_one_sweep(paths: Sequence[Path]) -> bool:
    return len(paths) == 1 and not is_run(paths[0])


def _write_results(
    paths: Sequence[Path],
    out: Path,
    baseline: Baseline | None = None,
    order: Order | None = None,
    bounds: Sequence[Bound] = (),
) -> Results:
    with named_place("Name another folder by out=DIR."):
        results = write_tables(out, paths, baseline, write_report, order, bounds=bounds)
    save_finding(results)
    return results


def plot(
    paths: Sequence[Path], x: str, y: str, hue: str | None, facet: str | None, file: Path, options: PlotOptions
) -> list[Path]:
    """Writes the figure with its data beside it, and gives both files."""
    # Imported here, since matplotlib takes a second.
    from harness.views.charts.curves import curves
    from harness.views.charts.saving import save_chart

    if file.suffix.lower() not in _FIGURE_SUFFIXES:
        raise InputError(f"The figure's file must end in {listed(_FIGURE_SUFFIXES, 'or')}, and {file} does not.")
    require_sources(paths, None, "plot")
    results = Results(*paths)
    chart = curves(results, x, y, hue, _names(facet), options)
    data = file.with_suffix(".csv")
    with named_place("Name another file by --to FILE."), writing(file):
        _require_replaceable(data)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure = save_chart(chart, [file])
    warn_of_caveats(results.finished)
    note = TerminalObserver().note
    if figure.font_warning:
        note(f"Warning: {figure.font_warning}")
    note(chart.caption)
    return [file, data]


def export_pivot(
    paths: Sequence[Path],
    format_name: str,
    to: Path,
    rows: str,
    columns: str | None,
    metric: str | None,
    ascending: bool,
) -> list[Path]:
    """Writes a pivoted table. `to` is a folder, or the file itself where it has the format's ending."""
    if format_name not in TABLE_FORMATS:
        raise InputError(
            f"A pivoted table is written as {listed(list(TABLE_FORMATS), 'or')}, and not as {format_name}."
        )
    require_sources(paths, None, "export")
    results = Results(*paths)
    note = TerminalObserver().note
    notice = warn_of_unfinished(results, note)
    finished = results.finished
    metrics = _names(metric or main_measure(finished))
    if not (metrics and _names(rows)):
        raise InputError("A pivoted table needs --rows NAME, and --metric NAME where the runs have no main metric.")
    table = with_notice(pivot(finished, _names(rows), columns, metrics, ascending), notice)
    name = re.sub(r"[^\w.]+", "_", " ".join([*metrics, "by", rows, columns or ""])).strip("_")
    ((file_name, text),) = TABLE_FORMATS[format_name]([replace(table, name=name)], finished.caveats, note).items()
    warn_of_caveats(finished)
    if to.suffix.lower() == Path(file_name).suffix:
        return write_files({to.name: text}, to.parent)
    return write_files({file_name: text}, to)


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _require_replaceable(data: Path) -> None:
    if not data.exists():
        return
    with data.open("rb") as file:
        if not file.readline().rstrip().endswith(_DATA_HEADER_END):
            raise InputError(f"The figure's data would replace {data}, which is no plot's data. Name another file.")


def diff(a: Path, b: Path) -> RunDiff:
    return diff_runs(Results(_one_run(a), _one_run(b)))


def _one_run(path: Path) -> Path:
    """Takes a run's folder, its saved config, or a sweep that has one run."""
    runs = require_results(run_of_config(path) or path, "diff")
    if len(runs) == 1:
        return runs[0].path
    labels = run_labels([run.manifest for run in runs])
    lines = [f"diff compares two runs, and {path} holds {len(runs):,}. Name one of them:"]
    lines += [f"  {shlex.quote(str(run.path))}  {label}" for run, label in zip(runs, labels, strict=True)]
    if len(runs) > _MOST_OFFERED:
        lines[1 + _MOST_OFFERED :] = [f"  and {len(runs) - _MOST_OFFERED:,} more, whose ids are in its summary.csv"]
    raise InputError("\n".join(lines))
