"""Prompt sets that come by name: a shipped file, a download, or a Hugging Face data set."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.errors import InputError, first_line, require_extra
from harness.files.data_files import Record, file_type_of
from harness.files.readers import arrow_records
from harness.files.secrets import redacted
from harness.files.text import MOST_DATA_BYTES, MOST_RECORDS, too_large, too_many
from harness.settings import PromptSettings
from harness.wording import Note, listed, suggest

SHIPPED = {file.stem: file for file in Path(__file__).parent.glob("*.jsonl")}

_ONLY_SUBSET = "default"

_USUAL_SPLITS = ("test", "validation", "train")
_SAVED_TO_DISK = ("state.json", "dataset_dict.json")

_Loaded = tuple[Any, str | None, str | None]  # a table, its split and its commit


@dataclass(frozen=True)
class Split:
    records: list[Record]
    sha256: str
    location: str  # a hub id, or a folder's absolute path
    name: str | None  # None for a folder that holds one table
    revision: str | None  # None for a folder

    @property
    def pinned(self) -> dict[str, str | None]:
        """The keys of `prompts` that find these very records again."""
        return {"dataset": self.location, "split": self.name, "revision": self.revision}


def named_set(settings: PromptSettings) -> Path:
    if settings.url is None:
        if settings.name not in SHIPPED:
            raise InputError(f"The prompt set {settings.name} has no prompts.url. Use prompts.path=FILE.")
        return SHIPPED[settings.name]
    if settings.sha256 is None:
        raise InputError("prompts.url needs prompts.sha256, the hash of the file that it serves.")
    return download(settings.url, settings.sha256, "Give a copy by prompts.path=FILE")


def download(url: str, sha256: str, advice: str) -> Path:
    """The file goes to the user's cache folder. It is downloaded once, and kept only if it has this hash."""
    import pooch

    pooch.get_logger().setLevel("WARNING")
    served = Path(urlsplit(url).path)
    suffix = Path(served.name.removesuffix(".gz")).suffix if file_type_of(served) else ".jsonl"
    target = Path(pooch.os_cache("harness")) / f"{sha256}{suffix}"
    try:
        return Path(pooch.retrieve(url, f"sha256:{sha256}", target.name, target.parent))
    except (OSError, ValueError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status:
            cause = f"HTTP {status}"
        elif isinstance(error, OSError):
            cause = type(error).__name__
        elif "hash of downloaded file" in str(error):
            cause = "what came is not the file: it has another hash"
        else:
            cause = first_line(error)
        raise InputError(f"{url} could not be downloaded ({cause}).\n{advice}, or save it as {target}") from error


def read_split(settings: PromptSettings, note: Note) -> Split:
    require_extra("datasets", "datasets", "prompts.dataset")
    name = str(settings.dataset)
    path = Path(name).expanduser()
    if path.is_dir():
        name = str(path.absolute())
    elif path.is_file():
        raise InputError(f"{name} is a file. Use prompts.path={name}")
    elif name.startswith(("/", ".", "~")):
        raise InputError(f"There is no folder {name}.")
    try:
        table, split, revision = _from_folder(name, settings) if path.is_dir() else _from_hub(name, settings, note)
        records = _records(table, name)
    except InputError:
        raise
    except Exception as error:  # the library raises many kinds, for the network and for each format
        cause = redacted(" ".join(str(error).split()[:80]) or first_line(error))
        raise InputError(f"The data set {name} cannot be loaded: {cause}") from error
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record.fields).encode())
    return Split(records, digest.hexdigest(), name, split, revision)


def _from_folder(name: str, settings: PromptSettings) -> _Loaded:
    import datasets

    if settings.revision is not None:
        raise InputError(f"prompts.revision does not apply to the folder {name}.")
    if not any((Path(name) / marker).is_file() for marker in _SAVED_TO_DISK):
        return _load(name, settings, None)
    if settings.subset is not None:
        raise InputError(f"prompts.subset does not apply to {name}, which was saved by save_to_disk.")
    saved = datasets.load_from_disk(name)
    if isinstance(saved, datasets.DatasetDict):
        split = _choose_split(name, settings.split, list(map(str, saved)))
        return saved[split], split, None
    if settings.split is not None:
        raise InputError(f"The data set {name} has no splits. Drop prompts.split.")
    return saved, None, None


