"""The keys of the group `template`."""

import datetime
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from harness.schema import Key, Section, Sha256, Text
from harness.settings.model import unused_on_server


def _needs_kind(kinds: tuple[str, ...], reason: str) -> Callable[[Mapping[str, Any]], str | None]:
    return lambda tree: None if tree["template"].get("kind") in kinds else reason


_NOT_FASTCHAT = _needs_kind(("fastchat",), "it belongs to template=fastchat")
_NO_FILE = _needs_kind(("jinja",), "it belongs to template=jinja")
_NOT_JINJA = _needs_kind(("auto", "tokenizer", "jinja"), "it belongs to template=tokenizer or jinja")
_NOT_TOKENIZER = _needs_kind(("auto", "tokenizer"), "it belongs to template=tokenizer")
_ALWAYS_WHOLE = unused_on_server("a server is sent the whole conversation in every turn")


class TemplateSettings(Section):
    kind: Literal["auto", "tokenizer", "fastchat", "jinja", "alpaca", "user_assistant", "raw"] = "auto"
    name: Annotated[Text | None, Key(text="name", unused_when=_NOT_FASTCHAT)] = None
    variant: Annotated[Text | None, Key(text="name", unused_when=_NOT_TOKENIZER)] = None
    path: Annotated[Text | None, Key(effect="nothing", text="path", unused_when=_NO_FILE)] = None
    sha256: Annotated[
        Sha256 | None, Key(effect="nothing", text="name", unused_when=_NO_FILE, replaced_by=("template.path",))
    ] = None
    system: Annotated[str | None, Key(text="prose")] = None
    kwargs: Annotated[dict[str, JsonValue], Key(unused_when=_NOT_JINJA)] = Field(default_factory=dict)
    date: Annotated[Text | None, Key(text="name", unused_when=_NOT_JINJA)] = None
    history: Annotated[Literal["auto", "append", "render"], Key(unused_when=_ALWAYS_WHOLE)] = "auto"

    @field_validator("date")
    @classmethod
    def _iso_date(cls, date: str | None) -> str | None:
        try:
            return date and datetime.date.fromisoformat(date).isoformat()
        except ValueError:
            raise ValueError("write the date as YYYY-MM-DD") from None

    @model_validator(mode="after")
    def _has_source(self) -> Self:
        if self.kind == "fastchat" and self.name is None:
            raise ValueError("template=fastchat needs a name, such as template.name=llama-2")
        if self.kind == "jinja" and self.path is None:
            raise ValueError("template=jinja needs a file: add template.path=FILE")
        return self
