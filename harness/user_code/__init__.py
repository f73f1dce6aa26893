"""Runs users' own strategies, logits processors and metrics, from their files or from the copies that a run saved."""

from harness.user_code.copies import plain_target, target_for
from harness.user_code.importing import cause_of, code_of, import_target, is_user_code, watch_module
from harness.user_code.sources import Code

__all__ = [
    "Code",
    "cause_of",
    "code_of",
    "import_target",
    "is_user_code",
    "plain_target",
    "target_for",
    "watch_module",
]
