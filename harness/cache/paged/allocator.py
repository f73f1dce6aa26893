"""Pages of slots, counted by reference and copied on write. Each head of each conversation has pages of its own."""

import itertools
import math
import mmap
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.devices import Booleans, Integers, free_bytes, upload

# A table is padded with the empty page, and a new page begins as a copy of it. Unwanted writes go to the scratch page.
EMPTY_PAGE = 0
SCRATCH_PAGE = 1
_RESERVED_PAGES = 2
_NEVER_FREED = 2**40
# A CPU's spare pages take no memory until they are written.
_CPU_GROWTH = 2.0
_DEVICE_GROWTH = 1.125
_LEAST_GROWTH = 32  # pages, since each growth outdates the CUDA graphs
_GROWTH_OF_FREE = 0.5  # the most of a device's free memory that one growth takes ahead of need
_CLEARED_AHEAD = 4096  # pages of each layer. Clearing takes an operation for each layer, which few steps can afford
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
        self._fields = {**states, **metadata}
        self._is_on_host = device.type == "cpu"
        self._sizes = [_RESERVED_PAGES] * layers
        self._least_sizes = self._sizes.copy()
        self._blank: list[Integers] = [np.empty(0, int)] * layers  # free pages that have been cleared
        self._used = 0
        self._least_spare = 0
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
        return self._used

    @property
    def _spare_pages(self) -> int:
        return sum(self._sizes) - self.layers * _RESERVED_PAGES - self._used

    def take_spare_bytes(self) -> int:
        """The memory that it has held without any use since the last call, which is no cost of a cache."""
        if self._is_on_host:
            return 0  # a page takes no memory there until it is written
        self.free_dropped()
        spare = min(self._least_spare, self._spare_pages)
        self._least_spare = self._spare_pages
        return spare * self.page_bytes

    def reserve(self, pages: Sequence[int]) -> None:
        """Makes room for so many pages in each layer, and keeps it until the next call."""
        self._least_sizes = [_RESERVED_PAGES + count for count in pages]
        for layer, size in enumerate(self._least_sizes):
            if size > self._sizes[layer]:
                self._resize(layer, size)
        self._shrink()

    def layer_offsets(self, ndim: int) -> Integers:
        """They turn page numbers [layers, ...] into places in metadata whose layers are flattened."""
        return self._layer_numbers(ndim) * self._references.shape[1]

    def _layer_numbers(self, ndim: int) -> Integers:
        return np.arange(self.layers).reshape(-1, *[1] * (ndim - 1))

    def read_metadata(self, names: Sequence[str], table: Integers | Tensor) -> dict[str, Tensor]:
        """Reads each named array of metadata as [layers, ..., slots], by a page table [layers, ..., pages]."""
        offsets = self.layer_offsets(table.ndim)
        if isinstance(table, Tensor):
            pages = (table + upload(offsets, self.device)).flatten()
        else:
            pages = upload((table + offsets).ravel(), self.device)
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
        is_shared: Booleans = self._references[self._layer_numbers(ids.ndim), ids] > 1
        return is_shared

    def copy(self, layers: Integers, sources: Integers) -> Integers:
        """Returns a new page for each source, with its content. `layers` is sorted."""
        targets = self._take_blank(np.bincount(layers, minlength=self.layers).tolist())
        has_content = sources != EMPTY_PAGE
        if has_content.any():
            self._copy_pages(layers[has_content], np.stack([sources, targets])[:, has_content])
        self._references[layers, targets] = 1
        self._used += len(targets)
        self._least_spare = min(self._least_spare, self._spare_pages)
        return targets

    def release(self, layers: Integers, ids: Integers) -> None:
        places = (layers * self._references.shape[1] + ids)[ids != EMPTY_PAGE]
        places, counts = np.unique(places, return_counts=True)
        self._references.flat[places] -= counts
        self._used -= int(np.count_nonzero(self._references.flat[places] == 0))

    def _take_blank(self, counts: Sequence[int]) -> Integers:
        """Takes so many cleared pages from each layer."""
        if any(count > len(blank) for count, blank in zip(counts, self._blank, strict=True)):
            ahead = 0 if self._is_on_host else _CLEARED_AHEAD
            most_growth = self._most_growth()
            free = [self._find_free(layer, count, most_growth)[: count + ahead] for layer, count in enumerate(counts)]
            self._fit_metadata()
            self._clear(np.repeat(np.arange(self.layers), list(map(len, free))), np.concatenate(free))
            self._blank = free
        taken = [blank[:count] for count, blank in zip(counts, self._blank, strict=True)]
        self._blank = [blank[count:] for count, blank in zip(counts, self._blank, strict=True)]
        return np.concatenate(taken)

    def _find_free(self, layer: int, count: int, most_growth: float) -> Integers:
        """Finds at least so many free pages, the lowest first, so that the pool can shrink from its end."""
        size = self._sizes[layer]
        free = np.flatnonzero(self._references[layer, :size] == 0)
        missing = count - len(free)
        if missing > 0:
            self._resize(layer, max(size + missing, int(min(self._grown(size), size + most_growth))))
        return np.concatenate([free, np.arange(size, self._sizes[layer])])

    def _grown(self, size: int) -> int:
        return max(size + _LEAST_GROWTH, math.ceil(size * (_CPU_GROWTH if self._is_on_host else _DEVICE_GROWTH)))

    def _most_growth(self) -> float:
        """The pages that each layer may add ahead of need."""
        if self._is_on_host:
            return math.inf
        return _GROWTH_OF_FREE * free_bytes(self.device) / (self.layers * self.page_bytes)

    def _clear(self, layers: Integers, pages: Integers) -> None:
        on_device, in_metadata = upload(np.stack([pages, pages + self.layer_offsets(1)[layers]]), self.device)
        for layer, part in _by_layer(layers):
            of_layer = on_device[part]
            for name, tensors in self.states.items():
                tensors[layer].index_fill_(0, of_layer, self._fields[name].empty)
        for name, tensor in self.metadata.items():
            tensor.flatten(0, 1).index_fill_(0, in_metadata, self._fields[name].empty)

    def _copy_pages(self, layers: Integers, pairs: Integers) -> None:
        """`pairs` are [2, pages], the sources and their targets."""
        on_device = upload(pairs, self.device)
        for layer, part in _by_layer(layers):
            source, target = on_device[:, part]
            for tensors in self.states.values():
                tensors[layer].index_copy_(0, target, tensors[layer].index_select(0, source))
        source, target = upload(pairs + self.layer_offsets(1)[layers], self.device)
        for tensor in self.metadata.values():
            pages = tensor.flatten(0, 1)
            pages.index_copy_(0, target, pages.index_select(0, source))

    def free_dropped(self) -> None:
        """Frees the pages of the tables that are gone, and shrinks. It comes before any page is taken."""
        if not self._dropped:
            return
        while self._dropped:
            ids = self._dropped.popleft()
            places = self._layer_numbers(ids.ndim), ids
            self._references[places] -= 1
            self._used -= int(np.count_nonzero(self._references[places] == 0))
        self._shrink()

    def _shrink(self) -> None:
        for layer, (size, least) in enumerate(zip(self._sizes, self._least_sizes, strict=True)):
            if 2 * least > size:
                continue
            needed = max(least, self._grown(int(np.flatnonzero(self._references[layer])[-1]) + 1))
            if 2 * needed <= size:
                self._resize(layer, needed)
                self._blank[layer] = self._blank[layer][self._blank[layer] < needed]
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
    """One conversation's pages in a pool. They are freed when nothing refers to a table that has them.

    `ids` is replaced when it changes, and never written in place.
    """

    def __init__(self, pool: PagePool, heads: int) -> None:
        self.pool = pool
        self.ids: Integers = np.zeros((pool.layers, heads, 0), np.int32)  # [layers, heads, pages]
        # [2, layers, heads]: the first and the stop of the pages that are known to be each head's alone
        self.own_range: Integers = np.zeros((2, pool.layers, heads), int)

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
        self.own_range = np.zeros_like(self.own_range)
        return forked

    def keep(self, is_kept: Booleans) -> None:
        """Frees the other pages, and closes the gaps."""
        ids = self.ids
        order = np.argsort(~is_kept, axis=2, kind="stable")[:, :, : is_kept.sum(axis=2).max()]
        self.ids = np.take_along_axis(np.where(is_kept, ids, EMPTY_PAGE), order, axis=2)
        self.own_range = np.zeros_like(self.own_range)
        self.pool.drop(np.where(is_kept, EMPTY_PAGE, ids))


