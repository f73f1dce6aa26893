"""The commands that the page offers: to repeat its runs, to finish them, and to read a turn whole."""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from harness.analysis.labels import baseline_flags
from harness.analysis.results import Results
from harness.analysis.run_state import answering_runs
from harness.config.overrides import spelled
from harness.files.user_code import is_user_code, needs_trust
from harness.metrics.requested import metric_entries
from harness.records import TurnKey
from harness.store.layout import is_run, sweep_folder
from harness.store.saved_run import SavedRun
from harness.wording import counted, listed

_NEW_FOLDER = "outputs/repeated"
_IMPORTABLE = re.compile(r"(?!__main__)[\w.:]+")  # a function that was passed from Python is saved as its repr
_FILE_KEYS = ("prompts.path", "prompts.shots_path", "prompts.protocol_dir", "template.path")

Words = list[str]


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
        return has_user_metric or any(run.spec.needs_trust for run in self.runs)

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
        self._sources = [_Source(path.absolute(), _runs_in(path, results.runs)) for path in results.sources]
        stored = {name: scores.source for one in results.run_metrics for name, scores in one.stored.items()}
        self._score_files = list(dict.fromkeys(source["file"] for source in stored.values() if "file" in source))
        metrics = {name: source for name, source in stored.items() if "_target_" in source}
        for source in self._sources:  # a sweep that stopped early has stored none yet
            metrics |= {name: entry for name, entry in source.configured_metrics.items() if name not in metrics}
        self._metrics = {name: entry for name, entry in metrics.items() if _IMPORTABLE.fullmatch(entry["_target_"])}
        self._unnamed_metrics = [name for name in metrics if name not in self._metrics]
        self._judges = {name: source.get("command_words") for name, source in stored.items() if "judge" in source}
        recorded = (run.manifest.command_words for run in results.runs)
        self._recorded = list(dict.fromkeys(words for words in recorded if words is not None))

    def as_typed(self) -> str:
        """The commands that made the runs, and any that must follow them to make this page."""
        sweeps = [[*words, f"out={_NEW_FOLDER}"] for words in self._recorded]
        if not sweeps:
            return ""
        analyses = [*self._judgings([_NEW_FOLDER]), *self._analyses([_NEW_FOLDER])]
        metrics = next(filter(None, map(self._missing_metrics, self._sources)), None)
        if metrics:
            analyses.insert(0, ["report", _NEW_FOLDER, *metrics])
        return _as_lines([*sweeps, *analyses])

    def with_folder(self) -> str:
        reruns = [source.command("rerun", *self._missing_metrics(source)) for source in self._sources]
        places = [str(source.path) for source in self._sources]
        joined = [["report", *places]] if len(places) > 1 else []
        return _as_lines([*reruns, *(self._analyses(places) or joined)])

    def to_judge(self) -> str:
        return _as_lines(self._judgings([str(source.path) for source in self._sources]))

    def to_finish(self) -> str:
        progress = self._results.completeness
        waiting = {*progress.unfinished, *progress.uncompared}
        commands = []
        for source in self._sources:
            if not waiting.isdisjoint(source.runs):
                is_taken_out = is_run(source.path) and sweep_folder(source.path) is None
                commands.append(source.command("rerun" if is_taken_out else "resume"))
        return _as_lines(commands)

    def to_show(self, prompt_id: str) -> str:
        # Joined by =, since an id may begin with a dash.
        return _as_lines([["show", *(str(source.path) for source in self._sources), f"--id={prompt_id}"]])

    def to_add_kept(self, key: TurnKey) -> str:
        places = [str(source.path) for source in self._sources]
        kept = ["kept", *places, f"--id={key.prompt_id}", f"--turn={key.turn}"]
        kept += [f"--sample={key.sample_index}"] if key.sample_index else []
        kept += ["--trust-code"] if any(run.spec.needs_trust for run in self._results.runs) else []
        folder = str(self._results.path.absolute())
        out = [] if places == [folder] else ["--out", folder]
        comparison = next((words for words in self._analyses(places) if words[0] == "compare"), None)
        # With no --out, `compare` would not write its page.
        return _as_lines([kept, [*comparison, "--out", folder] if comparison else ["report", *places, *out]])

    def to_read_in_python(self, prompt_id: str) -> str:
        places = ", ".join(repr(str(source.path)) for source in self._sources)
        return f"import harness; rows = harness.read_turns({places}, id={prompt_id!r})"

    def remarks(self) -> list[str]:
        """Says what the sweep's own command needs beside the harness, and what it cannot repeat."""
        runs = self._results.runs
        pairs = (pair for words in self._recorded for pair in itertools.pairwise(words))
        paths = [path for word, path in pairs if word in ("--config", "rerun")]
        paths += [run.asked(key) for run in runs for key in _FILE_KEYS if run.spec.by_key.get(key)]
        targets = [target for run in runs for target in run.spec.plugins.values()]
        targets += [entry["_target_"] for entry in self._metrics.values()]
        code = [f"the code of {target}" for target in targets if needs_trust(target)]
        needs = list(dict.fromkeys([*paths, *self._score_files, *code]))
        remarks = [f"It needs {listed(needs)}."] if needs else []
        if code or not all(Path(path).expanduser().is_absolute() for path in [*paths, *self._score_files]):
            remarks.append("Run it in the directory where it first ran, so that it finds the same files.")
        unrecorded = sum(run.manifest.command_words is None for run in runs)
        if unrecorded:
            remarks.append(f"No command is on record for {counted(unrecorded, 'run')}.")
        unrecorded_judges = [name for name, words in self._judges.items() if not words]
        if unrecorded_judges:
            remarks.append(f"The `judge` command that added {listed(unrecorded_judges)} is not on record.")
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

    def _judgings(self, places: Sequence[str]) -> list[Words]:
        """The latest judge is stored first and gives the main metric, so its command must come last."""
        return [["judge", *places, *words] for words in reversed(self._judges.values()) if words]

    def _analyses(self, places: Sequence[str]) -> list[Words]:
        results = self._results
        commands = []
        if self._score_files:
            commands.append(["report", *places, *_flags("--scores", self._score_files)])
        baseline = results.baseline if results.order is None else results.order.baseline
        compare = ["compare", *places, *baseline_flags(baseline)]
        if results.order is not None:
            ascending = ["--ascending"] if results.order.ascending else []
            commands.append([*compare, "--metric", results.order.metric, *ascending])
        elif baseline is not None:
            trust = ["--trust-code"] if any(source.runs_code for source in self._sources) else []
            commands.append([*compare, *_flags("--within", map(str, results.bounds)), *trust])
        return commands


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
    return "\n".join(shlex.join(["harness", *words]) for words in commands)


def _flags(flag: str, values: Iterable[str]) -> Words:
    return [word for value in values for word in (flag, value)]
