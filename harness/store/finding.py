"""A sweep's finding, saved so that `list` need not read its journals. The file may be deleted at any time."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.errors import writing
from harness.files.atomic import write_json
from harness.files.text import text_sha256
from harness.store.layout import FINDING, JOURNAL, SCORES, TEACHER_FORCED, TIMINGS
from harness.store.locks import folder_lock
from harness.store.parsing import DAMAGE, parse_object
from harness.store.saved_run import SavedRun


def write_finding(out: Path, runs: Sequence[SavedRun], finding: str) -> None:
    with writing(out), folder_lock(out):
        write_json(out / FINDING, {"finding": finding, "state": _state(runs)})


def read_finding(out: Path, runs: Sequence[SavedRun]) -> str | None:
    """Gives None if no finding was saved, or if the runs have changed since."""
    with suppress(OSError, *DAMAGE):
        stored = parse_object((out / FINDING).read_bytes())
        if stored["state"] == _state(runs):
            return str(stored["finding"])
    return None


def _state(runs: Sequence[SavedRun]) -> str:
    """Hashes what a finding rests on. It goes by the large files' sizes, which a copy of the folder keeps."""
    states = []
    for run in runs:
        files = [run.path / name for name in (JOURNAL, TEACHER_FORCED, TIMINGS, SCORES)]
        states.append([run.run_id, run.manifest.status, *(file.is_file() and file.stat().st_size for file in files)])
    return text_sha256(json.dumps(states))
