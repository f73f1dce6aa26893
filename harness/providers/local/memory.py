"""Estimates the memory that runs need on their device, and how many rows fit there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Self

from harness.cache import GROUP, Recompute, Retention
from harness.devices import free_bytes, gpu_places
from harness.engine.loaded_model import LoadedModel
from harness.providers.local.driver import engine_driver
from harness.runner.plan import PlannedRun
from harness.settings.run import chunk_tokens
from harness.store.saved_run import SavedRun

# Beyond these a step gains little, and a process that is killed loses every turn in its batch.
LARGEST_AUTO_BATCH = {"cuda": 256, "mps": 64, "cpu": 64}
# Of the free memory. The rest covers what the estimate misses, other programs, and the longer chunks of few rows.
_USABLE = {"cuda": 0.8, "mps": 0.5, "cpu": 0.5}
# The activations of one token in a layer, in units of the hidden size.
ACTIVATION_WIDTHS = 20
# The pool grows ahead of its use, and attention copies one layer's keys and values.
_POOL_OVERHEAD = 1.2
# What a quantised number's scales, and its layer's unpacked copy, add to its bits.
_SCALE_BITS = 4
FLOAT_BYTES = 4


class BatchLimits:
    """The batch of each group of one model's runs."""

    def __init__(self, model: LoadedModel, usable: float, ceilings: dict[str, int]) -> None:
        self._model = model
        self._usable = usable
        self._ceilings = ceilings  # by run_id
        self._row_bytes = cache(lambda run: row_bytes(model, run, engine_driver(run).longest_stream()))

    @classmethod
    def of_loaded(
        cls, model: LoadedModel, runs: Sequence[PlannedRun], saved: Mapping[str, SavedRun], workers_on_machine: int
    ) -> Self:
        places = gpu_places(runs[0].spec.model.device, runs[0].spec.model.num_gpus)
        workers_on_device = math.ceil(workers_on_machine / places)
        # As if all the cache were on the fullest device: the layers need not be spread evenly.
        usable = min(map(free_bytes, model.devices)) * _USABLE[model.device.type] / workers_on_device
        # A run that has begun keeps to the size that it had.
        return cls(model, usable, {name: limit for name, run in saved.items() if (limit := run.manifest.batch_limit)})

    def of(self, group: Sequence[PlannedRun], sharers: int | None = None) -> int:
        """The most rows that the group may have. `sharers` open with each prompt, if not all of the group's do."""
        size = group[0].spec.runner.batch_size
        if not group[0].driver.shares_batches:
            return 1 if size == "auto" else size
        # Two more caches hold the shared prefixes.
        fitting = int(self._usable / max(map(self._row_bytes, group))) - 2
        largest = LARGEST_AUTO_BATCH[self._model.device.type]
        return max(1, min(fitting, largest, *(self._ceilings.get(run.run_id, largest) for run in group)))

    def rows(self, group: Sequence[PlannedRun], sharers: int | None = None) -> int:
        return min(self.of(group, sharers), sum(run.driver.conversation_count for run in group))

    def lower(self, group: Sequence[PlannedRun], rows: int) -> None:
        self._ceilings |= {run.run_id: rows for run in group}

    def reservations(self, group: Sequence[PlannedRun], rows: int) -> Iterator[tuple[Retention, int, int]]:
        """For each pool of the group, its share of the batch: a retention, the caches and the tokens fed to each."""
        by_pool = defaultdict(list)
        for run in group:
            retention = run.spec.cache.retention()
            by_pool[retention.bits, retention.statistics].append(run)
        for alike in by_pool.values():
            retention = alike[0].spec.cache.retention()
            caches = math.ceil(rows * sum(run.spec.sampling.num_beams for run in alike) / len(group))
            # A shared prefix has a cache too, and a compression fills one while it holds another.
            caches += alike[0].driver.shares_batches + bool(retention.compressor)
            yield retention, caches, max(engine_driver(run).longest_stream() for run in alike)


def row_bytes(model: LoadedModel, run: PlannedRun, stream: int) -> int:
    """Estimates the memory that one row of a batch needs, for a stream of so many tokens."""
    config = engine_driver(run).checkpoint.config
    hidden_size = getattr(config, "hidden_size", 0)
    heads = getattr(config, "num_attention_heads", 0)
    retention = run.spec.cache.retention()
    beams = run.spec.sampling.num_beams
    held = min(stream, retention.budget) + GROUP  # its last page is not full
    is_read_whole = engine_driver(run).checkpoint.is_encoder_decoder
    in_full_batch = chunk_tokens(run.spec.runner.chunk_size, LARGEST_AUTO_BATCH[model.device.type])
    chunk = stream if is_read_whole else min(in_full_batch, stream)
    if isinstance(run.spec.cache, Recompute):
        chunk = max(chunk, held)

    cache_bytes = model.token_bytes * held * _POOL_OVERHEAD
    if retention.bits:
        cache_bytes *= (retention.bits + _SCALE_BITS) / (32 if run.spec.model.dtype == "float32" else 16)
    cache_bytes += model.state_bytes * _POOL_OVERHEAD
    caches = beams + 1 if beams > 1 else 1  # the best answer that has ended keeps one too

    logits = engine_driver(run).logit_rows(chunk) * getattr(config, "vocab_size", 0)
    activations = chunk * hidden_size * ACTIVATION_WIDTHS
    # A prompt that evicts, or whose attention is read, has one layer's scores in memory, twice over.
    is_fused = retention.is_plain and model.fuses_prompts
    scores = 0 if is_fused else 2 * heads * chunk * (held + chunk)
    # A method's queries wait beside the keys until it has scored them, and a covariance is as large as a head's width.
    head_width = hidden_size // max(heads, 1)
    logged = min(stream, retention.reads.queries) + retention.reads.query_moments * head_width
    queries = logged * hidden_size * getattr(config, "num_hidden_layers", 0)
    return int(caches * cache_bytes + FLOAT_BYTES * (logits + activations + scores + queries))
