"""Plans a decode step: each head's slot for its new token, for all layers at once, before the model runs."""

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import NEVER
from harness.cache.paged.batch import Batch, DecodePlan
from harness.cache.paged.eviction import choose_victims
from harness.cache.paged.pool import PAGE, POSITIONS, SCRATCH_SLOT, Addresses, pages_for, slots_in_pool
from harness.devices import Integers


def plan_decode(batch: Batch, rows: int) -> DecodePlan:
    """Chooses each head's slot, for all layers at once, before the model runs.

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
    slots = choose_victims(batch, addresses)
    if not is_full.all():
        slots = torch.where(batch.upload(is_full[..., None]), slots, batch.upload(batch.held[..., None]))
    return slots_in_pool(addresses.table[:, : len(batch.starts)], slots)[..., 0]


def round_up(counts: Integers) -> Integers:
    """Rounds a size up to one of four sizes in each doubling, so that steps have few shapes."""
    steps = 1 << np.maximum(np.frexp(counts)[1].astype(int) - 3, 0)
    rounded: Integers = -(-counts // steps) * steps
    return rounded
