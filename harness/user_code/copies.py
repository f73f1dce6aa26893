"""Imports saved sources, inside a package that is named after their hash.

A saved `mine.KeyNorm` is `_saved_HASH.mine.KeyNorm`. So one process can hold several versions of a module, and a
copy never takes the place of the user's own.
"""

import builtins
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from harness.errors import InputError
from harness.user_code.sources import Code, find_sources

_PREFIX = re.compile(r"^_saved_[0-9a-f]{16}\.")


def target_for(target: str, code: Code) -> str:
    """Gives the name under which a target runs this code. Whoever imports that name must trust the code.

    The user's own module is preferred where it has the same text, since data files may lie beside it.
    """
    if not code.files:
        return target
    with suppress(InputError):  # the user's module was edited after its import
        if find_sources(target) == code:
            return target
    return copy_target(target, code)


def copy_target(target: str, code: Code) -> str:
    """Gives the name of a target in a copy of this code, whatever the process has imported so far."""
    package = f"_saved_{code.sha256[:16]}"
    _finder.copies[package] = code
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    return f"{package}.{plain_target(target)}"


def plain_target(target: str) -> str:
    """Gives a target as the user wrote it."""
    return _PREFIX.sub("", target)


def copy_behind(target: str) -> Code | None:
    return _finder.copies.get(target.partition(".")[0])


class _Finder(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self.copies: dict[str, Code] = {}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        code = copy_behind(fullname)
        if code is None:
            return None
        stem = "/".join(fullname.split(".")[1:])
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in code.files), None)
        is_package = not stem or any(file.startswith(f"{stem}/") for file in code.files)
        if file is None and not is_package:
            return None
        spec = ModuleSpec(fullname, self, loader_state=file, is_package=is_package)
        if is_package and stem:  # a worker finds a package's data and compiled modules where its caller does
            spec.submodule_search_locations = [str(code.folder / stem)]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        file = module.__spec__.loader_state
        if file is None:  # a package with no __init__.py
            return
        package = module.__name__.partition(".")[0]
        code = self.copies[package]
        module.__file__ = str(code.folder / file)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _Importer(package, code)}
        # The text that was hashed runs, whatever the file holds by now, and no bytecode is left in the folder.
        exec(compile(code.files[file], module.__file__, "exec", dont_inherit=True), vars(module))


class _Importer:
    """The `import` statement of a saved module, which finds the modules that were saved with it first."""

    def __init__(self, package: str, code: Code) -> None:
        self._package = package
        self._saved = {file.partition("/")[0].removesuffix(".py") for file in code.files}

    def __call__(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if level or top not in self._saved:
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top}"]


_finder = _Finder()
