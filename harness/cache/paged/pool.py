"""How keys and values lie in pages, as the model made them or quantised.

Codes are whole numbers packed into bytes, with a lowest value and a step for each group, as in KIVI (arXiv 2402.02750).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import GROUP
from harness.cache.layers import LayerGroup
from harness.cache.paged.allocator import SCRATCH_PAGE, Field, PagePool
from harness.cache.paged.device_table import DeviceTable
from harness.devices import Integers

SCALE_DTYPE = torch.float16
_LARGEST = torch.finfo(SCALE_DTYPE).max

# In slots. The open group of a quantised cache is one page.
PAGE = GROUP
SCRATCH_SLOT = SCRATCH_PAGE * PAGE
KEYS = "keys"
VALUES = "values"
POSITIONS = "positions"
KEY_SCALES = "key_scales"
VALUE_SCALES = "value_scales"
KEY_SCALE_PAGES = "key_scale_pages"


@dataclass(frozen=True)
class Addresses:
    """Where the tokens of a batch lie, on the device."""

    table: Tensor  # [layers, rows, heads, pages]
    widths: tuple[int, ...]  # the pages that each layer reads
    open_pages: Tensor | None = None  # [layers, rows, heads], where the cache is quantised
    open_from: Tensor | None = None  # [rows, 1, 1], the position at which the open group begins
    lines: Tensor | None = None  # [rows], the batch's rows in a `table` that has others too

    def pages(self, layer: int) -> Tensor:
        table = self.table[layer, :, :, : self.widths[layer]]
        return (table if self.lines is None else table.index_select(0, self.lines)).flatten()


@dataclass(frozen=True)
class Contents:
    """A copy of what one layer holds for a batch, in the order of its slots."""

    keys: Tensor  # [rows, heads, slots, dim]
    values: Tensor
    positions: Tensor  # [rows, heads, slots]; -1 in an empty slot


class KVPool:
    """The keys and values of one group of layers, for all the conversations that store them alike.

    Every token has a place in `slots`, with its position and statistics. In a quantised cache that place gets codes
    when the token's group closes. Until then its key and value wait in `exact`, at `position % GROUP`.
    """

    def __init__(self, layers: LayerGroup, bits: int | None, statistics: Sequence[str]) -> None:
        self.layers = layers
        self.bits = bits
        self.statistics = statistics
        states = layers.states
        self.device = states.device
        exact = {KEYS: Field(states.dtype, (states.key_dim,)), VALUES: Field(states.dtype, (states.value_dim,))}
        metadata = {POSITIONS: Field(torch.int32, empty=-1), **dict.fromkeys(statistics, Field(torch.float32))}
        key_scales = Field(SCALE_DTYPE, (2, states.key_dim))
        stored = exact
        if bits:
            metadata[KEY_SCALE_PAGES] = Field(torch.int32)
            stored = {
                KEYS: Field(torch.uint8, (states.key_dim * bits // 8,)),
                VALUES: Field(torch.uint8, (states.value_dim * bits // 8,)),
                VALUE_SCALES: Field(SCALE_DTYPE, (2, value_groups(states.value_dim))),
            }
        self.stored_slot_bytes = sum(field.nbytes for field in stored.values())
        self.slots = PagePool(len(layers), PAGE, self.device, stored, metadata)
        self.exact = PagePool(len(layers), PAGE, self.device, exact, {}) if bits else self.slots
        self.scales = PagePool(len(layers), 1, self.device, {KEY_SCALES: key_scales} if bits else {}, {})
        self.table = DeviceTable(len(layers), states.heads, self.device)

    @property
    def page_pools(self) -> tuple[PagePool, ...]:
        return (self.slots, self.exact, self.scales) if self.bits else (self.slots,)

    @property
    def version(self) -> tuple[int, ...]:
        """Changes whenever one of its tensors moves."""
        return self.table.tensor.numel(), *(pool.version for pool in self.page_pools)

    def pages_needed(self, held: Integers) -> dict[PagePool, Integers]:
        """Each layer's pages in each pool, for a conversation whose heads hold so many tokens [layers, heads]."""
        pages = pages_for(held)
        # A ring's tokens lie in one more group than they have pages, and a group closes before the oldest goes.
        by_head = (pages, np.ones_like(pages), pages + 2)
        return {pool: counts.sum(axis=1) for pool, counts in zip(self.page_pools, by_head, strict=False)}

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Stores [..., dim] in those slots of `exact`."""
        for name, states in ((KEYS, keys), (VALUES, values)):
            self.exact.states[name][layer].flatten(0, 1).index_copy_(0, slots, states.flatten(0, -2))

    def read(self, layer: int, addresses: Addresses) -> Contents:
        """Reads keys and values in the model's dtype, or in float32 where the cache is quantised."""
        pages = addresses.pages(layer)
        shape = (-1, self.layers.states.heads, addresses.widths[layer] * PAGE)
        stored = {
            name: tensors[layer].index_select(0, pages).view(*shape, *tensors[layer].shape[2:])
            for name, tensors in self.slots.states.items()
        }
        positions = self.read_metadata(POSITIONS, layer, pages).view(shape)
        if not self.bits:
            return Contents(stored[KEYS], stored[VALUES], positions)

        scale_pages = self.read_metadata(KEY_SCALE_PAGES, layer, pages).flatten()
        key_scales = self.scales.states[KEY_SCALES][layer].index_select(0, scale_pages)
        keys = dequantise_keys(stored[KEYS], key_scales.view(*positions.shape, 2, -1), self.bits)
        values = dequantise_values(stored[VALUES], stored[VALUE_SCALES], self.bits)
        return self._with_open_group(layer, addresses, Contents(keys, values, positions))

    def read_metadata(self, name: str, layer: int, pages: Tensor) -> Tensor:
        return self.slots.metadata[name][layer].index_select(0, pages)

    def _with_open_group(self, layer: int, addresses: Addresses, closed: Contents) -> Contents:
        assert addresses.open_pages is not None
        assert addresses.open_from is not None
        offsets = closed.positions - addresses.open_from
        is_open = (offsets >= 0)[..., None]
        slots = torch.add(offsets.clamp(min=0), addresses.open_pages[layer, :, :, None], alpha=PAGE).flatten()

        def merged(name: str, states: Tensor) -> Tensor:
            exact = self.exact.states[name][layer].flatten(0, 1).index_select(0, slots)
            return torch.where(is_open, exact.view(states.shape), states)

        return Contents(merged(KEYS, closed.keys), merged(VALUES, closed.values), closed.positions)


