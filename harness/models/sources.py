"""Where a model's files are, and what pins them: a commit on the hub, or a hash of a folder."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError
from transformers.utils.hub import cached_file, extract_commit_hash

from harness.errors import InputError
from harness.extras import require_extra
from harness.models.failures import explained
from harness.models.fingerprint import folder_sha256
from harness.models.offline import from_cache_if_offline
from harness.settings import ModelSettings

ADAPTER_CONFIG = "adapter_config.json"


def full_name(name: str) -> str:
    """Gives a folder's absolute path, or a hub id as it is."""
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
    """Gives the path of a file of a folder or of a hub id, which is downloaded; None if there is no such file."""
    found: str | None = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return found


@contextmanager
def reading(name: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    """Surrounds any use of a model's or an adapter's files."""
    is_local = Path(name).is_dir()
    folder = Path(name) if is_local else _downloaded(name, revision)
    from_cache = from_cache_if_offline(name, folder) if folder and not is_local else nullcontext()
    with explained(f"The {kind} {name}", folder), from_cache:
        yield


def _downloaded(name: str, revision: str | None) -> Path | None:
    with suppress(ValueError):  # it is no hub id
        for config in ("config.json", ADAPTER_CONFIG):
            file = try_to_load_from_cache(name, config, revision=revision)
            if isinstance(file, str):
                return Path(file).parent
    return None


def locate_model(settings: ModelSettings) -> tuple[str, str | None, str | None]:
    """Gives the full name, with the commit that a hub id's revision stands for now, or the hash of a folder."""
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
            with suppress(RemoteEntryNotFoundError):  # transformers hides the other causes, such as being offline
                hf_hub_download(name, "config.json", revision=settings.revision)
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
