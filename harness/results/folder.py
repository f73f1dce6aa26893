"""The layout of a results folder, and writing to it."""

import dataclasses
import datetime
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from harness.errors import InputError
from harness.records import Prompt, TurnRecord

FORMAT_VERSION = 1

RUNS, PROMPTS = "runs", "prompts"
CONFIG, MANIFEST, JOURNAL, TEMPLATE = "config.yaml", "manifest.json", "journal.jsonl", "template.jinja"
TURNS_PARQUET, TURNS_CSV, TOKENS_PARQUET, SUMMARY_CSV = "turns.parquet", "turns.csv", "tokens.parquet", "summary.csv"
_TABLES = (TURNS_PARQUET, TURNS_CSV, TOKENS_PARQUET, SUMMARY_CSV)


def require_free(out: str | None) -> None:
    """Refuses a folder in which a sweep would overwrite something."""
    if out is None:
        return
    path = Path(out).expanduser()
    if path.exists() and not path.is_dir():
        raise InputError(f"out={out} is a file. Name a folder.")
    if taken := [name for name in (RUNS, *_TABLES) if (path / name).exists()]:
        raise InputError(f"out={out} already holds {taken[0]}, and results are never overwritten. Name a new folder.")


def claim_folder(out: str | None) -> Path:
    """Makes the sweep's folder. Of two processes that want the same one, only one gets it."""
    try:
        if out is not None:
            require_free(out)
            path = Path(out).expanduser()
            (path / RUNS).mkdir(parents=True)
            return path
        stamp = datetime.datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            path = Path("outputs", stamp if attempt == 1 else f"{stamp}_{attempt}")
            try:
                (path / RUNS).mkdir(parents=True)
                break
            except FileExistsError:
                if not path.is_dir():
                    raise
        return path
    except OSError as error:
        raise InputError(
            f"{error.filename} cannot be made: {error.strerror}. Name another folder by out=DIR."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then replaces `path` in one step, so that no reader sees half a file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def prompts_as_jsonl(prompts: Sequence[Prompt]) -> str:
    return "".join(json.dumps(dataclasses.asdict(prompt)) + "\n" for prompt in prompts)


class RunWriter:
    """Writes one run's folder."""

    def __init__(self, out: Path, manifest: Mapping[str, Any]) -> None:
        self._out = out
        self._path = out / RUNS / manifest["run_id"]
        self._path.mkdir()
        (self._path / JOURNAL).touch()
        self._manifest = {"format_version": FORMAT_VERSION, **manifest}
        self.update_manifest()

    def save_inputs(self, config: Mapping[str, Any], prompts: Sequence[Prompt], template_source: str | None) -> None:
        _write(self._path / CONFIG, yaml.safe_dump(dict(config), sort_keys=False, width=float("inf")))
        if template_source is not None:
            _write(self._path / TEMPLATE, template_source)
        copy = self._out / PROMPTS / f"{self._manifest['prompts_sha256']}.jsonl"
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            _write(copy, prompts_as_jsonl(prompts))

    def update_manifest(self, **changes: Any) -> None:
        self._manifest |= changes
        _write(self._path / MANIFEST, json.dumps(self._manifest, indent=2) + "\n")

    def append(self, record: TurnRecord) -> None:
        with (self._path / JOURNAL).open("a", encoding="utf-8", newline="\n") as journal:
            journal.write(json.dumps(dataclasses.asdict(record)) + "\n")


def _write(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="\n")
