"""Runs users' own strategies, logits processors and metrics, from their files or from the copies that a run saved.

A copy is imported inside a package that is named after its hash: a saved `mine.KeyNorm` is `_saved_HASH.mine.KeyNorm`.
So one process can hold several versions of a module, and a copy never takes the place of the user's own.
The files that the code reads are noted through Python's audit hook for `open`.
"""

import builtins
import hashlib
import os
import pkgutil
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from harness.errors import InputError, RunError, Terminated, first_line
from harness.files.secrets import redacted
from harness.files.user_sources import (
    LIBRARIES,
    Code,
    class_sha256,
    find_sources,
    is_installed,
    search_working_folder,
)

_PREFIX = re.compile(r"^_saved_[0-9a-f]{16}\.")

_CODE_SUFFIXES = (".py", ".pyc", ".so")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/")
# By the top-level module whose code opened them: the hash of each file as it was last read.
_read: dict[str, dict[str, str]] = defaultdict(dict)
_written: set[str] = set()  # a log, or the code's own store of results

# The top-level modules that have been imported for a user.
_imported: set[str] = set()
_copies: dict[str, Code] = {}  # by their package


def is_user_code(target: object) -> bool:
    """Tells whether a `_target_` names code from outside the harness."""
    return "." in str(target) and not str(target).startswith("harness.")


def needs_trust(target: str) -> bool:
    """Tells whether a file may name a `_target_` only on the user's word. kvpress's own presses are as safe as ours."""
    return is_user_code(target) and not re.fullmatch(r"kvpress\.\w+Press", target)


def is_library(target: str) -> bool:
    """Tells whether a `_target_` belongs to a library whose version stands for its code."""
    return target.partition(".")[0] in LIBRARIES


def import_target(key: str, target: str) -> Any:
    search_working_folder()
    watch_module(target.partition(":")[0])
    try:
        with exit_as_failure():
            return pkgutil.resolve_name(target)
    except Exception as error:  # importing runs the user's module
        source = " from its saved copy" if copy_behind(target) else ""
        site = _crash_site(error.__cause__ if isinstance(error.__cause__, SystemExit) else error)
        raise InputError(
            f"{key}={plain_target(target)} cannot be imported{source}: {first_line(error)}{site}"
        ) from error


def code_of(target: str, found: object) -> Code:
    """`found` is what the target was imported as."""
    found_class = found if isinstance(found, type) else type(found)  # what is no class is refused when it is built
    return copy_behind(target) or find_sources(target) or Code(class_sha256(found_class))


def target_for(target: str, code: Code) -> str:
    """The name under which a target runs this code. Whoever imports that name must trust the code.

    The user's own module is preferred where it has the same text, since data files may lie beside it.
    """
    if not code.files:
        return target
    with suppress(InputError):  # the user's module was edited after its import
        if find_sources(target) == code:
            return target
    return copy_target(target, code)


def copy_target(target: str, code: Code) -> str:
    """The name of a target in a copy of this code, whatever the process has imported so far."""
    package = f"_saved_{code.sha256[:16]}"
    _copies[package] = code
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    return f"{package}.{plain_target(target)}"


def plain_target(target: str) -> str:
    """A target as the user wrote it."""
    return _PREFIX.sub("", target)


def copy_behind(target: str) -> Code | None:
    return _copies.get(target.partition(".")[0])


def watch_module(name: str) -> None:
    """Makes `cause_of` report the lines of this module and of its package, and `files_read` what they open."""
    _imported.add(name.partition(".")[0])
    if not is_library(name):
        _install_hook()


def files_read(target: str) -> dict[str, str]:
    """The hash of each file that the target's module or package has read in this process, by its path."""
    module = target.replace(":", ".").partition(".")[0]
    return {path: sha256 for path, sha256 in _read[module].items() if path not in _written}


def present_hashes(paths: Iterable[str]) -> dict[str, str]:
    """Hashes the files as they are now. One that is gone is left out."""
    hashes = {}
    for path in paths:
        with suppress(OSError, ValueError):
            if Path(path).is_file() and not path.startswith(_SYSTEM_FOLDERS):
                status = Path(path).stat()
                hashes[path] = _sha256(path, status.st_size, status.st_ctime_ns)
    return hashes


@contextmanager
def exit_as_failure() -> Iterator[None]:
    """Turns `sys.exit` in a user's code into an error. It would end the command, and with status 0 as a success."""
    try:
        yield
    except SystemExit as error:
        site = _crash_site(error)
        if isinstance(error, Terminated) or not site:
            raise
        raise RunError(f"Your code called sys.exit({error.code!r}).{site}") from error


def cause_of(error: Exception) -> str:
    """Describes an error in a line or two. One that came through a user's code gets its file and line."""
    if isinstance(error, InputError | RunError):
        return redacted(str(error))
    return redacted(f"{type(error).__name__}: {first_line(error)}{_crash_site(error)}")


def _crash_site(error: BaseException) -> str:
    """Finds the innermost line of a user's module, or of a module that lies beside one."""
    site = ""
    folders = set()
    for frame, line in traceback.walk_tb(error.__traceback__):
        file = Path(frame.f_code.co_filename)
        is_named = frame.f_globals.get("__name__", "").partition(".")[0] in _imported
        if is_named or file.parent in folders:
            folders.add(file.parent)
            site = f"\nIt was raised in {file}, line {line}, in {frame.f_code.co_name}."
    return site


class _Finder(MetaPathFinder, Loader):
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
        code = _copies[package]
        module.__file__ = str(code.folder / file)
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": partial(_import_saved, package)}
        # The text that was hashed runs, whatever the file holds by now, and no bytecode is left in the folder.
        exec(compile(code.files[file], module.__file__, "exec", dont_inherit=True), vars(module))


def _import_saved(
    package: str,
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """The `import` statement of a saved module, which finds the modules that were saved with it first."""
    top = name.partition(".")[0]
    if level or top not in _copies[package].modules:
        return builtins.__import__(name, globals, locals, fromlist, level)
    module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist)
    return module if fromlist else sys.modules[f"{package}.{top}"]


@cache  # a hook cannot be removed
def _install_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    module = _user_behind(sys._getframe().f_back)
    if module is None:
        return
    with suppress(OSError, TypeError, ValueError):  # an error here would be raised by the user's `open`
        name, _, flags = arguments
        file = Path(os.fsdecode(name)).absolute()
        if flags & (os.O_WRONLY | os.O_RDWR):
            _written.add(str(file))
        elif file.suffix not in _CODE_SUFFIXES and not is_installed(file):
            _read[module] |= present_hashes([str(file)])


def _user_behind(frame: FrameType | None) -> str | None:
    """Finds the user's module that the harness has called. A script that calls the harness does not count."""
    found = None
    while frame is not None:
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        if module == "harness":
            return found
        if module in _imported and module not in LIBRARIES:
            found = module
        frame = frame.f_back
    return None


@cache
def _sha256(path: str, size: int, changed_ns: int) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
