"""The one place where users' files are opened and decoded, and the limits on their size."""

import codecs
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

# The manual states these limits.
MOST_DATA_BYTES = 1_000_000_000  # prompts, scores and texts, once unpacked
MOST_SETTINGS_BYTES = 10_000_000  # configs and templates
MOST_RECORDS = 2_000_000
MOST_COLUMNS = 2_000
MOST_DEPTH = 100
MOST_DIGITS = 100  # of a number in a setting
MOST_ALIASED_VALUES = 100_000  # that YAML aliases may add, beyond one for each character of the file

TOO_DEEP = f"it is nested too deeply; the limit is {MOST_DEPTH} levels"
TOO_WIDE = f"there are over {MOST_COLUMNS:,} columns, which is the limit."
TOO_LONG_A_NUMBER = f"a number has over {MOST_DIGITS} digits, which is the limit. If it is text, put it in quotes"
TOO_MANY_DIGITS = "a number has thousands of digits"

# UTF-32's marks come first, since one of them begins with one of UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK = 1 << 24


class EncodingError(InputError):
    """A file's bytes are no text. The caller adds the setting that names their encoding, if it has one."""


def read_text(path: Path, most: int = MOST_DATA_BYTES) -> str:
    return decode(read_bytes(path, most), path)


def read_bytes(path: Path, most: int = MOST_DATA_BYTES) -> bytes:
    """Unpacks a file that is gzipped."""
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


def decode(data: bytes, path: Path, encoding: str | None = None) -> str:
    """Drops a byte-order mark, and makes every line end a newline.

    No encoding is guessed: nearly any bytes decode as Windows-1252, and garbled prompts would still give numbers.
    """
    mark = next(filter(data.startswith, _BYTE_ORDER_MARKS), b"")
    encoding = encoding or _BYTE_ORDER_MARKS.get(mark, "utf-8")
    if mark.decode(encoding, "replace") not in ("", "\ufeff"):
        marked = _BYTE_ORDER_MARKS[mark].upper()
        raise InputError(f"{path} begins with the byte-order mark of {marked}. Drop prompts.encoding={encoding}.")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = _line_at(data[: error.start].decode(encoding, "replace"))
        raise EncodingError(f"{path}, line {line}: this is not {encoding.upper()} text. Save it as UTF-8.") from error
    if "\0" in text:
        line = _line_at(text.partition("\0")[0])
        raise EncodingError(f"{path}, line {line}: a NUL byte, as in binary or unmarked UTF-16. Save it as UTF-8.")
    return _with_newlines(text)


def text_sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def pinned_sha256(sha256: str, pin: str | None, key: str, path: Path | str) -> str:
    """Refuses a hash other than `pin`, if there is one."""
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


def is_digit_limit(error: Exception) -> bool:
    """Tells whether Python has refused to convert so long a number, for which it has no class of error."""
    return "integer string conversion" in str(error)


def too_large(path: Path, most: int = MOST_DATA_BYTES) -> InputError:
    return InputError(f"{path} holds over {most // 10**6:,} MB, once unpacked, which is the limit for such a file.")


def too_many(path: Path) -> InputError:
    return InputError(f"{path} holds over {MOST_RECORDS:,} records, which is the limit. Split it.")


def _read_up_to(file: io.BufferedIOBase, most: int, path: Path) -> bytes:
    data = io.BytesIO()
    for chunk in iter(partial(file.read, _CHUNK), b""):
        if data.tell() + len(chunk) > most:
            raise too_large(path, most)
        data.write(chunk)
    return data.getvalue()


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _line_at(before: str) -> int:
    return _with_newlines(before).count("\n") + 1
