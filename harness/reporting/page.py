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

from harness.metrics.requested import ACCURACY
from harness.reporting.charts.base import Chart
from harness.reporting.display_tables import sheets
from harness.reporting.headline import finding
from harness.results.collection import Results
from harness.results.compare.baselines import Baseline, as_typed
from harness.results.intervals import Floats
from harness.results.labels import varying_keys
from harness.results.scores.correctness import is_correct
from harness.store.layout import REPORT
from harness.store.saved_run import SavedRun, attempts_of, environment
from harness.store.writer import write_text
from harness.verify.differences import key_of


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
        finding=finding(results),
        command=_command(results),
        caveats=results.caveats,
        sheets=sheets(results),
        charts=[(chart, base64.b64encode(svg).decode()) for chart, svg in charts],
        # With `<` spelled out, no text can end the element that holds it.
        answers=answers["turns"] and json.dumps(answers, separators=(",", ":")).replace("<", "\\u003c"),
        settings=_shared_settings(results),
    )
    write_text(results.path / REPORT, page)


def _command(results: Results) -> str:
    places = [shlex.quote(str(path)) for path in results.sources]
    lines = [f"python run.py rerun {place}" for place in places]
    if (order := results.order) is not None:
        flags = [
            *_baseline_flags(order.baseline),
            "--metric",
            shlex.quote(order.metric),
            *["--ascending"] * order.ascending,
        ]
        lines.append(" ".join(["python run.py compare", *places, *flags]))
    elif results.baseline is not None or len(places) > 1:
        flags = _baseline_flags(results.baseline)
        lines.append(" ".join(["python run.py", "report" if results.baseline is None else "compare", *places, *flags]))
    return "\n".join(lines)


def _baseline_flags(baseline: Baseline | None) -> list[str]:
    return [f"--baseline {shlex.quote(f'{key}={as_typed(value)}')}" for key, value in (baseline or {}).items()]


def _answers(results: Results) -> dict[str, Any]:
    """Each turn once, with a place for each run's answer."""
    runs = [run for run in results.runs if run.task != "score" and run.turns]
    numbered = {run.path: number for number, run in enumerate(runs)}
    baselines = {pair.run.path: numbered.get(pair.baseline.path) for pair in results.pairs}
    turns: dict[object, dict[str, Any]] = {}
    main = {one.run.path: one.values.get(results.main_metric or "") for one in results.measured}
    for number, run in enumerate(runs):
        for index, turn in enumerate(run.turns):
            place = {"id": turn["prompt_id"], "turn": turn["turn"], "sample": turn["sample_index"]}
            blank = place | {"category": turn["category"], "prompt": turn["prompt"], "answers": [None] * len(runs)}
            blank["reference"] = " or ".join(turn["references"])
            turns.setdefault((key_of(turn), turn["prompt"]), blank)["answers"][number] = [
                turn["response"],
                _footer(run, turn) + _score(results, main[run.path], index),
            ]
    return {
        "runs": [
            {"label": results.labels[run.manifest["run_id"]], "baseline": baselines.get(run.path)} for run in runs
        ],
        "turns": list(turns.values()),
    }


def _footer(run: SavedRun, turn: dict[str, Any]) -> str:
    mark, count = is_correct(run, turn), len(turn["response_ids"])
    if mark is not None and run.task == "recall":
        return "right" if mark else f"wrong: it was {turn['meta']['code']}"
    return f"{count:,} token{'s' * (count != 1)} · {turn['finish_reason']}"


def _score(results: Results, values: Floats | None, index: int) -> str:
    if values is None or math.isnan(value := values[index]):
        return ""
    name = str(results.main_metric)
    if name == ACCURACY:
        return " · right" if value else " · wrong"
    return f" · {name} {value:.3g}"


def _shared_settings(results: Results) -> list[tuple[str, str]]:
    first, varying = results.runs[0], set(varying_keys([run.manifest for run in results.runs]))
    same = [
        key
        for key in first.settings
        if key not in varying and all(run.settings.get(key) == first.settings[key] for run in results.runs)
    ]
    machines = [environment(attempt) for run in results.runs for attempt in attempts_of(run.manifest)]
    facts = {
        name: dict.fromkeys(str(machine.get(name)) for machine in machines)
        for name, value in machines[0].items()
        if value is not None
    }
    return [(key, json.dumps(first.settings[key], ensure_ascii=False)) for key in same] + [
        (name, " or ".join(values)) for name, values in facts.items()
    ]
