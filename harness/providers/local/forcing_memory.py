"""Plans teacher forcing within the free memory: which runs are fed together, in how many rows, and timed in how many.

A pool keeps the size of its fullest moment, so the estimate adds up each cache's peak, whenever that comes.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, Self, TypeVar

from harness.cache import GROUP, Full, Retention
from harness.cache.strategies.base import prefill_kind, shared_retention
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.rounding import HEAD_BLOCK
from harness.engine.teacher_forcing import CHUNK, PROMPT_CHUNK, TOKENS_IN_FLOAT64, takes_prefill
from harness.providers.local.memory import ACTIVATION_WIDTHS, FLOAT_BYTES
from harness.providers.local.paired_timing import PLACES, TimingRoom
from harness.records import PromptSpan

# Beyond these a step gains little.
_MOST_ROWS = {"cuda": 16, "mps": 4, "cpu": 4}
# Of the free memory. The rest covers what the estimate misses, and other programs.
_USABLE = {"cuda": 0.9, "mps": 0.7, "cpu": 0.7}
# Shares of the usable memory: for a lap, of what its pair leaves, and for the snapshots that one pair holds until then.
_FOR_LAPS = 0.75
_FOR_SNAPSHOTS = 0.02
_POOL_GROWTH = 1.125
# What a quantised number's scales add to its bits.
_SCALE_BITS = 2
# Copies that live at once: of a layer's unpacked codes, of a chunk's logits, and of the logits that are being compared.
_UNPACKED_COPIES = 3
_LOGIT_COPIES = 4
_FLOAT64_COPIES = 6

Run = TypeVar("Run", bound=Hashable)


class Extent(NamedTuple):
    """The lengths of a `ForcedTurn`."""

    prompt: PromptSpan
    first: int
    length: int
    next_kept: int


@dataclass(frozen=True, eq=False)
class ModelShape:
    token_bytes: int  # of keys and values, over all layers
    number_bytes: int
    vocabulary: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    state_bytes: int = 0
    is_paged: bool = True  # or else a fork is a whole copy
    is_eager: bool = False

    @classmethod
    def of(cls, model: LoadedModel, checkpoint: Checkpoint) -> Self:
        config = checkpoint.config
        heads = getattr(config, "num_attention_heads", 1)
        return cls(
            token_bytes=model.token_bytes,
            number_bytes=4 if checkpoint.settings.dtype == "float32" else 2,
            vocabulary=checkpoint.vocabulary,
            hidden_size=getattr(config, "hidden_size", 0),
            layers=getattr(config, "num_hidden_layers", 1),
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            state_bytes=model.state_bytes,
            is_paged=model.backend(Full()).name == "packed",
            is_eager=not model.fuses_prompts,
        )


@dataclass(frozen=True, eq=False)
class Load:
    """A run's cache on its model."""

    shape: ModelShape
    retention: Retention
    timed_rows: int = 0  # that its laps should have, if it is to be timed

    @property
    def pool(self) -> Hashable:
        return self.shape, self.retention.bits, self.retention.statistics


