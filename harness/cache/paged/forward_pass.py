"""One pass through the model: its rows in batches, and each layer's attention over them."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import GROUP, HIDDEN_STATES, QUERIES, QUERY_TILE, UNBOUNDED
from harness.cache.layers import LayerSpec
from harness.cache.paged.attention import AttentionKernel
from harness.cache.paged.batch import Batch, Chunk, DecodePlan, round_up
from harness.cache.paged.chunk_groups import ChunkGroups, own_full_rings
from harness.cache.paged.decode import plan_decode
from harness.cache.paged.group_closing import close_groups
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.prefill import PrefillPlan
from harness.cache.paged.token_log import LoggedPart, TokenLog
from harness.cache.schedule import Point

BatchPlan = DecodePlan | PrefillPlan


class ForwardPass:
    """Making it counts the tokens as fed. The model takes those of `chunks` end to end, and then any padding."""

    def __init__(self, stops: dict[PagedCache, int], kernel: AttentionKernel, pads_rows: bool = False) -> None:
        """Takes each cache towards its stop, as far as one pass can. `pads_rows` gives decoding fewer shapes."""
        self.kernel = kernel
        close_groups(stops)
        batches: dict[Hashable, list[Chunk]] = defaultdict(list)
        for cache, stop in stops.items():
            chunk = _next_chunk(cache, stop)
            batches[_batch_key(chunk)].append(chunk)

        self.chunks: list[Chunk] = []
        self.tokens = 0  # with the padding
        self.plans: list[BatchPlan] = []
        self._by_layer: dict[int, list[tuple[slice, BatchPlan, int]]] = defaultdict(list)
        # For each kind of tensor, the tokens that are logged, and their copies by layer.
        self._copies: dict[str, list[tuple[slice, dict[int, Tensor]]]] = {QUERIES: [], HIDDEN_STATES: []}
        self._moments: list[tuple[slice, TokenLog, int]] = []  # with each chunk's tokens, and its first position
        self._specs: dict[int, LayerSpec] = {}
        for chunks in batches.values():
            self._add(sorted(chunks, key=lambda chunk: -chunk.count), pads_rows and len(batches) == 1)
        for chunk in self.chunks:
            chunk.cache.advance(chunk.count)

    def _add(self, chunks: Sequence[Chunk], pads_rows: bool) -> None:
        decodes = chunks[0].count == 1
        count = sum(chunk.count for chunk in chunks)
        if decodes and pads_rows:
            count = int(round_up(np.array(count)))
        tokens = slice(self.tokens, self.tokens + count)
        for number, group in enumerate(chunks[0].cache.groups):
            plan: BatchPlan
            if decodes:
                plan = plan_decode(Batch(chunks, number), count, self.kernel.decode_widths)
            else:
                plan = _plan_prefill(chunks, number)
            self.plans.append(plan)
            for index, layer in enumerate(group.pool.layers.numbers):
                self._by_layer[layer].append((tokens, plan, index))
        self._plan_logs(chunks, tokens)
        self.chunks += chunks
        self.tokens += count

    def _plan_logs(self, chunks: Sequence[Chunk], tokens: slice) -> None:
        """A decode step copies all its rows at once, so that its work does not depend on which of them log."""
        of_step: dict[str, dict[int, Tensor]] = defaultdict(dict)
        offsets = itertools.accumulate((chunk.count for chunk in chunks), initial=tokens.start)
        for row, (chunk, offset) in enumerate(zip(chunks, offsets, strict=False)):
            if chunk.logs_for is None:
                continue
            cache = chunk.cache
            reads = cache.retention.reads
            log = cache.log = cache.log or TokenLog()
            end = offset + chunk.count
            firsts = chunk.logs_for.logged_from(reads)
            log.drop_before(firsts)
            for kind, first in firsts.items():
                count = min(chunk.count, chunk.stop - first)
                if count > 0 and chunks[0].count == 1:
                    log.add(kind, LoggedPart(chunk.stop, slice(row, row + 1), of_step[kind]))
                elif count > 0:
                    part = LoggedPart(chunk.stop, slice(None), {})
                    log.add(kind, part)
                    self._copies[kind].append((slice(end - count, end), part.by_layer))
            if reads.query_moments and not chunk.logs_for.is_in_answer:
                self._moments.append((slice(offset, end), log, chunk.start))
                for group in cache.groups:
                    self._specs.update(zip(group.pool.layers.numbers, group.pool.layers.specs, strict=True))
        for kind, by_layer in of_step.items():
            self._copies[kind].append((tokens, by_layer))

    @property
    def logged(self) -> list[tuple[str, dict[int, Tensor]]]:
        """The copies by layer that the pass makes for the logs, each with its kind."""
        return [(kind, by_layer) for kind, copies in self._copies.items() for _, by_layer in copies]

    @property
    def sums_moments(self) -> bool:
        return bool(self._moments)

    def log(self, kind: str, layer: int, states: Tensor) -> None:
        """Takes a layer's queries or hidden states for all the tokens of the pass."""
        for tokens, by_layer in self._copies[kind]:
            by_layer[layer] = states[tokens].clone()

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The queries and the result are [tokens, heads, group, dim], and the keys and values [tokens, heads, dim]."""
        self.log(QUERIES, layer, queries)
        for tokens, log, start in self._moments:
            log.add_to_moments(layer, self._specs[layer], queries[tokens], start)
        outputs = []
        for tokens, plan, index in self._by_layer[layer]:
            states = (queries[tokens], keys[tokens], values[tokens])
            if isinstance(plan, DecodePlan):
                outputs.append(self.kernel.decode(plan, index, *states))
            else:
                outputs.append(plan.attend(self.kernel, index, *states))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _plan_prefill(chunks: Sequence[Chunk], number: int) -> PrefillPlan:
    if not any(chunk.cache.retention.bits and chunk.stop > chunk.cache.open_from + GROUP for chunk in chunks):
        return PrefillPlan(Batch(chunks, number))
    groups = [chunk.cache.groups[number] for chunk in chunks]
    own_full_rings(groups)
    batch = Batch(chunks, number)
    return PrefillPlan(batch, ChunkGroups(batch, groups))


def _most_tokens(cache: PagedCache) -> int:
    """The most that its evictions and its quantised groups let one pass take."""
    retention = cache.retention
    room = min(int((group.capacity - group.written).min()) for group in cache.groups)  # until the first eviction
    if not retention.bits:
        return max(room, QUERY_TILE) if retention.scorer else UNBOUNDED
    in_open_group = cache.open_from + GROUP - cache.length
    if any((group.written != cache.length).any() for group in cache.groups):
        # After a compression, only the device knows where the open group lies, and which scales an eviction frees.
        return max(room, GROUP) if in_open_group == GROUP else in_open_group
    # A renumbered sink meets other queries than the rest do, and a twin cannot.
    has_open_sinks = retention.renumbers and cache.open_from < retention.sinks
    return max(room, in_open_group) if retention.scorer or has_open_sinks else UNBOUNDED


def _next_chunk(cache: PagedCache, stop: int) -> Chunk:
    """The tokens before `stop` that the cache can take in one pass, and what is observed and logged of them."""
    retention = cache.retention
    start = cache.length
    is_scoring = retention.scorer is not None and (cache.holds_budget or not retention.compressor)
    observed_from = 0 if (is_scoring and retention.statistics) or retention.reads.total_attention else UNBOUNDED
    if stop > start + 1:
        stop = min(stop, start + _most_tokens(cache))
    if retention.compressor is None:
        logs_for = Point.at_end_of(stop) if retention.reads.needs_log else None
        return Chunk(cache, start, stop - start, observed_from, logs_for)
    if retention.budget < UNBOUNDED:
        stop = start + 1  # after a compression, a token's position no longer tells when the budget evicts it
    point = cache.next_compression(after=start, stop=stop)
    if point is None:
        cache.log = None
        return Chunk(cache, start, stop - start, observed_from)
    stop = min(stop, point.length)
    prompt = point.prompt
    if retention.reads.observation_window:
        return Chunk(cache, start, stop - start, max(prompt.start, prompt.stop - retention.reads.observation_window))
    if start <= prompt.start:
        cache.log = None
    if start < prompt.start:
        return Chunk(cache, start, min(stop, prompt.start) - start, observed_from)
    return Chunk(cache, start, stop - start, observed_from, point if retention.reads.needs_log else None)


def _batch_key(chunk: Chunk) -> Hashable:
    """Equal for the chunks that can attend together."""
    cache = chunk.cache
    if chunk.count == 1:
        return cache.kind, "decode", chunk.is_observed
    # Chunks that evict nothing and follow equally many tokens need no mask.
    evicts = any((group.written + chunk.count > group.capacity).any() for group in cache.groups)
    return cache.kind, "prefill", None if evicts else int(cache.groups[0].written.max())
