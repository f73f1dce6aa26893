"""The commands on the page: those that repeat the runs, with or without their folder, and those that finish them."""

import itertools
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from harness.analysis.labels import as_typed
from harness.analysis.results import Results
from harness.cache import STRATEGIES
from harness.config.hydra_bridge import Catalogue
from harness.config.interpolation import class_defaults, escape_interpolation
from harness.config.overrides import as_text_override
from harness.errors import InputError
from harness.files.user_code import is_user_code
from harness.metrics.requested import metric_entries
from harness.settings.applicability import option_name, why_unused
from harness.settings.keys import (
    BEAMS_ONLY,
    DEFAULTS,
    ESCAPED_KEYS,
    FOLLOWERS_OF,
    LATER_DEFAULTS,
    OPEN_PREFIXES,
    OUTPUT_KEYS,
    SAMPLING_ONLY,
    is_literal_text,
)
from harness.settings.sampling import PROCESSORS
from harness.settings.trees import dotted, nested
from harness.store.layout import is_run, sweep_folder
from harness.store.saved_run import SavedRun
from harness.wording import listed

# ~ Works out, from the runs' manifests, the arguments that make them again with no results folder.
# ~ It reads no record of what was typed, so it also serves runs from Python, reruns and folders of several commands.


_PLAIN_WORD = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)
_OPTIONAL_GROUPS = ("cache", "prompts")
_NOT_TEXT = ("null", "true", "false", "inf", "nan")


class _Cell:
    """One run's arguments, each spelled in Hydra's grammar. It lacks the keys that cannot affect the run."""

    def __init__(self, run: SavedRun, has_own_limits: bool) -> None:
        values = _as_options(_asked(run))
        defaults = _defaults(run)
        self.spelled = {key: spelled(key, value) for key, value in values.items()}
        self.typed = {key for key, value in values.items() if key not in defaults or value != defaults[key]}
        self.typed |= _needed_at_default(run, has_own_limits) & values.keys()
        # These keys exist only where they are typed, so runs that differ in them cannot share a command.
        self.family = frozenset(key for key in values if key.startswith(OPEN_PREFIXES) or key in _OPTIONAL_GROUPS)

    def matches(self, point: Mapping[str, str]) -> bool:
        return all(self.spelled.get(key, value) == value for key, value in point.items())


def sweep_arguments(runs: Sequence[SavedRun]) -> list[list[str]]:
    """Gives the arguments of each command. One is enough where the runs form a grid."""
    by_prompts = {run.manifest.prompts_sha256: run for run in runs}
    has_own_limits = {sha256: _has_own_limits(run) for sha256, run in by_prompts.items()}
    every_cell = [_Cell(run, has_own_limits[run.manifest.prompts_sha256]) for run in runs]
    families = defaultdict(list)
    for cell in {json.dumps(cell.spelled): cell for cell in every_cell}.values():
        families[cell.family].append(cell)
    return [arguments for cells in families.values() for arguments in _commands(cells)]


def spelled(key: str, value: Any) -> str:
    """Spells a value so that Hydra's grammar reads it back unchanged."""
    if isinstance(value, list | tuple):
        return f"[{','.join(spelled(key, item) for item in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{spelled(key, item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN_WORD.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    if key in ESCAPED_KEYS:
        value = value.replace("\\", "\\\\").replace("\n", r"\n").replace("\t", r"\t")
    if not is_literal_text(key):
        value = escape_interpolation(value)
    return as_text_override("", value).removeprefix("=")


def _commands(cells: Sequence[_Cell]) -> list[list[str]]:
    keys = dict.fromkeys(key for cell in cells for key in cell.spelled if key in cell.typed)
    axes = {key: list(dict.fromkeys(cell.spelled[key] for cell in cells if key in cell.spelled)) for key in keys}
    if len(cells) == 1 or _is_grid(cells, axes):
        fixed = [f"{key}={values[0]}" for key, values in axes.items() if len(values) == 1]
        swept = [f"{key}={','.join(values)}" for key, values in axes.items() if len(values) > 1]
        return [["-m", *swept, *fixed] if swept else fixed]
    by_each_key = [_split(cells, key) for key in keys]
    splits = [parts for parts in by_each_key if len(parts) > 1]
    fewest = min(splits, key=len, default=[[cell] for cell in cells])
    return [arguments for part in fewest for arguments in _commands(part)]


def _split(cells: Iterable[_Cell], key: str) -> list[list[_Cell]]:
    parts = defaultdict(list)
    for cell in cells:
        parts[cell.spelled.get(key)].append(cell)
    return list(parts.values())


def _is_grid(cells: Sequence[_Cell], axes: Mapping[str, Sequence[str]]) -> bool:
    """Tells whether every combination of the values gives exactly one of the runs."""
    swept = {key: values for key, values in axes.items() if len(values) > 1}
    for values in itertools.product(*swept.values()):
        point = dict(zip(swept, values, strict=True))
        if sum(cell.matches(point) for cell in cells) != 1:
            return False
    return True


