"""The keys of the group `prompts`. None but `conversation` is part of a run's id, which hashes the prompts instead."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import field_validator, model_validator

from harness.schema import Count, Key, Positive, Section, Sha256, Text, Texts


def _reads_no_file(tree: Mapping[str, Any]) -> str | None:
    return "prompts.message reads no file" if tree["prompts"].get("message") else None


def _set_is_replaced(tree: Mapping[str, Any]) -> str | None:
    if tree["prompts"].get("path") or tree["prompts"].get("message"):
        return "prompts.path or prompts.message replaces the named set"
    return None


def _draws_no_sample(tree: Mapping[str, Any]) -> str | None:
    if tree["prompts"].get("sample") is None or tree["prompts"].get("message"):
        return "it goes with prompts.sample"
    return None


def _has_no_message(tree: Mapping[str, Any]) -> str | None:
    return "it goes with prompts.message" if tree["prompts"].get("message") is None else None


_ORIGIN = partial(Key, effect="nothing", stage="origin")
_FILE = partial(Key, effect="nothing", stage="file", added_later=True, unused_when=_reads_no_file)
_FIELDS = partial(_FILE, stage="fields")
_SELECTION = partial(Key, effect="nothing", stage="selection")
_ORIGINS = ("prompts.name", "prompts.path", "prompts.message")


class PromptSettings(Section):
    name: Annotated[Text | None, _ORIGIN(unused_when=_set_is_replaced)] = None
    url: Annotated[Text | None, _ORIGIN(unused_when=_set_is_replaced, replaced_by=("prompts.name",))] = None
    sha256: Annotated[Sha256 | None, _ORIGIN(text="name", unused_when=_reads_no_file, replaced_by=_ORIGINS)] = None
    path: Annotated[Text | None, _ORIGIN(text="path", replaced_by=("prompts.name", "prompts.message"))] = None
    message: Annotated[Text | None, _ORIGIN(text="prose", replaced_by=("prompts.name", "prompts.path"))] = None
    input: Annotated[Text | None, _ORIGIN(text="prose", unused_when=_has_no_message)] = None
    file_type: Annotated[Literal["auto", "json", "csv", "tsv", "xlsx", "parquet", "yaml", "text"], _FILE()] = "auto"
    encoding: Annotated[Text | None, _FILE(text="name")] = None
    sheet: Annotated[Text | None, _FILE(text="name")] = None
    field: Annotated[Text | None, _FIELDS(text="name", replaced_by=("prompts.format",))] = None
    format: Annotated[Text | None, _FIELDS(text="prose", escapes=True, replaced_by=("prompts.field",))] = None
    id_field: Annotated[Text | None, _FIELDS(text="name")] = None
    category_field: Annotated[Text | None, _FIELDS(text="name")] = None
    reference_field: Annotated[Text | None, _FIELDS(text="name")] = None
    recorded: Annotated[Literal["references", "history"], _FIELDS()] = "references"
    skip_invalid: Annotated[bool, _FIELDS()] = False
    categories: Annotated[Texts, _SELECTION(text="label")] = ()
    sample: Annotated[Positive | None, _SELECTION(added_later=True, unused_when=_reads_no_file)] = None
    sample_seed: Annotated[Count, _SELECTION(added_later=True, unused_when=_draws_no_sample)] = 0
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
        if self.path is not None and self.message is not None:
            raise ValueError("prompts.path and prompts.message are both set; keep one of them")
        if self.field is not None and self.format is not None:
            raise ValueError("prompts.field and prompts.format are both set; keep one of them")
        if self.recorded == "history" and self.conversation == "continuous":
            raise ValueError("prompts.recorded=history gives each prompt a past of its own; use separate conversations")
        return self
