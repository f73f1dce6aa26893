"""Writes a run's folder."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import writing
from harness.files.yaml_writer import as_yaml
from harness.records import Prompt, TurnRecord
from harness.store.layout import CONFIG, FORMAT_VERSION, JOURNAL, MANIFEST, PROMPTS, RUNS, TEMPLATE, replacing
from harness.store.saved_run import read_manifest


def prompts_as_jsonl(prompts: Sequence[Prompt]) -> str:
    return "".join(json.dumps(prompt.as_data()) + "\n" for prompt in prompts)


def add_run(
    out: Path,
    manifest: Mapping[str, Any],
    config: Mapping[str, Any],
    prompts: Sequence[Prompt],
    template_source: str | None,
) -> None:
    """Under the folder's lock. The manifest comes last, so a run that has one has all the rest."""
    run = out / RUNS / manifest["run_id"]
    with writing(run):
        (out / PROMPTS).mkdir(exist_ok=True)
        run.mkdir(exist_ok=True)
        (run / JOURNAL).touch()
    write_text(run / CONFIG, as_yaml(dict(config)))
    if template_source is not None:
        write_text(run / TEMPLATE, template_source)
    copy = out / PROMPTS / f"{manifest['prompts_sha256']}.jsonl"
    if not copy.exists():
        write_text(copy, prompts_as_jsonl(prompts))
    write_json(run / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})


class RunWriter:
    """For the process that holds the run's lock."""

    def __init__(self, run: Path) -> None:
        self.path = run
        self.manifest = read_manifest(run)

    def update_manifest(self, **changes: Any) -> None:
        self.manifest |= changes
        write_json(self.path / MANIFEST, self.manifest)

    def replace_config(self, config: Mapping[str, Any]) -> None:
        write_text(self.path / CONFIG, as_yaml(dict(config)))

    def drop_torn_line(self) -> None:
        with writing(self.path / JOURNAL), (self.path / JOURNAL).open("r+b") as journal:
            journal.truncate(journal.read().rfind(b"\n") + 1)

    def append(self, record: TurnRecord) -> None:
        with writing(self.path / JOURNAL), (self.path / JOURNAL).open("ab") as journal:
            journal.write(json.dumps(record, default=vars).encode() + b"\n")


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name with nothing behind it
