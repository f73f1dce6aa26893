"""The names that the StreamingLLM demo, FastChat and LLaMA-Factory give our keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# This is no key of `Settings`. Merging turns it into a temperature, which depends on what earlier sources have set.
DO_SAMPLE = "sampling.do_sample"


def _unchanged(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class OtherName:
    key: str
    convert: Callable[[Any], Any] = _unchanged
    is_switch: bool = False  # it is true or false, and as a flag it needs no value


def _if_text(convert: Callable[[str], Any]) -> Callable[[Any], Any]:
    """Leaves any other value for the key's own check to accept or refuse."""
    return lambda value: convert(value) if isinstance(value, str) else value


def _top_k(value: Any) -> Any:
    return 0 if value == -1 else value  # FastChat turns it off with -1


OTHER_NAMES = {
    "model_name_or_path": OtherName("model.name"),
    "model_path": OtherName("model.name"),
    "revision": OtherName("model.revision"),
    "device": OtherName("model.device"),
    "num_gpus": OtherName("model.num_gpus"),
    "max_gpu_memory": OtherName("model.max_gpu_memory", _if_text(lambda size: re.sub("ib$", "iB", size))),
    "load_8bit": OtherName("model.load_8bit", is_switch=True),
    "load_4bit": OtherName("model.load_4bit", is_switch=True),
    "cpu_offloading": OtherName("model.cpu_offloading", is_switch=True),
    "checkpoint_dir": OtherName("model.adapters", _if_text(lambda text: [part.strip() for part in text.split(",")])),
    "temperature": OtherName("sampling.temperature"),
    "top_p": OtherName("sampling.top_p"),
    "p": OtherName("sampling.top_p"),
    "top_k": OtherName("sampling.top_k", _top_k),
    "k": OtherName("sampling.top_k", _top_k),
    "repetition_penalty": OtherName("sampling.repetition_penalty"),
    "max_new_tokens": OtherName("sampling.max_new_tokens"),
    "length": OtherName("sampling.max_new_tokens"),
    "max_length": OtherName("sampling.max_length"),
    "num_beams": OtherName("sampling.num_beams"),
    "do_sample": OtherName(DO_SAMPLE, is_switch=True),
    "sink_cache": OtherName("cache", lambda is_on: "sink" if is_on else "full", is_switch=True),
    "window_length": OtherName("cache.budget"),
    "num_sink_tokens": OtherName("cache.sinks"),
    "message": OtherName("prompts.message"),
    "system_prompt": OtherName("template.system"),
    "debug": OtherName("runner.verbose", is_switch=True),
    "data_root": OtherName("prompts.path", _if_text(lambda folder: str(Path(folder, "mt_bench.jsonl")))),
}


def other_name(name: str) -> OtherName | None:
    return OTHER_NAMES.get(name.replace("-", "_"))


def our_key(name: str) -> str:
    other = other_name(name)
    return name if other is None else other.key
