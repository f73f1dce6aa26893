"""Reads saved runs back from their manifests and journals."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from harness.errors import InputError
from harness.files.text import read_text, text_sha256
from harness.metrics.final_answer import are_numbers
from harness.records import Prompt, TurnRecord
from harness.settings.keys import NEUTRAL
from harness.store.layout import CONFIG, FORMAT_VERSION, JOURNAL, MANIFEST, PROMPTS, RUNS, TEMPLATE, sweep_folder

Turn = dict[str, Any]  # the fields of TurnRecord

# A journal may lack these.
_TURN_DEFAULTS: Turn = {"shared_batch": False, "held": (), "numeric_id": False, "references": (), "temperature": None}
_TURN_FIELDS = frozenset(field.name for field in dataclasses.fields(TurnRecord)) - _TURN_DEFAULTS.keys()
_TWIN = "@"
_MANIFEST_FIELDS = frozenset({"run_id", "index", "status", "settings", "resolved_from", "prompts_sha256"})


@dataclass(frozen=True)
class RunFolder:
    """A saved run whose journal has yet to be read."""

    path: Path
    manifest: dict[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        """The dotted keys that took effect."""
        settings: dict[str, Any] = self.manifest["settings"]
        return settings

    @property
    def task(self) -> str:
        return str(self.settings["task.kind"])

    @property
    def saved_id(self) -> str:
        """Its run_id in its own folder."""
        return str(self.manifest["run_id"]).partition(_TWIN)[0]

    def asked(self, key: str) -> Any:
        """A setting as it was given, before `auto` and the like were resolved."""
        return self.manifest["resolved_from"].get(key, self.manifest["settings"].get(key))

    def template_source(self) -> str | None:
        file, sha256 = self.path / TEMPLATE, self.manifest.get("template_sha256")
        if sha256 is None and not file.is_file():
            return None
        source = _read_bytes(file).decode(errors="replace")
        if sha256 not in (None, text_sha256(source)):
            raise InputError(f"{file} has been changed. To run another template, name it by template.path.")
        return source

    def prompts(self) -> tuple[Prompt, ...] | None:
        """None if the run was taken out of its sweep's folder, which holds the copy."""
        sha256 = str(self.manifest["prompts_sha256"])
        file = (sweep_folder(self.path) or self.path) / PROMPTS / f"{sha256}.jsonl"
        if not re.fullmatch(r"[0-9a-f]{64}", sha256) or not file.is_file():
            return None
        text = read_text(file)
        if text_sha256(text) != sha256:
            raise InputError(f"{file} has been changed: its text no longer has the hash in its name.")
        return tuple(Prompt.from_data(json.loads(line)) for line in text.split("\n")[:-1])


@dataclass(frozen=True)
class SavedRun(RunFolder):
    turns: list[Turn]  # in the order of the conversations

    @cached_property
    def asks_for_numbers(self) -> bool:
        references = [turn["references"] for turn in self.turns if turn["references"]]
        return bool(references) and are_numbers(references)

    @property
    def largest_batch(self) -> float:
        return float(max((turn["measures"]["batch_size"] or 1 for turn in self.turns), default=1))


def is_run(path: Path) -> bool:
    return (path / JOURNAL).is_file() or ((path / MANIFEST).is_file() and (path / CONFIG).is_file())


def list_runs(path: Path) -> list[RunFolder]:
    """The runs of a sweep's folder in the order they were planned, or the one run of a run's folder."""
    found: dict[str, RunFolder] = {}
    for run in [path] if is_run(path) else filter(_is_added, sorted((path / RUNS).glob("*/"))):
        folder = RunFolder(run, read_manifest(run))
        if (first := found.setdefault(folder.manifest["run_id"], folder)) is not folder:
            raise InputError(f"{first.path} and {run} are the same run, whose rows would count twice. Move one away.")
    return sorted(found.values(), key=lambda folder: folder.manifest["index"])


def _is_added(run: Path) -> bool:
    """A process that is adding a run writes its manifest last, and its turns after that."""
    return (run / MANIFEST).is_file() or ((run / JOURNAL).is_file() and (run / JOURNAL).stat().st_size > 0)


