"""The step loop. A step schedules each job's next tokens, runs the model once, samples, and shares out its cost.

Jobs join and leave the batch between steps.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.cache.kv_cache import Cache
from harness.devices import MemoryMeter, keeps_resident_peak, synchronize
from harness.engine.backends.base import Backend, Feed
from harness.engine.jobs import Generation, Job, Output, Prefill
from harness.engine.sampling import ChooseTokens, choose_tokens
from harness.records import Measures, Token
from harness.settings.run import ChunkSize, chunk_size_on, chunk_tokens

# What each job feeds in a step. A beam search has a feed for each beam, and any other job has one.
Schedule = dict[Job, list[Feed]]


@dataclass(frozen=True)
class TokenEvent:
    job: Job
    token: Token
    text: str


@dataclass(frozen=True)
class Finished:
    job: Job
    tokens: list[Token]
    measures: Measures


@dataclass(frozen=True)
class _StepCost:
    seconds: float
    batch_size: int
    peak_memory_bytes: int


class Engine:
    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        chunk_size: ChunkSize,
        choose: ChooseTokens = choose_tokens,
        metered: bool = True,
    ) -> None:
        """Pass `metered=False` where peak memory is not wanted, since metering changes how the process allocates."""
        self._backend = backend
        self._device = device
        self._chunk_size = chunk_size_on(device.type, chunk_size)
        self._choose = choose
        self._meter = MemoryMeter(device) if metered else None
        self._has_high_water_mark = keeps_resident_peak(device)
        self._running: dict[Job, _JobStats] = {}  # the batch

    def submit(self, job: Job) -> None:
        """Adds a job to the next step. It may be called while `events` is being read."""
        self._running[job] = _JobStats(job)

    def withdraw(self, job: Job) -> Finished:
        """Takes a job out of the batch, finished or not."""
        return self._running.pop(job).close()

    def clear(self) -> None:
        self._running.clear()

    def events(self) -> Iterator[TokenEvent | Finished]:
        """Steps until the batch is empty, and yields each token and each finished job."""
        while self._running:
            # Finished jobs leave first, so that those submitted in their place join the very next step.
            finished = next((job for job in self._running if job.finish_reason), None)
            if finished is None:
                yield from self.step()
            else:
                yield self.withdraw(finished)

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        if self._meter and not all(stats.has_run for stats in self._running.values()):
            self._take_peak(self._meter)  # a new job's peak starts here
        started = self.clock()
        schedule = self._schedule()
        logits = self._forward(schedule)
        outputs = self._sample(logits)
        seconds = self.clock() - started
        cost = _StepCost(seconds, len(self._running), self._peak_memory())
        return [event for job, stats in self._running.items() for event in stats.add_step(outputs.get(job, ()), cost)]

    def clock(self) -> float:
        """Seconds, which stand still while a CUDA graph is captured."""
        return time.perf_counter() - self._backend.untimed_s

    @torch.inference_mode()
    def catch_up(self, cache: Cache, stream: Sequence[int]) -> None:
        """Prefills a conversation that was rebuilt from its journal. This happens between steps, so no job pays."""
        job = Prefill(cache, stream)
        while cache.length < len(stream):
            self._backend.forward(job.next_feeds(chunk_tokens(self._chunk_size, reading_rows=1)))
        synchronize(self._device)

    def _schedule(self) -> Schedule:
        """Each job feeds one token or one chunk of its prompt. Jobs that wait for a shared prefix feed that, once."""
        for job in self._running:
            job.fork_finished_prefix()
        fed = dict.fromkeys(job.job_to_feed() for job in self._running)
        tokens = chunk_tokens(self._chunk_size, sum(job.is_reading for job in fed))
        return {job: job.next_feeds(tokens) for job in fed}

    def _forward(self, schedule: Schedule) -> dict[Job, list[Tensor]]:
        """Runs the model on all the feeds at once. Jobs that wanted no logits are left out of the result."""
        all_logits = iter(self._backend.forward([feed for feeds in schedule.values() for feed in feeds]))
        by_job = {}
        for job, feeds in schedule.items():
            job.was_fed()
            logits = [next(all_logits) for _ in feeds]
            if any(feed.num_logits for feed in feeds):
                by_job[job] = logits
        return by_job

    def _sample(self, logits: dict[Job, list[Tensor]]) -> dict[Job, list[Output]]:
        """Turns logits into tokens, for all the jobs of one class together. This is the step's wait for the device."""
        if not logits:
            synchronize(self._device)  # nothing is read back, and the step's time must still include the prefill
        jobs_by_class: dict[type[Job], list[Job]] = defaultdict(list)
        for job in logits:
            jobs_by_class[type(job)].append(job)
        outputs: dict[Job, list[Output]] = {}
        for job_class, jobs in jobs_by_class.items():
            rows = [row for job in jobs for row in logits[job]]
            outputs.update(zip(jobs, job_class.take_logits(jobs, rows, self._choose), strict=True))
        return outputs

    def _peak_memory(self) -> int:
        # Linux tracks a high-water mark. Reading it costs 5% of a small step, so wait until a job ends.
        # On a GPU the unused room changes from step to step, so each step has a peak of its own.
        must_read = not self._has_high_water_mark or any(job.finish_reason for job in self._running)
        return self._take_peak(self._meter) if self._meter and must_read else 0

    def _take_peak(self, meter: MemoryMeter) -> int:
        """Leaves out the room that was reserved and not used, which depends on the plan and not on the cache."""
        spare = self._backend.take_spare_bytes()
        return meter.take_peak() - spare


