"""How kernels are compiled, and where they are kept."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from filelock import FileLock
from numba.core.caching import FunctionCache

Function = TypeVar("Function", bound=Callable[..., Any])
# numba would compile a kernel again for a literal.
signed: Callable[[int], int] = numba.int64
_LONGEST_WAIT_S = 10


class _SharedCache(FunctionCache):  # type: ignore[misc]
    """numba's own fails a run when the disk is full or a file damaged, and two processes can mix up its entries."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            try:
                return super().load_overload(*arguments)
            except (EOFError, pickle.UnpicklingError):
                self.flush()
        return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError), FileLock(Path(self.cache_path) / "lock", timeout=_LONGEST_WAIT_S):
            super().save_overload(*arguments)


def kernel(reorders: bool = False) -> Callable[[Function], Function]:
    """`reorders` lets a sum be split over a vector's lanes. NaN and infinity are always kept."""
    options = {"error_model": "numpy", "fastmath": {"contract", *["reassoc"] * reorders}}

    def compiled(function: Function) -> Function:
        chosen = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(Path(chosen or platformdirs.user_cache_path("harness") / "kernels") / _version())
        dispatcher = numba.njit(function, **options)
        try:
            with suppress(RuntimeError):  # no folder can be written
                dispatcher._cache = _SharedCache(function)
        finally:
            numba.config.CACHE_DIR = chosen
        return cast(Function, dispatcher)

    return compiled


@cache
def _version() -> str:
    """numba would keep a kernel when one that it calls, in another file, has changed."""
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
