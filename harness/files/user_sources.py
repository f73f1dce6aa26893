"""Finds and hashes the source behind a `_target_`, without importing any."""

import ast
import dis
import importlib.util
import inspect
import json
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType
from typing import Any

from harness.errors import InputError
from harness.files.text import text_sha256

# A manifest has their versions, and a checkout of one is too large to copy.
LIBRARIES = ("harness", "kvpress", "torch", "transformers")

_READ_UNSEEN = {"importlib", "runpy", "sqlite3", "dbm", "shelve", "subprocess", "socket", "urllib", "http", "ctypes"}

# The text of each imported file as it was first seen, with the spec of that import. A reload makes a new spec.
_as_imported: dict[Path, tuple[ModuleSpec, str]] = {}


@dataclass(frozen=True)
class Code:
    """What one `_target_` runs."""

    sha256: str
    files: Mapping[str, str] = field(default_factory=dict)  # each text by its path, such as `pack/mine.py`
    folder: Path = field(default=Path(), compare=False)  # where those paths begin

    @classmethod
    def of(cls, files: Mapping[str, str], folder: Path) -> "Code":
        in_order = dict(sorted(files.items()))
        return cls(text_sha256(json.dumps(in_order)), in_order, folder.absolute())

    @property
    def modules(self) -> set[str]:
        """The top-level modules and packages of its files."""
        return {path.partition("/")[0].removesuffix(".py") for path in self.files}

    @property
    def is_self_contained(self) -> bool:
        """Whether it imports only its own files, the harness, and standard modules that read through `open`."""
        known = {*self.modules, "harness", *sys.stdlib_module_names} - _READ_UNSEEN
        imported = {name.partition(".")[0] for text in self.files.values() for name in _imports(text, "harness")}
        return bool(self.files) and imported <= known


def find_sources(target: str) -> Code | None:
    """Gathers a target's module, and all that it imports from the folder that it was found in.

    The result is None for a module that is absent, is installed or has no file.
    """
    search_working_folder()
    waiting = _with_parents(target.partition(":")[0])
    innermost = next(filter(None, map(_locate, reversed(waiting))), None)
    if innermost is None or is_installed(innermost.file):
        return None
    files = {}
    seen = set()
    while waiting:
        name = waiting.pop()
        if name in seen:
            continue
        seen.add(name)
        module = _locate(name)
        if module is None or module.folder != innermost.folder:
            continue
        files[module.path] = module.running_text()
        for imported in _imports(files[module.path], module.package):
            waiting += _with_parents(imported)
    return Code.of(files, innermost.folder)


def edited_since_import(code: Code) -> Iterator[Path]:
    """Yields the files that no longer hold the text that runs."""
    for path, text in code.files.items():
        file = code.folder / path
        if file.is_file() and _read(file) != text:
            yield file


def class_sha256(found: type) -> str:
    """Hashes a class whose module is not saved: one from a script, a notebook or an installed package.

    The hash covers its bases from the same package, and the constants and helpers of its module that they use.
    """
    bases = _own_bases(found)
    used = {name: value for name, value in _globals_used(bases, found.__module__).items() if not _is_mutable(value)}
    texts = [f"{name} = {_text(value) if isinstance(value, type) else _plain(value)!r}" for name, value in used.items()]
    return text_sha256("\n".join([*map(_text, bases), *sorted(texts)]))


def objects_read(found: type) -> dict[str, str]:
    """Hashes the lists, mappings, sets and arrays that the class holds or reads from its module, by their names."""
    bases = _own_bases(found)
    values = _globals_used(bases, found.__module__)
    for base in bases:
        values |= {
            f"{base.__name__}.{name}": value
            for name, value in vars(base).items()
            if not name.startswith(("__", "model_config"))
        }
    return {name: text_sha256(_spelled_out(value)) for name, value in values.items() if _is_mutable(value)}


def search_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:  # last, so that it hides no installed package
        sys.path.append(str(Path.cwd()))


def is_installed(file: Path) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_packages or file.is_relative_to(sysconfig.get_path("stdlib"))


def process_start() -> float:
    import psutil  # here, so that reading a config does not wait for it

    return psutil.Process().create_time()


@dataclass(frozen=True)
class _Module:
    name: str
    file: Path

    @property
    def is_package(self) -> bool:
        return self.file.name == "__init__.py"

    @property
    def package(self) -> str:
        return self.name if self.is_package else self.name.rpartition(".")[0]

    @property
    def path(self) -> str:
        return self.name.replace(".", "/") + ("/__init__.py" if self.is_package else ".py")

    @property
    def folder(self) -> Path:
        return self.file.parents[self.path.count("/")]

    def running_text(self) -> str:
        """The text of an imported module may be older than its file."""
        spec = getattr(sys.modules.get(self.name), "__spec__", None)
        if spec is None:
            return _read(self.file)
        seen_spec, text = _as_imported.get(self.file, (None, ""))
        if seen_spec is not spec:
            self._require_unedited(spec)
            text = _read(self.file)
            _as_imported[self.file] = (spec, text)
        return text

    def _require_unedited(self, spec: ModuleSpec) -> None:
        """Refuses a file that was edited after its import, which the age of its bytecode shows."""
        if sys.dont_write_bytecode or spec.cached is None or not Path(spec.cached).is_file():
            return
        imported = max(Path(spec.cached).stat().st_mtime, process_start())
        if imported < self.file.stat().st_mtime < time.time():
            raise InputError(
                f"{self.file} was edited after it was imported, so the code that would run cannot be saved. "
                f"Call importlib.reload({self.name}), or start Python again."
            )


