"""Continuous batching: keeps the engine's batch full, by starting a waiting conversation whenever one ends."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from harness.drivers.base import Script
from harness.engine.accounting import Finished, TokenEvent
from harness.engine.jobs import Job
from harness.engine.loop import Engine
from harness.runner.observer import Progress
from harness.runner.prefix_cache import PrefixCache, SharedPrompt


@dataclass(frozen=True)
class _Running:
    script: Script
    token_share: float  # of its turn, for the progress bar


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        scripts_by_prompt: Iterable[Sequence[Script]],
        observer: Progress,
        prints_tokens: bool = False,
        prefix_cache: PrefixCache | None = None,
    ) -> None:
        self._engine = engine
        self._observer = observer
        self._prints_tokens = prints_tokens
        self._prefix_cache = prefix_cache
        self._waiting = _one_by_one(scripts_by_prompt)
        self._running: dict[Job, _Running] = {}
        self._partial_turns = 0.0  # the progress shown for turns that have yet to end

    def run(self, batch_size: int) -> None:
        try:
            self._fill(batch_size)
            for event in self._engine.events():
                if isinstance(event, Finished):
                    self._finish_turn(event)
                    self._fill(batch_size)
                else:
                    self._show_token(event)
                # A finished job holds its cache, which must not count towards the next step's memory.
                del event
        except Exception:
            self._observer.advanced(-self._partial_turns)
            raise

    def _fill(self, batch_size: int) -> None:
        while len(self._running) < batch_size:
            waiting = next(self._waiting, None)
            if waiting is None:
                return
            script, shared_prompt = waiting
            self._submit_next_turn(script, None, shared_prompt)

    def _finish_turn(self, finished: Finished) -> None:
        running = self._running.pop(finished.job)
        shown = running.token_share * len(finished.tokens)
        self._partial_turns -= shown
        self._observer.advanced(1 - shown)
        self._print("\n")
        self._submit_next_turn(running.script, finished, None)

    def _submit_next_turn(self, script: Script, last_turn: Finished | None, shared_prompt: SharedPrompt | None) -> None:
        try:
            request = next(script) if last_turn is None else script.send(last_turn)
        except StopIteration:
            return
        job = request.job
        if request.fed_earlier:
            self._engine.catch_up(job.cache, job.stream[: request.fed_earlier])
        if self._prefix_cache is not None:
            self._prefix_cache.attach(job, shared_prompt, request.shares_context)
        self._running[job] = _Running(script, 1 / max(request.most_tokens, 1))
        self._print(request.prompt, is_prompt=True)
        self._engine.submit(job)

    def _show_token(self, event: TokenEvent) -> None:
        share = self._running[event.job].token_share
        self._partial_turns += share
        self._observer.advanced(share)
        self._print(event.text)

    def _print(self, text: str, is_prompt: bool = False) -> None:
        if self._prints_tokens:
            self._observer.streamed(text, is_prompt)


def _one_by_one(scripts_by_prompt: Iterable[Sequence[Script]]) -> Iterator[tuple[Script, SharedPrompt | None]]:
    for scripts in scripts_by_prompt:
        shared_prompt = SharedPrompt() if len(scripts) > 1 else None
        waiting = [(script, shared_prompt) for script in reversed(scripts)]
        # Nothing here may hold the shared prompt's cache once its last conversation has begun.
        del shared_prompt
        while waiting:
            yield waiting.pop()
