"""Learns a model's attention layers by running it, and picks the fastest back end that gives its stock results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import UNBOUNDED, Retention
from harness.cache.layers import LayerSpec, Rotary, StateFormat
from harness.cache.paged.attention import (
    AttentionKernel,
    EagerAttention,
    FlashAttention,
    FusedPrefillAttention,
    SdpaAttention,
)
from harness.cache.paged.page_tables import RecurrentStates
from harness.devices import is_out_of_memory
from harness.engine.backends import attention_hook
from harness.engine.backends.base import Backend, Feed, as_input, call_model
from harness.engine.backends.longrope import LongFrequencies, LongRopeBackend
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.stock import StockBackend
from harness.engine.models.checkpoint import PositionScheme
from harness.engine.native import fused_decoder, native_attention
from harness.errors import InputError, first_line

_GPTJ_BASE = 10_000
_LEARNED_SINKS = "s_aux"
# transformers' names for the types of layer. A `hybrid` one has attention beside a recurrent part.
_ATTENDING = ("full_attention", "sliding_attention", "chunked_attention", "hybrid")
_RECURRENT = ("linear_attention", "conv", "hybrid")
_TOKEN_BY_TOKEN = ("mlp", "moe")

_PROBE_TEXT_TOKENS = 12
# The logits' error as a share of their spread. Rounding in 16 bits is large, so there only gross faults show.
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.1, torch.bfloat16: 0.3}
# What a model raises when it is driven in a way that it was not written for.
MISFITS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@torch.inference_mode()
def choose_backend(
    model: PreTrainedModel, sample_ids: Sequence[int], context: int, kernel: str = "auto", native: bool = False
) -> Backend:
    """Tries the back ends on `sample_ids`, which are some tokens of ordinary text.

    `kernel` is the setting `model.attention`, and `native` allows the kernels for float32 on a CPU.
    """
    scheme = PositionScheme.of(model.config)
    context = min(context, scheme.switch or context)
    ids = list(sample_ids[: min(_PROBE_TEXT_TOKENS, context)])
    expected = {len(ids): _stock_logits(model, ids)}  # by the length of the text that they begin
    long = None if scheme.switch is None else LongFrequencies(model, scheme.switch)
    if long and long.modules:
        positions = as_input(model, [*range(len(ids)), long.switch])
        expected[long.switch + 1] = _stock_logits(model, [*ids, ids[-1]], position_ids=positions)[:-1]
    if scheme.alibi:
        reason = "it adds ALiBi biases in its own attention code"
    elif not attention_hook.accepts_our_attention(model):
        reason = "it computes attention in code of its own"
    else:
        with ExitStack() as undo:
            attention_hook.take_over(model, undo)
            try:
                for packed in _packed_backends(model, ids[-1], context, kernel, native, long):
                    if _agrees(packed, ids, expected):
                        undo.pop_all()
                        return packed
                reason = "its logits differ from stock transformers' when the harness holds its keys"
            except MISFITS as error:
                reason = misfit(error)

    for continues_in_chunks in (True, False) if attention_hook.continues_in_chunks(model) else (False,):
        stock = StockBackend(model, reason, continues_in_chunks)
        fallback = LongRopeBackend(stock, stock, long) if long else stock
        try:
            if _agrees(fallback, ids, expected):
                return fallback
        except MISFITS as error:
            misfit(error)
    raise InputError(f"{type(model).__name__} cannot run: its logits change when it is fed a piece at a time.")


def _packed_backends(
    model: PreTrainedModel, token_id: int, context: int, kernel: str, native: bool, long: LongFrequencies | None
) -> Iterator[Backend]:
    """Yields the back ends to try on a model that was taken over, the fastest first."""
    distance = min(context - 1, 61)
    specs, state_bytes = _observe_layers(model, token_id, distance)
    attention_kernel = _attention_kernel(kernel, specs, native)
    decoder = fused_decoder(model) if native else None
    if decoder is not None:
        yield PackedBackend(model, specs, attention_kernel, decoder, state_bytes)
    backend: Backend = PackedBackend(model, specs, attention_kernel, None, state_bytes)
    if long and long.modules:
        with long.forced():
            specs, _ = _observe_layers(model, token_id, distance)
    if long:
        backend = LongRopeBackend(backend, PackedBackend(model, specs, attention_kernel, None, state_bytes), long)
    yield backend


def _attention_kernel(asked: str, specs: Sequence[LayerSpec], native: bool) -> AttentionKernel:
    has_sinks = any(spec.learned_sinks is not None for spec in specs)
    has_chunks = any(spec.is_chunked for spec in specs)
    if asked == "flash_attention_2":
        if has_sinks or has_chunks:
            raise NotImplementedError("FlashAttention 2 serves learned sinks and chunks only in the model's own code")
        return FlashAttention()
    if asked == "eager" or has_sinks or any(spec.softcap is not None for spec in specs):
        return EagerAttention()
    if asked == "sdpa":
        return SdpaAttention()
    return native_attention() if native and not has_chunks else FusedPrefillAttention()


def _observe_layers(model: PreTrainedModel, token_id: int, distance: int) -> tuple[list[LayerSpec], int]:
    """Returns the attention layers, and the bytes of a conversation's state in the recurrent ones.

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
            group=queries.shape[2],
            softcap=options.get("softcap"),
            window=(config.attention_chunk_size if is_chunked else options.get("sliding_window")) or UNBOUNDED,
            rotary=_matching_rotary(layouts(dim), queries, keys, distance),
            is_chunked=is_chunked,
            module=options[attention_hook.MODULE],
            learned_sinks=None if sinks is None else sinks.detach().float().reshape(queries.shape[1:3]).clone(),
        )
        specs.append(spec)
        return values.new_zeros(*queries.shape[:3], values.shape[2])

    tokens = as_input(model, [token_id, token_id, 0, distance]).view(2, 2)
    states: RecurrentStates = {}
    with attention_hook.carrying([(1, states), (1, {})]):
        attention_hook.forward_with(model, observe, tokens, wanted=[0])
    if not specs:
        raise NotImplementedError("it has no attention layers")
    slides = "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
    if slides and all(spec.window == UNBOUNDED for spec in specs):
        raise NotImplementedError("it does not tell its attention layers of its sliding window")
    return specs, sum(tensor.nbytes for state in states.values() for tensor in state)


