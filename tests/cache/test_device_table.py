"""The device's copy of the page tables, and the pool's counts, against the tables themselves."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.cache.paged.allocator import Field, PagePool, PageTable, own_pages, stack_tables
from harness.cache.paged.device_table import PADDING_LINE, DeviceTable

LAYERS, HEADS = 2, 3
ACTIONS = st.tuples(st.sampled_from(["new", "fork", "drop", "write", "write", "thin"]), st.integers(0, 2**16))


@given(st.lists(ACTIONS, min_size=8, max_size=25))
def test_lines_and_counts_follow_any_order_of_forks_writes_and_drops(actions):
    pool = PagePool(LAYERS, 1, torch.device("cpu"), {"marks": Field(torch.int64)}, {})
    mirror = DeviceTable(LAYERS, HEADS, pool.device)
    tables = [PageTable(pool, HEADS)]
    for action, seed in actions:
        random = np.random.default_rng(seed)
        row = seed % len(tables)
        if action == "new":
            tables.append(PageTable(pool, HEADS))
        elif action == "fork":
            tables.append(tables[row].fork())
        elif action == "drop" and len(tables) > 1:
            del tables[row]
        elif action == "thin":
            tables[row].keep(random.random(tables[row].ids.shape) < 0.5)
        elif action == "write":
            stop = random.integers(1, 5, (LAYERS, 1, HEADS))
            own_pages([tables[row]], stop - 1, stop)
            stacked = stack_tables(tables)
            for layer, head in np.ndindex(LAYERS, HEADS):
                page = stacked[layer, row, head, stop[layer, 0, head] - 1]
                assert (stacked[layer] == page).sum() == 1

        batch = random.permutation(len(tables))[:3]
        lines = mirror.update([tables[row] for row in batch], 1)
        expected = stack_tables([tables[row] for row in batch], mirror.tensor.shape[3])
        assert np.array_equal(mirror.tensor[:, lines], expected)
        assert not mirror.tensor[:, PADDING_LINE].any()
        assert pool.pages_in_use == sum(len(np.unique(pages[pages > 0])) for pages in stack_tables(tables))
