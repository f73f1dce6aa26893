"""Estimates the memory that runs need on their device, and how many rows fit there."""

import math
from collections.abc import Sequence

from harness.cache import GROUP, Recompute
from harness.devices import free_bytes, gpu_places
from harness.engine.loaded_model import LoadedModel
from harness.providers.local.driver import engine_driver
from harness.runner.plan import PlannedRun
from harness.settings.run import chunk_tokens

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


def rows_that_fit(model: LoadedModel, runs: Sequence[PlannedRun], workers_on_machine: int) -> int:
    """Picks one batch size for all of a model's runs.

    The run that needs most memory sets it, so that their caches compare.
    """
    places = gpu_places(runs[0].spec.model.device, runs[0].spec.model.num_gpus)
    workers_on_device = math.ceil(workers_on_machine / places)
    # As if all the cache were on the fullest device: the layers need not be spread evenly.
    usable = min(map(free_bytes, model.devices)) * _USABLE[model.device.type] / workers_on_device
    neediest = max(
        (row_bytes(model, run, engine_driver(run).longest_stream()) for run in runs if run.driver.shares_batches),
        default=1,
    )
    # Two more caches hold the shared prefixes.
    return max(1, min(LARGEST_AUTO_BATCH[model.device.type], int(usable / neediest) - 2))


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
