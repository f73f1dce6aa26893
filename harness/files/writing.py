"""Writes files so that no reader sees half of one, a power cut takes little, and no secret gets in."""

import atexit
import gzip
import json
import os
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from harness.errors import InputError, writing
from harness.files.secrets import first_secret, json_without_secrets, key_line, without_secrets

_SOURCE_SUFFIXES = (".py", ".jinja")
QUICK_GZIP = 4  # a few times faster than the default level, for 5% more bytes

# Waiting for the disk after every line would slow a large batch, whose turns end by the hundred.
_SYNC_AFTER_S = 2.0

_lock = threading.Lock()
_unsynced: set[Path] = set()


@contextmanager
def replacing(path: Path, writer: str = "") -> Iterator[Path]:
    """Yields a path to write, which then replaces `path`. It cleans nothing: write only what stored files give."""
    unfinished = path.with_name(f".{path.name}{writer}.partial")  # the locks leave most files one writer
    with writing(path):
        unfinished.unlink(missing_ok=True)  # a link of that name would lead elsewhere
        try:
            yield unfinished
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    text = _cleaned(path, text)
    with replacing(path) as unfinished, unfinished.open("w", encoding="utf-8", newline="\n") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the name with nothing behind it


def write_pinned(path: Path, lines: Iterable[str]) -> None:
    """Writes lines of JSON that their hash pins, so a secret is refused. They are gzipped if the name says so."""
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        with (
            gzip.GzipFile("", "wb", QUICK_GZIP, file, mtime=0) if path.suffix == ".gz" else nullcontext(file) as target
        ):
            for line in lines:
                if json_without_secrets(line) != line:
                    raise _refusal(path, line)
                target.write(line.encode())
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def append(path: Path, data: bytes) -> None:
    """Adds lines of JSON, with any secret blanked."""
    data = json_without_secrets(data.decode()).encode()
    with writing(path), path.open("ab") as file:
        file.write(data)
    _sync_soon(path)


def write_shared(path: Path, data: bytes) -> None:
    """Writes a file that other processes may be writing too, with the same content. It cleans nothing."""
    with replacing(path, writer=f".{uuid.uuid4().hex}") as unfinished:
        unfinished.write_bytes(data)
    _sync_soon(path)


def cut_to_whole_lines(path: Path) -> None:
    """Drops what follows the last newline, which a kill cut short. A missing file is made."""
    with writing(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read() not in (b"", b"\n"):
            file.seek(0)
            file.truncate(file.read().rfind(b"\n") + 1)


@atexit.register
def sync() -> None:
    """Waits until the disk has all that was appended."""
    with _lock:
        paths = list(_unsynced)
        _unsynced.clear()
    for path in paths:
        # The file may have been deleted since, and a full disk shows at the next write.
        with suppress(OSError), path.open("r+b") as file:
            os.fsync(file.fileno())


def _cleaned(path: Path, text: str) -> str:
    """Blanks secrets. A copy that its hash pins is refused instead, since a changed one could not repeat the run."""
    is_source = path.suffix in _SOURCE_SUFFIXES
    clean = json_without_secrets(text) if path.suffix in (".json", ".jsonl") else without_secrets(text)
    if clean != text and is_source:
        raise _refusal(path, text)
    line = key_line(text) if is_source else None
    if line is not None:
        raise InputError(
            f"The original of {path.name} holds an API key on line {line}, and would be saved with the results.\n"
            "Take it out, and have code read it from os.environ."
        )
    return clean


def _refusal(path: Path, text: str) -> InputError:
    return InputError(
        f"{first_secret([(f'The original of {path.name}', text)])}, and would be saved with the results.\n"
        "Take it out, and have code read it from os.environ. If it is no secret, unset the variable."
    )


def _sync_soon(path: Path) -> None:
    with _lock:
        if not _unsynced:
            _sync_later()
        _unsynced.add(path.absolute())


def _sync_later() -> None:
    timer = threading.Timer(_SYNC_AFTER_S, sync)
    timer.daemon = True
    timer.start()
