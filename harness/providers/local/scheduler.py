"""Continuous batching: keeps the engine's batch full, by starting a waiting conversation whenever one ends."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from harness.cache.kv_cache import Cache
from harness.engine.jobs import Job, Prefill
from harness.engine.loop import Engine, Finished, TokenEvent
from harness.providers.local.driver import Script
from harness.runner.observer import Progress

# Fewer tokens are not worth the step that feeds them apart.
_SHORTEST_PREFIX = 8


@dataclass
class SharedPrompt:
    """The prompt that several conversations open with. Its cache lives until the last of them has begun."""

    prefill: Prefill | None = None


class PrefixCache:
    """Prefills the system prompt, each context and each prompt once for all that share them."""

    def __init__(self, common_prefix: Sequence[int], new_cache: Callable[[], Cache]) -> None:
        self._new_cache = new_cache
        self._common = Prefill(new_cache(), common_prefix) if len(common_prefix) >= _SHORTEST_PREFIX else None
        self._context = SharedPrompt()  # the latest that has several questions

    def attach(self, job: Job, shared: SharedPrompt | None, shares_context: bool = False) -> None:
        """Makes a job with an empty cache wait for the longest prefix that it shares, and then fork that cache."""
        if job.cache.length or job.finish_reason:
            return
        # Each job feeds the prompt's last token itself, and so gets logits of its own.
        prompt = job.stream[: min(len(job.stream) - 1, job.cache.exact_until)]
        if self._common is not None and self._common.stream == prompt[: len(self._common.stream)]:
            job.prefix = self._common
        question_start = job.cache.prompts[0].question_start if job.cache.prompts else None
        # Runs that compress before the question share a context, and not what follows it.
        if question_start and (shares_context or (shared is not None and job.cache.retention.compressor)):
            self._wait_for(job, self._context, prompt[:question_start])
        if shared is not None:
            self._wait_for(job, shared, prompt)

    def _wait_for(self, job: Job, shared: SharedPrompt, tokens: list[int]) -> None:
        if len(tokens) <= (len(job.prefix.stream) if job.prefix else 0):
            return
        if shared.prefill is None or shared.prefill.stream != tokens:
            shared.prefill = Prefill(self._new_cache(), tokens)
            shared.prefill.prefix = job.prefix
        job.prefix = shared.prefill


class JobWatcher(Protocol):
    """Is shown the jobs between steps, so that what it does is in nobody's time."""

    def started(self, script: Script, job: Job) -> None: ...

    def stepped(self, job: Job) -> None:
        """Is called for each token of the job, and before its script learns that it has ended."""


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
        watcher: JobWatcher | None = None,
    ) -> None:
        self._engine = engine
        self._observer = observer
        self._prints_tokens = prints_tokens
        self._prefix_cache = prefix_cache
        self._watcher = watcher
        self._waiting = _one_by_one(scripts_by_prompt)
        self._running: dict[Job, _Running] = {}
        self._partial_turns = 0.0  # the progress shown for turns that have yet to end

    def run(self, batch_size: int) -> None:
        try:
            self._fill(batch_size)
            for event in self._engine.events():
                if self._watcher is not None:
                    self._watcher.stepped(event.job)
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
        if self._watcher is not None:
            self._watcher.started(script, job)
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
