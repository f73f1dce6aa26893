"""One layer's keys and values for one conversation, and attention over them.

Under `positions=cache` the model rotates each token to its place in the cache, which stops at `budget - 1`.
The layer moves the token on to its place in the stream, once. Among the newest tokens, distances in the stream
equal distances in the cache, so only the sinks need other treatment.
"""

import copy
import math
import mmap
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from harness.cache.ring import Ring
from harness.cache.rotary import Rotary
from harness.cache.span import Span
from harness.cache.strategies import UNBOUNDED, Retention

# Growing by blocks keeps both the copying and the unused slots small.
_GROWTH = 256


@dataclass(frozen=True)
class LayerSpec:
    """What a model's attention layer does besides a softmax over scaled dot products."""

    scale: float
    softcap: float | None = None
    window: int = UNBOUNDED
    rotary: Rotary | None = None  # None where it is not known, which rules out renumbering
    eager: bool = False  # plain products and a softmax, in place of torch's fused kernel

    @property
    def is_fused(self) -> bool:
        return not self.eager and self.softcap is None

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        scores, cap = (queries * self.scale) @ keys.mT, self.softcap
        return scores if cap is None else torch.tanh(scores / cap) * cap


class LayerStore:
    """Queries are [kv_heads, group, tokens, dim]; keys and values are [kv_heads, 1, tokens or slots, dim]."""

    def __init__(self, spec: LayerSpec, retention: Retention, keys: Tensor, values: Tensor) -> None:
        self._spec = spec
        self.ring = Ring(retention, spec.window)
        self._capacity, self._sinks = self.ring.capacity, self.ring.sinks
        self._keys, self._values = _empty_slots(keys, 0), _empty_slots(values, 0)
        self._slots = 0
        self.slot_bytes = keys[:, :, 0].nbytes + values[:, :, 0].nbytes
        # The sinks as the model made them. Their slots hold a copy moved from these, so no error builds up.
        self._sink_keys: Tensor | None = None
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}  # by the position that took the slot

    def attend(self, span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Stores the span's keys and values, and returns its attention output [kv_heads, group, tokens, dim]."""
        self._reserve(min(span.stop, self._capacity))
        if len(span) == 1:
            return self._attend_token(span, queries, keys, values)
        return self._attend_chunk(span, queries, keys, values)

    @torch.inference_mode()
    def rewind(self, length: int) -> None:
        """Puts back what the tokens from `length` on evicted."""
        for position in sorted(self._overwritten, reverse=True):
            if position >= length:
                self._write(self.ring.slot(position), *self._overwritten[position])
        self._overwritten.clear()
        self._restore_sinks()

    def copy(self, length: int) -> Self:
        """A store of its own with the same `length` tokens."""
        twin, slots = copy.copy(self), self._slots
        twin._keys, twin._values = _empty_slots(self._keys, slots), _empty_slots(self._values, slots)
        twin._write(0, self._keys[:, :, :length], self._values[:, :, :length])
        twin._overwritten = dict(self._overwritten)
        return twin

    def open_slot(self, span: Span) -> tuple[int, ...]:
        """Makes room for one token, for a kernel that stores it and attends.

        Gives the addresses of the keys and values, their slots, the token's slot, the range that it sees, and the
        address and number of the sinks as the model made them.
        """
        filled = min(span.stop, self._capacity)
        if filled > self._slots:
            self._reserve(filled)
        slot = self._vacate(span)
        sinks = (0, 0) if self._sink_keys is None else (self._sink_keys.data_ptr(), self._sinks)
        first = self.ring.hidden_sinks(span.start) if self._spec.window < UNBOUNDED else 0
        return self._keys.data_ptr(), self._values.data_ptr(), self._slots, slot, first, filled, *sinks

    def _vacate(self, span: Span) -> int:
        """The slot of a span's one token. What may be needed again is put aside."""
        position, slot = span.start, self.ring.slot(span.start)
        if position < span.rewindable_from:
            self._overwritten.clear()
        elif position >= self._capacity:
            self._overwritten[position] = (self._keys[:, :, slot, None].clone(), self._values[:, :, slot, None].clone())
        if span.renumbered and self._sinks and self._sink_keys is None:
            self._sink_keys = self._keys[:, :, : self._sinks].clone(memory_format=torch.contiguous_format)
        return slot

    def _attend_token(self, span: Span, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        position, slot = span.start, self._vacate(span)
        if span.renumbered:
            assert self._spec.rotary is not None
            shift = span.to_stream(self._spec.rotary, key)
            query, key = shift(query), shift(key)
            if self._sink_keys is not None:
                self._keys[:, :, : self._sinks] = shift(self._sink_keys)
        self._write(slot, key, value)

        seen = slice(self.ring.hidden_sinks(position), min(span.stop, self._capacity))
        # A group's heads stand in for tokens, so that their shared keys are read once.
        output = self._attention(query.transpose(1, 2), self._keys[:, :, seen], self._values[:, :, seen], None)
        return output.transpose(1, 2)

    def _attend_chunk(self, span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        mask = span.mask(self.ring, queries)
        if span.stop <= self._capacity:
            self._write(span.start, keys, values)
            return self._attention(queries, self._keys[:, :, : span.stop], self._values[:, :, : span.stop], mask)

        self._restore_sinks()
        shown_queries = queries
        if span.renumbered:
            assert self._spec.rotary is not None
            shift = span.to_stream(self._spec.rotary, keys)
            queries, keys = shift(queries), shift(keys)
        filled = min(span.start, self._capacity)
        all_keys = torch.cat([self._keys[:, :, :filled], keys], dim=2)
        all_values = torch.cat([self._values[:, :, :filled], values], dim=2)
        self._write_survivors(span, keys, values)

        if not (span.renumbered and self._sinks):
            return self._attention(queries, all_keys, all_values, mask)
        # Each query stands at its own distance from the sinks, so their scores enter through the mask.
        # That needs float32, in which the kernel keeps its own scores.
        all_keys, mask = all_keys.float(), mask.float().repeat(*queries.shape[:2], 1, 1)
        mask[..., : self._sinks] += self._spec.scores(shown_queries.float(), all_keys[:, :, : self._sinks])
        all_keys[:, :, : self._sinks] = 0
        return self._attention(queries.float(), all_keys, all_values.float(), mask).to(queries.dtype)

    def _attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        if not self._spec.is_fused:
            scores = self._spec.scores(queries, keys)
            weights = (scores if mask is None else scores + mask).softmax(-1, dtype=torch.float32)
            return weights.to(values.dtype) @ values
        if (group := queries.shape[1]) > 1:
            keys, values = keys.expand(-1, group, -1, -1), values.expand(-1, group, -1, -1)
        return scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=self._spec.scale)

    def _write(self, slot: int, keys: Tensor, values: Tensor) -> None:
        slots = slice(slot, slot + keys.shape[2])
        self._keys[:, :, slots], self._values[:, :, slots] = keys, values

    def _write_survivors(self, span: Span, keys: Tensor, values: Tensor) -> None:
        """Stores those of a chunk's tokens that the chunk's own end does not evict."""
        position = span.start
        while position < span.stop:
            if position >= self._sinks:
                position = max(position, span.stop - self.ring.recent)
            slot = self.ring.slot(position)
            count = min(span.stop - position, (self._sinks if slot < self._sinks else self._capacity) - slot)
            tokens = slice(position - span.start, position - span.start + count)
            self._write(slot, keys[:, :, tokens], values[:, :, tokens])
            position += count

    def _restore_sinks(self) -> None:
        if self._sink_keys is not None:
            self._keys[:, :, : self._sinks] = self._sink_keys
            self._sink_keys = None

    def _reserve(self, slots: int) -> None:
        if slots > self._slots:
            self._slots = size = min(-(-slots // _GROWTH) * _GROWTH, self._capacity)
            keys, values = self._keys, self._values
            self._keys, self._values = _empty_slots(keys, size), _empty_slots(values, size)
            self._write(0, keys, values)


def _empty_slots(like: Tensor, slots: int) -> Tensor:
    shape = (len(like), 1, slots, like.shape[3])
    if like.device.type != "cpu" or not slots:
        return like.new_empty(shape)
    # Pages of its own. In the heap, a growing cache leaves holes that swell resident memory by luck.
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