def _read(file: Path) -> str:
    data = file.read_bytes()
    try:
        return importlib.util.decode_source(data)
    except (SyntaxError, UnicodeDecodeError):  # importing it will say so
        return data.decode(errors="replace")


def _locate(name: str) -> _Module | None:
    top, *rest = name.split(".")
    if top in (*LIBRARIES, "__main__"):  # importing a script's copy would start its experiment again
        return None
    try:
        spec = importlib.util.find_spec(top)  # for a dotted name, this would import the parents
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    candidates = [Path(spec.origin or "")]
    if rest:
        places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
        candidates = [file for place in places for file in (place / "__init__.py", place.with_suffix(".py"))]
    for file in candidates:
        if file.suffix == ".py" and file.is_file():
            return _Module(name, file.absolute())
    return None


def _with_parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1) if all(parts[:count])]


@cache
def _imports(text: str, package: str) -> tuple[str, ...]:
    """Every name in the text's import statements that may be a module, those inside functions too."""
    names = []
    with suppress(SyntaxError, ValueError):  # importing it will say so
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{base}.{alias.name}" for alias in node.names]
    return tuple(names)


def _own_bases(found: type) -> list[type]:
    package = found.__module__.partition(".")[0]
    return [base for base in found.__mro__ if base.__module__.partition(".")[0] == package]


def _is_mutable(value: object) -> bool:
    is_array = hasattr(type(value), "tolist") and not isinstance(value, float)
    return is_array or isinstance(value, list | dict | set)


def _spelled_out(value: Any) -> str:
    if isinstance(value, dict):
        return repr([(key, _spelled_out(item)) for key, item in value.items()])
    if isinstance(value, list | tuple):
        return repr(list(map(_spelled_out, value)))
    if isinstance(value, set):
        return repr(sorted(map(repr, value)))
    return repr(value.tolist() if hasattr(type(value), "tolist") else _plain(value))


def _globals_used(classes: list[type], module: str) -> dict[str, object]:
    """Follows the names that the classes read. Those that their code assigns are state, such as a count of calls."""
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    used: dict[str, object] = {}
    assigned = set()
    waiting: list[object] = list(classes)
    while waiting:
        for instruction in _instructions(waiting.pop(), module):
            name = instruction.argval
            if instruction.opname == "STORE_GLOBAL":
                assigned.add(name)
            if instruction.opname != "LOAD_GLOBAL" or name in used or name not in namespace:
                continue
            value = namespace[name]
            is_helper = (inspect.isfunction(value) or isinstance(value, type)) and value.__module__ == module
            if is_helper or _is_mutable(value) or isinstance(value, str | bytes | int | float | tuple | frozenset):
                used[name] = value
                waiting.append(value)
    return {name: value for name, value in used.items() if name not in assigned}


def _instructions(value: object, module: str) -> Iterator[dis.Instruction]:
    """Yields those of a function of the module or of a class's methods, with the functions inside them."""
    value = _undecorated(value)
    inner: list[object] = []
    if isinstance(value, type):
        inner = [member for member in vars(value).values() if not isinstance(member, type)]
    elif inspect.isfunction(value) and value.__module__ == module:
        inner = [inspect.unwrap(value).__code__]
    elif isinstance(value, CodeType):
        yield from dis.get_instructions(value)
        inner = list(value.co_consts)
    for part in inner:
        yield from _instructions(part, module)


def _undecorated(member: object) -> object:
    """The function behind a class method, a static method or a property, and anything else as it is."""
    if isinstance(member, classmethod | staticmethod):
        return _undecorated(member.__func__)
    return _undecorated(member.fget) if isinstance(member, property) else member


@cache  # a script may be edited while it runs
def _text(found: type) -> str:
    try:
        return inspect.getsource(found)
    except (OSError, TypeError, SyntaxError):  # a notebook keeps no source for a class
        return repr([(name, _plain(member)) for name, member in sorted(vars(found).items())])


def _plain(value: object) -> object:
    """A method or a constant, without what differs between two definitions of the same text."""
    value = _undecorated(value)
    if inspect.isfunction(value):
        return _plain((inspect.unwrap(value).__code__, value.__defaults__))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _plain(value.co_consts)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(repr(_plain(item)) for item in value)
    return value if isinstance(value, str | bytes | int | float) else None
