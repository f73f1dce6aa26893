"""What the paged cache knows of a model's attention layers."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from harness.cache.paged.rotary import Rotary
from harness.cache.strategies.base import UNBOUNDED
from harness.device.transfer import Integers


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
