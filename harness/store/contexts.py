"""The long texts and token ids of a sweep's turns. Each is kept once, in a gzip file that is named after its hash."""

import gzip
import hashlib
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from harness.content import Content, Json, Source, Text, TokenIds
from harness.errors import InputError, writing
from harness.files.secrets import json_without_secrets, without_secrets
from harness.files.writing import QUICK_GZIP, write_shared
from harness.store.layout import CONTEXTS, is_run, sweep_folder
from harness.store.parsing import read_stored

_Kind = TypeVar("_Kind", bound=Content[Any])
_Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]  # so it names no file outside the folder

_SUFFIXES: dict[type[Content[Any]], str] = {Text: "txt", TokenIds: "int32", Json: "json"}
_GZIP = 16 + zlib.MAX_WBITS
_MENDING = "`resume` makes it again, and keeps the saved turns."

# The runs of a sweep share one object for each.
_known: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()


class ContextError(InputError):
    pass


class MissingContextError(ContextError):
    """As for a run that was copied without its sweep's contexts. The figures that need none of them still load."""


class Reference(BaseModel):
    """What a journal has in place of a long value."""

    model_config = ConfigDict(extra="forbid")

    sha256: _Sha256
    length: Annotated[StrictInt, Field(gt=0, lt=2**40)]
    # Where a short question follows a context, the file has only the context, which other questions then share.
    context: _Sha256 | None = None
    question: str | list[StrictInt] | None = None
    is_json: bool = False


@dataclass(frozen=True, slots=True)
class _InMemory(Source):
    data: bytes

    def read(self) -> bytes:
        return self.data


@dataclass(frozen=True, slots=True)
class _InFile(Source):
    folder: Path
    name: str
    question: bytes
    sha256: str  # of the file's content and the question together
    most_bytes: int

    def read(self) -> bytes:
        file = self.folder / self.name
        if not file.is_file():
            raise MissingContextError(describe_missing([file]))
        data = _unpacked(file, self.most_bytes) + self.question
        if hashlib.sha256(data).hexdigest() != self.sha256:
            raise ContextError(f"{file} is damaged: it does not have the hash that a journal gives for it. {_MENDING}")
        return data

    def missing_file(self) -> Path | None:
        file = self.folder / self.name
        return None if file.is_file() else file


class Contexts:
    """The contexts that a run's journal refers to. A run that was copied out has them in its own folder."""

    def __init__(self, run: Path, name: str = CONTEXTS) -> None:
        in_run = run.resolve() / name
        sweep = sweep_folder(run)
        self.folder = in_run if sweep is None or in_run.is_dir() else sweep / name

    def save(self, content: Content[Any], context_end: int | None = None) -> dict[str, Any]:
        """Makes sure that a whole file holds it, with any secret blanked, and gives its `Reference` as JSON data."""
        content = _without_secrets(content)
        kind = type(content)
        value = content.read()
        reference = Reference(sha256=content.sha256, length=len(content), is_json=kind is Json)
        if context_end is not None and 0 < len(content) - context_end <= kind.most_inline < context_end:
            value, reference.question = value[:context_end], value[context_end:]
            reference.context = kind.of(value).sha256
        self._write(_file_name(kind, reference), kind.encode(value))
        return reference.model_dump(exclude_defaults=True)

    def open(self, kind: type[_Kind], stored: Any) -> _Kind:
        """What a reference stands for. It reads nothing."""
        reference = Reference.model_validate(stored)
        name = _file_name(kind, reference)
        question = b"" if reference.question is None else kind.encode(reference.question)
        source = _InFile(self.folder, name, question, reference.sha256, reference.length * kind.most_bytes_each)
        return _shared(kind.at(source, reference.length, reference.sha256), source)

    def restore(self, lost: Iterable[Content[Any]], candidates: Iterable[Content[Any]]) -> int:
        """Writes the file of each lost one that a candidate equals, and counts those."""
        equal = {candidate: candidate for candidate in candidates}
        count = 0
        for content in filter(equal.__contains__, lost):
            assert isinstance(content.source, _InFile)
            data = content.encode(equal[content].read())
            if data.endswith(content.source.question):
                self._write(content.source.name, data.removesuffix(content.source.question))
                count += 1
        return count

    def _write(self, name: str, data: bytes) -> None:
        file = self.folder / name
        if file.is_file() and _unpacked(file, len(data)) == data:  # a power cut can leave a name with nothing behind it
            return
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
        write_shared(file, gzip.compress(data, QUICK_GZIP, mtime=0))


def held_once(content: _Kind) -> _Kind:
    """Keeps one copy in memory of a long value that stands in the journal of each run, as it did before format 3."""
    data = content.encode(content.read())
    return _shared(type(content).at(_InMemory(data), len(content), hashlib.sha256(data).hexdigest()), None)


def is_whole(source: object) -> bool:
    """Reads its file, if it has one."""
    try:
        if isinstance(source, _InFile):
            source.read()
    except ContextError:
        return False
    return True


def files_of(contents: Iterable[Content[Any]]) -> list[Path]:
    return sorted({one.source.folder / one.source.name for one in contents if isinstance(one.source, _InFile)})


def describe_missing(files: list[Path]) -> str:
    first = files[0]
    what = f"{first} is" if len(files) == 1 else f"{len(files):,} files such as {first} are"
    copying = f"If the run was copied from a sweep, copy that sweep's {CONTEXTS} folder to {first.parent}."
    remedy = "`rerun` repeats the run." if is_run(first.parents[1]) else _MENDING
    return f"{what} missing, with the text or the tokens of a long prompt. {copying} Otherwise {remedy}"


def _shared(content: _Kind, place: Source | None) -> _Kind:
    known: _Kind = _known.setdefault((type(content), content.sha256, len(content), place), content)
    return known


def _file_name(kind: type[Content[Any]], reference: Reference) -> str:
    return f"{reference.context or reference.sha256}.{_SUFFIXES[kind]}.gz"


def _unpacked(file: Path, most_bytes: int) -> bytes:
    """Gives nothing for a damaged file. The limit is for one that unpacks without end."""
    with suppress(zlib.error):
        unpacker = zlib.decompressobj(_GZIP)
        data = unpacker.decompress(read_stored(file), most_bytes + 1)
        if unpacker.eof:
            return data
    return b""


def _without_secrets(content: Content[Any]) -> Content[Any]:
    if isinstance(content, Text):
        return Text.of(without_secrets(content.read()))
    if isinstance(content, Json):
        return Json.of(Json.decode(Text.encode(json_without_secrets(Text.decode(Json.encode(content.read()))))))
    return content
