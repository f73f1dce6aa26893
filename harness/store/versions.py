"""The versions that a run records."""

import platform
from functools import cache
from importlib import metadata

_PACKAGES = (
    *("harness", "torch", "transformers", "tokenizers", "fschat", "jinja2", "hydra-core", "numpy", "numba"),
    *("accelerate", "peft", "torchao", "flash-attn"),
)


@cache
def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: installed_version(name) for name in _PACKAGES}


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None  # an extra, or the harness itself run from a checkout
