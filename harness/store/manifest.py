"""A run's manifest: what it is, how far it has come, and where and with which code it ran."""

import datetime
import hashlib
import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator

from harness.errors import InputError, writing
from harness.files.text import text_sha256
from harness.files.user_sources import Code
from harness.files.writing import write_json, write_text
from harness.records import DrawKind
from harness.settings.spec import RunSpec
from harness.store.layout import CODE, MANIFEST
from harness.store.migration import FORMAT_VERSION, migrate
from harness.store.parsing import DAMAGE, describe_damage, parse_object, read_stored, reading_file
from harness.wording import describe_changes

_PACKAGES = (
    "harness",
    "torch",
    "transformers",
    "tokenizers",
    "fschat",
    "jinja2",
    "hydra-core",
    "numpy",
    "numba",
    "triton",
    "accelerate",
    "peft",
    "torchao",
    *("bitsandbytes", "compressed-tensors", "gptqmodel"),
    "flash-attn",
)
# Files are named after these two.
PluginKey = Annotated[str, Field(pattern=r"^(cache(\.\w+)*|sampling\.processors\.\w+)$")]
_SourcePath = Annotated[str, Field(pattern=r"^([^./\\]+/)*[^./\\]+\.py$")]


class SavedCode(BaseModel):
    """A manifest's entry for one plug-in, whose source the run keeps a copy of. Reading that runs none of it."""

    sha256: str
    files: dict[_SourcePath, str]  # the hash of each copied file; none for a class that is only hashed
    texts: Mapping[str, str] = Field(default_factory=dict, exclude=True)  # until a new run has been written

    @classmethod
    def of(cls, code: Code) -> Self:
        hashes = {path: text_sha256(text) for path, text in code.files.items()}
        return cls(sha256=code.sha256, files=hashes, texts=code.files)


def write_code(run: Path, key: str, code: SavedCode) -> None:
    for path, text in code.texts.items():
        file = run / CODE / key / path
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, text)


def read_code(run: Path, key: str, saved: SavedCode) -> Code:
    if not saved.files:
        return Code(saved.sha256)
    folder = run / CODE / key
    advice = f"To run a module of your own in its place, type {key}._target_=MODULE.NAME."
    texts = {}
    for path, sha256 in saved.files.items():
        file = folder / path
        if not file.is_file():
            raise InputError(f"{file} is missing. {advice}")
        with reading_file(file):
            texts[path] = file.read_text(encoding="utf-8", errors="replace")  # which undoes Windows' line ends
        if text_sha256(texts[path]) != sha256:
            raise InputError(f"{file} has been changed. {advice}")
    code = Code.of(texts, folder)
    if code.sha256 != saved.sha256:
        raise InputError(f"The files in {folder} do not have the hash that the run gives for them. {advice}")
    return code


Status = Literal["pending", "running", "interrupted", "failed", "done"]


_SavedSpec = Annotated[
    RunSpec,
    PlainValidator(lambda value: value if isinstance(value, RunSpec) else RunSpec.from_keys(value)),
    PlainSerializer(lambda spec: spec.by_key),
]


class Attempt(BaseModel):
    """One process that wrote some of a run's turns."""

    first_turn: int = 0
    started: str | None = None
    versions: dict[str, Any]
    hardware: dict[str, Any]
    device: str
    launch: str | None = None  # the id of the launch whose worker it was
    worker: int = 0  # its number in that launch
    workers_on_machine: int = 1
    interleaving: str | None = None  # under task=speed, an id that the runs which took turns with it have too
    watched_s: float | None = None  # these two are None where the system does not tell, or the process was killed
    disturbed_s: float | None = None
    foreign_gpu_bytes: int = 0  # that other processes held on its GPUs

    @property
    def environment(self) -> dict[str, Any]:
        return self.versions | self.hardware


class RerunOf(BaseModel):
    run_id: str
    journal_sha256: str


class Sources(BaseModel):
    """Hashes of what shaped a run's tokens and is no part of its id."""

    harness: str  # all of its code
    strategy: dict[str, str] = Field(default_factory=dict)  # each of our modules that the strategy's class comes from
    data_files: dict[str, str] = Field(default_factory=dict)  # that its plug-ins read, by their paths
    objects: dict[str, str] = Field(default_factory=dict)  # such as a notebook's lists, which its plug-ins read

    def changes_of_method(self, now: "Sources") -> list[str]:
        """Describes what has changed in the strategy and the plug-ins. What only one side has is no known change."""
        kinds = (
            ("the code of {} has changed", self.strategy, now.strategy),
            ("the file {} has changed", self.data_files, now.data_files),
            ("the value of {} has changed", self.objects, now.objects),
        )
        return [
            words.format(name) for words, old, new in kinds for name in old if new.get(name, old[name]) != old[name]
        ]

    def changes_in(self, now: "Sources") -> list[str]:
        changes = self.changes_of_method(now)
        return changes if self.harness == now.harness else [*changes, "the harness's own code has changed"]