def stack_tables(tables: Sequence[PageTable], width: int = 0) -> Integers:
    """Stacks page tables as [layers, rows, heads, pages], padded with the empty page to at least `width`."""
    layers, heads, _ = tables[0].ids.shape
    width = max(width, *(table.ids.shape[2] for table in tables))
    stacked = np.zeros((layers, len(tables), heads, width), np.int32)
    for row, table in enumerate(tables):
        stacked[:, row, :, : table.ids.shape[2]] = table.ids
    return stacked


def make_writable(tables: Sequence[PageTable], first: Integers, stop: Integers) -> Integers:
    """Does `own_pages`, and returns `stack_tables`."""
    own_pages(tables, first, stop)
    return stack_tables(tables, int(stop.max()))


def own_pages(tables: Sequence[PageTable], first: Integers, stop: Integers) -> None:
    """Makes the pages from `first` to `stop` [layers, rows, heads] each head's own. Most steps have nothing to do."""
    tables[0].pool.free_dropped()
    own_first, own_stop = np.array([table.own_range for table in tables]).transpose(1, 2, 0, 3)
    is_beyond = (first < own_first) | (own_stop < stop)
    if not is_beyond.any():
        return
    rows = np.flatnonzero(is_beyond.any(axis=(0, 2))).tolist()
    _copy_shared_pages([tables[row] for row in rows], first[:, rows], stop[:, rows])
    for row in rows:
        tables[row].own_range = np.stack([first[:, row], stop[:, row]])


def _copy_shared_pages(tables: Sequence[PageTable], first: Integers, stop: Integers) -> None:
    pool = tables[0].pool
    stacked = stack_tables(tables, int(stop.max()))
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


def _by_layer(layers: Integers) -> Iterator[tuple[int, slice]]:
    """Yields each of the sorted layers, with the places that name it."""
    numbers, starts, counts = (array.tolist() for array in np.unique(layers, return_index=True, return_counts=True))
    for layer, start, count in zip(numbers, starts, counts, strict=True):
        yield layer, slice(start, start + count)


def _new_pages(like: Tensor, count: int) -> Tensor:
    shape = (count, *like.shape[1:])
    if like.device.type != "cpu":
        return like.new_empty(shape)
    # It is mapped apart. In the heap, a growing cache would leave holes that swell resident memory unpredictably.
    memory = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(memory, dtype=like.dtype).view(shape)
