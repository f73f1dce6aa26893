"""A hash of a model folder's content, which pins it as a commit pins a model on the hub."""

import hashlib
from functools import cache
from pathlib import Path

from harness.errors import InputError

# What transformers reads. A trainer's state, notes and results beside them may come and go.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "*.py"),
    *("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.index.json"),
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
)


def folder_sha256(folder: Path) -> str:
    files = sorted({path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()})
    digest = hashlib.sha256()
    for path in files:
        try:
            status = path.stat()
            digest.update(_file_sha256(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}.") from error
        digest.update(path.name.encode() + b"\0")
    return digest.hexdigest()


@cache
def _file_sha256(path: Path, *version: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