def pages_for(slots: Integers) -> Integers:
    return (slots + PAGE - 1) // PAGE


def slots_in_pool(table: Tensor, slots: Tensor) -> Tensor:
    """Turns the numbers [..., count] of a head's own slots into those of the pool, by its table [..., pages]."""
    return torch.add(slots % PAGE, table.gather(-1, slots // PAGE), alpha=PAGE)


def value_groups(dim: int) -> int:
    return 1 if dim % GROUP else dim // GROUP


def quantise_keys(keys: Tensor, is_held: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Turns [..., tokens, dim] to codes and to scales [..., 2, dim], which only the held [..., tokens] keys set."""
    keys = keys.float()
    is_evicted = ~is_held[..., None]
    lowest = keys.masked_fill(is_evicted, math.inf).amin(dim=-2, keepdim=True)
    highest = keys.masked_fill(is_evicted, -math.inf).amax(dim=-2, keepdim=True)
    scales = _scales(lowest, highest, bits)
    return _pack(_codes(keys, *scales, bits), bits), torch.cat(scales, dim=-2)


def quantise_values(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Turns [..., dim] to codes and to scales [..., 2, value_groups]."""
    parts = values.float().unflatten(-1, (value_groups(values.shape[-1]), -1))
    scales = _scales(parts.amin(dim=-1, keepdim=True), parts.amax(dim=-1, keepdim=True), bits)
    return _pack(_codes(parts, *scales, bits).flatten(-2), bits), torch.cat(scales, dim=-1).mT


def dequantise_keys(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Turns codes back into float32 keys. Each key comes with the scales [..., 2, dim] of its group."""
    lowest, step = scales.unbind(dim=-2)
    return torch.addcmul(lowest, _unpack(codes, bits), step)


def dequantise_values(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    lowest, step = scales[..., None].unbind(dim=-3)
    parts = _unpack(codes, bits).unflatten(-1, (scales.shape[-1], -1))
    return torch.addcmul(lowest, parts, step).flatten(-2)


def _scales(lowest: Tensor, highest: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The lowest value and the step, as they are stored."""
    step = (highest - lowest) / (2**bits - 1)
    return lowest.clamp(-_LARGEST, _LARGEST).to(SCALE_DTYPE), step.clamp(0, _LARGEST).to(SCALE_DTYPE)


def _codes(values: Tensor, lowest: Tensor, step: Tensor, bits: int) -> Tensor:
    return (values - lowest.float()).div_(step.float()).nan_to_num_(0.0).round_().clamp_(0, 2**bits - 1).to(torch.uint8)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Packs [..., dim] to [..., dim * bits / 8]. The channels of one byte lie a half or a quarter of a head apart."""
    packed, *others = codes.chunk(8 // bits, dim=-1)
    for number, part in enumerate(others, start=1):
        packed = packed | part << number * bits
    return packed


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed.float()
    middle = [packed >> shift & 2**bits - 1 for shift in range(bits, 8 - bits, bits)]
    return torch.cat([packed & 2**bits - 1, *middle, packed >> 8 - bits], dim=-1).float()
