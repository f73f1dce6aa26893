"""The keys of the group `sampling`."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BeforeValidator, Field, JsonValue, field_validator, model_validator

from harness.schema import Count, Counts, Key, Positive, Section, Texts, replaced

PROCESSORS = "sampling.processors."
_SHAPE = "each processor is a class's name, such as my_module.MySampler, or a mapping with a _target_"


def by_name(value: object) -> object:
    """Names the entries of a list by their place in it, so that a dotted key can reach their arguments."""
    if value is None:
        return {}
    if isinstance(value, str) or (isinstance(value, Mapping) and "_target_" in value):
        value = [value]
    if isinstance(value, list | tuple):
        value = {str(index): entry for index, entry in enumerate(value)}
    if not isinstance(value, Mapping):
        return value
    return {str(name): {"_target_": entry} if isinstance(entry, str) else entry for name, entry in value.items()}


def processor_entries(value: object) -> dict[str, dict[str, Any]]:
    """The processors in their order. One that is null, or whose `_target_` is, is left out."""
    named = by_name(value)
    if not isinstance(named, dict):
        raise ValueError(_SHAPE)
    entries = {}
    for name, entry in named.items():
        if entry is None or (isinstance(entry, Mapping) and entry.get("_target_", "") is None):
            continue
        if not isinstance(entry, Mapping) or not isinstance(entry.get("_target_"), str):
            raise ValueError(f"the processor {name} has no _target_; {_SHAPE}")
        if not re.fullmatch(r"\w+", name):
            raise ValueError(f"{name} cannot name a processor; use letters, digits and _")
        entries[name] = dict(entry)
    return entries


# Below this, dividing float32 logits can overflow.
_LOWEST_TEMPERATURE = 1e-6
# Under sampling=checkpoint, the value of a key that the model's generation config is to fill.
FROM_CHECKPOINT = "checkpoint"
# As sampling.temperature, it gives each of MT-Bench's categories its own. FastChat gives any other category 0.7.
MT_BENCH = "mt_bench"
MT_BENCH_TEMPERATURES = {
    **dict.fromkeys(("writing", "roleplay"), 0.7),
    **dict.fromkeys(("stem", "humanities"), 0.1),
    **dict.fromkeys(("extraction", "math", "coding", "reasoning"), 0.0),
}
MT_BENCH_OTHERWISE = 0.7

_FILTER = Key(read_by="sampling")


class SamplingSettings(Section):
    from_checkpoint: Annotated[bool, Key(effect="command")] = False
    temperature: Annotated[float, Field(ge=0)] | Literal["mt_bench"] = 0.0
    top_k: Annotated[Count, _FILTER] = 0
    top_p: Annotated[float, Field(gt=0, le=1), _FILTER] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1), _FILTER] = 0.0
    typical_p: Annotated[float, Field(gt=0, le=1), _FILTER] = 1.0
    epsilon_cutoff: Annotated[float, Field(ge=0, lt=1), _FILTER] = 0.0
    eta_cutoff: Annotated[float, Field(ge=0, lt=1), _FILTER] = 0.0
    top_n_sigma: Annotated[float, Field(ge=0, le=1000), _FILTER] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0), Key(unset_as="auto")] = 1.0
    presence_penalty: Annotated[float, Field(ge=-100, le=100)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-100, le=100)] = 0.0
    no_repeat_ngram_size: Annotated[Count, Field(le=10_000)] = 0
    suppress_tokens: Counts = ()
    # Without any it makes no dotted key, and so is no part of a run's id.
    processors: Annotated[dict[str, dict[str, JsonValue]], BeforeValidator(processor_entries)] = Field(
        default_factory=dict
    )
    max_new_tokens: Positive | None = 256
    min_new_tokens: Count = 0
    max_length: Positive | None = None
    stop: Annotated[Texts, Key(text="prose", escapes=True)] = ()
    num_beams: Annotated[Positive, Field(le=1000)] = 1
    length_penalty: Annotated[float, Field(ge=-10, le=10), Key(read_by="beam search")] = 1.0
    early_stopping: Annotated[bool | Literal["never"], Key(read_by="beam search")] = False
    samples: Annotated[
        Positive, Field(le=100_000), Key(not_in_chat="it gives one answer; ask again with another seed")
    ] = 1

    def for_category(self, category: str | None) -> Self:
        """Replaces the temperature `mt_bench` by that of a prompt's category."""
        if self.temperature != MT_BENCH:
            return self
        temperature = MT_BENCH_TEMPERATURES.get((category or "").lower(), MT_BENCH_OTHERWISE)
        return replaced(self, temperature=temperature)

    @field_validator("temperature")
    @classmethod
    def _representable(cls, temperature: float | str) -> float | str:
        if not isinstance(temperature, str) and 0 < temperature < _LOWEST_TEMPERATURE:
            raise ValueError(f"use 0 for greedy, or at least {_LOWEST_TEMPERATURE}")
        return temperature

    @model_validator(mode="after")
    def _lengths_agree(self) -> Self:
        if self.max_new_tokens is None and self.max_length is None:
            raise ValueError("sampling.max_new_tokens and sampling.max_length are both null; set one of them")
        for key in ("max_new_tokens", "max_length"):
            limit = getattr(self, key)
            if limit is not None and self.min_new_tokens > limit:
                raise ValueError(
                    f"sampling.min_new_tokens={self.min_new_tokens} is above sampling.{key}={limit}; "
                    f"use {limit} or less"
                )
        return self


class CallOptions(TypedDict, total=False):
    """The keywords of a chat call. None leaves the configured value, while zero and False are values."""

    do_sample: bool | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    top_n_sigma: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    no_repeat_ngram_size: int | None
    suppress_tokens: Sequence[int] | None
    processors: Sequence[Any] | Mapping[str, Any] | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    max_length: int | None
    stop: str | Sequence[str] | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    seed: int | None
