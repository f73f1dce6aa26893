"""Foretells a local model's memory and its runs' batches from its config and files, without loading its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.devices import free_bytes
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.models.placement import devices_of, weight_limits
from harness.engine.models.sources import find_file
from harness.engine.models.weights import weights_bytes
from harness.engine.native import native_linears
from harness.providers.local.cache_sizes import ModelShape
from harness.providers.local.driver import engine_driver
from harness.providers.local.memory import BatchLimits, Row, workers_on_device
from harness.runner.plan import PlannedRun, batch_groups
from harness.store.saved_run import SavedRun


@dataclass(frozen=True)
class RunForecast:
    conversation_bytes: int
    rows: int | None  # None where `auto` or `max` depends on what is not known here
    least_bytes: int  # of the smallest batch that it may take


@dataclass(frozen=True)
class Forecast:
    weights: int | None  # None for quantised files that have yet to be downloaded
    workers: int  # on this machine
    free: int | None  # for each worker, before the weights load. None on a cluster
    room: int | None  # what the weights then leave for a batch, which is negative if they do not fit
    runs: Mapping[PlannedRun, RunForecast]


def forecast(runs: Sequence[PlannedRun], saved: Mapping[str, SavedRun], workers_here: int) -> Forecast:
    """`runs` have one model. With no `workers_here`, they run on a cluster."""
    checkpoint = engine_driver(runs[0]).checkpoint
    settings = checkpoint.settings
    shape = ModelShape.of_config(checkpoint)
    weights = _weights(checkpoint, runs_here=workers_here > 0)
    free = room = None
    if workers_here:
        free = min(map(free_bytes, devices_of(settings))) // workers_on_device(settings, workers_here)
        room = None if weights is None else free - _on_each_device(checkpoint, weights)
    limits = BatchLimits(shape, torch.device(settings.device).type, room or 0, saved)

    by_run = {}
    for group in batch_groups(runs):
        is_auto = group[0].driver.shares_batches
        # A trial makes as many rows as it is asked for.
        rows = limits.of(group) if group[0].driver.takes_turns else limits.rows(group)
        for run in group:
            row = Row(shape, run)
            least = row.bytes_alone(1 if is_auto else rows)
            is_unknown = (is_auto and room is None) or run.spec.runner.batch_size == "max"
            by_run[run] = RunForecast(int(row.bytes_alone()), None if is_unknown else rows, int(least))
    return Forecast(weights, workers_here, free, room, by_run)


def _weights(checkpoint: Checkpoint, runs_here: bool) -> int | None:
    settings = checkpoint.settings
    is_stored_narrow = checkpoint.whole_config.dtype in (torch.float16, torch.bfloat16)
    stays_narrow = runs_here and is_stored_narrow and native_linears(checkpoint) is not None
    known = weights_bytes(checkpoint, 2 if stays_narrow else getattr(torch, settings.dtype).itemsize)
    if known is not None:
        return known
    config = find_file(settings.name, "config.json", settings.revision)
    files = Path(config).parent.glob("*.safetensors") if config else ()
    return sum(file.stat().st_size for file in files) or None


def _on_each_device(checkpoint: Checkpoint, weights: int) -> int:
    settings = checkpoint.settings
    share = weights // settings.num_gpus
    if not (settings.cpu_offloading or settings.max_cpu_memory):
        return share
    return min(share, next(iter((weight_limits(settings) or {}).values())))  # the first is of a device that computes
