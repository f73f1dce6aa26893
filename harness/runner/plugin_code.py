"""Finds and hashes the code behind a run's tokens, and holds other processes and later comparisons to it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from harness.cache import STRATEGIES, Full, Strategy, find_strategy
from harness.cache.registry import source_sha256
from harness.errors import InputError
from harness.files.text import text_sha256
from harness.files.user_code import code_of, copy_target, files_read, import_target, is_library, plain_target
from harness.files.user_sources import Code, objects_read
from harness.schema import dotted, replaced
from harness.settings import Settings
from harness.settings.targets import plugin_targets, retargeted, targets_in
from harness.settings.validation import validated
from harness.store.manifest import Sources, harness_sha256
from harness.store.saved_run import SavedRun


class CodeReader:
    """Reads each plug-in once, so that all the runs of a command have the same code."""

    def __init__(self) -> None:
        self._by_target: dict[str, Code] = {}

    def of(self, settings: Settings) -> dict[str, Code]:
        found = {}
        for key, target in running_targets(settings).items():
            if target not in self._by_target:
                self._by_target[target] = code_of(target, _imported(settings, key, target))
            found[key] = self._by_target[target]
        return found


def _cache_keys(settings: Settings) -> dict[str, Any]:
    return {"_target_": settings.cache.target(), **settings.cache.model_dump()}


def _imported(settings: Settings, key: str, target: str) -> Any:
    return type(settings.cache) if key == "cache" else import_target(f"{key}._target_", target)


def running_targets(settings: Settings) -> dict[str, str]:
    """The name under which each plug-in is imported, which for a saved copy is not the one that was typed."""
    targets = plugin_targets(
        dotted({"cache": _cache_keys(settings), "sampling.processors": settings.sampling.processors})
    )
    return {key: target for key, target in targets.items() if not is_library(target)}


@dataclass(frozen=True)
class PackedSettings:
    """Settings on their way to a worker. Its plug-ins run from the text that the caller hashed.

    The user's module may be edited while a job waits, and a worker that is reused may hold an older one.
    """

    settings: Settings
    code: Mapping[str, Code]
    # The class and the keys of a strategy that was taken out of `settings`. A class with a copy goes by its target.
    strategy: tuple[str | type[Strategy], dict[str, Any]] | None = None

    @classmethod
    def of(cls, settings: Settings, code: Mapping[str, Code]) -> "PackedSettings":
        copied = [key for key in code if key.partition(".")[0] == "cache" and code[key].files]
        if not copied:
            return cls(settings, code)
        owner = settings.cache.target() if "cache" in copied else type(settings.cache)
        values = settings.cache.model_dump(exclude_unset=True, by_alias=True)
        return cls(replaced(settings, cache=Full()), code, (owner, values))

    def unpacked(self) -> Settings:
        settings = self.settings
        if self.strategy is not None:
            owner, values = self.strategy
            found = find_strategy(self._copy("cache", owner)) if isinstance(owner, str) else owner
            settings = replaced(settings, cache=validated(found, retargeted(values, "cache", self._copy), "cache"))
        processors = retargeted(settings.sampling.processors, "sampling.processors", self._copy)
        if processors == settings.sampling.processors:
            return settings
        return replaced(settings, sampling=replaced(settings.sampling, processors=processors))

    def _copy(self, key: str, target: str) -> str:
        code = self.code.get(key)
        return copy_target(target, code) if code and code.files else target


def require_saved_strategy(run: SavedRun, strategy: Strategy) -> None:
    """Refuses a strategy whose code is not that of the saved run, as far as its manifest can tell."""
    if run.manifest.has_other_strategy(code_of(strategy.target(), type(strategy)).sha256, source_sha256(strategy)):
        raise InputError(
            f"The code of {plain_target(strategy.target())} has changed since {run.path} began, and that run has no "
            "copy of it. Restore the code, or run the new code into a new out."
        )


def sources_of(settings: Settings) -> Sources:
    inner = [STRATEGIES[target] for _, target in targets_in(_cache_keys(settings), "cache") if target in STRATEGIES]
    bases = (base for strategy in (type(settings.cache), *inner) for base in strategy.__mro__)
    ours = [base for base in bases if base.__module__.startswith("harness.cache.")]
    return Sources(
        harness=harness_sha256(),
        strategy={base.__module__: _module_sha256(inspect.getfile(base)) for base in ours},
        data_files=data_files_of(settings),
        objects=objects_of(settings),
    )


def data_files_of(settings: Settings) -> dict[str, str]:
    return {
        path: sha256 for target in running_targets(settings).values() for path, sha256 in files_read(target).items()
    }


def objects_of(settings: Settings) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, target in running_targets(settings).items():
        found |= objects_read(_imported(settings, key, target))
    return found


@cache
def _module_sha256(file: str) -> str:
    return text_sha256(Path(file).read_text(encoding="utf-8"))
