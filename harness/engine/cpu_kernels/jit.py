"""How kernels are compiled, and where they are kept."""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

Function = TypeVar("Function", bound=Callable[..., Any])
# numba would compile a kernel again for a literal.
signed: Callable[[int], int] = numba.int64


def kernel(reorders: bool = False, allocates: bool = True) -> Callable[[Function], Function]:
    """Compiles a function with numba, and caches it.

    `reorders` lets a sum be split over a vector's lanes. NaN and infinity are always kept.

    A kernel that `allocates` nothing counts no references, for which threads would contend at every slice.
    """
    fastmath = {"contract", "reassoc"} if reorders else {"contract"}
    options = {"error_model": "numpy", "fastmath": fastmath, "_nrt": allocates}

    def compiled(function: Function) -> Function:
        dispatcher = numba.njit(function, **options)
        with suppress(RuntimeError):  # no folder can be written
            dispatcher._cache = _Cache(function)
        return cast(Function, dispatcher)

    return compiled


class _Entries:
    """A file for each signature and CPU. In numba's own index, two processes can leave one entry with another's code.

    An entry that is damaged or cannot be saved is only compiled again.
    """

    def __init__(self, folder: Path, kernel_name: str) -> None:
        self._folder = folder
        self._name = kernel_name

    def _file(self, key: object) -> Path:
        return self._folder / f"{self._name}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"

    def load(self, key: object) -> Any:
        with suppress(OSError):
            content = self._file(key).read_bytes()
            if content[:32] == hashlib.sha256(content[32:]).digest():
                return pickle.loads(content[32:])
        return None

    def save(self, key: object, code: object) -> None:
        content = dumps(code)
        partial = self._folder / uuid.uuid4().hex
        with suppress(OSError):
            try:
                partial.write_bytes(hashlib.sha256(content).digest() + content)
                partial.replace(self._file(key))
            finally:
                partial.unlink(missing_ok=True)


class _Cache(FunctionCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        chosen = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = chosen or str(platformdirs.user_cache_path("harness") / "kernels")
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_DIR = chosen
        self._cache_file = _Entries(Path(self.cache_path), f"{self._impl.filename_base}.{_version()}")

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


@cache
def _version() -> str:
    """Hashes all the kernels' files, since a kernel holds the code of those that it calls."""
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join([numba.__version__.encode(), *sources])).hexdigest()[:12]
