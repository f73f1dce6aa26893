"""Writes `report.html`: one file, with its charts, styles and script inside it."""

import base64
import hashlib
import json
import math
import shlex
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2

from harness.files.atomic import write_text
from harness.metrics.requested import ACCURACY
from harness.records import TurnRecord
from harness.reporting.charts.base import Chart
from harness.reporting.display_tables import display_tables
from harness.reporting.headline import headline
from harness.results.collection import Results
from harness.results.compare.baselines import Baseline
from harness.results.intervals import Floats
from harness.results.labels import as_typed, varying_keys
from harness.store.layout import REPORT
from harness.store.saved_run import SavedRun
from harness.wording import counted

_LONGEST_EXTRACTED = 60  # characters; a longer one is the answer itself


def write_page(results: Results, charts: Sequence[tuple[Chart, bytes]]) -> None:
    assets = {name: files(__package__).joinpath(f"page.{name}").read_text("utf-8") for name in ("html", "css", "js")}
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(
        assets["html"]
    )
    answers = _answers(results)
    page = template.render(
        assets=assets,
        script_sha256=base64.b64encode(hashlib.sha256(assets["js"].encode()).digest()).decode(),
        models=list(results.summary["model"].unique()),
        headline=headline(results),
        command=_command(results),
        caveats=results.caveats,
        tables=display_tables(results),
        charts=[(chart, base64.b64encode(svg).decode()) for chart, svg in charts],
        # With `<` spelled out, no text can end the element that holds it.
        answers=answers["turns"] and json.dumps(answers, separators=(",", ":")).replace("<", "\\u003c"),
        settings=_shared_settings(results),
    )
    write_text(results.path / REPORT, page)


def _command(results: Results) -> str:
    """Gives the commands that would make this page again."""
    places = [shlex.quote(str(path)) for path in results.sources]
    commands = [["rerun", place] for place in places]
    order = results.order
    if order is not None:
        commands.append(["compare", *places, *_baseline_flags(order.baseline), "--metric", shlex.quote(order.metric)])
        if order.ascending:
            commands[-1].append("--ascending")
    elif results.baseline is not None:
        bounds = [f"--within {shlex.quote(str(bound))}" for bound in results.bounds]
        commands.append(["compare", *places, *_baseline_flags(results.baseline), *bounds])
    elif len(places) > 1:
        commands.append(["report", *places])
    return "\n".join(" ".join(["python run.py", *words]) for words in commands)


def _baseline_flags(baseline: Baseline | None) -> list[str]:
    return [f"--baseline {shlex.quote(f'{key}={as_typed(value)}')}" for key, value in (baseline or {}).items()]


def _answers(results: Results) -> dict[str, Any]:
    """Gives each turn once, with a place for each run's answer."""
    runs = [run for run in results.runs if not (run.task.scores_text or run.task.measures_speed) and run.turns]
    numbered = {run.path: number for number, run in enumerate(runs)}
    baselines = {pair.run.path: numbered.get(pair.baseline.path) for pair in results.pairs}
    turns: dict[object, dict[str, Any]] = {}
    main = {one.run.path: one.values.get(results.main_metric or "") for one in results.measured}
    extracted = {metrics.run.path: metrics.built_in.extracted for metrics in results.measured}
    for number, run in enumerate(runs):
        for index, turn in enumerate(run.turns):
            place = {"id": turn.prompt_id, "turn": turn.turn, "sample": turn.sample_index}
            blank = place | {"category": turn.category, "prompt": turn.prompt, "answers": [None] * len(runs)}
            blank["reference"] = " or ".join(turn.references)
            turns.setdefault((turn.key, turn.prompt), blank)["answers"][number] = [
                turn.parts.final_response,
                _footer(run, turn)
                + _extracted(run, extracted[run.path][index])
                + _score(results, main[run.path], index),
                turn.parts.reasoning,
            ]
    return {
        "runs": [{"label": results.labels[run.run_id], "baseline": baselines.get(run.path)} for run in runs],
        "turns": list(turns.values()),
    }


def _footer(run: SavedRun, turn: TurnRecord) -> str:
    if run.task.marks_answers and turn.is_answered:
        return "right" if run.task.mark(turn) else f"wrong: it was {run.task.right_answer(turn)}"
    return f"{counted(len(turn.response_ids), 'token')} · {turn.finish_reason}"


def _extracted(run: SavedRun, text: str | None) -> str:
    if text is None or run.task.marks_answers or len(text) > _LONGEST_EXTRACTED:
        return ""
    return f" · taken as {text}"


def _score(results: Results, values: Floats | None, index: int) -> str:
    value = math.nan if values is None else values[index]
    if math.isnan(value):
        return ""
    name = str(results.main_metric)
    if name == ACCURACY:
        return " · right" if value else " · wrong"
    return f" · {name} {value:.3g}"


def _shared_settings(results: Results) -> list[tuple[str, str]]:
    first = results.runs[0]
    varying = set(varying_keys([run.settings for run in results.runs]))
    same = [
        key
        for key in first.settings
        if key not in varying and all(run.settings.get(key) == first.settings[key] for run in results.runs)
    ]
    machines = [process.environment for run in results.runs for process in run.manifest.processes]
    facts = {
        name: dict.fromkeys(str(machine.get(name)) for machine in machines)
        for name, value in machines[0].items()
        if value is not None
    }
    return [(key, json.dumps(first.settings[key], ensure_ascii=False)) for key in same] + [
        (name, " or ".join(values)) for name, values in facts.items()
    ]
