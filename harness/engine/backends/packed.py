"""The main back end: a batch's tokens go through the model as one sequence, and attend over the paged cache."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.constants import HIDDEN_STATES
from harness.cache.held import ModelAccess
from harness.cache.layers import LayerSpec, group_layers
from harness.cache.module_view import lent
from harness.cache.paged.attention import AttentionKernel
from harness.cache.paged.batch import DecodePlan
from harness.cache.paged.compression import compress
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import KVPool
from harness.cache.paged.replay import Replayer
from harness.cache.paged.reservation import reserved
from harness.devices import Integers, Stopwatch, synchronize, upload
from harness.engine.backends.attention_hook import carrying, forward_with, showing_inputs
from harness.engine.backends.base import Backend, Feed, input_device
from harness.engine.backends.graphs import DecodeGraphs

if TYPE_CHECKING:
    from harness.engine.cpu_kernels.decoder import FusedDecoder


class PackedBackend(Backend):
    name = "packed"

    def __init__(
        self,
        model: PreTrainedModel,
        layers: Sequence[LayerSpec],
        attention: AttentionKernel,
        decoder: "FusedDecoder | None" = None,
        state_bytes: int = 0,
    ) -> None:
        """A `decoder` takes the place of the model's own modules. `state_bytes` is what its recurrent layers keep."""
        self._model = model
        self._device = input_device(model)
        self.layers = layers
        self._groups = group_layers(layers)
        self.attention = attention
        self._decoder = decoder
        self.state_bytes = state_bytes
        self.kernel = attention.name
        self.is_fused = decoder is not None
        self.graphs: DecodeGraphs | None = None
        self._replays = True
        self.encode: Callable[[str], list[int]] = lambda text: []  # the model's tokenizer, for a replay's instruction
        # A pool is freed with the last cache in it, so that no run holds the memory of the one before.
        self._pools: WeakValueDictionary[object, KVPool] = WeakValueDictionary()

    @property
    def untimed_s(self) -> float:
        return self.graphs.capture_s if self.graphs else 0.0

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        with ExitStack() as restore:
            restore.callback(setattr, self, "_replays", self._replays)
            self._replays = False
            yield

    def reserving(self, retention: Retention, rows: int, tokens: int) -> AbstractContextManager[None]:
        return reserved(self.new_cache(retention).groups, rows, tokens) if self.graphs else nullcontext()

    def take_spare_bytes(self) -> int:
        with torch.inference_mode():
            return sum(pages.take_spare_bytes() for pool in self._pools.values() for pages in pool.page_pools)

    def refusal(self, retention: Retention) -> str | None:
        reason = self.attention.refusal(retention)
        if reason:
            return reason
        has_unknown_rotary = any(layer.rotary is None for layer in self.layers)
        if retention.renumbers and has_unknown_rotary:
            return "its rotary embedding has a layout that cannot be renumbered"
        if retention.reads.query_moments and has_unknown_rotary:
            return "its rotary embedding has a layout that cannot be undone"
        dims = {layer.states.key_dim for layer in self.layers} | {layer.states.value_dim for layer in self.layers}
        if retention.bits and any(dim * retention.bits % 8 for dim in dims):
            return "the channels of its heads do not fill whole bytes"
        return None

    def new_cache(self, retention: Retention) -> PagedCache:
        pools = []
        for group in self._groups:
            key = (group, retention.bits, retention.statistics)
            pool = self._pools.get(key)
            if pool is None:
                with torch.inference_mode():
                    pool = self._pools[key] = KVPool(*key)
            pools.append(pool)
        return PagedCache(pools, retention, self.state_bytes)

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """It takes more than one pass where a cache is compressed inside a feed, or a score evicts in a long one."""
        by_cache = {cast(PagedCache, feed.cache): feed for feed in feeds}
        parts: dict[PagedCache, list[Tensor]] = {cache: [] for cache in by_cache}
        for cache in by_cache:
            cache.begin_step()
        while any(cache.length < feed.stop for cache, feed in by_cache.items()):
            stops = {cache: feed.stop for cache, feed in by_cache.items() if cache.length < feed.stop}
            for cache in stops:
                if cache.retention.compressor:
                    self._follow_schedule(cache, by_cache[cache].stream)
            forward_pass = ForwardPass(stops, self.attention, pads_rows=self._replays and self.graphs is not None)
            logits = self._run(forward_pass, [by_cache[chunk.cache] for chunk in forward_pass.chunks])
            for chunk, rows in zip(forward_pass.chunks, logits, strict=True):
                parts[chunk.cache].append(rows)
        return [rows[0] if len(rows) == 1 else torch.cat(rows) for rows in parts.values()]

    def _follow_schedule(self, cache: PagedCache, stream: Sequence[int]) -> None:
        """Before a cache is fed, compresses it if that is due, and makes room for a prompt that it is to read."""
        point = cache.due_compression()
        if point is not None:
            if point.is_in_answer and not self._replays:
                # Decoding meets an idle device. Behind a queued chunk, the host's part would take no time.
                synchronize(self._model.device)
            stopwatch = Stopwatch(self._model.device)
            replay = Replayer(cache, tuple(stream[: cache.length]), point.prompt, self._feed_up_to, self.encode)
            compress(cache, point, ModelAccess(self._model, self._lend_module, replay))
            stopwatch.stop()
            cache.end_compression(point, stopwatch.seconds)
        cache.open_for_prompt()

    def _lend_module(self, layer: int) -> torch.nn.Module:
        return lent(self.layers[layer].module)

    def _feed_up_to(self, cache: PagedCache, stream: Sequence[int], stop: int) -> None:
        self.forward([Feed(cache, stream, stop, 0)])

    def _run(self, forward_pass: ForwardPass, feeds: Sequence[Feed]) -> Sequence[Tensor]:
        ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        counts = []
        for chunk, feed in zip(forward_pass.chunks, feeds, strict=True):
            ids += feed.stream[chunk.start : chunk.stop]
            positions += chunk.shown_positions()
            counts.append(max(0, chunk.stop - max(chunk.start, feed.stop - feed.num_logits)))
            wanted += range(len(ids) - counts[-1], len(ids))
        padding = [0] * (forward_pass.tokens - len(ids))
        tokens = np.array([ids + padding, positions + padding], np.int64)
        return cast(Sequence[Tensor], self._logits(forward_pass, tokens, wanted).split(counts))

    def _logits(self, forward_pass: ForwardPass, tokens: Integers, wanted: Sequence[int]) -> Tensor:
        if self._decoder is not None:
            return self._decoder.logits(forward_pass, tokens, wanted)
        inputs = upload(tokens, self._device)
        step = partial(self._step, forward_pass, inputs)
        if self.state_bytes:
            with carrying([(chunk.count, chunk.cache.recurrent_states) for chunk in forward_pass.chunks]):
                return step(wanted)
        plans = [plan for plan in forward_pass.plans if isinstance(plan, DecodePlan)]
        is_one_decode_batch = len(forward_pass.plans) == len(plans) == len(self._groups)
        if self.graphs is None or not self._replays or forward_pass.sums_moments or not is_one_decode_batch:
            return step(wanted)
        logged = dict(forward_pass.logged)  # a decode step has one copy of each kind
        copies = list(itertools.product(logged.values(), range(len(self.layers))))

        def step_with_logs() -> list[Tensor]:
            logits = step(range(forward_pass.tokens))
            return [logits, *(by_layer[layer] for by_layer, layer in copies)]

        logits, *outputs = self.graphs.run(step_with_logs, inputs, plans, variant=tuple(logged))
        for (by_layer, layer), output in zip(copies, outputs, strict=True):
            by_layer[layer] = output.clone()
        return logits.index_select(0, upload(np.array(wanted, np.int64), self._device))

    def _step(self, forward_pass: ForwardPass, inputs: Tensor, wanted: Sequence[int]) -> Tensor:
        needs_inputs = any(kind == HIDDEN_STATES for kind, _ in forward_pass.logged)
        modules = [layer.module for layer in self.layers] if needs_inputs else []
        with showing_inputs(modules, partial(forward_pass.log, HIDDEN_STATES)):
            return forward_with(self._model, partial(_attend, forward_pass), inputs, wanted)


def _attend(forward_pass: ForwardPass, layer: int, queries: Tensor, keys: Tensor, values: Tensor, _: Any) -> Tensor:
    return forward_pass.attend(layer, queries, keys, values)
