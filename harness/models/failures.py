"""Turns what goes wrong in loading into a message that says what to do."""

import json
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import errors as hub
from safetensors import SafetensorError, safe_open
from transformers.utils import logging as transformers_logging

from harness.errors import InputError, first_line

_JSON_FILES = ("config.json", "tokenizer.json", "vocab.json", "tokens_map.json", ".index.json")
_PROGRAMMING_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    StopIteration,
    TypeError,
)
_LOG_IN = "then run `hf auth login` or set HF_TOKEN"
# The first that fits is taken. A gated repository is a kind of missing one.
_ADVICE: dict[type[Exception], str] = {
    hub.GatedRepoError: f"is gated. Ask for access on its page at the hub, {_LOG_IN}.",
    hub.RepositoryNotFoundError: "is neither a folder nor on the hub. Check the name. "
    f"If it is private, get access, {_LOG_IN}.",
    hub.RevisionNotFoundError: "has no such revision. Give a branch, tag or commit from its page at the hub.",
    hub.LocalEntryNotFoundError: "is not downloaded, and the hub cannot be reached. Check the name and the "
    "connection, unset HF_HUB_OFFLINE, or give a folder.",
}


@contextmanager
def explained(subject: str, folder: Path | None = None) -> Iterator[None]:
    """Loads without transformers' own progress bars, and reports a failure in a line or two."""
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the libraries that parse it
        if _is_our_bug(error):
            raise
        raise InputError(f"{subject} {_what_happened(error, folder)}") from error
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()


def _is_our_bug(error: Exception) -> bool:
    """Tells whether a line of the harness raised a programming error, which no change of input would mend."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith("harness.")
    return is_ours and isinstance(error, _PROGRAMMING_ERRORS)


def _what_happened(error: Exception, folder: Path | None) -> str:
    causes: list[BaseException] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    for kind, advice in _ADVICE.items():
        if any(isinstance(cause, kind) for cause in causes):
            return advice
    if "trust_remote_code" in str(error):
        return "comes with code of its own. If you trust that code, add model.trust_remote_code=true."
    if "attn_implementation" in str(error):
        return "cannot use that attention kernel. Use model.attention=auto."
    file = next(filter(_is_damaged, sorted(folder.glob("*"))), None) if folder else None
    if file is not None:
        return f"cannot be loaded: {file.name} is damaged or cut short. Delete {file.resolve()}, and fetch it again."
    return f"cannot be loaded: {first_line(error)}"


def _is_damaged(file: Path) -> bool:
    """Tells whether a file can no longer be parsed.

    The libraries' own errors do not say which file they were reading.
    """
    try:
        if file.suffix == ".safetensors":
            safe_open(file, "pt")
        elif file.name.endswith(_JSON_FILES):
            json.loads(file.read_bytes())
    except (SafetensorError, ValueError):
        return True
    except (OSError, MemoryError, RuntimeError):
        pass  # then nothing is known of it
    return False
