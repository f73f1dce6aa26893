"""The one place where users' files are opened and decoded."""

import codecs
import difflib
import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from harness.errors import InputError
from harness.files.limits import MOST_DATA_BYTES, too_large

Note = Callable[[str], None]

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8"),
)
# Western text has its accents among ASCII letters. Other scripts come in runs, and damaged UTF-8 has whole characters.
_NOT_WESTERN = re.compile(
    rb"[\xa1-\xff]{4}|(?:[\x81-\x9f\xe0-\xef][\x40-\xfc]){2}[\x81-\x90\x98-\x9f]|[\x81\x8d\x8f\x90\x9d]"
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]"
)
_CHUNK = 1 << 24


def read_bytes(path: Path, most: int = MOST_DATA_BYTES) -> bytes:
    """The file's content, unpacked if it is gzipped."""
    try:
        if path.stat().st_size > most:
            raise too_large(path, most)
        with path.open("rb") as file:
            data = _read_up_to(file, most, path)
    except FileNotFoundError:
        neighbours = [entry.name for entry in path.parent.glob("*")]
        nearest = difflib.get_close_matches(path.name, neighbours, n=1)
        hint = f" Did you mean {path.parent / nearest[0]}?" if nearest else ""
        raise InputError(f"There is no file {path}.{hint}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        return _read_up_to(gzip.open(io.BytesIO(data)), most, path) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is gzipped, and damaged or cut short: {error}.") from error


def _read_up_to(file: io.BufferedIOBase, most: int, path: Path) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(_CHUNK):
        if data.tell() + len(chunk) > most:
            raise too_large(path, most)
        data.write(chunk)
    return data.getvalue()


def read_text(path: Path, note: Note | None = None, most: int = MOST_DATA_BYTES) -> str:
    return decode(read_bytes(path, most), path, note)


def decode(data: bytes, path: Path, note: Note | None = None, encoding: str | None = None) -> str:
    """Without a byte-order mark, and with every line end as a newline.

    No file says that it is Windows-1252, so that is tried only where there is a `note` to tell the user.
    """
    encoding = encoding or next((name for marks, name in _MARKED_ENCODINGS if data.startswith(marks)), None)
    try:
        text = data.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        place = f"{path}, line {_line_at(data[: error.start].decode(encoding or 'utf-8', 'replace'))}"
        if encoding or note is None or b"\0" in data or _NOT_WESTERN.search(data):
            raise InputError(f"{place}: this is not {(encoding or 'utf-8').upper()} text. Save it as UTF-8.") from error
        text = data.decode("cp1252")
        words = " ".join(text[max(0, error.start - 20) : error.start + 20].split())
        note(f'Warning: {place} is not UTF-8, and was read as Windows-1252: "{words}". If that is wrong, save it anew.')
    if "\0" in text:
        line = _line_at(text.partition("\0")[0])
        raise InputError(f"{path}, line {line}: a NUL byte, as in binary files or unmarked UTF-16. Save it as UTF-8.")
    return _with_newlines(text)


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_at(before: str) -> int:
    return _with_newlines(before).count("\n") + 1


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def pinned_sha256(sha256: str, pin: str | None, key: str, path: Path | str) -> str:
    """The hash of a file's content, which must be `pin` if there is one."""
    if pin not in (None, sha256):
        raise InputError(
            f"{path} has changed: its content no longer has the hash in {key}.\n"
            f"`rerun` on the results folder uses its own copy. To run the file as it is now, add {key}=null."
        )
    return sha256
