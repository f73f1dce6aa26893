"""A saved run, and the ways to add and to find the runs of a folder."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from harness.content import Content
from harness.errors import InputError, writing
from harness.files.secrets import add_key_variable
from harness.files.text import text_sha256
from harness.files.user_code import target_for
from harness.files.writing import write_text
from harness.files.yaml_text import as_yaml
from harness.python_gc import collector_paused
from harness.records import Prompt, TurnRecord
from harness.schema import Tree
from harness.settings.providers import Capabilities
from harness.settings.spec import RunSpec
from harness.store.journal import Journal, count_turns, journal_sha256, read_journal
from harness.store.layout import (
    CONFIG,
    JOURNAL,
    MANIFEST,
    TEMPLATE,
    is_run,
    run_path,
    runs_folder,
    sweep_folder,
)
from harness.store.manifest import Manifest, read_code, read_manifest, write_code, write_manifest
from harness.store.parsing import read_stored
from harness.store.prompt_copies import read_prompts, write_prompts
from harness.store.turn_lines import contents_of
from harness.tasks import Task

# Joins a run's id to the number of its folder, where two folders hold the same run.
_FOLDER_MARK = "@"

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class SavedRun:
    """A run's manifest, with its other files read when they are first wanted."""

    path: Path
    manifest: Manifest

    @property
    def run_id(self) -> str:
        return self.manifest.run_id

    @property
    def saved_id(self) -> str:
        """Its id in its own folder."""
        return self.run_id.partition(_FOLDER_MARK)[0]

    @property
    def spec(self) -> RunSpec:
        return self.manifest.spec

    @property
    def capabilities(self) -> Capabilities:
        return self.spec.model.capabilities

    @property
    def is_done(self) -> bool:
        return self.manifest.status == "done"

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG

    @property
    def task(self) -> Task:
        return self.spec.task

    @cached_property
    def journal(self) -> Journal:
        return read_journal(self.path)

    @property
    def turns(self) -> list[TurnRecord]:
        return self.journal.turns

    @cached_property
    def turn_count(self) -> int:
        """The number of journalled turns, found without parsing them."""
        return count_turns(self.path)

    @cached_property
    def contents(self) -> list[Content[Any]]:
        """Its turns' long values, each once."""
        return list({id(content): content for turn in self.turns for content in contents_of(turn)}.values())

    @cached_property
    def largest_batch(self) -> float:
        return max((turn.measures.batch_size or 1 for turn in self.turns), default=1)

    @cached_property
    def step_seconds(self) -> float | None:
        """The time of its steps. It is None for batches whose journal does not record it."""
        seconds = 0.0
        for measures in (turn.measures for turn in self.turns):
            if measures.step_share_s is not None:
                seconds += measures.step_share_s
            elif (measures.batch_size or 1) == 1:
                seconds += measures.latency_s or 0
            else:
                return None
        return seconds

    @cached_property
    def shared_batches(self) -> bool:
        return any(turn.shared_batch for turn in self.turns)

    @cached_property
    def used_prefix_cache(self) -> bool:
        return any(turn.measures.shared_prefill_tokens for turn in self.turns)

    def token_column(self, name: str) -> NDArray[Any]:
        """Joins one field of `TokenColumns` over all the turns."""
        data = b"".join(getattr(turn.tokens, name) for turn in self.turns)
        return np.frombuffer(data, np.float64 if name in ("nll", "step_s") else np.int64)

    def asked(self, key: str) -> Any:
        """A setting as the user gave it, before `auto` and the like were resolved."""
        return self.manifest.resolved_from.get(key, self.spec.by_key.get(key))

    def template_source(self) -> str | None:
        file = self.path / TEMPLATE
        sha256 = self.manifest.template_sha256
        if sha256 is None and not file.is_file():
            return None
        source = read_stored(file).decode(errors="replace")
        if sha256 not in (None, text_sha256(source)):
            raise InputError(f"{file} has been changed. To run another template, name it by template.path.")
        return source

    def runnable_target(self, key: str) -> str:
        """The name under which a plug-in runs its saved code. Whoever imports that name must trust the run."""
        target = self.spec.plugins[key]
        saved = self.manifest.code.get(key)
        return target if saved is None else target_for(target, read_code(self.path, key, saved))

    def prompts(self) -> tuple[Prompt, ...] | None:
        """Reads the copy of its prompts. It gives None for a run that was taken out of its sweep's folder."""
        return read_prompts(sweep_folder(self.path) or self.path, self.manifest.prompts_sha256)


