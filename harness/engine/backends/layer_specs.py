"""Learns a model's attention layers by running it."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import UNBOUNDED
from harness.cache.paged.layers import LayerSpec, StateFormat
from harness.cache.paged.page_tables import RecurrentStates
from harness.cache.paged.rotary import Rotary
from harness.engine.backends.attention_hook import forward_with
from harness.engine.backends.base import as_input
from harness.engine.backends.recurrent_layers import carrying, recurrent_layers, state_bytes

_GPTJ_BASE = 10_000
_LEARNED_SINKS = "s_aux"
# transformers' names for the types of layer. A `hybrid` one has attention beside a recurrent part.
_ATTENDING = ("full_attention", "sliding_attention", "chunked_attention", "hybrid")
_RECURRENT = ("linear_attention", "conv", "hybrid")
_TOKEN_BY_TOKEN = ("mlp", "moe")


def observe_layers(model: PreTrainedModel, token_id: int, distance: int) -> tuple[list[LayerSpec], int]:
    """Gives the attention layers, and the bytes of a conversation's state in the recurrent ones.

    It shows one token at two positions with attention switched off, so that only the rotation tells them apart.
    """
    config = model.config.get_text_config()
    layer_types = _attention_types(model)
    frequencies = [buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    dim = getattr(config, "rotary_dim", None)
    if dim:  # GPT-J keeps a table of sines in place of its frequencies
        frequencies.append(1 / _GPTJ_BASE ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim))
    # Made once and shared between layers, which can then share a step's rotation.
    layouts = cache(lambda dim: list(_rotary_layouts(frequencies, dim)))
    specs = []

    def observe(layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        extra = {name for name, value in options.items() if isinstance(value, Tensor)}
        extra -= {"position_ids", _LEARNED_SINKS}
        if extra:
            raise NotImplementedError(f"its attention takes {min(extra)}")
        dim = keys.shape[-1]
        is_chunked = layer_types[layer : layer + 1] == ["chunked_attention"]
        sinks = options.get(_LEARNED_SINKS)
        spec = LayerSpec(
            states=StateFormat(keys.shape[1], dim, values.shape[2], keys.dtype, keys.device),
            scale=options.get("scaling") or dim**-0.5,
            softcap=options.get("softcap"),
            window=(config.attention_chunk_size if is_chunked else options.get("sliding_window")) or UNBOUNDED,
            rotary=_matching_rotary(layouts(dim), queries, keys, distance),
            is_chunked=is_chunked,
            learned_sinks=None if sinks is None else sinks.detach().float().reshape(queries.shape[1:3]).clone(),
        )
        specs.append(spec)
        return values.new_zeros(*queries.shape[:3], values.shape[2])

    tokens = as_input(model, [token_id, token_id, 0, distance]).view(2, 2)
    states: RecurrentStates = {}
    with carrying([(1, states), (1, {})]):
        forward_with(model, observe, tokens, wanted=[0])
    if not specs:
        raise NotImplementedError("it has no attention layers")
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    if slides and all(spec.window == UNBOUNDED for spec in specs):
        raise NotImplementedError("it does not tell its attention layers of its sliding window")
    return specs, state_bytes(states)


def _attention_types(model: PreTrainedModel) -> list[str]:
    """Gives the type of each layer that attends, where the config states them. It refuses layers that we cannot run."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    known = {*_ATTENDING, *_RECURRENT, *_TOKEN_BY_TOKEN}
    if sum(kind in _RECURRENT for kind in layer_types) != len(recurrent_layers(model)):
        known -= set(_RECURRENT)
    foreign = set(layer_types) - known
    if foreign:
        raise NotImplementedError(f"it has {min(foreign)} layers")
    return [kind for kind in layer_types if kind in _ATTENDING]


def _rotary_layouts(frequencies: Sequence[Tensor], dim: int) -> Iterator[Rotary]:
    yield Rotary.build(torch.empty(0), dim)  # a layer without positions
    for inverse in frequencies:
        spare = dim - 2 * len(inverse)
        for offset in {0, spare} if spare >= 0 else ():
            yield from (Rotary.build(inverse, dim, interleaved, offset) for interleaved in (False, True))


def _matching_rotary(candidates: Sequence[Rotary], queries: Tensor, keys: Tensor, distance: int) -> Rotary | None:
    """Gives the rotation that takes the first token's queries and keys to the second's, if there is one."""
    # Some models scale a query by its position, which moves no key.
    first, second = queries.flatten(1, 2).float()
    second = second * first.norm() / second.norm().clamp(min=torch.finfo(second.dtype).tiny)
    before = torch.cat([first, keys[0].float()])
    after = torch.cat([second, keys[1].float()])
    shifts = (rotary.shift(np.array([distance]), keys.device) for rotary in candidates)
    errors = [float((shift.apply_(before.clone()) - after).norm()) for shift in shifts]
    rounding = max(1e-4, 2 * torch.finfo(keys.dtype).eps) * float(after.norm())
    return candidates[errors.index(min(errors))] if min(errors) <= rounding else None
