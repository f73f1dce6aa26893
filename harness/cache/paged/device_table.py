"""The page tables of the conversations that decode, kept on the device and updated in place."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch

from harness.cache.paged.allocator import PageTable
from harness.devices import Integers, upload

PADDING_LINE = 0


class DeviceTable:
    """Each conversation has a line of it for as long as it lives, whichever batches it joins."""

    def __init__(self, layers: int, heads: int, device: torch.device) -> None:
        # [layers, lines, heads, pages]
        self.tensor = torch.zeros(layers, 1, heads, 1, dtype=torch.int32, device=device)
        self._no_pages = np.zeros((layers, heads, 0), np.int32)
        self._sent: dict[int, Integers] = {}  # what each line holds
        self._lines: WeakKeyDictionary[PageTable, int] = WeakKeyDictionary()

    def reserve(self, conversations: int, pages: int) -> None:
        """Growing moves the tensor, so it at least doubles. Its width is a power of two, as the widest step's is."""
        old = self.tensor
        layers, old_lines, heads, old_pages = old.shape
        lines = old_lines if conversations < old_lines else max(conversations + 1, 2 * old_lines)
        pages = max(old_pages, 1 << (pages - 1).bit_length())
        if (lines, pages) != (old_lines, old_pages):
            self.tensor = old.new_zeros(layers, lines, heads, pages)
            self.tensor[:, :old_lines, :, :old_pages] = old

    def update(self, tables: Sequence[PageTable], pages: int) -> list[int]:
        """Sends the entries that have changed, and returns each table's line. A line can then be read up to `pages`."""
        self._give_lines(tables)
        lines = [self._lines[table] for table in tables]
        self.reserve(max(lines), max(pages, *(table.ids.shape[2] for table in tables)))
        changed = {
            line: table.ids for line, table in zip(lines, tables, strict=True) if self._sent.get(line) is not table.ids
        }
        if changed:
            changes = np.concatenate([self._changes(line, ids) for line, ids in changed.items()], axis=1)
            places, ids = upload(changes, self.tensor.device)
            self.tensor.view(-1).index_copy_(0, places, ids.int())
            self._sent |= changed
        return lines

    def _give_lines(self, tables: Sequence[PageTable]) -> None:
        newcomers = [table for table in tables if table not in self._lines]
        if newcomers:
            taken = {PADDING_LINE, *self._lines.values()}
            free = (line for line in range(len(taken) + len(newcomers)) if line not in taken)
            self._lines.update(zip(newcomers, free, strict=False))

    def _changes(self, line: int, ids: Integers) -> Integers:
        """The places in the flattened tensor, and their new values, as [2, changes]."""
        sent = self._sent.get(line, self._no_pages)
        old, new = np.zeros((2, *ids.shape[:2], max(ids.shape[2], sent.shape[2])), np.int32)
        old[:, :, : sent.shape[2]] = sent
        new[:, :, : ids.shape[2]] = ids
        differing = np.flatnonzero(old != new)
        layers, heads, pages = np.unravel_index(differing, new.shape)
        places = np.ravel_multi_index((layers, np.full_like(layers, line), heads, pages), tuple(self.tensor.shape))
        return np.stack([places, new.ravel()[differing]])
