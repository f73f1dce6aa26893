"""Sweep generation settings and compare key-value caches on language models."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.errors import InputError, RunError
from harness.library_noise import hush_libraries

if TYPE_CHECKING:
    from harness.analysis.results import Results
    from harness.analysis.run_diff import RunDiff
    from harness.api import (
        compare,
        diff,
        export,
        judge,
        kept,
        list_runs,
        load,
        plot,
        read_turns,
        report,
        rerun,
        resume,
        run,
        verify,
    )
    from harness.commands.chat.session import ChatModel, Session
    from harness.commands.judging.command import JudgePlan
    from harness.commands.verification.verdicts import Verification

__all__ = [
    "ChatModel",
    "InputError",
    "JudgePlan",
    "Results",
    "RunDiff",
    "RunError",
    "Session",
    "Verification",
    "compare",
    "diff",
    "export",
    "judge",
    "kept",
    "list_runs",
    "load",
    "plot",
    "read_turns",
    "report",
    "rerun",
    "resume",
    "run",
    "verify",
]

hush_libraries()


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and config errors do not wait for pandas, nor `load` for torch.
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    module = "harness.commands.chat.session" if name in ("ChatModel", "Session") else "harness.api"
    return getattr(importlib.import_module(module), name)
