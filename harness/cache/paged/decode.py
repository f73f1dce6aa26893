"""Plans a pass for the rows that feed one token: each head's slot is chosen, for all layers at once, before it runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.cache.held import HeldBatch
from harness.cache.paged.batch import Batch
from harness.cache.paged.eviction import NEVER, choose_victims
from harness.cache.paged.layers import Rotary, Shift
from harness.cache.paged.pool import PAGE, POSITIONS, SCRATCH_SLOT, Addresses, KVPool, pages_for, slots_in_pool
from harness.devices import Integers
from harness.files.user_code import is_user_code


@dataclass(frozen=True, eq=False)
class DecodePlan:
    """All that the layers need. Two plans with one `shape` differ only in the values of their `tensors`."""

    pool: KVPool
    addresses: Addresses
    held: Integers  # [layers, rows, heads], the new token included. Only the CPU kernels read it
    write_slots: Tensor  # [layers, rows * heads], in the pool's `exact`
    positions: Tensor  # [rows, 1, 1], of the queries
    last_positions: Tensor  # [rows, 1, 1], the highest that the model is shown
    shifts: dict[Rotary, Shift]
    sinks: int
    is_observed: bool

    @property
    def shape(self) -> tuple[object, ...]:
        addresses = self.addresses
        return addresses.table.shape, addresses.widths, bool(self.shifts), self.sinks, self.is_observed

    def tensors(self) -> Iterator[Tensor]:
        yield from (self.addresses.table, self.write_slots, self.positions, self.last_positions)
        yield from (tensor for tensor in (self.addresses.open_pages, self.addresses.open_from) if tensor is not None)
        for shift in self.shifts.values():
            yield from (shift.cos, shift.sin)


def round_up(counts: Integers) -> Integers:
    """Rounds a size up to one of four sizes in each doubling, so that steps have few shapes."""
    steps = 1 << np.maximum(np.frexp(counts)[1].astype(int) - 3, 0)
    rounded: Integers = -(-counts // steps) * steps
    return rounded


def plan_decode(batch: Batch, rows: int) -> DecodePlan:
    """Plans a decode step for a batch.

    Any rows beyond the batch's own are padding: they see nothing, and write to the scratch page.
    """
    addresses = batch.addresses(round_up(pages_for(batch.held_after.max(axis=(1, 2)))), rows)
    layers, real_rows, heads = batch.held.shape
    positions = np.zeros((2, rows), np.int32)
    positions[:, :real_rows] = batch.starts, np.minimum(batch.last_positions, NEVER)
    query_positions, last_positions = batch.upload(positions[:, :, None, None])

    slots = _choose_slots(batch, addresses).flatten(1)
    new_positions = query_positions[:real_rows].expand(-1, heads, -1).reshape(1, -1).expand(layers, -1)
    batch.pool.slots.write_metadata(slots, {POSITIONS: new_positions, **dict.fromkeys(batch.pool.statistics, 0)})
    if batch.open_pages is not None:
        slots = batch.upload(batch.open_pages * PAGE + batch.starts[:, None] % PAGE).flatten(1)
    if rows > real_rows:
        slots = torch.nn.functional.pad(slots, (0, (rows - real_rows) * heads), value=SCRATCH_SLOT)
    return DecodePlan(
        pool=batch.pool,
        addresses=addresses,
        held=batch.held_after,
        write_slots=slots,
        positions=query_positions,
        last_positions=last_positions,
        shifts=batch.shifts(batch.starts, rows),
        sinks=batch.sinks,
        is_observed=batch.is_observed,
    )


def _choose_slots(batch: Batch, addresses: Addresses) -> Tensor:
    """Picks the slot of the pool [layers, rows, heads] that each head gives its new token."""
    is_full = batch.written >= batch.capacity
    if batch.scorer is None or not is_full.any():
        return batch.upload(batch.pool_slots(batch.next_slots))
    slots = _victims(batch, addresses)
    if not is_full.all():
        slots = torch.where(batch.upload(is_full[..., None]), slots, batch.upload(batch.held[..., None]))
    return slots_in_pool(addresses.table[:, : len(batch.starts)], slots)[..., 0]


def _victims(batch: Batch, addresses: Addresses) -> Tensor:
    """Picks the slot that each head evicts, as [layers, rows, heads, 1]."""
    assert batch.scorer is not None
    pool = batch.pool
    layers, rows, heads = batch.held.shape
    metadata = pool.slots.read_metadata([POSITIONS, *pool.statistics], batch.table)
    width = int(batch.held.max())

    def read_states(layer: int) -> tuple[Tensor, Tensor]:
        contents = pool.read(layer, addresses)
        return _fitted(contents.keys[:rows], width), _fitted(contents.values[:rows], width)

    # A copy of every layer's keys would outweigh the cache. A user's subclass may read more than its base does.
    layers_at_once = 1 if batch.scorer._reads_states or is_user_code(batch.scorer.target()) else layers
    reaches = pool.layers.reaches(np.minimum(batch.starts, batch.last_positions))
    victims = []
    for first in range(0, layers, layers_at_once):
        part = slice(first, first + layers_at_once)
        statistics = {name: tensor[part, :, :, :width].flatten(0, 1) for name, tensor in metadata.items()}
        held = HeldBatch(
            row_layers=np.repeat(pool.layers.numbers[part], rows),
            row_positions=np.tile(batch.starts, layers_at_once),
            counts=batch.held[part].reshape(-1, heads),
            positions=statistics.pop(POSITIONS),
            statistics=statistics,
            read_states=partial(read_states, first),
        )
        is_full = held.counts >= batch.capacity[part].reshape(-1, heads)
        victims.append(choose_victims(batch.scorer, held, is_full, reaches[part].ravel(), batch.sinks))
    return torch.cat(victims).view(layers, rows, heads, 1)


def _fitted(states: Tensor, slots: int) -> Tensor:
    """Cuts or pads the states to [rows, heads, slots, dim]."""
    return torch.nn.functional.pad(states, (0, 0, 0, slots - states.shape[2]))
