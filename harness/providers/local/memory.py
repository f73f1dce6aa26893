"""Gives each group of runs the batch that it can hold on its device."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Self

from harness.cache import UNBOUNDED, Recompute, Retention
from harness.devices import free_bytes, gpu_places
from harness.engine.loaded_model import LoadedModel
from harness.providers.local.cache_sizes import Extent, Load, ModelShape, Sizes
from harness.providers.local.driver import engine_driver
from harness.runner.plan import PlannedRun
from harness.settings import ModelSettings
from harness.settings.run import chunk_size_on, chunk_tokens
from harness.store.saved_run import SavedRun

# Beyond these a step gains little, and a process that is killed loses every turn in its batch.
LARGEST_AUTO_BATCH = {"cuda": 256, "mps": 64, "cpu": 64}
# Of the free memory. The rest covers what the estimate misses, and other programs.
USABLE_SHARE = {"cuda": 0.8, "mps": 0.5, "cpu": 0.5}

# For one pool: a retention, a number of caches, and the tokens that each is fed.
Reservation = tuple[Retention, int, int]


def workers_on_device(model: ModelSettings, workers_on_machine: int) -> int:
    return math.ceil(workers_on_machine / gpu_places(model.device, model.num_gpus))


class BatchLimits:
    """The batch of each group of one model's runs."""

    def __init__(self, shape: ModelShape, device_type: str, free: float, saved: Mapping[str, SavedRun]) -> None:
        self._largest = LARGEST_AUTO_BATCH[device_type]
        self._usable = USABLE_SHARE[device_type] * free
        # A run that has begun keeps to the size that it had.
        self._ceilings = {run_id: limit for run_id, run in saved.items() if (limit := run.manifest.batch_limit)}
        row = cache(lambda run: Row(shape, run))
        self._batch = cache(lambda group: Batch([row(run) for run in group]))
        self._fitting = cache(self._rows_that_fit)

    @classmethod
    def of_loaded(
        cls, model: LoadedModel, runs: Sequence[PlannedRun], saved: Mapping[str, SavedRun], workers_on_machine: int
    ) -> Self:
        # As if all the cache were on the fullest device: the layers need not be spread evenly.
        free = min(map(free_bytes, model.devices)) / workers_on_device(runs[0].spec.model, workers_on_machine)
        return cls(ModelShape.of(model, engine_driver(runs[0]).checkpoint), model.device.type, free, saved)

    def of(self, group: Sequence[PlannedRun], sharers: int | None = None) -> int:
        """The most rows that the group may have. `sharers` open with each prompt, if not all of the group's do."""
        size = group[0].spec.runner.batch_size
        if not group[0].driver.shares_batches:
            return size if isinstance(size, int) else 1
        ceilings = (self._ceilings.get(run.run_id, self._largest) for run in group)
        return min(self._fitting(tuple(group), sharers), *ceilings)

    def rows(self, group: Sequence[PlannedRun], sharers: int | None = None) -> int:
        return min(self.of(group, sharers), sum(run.driver.conversation_count for run in group))

    def lower(self, group: Sequence[PlannedRun], rows: int) -> None:
        self._ceilings |= {run.run_id: rows for run in group}

    def reservations(self, group: Sequence[PlannedRun], rows: int) -> Iterator[Reservation]:
        return self._batch(tuple(group)).reservations(rows)

    def _rows_that_fit(self, group: tuple[PlannedRun, ...], sharers: int | None) -> int:
        batch = self._batch(group)
        sizes = range(1, self._largest + 1)
        return max(1, bisect_right(sizes, self._usable, key=lambda rows: batch.bytes_needed(rows, sharers)))


class Row:
    """The most that a conversation of one run takes. It is one of `conversations`, or else of the run's own."""

    def __init__(
        self,
        shape: ModelShape,
        run: PlannedRun,
        conversations: Sequence[Sequence[Extent]] | None = None,
        peak_bytes: int | None = None,
    ) -> None:
        """`peak_bytes` is its cache's, where that has been measured."""
        self.driver = engine_driver(run)
        self.load = Load(shape, run.spec.cache.retention())
        conversations = conversations or self.driver.extents
        turns = [turn for conversation in conversations for turn in conversation]
        self.sizes = Sizes(self.load, turns, self.load.tokens_in(peak_bytes) if peak_bytes else UNBOUNDED)
        # A stream that is rendered anew, or truncated, is read whole by each conversation.
        self.starts_over = any(not turn.prompt.start for conversation in conversations for turn in conversation[1:])
        beams = run.spec.sampling.num_beams
        self.caches = beams + 1 if beams > 1 else 1  # the best answer that has ended keeps one too

    def bytes_alone(self, rows: int = 1, most_reading: int | None = None) -> float:
        """What so many take, if each reads its own prompts, and all or `most_reading` do so at once."""
        sizes = self.sizes
        each = self.caches * self.load.cache_bytes(sizes.seen_tokens) + sizes.log_bytes
        # One at a time is compressed, and fills new pages while it holds the old.
        moving = self.load.cache_bytes(sizes.peak_tokens) - self.load.cache_bytes(sizes.seen_tokens)
        scoring = self.load.replay_bytes(sizes.seen_tokens)
        reading = min(rows, most_reading or rows)
        working = reading * self._working_bytes(sizes.longest_stream, rows)
        working += (rows - reading) * self._working_bytes(1, rows)
        return rows * each + working + moving + scoring

    def bytes_after_prefill(self, rows: int) -> float:
        """What so many take besides the prefills of their first prompts."""
        if self.starts_over:
            return self.bytes_alone(rows)
        reads, logs = self._later_reading
        each = self.caches * self.load.cache_bytes(self.sizes.own_tokens) + logs * self.sizes.log_bytes
        return rows * (each + self._working_bytes(reads, rows))

    @cached_property
    def _later_reading(self) -> tuple[int, bool]:
        """The longest text that it reads after a prefill, and whether it compresses any such."""
        schedule = self.load.retention.schedule
        prompts = [turn.prompt for turn in self.sizes.turns]
        unshared = (prompt.stop - (prompt.start or prompt.compressed_at(schedule)) for prompt in prompts)
        # Even a prompt's last token gives the row moments of its own.
        return max(1, *unshared), self.load.retention.reads.query_moments or any(prompt.start for prompt in prompts)

    def chunk(self, text_tokens: int, readers: int) -> int:
        spec = self.driver.spec
        if self.driver.checkpoint.is_encoder_decoder:
            return text_tokens
        chunk = min(text_tokens, chunk_tokens(chunk_size_on(spec.model.device, spec.runner.chunk_size), readers))
        return max(chunk, self.sizes.seen_tokens) if isinstance(spec.cache, Recompute) else chunk

    def _working_bytes(self, text_tokens: int, readers: int) -> float:
        chunk = self.chunk(text_tokens, readers)
        return self.load.working_bytes(chunk, self.sizes.seen_tokens, self.driver.logit_rows(chunk))


