"""Where a model's files are, and what pins them: a commit on the hub, or a hash of a folder.

What goes wrong in reading them becomes a message that says what to do.
"""

import hashlib
import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, lru_cache
from http import HTTPStatus
from pathlib import Path

import httpx2
import platformdirs
from filelock import FileLock
from huggingface_hub import constants, get_session, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub import errors as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file, extract_commit_hash

from harness.errors import InputError, first_line, require_extra
from harness.files.writing import write_text
from harness.settings import ModelSettings

ADAPTER_CONFIG = "adapter_config.json"

# What transformers reads. A trainer's state, notes and results beside them may come and go.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "*.py"),
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.index.json"),
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)
# A smaller file is read as fast as its remembered hash.
_WORTH_REMEMBERING_BYTES = 2**20
# File times are coarse, so a file that is this new could change again and keep them.
_SETTLED_AFTER_S = 2

_TRUSTED_FOR_S = 60  # what the hub last answered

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
_DENIED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


class _TokenRefused(Exception):
    """The hub denied a file, and did not say that it is gated: the token has expired, or lacks a permission."""


# The first that fits is taken. A gated repository is a kind of missing one.
_ADVICE: dict[type[Exception], str] = {
    hub.GatedRepoError: f"is gated. Ask for access on its page at the hub, {_LOG_IN}.",
    hub.RepositoryNotFoundError: "is neither a folder nor on the hub. Check the name. "
    f"If it is private, get access, {_LOG_IN}.",
    hub.RevisionNotFoundError: "has no such revision. Give a branch, tag or commit from its page at the hub.",
    _TokenRefused: "is denied to your token. Make a token that can read gated repositories in your settings at the "
    "hub, then run `hf auth login --force` or set HF_TOKEN.",
    hub.LocalEntryNotFoundError: "is not downloaded, and the hub cannot be reached. Check the name and the "
    "connection, unset HF_HUB_OFFLINE, or give a folder.",
}


def locate_model(settings: ModelSettings) -> tuple[str, str | None, str | None]:
    """Returns the full name, the commit that a hub id's revision stands for now, and the hash of a folder."""
    name = full_name(settings.name)
    in_folder = is_folder(settings.name, "model.name")
    if in_folder and settings.revision is not None:
        raise InputError(f"model.revision applies to hub ids, and {name} is a folder.")
    if not in_folder and settings.sha256 is not None:
        raise InputError(f"model.sha256 applies to folders. Pin {name} by model.revision.")
    with reading(name, settings.revision):
        config_file = find_file(name, "config.json", settings.revision)
        if config_file is None and find_file(name, ADAPTER_CONFIG, settings.revision):
            raise InputError(f"{name} is an adapter. Give its base model as model.name, and add model.adapters={name}")
        if config_file is None and not in_folder:
            raise_hidden_cause(name, "config.json", settings.revision)
    if config_file is None and in_folder:
        raise InputError(f"{name} holds no config.json, so it is not a model.")
    if config_file is None:
        given = "name and model.revision" if settings.revision else "name"
        raise InputError(
            f"There is no folder {name}, and the hub has no config.json under that name. "
            f"Check the {given}, and that the model is in transformers' format."
        )
    if not in_folder:
        return name, extract_commit_hash(config_file, None) or settings.revision, None

    if (Path(name) / ADAPTER_CONFIG).is_file():  # transformers would leave it out in silence
        require_extra("peft", "lora", f"The adapter in {name}")
        if settings.adapters:
            raise InputError(
                f"{name} holds an adapter beside its weights, which model.adapters would switch off. "
                "Move that adapter to a folder of its own, and name it in model.adapters too."
            )
    sha256 = folder_sha256(Path(name))
    if settings.sha256 not in (None, sha256):
        raise InputError(
            f"The model in {name} has changed: its files no longer have the saved model.sha256.\n"
            "Give the original by model.name=FOLDER, or run this one with model.sha256=null."
        )
    return name, None, sha256


def full_name(name: str) -> str:
    """A folder's absolute path, or a hub id as it is."""
    folder = Path(name).expanduser()
    # resolve() would follow links and lose the folder's name.
    return os.path.abspath(folder) if folder.is_dir() else name  # noqa: PTH100


def is_folder(name: str, key: str) -> bool:
    """Refuses a name that can be neither a folder nor a hub id."""
    if Path(name).expanduser().is_dir():
        return True
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no folder {name}. {key} takes a folder or a hub id (owner/name).")
    return False


def find_file(name: str, file: str, revision: str | None) -> str | None:
    """Downloads the file if `name` is a hub id. The path is None if there is no such file."""
    found: str | None = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return found