def require_runs(path: Path) -> list[RunFolder]:
    if not path.exists():
        raise InputError(f"There is no folder {path}.")
    if not (folders := list_runs(path)):
        raise InputError(f"{path} holds no results: there is no {RUNS}/RUN_ID/{MANIFEST} in it.")
    return folders


def read_runs(path: Path) -> list[SavedRun]:
    return [SavedRun(folder.path, folder.manifest, read_turns(folder.path)) for folder in require_runs(path)]


def read_together(paths: Sequence[Path]) -> list[SavedRun]:
    """A run whose id an earlier folder has too is told apart by its folder's number, as in `RUN_ID@2`."""
    runs: dict[Path, SavedRun] = {}
    taken = set[str]()
    for number, path in enumerate(paths, start=1):
        for run in read_runs(path):
            if run.path.resolve() not in runs:
                if run.manifest["run_id"] in taken:
                    run.manifest["run_id"] += f"{_TWIN}{number}"
                taken.add(run.manifest["run_id"])
                runs[run.path.resolve()] = run
    return list(runs.values())


def read_manifest(run: Path) -> dict[str, Any]:
    manifest = _parse(read_text(run / MANIFEST), str(run / MANIFEST))
    if (version := _complete(manifest, ["format_version"], str(run / MANIFEST))["format_version"]) != FORMAT_VERSION:
        raise InputError(
            f"{run} has format {version}, and this version reads format {FORMAT_VERSION}. Update the harness."
        )
    settings = _complete(manifest, _MANIFEST_FIELDS, str(run / MANIFEST))["settings"]
    if not re.fullmatch(r"\w+", str(manifest["run_id"]), re.ASCII):  # files are named after it
        raise InputError(f"{run / MANIFEST} is damaged: its run_id is no plain name.")
    groups = {key.partition(".")[0] for key in settings}
    settings |= {key: value for key, value in NEUTRAL.items() if key not in settings and key.split(".")[0] in groups}
    return manifest


def read_turns(run: Path) -> list[Turn]:
    numbered = enumerate(journal_lines(run), 1)
    try:
        turns = [_turn(line, f"{run / JOURNAL}, line {number}") for number, line in numbered if line.strip()]
    except InputError as error:
        raise InputError(f"{error} Delete that line and those after it, and `resume` makes them again.") from None
    return sorted(turns, key=lambda turn: turn["conversation"])


def _turn(line: bytes, place: str) -> Turn:
    turn = _TURN_DEFAULTS | _complete(_parse(line, place), _TURN_FIELDS, place)
    for ids in (turn["added_ids"], turn["response_ids"]):
        if not isinstance(ids, list) or set(map(type, ids)) - {int}:
            raise InputError(f"{place} is damaged: its token ids are not all whole numbers.")
    return turn


def journal_lines(run: Path) -> list[bytes]:
    """What follows the last newline is a turn whose writing was cut short, and is left out."""
    return _read_bytes(run / JOURNAL).split(b"\n")[:-1]


def journal_sha256(run: Path) -> str:
    return hashlib.sha256(_read_bytes(run / JOURNAL)).hexdigest()


def attempts_of(manifest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Each process that wrote some of a run's turns, with its versions and hardware."""
    return manifest.get("attempts") or [manifest]


def draws_of(manifest: Mapping[str, Any]) -> Literal["host", "device"]:
    """Where a run that has begun makes its random draws. A manifest that does not say made them on the host."""
    return "device" if manifest.get("draws") == "device" else "host"


def environment(attempt: Mapping[str, Any]) -> dict[str, Any]:
    return {**attempt["versions"], **attempt["hardware"]}


def _read_bytes(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from error


def _parse(text: str | bytes, place: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise InputError(f"{place} is damaged: {getattr(error, 'msg', 'it is not UTF-8')}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{place} is damaged: it is not a JSON object.")
    return parsed


def _complete(parsed: dict[str, Any], fields: Collection[str], place: str) -> dict[str, Any]:
    if missing := [name for name in fields if name not in parsed]:
        raise InputError(f"{place} is damaged: it has no {min(missing)}.")
    return parsed