class Batch:
    """The memory of one group. A run whose answers are long can come to fill it, so its largest row counts for all."""

    def __init__(self, runs: Sequence[Row]) -> None:
        self._runs = runs
        self._sharers = sum(run.driver.spec.sampling.samples for run in runs)
        self._opening = max(run.sizes.opening_tokens for run in runs)
        first = runs[0]
        self._prefill = Load.of_prefill([run.load for run in runs]) if first.load.retention.shares_prefill else None
        self._has_contexts = any(turn.prompt.question_start for turn in first.sizes.turns)
        self._common_tokens = len(first.driver.common_prefix()) if first.driver.shares_batches else 0

    def bytes_needed(self, rows: int, sharers: int | None = None) -> float:
        """`sharers` open with each prompt, if not all of the group's conversations do."""
        sharers = sharers or self._sharers
        prefill = self._prefill
        first = self._runs[0].load
        total = (prefill or first).cache_bytes(min(self._common_tokens, first.retention.budget))
        if prefill is None:
            # A shared context and a shared prompt keep a cache each, for the conversations that have yet to begin.
            waiting = self._has_contexts + (sharers > 1)
            total += waiting * max(run.load.cache_bytes(run.sizes.seen_tokens) for run in self._runs)
            return total + max(run.bytes_alone(rows) for run in self._runs)

        # The comparison keeps one more prefill, and so may the last context that had several questions.
        total += prefill.cache_bytes(self._opening) + prefill.log_bytes(self._opening)
        if self._sharers == 1 and not self._has_contexts:
            return total + self._runs[0].bytes_alone(rows)
        prefills = _open_prompts(rows, sharers)
        reading = prefill.working_bytes(self._runs[0].chunk(self._opening, prefills), self._opening, logit_rows=0)
        total += prefills * (prefill.cache_bytes(self._opening) + prefill.log_bytes(self._opening) + reading)
        copies = [run.load.cache_bytes(self._opening) for run in self._runs if run.load.copies(prefill)]
        total += min(rows, prefills * self._copiers(prefill).total()) * max(copies, default=0)
        total += max(run.load.replay_bytes(self._opening) for run in self._runs)
        return total + max(run.bytes_after_prefill(rows) for run in self._runs)

    def reservations(self, rows: int) -> Iterator[Reservation]:
        """Sizes each pool for its runs' share of the batch."""
        by_pool = defaultdict(list)
        for run in self._runs:
            by_pool[run.load.pool].append(run)
        prefill = self._prefill if self._runs[0].driver.shares_batches else None
        for pool, alike in by_pool.items():
            caches = math.ceil(rows * sum(run.driver.spec.sampling.num_beams for run in alike) / len(self._runs))
            retention = alike[0].load.retention
            if prefill is None or any(run.starts_over for run in alike):
                # A shared prefix has a cache too, and a compression fills one while it holds another.
                caches += alike[0].driver.shares_batches + bool(retention.compressor)
                yield retention, caches, max(run.sizes.seen_tokens for run in alike)
            else:
                wholes = _open_prompts(rows, self._sharers) * (self._copiers(prefill)[pool] + (pool == prefill.pool))
                tokens_a_row = max(run.sizes.own_tokens for run in alike)
                share_of_prefills = math.ceil(wholes * self._opening / caches)
                yield retention, caches, tokens_a_row + share_of_prefills

    def _copiers(self, prefill: Load) -> Counter[Hashable]:
        """In each pool, the conversations that copy one prompt's prefill whole."""
        pools: Counter[Hashable] = Counter()
        for run in self._runs:
            pools[run.load.pool] += run.driver.spec.sampling.samples * run.load.copies(prefill)
        return pools


def _open_prompts(rows: int, sharers: int) -> int:
    """The prefills that a batch can hold at once. All but the first and the last have all their sharers in it."""
    return min(rows, (rows - 2) // sharers + 2)