@dataclass(frozen=True)
class Group(Generic[Run]):
    """Runs that are fed together with their baseline, each with its room for timing if it has any."""

    runs: Mapping[Run, TimingRoom | None]
    rows: int
    is_apart: bool = False  # the baseline's cache is gone before the run's is made

    def smaller(self) -> list["Group[Run]"]:
        """The same work in less memory, or nothing if there is no way to need less."""
        if self.rows > 1:
            return [replace(self, rows=self.rows // 2)]
        runs = list(self.runs.items())
        half = len(runs) // 2
        if half:
            return [Group(dict(runs[:half]), rows=1), Group(dict(runs[half:]), rows=1)]
        return [] if self.is_apart else [Group(dict.fromkeys(self.runs), rows=1, is_apart=True)]


def plan_groups(
    baseline: Load, runs: Mapping[Run, Load], conversations: Sequence[Sequence[Extent]], free: int, device_type: str
) -> list[Group[Run]]:
    """Takes as many runs together as fit, since each group feeds the baseline again, and then as many rows.

    A pair's laps get their rows first, so that its speed ratio does not depend on the runs beside it.
    """
    usable = _USABLE[device_type] * free
    turns = [turn for conversation in conversations for turn in conversation]
    base = _Sizes(baseline, turns)
    sizes = {run: _Sizes(load, turns) for run, load in runs.items()}
    rooms = {run: _timing_room(base, size, usable) for run, size in sizes.items()}

    def needed(together: Sequence[Run], rows: int) -> float:
        return _bytes_needed(base, {sizes[run]: rooms[run] for run in together}, rows)

    by_pool = defaultdict(list)  # caches of one pool share most
    for run, load in runs.items():
        by_pool[load.pool].append(run)
    parts: list[list[Run]] = []
    for run in (run for alike in by_pool.values() for run in alike):
        if parts and needed([*parts[-1], run], 1) <= usable:
            parts[-1].append(run)
        else:
            parts.append([run])

    groups = []
    for part in parts:
        rows = max((rows for rows in range(1, _MOST_ROWS[device_type] + 1) if needed(part, rows) <= usable), default=1)
        group = Group({run: rooms[run] for run in part}, rows)
        # A GPU says when it is full, so there a pair is tried all the same. On a CPU the process would be killed.
        if device_type == "cpu" and needed(part, 1) > free:
            (run,) = part
            group = Group({run: None}, rows=1, is_apart=_bytes_needed(base, {sizes[run]: None}, 1) > free)
        groups.append(group)
    return groups


class _Sizes:
    """The most that one cache takes in any of the turns, in bytes unless a name says tokens."""

    def __init__(self, load: Load, turns: Sequence[Extent]) -> None:
        self.load = load
        self._turns = turns
        retention = load.retention
        self.opening_tokens = 0  # of a conversation's first prompt, which a shared prefill may hold for it
        self._own_tokens = 0  # its peak besides those
        self._peak_tokens = 0
        self._answering_tokens = 0
        self._seen_tokens = 0  # by one query
        held = fed = 0
        for prompt, _, length, _ in turns:
            if not prompt.start:
                held = fed = 0
                self.opening_tokens = max(self.opening_tokens, min(prompt.stop, length))
            read = moving = 0
            if retention.compressor:
                at = min(prompt.compressed_at(retention.schedule), length)
                read = held + at - fed
                held = min(read, retention.compressor._kept_of(at))
                fed = at
                moving = read + held  # the tokens that stay are copied before the old pages are freed
            held = min(held + length - fed, retention.budget)
            fed = length
            self._peak_tokens = max(self._peak_tokens, held, moving)
            self._own_tokens = max(self._own_tokens, held, moving if prompt.start else 0)
            self._seen_tokens = max(self._seen_tokens, held, read)
            # A lap from an answer's first token begins before that compression.
            is_pending = prompt.compressed_at(retention.schedule) == prompt.stop
            self._answering_tokens = max(self._answering_tokens, held, moving if is_pending else 0)

    def peak(self, shares_opening: bool) -> float:
        has_forks = any(0 < turn.next_kept < turn.length - 1 for turn in self._turns)  # for a stop string
        tokens = self._own_tokens if shares_opening else self._peak_tokens
        return _cache_bytes(self.load, tokens) + has_forks * self.fork + _query_bytes(self.load, self._seen_tokens)

    @cached_property
    def fork(self) -> float:
        """What a fork comes to own within a chunk. A cache that evicts may write to every page."""
        retention = self.load.retention
        only_grows = self.load.shape.is_paged and replace(retention, bits=None).is_plain
        return _cache_bytes(self.load, min(CHUNK, self._seen_tokens) if only_grows else self._answering_tokens)

    @cached_property
    def lap_row(self) -> float:
        """A copy of it, which may start a group later than its snapshot and then takes a group's steps."""
        return _cache_bytes(self.load, self._answering_tokens + 2 * GROUP) + self._layer_copy

    @cached_property
    def working_row(self) -> float:
        """What one row needs during a forward pass, besides its cache."""
        shape, retention = self.load.shape, self.load.retention
        chunk = min(PROMPT_CHUNK, max((turn.length for turn in self._turns), default=0))
        predicted = min(CHUNK, max((turn.length - turn.first for turn in self._turns), default=0))
        # Until it compresses, a method that reads no attention weights runs as the full cache does.
        is_fused = retention.is_plain or (retention.compressor and not (retention.statistics or retention.bits))
        scores = 0 if is_fused and not shape.is_eager else 2 * shape.heads * chunk * (self._seen_tokens + chunk)
        numbers = scores + chunk * shape.hidden_size * ACTIVATION_WIDTHS + _LOGIT_COPIES * predicted * shape.vocabulary
        return FLOAT_BYTES * numbers + self._layer_copy

    @property
    def _layer_copy(self) -> float:
        shape = self.load.shape
        copies = _UNPACKED_COPIES * FLOAT_BYTES / shape.number_bytes if self.load.retention.bits else 1
        return copies * self._seen_tokens * shape.token_bytes / shape.layers


def _timing_room(baseline: _Sizes, run: _Sizes, usable: float) -> TimingRoom | None:
    if not run.load.timed_rows:
        return None
    row = baseline.lap_row + run.lap_row
    fitting = int(_FOR_LAPS * (usable - _bytes_needed(baseline, {run: None}, 1)) / row)
    return TimingRoom(max(1, min(run.load.timed_rows, fitting)), int(min(_FOR_SNAPSHOTS * usable, PLACES * row)))


def _bytes_needed(baseline: _Sizes, runs: Mapping[_Sizes, TimingRoom | None], rows: int) -> float:
    sides = [baseline, *runs]
    shape = baseline.load.shape
    compared = _FLOAT64_COPIES * TOKENS_IN_FLOAT64 * shape.vocabulary * 8
    head = min(HEAD_BLOCK, shape.vocabulary * shape.hidden_size) * FLOAT_BYTES
    # The fork is for the baseline's second pass.
    row = _caches(sides) + baseline.fork + max(side.working_row for side in sides)
    return rows * row + compared + head + _timing(baseline, runs)


def _caches(sides: Sequence[_Sizes]) -> float:
    """One conversation's caches, with the prefills that they share. The first side is the baseline."""
    total = 0.0
    sharing = defaultdict(list)
    for side in sides:
        if side.load.retention.shares_prefill:
            sharing[side.load.shape, prefill_kind(side.load.retention)].append(side)
        else:
            total += side.peak(shares_opening=False)
    baseline = sides[0].load
    for (shape, _), takers in sharing.items():
        prefill = Load(shape, shared_retention([side.load.retention for side in takers]))
        tokens = takers[0].opening_tokens
        total += _query_bytes(prefill, tokens)
        if not (prefill.pool == baseline.pool and takes_prefill(baseline.retention, prefill.retention)):
            total += _cache_bytes(prefill, tokens)
        # A cache with other statistics or with sinks copies the prefill whole.
        total += sum(side.peak(side.load.pool == prefill.pool and not side.load.retention.sinks) for side in takers)
    return total


def _timing(baseline: _Sizes, runs: Mapping[_Sizes, TimingRoom | None]) -> float:
    """One pair is timed at a time, but the pool that a lap has filled may stay large during the next."""
    rooms = {run: room for run, room in runs.items() if room}
    by_pool: dict[Hashable, float] = defaultdict(float)
    for run, room in rooms.items():
        lap: dict[Hashable, float] = defaultdict(float)
        for side in (baseline, run):
            lap[side.load.pool] += room.rows * side.lap_row
            by_pool[side.load.pool] = max(by_pool[side.load.pool], lap[side.load.pool])
    return sum(by_pool.values()) + sum(room.snapshot_bytes for room in rooms.values())


def _cache_bytes(load: Load, tokens: int) -> float:
    shape, retention = load.shape, load.retention
    states: float = shape.token_bytes
    open_group = 0
    if retention.bits:
        states *= (retention.bits + _SCALE_BITS) / (8 * shape.number_bytes)
        open_group = GROUP * shape.token_bytes
    # Each slot has its position, its statistics, and the place of its scales.
    notes = shape.layers * shape.kv_heads * FLOAT_BYTES * (1 + len(retention.statistics) + bool(retention.bits))
    return _POOL_GROWTH * ((tokens + GROUP) * (states + notes) + open_group) + shape.state_bytes


def _query_bytes(load: Load, tokens: int) -> int:
    """The queries that wait for a method to score them. A covariance is as large as a head's width of them."""
    shape, reads = load.shape, load.retention.reads
    logged = min(tokens, reads.queries) + reads.query_moments * (shape.hidden_size // shape.heads)
    return FLOAT_BYTES * logged * shape.hidden_size * shape.layers
