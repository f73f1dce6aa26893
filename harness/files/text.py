"""The one place where users' files are opened and decoded."""

import difflib
import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from harness.errors import InputError
from harness.files.limits import MOST_DATA_BYTES, too_large
from harness.wording import Note

_ADVICE = "Save it as UTF-8, or name a prompt file's encoding by prompts.encoding."
# Nearly any bytes decode as Windows-1252, and a run on garbled prompts would still give numbers. So these are refused:
# runs of accents (another script), whole UTF-8 characters (a damaged file), a byte-order mark, and NUL.
_GARBLED = re.compile(
    rb"[\xa1-\xff]{4}|(?:[\x81-\x9f\xe0-\xef][\x40-\xfc]){2}[\x81-\x90\x98-\x9f]"
    rb"|[\xc2\xc3][\x80-\xbf]|\xe2\x80[\x80-\xbf]|\A(?:\xff\xfe|\xfe\xff)|\x00"
)
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 24


def read_bytes(path: Path, most: int = MOST_DATA_BYTES) -> bytes:
    """Gives the file's content, unpacked if it is gzipped."""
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
    if not data.startswith(_GZIP_MAGIC):
        return data
    try:
        return _read_up_to(gzip.open(io.BytesIO(data)), most, path)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is gzipped, and damaged or cut short: {error}.") from error


def _read_up_to(file: io.BufferedIOBase, most: int, path: Path) -> bytes:
    data = io.BytesIO()
    for chunk in iter(partial(file.read, _CHUNK), b""):
        if data.tell() + len(chunk) > most:
            raise too_large(path, most)
        data.write(chunk)
    return data.getvalue()


def read_text(path: Path, note: Note | None = None, most: int = MOST_DATA_BYTES) -> str:
    return decode(read_bytes(path, most), path, note)


def decode(data: bytes, path: Path, note: Note | None = None, encoding: str | None = None) -> str:
    """Gives the text without a byte-order mark, and with every line end as a newline."""
    encoding = encoding or _encoding_of(data, path, note)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _line_at(data[: error.start].decode(encoding, "replace"))
        raise InputError(f"{path}, line {line}: this is not {encoding.upper()} text. {_ADVICE}") from error
    if "\0" in text:
        line = _line_at(text.partition("\0")[0])
        raise InputError(f"{path}, line {line}: a NUL byte, as in binary files or unmarked UTF-16. {_ADVICE}")
    return _with_newlines(text)


def _encoding_of(data: bytes, path: Path, note: Note | None) -> str:
    """No file says that it is Windows-1252, so that is read only where there is a `note` to warn the user."""
    from bs4 import UnicodeDammit  # here, so that a command which reads no file does not wait for it

    found = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    marked = found.detector.sniffed_encoding  # by a byte-order mark
    if marked or found.original_encoding != "windows-1252" or note is None or _GARBLED.search(data):
        return marked or "utf-8"
    note(_western_warning(data, path))
    return "windows-1252"


def _western_warning(data: bytes, path: Path) -> str:
    text = data.decode("windows-1252")
    first = next(index for index, character in enumerate(text) if not character.isascii())
    words = " ".join(text[max(0, first - 20) : first + 20].split())
    return (
        f'Warning: {path}, line {_line_at(text[:first])} is not UTF-8, and was read as Windows-1252: "{words}". '
        f"Is that wrong? {_ADVICE}"
    )


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_at(before: str) -> int:
    return _with_newlines(before).count("\n") + 1


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def pinned_sha256(sha256: str, pin: str | None, key: str, path: Path | str) -> str:
    """Gives the hash of a file's content, which must be `pin` if there is one."""
    if pin not in (None, sha256):
        raise InputError(
            f"{path} has changed: its content no longer has the hash in {key}.\n"
            f"`rerun` on the results folder uses its own copy. To run the file as it is now, add {key}=null."
        )
    return sha256


def require_text(arguments: Iterable[object]) -> None:
    """Refuses an argument with bytes that were not UTF-8, which Python passes on as lone surrogates."""
    for argument in arguments:
        if isinstance(argument, str) and re.search(r"[\ud800-\udfff]", argument):
            shown = re.sub(r"[\ud800-\udfff]", "?", argument)
            raise InputError(
                f"The argument {shown!r:.80} has bytes that are not UTF-8, shown here as ?. "
                "Type it in UTF-8, or put the text in a file and give its prompts.encoding."
            )
