"""The typed settings of one run. docs/configuration.md describes each key."""

import datetime
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, SerializeAsAny, field_validator, model_validator

from harness.cache import Strategy
from harness.metrics.requested import metric_entries
from harness.schema import Count, Positive, Positives, Section, Sha256, Text, Texts
from harness.settings.keys import BEAMS_ONLY, SAMPLING_ONLY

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


class ModelSettings(Section):
    name: Text
    revision: Text | None = None
    sha256: Sha256 | None = None
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    device: str = "auto"
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    kernels: Literal["auto", "torch"] = "auto"
    cuda_graphs: bool = False
    num_gpus: Positive = 1
    max_gpu_memory: str | None = None
    cpu_offloading: bool = False
    max_cpu_memory: str | None = None
    load_8bit: bool = False
    adapters: Texts = ()
    adapter_revisions: Texts = ()
    trust_remote_code: bool = False

    @field_validator("max_gpu_memory", "max_cpu_memory", mode="before")
    @classmethod
    def _has_unit(cls, size: object) -> object:
        if size is not None and not re.fullmatch(r"\d+(\.\d+)?[KMG]i?B", str(size)):
            raise ValueError("write a size with its unit, such as 13GiB or 500MB")
        return size

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.adapter_revisions and len(self.adapter_revisions) != len(self.adapters):
            raise ValueError("model.adapter_revisions needs one entry for each of model.adapters, or none")
        if self.load_8bit and self.max_cpu_memory is not None:
            raise ValueError("8-bit weights cannot stay on disk; drop model.load_8bit or model.max_cpu_memory")
        return self

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError("choose from auto, cpu, cuda, cuda:N and mps")
        return device


class TemplateSettings(Section):
    kind: Literal["auto", "tokenizer", "fastchat", "jinja", "alpaca", "user_assistant", "raw"] = "auto"
    name: Text | None = None
    path: Text | None = None
    sha256: Sha256 | None = None
    system: str | None = None
    kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    date: Text | None = None
    history: Literal["append", "render"] = "append"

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


class SamplingSettings(Section):
    from_checkpoint: bool = False
    temperature: Annotated[float, Field(ge=0)] | Literal["mt_bench"] = 0.0
    top_k: Count = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0  # left unset for `auto`
    max_new_tokens: Positive | None = 256
    min_new_tokens: Count = 0
    max_length: Positive | None = None
    stop: Texts = ()
    num_beams: Positive = 1
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    samples: Positive = 1

    def unread(self) -> tuple[str, ...]:
        """The keys that have no effect under the others."""
        return (*(SAMPLING_ONLY if self.temperature == 0 else ()), *(BEAMS_ONLY if self.num_beams == 1 else ()))

    def for_category(self, category: str | None) -> Self:
        """With a number as its temperature."""
        if self.temperature != MT_BENCH:
            return self
        temperature = MT_BENCH_TEMPERATURES.get((category or "").lower(), MT_BENCH_OTHERWISE)
        return self.model_copy(update={"temperature": temperature})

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


class PromptSettings(Section):
    name: Text | None = None
    url: Text | None = None
    sha256: Sha256 | None = None
    path: Text | None = None
    message: Text | None = None
    input: Text | None = None
    file_type: Literal["auto", "json", "csv", "tsv", "xlsx", "parquet", "yaml", "text"] = "auto"
    encoding: Text | None = None
    sheet: Text | None = None
    field: Text | None = None
    format: Text | None = None
    id_field: Text | None = None
    category_field: Text | None = None
    reference_field: Text | None = None
    recorded: Literal["references", "history"] = "references"
    skip_invalid: bool = False
    categories: Texts = ()
    sample: Positive | None = None
    sample_seed: Count = 0
    limit: Positive | None = None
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


class TaskSettings(Section):
    kind: Literal["generate", "score", "recall"] = "generate"
    max_tokens: Annotated[int, Field(ge=2)] = 4096
    score_from: Positive = 1
    distances: Annotated[Positives, Field(min_length=1)] = (64, 128, 192, 384, 768)
    trials: Positive = 8

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.score_from >= self.max_tokens:
            raise ValueError(f"task.score_from={self.score_from} is not below task.max_tokens={self.max_tokens}")
        if len(set(self.distances)) < len(self.distances):
            raise ValueError("task.distances names a distance twice; task.trials repeats them")
        return self


class RunnerSettings(Section):
    batch_size: Positive | Literal["auto"] = "auto"
    chunk_size: Positive = 256
    stream: bool = False
    verbose: bool = False
    compare: bool = True
    report: bool = True
    on_overflow: Literal["stop", "truncate", "continue"] = "stop"

    @model_validator(mode="after")
    def _streams_one_answer(self) -> Self:
        if self.stream and self.batch_size not in ("auto", 1):
            raise ValueError("runner.stream=true prints one answer at a time; use runner.batch_size=1")
        return self


class Settings(Section):
    model: ModelSettings
    template: TemplateSettings = TemplateSettings()
    sampling: SamplingSettings = SamplingSettings()
    cache: SerializeAsAny[Strategy]
    prompts: PromptSettings = PromptSettings()
    task: TaskSettings = TaskSettings()
    runner: RunnerSettings = RunnerSettings()
    seed: Count = 0
    out: Text | None = None
    metrics: Annotated[tuple[dict[str, JsonValue], ...], BeforeValidator(metric_entries)] = ()
    objective: Texts = ()

    @model_validator(mode="after")
    def _truncates_turns(self) -> Self:
        if self.task.kind != "generate" and self.runner.on_overflow == "truncate":
            raise ValueError(
                f"runner.on_overflow=truncate drops turns, and task={self.task.kind} has none; use stop or continue"
            )
        if self.task.kind == "score" and self.cache.retention().compressor:
            raise ValueError(
                f"cache={self.cache.name} compresses after a prompt, and task=score has none, so it would give "
                "what cache=full gives; leave it out, or use task=generate or recall"
            )
        return self

    def as_tree(self) -> dict[str, Any]:
        """Plain data, laid out as in the YAML files."""
        tree = self.model_dump(mode="json")
        tree["cache"] = {"_target_": self.cache.target(), **tree["cache"]}
        if "repetition_penalty" not in self.sampling.model_fields_set:
            tree["sampling"]["repetition_penalty"] = "auto"
        if self.sampling.from_checkpoint:
            unset = tree["sampling"].keys() - self.sampling.model_fields_set
            tree["sampling"] |= dict.fromkeys(unset, FROM_CHECKPOINT)
        return tree


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """`{"cache": {"budget": 64}}` as `{"cache.budget": 64}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in dotted(value).items()}
        else:
            flat[key] = value
    return flat
