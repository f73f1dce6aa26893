"""All the settings of one run: the groups `template` and `runner`, and the whole that the groups make."""

import datetime
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    SerializeAsAny,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from harness.cache import Strategy
from harness.files.user_code import plain_target
from harness.metrics.requested import metric_entries
from harness.schema import Count, Key, Positive, Section, Sha256, Text, Texts, Tree, roles_of
from harness.settings.model import ModelSettings, unused_on_server
from harness.settings.prompts import PromptSettings
from harness.settings.sampling import FROM_CHECKPOINT, SamplingSettings
from harness.settings.targets import retargeted
from harness.tasks import DEFAULT_TASK, Task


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


_OUTPUT = partial(Key, effect="output")


def _does_not_cut(tree: Mapping[str, Any]) -> str | None:
    mode = tree["runner"].get("on_overflow", "stop")
    is_longbench = tree.get("prompts", {}).get("benchmark") == "longbench"  # which cuts by default
    cuts = mode == "cut_middle" or (mode == "stop" and is_longbench)
    return None if cuts else "it goes with runner.on_overflow=cut_middle"


def _has_given_rows(tree: Mapping[str, Any]) -> str | None:
    return None if tree["runner"].get("batch_size") == "max" else "it goes with runner.batch_size=max"


_BYTE_SIZE = TypeAdapter(ByteSize)

ChunkSize = int | Literal["auto"]
LEAST_AUTO_CHUNK = 256
# An 8B model's products for so many tokens take an H100 longer than the host needs to issue them.
_GPU_STEP_TOKENS = 2048


def chunk_size_on(device: str, asked: ChunkSize) -> ChunkSize:
    """Only on a CUDA GPU does `auto` stay, and depend on the step."""
    return LEAST_AUTO_CHUNK if asked == "auto" and device in ("cpu", "mps") else asked


def chunk_tokens(size: ChunkSize, reading_rows: int) -> int:
    """What each row may feed while so many read a prompt. They share a step, so its memory is no cost of each."""
    return max(LEAST_AUTO_CHUNK, _GPU_STEP_TOKENS // max(1, reading_rows)) if size == "auto" else size


class RunnerSettings(Section):
    batch_size: Annotated[
        Positive | Literal["auto", "max"], Key(effect="speed", not_in_chat="it answers one message at a time")
    ] = "auto"
    max_cache_memory: Annotated[
        str | None, Key(effect="speed", unused_when=_has_given_rows, not_in_chat="it answers one message at a time")
    ] = None
    chunk_size: Annotated[
        Positive | Literal["auto"],
        Key(effect="speed", unused_when=unused_on_server("a server reads its prompts by itself")),
    ] = "auto"
    stream: Annotated[bool, Key(effect="nothing", not_in_chat="how you ask decides whether it streams")] = False
    verbose: Annotated[bool, _OUTPUT()] = False
    compare: Annotated[bool, _OUTPUT(not_in_chat="it makes no runs")] = True
    report: Annotated[bool, _OUTPUT(not_in_chat="it writes no folder")] = True
    on_overflow: Literal["stop", "truncate", "cut_middle", "continue"] = "stop"
    cut_to: Annotated[Positive | None, Key(unused_when=_does_not_cut)] = None

    @property
    def max_cache_bytes(self) -> int | None:
        return None if self.max_cache_memory is None else int(_BYTE_SIZE.validate_python(self.max_cache_memory))

    @field_validator("max_cache_memory", mode="before")
    @classmethod
    def _is_size(cls, size: object) -> object:
        if size is None:
            return None
        with suppress(ValidationError):
            # A bare 40 would be read as bytes, where gigabytes were meant.
            if str(size).upper().endswith("B") and _BYTE_SIZE.validate_python(size) > 0:
                return size
        raise ValueError("write a size above 0 with its unit, such as 40GB, 512MB or 1.5GiB")

    @model_validator(mode="after")
    def _streams_one_answer(self) -> Self:
        if self.stream and self.batch_size not in ("auto", 1):
            raise ValueError("runner.stream=true prints one answer at a time; use runner.batch_size=1")
        return self


class Settings(Section):
    """The settings as the user gave them, with `auto` and the like still in them."""

    model: ModelSettings
    template: TemplateSettings = TemplateSettings()
    sampling: SamplingSettings = SamplingSettings()
    cache: SerializeAsAny[Strategy]
    prompts: Annotated[PromptSettings, Key(not_in_chat="its messages come from you")] = PromptSettings()
    task: Annotated[SerializeAsAny[Task], Key(not_in_chat="it always generates")] = DEFAULT_TASK
    runner: RunnerSettings = RunnerSettings()
    seed: Annotated[Count, Key(read_by="sampling")] = 0
    out: Annotated[Text | None, Key(effect="command", text="name", not_in_chat="it writes no folder")] = None
    metrics: Annotated[
        tuple[dict[str, JsonValue], ...],
        BeforeValidator(metric_entries),
        Key(effect="command", not_in_chat="it scores no answers"),
    ] = ()
    objective: Annotated[Texts, Key(effect="command", not_in_chat="it runs no search")] = ()
    # It only chooses a sweep's cells, so no run saves it.
    zip: Annotated[Texts, Key(effect="command", not_in_chat="it makes no sweep"), Field(exclude=True)] = ()

    @model_validator(mode="after")
    def _suits_the_task(self) -> Self:
        if not self.task.answers_prompts and self.runner.on_overflow in ("truncate", "cut_middle"):
            what = "drops turns" if self.runner.on_overflow == "truncate" else "cuts messages"
            raise ValueError(
                f"runner.on_overflow={self.runner.on_overflow} {what}, and task={self.task.kind} has none; "
                "use stop or continue"
            )
        if self.task.scores_text and self.cache.retention().compressor:
            raise ValueError(
                f"cache={self.cache.name} compresses after a prompt or in its answer, and task={self.task.kind} has "
                "none, so it would give what cache=full gives; leave it out, or use a task with prompts, such as "
                "task=generate"
            )
        if self.runner.batch_size == "max" and not self.task.measures_speed:
            raise ValueError(
                f"runner.batch_size=max needs task=speed, whose lengths are known. Under task={self.task.kind}, "
                "auto takes the batch that the device can hold"
            )
        if self.model.random_weights and not self.task.measures_speed:
            raise ValueError(
                f"model.random_weights=true would make the results of task={self.task.kind} noise; "
                "use task=speed, or drop it"
            )
        return self

    def as_tree(self) -> Tree:
        """The settings as plain data, laid out as in the YAML files."""
        tree = self.model_dump(mode="json")
        keys = retargeted(self.cache.model_dump(mode="json"), "cache", lambda _, target: plain_target(target))
        tree["cache"] = {"_target_": self.cache.target(), **keys}
        for entry in tree["sampling"]["processors"].values():
            entry["_target_"] = plain_target(entry["_target_"])
        for name in tree["sampling"].keys() - self.sampling.model_fields_set:
            unset_word = roles_of(SamplingSettings.model_fields[name]).unset_as
            if self.sampling.from_checkpoint:
                tree["sampling"][name] = FROM_CHECKPOINT
            elif unset_word:
                tree["sampling"][name] = unset_word
        return tree
