"""The one place where users' text files are opened."""

import codecs
import difflib
import hashlib
from pathlib import Path

from harness.errors import InputError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKED_ENCODINGS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_text(path: Path) -> str:
    """The file's text without its byte-order mark, with every line end as a newline."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        neighbours = [entry.name for entry in path.parent.glob("*")]
        nearest = difflib.get_close_matches(path.name, neighbours, n=1)
        hint = f" Did you mean {path.parent / nearest[0]}?" if nearest else ""
        raise InputError(f"There is no file {path}.{hint}") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error

    encoding = next((name for marks, name in _MARKED_ENCODINGS if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not {encoding.upper()} text. Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def pinned_sha256(text: str, pin: str | None, key: str, path: Path | str) -> str:
    """The hash of a file's text, which must be `pin` if there is one."""
    sha256 = text_sha256(text)
    if pin not in (None, sha256):
        raise InputError(
            f"{path} has changed: its text no longer has the hash in {key}.\n"
            f"`rerun` on the results folder uses its own copy. To run the file as it is now, add {key}=null."
        )
    return sha256
