"""One conversation's place in the paged cache: its page tables, its counts, and when it is next compressed."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from harness.cache.constants import GROUP, NEVER, UNBOUNDED
from harness.cache.kv_cache import Cache, Compression
from harness.cache.paged.allocator import PageTable, make_writable, own_pages
from harness.cache.paged.pool import PAGE, POSITIONS, SCRATCH_SLOT, KVPool, pages_for, slots_in_pool
from harness.cache.paged.token_log import TokenLog
from harness.cache.retention import Retention
from harness.cache.schedule import Point, coming_points
from harness.cache.strategies.base import ONCE_A_PROMPT
from harness.devices import Integers, upload
from harness.errors import InputError

# What a recurrent layer carries from token to token, each tensor [1, ...]. None is changed in place.
RecurrentState = tuple[Tensor, ...]
RecurrentStates = dict[int, RecurrentState]  # by the layer's number


class GroupCache:
    """What a conversation holds in one group of layers. Its arrays are [layers, heads], and never changed in place."""

    def __init__(self, pool: KVPool, retention: Retention) -> None:
        self.pool = pool
        heads = pool.layers.states.heads
        self.slots = PageTable(pool.slots, heads)
        self.open_group = PageTable(pool.exact, heads)  # these two stay empty unless it is quantised
        self.scales = PageTable(pool.scales, heads)
        self.budgets = _budgets(pool, retention)  # for a compressor, the tokens that stay of a prompt
        self._sinks = retention.sinks
        self.hold_to(np.full_like(self.budgets, retention.budget) if retention.compressor else self.budgets)
        self.written = np.zeros_like(self.budgets)  # tokens that have taken a slot, those evicted since included
        self.closed_bytes = 0  # of the codes and scales, where it is quantised
        self.coming_closed_bytes: list[int] = []  # the same, after each closing inside the chunk that has been planned

    def hold_to(self, limits: Integers) -> None:
        """Sets the most tokens that each head holds. A head whose tokens have gone round must be put in order first."""
        self.capacity = self._sinks + np.clip(limits - self._sinks, 1, self.pool.layers.windows[:, None])

    def take_in_order(self, source: "GroupCache") -> None:
        """Copies all of the source's tokens, oldest first."""
        positions = source.slot_positions()
        by_age = positions.masked_fill(positions < 0, NEVER).argsort(dim=2)
        self.take_slots(source, by_age[:, :, : source.held.max()], source.held, {})

    def take_slots(
        self, source: "GroupCache", slots: Tensor, counts: Integers, statistics: Mapping[str, Tensor | int]
    ) -> None:
        """Copies each head's first `counts` of the source's `slots` [layers, heads, most] into new pages."""
        pool = self.pool.slots
        source_pool = source.pool.slots
        table = PageTable(pool, counts.shape[1])
        widths = pages_for(counts.clip(min=1))[:, None]  # a head that keeps nothing needs a page for its next token
        own_pages([table], np.zeros_like(widths), widths)
        to_slots = _first_slots(table, counts, slots.shape[2]).flatten(1)
        from_slots = slots_in_pool(upload(source.slots.ids, pool.device), slots).flatten(1)
        for name, tensors in pool.states.items():
            for layer, tensor in enumerate(tensors):
                taken = source_pool.states[name][layer].flatten(0, 1).index_select(0, from_slots[layer])
                tensor.flatten(0, 1).index_copy_(0, to_slots[layer], taken)
        copied = (pool.metadata.keys() & source_pool.metadata.keys()) - statistics.keys()
        metadata = {name: source_pool.metadata[name].flatten(1).gather(1, from_slots) for name in copied}
        pool.write_metadata(to_slots, {**dict.fromkeys(pool.metadata, 0), **metadata, **statistics})
        self.slots = table
        self.written = counts

    def slots_in_order(self, most: int) -> Tensor:
        """The slots [layers, heads, most] in the pool that `take_slots` has just filled."""
        return _first_slots(self.slots, self.written, most)

    def slot_positions(self) -> Tensor:
        """The position of each slot's token as [layers, heads, slots], or -1 in an empty slot."""
        return self.pool.slots.read_metadata([POSITIONS], self.slots.ids)[POSITIONS]

    @property
    def held(self) -> Integers:
        return self.held_after(0)

    def held_after(self, tokens: int | Integers) -> Integers:
        held: Integers = np.minimum(self.written + tokens, self.capacity)
        return held

    def take_over(self, source: "GroupCache") -> "GroupCache":
        """Returns a group with this one's budgets and the source's tokens."""
        shares_pool = source.pool is self.pool
        taken = source.fork() if shares_pool else copy.copy(self)
        taken.budgets = self.budgets
        if not shares_pool or source._sinks != self._sinks:
            # The source read a prompt for several methods, and this one has other statistics or sinks.
            taken._sinks = self._sinks
            taken.capacity = self.capacity
            taken.take_in_order(source)
        return taken

    def fork(self) -> Self:
        forked = copy.copy(self)
        forked.slots = self.slots.fork()
        forked.open_group = self.open_group.fork()
        forked.scales = self.scales.fork()
        return forked


