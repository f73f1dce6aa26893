"""Stock transformers in float32, with its default fused attention. Each timing is in seconds."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache


@cache
def _load(name: str) -> tuple[Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    _generate(model, [1] * 64, 4)
    return model, AutoTokenizer.from_pretrained(name)


class Clock:
    """A streamer. Its first call brings the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


@torch.inference_mode()
def _generate(model: Any, ids: Sequence[int], tokens: int, clock: Clock | None = None) -> list[int]:
    inputs = torch.tensor([ids])
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    output = model.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, streamer=clock, **lengths)
    return list(output[0, len(ids) :].tolist())


def greedy(name: str, ids: Sequence[int], tokens: int) -> list[int]:
    return _generate(_load(name)[0], ids, tokens)


def decode(name: str, ids: Sequence[int], tokens: int) -> float:
    """Times each token after the first."""
    clock = Clock()
    _generate(_load(name)[0], ids, tokens, clock)
    return (clock.times[-1] - clock.times[1]) / (tokens - 1)


def converse(name: str, turns: Sequence[str], tokens: int) -> float:
    model, tokenizer = _load(name)
    messages = []
    started = time.perf_counter()
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        messages.append({"role": "assistant", "content": tokenizer.decode(_generate(model, ids, tokens))})
    return time.perf_counter() - started


@torch.inference_mode()
def score(name: str, ids: Sequence[int], budget: int, sinks: int) -> float:
    """Scores a token at a time. It leaves the kept keys as they were rotated, which is less work than a sink does."""
    model = _load(name)[0]
    held = DynamicCache()
    started = time.perf_counter()
    for position, token_id in enumerate(ids[:-1]):
        logits = model(torch.tensor([[token_id]]), position_ids=torch.tensor([[position]]), cache=held).logits
        float(logits[0, -1].log_softmax(0)[ids[position + 1]])
        layers: list[Any] = held.layers if position + 1 >= budget else []
        for layer in layers:
            layer.keys, layer.values = (
                torch.cat([part[:, :, :sinks], part[:, :, sinks + 1 :]], dim=2) for part in (layer.keys, layer.values)
            )
    seconds = time.perf_counter() - started
    assert held.get_seq_length() == budget - 1
    return seconds


@torch.inference_mode()
def score_at_once(name: str, ids: Sequence[int], budget: int, sinks: int) -> float:
    """Computes the losses of `score` in one pass, in memory that grows with the square of the text."""
    model = _load(name)[0]
    inputs = torch.tensor([ids])
    places = torch.arange(len(ids))
    started = time.perf_counter()
    back = places[:, None] - places
    mask = (back >= 0) & ((back < budget - sinks) | (places < sinks))
    float(model(inputs, attention_mask=mask[None, None], labels=inputs, use_cache=False).loss)
    return time.perf_counter() - started
