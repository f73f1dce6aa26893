"""`report.html`: one file that holds a folder's tables, charts and answers, and the commands that repeat its runs."""

import base64
import datetime
import hashlib
import itertools
import json
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import yaml

from harness.analysis.judged import judged_runs
from harness.analysis.labels import as_typed
from harness.analysis.results import Results
from harness.analysis.run_metrics import RunMetrics
from harness.analysis.run_state import answering_runs, state_of
from harness.config.overrides import spelled
from harness.files.user_code import is_user_code
from harness.files.writing import write_text
from harness.metrics.requested import ACCURACY, metric_entries
from harness.records import TurnKey, TurnRecord
from harness.store.layout import FIGURES, REPORT, REPORT_FILES, is_run, sweep_folder
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN, Game, Judgment
from harness.views.display import labels_by_saved_id, with_swept_keys
from harness.views.headline import headline
from harness.views.tables import display_tables
from harness.wording import counted, listed

if TYPE_CHECKING:
    from harness.views.charts.base import Chart

_SCRIPTS = ("page_text.js", "page_tables.js", "page_answers.js")
_DOWNLOADS = (("PDF", "pdf", "application/pdf"), ("PNG", "png", "image/png"), ("data", "csv", "text/csv"))
_LARGEST_DOWNLOAD = 1_000_000  # bytes; the page must stay small enough to send
_OUTCOMES = {WIN: "won", TIE: "tied", LOSS: "lost"}
_LONGEST_EXTRACTED = 60  # characters; a longer one is the answer itself
_NEW_FOLDER = "outputs/repeated"
_IMPORTABLE = re.compile(r"(?!__main__)[\w.:]+")  # a function that was passed from Python is saved as its repr
_FILE_KEYS = ("prompts.path", "prompts.shots_path", "prompts.protocol_dir", "template.path")

Words = list[str]


@dataclass(frozen=True)
class _Download:
    label: str
    file_name: str
    address: str | None  # None for a file that is too large to embed


@dataclass(frozen=True)
class _Source:
    """One of the folders that the page reports on."""

    path: Path
    runs: Sequence[SavedRun]

    @cached_property
    def configured_metrics(self) -> dict[str, Mapping[str, Any]]:
        """The `_target_` and arguments of each metric in the runs' configs. A rerun computes these by itself."""
        return {entry.pop("name"): entry for run in self.runs for entry in _configured_metrics(run)}

    @property
    def runs_code(self) -> bool:
        has_user_metric = any(is_user_code(entry["_target_"]) for entry in self.configured_metrics.values())
        return has_user_metric or any(run.spec.model.trust_remote_code or run.spec.plugins for run in self.runs)

    def command(self, name: str, *arguments: str) -> Words:
        """A saved server's address and key count only where they are typed, or trusted along with the code."""
        models = [run.spec.model for run in self.runs if run.spec.model.server]
        servers = {(model.url, model.api_key_env) for model in models}
        words = [name, str(self.path), *arguments]
        if self.runs_code or len(servers) > 1:
            return [*words, "--trust-code"]
        named = {"model.url": models[0].url, "model.api_key_env": models[0].api_key_env} if models else {}
        return words + [f"{key}={spelled(key, value)}" for key, value in named.items() if value is not None]


