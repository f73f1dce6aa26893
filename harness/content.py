"""Texts and token ids that can be compared and counted without being read, since a folder may hold gigabytes."""

import hashlib
import json
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

_Value = TypeVar("_Value")
_BRIEF_ENDS = (200, 400)  # characters; a question usually stands at the end
_LONGEST_MARK = 80


class Source(ABC):
    """Where the bytes of some content are."""

    @abstractmethod
    def read(self) -> bytes: ...

    def missing_file(self) -> Path | None:
        return None


class Content(ABC, Generic[_Value]):
    """Equal values give equal objects with equal hashes, wherever each is kept. Only `read` reads a file."""

    most_inline: ClassVar[int]  # anything longer is kept beside the journal, and is part of the stored format
    most_bytes_each: ClassVar[int] = 4  # for each unit of its length

    _kept: list[_Value] | None = None

    def __init__(self, source: _Value | Source, length: int) -> None:
        self.source = source
        self._length = length

    @classmethod
    def of(cls, value: _Value) -> Self:
        return cls(value, cls._length_of(value))

    @classmethod
    def at(cls, source: Source, length: int, sha256: str) -> Self:
        content = cls(source, length)
        content.sha256 = sha256
        return content

    @classmethod
    def in_field(cls, record: object, name: str) -> Self:
        """What a field under `read_when_asked` holds, without reading it."""
        value = vars(record)[name]
        return value if type(value) is cls else cls.of(value)

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.encode(self.read())).hexdigest()

    def read(self) -> _Value:
        """Raises an `InputError` that names the file, if that is missing or damaged. It keeps no copy."""
        if not isinstance(self.source, Source):
            return self.source
        if self._kept is None:
            return self.decode(self.source.read())
        if not self._kept:
            self._kept.append(self.decode(self.source.read()))
        return self._kept[0]

    @contextmanager
    def read_once(self) -> Iterator[None]:
        """Meanwhile, `read` does keep its copy."""
        self._kept = []
        try:
            yield
        finally:
            self._kept = None

    def missing_file(self) -> Path | None:
        return self.source.missing_file() if isinstance(self.source, Source) else None

    @property
    def is_long(self) -> bool:
        return self._length > self.most_inline

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and (self._length, self.sha256) == (len(other), other.sha256)

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._length}, {self.sha256[:16]})"

    @staticmethod
    def _length_of(value: Any) -> int:
        return len(value)

    @staticmethod
    @abstractmethod
    def encode(value: _Value) -> bytes: ...

    @staticmethod
    @abstractmethod
    def decode(data: bytes) -> _Value: ...


class _Readable(Content[_Value]):
    """Content that people are shown."""

    most_inline = 2000

    @abstractmethod
    def as_text(self) -> str: ...

    def shortened(self, start: int, end: int) -> str:
        """So many characters of each end, around a mark whose hash keeps unlike texts apart.

        A file that is missing is named in its place.
        """
        missing = self.missing_file()
        if missing:
            return f"[{len(self):,} characters in {missing.parent.name}/{missing.name}, which is missing]"
        text = self.as_text()
        cut = len(text) - start - end
        if cut <= _LONGEST_MARK:
            return text
        return f"{text[:start]}\n[... {cut:,} characters cut from text {self.sha256[:16]} ...]\n{text[start + cut :]}"

    @property
    def brief(self) -> str:
        """The whole of a short text, and the two ends of a long one."""
        if not self.is_long:
            return self.as_text()
        is_lost = "_ends" not in vars(self) and self.missing_file()
        return self.shortened(*_BRIEF_ENDS) if is_lost else self._ends  # a lost file may come back

    @cached_property
    def _ends(self) -> str:
        return self.shortened(*_BRIEF_ENDS)


class Text(_Readable[str]):
    def as_text(self) -> str:
        return self.read()

    @staticmethod
    def encode(value: str) -> bytes:
        return value.encode(errors="surrogatepass")

    @staticmethod
    def decode(data: bytes) -> str:
        return data.decode(errors="surrogatepass")


class TokenIds(Content[list[int]]):
    most_inline = 500

    @staticmethod
    def encode(value: list[int]) -> bytes:
        return struct.pack(f"<{len(value)}i", *value)

    @staticmethod
    def decode(data: bytes) -> list[int]:
        return list(struct.unpack(f"<{len(data) // 4}i", data))


class Json(_Readable[Any]):
    """A list or an object. Its length is that of its JSON."""

    def as_text(self) -> str:
        return json.dumps(self.read(), ensure_ascii=False)

    @staticmethod
    def _length_of(value: Any) -> int:
        return len(json.dumps(value, ensure_ascii=False))

    @staticmethod
    def encode(value: Any) -> bytes:
        return Text.encode(json.dumps(value, ensure_ascii=False))

    @staticmethod
    def decode(data: bytes) -> Any:
        return json.loads(Text.decode(data))


class Fields(Mapping[str, Any]):
    """A prompt's other fields, of which a long one is read each time that it is asked for."""

    def __init__(self, unread: Mapping[str, Any]) -> None:
        self.unread = unread

    def __getitem__(self, name: str) -> Any:
        value = self.unread[name]
        return value.read() if isinstance(value, Content) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self.unread)

    def __len__(self) -> int:
        return len(self.unread)

    def __repr__(self) -> str:
        return repr(dict(self))


class _ReadWhenAsked:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, record: object, owner: type) -> Any:
        value = self if record is None else vars(record)[self._name]
        return value.read() if isinstance(value, Content) else value

    def __set__(self, record: object, value: Any) -> None:
        vars(record)[self._name] = value


def read_when_asked(*names: str) -> Callable[[type[_Value]], type[_Value]]:
    """Lets these fields of a dataclass hold a `Content`, whose value they then give."""

    def decorated(cls: type[_Value]) -> type[_Value]:
        for name in names:
            setattr(cls, name, _ReadWhenAsked(name))
        return cls

    return decorated


def unread(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """The fields with a `Content` for each long value, so that comparing them reads nothing."""
    if isinstance(fields, Fields):
        return fields.unread
    return {name: _content_if_long(value) for name, value in fields.items()}


def _content_if_long(value: Any) -> Any:
    if isinstance(value, str):
        return Text.of(value) if len(value) > Text.most_inline else value
    if isinstance(value, list | tuple | dict):
        content = Json.of(value)
        return content if content.is_long else value
    return value