class Manifest(BaseModel):
    model_config = ConfigDict(extra="allow", serialize_by_alias=True)  # what a user has added survives a resume

    format_version: int = FORMAT_VERSION
    run_id: Annotated[str, Field(pattern=r"^[0-9A-Za-z_]+$")]  # files are named after it
    index: int  # its place in the order in which the folder's runs were planned
    status: Status = "pending"
    error: str | None = None
    traceback: str | None = None
    failed_in_launch: str | None = None
    started: str | None = None
    ended: str | None = None
    model: str
    model_commit: str | None = None
    model_sha256: str | None = None
    served_model: str | None = None  # these two are what a server's first reply said
    server_fingerprint: str | None = None
    template: str
    cache: str
    dtype: str | None  # None for a model on a server
    device: str
    backend: str | None = None
    attention: str | None = None
    compute_path: str | None = None
    draws: DrawKind
    weights_bytes: int | None = None
    placement: dict[str, int] | None = None  # the bytes of weights on each device
    batch_limit: int | None = None
    trained_context: int | None = None
    planned_turns: int | None = None
    prompts_sha256: str
    template_sha256: str | None = None
    strategy_sha256: str | None = None  # of a user's class alone; `code` covers all that it calls, where it is recorded
    code: dict[PluginKey, SavedCode] = Field(default_factory=dict)
    sources: Sources | None = None  # as its first turn began
    spec: _SavedSpec = Field(alias="settings")
    command_words: tuple[str, ...] | None = None  # the arguments that added the run, without `out` and any launcher
    keys_outside_id: list[str] = Field(default_factory=list)  # inherited by a user's strategy, and at their default
    resolved_from: dict[str, Any]  # what was asked for, where that differs
    rerun_of: RerunOf | None = None
    notes: list[str] = Field(default_factory=list)
    versions: dict[str, Any]
    hardware: dict[str, Any]
    attempts: list[Attempt] = Field(default_factory=list)

    @property
    def method(self) -> str:
        """Its cache's name in labels and charts. A press goes by its classes, as in `CriticalKVPress+SnapKVPress`."""
        if self.cache != "kvpress":
            return self.cache
        presses = (target for key, target in self.spec.plugins.items() if key.startswith("cache.press"))
        return "+".join(target.rpartition(".")[2] for target in presses) or self.cache

    @property
    def processes(self) -> list[Attempt]:
        """The attempts at the run. For a run that has none, the process that added it stands in."""
        return self.attempts or [Attempt(versions=self.versions, hardware=self.hardware, device=self.device)]

    @property
    def code_hashes(self) -> dict[str, str]:
        """The hash of each plug-in's code, by its key."""
        return {key: code.sha256 for key, code in self.code.items()}

    def has_other_strategy(self, code_sha256: str, class_sha256: str | None) -> bool:
        """Goes by the most that was recorded of a user's strategy."""
        if "cache" in self.code:
            return self.code["cache"].sha256 != code_sha256
        return None not in (self.strategy_sha256, class_sha256) and self.strategy_sha256 != class_sha256


def read_manifest(run: Path) -> Manifest:
    data = read_stored(run / MANIFEST)
    try:
        stored = parse_object(data)
        version = stored["format_version"]
        if version in range(1, FORMAT_VERSION + 1):
            return Manifest.model_validate(migrate("manifest", stored))
    except DAMAGE as error:
        raise InputError(describe_damage(str(run / MANIFEST), error)) from None
    raise InputError(
        f"{run} has format {version}, and this version reads formats up to {FORMAT_VERSION}. Update the harness."
    )


def write_manifest(run: Path, manifest: Manifest) -> None:
    write_json(run / MANIFEST, manifest.model_dump())


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def versions(spec: RunSpec | None = None) -> dict[str, str | None]:
    """kvpress is listed only for a run that has a press, so that installing it puts no other run in doubt."""
    has_press = spec is not None and any(key.endswith(".press._target_") for key in spec.by_key)
    return _shared_versions() | ({"kvpress": installed_version("kvpress")} if has_press else {})


@cache
def _shared_versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: installed_version(name) for name in _PACKAGES}


@cache
def harness_sha256() -> str:
    """Hashes all of the harness's own source, which an edit changes where its version does not."""
    digest = hashlib.sha256()
    for file in sorted(Path(str(resources.files("harness"))).rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None  # an extra, or the harness itself run from a checkout


def environment_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Describes each version and fact of the hardware that `before` recorded and that differs now."""
    return describe_changes(before, {name: after.get(name) for name in before})
