"""Reads saved runs back from their manifests and journals."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError
from harness.results.folder import FORMAT_VERSION, JOURNAL, MANIFEST, RUNS
from harness.textfile import read_text


@dataclass(frozen=True)
class SavedRun:
    manifest: dict[str, Any]
    turns: list[dict[str, Any]]  # the fields of TurnRecord, in the order of the conversations


def read_runs(path: Path) -> list[SavedRun]:
    """The runs of a sweep's folder in the order they were planned, or the one run of a run's folder."""
    manifests = [path / MANIFEST] if (path / JOURNAL).is_file() else sorted((path / RUNS).glob(f"*/{MANIFEST}"))
    if not manifests:
        raise InputError(f"{path} holds no results: there is no {RUNS}/RUN_ID/{MANIFEST} in it.")
    return sorted((_read_run(manifest.parent) for manifest in manifests), key=lambda run: run.manifest["index"])


def _read_run(folder: Path) -> SavedRun:
    manifest = _parse(read_text(folder / MANIFEST), str(folder / MANIFEST))
    if manifest.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{folder} has format {manifest.get('format_version')}, and this version reads format {FORMAT_VERSION}. "
            "Update the harness."
        )
    # What follows the last newline is a turn whose writing was cut short.
    lines = read_text(folder / JOURNAL).split("\n")[:-1]
    turns = [_parse(line, f"{folder / JOURNAL}, line {number}") for number, line in enumerate(lines, 1) if line.strip()]
    return SavedRun(manifest, sorted(turns, key=lambda turn: turn["conversation"]))


def _parse(text: str, place: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{place} is damaged: {error.msg}.") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{place} is damaged: it is not a JSON object.")
    return parsed
