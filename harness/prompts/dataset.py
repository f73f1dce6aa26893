"""A Hugging Face data set, by its id or its folder, as records."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.errors import InputError, first_line, require_extra
from harness.files.reader import Record
from harness.files.secrets import redacted
from harness.files.text import MOST_DATA_BYTES, MOST_RECORDS, too_large, too_many
from harness.settings import PromptSettings
from harness.wording import listed, suggest

# ~ Finds a hub data set in the cache of `datasets`, with no request to the hub.
# ~ Offline, that library takes the newest copy whatever commit was asked for, and first waits for several retries.


_ONLY_SUBSET = "default"


def cached_copy(name: str, subset: str | None, commit: str | None) -> Any:
    """Gives the builder of the cached copy, or None. Without a `commit`, it is the newest."""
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


def require_commit(name: str, table: Any, commit: str | None) -> None:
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


_USUAL_SPLITS = ("test", "validation", "train")
_SAVED_TO_DISK = ("state.json", "dataset_dict.json")


@dataclass(frozen=True)
class Split:
    records: list[Record]
    sha256: str
    name: str | None  # None for a folder that holds one table
    revision: str | None  # None for a folder
    notes: tuple[str, ...] = ()


def dataset_location(name: str) -> str:
    """Gives a folder's absolute path, or a hub id as it is."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


def read_split(settings: PromptSettings, split: str | None) -> Split:
    name = dataset_location(str(settings.dataset))
    require_extra("datasets", "datasets", "prompts.dataset")
    if Path(name).expanduser().is_file():
        raise InputError(f"{name} is a file. Use prompts.path={name}")
    if not Path(name).is_dir() and name.startswith(("/", ".", "~")):
        raise InputError(f"There is no folder {name}.")
    with _explained(name):
        revision = _commit(name, settings.revision)
        copy = None if Path(name).is_dir() else cached_copy(name, settings.subset, revision)
        notes = []
        if copy is None:
            table, split = _load(name, settings.subset, split, revision)
            require_commit(name, table, revision)
        else:
            if revision is None:
                notes.append(
                    f"The hub cannot be reached, so {name} is read from the cache: "
                    f"its subset {copy.config.name} at commit {copy.hash[:8]}."
                )
            revision = copy.hash
            split = _choose(name, split, list(copy.info.splits))
            table = copy.as_dataset(split)
        if table.num_rows > MOST_RECORDS:
            raise too_many(Path(name))
        if table.data.nbytes > MOST_DATA_BYTES:
            raise too_large(Path(name))
        records = _records(table)
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(record.fields).encode())
    return Split(records, digest.hexdigest(), split, revision, tuple(notes))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the library raises many kinds, for the network and for each format
        cause = redacted(" ".join(str(error).split()[:80]) or first_line(error))
        raise InputError(f"The data set {name} cannot be loaded: {cause}") from error


def _commit(name: str, revision: str | None) -> str | None:
    """Gives None for a folder, and where the hub cannot be asked."""
    if Path(name).is_dir():
        if revision is not None:
            raise InputError(f"prompts.revision does not apply to the folder {name}.")
        return None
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


def _load(name: str, subset: str | None, split: str | None, revision: str | None) -> tuple[Any, str | None]:
    import datasets

    if any((Path(name) / marker).is_file() for marker in _SAVED_TO_DISK):
        if subset is not None:
            raise InputError(f"prompts.subset does not apply to {name}, which was saved by save_to_disk.")
        saved = datasets.load_from_disk(name)
        if isinstance(saved, datasets.DatasetDict):
            split = _choose(name, split, list(map(str, saved)))
            return saved[split], split
        if split is not None:
            raise InputError(f"The data set {name} has no splits. Drop prompts.split.")
        return saved, None
    split = _choose(name, split, datasets.get_dataset_split_names(name, subset, revision=revision))
    return datasets.load_dataset(name, subset, split=split, revision=revision), split


def _choose(name: str, split: str | None, splits: list[str]) -> str:
    if split is None:
        return next((usual for usual in _USUAL_SPLITS if usual in splits), splits[0])
    if split not in splits:
        raise InputError(f"The data set {name} has no split {split}. {suggest(split, splits)}")
    return split


def _records(table: Any) -> list[Record]:
    import datasets

    from harness.files.parquet import arrow_records

    records = list(arrow_records(table.with_format("arrow")[:].to_batches()))
    for column, feature in table.features.items():
        if isinstance(feature, datasets.ClassLabel):  # it stores the number of a name, and -1 for none
            for _, fields in records:
                fields[column] = None if fields[column] in (None, -1) else feature.int2str(fields[column])
    return records
