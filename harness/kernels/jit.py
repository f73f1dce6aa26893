"""How kernels are compiled, and where they are kept."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs

Function = TypeVar("Function", bound=Callable[..., Any])
# numba would compile a kernel again for a literal.
signed: Callable[[int], int] = numba.int64


def kernel(reorders: bool = False) -> Callable[[Function], Function]:
    """`reorders` lets a sum be split over a vector's lanes. NaN and infinity are always kept."""
    options = {"error_model": "numpy", "fastmath": {"contract", *["reassoc"] * reorders}}

    def compiled(function: Function) -> Function:
        chosen = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(Path(chosen or platformdirs.user_cache_path("harness") / "kernels") / _version())
        try:
            return cast(Function, numba.njit(function, cache=True, **options))
        except RuntimeError:  # no folder can be written
            return cast(Function, numba.njit(function, **options))
        finally:
            numba.config.CACHE_DIR = chosen

    return compiled


@cache
def _version() -> str:
    """numba would keep a kernel when one that it calls, in another file, has changed."""
    sources = (file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