class PagedCache(Cache):
    def __init__(self, pools: Sequence[KVPool], retention: Retention, state_bytes: int = 0) -> None:
        # Only while_decoding uses both a scorer and a compressor. In any other Retention with both, the scorer wins.
        if retention.scorer is not None and retention.schedule != "while_decoding":
            retention = replace(retention, compressor=None)
        super().__init__(retention)
        self.groups = [GroupCache(pool, retention) for pool in pools]
        self.recurrent_states: RecurrentStates = {}
        self.state_bytes = state_bytes
        # Equal for caches that can attend in one batch. A user's strategy need not be hashable.
        self.kind: tuple[object, ...] = (
            *map(id, pools),
            retention.sinks,
            type(retention.scorer),
            repr(retention.scorer),
        )
        self.log: TokenLog | None = None
        self.replays: dict[Hashable, Sequence[Tensor]] = {}  # shared by the forks of one prefill
        self._replays_until = 0  # a fork that is fed beyond this length has a prompt of its own
        self.holds_budget = False  # under while_decoding: from a prompt's compression to the next prompt
        self._compressed_length = 0  # at its latest compression
        self.open_from = 0  # where it is quantised, the position of the first token that has no codes yet
        self._sizes: dict[int, int] = {}  # by the length, over the last step
        self._peak_tokens = 0
        self._peak_bytes = 0
        self._snapshots: dict[int, PagedCache] = {}  # by the length, where it may be rewound to

    @property
    def tokens(self) -> int:
        return max(self._peak_tokens, *(int(group.held.max()) for group in self.groups))

    @property
    def evicted(self) -> int:
        """The mean over the heads. Where the layers' own windows differ, it is the largest of their means."""
        held_by_window: dict[int, list[int]] = defaultdict(list)
        for group in self.groups:
            for window, held in zip(group.pool.layers.windows.tolist(), group.held.tolist(), strict=True):
                held_by_window[window] += held
        sinks = self.retention.sinks
        missing = (min(self.length, window + sinks) - sum(held) // len(held) for window, held in held_by_window.items())
        return max(0, *missing)

    @property
    def removed_share(self) -> float:
        held = 0
        whole = 0
        for group in self.groups:
            in_full = np.minimum(self.length, group.pool.layers.windows)[:, None]  # [layers, 1]
            held += int(np.minimum(group.held, in_full).sum())
            whole += int(in_full.sum()) * group.held.shape[1]
        return 1 - held / whole if whole else 0.0

    @property
    def peak_bytes(self) -> int:
        return max(self._peak_bytes, self.bytes_at(self.length))

    @property
    def allocated_bytes(self) -> int:
        pages = sum(table.nbytes for group in self.groups for table in (group.slots, group.open_group, group.scales))
        return pages + (self.state_bytes if self.length else 0)

    def bytes_at(self, length: int) -> int:
        return self._sizes.get(length) or self._present_bytes()

    def _present_bytes(self) -> int:
        _, (size,) = self._growth(range(1))
        return size

    def held_shares(self) -> NDArray[np.float64]:
        holders, heads = self.holders(least_window=max(group.pool.layers.windows.max() for group in self.groups))
        return holders / heads

    def holders(self, least_window: int = 0) -> tuple[Integers, int]:
        """The heads that hold each token, and all the heads, in the layers that look at least so far back."""
        holders = np.zeros(self.length, np.int64)
        heads = 0
        for group in self.groups:
            positions = group.slot_positions().cpu().numpy()[group.pool.layers.windows >= least_window]
            holders += np.bincount(positions[positions >= 0], minlength=self.length)
            heads += positions.shape[0] * positions.shape[1]
        return holders, heads

    def open_turn(self, context_tokens: int) -> None:
        super().open_turn(context_tokens)
        self._peak_tokens = 0
        self._peak_bytes = 0

    def rewind(self, length: int) -> None:
        if length < self.length:
            if length not in self._snapshots:
                raise ValueError(f"cannot rewind to {length}: it can go back to {sorted(self._snapshots)}")
            self._take_contents(self._snapshots[length])
        self._snapshots = {}

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        self._take_contents(other)
        self._snapshots = other._snapshots
        self._peak_tokens = other._peak_tokens
        self._peak_bytes = other._peak_bytes

    @classmethod
    def unshare(cls, caches: Sequence[Self], coming_tokens: int) -> None:
        by_pool = defaultdict(list)
        for group in itertools.chain.from_iterable(cache.groups for cache in caches):
            by_pool[group.pool].append(group)
        for groups in by_pool.values():
            pages = pages_for(np.stack([group.held_after(coming_tokens) for group in groups], axis=1))
            make_writable([group.slots for group in groups], np.zeros_like(pages), pages)

    def _take_contents(self, other: "PagedCache") -> None:
        self.groups = [group.take_over(source) for group, source in zip(self.groups, other.groups, strict=True)]
        self.recurrent_states = dict(other.recurrent_states)
        self.log = other.log and other.log.fork()
        self.replays = other.replays
        self._replays_until = other.length + 1  # each fork feeds a shared prompt's last token itself
        self.holds_budget = other.holds_budget
        self._compressed_length = other._compressed_length
        self.length = other.length
        self.open_from = other.open_from
        self._sizes = other._sizes

    def begin_step(self) -> None:
        """Keeps a snapshot if the coming tokens may be taken back."""
        self._snapshots = {length: kept for length, kept in self._snapshots.items() if length >= self.rewindable_from}
        if self.length >= self.rewindable_from:
            snapshot = self.fork()
            snapshot._snapshots = {}
            self._snapshots[self.length] = snapshot
        self._sizes = {}

    def due_compression(self) -> Point | None:
        """The point that it has just reached, if it has to be compressed before another token comes."""
        if self.length == self._compressed_length:
            return None
        point = self.next_compression(after=self.length - 1, stop=self.length)
        return point if point is not None and point.length == self.length else None

    def next_compression(self, after: int, stop: int) -> Point | None:
        """The first of `coming_points` at which it has to be compressed."""
        if self.retention.compressor is None:
            return None
        return next(filter(self._must_compress, coming_points(self.prompts, self.retention, after, stop)), None)

    def _must_compress(self, point: Point) -> bool:
        retention = self.retention
        method = retention.compressor
        assert method is not None
        if retention.schedule == "while_decoding" or method._counts_for_itself():
            return True
        if retention.schedule in ONCE_A_PROMPT and method._runs_user_code():
            return True
        for group in self.groups:
            budgets = group.budgets if retention.head_budgets else method._kept_of(point.length)
            if (group.held_after(point.length - self.length) > budgets).any():
                return True
        return False

    def end_compression(self, point: Point, seconds: Callable[[], float]) -> None:
        if not self.retention.interval:  # or else the next point may need some of the same queries
            self.log = None
        self.replays = {}
        self.holds_budget = self.retention.schedule == "while_decoding"
        if self.length > self.prompts[-1].start:  # or else it was of an earlier turn, which is being fed again
            left = Compression(self.length, point.is_in_answer, self._present_bytes(), self.removed_share, seconds)
            self.compressions.append(left)
        self._compressed_length = self.length
        if self.keeps_compressed and not point.is_in_answer:
            self.keeps_compressed = False
            self.as_compressed = self.fork()
            self.as_compressed.rewind(self.length)  # which frees the snapshots of the whole prompt

    def open_for_prompt(self) -> None:
        """Lifts the budget of while_decoding if a prompt begins here, since a prompt is read exactly."""
        point = self.next_compression(after=self.length, stop=self.length) if self.holds_budget else None
        if point is None or point.prompt.start > self.length:
            return
        for group in self.groups:
            group.take_in_order(group)
            group.hold_to(np.full_like(group.budgets, UNBOUNDED))
        self.holds_budget = False

    @property
    def has_group_to_close(self) -> bool:
        return bool(self.retention.bits) and self.length == self.open_from + GROUP

    def advance(self, count: int) -> None:
        """Counts tokens for which a pass has been planned."""
        stop = self.length + count
        while self.retention.bits and stop > self.open_from + GROUP:
            self._count(self.open_from + GROUP - self.length)
            self.open_from = self.length
            for group in self.groups:
                group.closed_bytes, *group.coming_closed_bytes = group.coming_closed_bytes
        self._count(stop - self.length)

    def _count(self, count: int) -> None:
        lengths = range(self.length + 1, self.length + count + 1)
        tokens, sizes = self._growth(range(1, count + 1))
        self._sizes.update(zip(lengths, sizes, strict=True))
        self.length += count
        # Otherwise a system prompt's cache would hold the replay of every context that follows it.
        if self.length > self._replays_until:
            self.replays = {}
        for group in self.groups:
            group.written = group.written + count
        # A resumed conversation feeds its earlier turns again, and their peaks are not this turn's.
        if not self.prompts or self.length > self.prompts[-1].start:
            self._peak_tokens = max(self._peak_tokens, tokens)
            self._peak_bytes = max(self._peak_bytes, self._sizes[self.length])

    def _growth(self, counts: range) -> tuple[int, list[int]]:
        """The most tokens that a head would hold, and the bytes after each of these counts of new tokens."""
        tokens = 0
        sizes = [self.state_bytes if self.length + count else 0 for count in counts]
        for group in self.groups:
            held = group.held_after(np.arange(counts.start, counts.stop)[:, None, None])
            tokens = max(tokens, int(held[-1].max()))
            if self.retention.bits:
                exact = [(self.length - self.open_from + count) * group.written.size for count in counts]
            else:
                exact = held.sum((1, 2)).tolist()
            slot_bytes = group.pool.layers.states.slot_bytes
            sizes = [size + group.closed_bytes + slots * slot_bytes for size, slots in zip(sizes, exact, strict=True)]
        return tokens, sizes


def _first_slots(table: PageTable, counts: Integers, most: int) -> Tensor:
    """Each head's first `counts` slots in the pool, as [layers, heads, most]. The scratch slot pads them."""
    numbers = np.arange(most)
    slots = table.ids[..., numbers // PAGE].astype(np.int64) * PAGE + numbers % PAGE
    return upload(np.where(numbers < counts[..., None], slots, SCRATCH_SLOT), table.pool.device)


def _budgets(pool: KVPool, retention: Retention) -> Integers:
    layers = pool.layers
    budget = (retention.compressor or retention).budget
    if retention.head_budgets is None:
        return np.full((len(layers), layers.states.heads), budget)
    rows = [row for number, row in enumerate(retention.head_budgets) if number in layers.numbers]
    if [len(row) for row in rows] != [layers.states.heads] * len(layers):
        raise InputError(f"head_budgets needs a row for each layer, with {layers.states.heads} budgets in it.")
    budgets = np.array(rows)
    if budgets.min() <= retention.sinks or budgets.max() > budget:
        raise InputError(f"Each of head_budgets must be above {retention.sinks}, and at most the budget of {budget}.")
    return budgets
