"""Keeps the engine's batch filled with conversations, and lets them share the prefixes that they have in common."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.cache.kv_cache import Cache
from harness.drivers.base import Script
from harness.engine.jobs import Job, Prefill
from harness.engine.loop import Engine, Finished
from harness.runner.observer import Observer

# Fewer tokens are not worth the step that feeds them apart.
_SHORTEST_OPENING = 8


@dataclass
class Twins:
    """Conversations that open with the same prompt. It lives until the last of them has begun."""

    prefix: Prefill | None = None


class PrefixCache:
    """Prefills the system prompt once, and each prompt once for all its samples."""

    def __init__(self, opening: Sequence[int], new_cache: Callable[[], Cache]) -> None:
        self._new_cache = new_cache
        self._opening = Prefill(new_cache(), opening) if len(opening) >= _SHORTEST_OPENING else None

    def attach(self, job: Job, twins: Twins | None) -> None:
        if job.cache.length or job.finish_reason:
            return
        # Each twin feeds the prompt's last token itself, and so gets logits of its own.
        shared = job.stream[:-1]
        opening = self._opening
        if opening is not None and opening.stream == shared[: len(opening.stream)]:
            job.prefix = opening
        if twins is not None and len(shared) > (len(job.prefix.stream) if job.prefix else 0):
            if twins.prefix is None or twins.prefix.stream != shared:
                twins.prefix = Prefill(self._new_cache(), shared)
                twins.prefix.prefix = job.prefix
            job.prefix = twins.prefix


class Batch:
    def __init__(
        self,
        engine: Engine,
        cohorts: Iterable[Sequence[Script]],
        observer: Observer,
        stream: bool = False,
        prefixes: PrefixCache | None = None,
    ) -> None:
        """The conversations of a cohort open with the same prompt."""
        self._engine, self._observer, self._stream, self._prefixes = engine, observer, stream, prefixes
        self._waiting = _in_turn(cohorts)
        self._running: dict[Job, tuple[Script, float]] = {}  # with the share of the turn that a token makes
        self._unfinished = 0.0  # the progress shown for turns that have yet to end

    def run(self, size: int) -> None:
        try:
            self._fill(size)
            for event in self._engine.events():
                script, share = self._running[event.job]
                if isinstance(event, Finished):
                    del self._running[event.job]
                    self._unfinished -= share * len(event.tokens)
                    self._observer.advanced(1 - share * len(event.tokens))
                    self._show("\n")
                    self._advance(script, event, None)
                    self._fill(size)
                else:
                    self._unfinished += share
                    self._observer.advanced(share)
                    self._show(event.text)
                # A finished job holds its cache, which must not count towards the next step's memory.
                del event
        except Exception:
            self._observer.advanced(-self._unfinished)
            raise

    def _fill(self, size: int) -> None:
        while len(self._running) < size and (waiting := next(self._waiting, None)):
            self._advance(waiting[0], None, waiting[1])

    def _advance(self, script: Script, outcome: Finished | None, twins: Twins | None) -> None:
        try:
            request = next(script) if outcome is None else script.send(outcome)
        except StopIteration:
            return
        job = request.job
        if request.fed_earlier:
            self._engine.catch_up(job.cache, job.stream[: request.fed_earlier])
        if self._prefixes is not None:
            self._prefixes.attach(job, twins)
        self._running[job] = (script, 1 / max(request.most_tokens, 1))
        self._show(request.prompt, is_prompt=True)
        self._engine.submit(job)

    def _show(self, text: str, is_prompt: bool = False) -> None:
        if self._stream:
            self._observer.streamed(text, is_prompt)


def _in_turn(cohorts: Iterable[Sequence[Script]]) -> Iterator[tuple[Script, Twins | None]]:
    for cohort in cohorts:
        # Popped, so that nothing here holds the twins' cache once the last has begun.
        waiting = [(script, twins) for twins in [Twins() if len(cohort) > 1 else None] for script in reversed(cohort)]
        while waiting:
            yield waiting.pop()
