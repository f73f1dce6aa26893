"""Sweep generation settings and compare key-value caches on language models."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.errors import InputError, RunError

if TYPE_CHECKING:
    from harness.api import compare, diff, export, judge, list_runs, load, plot, report, rerun, resume, run, verify
    from harness.chat.model import ChatModel
    from harness.chat.session import Session
    from harness.results.collection import Results
    from harness.results.run_diff import RunDiff
    from harness.verification.verdicts import Verification
    from harness.workflows.judging import JudgePlan

_CHAT = {"ChatModel": "harness.chat.model", "Session": "harness.chat.session"}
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
    "list_runs",
    "load",
    "plot",
    "report",
    "rerun",
    "resume",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that --help and config errors do not wait for pandas, nor `load` for torch.
    if name not in __all__:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(importlib.import_module(_CHAT.get(name, "harness.api")), name)
