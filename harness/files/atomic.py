"""Writes a file in one step, so that no reader sees half of it."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.errors import writing


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then replaces `path`."""
    unfinished = path.with_name(f".{path.name}.partial")  # the locks leave each file one writer
    with writing(path):
        unfinished.unlink(missing_ok=True)  # a link of that name would lead elsewhere
        try:
            yield unfinished
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name with nothing behind it


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