class PageCommands:
    """The commands that made the runs, those that repeat them, and those that finish them."""

    def __init__(self, results: Results) -> None:
        self._results = results
        self._sources = [_Source(path, _runs_in(path, results.runs)) for path in results.sources]
        stored = {name: scores.source for one in results.run_metrics for name, scores in one.stored.items()}
        self._score_files = list(dict.fromkeys(source["file"] for source in stored.values() if "file" in source))
        metrics = {name: source for name, source in stored.items() if "_target_" in source}
        for source in self._sources:  # a sweep that stopped early has stored none yet
            metrics |= {name: entry for name, entry in source.configured_metrics.items() if name not in metrics}
        self._metrics = {name: entry for name, entry in metrics.items() if _IMPORTABLE.fullmatch(entry["_target_"])}
        self._unnamed_metrics = [name for name in metrics if name not in self._metrics]
        recorded = (run.manifest.command_words for run in results.runs)
        self._recorded = list(dict.fromkeys(words for words in recorded if words is not None))

    def as_typed(self) -> str:
        """The commands that made the runs, and any that must follow them to make this page."""
        sweeps = [[*words, f"out={_NEW_FOLDER}"] for words in self._recorded]
        if not sweeps:
            return ""
        analyses = self._analyses([_NEW_FOLDER])
        metrics = next(filter(None, map(self._missing_metrics, self._sources)), None)
        if metrics:
            analyses.insert(0, ["report", _NEW_FOLDER, *metrics])
        return _as_lines([*sweeps, *analyses])

    def with_folder(self) -> str:
        reruns = [source.command("rerun", *self._missing_metrics(source)) for source in self._sources]
        places = [str(source.path) for source in self._sources]
        joined = [["report", *places]] if len(places) > 1 else []
        return _as_lines([*reruns, *(self._analyses(places) or joined)])

    def to_finish(self) -> str:
        progress = self._results.completeness
        waiting = {*progress.unfinished, *progress.uncompared}
        commands = []
        for source in self._sources:
            if not waiting.isdisjoint(source.runs):
                is_taken_out = is_run(source.path) and sweep_folder(source.path) is None
                commands.append(source.command("rerun" if is_taken_out else "resume"))
        return _as_lines(commands)

    def remarks(self) -> list[str]:
        """Says what the sweep's own command needs beside the harness, and what it cannot repeat."""
        runs = self._results.runs
        pairs = (pair for words in self._recorded for pair in itertools.pairwise(words))
        paths = [path for word, path in pairs if word in ("--config", "rerun")]
        paths += [run.asked(key) for run in runs for key in _FILE_KEYS if run.spec.by_key.get(key)]
        targets = [target for run in runs for target in run.spec.plugins.values()]
        targets += [entry["_target_"] for entry in self._metrics.values()]
        code = [f"the code of {target}" for target in targets if is_user_code(target)]
        needs = list(dict.fromkeys([*paths, *self._score_files, *code]))
        remarks = [f"It needs {listed(needs)}."] if needs else []
        unrecorded = sum(run.manifest.command_words is None for run in runs)
        if unrecorded:
            remarks.append(f"No command is on record for {counted(unrecorded, 'run')}.")
        if self._unnamed_metrics:
            remarks.append(f"No command adds {listed(self._unnamed_metrics)}, which came from a Python program.")
        return remarks

    def _missing_metrics(self, source: _Source) -> Words:
        """The argument that names all the page's metrics, unless the source's configs have them."""
        has_all = all(source.configured_metrics.get(name) == entry for name, entry in self._metrics.items())
        if has_all or not answering_runs(source.runs):
            return []
        entries: list[object] = []
        for name, entry in self._metrics.items():
            named = {"name": name, **entry}
            entries.append(entry["_target_"] if metric_entries(entry["_target_"]) == (named,) else named)
        return [f"metrics={spelled('metrics', entries)}"]

    def _analyses(self, places: Sequence[str]) -> list[Words]:
        results = self._results
        commands = []
        if self._score_files:
            commands.append(["report", *places, *_flags("--scores", self._score_files)])
        baseline = results.baseline if results.order is None else results.order.baseline
        compare = ["compare", *places]
        compare += _flags("--baseline", (f"{key}={as_typed(value)}" for key, value in (baseline or {}).items()))
        if results.order is not None:
            ascending = ["--ascending"] if results.order.ascending else []
            commands.append([*compare, "--metric", results.order.metric, *ascending])
        elif baseline is not None:
            trust = ["--trust-code"] if any(source.runs_code for source in self._sources) else []
            commands.append([*compare, *_flags("--within", map(str, results.bounds)), *trust])
        return commands


def write_report(results: Results) -> None:
    # Imported here, since matplotlib takes a second.
    from harness.views.charts.saving import save_figures

    remove_report(results.path)
    write_page(results, save_figures(results))


def remove_report(folder: Path) -> None:
    """Deletes the page and its figures.

    Once the tables have changed, an earlier page and its figures would mislead. Other files in `figures` stay.
    """
    earlier = [folder / name for name in REPORT_FILES if (folder / name).is_file()]
    for path in earlier:
        path.unlink(missing_ok=True)
    if any(path.parent.name == FIGURES for path in earlier):
        with suppress(OSError):
            (folder / FIGURES).rmdir()


