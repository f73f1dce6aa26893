"""Learns a model's attention layers by running it, and picks the back end that gives its stock results."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import UNBOUNDED, Retention
from harness.cache.layer import LayerSpec
from harness.cache.rotary import Rotary
from harness.engine import attention
from harness.engine.backend import Backend, Feed, call_model
from harness.engine.fit import FLASH_TAKES_NO_MASK
from harness.engine.fused import FusedDecoder, can_fuse
from harness.engine.packed import PackedBackend
from harness.engine.positions import PositionScheme
from harness.engine.stock import StockBackend
from harness.errors import InputError, first_line

_PROBE_TEXT_TOKENS = 12
_GPTJ_BASE = 10_000
# The logits' error as a share of their spread. Rounding in 16 bits is large, so there only gross faults show.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}
# What a model raises when it is driven in a way that it was not written for.
_MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@torch.inference_mode()
def choose_backend(
    model: PreTrainedModel, sample_ids: Sequence[int], context: int, kernel: str = "auto", native: bool = False
) -> Backend:
    """`sample_ids` are some tokens of ordinary text. `kernel` is the setting that the model was loaded with.

    `native` allows the kernels for float32 on a CPU.
    """
    ids = list(sample_ids[: min(_PROBE_TEXT_TOKENS, context)])
    expected = call_model(model, ids, range(len(ids)), use_cache=False)[0]
    reason = "it computes attention in code of its own"
    if kernel == "flash_attention_2":
        reason = FLASH_TAKES_NO_MASK
    elif PositionScheme.of(model.config).alibi:
        reason = "it adds ALiBi biases in its own attention code"
    elif attention.accepts_our_attention(model):
        stock = attention.stock_implementation(model)
        model.set_attn_implementation(attention.IMPLEMENTATION)
        try:
            specs = _layer_specs(model, ids[-1], distance=min(context - 1, 61))
            specs = [replace(spec, eager=kernel == "eager") for spec in specs]
            for decoder in [FusedDecoder(model), None] if can_fuse(model) else [None]:
                packed = PackedBackend(model, specs, native and kernel == "auto", decoder)
                if _agrees(packed, ids, expected):
                    return packed
            reason = "its logits differ from stock transformers' when the harness holds its keys"
        except _MISFITS as error:
            reason = first_line(error)
        model.set_attn_implementation(stock)

    for continues_in_chunks in (True, False):
        fallback = StockBackend(model, reason, continues_in_chunks)
        with suppress(*_MISFITS):
            if _agrees(fallback, ids, expected):
                return fallback
    raise InputError(f"{type(model).__name__} cannot run: its logits change when it is fed a piece at a time.")


def _agrees(backend: Backend, ids: list[int], expected: Tensor) -> bool:
    """Feeds the text in pieces, behind another conversation in the same batch."""
    other, own = backend.new_cache(Retention()), backend.new_cache(Retention())
    pieces = []
    for stop in (len(ids) // 2, len(ids) - 1, len(ids)):
        feeds = [Feed(other, ids[::-1], stop, 0), Feed(own, ids, stop, stop - own.length)]
        pieces.append(backend.forward(feeds)[1])
    ours, stock = (logits.float() for logits in (torch.cat(pieces), expected))
    if not torch.equal(ours.isfinite(), stock.isfinite()):
        return False
    # Logits that are not finite are left to the guard, which reports them.
    ours, stock = (logits.nan_to_num(0.0, 0.0, 0.0) for logits in (ours, stock))
    return bool((ours - stock).std(-1).norm() <= _TOLERANCE[expected.dtype] * stock.std(-1).norm())


def _layer_specs(model: PreTrainedModel, token_id: int, distance: int) -> list[LayerSpec]:
    """Shows one token at two positions with attention switched off, so that only the rotation tells them apart."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or []
    if foreign := set(layer_types) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {min(foreign)} layers")
    frequencies = [buffer for name, buffer in model.named_buffers() if name.endswith("inv_freq")]
    if dim := getattr(config, "rotary_dim", None):  # GPT-J keeps a table of sines in place of its frequencies
        frequencies.append(1 / _GPTJ_BASE ** (torch.arange(0, dim, 2) / dim))
    # Made once and shared between layers, which can then share a step's rotation.
    layouts = cache(lambda dim: list(_rotary_layouts(frequencies, dim)))
    specs = []

    def observe(layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        if extra := [name for name, value in options.items() if isinstance(value, Tensor) and name != "position_ids"]:
            raise NotImplementedError(f"its attention takes {extra[0]}")
        dim = keys.shape[-1]
        rotary = _matching_rotary(layouts(dim), torch.cat([queries, keys]), distance)
        window = options.get("sliding_window") or UNBOUNDED
        specs.append(LayerSpec(options.get("scaling") or dim**-0.5, options.get("softcap"), window, rotary))
        return values.new_zeros(len(queries), *values.shape[1:])

    attention.forward_with(model, observe, [token_id, token_id], [0, distance], wanted=[0])
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    if slides and all(spec.window == UNBOUNDED for spec in specs):
        raise NotImplementedError("it does not tell its attention layers of its sliding window")
    return specs


def _rotary_layouts(frequencies: Sequence[Tensor], dim: int) -> Iterator[Rotary]:
    yield Rotary.build(torch.empty(0), dim)  # a layer without positions
    for inverse in frequencies:
        spare = dim - 2 * len(inverse)
        for offset in {0, spare} if spare >= 0 else ():
            yield from (Rotary.build(inverse, dim, interleaved, offset) for interleaved in (False, True))


def _matching_rotary(candidates: Sequence[Rotary], states: Tensor, distance: int) -> Rotary | None:
    """The rotation that takes `states` [heads, 2, dim] from the first position to the second, if there is one."""
    before, after = states.float().split(1, dim=1)
    errors = [float((rotary.shift(torch.tensor([distance]), before)(before) - after).norm()) for rotary in candidates]
    rounding = max(1e-4, 2 * torch.finfo(states.dtype).eps) * float(after.norm())
    return candidates[errors.index(min(errors))] if min(errors) <= rounding else None
