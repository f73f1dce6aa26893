"""Plans a decode step: each head's slot for its new token, for all layers at once, before the model runs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import NEVER
from harness.cache.paged.batch import Batch, DecodePlan, padded
from harness.cache.paged.device_table import PADDING_LINE
from harness.cache.paged.eviction import choose_victims
from harness.cache.paged.pool import PAGE, POSITIONS, SCRATCH_SLOT, Addresses, pages_for, slots_in_pool
from harness.devices import Integers


def plan_decode(batch: Batch, rows: int, widths_for: Callable[[Integers], Integers]) -> DecodePlan:
    """Any rows beyond the batch's own are padding: they see nothing, and write to the scratch page.

    `widths_for` rounds up the pages that each layer needs, as the kernel likes them.
    """
    layers, real_rows, heads = batch.held.shape
    widths = widths_for(pages_for(batch.held_after.max(axis=(1, 2))))
    table = batch.pool.table
    by_row = np.zeros((3, rows), np.int32)
    by_row[0] = PADDING_LINE
    by_row[0, :real_rows] = table.update(batch.page_tables, int(widths.max()))
    by_row[1, :real_rows] = batch.starts
    by_row[2, :real_rows] = np.minimum(batch.last_positions, NEVER)
    lines, positions, last_positions = batch.upload(by_row)
    open_pages, open_from = batch.open_groups(rows)
    addresses = Addresses(table.tensor, tuple(widths.tolist()), open_pages, open_from, lines)

    slots = _choose_slots(batch, addresses).flatten(1)
    new_positions = positions[:real_rows, None].expand(-1, heads).reshape(1, -1).expand(layers, -1)
    batch.pool.slots.write_metadata(slots, {POSITIONS: new_positions, **dict.fromkeys(batch.pool.statistics, 0)})
    if batch.open_pages is not None:
        slots = batch.upload(batch.open_pages * PAGE + batch.starts[:, None] % PAGE).flatten(1)
    if rows > real_rows:
        slots = torch.nn.functional.pad(slots, (0, (rows - real_rows) * heads), value=SCRATCH_SLOT)
    return DecodePlan(
        pool=batch.pool,
        addresses=addresses,
        held=batch.upload(padded(batch.held_after, 1, rows - real_rows)),
        write_slots=slots,
        positions=positions.view(-1, 1, 1),
        last_positions=last_positions.view(-1, 1, 1),
        shifts=batch.shifts(batch.starts, rows),
        sinks=batch.sinks,
        is_observed=batch.is_observed,
    )


def _choose_slots(batch: Batch, addresses: Addresses) -> Tensor:
    """Picks the slot of the pool [layers, rows, heads] that each head gives its new token."""
    is_full = batch.written >= batch.capacity
    if batch.scorer is None or not is_full.any():
        return batch.upload(_next_slots_in_pool(batch))
    assert addresses.lines is not None
    pages = pages_for(batch.held_after.max())
    table = addresses.table[..., :pages].index_select(1, addresses.lines[: len(batch.starts)])
    slots = choose_victims(batch, addresses, table)
    if not is_full.all():
        slots = torch.where(batch.upload(is_full[..., None]), slots, batch.upload(batch.held[..., None]))
    return slots_in_pool(table, slots)[..., 0]


def _next_slots_in_pool(batch: Batch) -> Integers:
    columns, offsets = np.divmod(batch.next_slots, PAGE)
    layers = np.arange(columns.shape[0])[:, None]
    heads = np.arange(columns.shape[2])
    pages = np.empty_like(columns)
    for row, table in enumerate(batch.page_tables):
        pages[:, row] = table.ids[layers, heads, columns[:, row]]
    slots: Integers = pages * PAGE + offsets
    return slots