def _from_hub(name: str, settings: PromptSettings, note: Note) -> _Loaded:
    """Looks in the cache first. Offline, `datasets` waits for retries, and then takes a copy of any commit."""
    commit = _commit(name, settings.revision)
    copy = _cached_copy(name, settings.subset, commit)
    if copy is None:
        loaded = _load(name, settings, commit)
        _require_commit(name, loaded[0], commit)
        return loaded
    if commit is None:
        note(
            f"The hub cannot be reached, so {name} is read from the cache: "
            f"its subset {copy.config.name} at commit {copy.hash[:8]}."
        )
    split = _choose_split(name, settings.split, list(copy.info.splits))
    return copy.as_dataset(split), split, copy.hash


def _commit(name: str, revision: str | None) -> str | None:
    """None means that the hub cannot be asked."""
    if revision is not None and len(revision) == 40:
        return revision
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    try:
        return HfApi().dataset_info(name, revision=revision).sha
    except (HFValidationError, RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except Exception as error:  # offline mode, no network, a proxy or an outage
        if revision not in (None, "main"):
            raise InputError(
                f"The hub cannot be reached to look up prompts.revision={revision} of {name}. "
                "For a cached copy, give the commit's 40 characters."
            ) from error
        return None


def _cached_copy(name: str, subset: str | None, commit: str | None) -> Any:
    """Finds the builder of a cached copy, with no request to the hub. Without a `commit`, it is the newest."""
    from datasets.packaged_modules.cache.cache import Cache

    folders = [folder for folder in _folders(name) if commit in (None, folder.name)]
    subsets = sorted({folder.parts[-3] for folder in folders})
    if subset is None and commit is None and _ONLY_SUBSET not in subsets:
        if len(subsets) > 1:
            raise InputError(f"The cache has {listed(subsets)} of {name}. Pick one by prompts.subset.")
        subset = next(iter(subsets), None)
    folders = [folder for folder in folders if folder.parts[-3] == (subset or _ONLY_SUBSET)]
    if not folders:
        return None
    subset, version, commit = max(folders, key=lambda folder: folder.stat().st_mtime).parts[-3:]
    return Cache(repo_id=name, dataset_name=name.rpartition("/")[2], config_name=subset, version=version, hash=commit)


def _require_commit(name: str, table: Any, commit: str | None) -> None:
    """Refuses a table that the library took from its copy of another commit."""
    folders = {Path(file["filename"]).parent for file in table.cache_files}
    other = next((folder.name for folder in _folders(name) if folder in folders and folder.name != commit), None)
    if commit and other:
        raise InputError(
            f"The hub cannot be reached, and the cache has {name} at another commit than {commit[:8]}. "
            f"To run that copy, add prompts.revision={other}."
        )


def _folders(name: str) -> list[Path]:
    """Lists the whole copies, each as SUBSET/VERSION/COMMIT."""
    import datasets
    from datasets.naming import camelcase_to_snakecase

    *owner, title = name.split("/")
    root = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "___".join([*owner, camelcase_to_snakecase(title)])
    folders = (file.parent for file in root.glob(f"*/*/{'?' * 40}/dataset_info.json"))
    # A copy that someone loaded with other files or features has a hash after its subset's name.
    infos = {folder: datasets.DatasetInfo.from_directory(str(folder)) for folder in folders}
    return [folder for folder, info in infos.items() if info.config_name == folder.parts[-3]]


def _load(name: str, settings: PromptSettings, commit: str | None) -> _Loaded:
    import datasets

    splits = datasets.get_dataset_split_names(name, settings.subset, revision=commit)
    split = _choose_split(name, settings.split, splits)
    return datasets.load_dataset(name, settings.subset, split=split, revision=commit), split, commit


def _choose_split(name: str, split: str | None, splits: list[str]) -> str:
    if split is None:
        return next((usual for usual in _USUAL_SPLITS if usual in splits), splits[0])
    if split not in splits:
        raise InputError(f"The data set {name} has no split {split}. {suggest(split, splits)}")
    return split


def _records(table: Any, name: str) -> list[Record]:
    import datasets

    if table.num_rows > MOST_RECORDS:
        raise too_many(Path(name))
    if table.data.nbytes > MOST_DATA_BYTES:
        raise too_large(Path(name))
    records = list(arrow_records(table.with_format("arrow")[:].to_batches()))
    for column, feature in table.features.items():
        if isinstance(feature, datasets.ClassLabel):  # it stores the number of a name, and -1 for none
            for _, fields in records:
                fields[column] = None if fields[column] in (None, -1) else feature.int2str(fields[column])
    return records
