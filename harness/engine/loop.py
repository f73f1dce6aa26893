"""The step loop. Rows join and leave between steps, and each step yields token events."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from harness.cache.kv_cache import Cache
from harness.device.meters import MemoryMeter, keeps_peak, synchronize
from harness.engine.backends.base import Backend, Feed
from harness.engine.jobs import Generation, Job, Output, Prefill
from harness.engine.sampling import ChooseTokens, choose_tokens
from harness.records import Measures, Token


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


@dataclass(eq=False)
class _Row:
    """A job's accounts. Its clock runs only inside steps, so what the caller does between them is never timed."""

    job: Job
    fed_before: int
    tokens: list[Token] = field(default_factory=list)
    batch_sizes: list[int] = field(default_factory=list)
    elapsed_s: float = 0.0
    ttft_s: float | None = None
    peak_memory_bytes: int = 0
    # The seconds spent on each place whose token is yet to come: a beam search gives a token some steps later.
    owed_s: deque[float] = field(default_factory=deque)
    shared_out_s: float = 0.0

    def note_step(self, outputs: list[Output], seconds: float, batch_size: int, peak_bytes: int) -> list[TokenEvent]:
        job = self.job
        self.elapsed_s += seconds
        self.batch_sizes.append(batch_size)
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_bytes)
        if places := job.reached - len(self.tokens) - len(self.owed_s):
            self.owed_s += [(self.elapsed_s - self.shared_out_s) / places] * places
            self.shared_out_s = self.elapsed_s
        events = []
        for output in outputs:
            self.ttft_s = self.ttft_s or self.elapsed_s
            step_s = self.owed_s.popleft()
            if job.finish_reason and output is outputs[-1]:
                step_s += sum(self.owed_s)  # a search goes on past the end of its best answer
            self.tokens.append(
                Token(output.position, output.token_id, output.nll, step_s, job.bytes_at(output.position))
            )
            events.append(TokenEvent(job, self.tokens[-1], output.text))
        return events

    def measures(self) -> Measures:
        cache, ran = self.job.cache, bool(self.batch_sizes)
        ttft_s = self.ttft_s if isinstance(self.job, Generation) else None
        decoding_s = sum(token.step_s for token in self.tokens[1:])
        return Measures(
            prefill_tokens=min(cache.length, self.job.context_tokens) - self.fed_before,
            shared_prefill_tokens=self.job.copied_tokens,
            ttft_s=ttft_s,
            latency_s=self.elapsed_s if ran else None,
            decode_tokens_per_s=(len(self.tokens) - 1) / decoding_s if ttft_s and decoding_s else None,
            batch_size=sum(self.batch_sizes) / len(self.batch_sizes) if ran else None,
            cache_tokens=cache.tokens,
            cache_bytes=self.job.peak_bytes,
            evicted_tokens=cache.evicted,
            peak_memory_bytes=self.peak_memory_bytes or None,
            guarded_tokens=self.job.guarded_tokens,
            allocated_cache_bytes=self.job.allocated_bytes,
        )


class Engine:
    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        chunk_size: int,
        choose: ChooseTokens = choose_tokens,
        metered: bool = True,
    ) -> None:
        """Metering memory changes how the whole process allocates it."""
        self._backend, self._device, self._chunk_size = backend, device, chunk_size
        self._choose = choose
        self._take_peak = MemoryMeter(device).take_peak if metered else lambda: 0
        # Where the system keeps the peak, it is read only as rows come and go: that takes a twentieth of a small step.
        self._reads_each_step = metered and not keeps_peak(device)
        self._rows: list[_Row] = []

    def submit(self, job: Job) -> None:
        """Adds a row to the next step. It may be called while `events` is being read."""
        self._rows.append(_Row(job, fed_before=job.cache.length))

    @torch.inference_mode()
    def catch_up(self, cache: Cache, stream: Sequence[int]) -> None:
        """Brings a cache back to where an earlier process had it. This happens between steps, so no row pays."""
        job = Prefill(cache, stream)
        while cache.length < len(stream):
            self._backend.forward(job.next_feeds(self._chunk_size))
        synchronize(self._device)

    def withdraw(self, job: Job) -> Finished:
        """Takes a job's row out of the batch, finished or not."""
        row = next(row for row in self._rows if row.job is job)
        self._rows.remove(row)
        return Finished(job, row.tokens, row.measures())

    def events(self) -> Iterator[TokenEvent | Finished]:
        while self._rows:
            # Finished rows leave first, so that the jobs submitted in their place join the very next step.
            done = next((row.job for row in self._rows if row.job.finish_reason), None)
            if done is None:
                yield from self.step()
            else:
                yield self.withdraw(done)

    @torch.inference_mode()
    def step(self) -> list[TokenEvent]:
        rows = self._rows
        if not all(row.batch_sizes for row in rows):
            self._take_peak()
        started = self.clock()
        feeds = {job: job.next_feeds(self._chunk_size) for job in dict.fromkeys(row.job.due() for row in rows)}
        logits = self._backend.forward([feed for own in feeds.values() for feed in own])
        outputs = self._absorb(feeds, logits)
        if not outputs:  # reading logits has waited for the device already
            synchronize(self._device)
        seconds = self.clock() - started

        peak_bytes = self._take_peak() if self._reads_each_step or any(row.job.finish_reason for row in rows) else 0
        return [
            event for row in rows for event in row.note_step(outputs.get(row.job, []), seconds, len(rows), peak_bytes)
        ]

    def clock(self) -> float:
        """In seconds. It stands still while a CUDA graph is captured."""
        return time.perf_counter() - self._backend.untimed_s

    def _absorb(self, feeds: dict[Job, list[Feed]], logits: Sequence[Tensor]) -> dict[Job, list[Output]]:
        """The jobs of each class take their logits together."""
        jobs: dict[type[Job], list[Job]] = defaultdict(list)
        wanted: dict[type[Job], list[Tensor]] = defaultdict(list)
        unread = iter(logits)
        for job, own_feeds in feeds.items():
            job.was_fed()
            own_logits = [next(unread) for _ in own_feeds]
            if any(feed.wanted for feed in own_feeds):
                jobs[type(job)].append(job)
                wanted[type(job)] += own_logits
        outputs: dict[Job, list[Output]] = {}
        for kind, alike in jobs.items():
            outputs.update(zip(alike, kind.absorb(alike, wanted[kind], self._choose), strict=True))
        return outputs
