"""Writes `report.html`: one file, with its charts, downloads, styles and script inside it."""

import base64
import datetime
import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from harness.analysis.judged import judged_runs
from harness.analysis.results import Completeness, Results
from harness.analysis.run_metrics import RunMetrics
from harness.analysis.run_state import state_of
from harness.files.writing import write_text
from harness.metrics.requested import ACCURACY
from harness.records import TurnKey, TurnRecord
from harness.store.layout import FIGURES, REPORT
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN, Game, Judgment
from harness.views.charts.base import Chart
from harness.views.display import with_swept_keys
from harness.views.headline import headline
from harness.views.page_commands import PageCommands
from harness.views.tables import display_tables
from harness.wording import counted

# ~ The judges' verdicts and explanations that the page shows with each answer.


_OUTCOMES = {WIN: "won", TIE: "tied", LOSS: "lost"}


def verdict_data(metrics: RunMetrics, labels: Mapping[str, str]) -> dict[TurnKey, list[dict[str, Any]]]:
    """Gives each turn's verdicts as the page shows them. `labels` name the runs by their saved ids."""
    verdicts = defaultdict(list)
    for one in judged_runs([metrics]):
        for judgment in one.judging.judgments:
            summary = f"{one.name}: {_outcome(judgment, labels)}"
            games = [
                {"lead": _lead(game, side) if judgment.opponent else "", "text": _explanation(game)}
                for game, side in zip(judgment.games, "AB", strict=False)
            ]
            verdicts[judgment.key].append({"summary": summary, "games": games})
    return verdicts


def _outcome(judgment: Judgment, labels: Mapping[str, str]) -> str:
    score = judgment.score
    if judgment.opponent is None:
        return "no verdict" if score is None else f"{score:g}"
    outcome = "no verdict" if score is None else _OUTCOMES[score]
    words = f"{outcome} against {labels.get(judgment.opponent, judgment.opponent)}"
    is_swayed = score is not None and len({game.score for game in judgment.games}) > 1
    return f"{words}, since the order changed the verdict" if is_swayed else words


def _lead(game: Game, side: str) -> str:
    outcome = "got no verdict" if game.score is None else _OUTCOMES[game.score]
    return f"As assistant {side}, it {outcome}."


def _explanation(game: Game) -> str:
    if game.fault:
        return f"No reply came. {game.fault}"
    text = game.explanation or "There is no explanation."
    return f"{text}\n(A length limit cut this reply.)" if game.is_cut else text


# ~ The data from which the page's script shows the answers side by side.


_LONGEST_EXTRACTED = 60  # characters; a longer one is the answer itself


def answer_data(results: Results) -> dict[str, Any]:
    """Gives each turn once, with a place for each run's answer."""
    shown = [metrics for metrics in results.run_metrics if _has_answers(metrics.run)]
    runs = [metrics.run for metrics in shown]
    turns: dict[object, dict[str, Any]] = {}
    labels = {run.saved_id: results.labels[run.run_id] for run in results.runs}
    for number, metrics in enumerate(shown):
        for turn, answer in zip(metrics.run.turns, _answers(metrics, results.main_metric, labels), strict=True):
            key = (turn.key, turn.prompt, tuple(turn.references))
            if key not in turns:
                turns[key] = _question(turn) | {"answers": [None] * len(runs)}
            turns[key]["answers"][number] = answer

    numbers = {run.path: number for number, run in enumerate(runs)}
    baselines = {pair.run.path: numbers.get(pair.baseline.path) for pair in results.pairs}
    return {
        "runs": [
            {"label": results.labels[run.run_id], "state": state_of(run), "baseline": baselines.get(run.path)}
            for run in runs
        ],
        "turns": list(turns.values()),
    }


def _has_answers(run: SavedRun) -> bool:
    return any(run.task.response(turn) is not None for turn in run.turns)


def _question(turn: TurnRecord) -> dict[str, Any]:
    return {
        "id": turn.prompt_id,
        "turn": turn.turn,
        "sample": turn.sample_index,
        "category": turn.category,
        "prompt": turn.prompt,
        "references": list(turn.references),
    }


