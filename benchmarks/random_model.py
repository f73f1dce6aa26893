"""Decoding on a model with random weights, by the harness and by generate().

Each contender reads a context once. Every timed row then starts from a copy of its own, so that a long batch costs
no long prefill.
"""

import copy
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.contest import interleaved
from benchmarks.conversations import Conversations
from benchmarks.peers.stock import Clock
from harness.cache import H2O, Full, Sink, Strategy
from harness.cache.paged.page_tables import PagedCache
from harness.devices import is_out_of_memory, release
from harness.engine.backends.attention_hook import IMPLEMENTATION
from harness.engine.backends.fast_paths import use_cuda_graphs
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.probe import choose_backend
from harness.engine.loop import Engine
from harness.engine.models.tokenizer import stand_in_tokenizer
from harness.settings.run import RunnerSettings

PEER = "generate()"


@dataclass(frozen=True)
class Size:
    config: dict[str, int]
    device: str
    dtype: str
    rows: tuple[int, ...]
    contexts: tuple[int, ...]
    budget: int
    steps: int  # that are timed in each round
    rounds: int


def _shape(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, int]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 32_768}


# Qwen2.5-7B's shape. Its full cache takes 29 GB for 32 rows of 16,000 tokens.
FULL_SIZE = Size(_shape(28, 3584, 18_944, 28, 4, 152_064), "cuda", "bfloat16", (1, 32), (1_000, 16_000), 512, 16, 3)
SMALL_SIZE = Size(_shape(2, 32, 48, 4, 2, 256), "cpu", "float32", (1, 3), (40, 100), 32, 3, 2)


@dataclass(frozen=True)
class Timing:
    contender: str
    rows: int
    context_tokens: int
    prefill_s: float  # of one row
    step_s: Sequence[float]  # in each round; empty if memory ran out


class RandomModel:
    def __init__(self, size: Size) -> None:
        self._size = size
        self._device = torch.device(size.device)
        torch.manual_seed(0)
        config = Qwen2Config(**cast(Any, size.config))
        with self._device:
            self._model: Any = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, size.dtype)).eval()
        self._ids: list[int] = np.random.default_rng(0).integers(config.vocab_size, size=max(size.contexts)).tolist()
        self._tokenizer = stand_in_tokenizer(config.vocab_size)
        backend = choose_backend(self._model, self._ids, config.max_position_embeddings)
        if not isinstance(backend, PackedBackend):
            raise RuntimeError(f"The model cannot use the paged cache: {backend.refusal(Sink().retention())}")
        self._backend = backend
        self.graphs_refusal = use_cuda_graphs(backend, self._ids) if size.device == "cuda" else "there is no GPU"
        self._graphs = backend.graphs
        backend.graphs = None

    def timings(self) -> Iterator[Timing]:
        size = self._size
        strategies = {"full": Full(), "sink": Sink(budget=size.budget), "h2o": H2O(budget=size.budget)}
        for tokens in size.contexts:
            ids = self._ids[:tokens]
            contenders: dict[str, Callable[[int], float]] = {}
            prefill_s = {}
            state, prefill_s[PEER] = self._timed(partial(self._stock_prefill, ids[:-1]))
            contenders[PEER] = partial(self._stock_step, state, ids)
            for name, strategy in strategies.items():
                cache, seconds = self._timed(partial(self._prefill, strategy, ids[:-1]))
                for graphs in (False, True) if self._graphs else (False,):
                    contender = f"{name} with CUDA graphs" if graphs else name
                    contenders[contender] = partial(self._step, cache, ids, graphs)
                    prefill_s[contender] = seconds
            for rows in size.rows:
                calls = {name: partial(_unless_too_large, step, rows) for name, step in contenders.items()}
                # The first round warms each contender up.
                for name, (_, *figures) in interleaved(calls, 1 + size.rounds).items():
                    yield Timing(name, rows, tokens, prefill_s[name], [] if any(map(math.isnan, figures)) else figures)

    def _timed(self, work: Callable[[], Any]) -> tuple[Any, float]:
        started = time.perf_counter()
        result = work()
        getattr(torch, self._device.type).synchronize()
        return result, time.perf_counter() - started

    def _engine(self) -> Engine:
        self._model.set_attn_implementation(IMPLEMENTATION)
        return Engine(self._backend, self._device, RunnerSettings().chunk_size, metered=False)

    def _prefill(self, strategy: Strategy, ids: Sequence[int]) -> PagedCache:
        cache = self._backend.new_cache(strategy.retention())
        self._engine().catch_up(cache, ids)
        return cache

    @torch.inference_mode()
    def _step(self, start: PagedCache, ids: Sequence[int], graphs: bool, rows: int) -> float:
        try:
            return self._step_of_copies(start, ids, graphs, rows)
        finally:
            self._backend.graphs = None
            for group in start.groups:  # the next contender needs the memory
                group.pool.slots.free_dropped()
            release()

    def _step_of_copies(self, start: PagedCache, ids: Sequence[int], graphs: bool, rows: int) -> float:
        tokens = self._size.steps + 1
        caches = [start.fork() for _ in range(rows)]
        # Rows that still shared their pages would read less memory than real ones. And a run copies its
        # pool once in thousands of steps, which must not fall into these few.
        PagedCache.unshare(caches, tokens)
        self._backend.graphs = self._graphs if graphs else None
        return Conversations(self._engine(), self._tokenizer, caches, [ids] * rows).turn(tokens).step_s

    @torch.inference_mode()
    def _stock_prefill(self, ids: Sequence[int]) -> Any:
        self._model.set_attn_implementation("sdpa")
        return self._model(torch.tensor([ids], device=self._device), use_cache=True, logits_to_keep=1).cache

    @torch.inference_mode()
    def _stock_step(self, start: Any, ids: Sequence[int], rows: int) -> float:
        self._model.set_attn_implementation("sdpa")
        state = copy.deepcopy(start)
        clock = Clock()
        tokens = self._size.steps + 1
        state.batch_repeat_interleave(rows)
        inputs = torch.tensor([ids] * rows, device=self._device)
        options = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        self._model.generate(inputs, attention_mask=torch.ones_like(inputs), cache=state, streamer=clock, **options)
        assert state.get_seq_length() == len(ids) + self._size.steps, "generate() should go on from the cache"
        return (clock.times[-1] - clock.times[1]) / self._size.steps


def _unless_too_large(step: Callable[[int], float], rows: int) -> float:
    try:
        return step(rows)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
    release()
    return math.nan
