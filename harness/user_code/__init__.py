"""Runs users' own strategies, logits processors and metrics, from their files or from the copies that a run saved."""

from harness.user_code.copies import copy_behind, copy_target, plain_target, target_for
from harness.user_code.importing import (
    cause_of,
    code_of,
    exit_as_failure,
    import_target,
    is_library,
    is_user_code,
    watch_module,
)
from harness.user_code.sources import Code, edited_since_import

__all__ = [
    "Code",
    "cause_of",
    "code_of",
    "copy_behind",
    "copy_target",
    "edited_since_import",
    "exit_as_failure",
    "import_target",
    "is_library",
    "is_user_code",
    "plain_target",
    "target_for",
    "watch_module",
]
