"""Finds the source files behind a `_target_`, without importing any."""

import ast
import hashlib
import importlib.util
import json
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

# A manifest has their versions, and a checkout of one is too large to copy.
LIBRARIES = ("harness", "torch", "transformers")

# The text of each imported file as it was first seen, with the spec of that import. A reload makes a new spec.
_as_imported: dict[Path, tuple[object, str]] = {}


@dataclass(frozen=True)
class Code:
    """What one `_target_` runs."""

    sha256: str
    files: Mapping[str, str] = field(default_factory=dict)  # each text by its path, such as `pack/mine.py`
    folder: Path | None = field(default=None, compare=False)  # where those paths begin

    @classmethod
    def of(cls, files: Mapping[str, str], folder: Path) -> "Code":
        return cls(sha256_of(json.dumps(dict(files), sort_keys=True)), dict(sorted(files.items())), folder)


def sha256_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def search_working_folder() -> None:
    if str(Path.cwd()) not in sys.path:  # last, so that it hides no installed package
        sys.path.append(str(Path.cwd()))


def find_sources(target: str) -> Code | None:
    """Gathers a target's module, and all that it imports from the folder that it was found in.

    It gives None for a module that is absent, is installed or has no file.
    """
    search_working_folder()
    waiting = list(_with_parents(target.partition(":")[0]))
    found = next(filter(None, map(_locate, reversed(waiting))), None)
    if found is None or _is_installed(found.file):
        return None
    files = {}
    seen = set()
    while waiting:
        name = waiting.pop()
        module = None if name in seen else _locate(name)
        seen.add(name)
        if module is not None and module.folder == found.folder:
            files[module.path] = module.text()
            for imported in _imports(files[module.path], module.package):
                waiting += _with_parents(imported)
    return Code.of(files, found.folder)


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

    def text(self) -> str:
        """Gives the text that runs, which for an imported module may be older than its file."""
        spec = getattr(sys.modules.get(self.name), "__spec__", None)
        if spec is None:
            return self._read()
        if _as_imported.get(self.file, (None,))[0] is not spec:
            _as_imported[self.file] = (spec, self._read())
        return _as_imported[self.file][1]

    def _read(self) -> str:
        data = self.file.read_bytes()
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
    return next((_Module(name, file.absolute()) for file in candidates if file.suffix == ".py" and file.is_file()), None)


def _with_parents(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1) if all(parts[:count]))


@cache
def _imports(text: str, package: str) -> tuple[str, ...]:
    """Gives every name in the text's import statements that may be a module, those inside functions too."""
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


def _is_installed(file: Path) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return in_packages or file.is_relative_to(sysconfig.get_path("stdlib"))
