"""What the cache knows of a model's attention layers, and how it moves rotated queries and keys to other positions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.cache.constants import UNBOUNDED
from harness.devices import Booleans, Integers, upload
from harness.errors import InputError


@dataclass(frozen=True)
class Shift:
    """A rotation by some positions. One by no positions changes no bit."""

    cos: Tensor
    sin: Tensor
    partner: Tensor

    def apply_(self, states: Tensor) -> Tensor:
        """Rotates the states in place, with one rounding."""
        return torch.addcmul(states * self.cos, states.index_select(-1, self.partner), self.sin, out=states)

    def of_queries_and_keys(self, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates copies of the queries [..., group, dim] and the keys [..., dim]."""
        moved = self.apply_(torch.cat([queries, keys.unsqueeze(-2)], dim=-2))
        return moved[..., :-1, :], moved[..., -1, :]


@dataclass(frozen=True, eq=False)
class Rotary:
    """One layer's rotary embedding: each channel turns in a plane with its partner."""

    frequency: NDArray[np.float64]  # [dim], radians per position; negative for a pair's first channel, 0 if unrotated
    partner: NDArray[np.int64]  # [dim]
    _partner_on: dict[torch.device, Tensor] = field(default_factory=dict)

    @classmethod
    def build(cls, frequencies: Tensor, dim: int, interleaved: bool = False, offset: int = 0) -> Self:
        """Pairs are neighbours if `interleaved`, else half the rotated channels apart. They start at `offset`."""
        pairs = np.arange(len(frequencies))
        first = offset + (2 * pairs if interleaved else pairs)
        second = first + (1 if interleaved else len(frequencies))
        frequency = np.zeros(dim)
        frequency[second] = frequencies.tolist()
        frequency[first] = -frequency[second]
        partner = np.arange(dim)
        partner[first] = second
        partner[second] = first
        return cls(frequency, partner)

    def shift(self, distances: Integers, device: torch.device) -> Shift:
        """`distances` broadcast against all but the last axis of the states that are to be moved."""
        # In float32 the angles would be 0.06 radians off after a million tokens.
        angles = distances[..., None] * self.frequency
        cos, sin = upload(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32), device)
        if device not in self._partner_on:
            self._partner_on[device] = upload(self.partner, device)
        return Shift(cos, sin, self._partner_on[device])


@dataclass(frozen=True)
class StateFormat:
    """The keys and values that a layer makes for one token."""

    heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    device: torch.device

    @property
    def slot_bytes(self) -> int:
        """The size of one head's key and value."""
        return (self.key_dim + self.value_dim) * self.dtype.itemsize


@dataclass(frozen=True)
class LayerSpec:
    """What a model's attention layer does besides a softmax over scaled dot products."""

    states: StateFormat
    scale: float
    softcap: float | None = None
    window: int = UNBOUNDED  # its own sliding window
    rotary: Rotary | None = None  # None where it is not known, which rules out renumbering
    is_chunked: bool = False  # its window does not slide: a query sees only its own block of so many positions
    # [heads, group], in float32. Each is the score of one more key, which draws attention and has no value.
    learned_sinks: Tensor | None = field(default=None, compare=False)
    group: int = 1  # the query heads that share a key-value head
    module: Any = field(default=None, compare=False, repr=False)  # the model's own, for methods that read it

    def reach(self, positions: Any) -> Any:
        """How many of the newest tokens a query sees, for an array or a tensor of the queries' positions."""
        return positions % self.window + 1 if self.is_chunked else self.window

    def require_rotary(self) -> Rotary:
        if self.rotary is None:
            raise InputError(
                "The cache method has to rotate queries, and the layout of this model's rotary embedding is not known. "
                "Use another method."
            )
        return self.rotary

    def unrotate(self, queries: Tensor, stop: int) -> Tensor:
        """Turns a copy of the queries [..., tokens, dim], whose positions end before `stop`, back to position 0."""
        shift = self.require_rotary().shift(-np.arange(stop - queries.shape[-2], stop), queries.device)
        return shift.apply_(queries.to(torch.float32, memory_format=torch.contiguous_format, copy=True))

    def scores(self, queries: Tensor, keys: Tensor) -> Tensor:
        """[rows, heads, queries, keys] in float32: some models' scores share an offset that would use up 16 bits."""
        if keys.is_cuda and keys.dtype != torch.float32:
            flat = torch.bmm(queries.flatten(0, 1), keys.flatten(0, 1).mT, out_dtype=torch.float32)
            scores = flat.view(*queries.shape[:3], -1)
        else:
            scores = queries.float() @ keys.float().mT
        if self.softcap is None:
            return scores.mul_(self.scale)
        return scores.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)

    def softmax(self, scores: Tensor) -> Tensor:
        """Turns scores [rows, heads, group, ..., keys] into attention weights."""
        if self.learned_sinks is None:
            return scores.softmax(dim=-1)
        sinks = self.learned_sinks.view(*self.learned_sinks.shape, *[1] * (scores.ndim - 3))
        return (scores - torch.logaddexp(scores.logsumexp(dim=-1, keepdim=True), sinks)).exp_()


@dataclass(frozen=True, eq=False)
class LayerGroup:
    """Layers whose keys and values have one format and device, so that their bookkeeping is done at once."""

    numbers: tuple[int, ...]  # in the model
    specs: tuple[LayerSpec, ...]

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def states(self) -> StateFormat:
        return self.specs[0].states

    @cached_property
    def windows(self) -> Integers:
        return np.array([spec.window for spec in self.specs])

    def reaches(self, positions: Integers) -> Integers:
        """Each layer's `reach` for queries at the positions [rows], as [layers, rows]."""
        windows = self.windows[:, None]
        reaches: Integers = np.where(self._is_chunked[:, None], positions % windows + 1, windows)
        return reaches

    @cached_property
    def _is_chunked(self) -> Booleans:
        return np.array([spec.is_chunked for spec in self.specs])

    @cached_property
    def rotates_alike(self) -> bool:
        return len({spec.rotary for spec in self.specs}) == 1

    @cached_property
    def rotaries(self) -> tuple[Rotary, ...]:
        return tuple(dict.fromkeys(spec.rotary for spec in self.specs if spec.rotary is not None))


def group_layers(specs: Sequence[LayerSpec]) -> list[LayerGroup]:
    """Groups the layers that can share a pool. Most models on one device have a single group."""
    by_format = defaultdict(list)
    for number, spec in enumerate(specs):
        by_format[spec.states].append(number)
    return [LayerGroup(tuple(numbers), tuple(specs[n] for n in numbers)) for numbers in by_format.values()]
