"""The rows that attend together in a pass: their bookkeeping as arrays, and a decode step's as tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor

from harness.cache.constants import UNBOUNDED
from harness.cache.layers import Rotary, Shift
from harness.cache.paged.allocator import make_writable, own_pages, stack_tables
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import PAGE, Addresses, KVPool, pages_for
from harness.cache.schedule import Point
from harness.devices import Integers, upload


@dataclass(frozen=True)
class Chunk:
    """The tokens that one conversation feeds in a pass. The cache is not compressed among them."""

    cache: PagedCache
    start: int
    count: int
    observed_from: int = UNBOUNDED  # the statistics count the attention of the queries from this position on
    logs_for: Point | None = None  # the compression that may need its queries or hidden states

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def is_observed(self) -> bool:
        return self.observed_from < self.stop

    def shown_positions(self) -> list[int]:
        """The positions at which the model rotates this chunk's tokens."""
        last = self.cache.retention.last_position
        return [min(position, last) for position in range(self.start, self.stop)]


class Batch:
    """The chunks that attend together in one group of layers. Their strategies differ in nothing but their budgets.

    Making it gives each row the pages that it is about to write. Its arrays are [layers, rows, heads] or [rows].
    """

    def __init__(self, chunks: Sequence[Chunk], group_number: int) -> None:
        groups = [chunk.cache.groups[group_number] for chunk in chunks]
        self.pool = groups[0].pool
        self.device = self.pool.device
        retention = chunks[0].cache.retention
        self.sinks = retention.sinks
        self.scorer = retention.scorer
        self.is_observed = any(chunk.is_observed for chunk in chunks)
        self.starts = np.array([chunk.start for chunk in chunks])
        self.counts = np.array([chunk.count for chunk in chunks])
        self.observed_from = np.array([chunk.observed_from for chunk in chunks])
        self.last_positions = np.array([chunk.cache.retention.last_position for chunk in chunks])
        self.written = by_row([group.written for group in groups])
        self.capacity = by_row([group.capacity for group in groups])
        self.held = np.minimum(self.written, self.capacity)
        self.held_after = np.minimum(self.written + self.counts[:, None], self.capacity)

        self.next_slots = self.ring_slots(self.written)  # unless a strategy chooses one
        self.page_tables = [group.slots for group in groups]
        own_pages(self.page_tables, *self._pages_to_write())
        self.open_from = np.array([chunk.cache.open_from for chunk in chunks], np.int32)
        self.open_pages: Integers | None = None
        if self.pool.bits:
            first = np.zeros_like(self.held)
            self.open_pages = make_writable([group.open_group for group in groups], first, first + 1)[..., 0]

    @cached_property
    def table(self) -> Integers:
        """[layers, rows, heads, pages]. A decode step does without it, since it grows with all that the rows hold."""
        return stack_tables(self.page_tables)

    def _pages_to_write(self) -> tuple[Integers, Integers]:
        """Each head's range of pages. A score may evict from any page, and statistics change in all of them."""
        if self.scorer or self.is_observed:
            return np.zeros_like(self.held), pages_for(self.held_after)
        extra = self.counts[:, None] - 1
        first = self.next_slots
        if not extra.any():
            return first // PAGE, first // PAGE + 1
        last = self.ring_slots(self.written + extra)
        wraps = last - first != extra
        return np.where(wraps, 0, first // PAGE), np.where(wraps, pages_for(self.held_after), last // PAGE + 1)

    def ring_slots(self, written: Integers) -> Integers:
        """The slot that a token takes after so many others: the sinks stay, and the rest go round."""
        slots: Integers = np.where(
            written < self.sinks, written, self.sinks + (written - self.sinks) % (self.capacity - self.sinks)
        )
        return slots

    def shifts(self, positions: Integers, rows: int = 0) -> dict[Rotary, Shift]:
        """The rotations that move tokens [rows, ...] from where the model saw them to their `positions`.

        There are none while the two are the same. Among the newest tokens, distances in the stream equal those in the
        cache, so a key is moved only once. The sinks alone need other treatment.
        """
        distances = np.maximum(positions - self.last_positions.reshape(-1, *[1] * (positions.ndim - 1)), 0)
        if not distances.any():
            return {}
        distances = padded(distances, 0, rows - len(distances))
        return {rotary: rotary.shift(distances[..., None, None], self.device) for rotary in self.pool.layers.rotaries}

    def addresses(self, widths: Integers) -> Addresses:
        """For reading so many pages of each layer. The empty page pads the table."""
        table = padded(self.table, 3, int(widths.max()) - self.table.shape[3])
        return Addresses(self.upload(table), tuple(widths.tolist()), *self.open_groups(len(self.starts)))

    def open_groups(self, rows: int) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The `open_pages` and the `open_from` of its addresses, padded to so many rows."""
        if self.open_pages is None:
            return None, None
        extra = rows - len(self.starts)
        return self.upload(padded(self.open_pages, 1, extra)), self.upload(
            padded(self.open_from, 0, extra)[:, None, None]
        )

    def pool_slots(self, slots: Integers) -> Integers:
        """Turns the numbers [..., layers, rows, heads] of each head's own slots into those of the pool."""
        layers, rows, heads = np.ix_(*map(np.arange, self.held.shape))
        in_pool: Integers = self.table[layers, rows, heads, slots // PAGE].astype(np.int64) * PAGE + slots % PAGE
        return in_pool

    def upload(self, array: np.ndarray) -> Tensor:
        return upload(array, self.device)


@dataclass(frozen=True, eq=False)
class DecodePlan:
    """All that the layers need. Two plans with one `shape` differ only in the values of their `tensors`."""

    pool: KVPool
    addresses: Addresses  # whose table is the pool's own
    held: Tensor  # [layers, rows, heads], the new token included
    write_slots: Tensor  # [layers, rows * heads], in the pool's `exact`
    positions: Tensor  # [rows, 1, 1], of the queries
    last_positions: Tensor  # [rows, 1, 1], the highest that the model is shown
    shifts: dict[Rotary, Shift]
    sinks: int
    is_observed: bool

    @property
    def shape(self) -> tuple[object, ...]:
        return self.held.shape, self.addresses.widths, bool(self.shifts), self.sinks, self.is_observed

    def tensors(self) -> Iterator[Tensor]:
        addresses = self.addresses
        yield from (self.held, self.write_slots, self.positions, self.last_positions)
        yield from (
            tensor for tensor in (addresses.lines, addresses.open_pages, addresses.open_from) if tensor is not None
        )
        for shift in self.shifts.values():
            yield from (shift.cos, shift.sin)


def by_row(arrays: Sequence[Integers]) -> Integers:
    """Stacks each row's [layers, heads] as [layers, rows, heads]."""
    return np.concatenate([array[:, None] for array in arrays], axis=1)


def padded(array: Integers, axis: int, extra: int) -> Integers:
    if extra <= 0:
        return array
    return np.pad(array, [(0, extra if other == axis else 0) for other in range(array.ndim)])


def round_up(counts: Integers) -> Integers:
    """Rounds a size up to one of four sizes in each doubling, so that steps have few shapes."""
    steps = 1 << np.maximum(np.frexp(counts)[1].astype(int) - 3, 0)
    rounded: Integers = -(-counts // steps) * steps
    return rounded