def _answers(metrics: RunMetrics, main_metric: str | None, labels: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    run = metrics.run
    marks = metrics.column(ACCURACY)
    scores = metrics.column(main_metric or ACCURACY)
    verdicts = verdict_data(metrics, labels)
    # A verdict gives its own score, and a baseline's win rate is one half only by definition.
    is_of_judge = main_metric in metrics.stored and metrics.stored[main_metric].judging is not None
    for turn, extracted, mark, score in zip(run.turns, metrics.built_in.extracted, marks, scores, strict=True):
        facts = _facts(run, turn, extracted)
        if main_metric not in (None, ACCURACY) and not is_of_judge and not math.isnan(score):
            facts.append(f"{main_metric} {score:.3g}")
        answer: dict[str, Any] = {"text": turn.parts.final_response, "facts": " · ".join(facts)}
        if turn.parts.reasoning:
            answer["reasoning"] = turn.parts.reasoning
        if not math.isnan(mark):
            answer["mark"] = "right" if mark else "unanswered" if extracted is None else "wrong"
        if turn.key in verdicts:
            answer["verdicts"] = verdicts[turn.key]
        yield answer


def _facts(run: SavedRun, turn: TurnRecord, extracted: str | None) -> list[str]:
    remarks = run.task.remarks(turn)
    if remarks is not None:
        return remarks
    facts = [] if turn.response_length is None else [counted(turn.response_length, "token")]
    facts.append(str(turn.finish_reason))
    if extracted is not None and len(extracted) <= _LONGEST_EXTRACTED:
        facts.append(f"taken as {extracted}")
    return facts


_SCRIPTS = ("page_text.js", "page_tables.js", "page_answers.js")
_DOWNLOADS = (("PDF", "pdf", "application/pdf"), ("PNG", "png", "image/png"), ("data", "csv", "text/csv"))
_LARGEST_DOWNLOAD = 1_000_000  # bytes; the page must stay small enough to send


@dataclass(frozen=True)
class _Download:
    label: str
    file_name: str
    address: str | None  # None for a file that is too large to embed


def write_page(results: Results, charts: Sequence[tuple[Chart, bytes]]) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    script = "\n".join(map(_asset, _SCRIPTS))
    answers = answer_data(results)
    progress = results.completeness
    page = environment.from_string(_asset("page.html")).render(
        style=_asset("page.css"),
        script=script,
        script_sha256=_base64(hashlib.sha256(script.encode()).digest()),
        models=list(results.summary["model"].unique()),
        written=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        progress=progress,
        unfinished=_by_state(results, progress),
        headline=headline(results),
        commands=PageCommands(results),
        caveats=results.caveats,
        tables=[with_swept_keys(table, results) for table in display_tables(results)],
        charts=[(chart, _base64(svg), _downloads(results, chart)) for chart, svg in charts],
        # With `<` spelled out, no text can end the element that holds it.
        answers=answers["turns"] and json.dumps(answers, separators=(",", ":")).replace("<", "\\u003c"),
        settings=_shared_settings(results),
    )
    write_text(results.path / REPORT, page)


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _by_state(results: Results, progress: Completeness) -> list[tuple[str, str, list[str]]]:
    """Gives each state and cause of failure with the names of its runs, failures first."""
    names = defaultdict(list)
    for run in sorted(progress.unfinished, key=lambda run: run.manifest.status != "failed"):
        names[state_of(run), run.manifest.error or ""].append(results.labels[run.run_id])
    for run in progress.uncompared:
        names["not yet compared", ""].append(results.labels[run.run_id])
    return [(state, cause, labels) for (state, cause), labels in names.items()]


def _downloads(results: Results, chart: Chart) -> list[_Download]:
    downloads = []
    for label, suffix, media_type in _DOWNLOADS:
        file = results.path / FIGURES / f"{chart.name}.{suffix}"
        if file.is_file():
            fits = file.stat().st_size <= _LARGEST_DOWNLOAD
            address = f"data:{media_type};base64,{_base64(file.read_bytes())}" if fits else None
            downloads.append(_Download(label, file.name, address))
    return downloads


def _shared_settings(results: Results) -> list[tuple[str, str]]:
    """Gives the settings that all runs share, and then the versions and hardware that any of them had."""
    rows = []
    for key, value in results.runs[0].spec.by_key.items():
        if all(run.spec.by_key.get(key) == value for run in results.runs):
            rows.append((key, json.dumps(value, ensure_ascii=False)))
    machines = [process.environment for run in results.runs for process in run.manifest.processes]
    for name, fact in machines[0].items():
        if fact is not None:
            facts = dict.fromkeys(str(machine.get(name)) for machine in machines)
            rows.append((name, " or ".join(facts)))
    return rows