def raise_hidden_cause(name: str, file: str, revision: str | None) -> None:
    """`find_file` also finds nothing where the hub is out of reach, or denies the file."""
    with suppress(hub.RemoteEntryNotFoundError):
        hf_hub_download(name, file, revision=revision)


def folder_sha256(folder: Path) -> str:
    files = sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})
    digest = hashlib.sha256()
    for path in files:
        try:
            status = path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
            digest.update(_file_sha256(path.resolve(), status.st_size, *version))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        digest.update(path.name.encode() + b"\0")
    return digest.hexdigest()


@contextmanager
def reading(name: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    """Surrounds any use of a model's or an adapter's files."""
    is_local = Path(name).is_dir()
    folder = Path(name) if is_local else _downloaded(name, revision)
    from_cache = _from_cache_if_offline(name, folder) if folder and not is_local else nullcontext()
    with explained(f"The {kind} {name}", folder), from_cache:
        yield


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


@cache
def _file_sha256(path: Path, size: int, inode: int, modified_ns: int, changed_ns: int) -> bytes:
    """Remembers a large file's hash for later processes. No program can write to a file and keep its change time."""
    if size >= _WORTH_REMEMBERING_BYTES and time.time() - changed_ns / 1e9 >= _SETTLED_AFTER_S:
        with suppress(OSError, InputError, NotImplementedError):  # the cache folder takes no writes, or no locks
            return _remembered_sha256(path, f"{size} {inode} {modified_ns} {changed_ns}")
    return _read_sha256(path)


def _remembered_sha256(path: Path, version: str) -> bytes:
    entry = platformdirs.user_cache_path("harness") / "hashes" / hashlib.sha256(bytes(path)).hexdigest()
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):  # of workers that start together, one reads the file
        with suppress(FileNotFoundError, ValueError):
            saved_version, saved_hash = entry.read_text().splitlines()
            if saved_version == version and len(saved_hash) == 64:
                return bytes.fromhex(saved_hash)
        digest = _read_sha256(path)
        write_text(entry, f"{version}\n{digest.hex()}\n")
    return digest


def _read_sha256(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _downloaded(name: str, revision: str | None) -> Path | None:
    with suppress(ValueError):  # it is no hub id
        for config in ("config.json", ADAPTER_CONFIG):
            file = try_to_load_from_cache(name, config, revision=revision)
            if isinstance(file, str):
                return Path(file).parent
    return None


@contextmanager
def _from_cache_if_offline(name: str, snapshot: Path) -> Iterator[None]:
    """Reads from the local cache if the hub does not serve this model now.

    Left alone, the hub's client retries each optional file that a model lacks, for minutes in all.
    """
    was_offline = constants.HF_HUB_OFFLINE
    is_denied = False
    if not was_offline:
        file_address = hf_hub_url(name, "config.json")
        status = _status(constants.ENDPOINT, file_address, time.monotonic() // _TRUSTED_FOR_S)
        # Weights that have yet to come are worth the client's waiting.
        has_weights = any(file.suffix in (".safetensors", ".bin") for file in snapshot.iterdir())
        constants.HF_HUB_OFFLINE = status is None or (_is_busy(status) and has_weights)
        is_denied = status in _DENIED and not has_weights
    try:
        yield
    except (OSError, ValueError) as error:
        if is_denied and not isinstance(error, InputError):  # transformers takes a denied file for a missing one
            raise _TokenRefused from error
        raise
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _is_busy(status: int) -> bool:
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


@lru_cache(16)
def _status(hub_address: str, file_address: str, period: float) -> int | None:
    """The status of the hub's answer for a file, or None for no answer. Files have their own rate limit."""
    session = get_session()
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        session.head(hub_address, timeout=timeout, follow_redirects=False)
        answer = session.head(file_address, headers=build_hf_headers(), timeout=timeout, follow_redirects=False)
    except httpx2.TransportError:
        return None
    return answer.status_code


def _is_our_bug(error: Exception) -> bool:
    """Tells whether a line of the harness raised a programming error, which no change of input would mend."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_ours = frame.f_globals.get("__name__", "").startswith("harness.")
    return is_ours and isinstance(error, _PROGRAMMING_ERRORS)


def _what_happened(error: Exception, folder: Path | None) -> str:
    causes: list[BaseException] = [error]
    while causes[-1].__cause__ is not None:
        causes.append(causes[-1].__cause__)
    if any(isinstance(cause, hub.HfHubHTTPError) and cause.response.status_code in _DENIED for cause in causes):
        causes.append(_TokenRefused())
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
    """The libraries' own errors do not say which file they were reading."""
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