def _asked(run: SavedRun) -> dict[str, Any]:
    """Gives the settings before `auto` was resolved, but with the revisions and the checkpoint's sampling values."""
    values = {}
    for key, value in (run.settings | _added_since(run)).items():
        is_kept = key.startswith("sampling.") or key.endswith(("revision", "revisions"))
        is_checksum = key.endswith("sha256") and not (key == "prompts.sha256" and run.settings.get("prompts.url"))
        if key not in OUTPUT_KEYS and not is_checksum and value != {}:
            values[key] = value if is_kept else run.manifest.resolved_from.get(key, value)
    return values


def _added_since(run: SavedRun) -> dict[str, Any]:
    """Gives the defaults of the keys that would affect the run, and that its release did not have."""
    tree = nested(run.settings)
    unread = set[str]()
    if not run.settings.get("sampling.temperature"):
        unread.update(SAMPLING_ONLY)
    if run.settings.get("sampling.num_beams") == 1:
        unread.update(BEAMS_ONLY)
    is_built_in = run.settings["cache._target_"] in STRATEGIES
    defaults = _defaults(run)
    added = {}
    for key in LATER_DEFAULTS:
        needs_import = key.startswith("cache.") and not is_built_in
        if not (key in run.settings or key in unread or needs_import or why_unused(key, tree)):
            added[key] = defaults.get(key)
    return added


def _as_options(values: dict[str, Any]) -> dict[str, Any]:
    """Puts an option, such as `cache=sink`, in place of the keys that it sets."""
    options = {"task": values.pop("task.kind")}
    if "template.kind" in values:
        options["template"] = values.pop("template.kind")
    strategy = STRATEGIES.get(values["cache._target_"])
    if strategy is not None and values.get("cache.name") == option_name(strategy):
        del values["cache._target_"]
        options["cache"] = values.pop("cache.name")
    for option, keys in _prompt_options().items():
        if all(values.get(key) == value for key, value in keys.items()):
            options["prompts"] = option
            return options | {key: value for key, value in values.items() if key not in keys}
    return options | values


@cache
def _prompt_options() -> dict[str, dict[str, Any]]:
    catalogue = Catalogue()
    return {option: dotted(catalogue.option_values("prompts", option)) for option in catalogue.options("prompts")}


def _defaults(run: SavedRun) -> dict[str, Any]:
    """Gives what each key is when it is not typed. The defaults of a user's strategy are not known."""
    defaults = {key: value for key, value in DEFAULTS.items() if not key.startswith("cache.")}
    defaults |= {"task": DEFAULTS["task.kind"], "template": "auto", "cache": "full"}
    strategy = STRATEGIES.get(run.settings["cache._target_"])
    for group, section in (("task", type(run.task)), ("cache", strategy)):
        if section is not None:
            defaults |= {f"{group}.{name}": value for name, value in class_defaults(group, section).items()}
    schedule = strategy and strategy.default_schedule(has_prompts=not run.task.scores_text)
    if schedule:
        defaults["cache.schedule"] = schedule
    # A user's class may take another schedule by default than the one that its field declares.
    inherited = (key for key in run.manifest.keys_outside_id if key != "cache.schedule")
    defaults |= {key: run.settings.get(key) for key in inherited}
    defaults |= dict.fromkeys(FOLLOWERS_OF["seed"], run.settings.get("seed"))
    return {key: list(value) if isinstance(value, tuple) else value for key, value in defaults.items()}


def _needed_at_default(run: SavedRun, has_own_limits: bool) -> set[str]:
    """Gives the keys whose default gives way to the model or the prompts unless it is typed."""
    keys = set()
    if run.settings.get("prompts.benchmark") == "longbench":
        keys.add("runner.on_overflow")
    if run.manifest.backend == "encoder_decoder":
        keys.add("sampling.repetition_penalty")
    sets_limit = run.settings.get("sampling.max_new_tokens") != DEFAULTS["sampling.max_new_tokens"]
    if sets_limit and has_own_limits:
        keys.add("prompts.own_limits")
    return keys


def _has_own_limits(run: SavedRun) -> bool:
    with suppress(InputError):  # the page does not need the copy of the prompts
        return any(prompt.max_new_tokens for prompt in run.prompts() or ())
    return False


_NEW_FOLDER = "outputs/repeated"
_IMPORTABLE = re.compile(r"(?!__main__)[\w.:]+")  # a function that was passed from Python is saved as its repr
_FILE_KEYS = ("prompts.path", "prompts.shots_path", "prompts.protocol_dir", "template.path")

Metrics = dict[str, Mapping[str, Any]]  # each metric's `_target_` and arguments, by its name
Words = list[str]