def write_page(results: Results, charts: Sequence[tuple["Chart", bytes]]) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    script = "\n".join(map(_asset, _SCRIPTS))
    answers = answer_data(results)
    page = environment.from_string(_asset("page.html")).render(
        style=_asset("page.css"),
        script=script,
        script_sha256=_base64(hashlib.sha256(script.encode()).digest()),
        models=list(results.summary["model"].unique()),
        written=datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M UTC"),
        progress=results.completeness,
        unfinished=_by_state(results),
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


def answer_data(results: Results) -> dict[str, Any]:
    """What the page's script shows side by side: each turn once, with a place for each run's answer.

    Runs may word a turn differently, so each answer has the number of its own question.
    """
    shown = [metrics for metrics in results.run_metrics if _has_answers(metrics.run)]
    runs = [metrics.run for metrics in shown]
    turns: dict[TurnKey, dict[str, Any]] = {}
    for number, metrics in enumerate(shown):
        for turn, answer in zip(metrics.run.turns, _answers(results, metrics), strict=True):
            if turn.key not in turns:
                place = {"id": turn.prompt_id, "turn": turn.turn, "sample": turn.sample_index}
                turns[turn.key] = place | {"questions": [], "answers": [None] * len(runs)}
            questions = turns[turn.key]["questions"]
            question = {"category": turn.category, "prompt": turn.prompt, "references": list(turn.references)}
            if question not in questions:
                questions.append(question)
            turns[turn.key]["answers"][number] = answer | {"question": questions.index(question)}

    numbers = {run.path: number for number, run in enumerate(runs)}
    baselines = {pair.run.path: numbers.get(pair.baseline.path) for pair in results.pairs}
    return {
        "runs": [
            {"label": results.labels[run.run_id], "state": state_of(run), "baseline": baselines.get(run.path)}
            for run in runs
        ],
        "turns": list(turns.values()),
    }


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _by_state(results: Results) -> list[tuple[str, str, list[str]]]:
    """Each state and cause of failure with the names of its runs, failures first."""
    progress = results.completeness
    names = defaultdict(list)
    for run in sorted(progress.unfinished, key=lambda run: run.manifest.status != "failed"):
        names[state_of(run), run.manifest.error or ""].append(results.labels[run.run_id])
    for run in progress.uncompared:
        names["not yet compared", ""].append(results.labels[run.run_id])
    return [(state, cause, labels) for (state, cause), labels in names.items()]


def _downloads(results: Results, chart: "Chart") -> list[_Download]:
    downloads = []
    for label, suffix, media_type in _DOWNLOADS:
        file = results.path / FIGURES / f"{chart.name}.{suffix}"
        if file.is_file():
            fits = file.stat().st_size <= _LARGEST_DOWNLOAD
            address = f"data:{media_type};base64,{_base64(file.read_bytes())}" if fits else None
            downloads.append(_Download(label, file.name, address))
    return downloads


def _shared_settings(results: Results) -> list[tuple[str, str]]:
    """The settings that all runs share, and then the versions and hardware that any of them had."""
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


def _has_answers(run: SavedRun) -> bool:
    return any(run.task.response(turn) is not None for turn in run.turns)


def _answers(results: Results, metrics: RunMetrics) -> Iterator[dict[str, Any]]:
    run = metrics.run
    main_metric = results.main_metric
    marks = metrics.column(ACCURACY)
    scores = metrics.column(main_metric or ACCURACY)
    verdicts = _verdicts(metrics, labels_by_saved_id(results))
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


def _verdicts(metrics: RunMetrics, labels: Mapping[str, str]) -> dict[TurnKey, list[dict[str, Any]]]:
    """`labels` name the runs by their saved ids."""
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


def _facts(run: SavedRun, turn: TurnRecord, extracted: str | None) -> list[str]:
    remarks = run.task.remarks(turn)
    if remarks is not None:
        return remarks
    facts = [] if turn.response_length is None else [counted(turn.response_length, "token")]
    facts.append(str(turn.finish_reason))
    if extracted is not None and len(extracted) <= _LONGEST_EXTRACTED:
        facts.append(f"taken as {extracted}")
    return facts


def _configured_metrics(run: SavedRun) -> tuple[dict[str, Any], ...]:
    """A config that is absent or damaged has none, since the page can be made without it."""
    try:
        text = run.config_file.read_text("utf-8")
        return metric_entries(yaml.safe_load(text)["metrics"]) if "\nmetrics:" in text else ()
    except (OSError, ValueError, KeyError, OverflowError, yaml.YAMLError):
        return ()


def _runs_in(path: Path, runs: Sequence[SavedRun]) -> list[SavedRun]:
    return [run for run in runs if path.resolve() in (run.path.resolve(), sweep_folder(run.path))]


def _as_lines(commands: Iterable[Words]) -> str:
    is_checkout = (Path(__file__).parents[2] / "run.py").is_file()
    program = ["python", "run.py"] if is_checkout else ["harness"]
    return "\n".join(shlex.join([*program, *words]) for words in commands)


def _flags(flag: str, values: Iterable[str]) -> Words:
    return [word for value in values for word in (flag, value)]