def _attention_types(model: PreTrainedModel) -> list[str]:
    """The type of each layer that attends, where the config states them. It refuses layers that we cannot run."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
    known = {*_ATTENDING, *_RECURRENT, *_TOKEN_BY_TOKEN}
    if sum(kind in _RECURRENT for kind in layer_types) != len(attention_hook.recurrent_layers(model)):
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
    """The rotation that takes the first token's queries and keys to the second's, if there is one."""
    # Some models scale a query by its position, which moves no key.
    first, second = queries.flatten(1, 2).float()
    second = second * first.norm() / second.norm().clamp(min=torch.finfo(second.dtype).tiny)
    before = torch.cat([first, keys[0].float()])
    after = torch.cat([second, keys[1].float()])
    shifts = (rotary.shift(np.array([distance]), keys.device) for rotary in candidates)
    errors = [float((shift.apply_(before.clone()) - after).norm()) for shift in shifts]
    rounding = max(1e-4, 2 * torch.finfo(keys.dtype).eps) * float(after.norm())
    return candidates[errors.index(min(errors))] if min(errors) <= rounding else None


def _stock_logits(model: PreTrainedModel, ids: list[int], **arguments: Tensor) -> Tensor:
    try:
        return call_model(model, as_input(model, ids), range(len(ids)), use_cache=False, **arguments)[0]
    except (AttributeError, TypeError, ValueError) as error:
        if model.config.get_text_config() is model.config:
            raise
        raise InputError(f"{type(model).__name__} cannot run on text alone: {first_line(error)}") from error


def misfit(error: Exception) -> str:
    """Says why a back end failed. Running out of memory is raised instead, since it must not choose a slower one."""
    if is_out_of_memory(error):
        raise error
    return first_line(error)


def _agrees(backend: Backend, ids: list[int], expected: Mapping[int, Tensor]) -> bool:
    return all(is_close(_in_pieces(backend, ids, length), logits) for length, logits in expected.items())


def _in_pieces(backend: Backend, ids: list[int], text_length: int) -> Tensor:
    """Feeds the text in pieces, behind another conversation in the same batch."""
    other = backend.new_cache(Retention())
    tested = backend.new_cache(Retention())
    pieces = []
    for stop in (len(ids) // 2, len(ids) - 1, len(ids)):
        feeds = [Feed(other, ids[::-1], stop, 0), Feed(tested, ids, stop, stop - tested.length, text_length)]
        pieces.append(backend.forward(feeds)[1])
    return torch.cat(pieces)


def is_close(actual: Tensor, expected: Tensor, strictness: float = 1) -> bool:
    if not torch.equal(actual.isfinite(), expected.isfinite()):
        return False
    # Logits that are not finite are left to the guard, which reports them.
    ours = actual.float().nan_to_num(0.0, 0.0, 0.0)
    stock = expected.float().nan_to_num(0.0, 0.0, 0.0)
    return bool(strictness * (ours - stock).std(-1).norm() <= _TOLERANCE[expected.dtype] * stock.std(-1).norm())