@dataclass(frozen=True)
class _Source:
    """One of the folders that the page reports on."""

    path: Path
    runs: Sequence[SavedRun]

    @cached_property
    def configured_metrics(self) -> Metrics:
        """The metrics in the runs' configs, which a rerun computes by itself."""
        return {entry.pop("name"): entry for run in self.runs for entry in _configured_metrics(run)}

    @property
    def runs_code(self) -> bool:
        has_user_metric = any(is_user_code(entry["_target_"]) for entry in self.configured_metrics.values())
        return has_user_metric or any(map(_runs_code, self.runs))

    def command(self, name: str, *arguments: str) -> Words:
        return [name, str(self.path), *arguments, *self._trust()]

    def _trust(self) -> Words:
        """Gives the arguments that let a command use the saved code and server.

        A server's address and key count only where they are typed, or trusted along with the code.
        """
        keys = ("model.url", "model.api_key_env")
        servers = {tuple(map(run.settings.get, keys)) for run in self.runs if run.settings.get("model.server")}
        if self.runs_code or len(servers) > 1:
            return ["--trust-code"]
        named = zip(keys, servers.pop(), strict=True) if servers else ()
        return [f"{key}={spelled(key, value)}" for key, value in named if value is not None]


class PageCommands:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._sources = [_Source(path, _runs_in(path, results.runs)) for path in results.sources]
        stored = {name: scores.source for one in results.measured for name, scores in one.stored.items()}
        self._score_files = list(dict.fromkeys(source["file"] for source in stored.values() if "file" in source))
        metrics = {name: source for name, source in stored.items() if "_target_" in source}
        for source in self._sources:  # a sweep that stopped early has stored none yet
            metrics |= {name: entry for name, entry in source.configured_metrics.items() if name not in metrics}
        self._metrics = {name: entry for name, entry in metrics.items() if _IMPORTABLE.fullmatch(entry["_target_"])}
        self._unnamed_metrics = [name for name in metrics if name not in self._metrics]

    def without_folder(self) -> str:
        """Gives the sweep's own command, and any that must follow it to make this page."""
        answering = [run for run in self._results.runs if run.task.answers_prompts]
        others = [run for run in self._results.runs if not run.task.answers_prompts]
        sweeps = [[*arguments, *self._metrics_argument()] for arguments in sweep_arguments(answering)]
        sweeps += sweep_arguments(others)
        analyses = self._analyses([_NEW_FOLDER])
        if len(sweeps) > 1 or analyses:
            sweeps = [[*arguments, f"out={_NEW_FOLDER}"] for arguments in sweeps]
        return _as_lines([*sweeps, *analyses])

    def with_folder(self) -> str:
        reruns = []
        for source in self._sources:
            has_answers = any(run.task.answers_prompts for run in source.runs)
            lacks_metrics = has_answers and any(
                source.configured_metrics.get(name) != entry for name, entry in self._metrics.items()
            )
            reruns.append(source.command("rerun", *(self._metrics_argument() if lacks_metrics else [])))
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
        files = [run.asked(key) for run in runs for key in _FILE_KEYS if run.settings.get(key)]
        targets = [target for run in runs for target in _targets(run)]
        targets += [entry["_target_"] for entry in self._metrics.values()]
        code = [f"the code of {target}" for target in targets if is_user_code(target)]
        needs = list(dict.fromkeys([*files, *self._score_files, *code]))
        remarks = [f"It needs {listed(needs)}."] if needs else []
        if self._unnamed_metrics:
            remarks.append(f"No command adds {listed(self._unnamed_metrics)}, which came from a Python program.")
        return remarks

    def _metrics_argument(self) -> Words:
        entries: list[object] = []
        for name, entry in self._metrics.items():
            named = {"name": name, **entry}
            entries.append(entry["_target_"] if metric_entries(entry["_target_"]) == (named,) else named)
        return [f"metrics={spelled('metrics', entries)}"] if entries else []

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


def _runs_in(path: Path, runs: Sequence[SavedRun]) -> list[SavedRun]:
    return [run for run in runs if path.resolve() in (run.path.resolve(), sweep_folder(run.path))]


def _configured_metrics(run: SavedRun) -> tuple[dict[str, Any], ...]:
    """Gives the metrics in a run's saved config.

    A config that is absent or damaged gives none, since the page can be made without it.
    """
    try:
        text = run.config_file.read_text("utf-8")
        return metric_entries(yaml.safe_load(text)["metrics"]) if "\nmetrics:" in text else ()
    except (OSError, ValueError, KeyError, OverflowError, yaml.YAMLError):
        return ()


def _targets(run: SavedRun) -> list[str]:
    processors = [key for key in run.settings if key.startswith(PROCESSORS) and key.endswith("._target_")]
    return [run.settings[key] for key in ("cache._target_", *processors)]


def _runs_code(run: SavedRun) -> bool:
    return bool(run.settings.get("model.trust_remote_code")) or any(map(is_user_code, _targets(run)))


def _flags(flag: str, values: Iterable[str]) -> Words:
    return [word for value in values for word in (flag, value)]


def _as_lines(commands: Iterable[Words]) -> str:
    is_checkout = (Path(__file__).parents[2] / "run.py").is_file()
    program = ["python", "run.py"] if is_checkout else ["harness"]
    return "\n".join(shlex.join([*program, *words]) for words in commands)
