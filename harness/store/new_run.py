"""Adds a run to a results folder."""

import json
from collections.abc import Sequence
from pathlib import Path

from harness.errors import writing
from harness.files.atomic import write_text
from harness.files.yaml_writer import as_yaml
from harness.records import Prompt
from harness.schema import Tree
from harness.store.layout import CONFIG, JOURNAL, PROMPTS, TEMPLATE, run_path
from harness.store.manifest import Manifest, write_manifest
from harness.store.saved_code import write_code


def prompts_as_jsonl(prompts: Sequence[Prompt]) -> str:
    return "".join(json.dumps(prompt.as_data()) + "\n" for prompt in prompts)


def add_run(
    out: Path, manifest: Manifest, config: Tree, prompts: Sequence[Prompt], template_source: str | None
) -> None:
    """Writes a new run's files.

    Call it under the folder's lock. The manifest is written last, so a run that has one has all the rest.
    """
    run = run_path(out, manifest.run_id)
    with writing(run):
        (out / PROMPTS).mkdir(exist_ok=True)
        run.mkdir(exist_ok=True)
        (run / JOURNAL).touch()
    write_config(run, config)
    if template_source is not None:
        write_text(run / TEMPLATE, template_source)
    for key, code in manifest.code.items():
        write_code(run, key, code)
    prompts_file = out / PROMPTS / f"{manifest.prompts_sha256}.jsonl"
    if not prompts_file.exists():
        write_text(prompts_file, prompts_as_jsonl(prompts))
    write_manifest(run, manifest)


def write_config(run: Path, config: Tree) -> None:
    write_text(run / CONFIG, as_yaml(config))
