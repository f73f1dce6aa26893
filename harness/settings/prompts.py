"""The keys of the group `prompts`. None but `conversation` is part of a run's id, which hashes the prompts instead."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from harness.schema import Count, Key, Lengths, Positive, Section, Sha256, Text, Texts, one_or_many

# The sets that the harness writes, and sizes by the model's tokenizer.
GENERATED = ("needles", "memory")


def _reads_no_file(tree: Mapping[str, Any]) -> str | None:
    return "prompts.message reads no file" if tree["prompts"].get("message") else None


def _has_no_file_to_hash(tree: Mapping[str, Any]) -> str | None:
    benchmark = tree["prompts"].get("benchmark")
    return f"prompts={benchmark} reads no file" if benchmark in GENERATED else _reads_no_file(tree)


def _set_is_replaced(tree: Mapping[str, Any]) -> str | None:
    if any(tree["prompts"].get(key) for key in ("path", "message", "dataset")):
        return "prompts.path, prompts.message or prompts.dataset replaces the named set"
    return None


def _has_no_dataset(tree: Mapping[str, Any]) -> str | None:
    return None if tree["prompts"].get("dataset") else "it goes with prompts.dataset"


def _has_no_subsets(tree: Mapping[str, Any]) -> str | None:
    if tree["prompts"].get("benchmark") not in (None, "memory") or tree["prompts"].get("dataset"):
        return None
    return "it goes with prompts.dataset, or with prompts=ruler, longbench or needles"


def _is_not(*benchmarks: str) -> Callable[[Mapping[str, Any]], str | None]:
    reason = f"it goes with prompts={' or '.join(benchmarks)}"
    return lambda tree: None if tree["prompts"].get("benchmark") in benchmarks else reason


def _has_no_shots(tree: Mapping[str, Any]) -> str | None:
    return None if tree["prompts"].get("shots") else "it goes with prompts.shots above 0"


def _draws_no_sample(tree: Mapping[str, Any]) -> str | None:
    if tree["prompts"].get("sample") is None or tree["prompts"].get("message"):
        return "it goes with prompts.sample"
    return None


def _has_no_message(tree: Mapping[str, Any]) -> str | None:
    return "it goes with prompts.message" if tree["prompts"].get("message") is None else None


_ORIGIN = partial(Key, effect="nothing", stage="origin")
_FILE = partial(Key, effect="nothing", stage="file", unused_when=_reads_no_file)
_FIELDS = partial(_FILE, stage="fields")
_SELECTION = partial(Key, effect="nothing", stage="selection")
_ORIGINS = ("prompts.name", "prompts.path", "prompts.message", "prompts.dataset")
_OF_DATASET = partial(_ORIGIN, text="name", unused_when=_has_no_dataset)
_OF_SHOTS = partial(_FILE, unused_when=_has_no_shots)
_OF_CONTENT = (*_ORIGINS, "prompts.subset", "prompts.split", "prompts.revision")
_OF_NEEDLES = partial(_ORIGIN, unused_when=_is_not("needles"))
_MOST_SHOTS = 10_000
_MOST_FACTS = 240  # that prompts=memory has subjects for
_Depth = Annotated[float, Field(ge=0, le=1)]
_Depths = Annotated[tuple[_Depth, ...], Field(min_length=1), BeforeValidator(one_or_many)]


def _other_origins(key: str) -> tuple[str, ...]:
    return tuple(origin for origin in _ORIGINS if origin != f"prompts.{key}")


class PromptSettings(Section):
    name: Annotated[Text | None, _ORIGIN(unused_when=_set_is_replaced)] = None
    url: Annotated[Text | None, _ORIGIN(unused_when=_set_is_replaced, replaced_by=("prompts.name",))] = None
    sha256: Annotated[
        Sha256 | None, _ORIGIN(text="name", unused_when=_has_no_file_to_hash, replaced_by=_OF_CONTENT)
    ] = None
    path: Annotated[Text | None, _ORIGIN(text="path", replaced_by=_other_origins("path"))] = None
    message: Annotated[Text | None, _ORIGIN(text="prose", replaced_by=_other_origins("message"))] = None
    dataset: Annotated[Text | None, _ORIGIN(text="path", replaced_by=_other_origins("dataset"))] = None
    benchmark: Annotated[
        Literal["ruler", "longbench", "needles", "memory"] | None,
        _ORIGIN(replaced_by=("prompts.name", "prompts.message")),
    ] = None
    subset: Annotated[Text | None, _OF_DATASET(unused_when=_has_no_subsets)] = None
    protocol_dir: Annotated[Text | None, _OF_DATASET(text="path", unused_when=_is_not("longbench"))] = None
    lengths: Annotated[Lengths, _OF_NEEDLES()] = (1024, 2048, 4096)
    depths: Annotated[_Depths, _OF_NEEDLES()] = (0, 0.25, 0.5, 0.75, 1)
    distances: Annotated[Lengths, _ORIGIN(unused_when=_is_not("memory"))] = (96, 128, 192, 320, 512)
    repeats: Annotated[Positive, Field(le=1000), _ORIGIN(unused_when=_is_not(*GENERATED))] = 2
    split: Annotated[Text | None, _OF_DATASET()] = None
    revision: Annotated[Text | None, _OF_DATASET(replaced_by=("prompts.dataset",))] = None
    input: Annotated[Text | None, _ORIGIN(text="prose", unused_when=_has_no_message)] = None
    file_type: Annotated[Literal["auto", "json", "csv", "tsv", "xlsx", "parquet", "yaml", "text"], _FILE()] = "auto"
    encoding: Annotated[Text | None, _FILE(text="name")] = None
    sheet: Annotated[Text | None, _FILE(text="name")] = None
    header: Annotated[bool, _FILE()] = True
    field: Annotated[Text | None, _FIELDS(text="name", replaced_by=("prompts.format",))] = None
    format: Annotated[Text | None, _FIELDS(text="prose", escapes=True, replaced_by=("prompts.field",))] = None
    id_field: Annotated[Text | None, _FIELDS(text="name")] = None
    category_field: Annotated[Text | None, _FIELDS(text="name")] = None
    reference_field: Annotated[Text | None, _FIELDS(text="name")] = None
    choice_key: Annotated[Literal["auto", "from_0", "from_1", "text"], _FIELDS()] = "auto"
    recorded: Annotated[Literal["references", "history", "prefix"], _FIELDS()] = "references"
    answer_prefix: Annotated[Text | None, _FILE(text="prose", escapes=True, unused_when=None)] = None
    shots: Annotated[Count, Field(le=_MOST_SHOTS), _FILE(unused_when=None)] = 0
    shots_path: Annotated[Text | None, _OF_SHOTS(text="path", replaced_by=("prompts.shots_split",))] = None
    shots_split: Annotated[Text | None, _OF_SHOTS(text="name", replaced_by=("prompts.shots_path",))] = None
    own_limits: Annotated[bool, _FILE()] = True
    skip_invalid: Annotated[bool, _FIELDS()] = False
    categories: Annotated[Texts, _SELECTION(text="label")] = ()
    sample: Annotated[Positive | None, _SELECTION(unused_when=_reads_no_file)] = None
    sample_seed: Annotated[Count, _SELECTION(unused_when=_draws_no_sample)] = 0
    limit: Annotated[Positive | None, _SELECTION()] = None
    conversation: Literal["separate", "continuous"] = "separate"

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError("Python knows no such encoding; some that it does are cp1251, gbk and shift_jis") from None
        return encoding

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        for exclusive in (("path", "message", "dataset"), ("field", "format"), ("shots_path", "shots_split")):
            given = [key for key in exclusive if getattr(self, key) is not None]
            if len(given) > 1:
                raise ValueError(f"prompts.{given[0]} and prompts.{given[1]} are both set; keep one of them")
        if self.benchmark in GENERATED and (self.path or self.dataset):
            raise ValueError(
                f"prompts={self.benchmark} writes its own prompts, and reads no file or data set; "
                "to read yours, pick another option, such as prompts=starter"
            )
        if self.benchmark == "memory" and self.shots:
            raise ValueError("prompts=memory writes its own earlier turns; drop prompts.shots")
        facts = self.repeats * len(self.distances)
        if self.benchmark == "memory" and self.conversation == "continuous" and facts > _MOST_FACTS:
            raise ValueError(
                f"one conversation of prompts=memory holds up to {_MOST_FACTS} facts, and this one would have "
                f"{facts:,}; give fewer prompts.repeats or prompts.distances, or use separate conversations"
            )
        if self.benchmark not in (None, "memory") and (self.shots or self.conversation == "continuous"):
            key = "shots" if self.shots else "conversation"
            raise ValueError(f"prompts={self.benchmark} asks each prompt alone; drop prompts.{key}")
        if self.shots_split is not None and self.dataset is None:
            raise ValueError("prompts.shots_split goes with prompts.dataset; for a file, use prompts.shots_path")
        if self.shots and self.message is not None and self.shots_path is None:
            raise ValueError("prompts.message has no examples of its own; name a file by prompts.shots_path")
        if self.shots and self.conversation == "continuous":
            raise ValueError("prompts.shots puts examples before each prompt; use separate conversations")
        if self.recorded == "history" and self.conversation == "continuous":
            raise ValueError("prompts.recorded=history gives each prompt a past of its own; use separate conversations")
        return self
