"""A hash of a model folder's content, which pins it as a commit pins a model on the hub."""

import hashlib
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
from filelock import FileLock

from harness.errors import InputError
from harness.files.atomic import write_text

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
