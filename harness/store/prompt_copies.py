"""The copy of a sweep's selected prompts, which is named after its hash. One with a long prompt is gzipped."""

import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness.content import Text
from harness.errors import InputError, writing
from harness.files.text import MOST_DATA_BYTES, too_large
from harness.files.writing import write_pinned
from harness.records import Prompt
from harness.store.layout import PROMPTS
from harness.store.parsing import reading_file

# A copy outgrows its file: it has a context both in the message and among the fields, and it escapes all but ASCII.
_MOST_BYTES = 16 * MOST_DATA_BYTES


def prompts_sha256(prompts: Iterable[Prompt]) -> str:
    digest = hashlib.sha256()
    for line in _lines(prompts):
        digest.update(line.encode())
    return digest.hexdigest()


def write_prompts(out: Path, sha256: str, prompts: Sequence[Prompt]) -> None:
    """Call it under the folder's lock."""
    plain, packed = _files(out, sha256)
    if plain.exists() or packed.exists():
        return
    with writing(plain.parent):
        plain.parent.mkdir(exist_ok=True)
    has_long = any(len(turn.whole) > Text.most_inline for prompt in prompts for turn in prompt.turns)
    write_pinned(packed if has_long else plain, _lines(prompts))


def read_prompts(out: Path, sha256: str) -> tuple[Prompt, ...] | None:
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        return None
    file = next(filter(Path.is_file, _files(out, sha256)), None)
    if file is None:
        return None
    digest = hashlib.sha256()
    for line in _stored_lines(file):
        digest.update(line)
    if digest.hexdigest() != sha256:
        raise InputError(f"{file} has been changed: its text no longer has the hash in its name.")
    return tuple(Prompt.from_data(json.loads(line)) for line in _stored_lines(file))


def _lines(prompts: Iterable[Prompt]) -> Iterator[str]:
    return (json.dumps(prompt.as_data()) + "\n" for prompt in prompts)


def _files(out: Path, sha256: str) -> tuple[Path, Path]:
    return out / PROMPTS / f"{sha256}.jsonl", out / PROMPTS / f"{sha256}.jsonl.gz"


def _stored_lines(file: Path) -> Iterator[bytes]:
    """Reading it as text undoes Windows' line ends."""
    opened = gzip.open if file.suffix == ".gz" else open
    left = _MOST_BYTES
    with reading_file(file):
        try:
            with opened(file, "rt", encoding="utf-8-sig", errors="replace") as lines:
                while line := lines.readline(min(left, MOST_DATA_BYTES) + 1):
                    left -= len(line)
                    if left < 0:
                        raise too_large(file, _MOST_BYTES)
                    yield line.encode()
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{file} is damaged or cut short: {error}.") from error
