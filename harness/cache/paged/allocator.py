"""Pages of slots, counted by reference and copied on write. Each head of each conversation has pages of its own."""

import itertools
import math
import mmap
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.devices import Booleans, Integers, upload

# A table is padded with the empty page, and a new page begins as a copy of it. Unwanted writes go to the scratch page.
EMPTY_PAGE = 0
SCRATCH_PAGE = 1
_RESERVED_PAGES = 2
_NEVER_FREED = 2**40
# A CPU's spare pages take no memory until they are written.
_CPU_GROWTH = 2.0
_DEVICE_GROWTH = 1.125
_LEAST_GROWTH = 32  # pages, since each growth outdates the CUDA graphs
_versions = itertools.count()


@dataclass(frozen=True)
class Field:
    """What each slot holds under one name."""

    dtype: torch.dtype
    shape: tuple[int, ...] = ()
    empty: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class PagePool:
    """The pages of a group of layers.

    `states[name][layer]` is [pages, page_size, ...]. Each layer has its own size, and grows without a second copy of
    the others. `metadata[name]` is [layers, pages, page_size], so that one operation serves all the layers.
    """

    def __init__(
        self,
        layers: int,
        page_size: int,
        device: torch.device,
        states: Mapping[str, Field],
        metadata: Mapping[str, Field],
    ) -> None:
        self.page_size = page_size
        self.device = device
        self.page_bytes = page_size * sum(field.nbytes for field in (*states.values(), *metadata.values()))
        self.states = {name: [self._reserved_pages(field) for _ in range(layers)] for name, field in states.items()}
        self.metadata = {name: self._reserved_pages(field, layers) for name, field in metadata.items()}
        self.version = next(_versions)  # changes whenever a tensor moves
        self._growth = _CPU_GROWTH if device.type == "cpu" else _DEVICE_GROWTH
        self._sizes = [_RESERVED_PAGES] * layers
        self._references = np.full((layers, _RESERVED_PAGES), _NEVER_FREED)
        # The garbage collector may drop a table at any moment, on any thread.
        self._dropped: deque[Integers] = deque()

    def _reserved_pages(self, field: Field, *leading: int) -> Tensor:
        shape = (*leading, _RESERVED_PAGES, self.page_size, *field.shape)
        return torch.full(shape, field.empty, dtype=field.dtype, device=self.device)

    @property
    def layers(self) -> int:
        return len(self._sizes)

    @property
    def pages_in_use(self) -> int:
        self.free_dropped()
        return int(np.count_nonzero(self._references[:, _RESERVED_PAGES:]))

    def layer_offsets(self, ndim: int) -> Integers:
        """They turn page numbers [layers, ...] into places in metadata whose layers are flattened."""
        return self._layer_numbers(ndim) * self._references.shape[1]

    def _layer_numbers(self, ndim: int) -> Integers:
        return np.arange(self.layers).reshape(-1, *[1] * (ndim - 1))

    def read_metadata(self, names: Sequence[str], table: Integers) -> dict[str, Tensor]:
        """Reads each named array of metadata as [layers, ..., slots], by a page table [layers, ..., pages]."""
        pages = upload((table + self.layer_offsets(table.ndim)).ravel(), self.device)
        shape = (*table.shape[:-1], -1)
        return {name: self.metadata[name].flatten(0, 1).index_select(0, pages).view(shape) for name in names}

    def write_metadata(self, slots: Tensor, values: Mapping[str, Tensor | int]) -> None:
        """Sets `slots` [layers, count], which are numbered within each layer, to a number or to [layers, count]."""
        for name, value in values.items():
            self.metadata[name].flatten(1).scatter_(1, slots, value)

    def share(self, ids: Integers) -> None:
        self._references[self._layer_numbers(ids.ndim), ids] += 1

    def drop(self, ids: Integers) -> None:
        self._dropped.append(ids)

    def is_shared(self, ids: Integers) -> Booleans:
        """Tells whether each of the pages [layers, ...] has another owner. The empty page always has."""
        self.free_dropped()
        is_shared: Booleans = self._references[self._layer_numbers(ids.ndim), ids] > 1
        return is_shared

    def copy(self, layers: Integers, sources: Integers) -> Integers:
        """Returns a new page for each source, with its content. `layers` is sorted."""
        bounds = np.searchsorted(layers, np.arange(self.layers + 1))
        spans = enumerate(itertools.pairwise(bounds))
        parts = [(layer, slice(start, stop)) for layer, (start, stop) in spans if start < stop]
        targets = np.concatenate([self._find_free(layer, part.stop - part.start) for layer, part in parts])
        self._fit_metadata()
        pairs = np.stack([sources, targets])
        on_device = upload(pairs, self.device)
        for layer, part in parts:
            source, target = on_device[:, part]
            for tensors in self.states.values():
                tensors[layer].index_copy_(0, target, tensors[layer].index_select(0, source))
        source, target = upload(pairs + self.layer_offsets(1)[layers], self.device)
        for tensor in self.metadata.values():
            pages = tensor.flatten(0, 1)
            pages.index_copy_(0, target, pages.index_select(0, source))
        self._references[layers, targets] = 1
        return targets

    def release(self, layers: Integers, ids: Integers) -> None:
        np.subtract.at(self._references, (layers, ids), ids != EMPTY_PAGE)

    def _find_free(self, layer: int, count: int) -> Integers:
        """Finds free pages, the lowest first, so that the pool can shrink from its end."""
        size = self._sizes[layer]
        free = np.flatnonzero(self._references[layer, :size] == 0)[:count]
        missing = count - len(free)
        if missing:
            self._resize(layer, max(size + missing, self._grown(size)))
            return np.concatenate([free, size + np.arange(missing)])
        return free

    def _grown(self, size: int) -> int:
        return max(size + _LEAST_GROWTH, math.ceil(size * self._growth))

    def free_dropped(self) -> None:
        """Frees the pages of the tables that are gone, and shrinks. Every step begins with it."""
        if not self._dropped:
            return
        while self._dropped:
            ids = self._dropped.popleft()
            self._references[self._layer_numbers(ids.ndim), ids] -= 1
        for layer, size in enumerate(self._sizes):
            needed = self._grown(int(np.flatnonzero(self._references[layer])[-1]) + 1)
            if 2 * needed <= size:
                self._resize(layer, needed)
        self._fit_metadata()

    def _resize(self, layer: int, size: int) -> None:
        self.version = next(_versions)
        kept = min(size, self._sizes[layer])
        # All are made before any is replaced, so that running out of memory leaves the layer whole.
        resized = [_new_pages(tensors[layer], size) for tensors in self.states.values()]
        for tensors, tensor in zip(self.states.values(), resized, strict=True):
            tensor[:kept] = tensors[layer][:kept]
        for tensors, tensor in zip(self.states.values(), resized, strict=True):
            tensors[layer] = tensor
        self._sizes[layer] = size

    def _fit_metadata(self) -> None:
        size = max(self._sizes)
        if size == self._references.shape[1]:
            return
        kept = min(size, self._references.shape[1])
        metadata = {name: old.new_empty(self.layers, size, self.page_size) for name, old in self.metadata.items()}
        for name, tensor in metadata.items():
            tensor[:, :kept] = self.metadata[name][:, :kept]
        references = np.pad(self._references[:, :kept], ((0, 0), (0, size - kept)))
        self.metadata = metadata
        self._references = references
        self.version = next(_versions)


