"""One conversation's cache."""

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from harness.cache.layer import LayerSpec, LayerStore
from harness.cache.ring import Ring
from harness.cache.span import Span
from harness.cache.strategies import UNBOUNDED, Retention


class Cache(ABC):
    """What the engine knows of a cache, however it is stored."""

    takes_chunks = True  # of a prompt

    def __init__(self, retention: Retention, window: int = UNBOUNDED) -> None:
        """`window` is the furthest that any of the model's layers looks back."""
        self.retention = retention
        self._widest = Ring(retention, window)
        self.length = 0  # tokens of the stream that have been fed
        # Tokens from here on may turn out to begin a stop string, and be taken back.
        self.rewindable_from = UNBOUNDED
        self.prompts: Sequence[range] = ()  # what each turn so far added to the stream before its answer

    @property
    def tokens(self) -> int:
        """The most that a layer has held in this turn."""
        return min(self.length, self._widest.capacity)

    @property
    def evicted(self) -> int:
        """Tokens that the full cache would hold and this one does not."""
        return max(0, min(self.length - self._widest.sinks, self._widest.window) - self._widest.recent)

    @property
    def peak_bytes(self) -> int:
        """In this turn."""
        return self.bytes_at(self.length)

    def held_shares(self) -> Tensor:
        """[length]: the share of the heads that hold each token, in the layers that look furthest back."""
        return torch.zeros(self.length).index_fill_(0, self._widest.positions(self.length), 1.0)

    @abstractmethod
    def bytes_at(self, length: int) -> int:
        """The size of the keys and values held once `length` tokens were fed."""

    def open_turn(self, context_tokens: int) -> None:
        """An answer is to follow that many tokens of the stream."""
        self.rewindable_from = UNBOUNDED

    def rewind(self, length: int) -> None:
        """Forgets the tokens from `length` on. Whatever it forgets beyond those is fed again."""
        self.length = min(self.length, length)

    def copy_from(self, other: Self) -> None:
        """Takes a copy of what `other` holds, as if this cache had been fed the same tokens."""
        self.length = other.length

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.copy_from(self)
        return twin


class AttendedCache(Cache):
    """A cache that does a model's attention for it."""

    def __init__(self, specs: Sequence[LayerSpec], retention: Retention) -> None:
        super().__init__(retention, max((spec.window for spec in specs), default=UNBOUNDED))
        self._specs = specs

    def advance(self, count: int) -> Span:
        span = Span(self.length, self.length + count, self.retention, self.rewindable_from)
        self.length = span.stop
        return span

    @abstractmethod
    def attend(self, layer: int, span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes the span's tokens in the shapes of a `LayerStore`, and gives their attention output."""


class SlotCache(AttendedCache):
    """Keys and values in a `LayerStore` for each layer."""

    def __init__(self, specs: Sequence[LayerSpec], retention: Retention) -> None:
        super().__init__(specs, retention)
        self._layers: list[LayerStore] = []
        self._slot_bytes = Counter[int]()  # of the layers together that have each capacity

    def attend(self, layer: int, span: Span, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if layer == len(self._layers):
            self._layers.append(LayerStore(self._specs[layer], self.retention, keys, values))
            self._slot_bytes[self._layers[layer].ring.capacity] += self._layers[layer].slot_bytes
        return self._layers[layer].attend(span, queries, keys, values)

    def open_slot(self, layer: int, span: Span) -> tuple[int, ...]:
        return self._layers[layer].open_slot(span)

    def bytes_at(self, length: int) -> int:
        return sum(size * min(length, capacity) for capacity, size in self._slot_bytes.items())

    def rewind(self, length: int) -> None:
        if length < min(self.length, self.rewindable_from):
            raise ValueError(f"cannot rewind to {length}: evicted tokens are kept from {self.rewindable_from} on")
        for layer in self._layers:
            layer.rewind(length)
        super().rewind(length)

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        self._layers = [layer.copy(other.length) for layer in other._layers]
        self._slot_bytes = other._slot_bytes.copy()
