"""The step loop. Rows join and leave between steps, and each step yields token events."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from harness.cache.store import Cache
from harness.engine.backend import Backend
from harness.engine.jobs import Generation, Job, Output, Prefill
from harness.engine.meters import MemoryMeter, synchronize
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
    last_token_s: float = 0.0
    peak_memory_bytes: int = 0

    def note_step(self, outputs: list[Output], seconds: float, batch_size: int, peak_bytes: int) -> list[TokenEvent]:
        self.elapsed_s += seconds
        self.batch_sizes.append(batch_size)
        self.peak_memory_bytes = max(self.peak_memory_bytes, peak_bytes)
        if not outputs:
            return []
        step_s = (self.elapsed_s - self.last_token_s) / len(outputs)
        self.last_token_s = self.elapsed_s
        self.ttft_s = self.ttft_s or self.elapsed_s
        events = []
        for output in outputs:
            cache_bytes = self.job.cache.bytes_at(output.position)
            self.tokens.append(Token(output.position, output.token_id, output.nll, step_s, cache_bytes))
            events.append(TokenEvent(self.job, self.tokens[-1], output.text))
        return events

    def measures(self) -> Measures:
        cache, ran = self.job.cache, bool(self.batch_sizes)
        ttft_s = self.ttft_s if isinstance(self.job, Generation) else None
        decoded = len(self.tokens) - 1
        return Measures(
            prefill_tokens=min(cache.length, self.job.context_tokens) - self.fed_before,
            shared_prefill_tokens=self.job.copied_tokens,
            ttft_s=ttft_s,
            latency_s=self.elapsed_s if ran else None,
            decode_tokens_per_s=decoded / (self.last_token_s - ttft_s) if ttft_s and decoded else None,
            batch_size=sum(self.batch_sizes) / len(self.batch_sizes) if ran else None,
            cache_tokens=cache.tokens,
            cache_bytes=cache.bytes_at(cache.length),
            evicted_tokens=cache.evicted,
            peak_memory_bytes=self.peak_memory_bytes if ran else None,
            guarded_tokens=self.job.guarded_tokens,
        )


class Engine:
    def __init__(self, backend: Backend, device: torch.device, chunk_size: int) -> None:
        self._backend, self._device, self._chunk_size = backend, device, chunk_size
        self._meter = MemoryMeter(device)
        self._rows: list[_Row] = []

    def submit(self, job: Job) -> None:
        """Adds a row to the next step. It may be called while `events` is being read."""
        self._rows.append(_Row(job, fed_before=job.cache.length))

    @torch.inference_mode()
    def catch_up(self, cache: Cache, stream: Sequence[int]) -> None:
        """Brings a cache back to where an earlier process had it. This happens between steps, so no row pays."""
        job = Prefill(cache, stream)
        while cache.length < len(stream):
            self._backend.forward([job.next_feed(self._chunk_size)])
        synchronize(self._device)

    def events(self) -> Iterator[TokenEvent | Finished]:
        while self._rows:
            # Finished rows leave first, so that the jobs submitted in their place join the very next step.
            done = next((row for row in self._rows if row.job.finish_reason), None)
            if done is None:
                yield from self._step()
            else:
                self._rows.remove(done)
                yield Finished(done.job, done.tokens, done.measures())

    @torch.inference_mode()
    def _step(self) -> list[TokenEvent]:
        rows = self._rows
        self._meter.take_peak()
        started = time.perf_counter()
        due = dict.fromkeys(row.job.due() for row in rows)
        logits = self._backend.forward([job.next_feed(self._chunk_size) for job in due])
        outputs = {job: job.absorb(own_logits.float()) for job, own_logits in zip(due, logits, strict=True)}
        synchronize(self._device)
        seconds = time.perf_counter() - started

        peak_bytes = self._meter.take_peak()
        return [
            event for row in rows for event in row.note_step(outputs.get(row.job, []), seconds, len(rows), peak_bytes)
        ]