class PageTable:
    """One conversation's pages in a pool. They are freed when nothing refers to a table that has them."""

    def __init__(self, pool: PagePool, heads: int) -> None:
        self.pool = pool
        self.ids: Integers = np.zeros((pool.layers, heads, 0), np.int32)  # [layers, heads, pages]

    def __del__(self) -> None:
        self.pool.drop(self.ids)

    @property
    def nbytes(self) -> int:
        """A page that is shared counts in full, so that the figure does not depend on the rest of the batch."""
        return int(np.count_nonzero(self.ids)) * self.pool.page_bytes + self.ids.nbytes

    def fork(self) -> "PageTable":
        """Copies no page until one of the two writes to it."""
        forked = PageTable(self.pool, self.ids.shape[1])
        self.pool.share(self.ids)
        forked.ids = self.ids
        return forked

    def keep(self, is_kept: Booleans) -> None:
        """Frees the other pages, and closes the gaps."""
        ids = self.ids
        order = np.argsort(~is_kept, axis=2, kind="stable")[:, :, : is_kept.sum(axis=2).max()]
        self.ids = np.take_along_axis(np.where(is_kept, ids, EMPTY_PAGE), order, axis=2)
        self.pool.drop(np.where(is_kept, EMPTY_PAGE, ids))


def stack_tables(tables: Sequence[PageTable], width: int = 0) -> Integers:
    """Stacks page tables as [layers, rows, heads, pages], padded with the empty page to at least `width`."""
    layers, heads, _ = tables[0].ids.shape
    width = max(width, *(table.ids.shape[2] for table in tables))
    stacked = np.zeros((layers, len(tables), heads, width), np.int32)
    for row, table in enumerate(tables):
        stacked[:, row, :, : table.ids.shape[2]] = table.ids
    return stacked


def make_writable(tables: Sequence[PageTable], first: Integers, stop: Integers, width: int = 0) -> Integers:
    """Makes the pages from `first` to `stop` [layers, rows, heads] each head's own, and returns `stack_tables`."""
    pool = tables[0].pool
    stacked = stack_tables(tables, max(width, int(stop.max())))
    columns = first[..., None] + np.arange((stop - first).max())
    is_wanted = columns < stop[..., None]
    columns = np.where(is_wanted, columns, 0)
    old = np.take_along_axis(stacked, columns, axis=3)
    lacking = np.nonzero(is_wanted & pool.is_shared(old))
    layers, rows, heads, _ = lacking
    if len(layers):
        stacked[layers, rows, heads, columns[lacking]] = pool.copy(layers, old[lacking])
        for row in np.unique(rows):
            tables[row].ids = stacked[:, row, :, : max(tables[row].ids.shape[2], stop[:, row].max())].copy()
        pool.release(layers, old[lacking])
    return stacked


def _new_pages(like: Tensor, count: int) -> Tensor:
    shape = (count, *like.shape[1:])
    if like.device.type != "cpu":
        return like.new_empty(shape)
    # It is mapped apart. In the heap, a growing cache would leave holes that swell resident memory unpredictably.
    memory = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)