class _JobStats:
    """What one job has cost and yielded. Its clock runs only inside steps, so the caller's own work is never timed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        starts_over = not (job.finish_reason or job.cache.can_grow(job.cache.length, job.context_tokens))
        self._fed_before = 0 if starts_over else job.cache.length
        self._tokens: list[Token] = []
        self._batch_sizes: list[int] = []
        self._elapsed_s = 0.0
        self._step_share_s = 0.0
        self._ttft_s: float | None = None
        self._removed_share: float | None = None  # when its first token came
        self._peak_memory_bytes = 0
        # The seconds spent on each position whose token is yet to come. A beam search gives a token some steps later.
        self._pending_s: deque[float] = deque()
        self._assigned_s = 0.0

    @property
    def has_run(self) -> bool:
        return bool(self._batch_sizes)

    def add_step(self, outputs: Sequence[Output], cost: _StepCost) -> list[TokenEvent]:
        job = self._job
        self._elapsed_s += cost.seconds
        self._step_share_s += cost.seconds / cost.batch_size
        self._batch_sizes.append(cost.batch_size)
        self._peak_memory_bytes = max(self._peak_memory_bytes, cost.peak_memory_bytes)
        new_positions = job.positions_with_logits - len(self._tokens) - len(self._pending_s)
        if new_positions:
            if self._removed_share is None and isinstance(job, Generation):
                self._removed_share = job.cache.removed_share
            self._pending_s += [(self._elapsed_s - self._assigned_s) / new_positions] * new_positions
            self._assigned_s = self._elapsed_s
        if outputs and self._ttft_s is None:
            self._ttft_s = self._elapsed_s

        events = []
        for output in outputs:
            step_s = self._pending_s.popleft()
            if job.finish_reason and output is outputs[-1]:
                step_s += sum(self._pending_s)  # a search goes on past the end of its best answer
            token = Token(output.position, output.token_id, output.nll, step_s, job.bytes_at(output.position))
            self._tokens.append(token)
            events.append(TokenEvent(job, token, output.text))
        return events

    def close(self) -> Finished:
        job = self._job
        ttft_s = self._ttft_s if isinstance(job, Generation) else None
        decoding_s = sum(token.step_s for token in self._tokens[1:])
        compressions = job.cache.compressions
        compression = next((found for found in compressions if not found.is_in_answer), None)
        in_answer = [found for found in compressions if found.is_in_answer]
        latest = in_answer[-1] if in_answer else compression
        measures = Measures(
            prefill_tokens=min(job.cache.length, job.context_tokens) - self._fed_before,
            shared_prefill_tokens=job.copied_tokens,
            ttft_s=ttft_s,
            latency_s=self._elapsed_s if self.has_run else None,
            decode_tokens_per_s=(len(self._tokens) - 1) / decoding_s if ttft_s and decoding_s else None,
            batch_size=sum(self._batch_sizes) / len(self._batch_sizes) if self.has_run else None,
            cache_tokens=job.cache.tokens,
            cache_bytes=job.peak_bytes,
            evicted_tokens=job.cache.evicted,
            peak_memory_bytes=self._peak_memory_bytes or None,
            guarded_tokens=job.guarded_tokens,
            allocated_cache_bytes=job.allocated_bytes,
            compressed_cache_bytes=compression.size_bytes if compression else None,
            removed_share=latest.removed_share if latest else self._removed_share,
            compression_s=compression.seconds() if compression else None,
            answer_compression_s=sum(found.seconds() for found in in_answer) if in_answer else None,
            step_share_s=self._step_share_s,
        )
        return Finished(job, self._tokens, measures)