def once_a_run(compute: Callable[[SavedRun], _Value]) -> Callable[[SavedRun], _Value]:
    """Remembers what a function finds in a run's turns, for as long as the run is open."""
    found: WeakKeyDictionary[SavedRun, _Value] = WeakKeyDictionary()

    @wraps(compute)
    def remembered(run: SavedRun) -> _Value:
        if run not in found:
            found[run] = compute(run)
        return found[run]

    return remembered


def open_run(path: Path) -> SavedRun:
    manifest = read_manifest(path)
    if manifest.spec.model.api_key_env:
        add_key_variable(manifest.spec.model.api_key_env)
    return SavedRun(path, manifest)


def list_runs(path: Path) -> list[SavedRun]:
    """The runs of a sweep's folder in the order they were planned, or the one run of a run's folder."""
    folders = [path] if is_run(path) else filter(_is_added, sorted(runs_folder(path).glob("*/")))
    found: dict[str, SavedRun] = {}
    for run in map(open_run, folders):
        if run.run_id in found:
            first = found[run.run_id].path
            raise InputError(f"{first} and {run.path} are the same run, whose rows would count twice. Move one away.")
        found[run.run_id] = run
    return sorted(found.values(), key=lambda run: run.manifest.index)


def _is_added(run: Path) -> bool:
    # A process that is adding a run writes its manifest last, and its turns after that.
    return (run / MANIFEST).is_file() or ((run / JOURNAL).is_file() and (run / JOURNAL).stat().st_size > 0)


def require_runs(path: Path) -> list[SavedRun]:
    if not path.exists():
        raise InputError(f"There is no folder {path}.")
    runs = list_runs(path)
    if not runs:
        raise InputError(f"{path} holds no results: there is no {run_path(Path(), 'RUN_ID') / MANIFEST} in it.")
    return runs


@collector_paused()
def read_runs(*paths: Path, opened: Iterable[SavedRun] = ()) -> list[SavedRun]:
    """Reads the runs of these folders with their journals. A second run with one id becomes `RUN_ID@2`, by folder.

    The journals of the `opened` runs are not parsed again, unless they have changed.
    """
    parsed = {run.path: run for run in opened if "journal" in vars(run)}
    runs: dict[Path, SavedRun] = {}
    taken = set[str]()
    for number, path in enumerate(paths, start=1):
        for listed in require_runs(path):
            place = listed.path.resolve()
            if place in runs:
                continue
            run = parsed.get(listed.path)
            if run is None or run.manifest != listed.manifest or run.journal.sha256 != journal_sha256(run.path):
                run = listed
            if run.run_id in taken:
                run.manifest.run_id += f"{_FOLDER_MARK}{number}"
            taken.add(run.run_id)
            _ = run.journal  # now, so that it matches the manifest, and so that damage shows at once
            runs[place] = run
    return list(runs.values())


def add_run(
    out: Path, manifest: Manifest, config: Tree, prompts: Sequence[Prompt], template_source: str | None
) -> None:
    """Writes a new run's files.

    Call it under the folder's lock. The manifest is written last, so a run that has one has all the rest.
    """
    run = run_path(out, manifest.run_id)
    with writing(run):
        run.mkdir(exist_ok=True)
        (run / JOURNAL).touch()
    write_config(run, config)
    if template_source is not None:
        write_text(run / TEMPLATE, template_source)
    for key, code in manifest.code.items():
        write_code(run, key, code)
    write_prompts(out, manifest.prompts_sha256, prompts)
    write_manifest(run, manifest)


def distinct_contents(runs: Iterable[SavedRun]) -> Iterable[Content[Any]]:
    """The runs of a sweep share one object for each file. Equal contents in two folders are two files."""
    return {id(content): content for run in runs for content in run.contents}.values()


def missing_contexts(runs: Iterable[SavedRun]) -> list[Path]:
    """The files that the runs' journals refer to, and that are not there."""
    files = (content.missing_file() for content in distinct_contents(runs))
    return list(dict.fromkeys(filter(None, files)))


def write_config(run: Path, config: Tree) -> None:
    write_text(run / CONFIG, as_yaml(config))
