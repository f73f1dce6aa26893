"""Keeps the engine's batch filled with a task's conversations."""

import itertools
from collections.abc import Iterator

from harness.engine.jobs import Job
from harness.engine.loop import Engine, Finished
from harness.runner.observer import Observer
from harness.runner.task import Script


class Batch:
    def __init__(self, engine: Engine, scripts: Iterator[Script], observer: Observer, stream: bool) -> None:
        self._engine, self._waiting, self._observer, self._stream = engine, scripts, observer, stream
        self._running: dict[Job, tuple[Script, float]] = {}  # with the share of the turn that a token makes

    def run(self, size: int) -> None:
        for script in itertools.islice(self._waiting, size):
            self._resume(script, None)
        for event in self._engine.events():
            script, share = self._running[event.job]
            if isinstance(event, Finished):
                del self._running[event.job]
                self._observer.advanced(1 - share * len(event.tokens))
                self._show("\n")
                self._resume(script, event)
            else:
                self._observer.advanced(share)
                self._show(event.text)
            # A finished job holds its cache, which must not count towards the next step's memory.
            del event

    def _resume(self, script: Script, outcome: Finished | None) -> None:
        try:
            request = next(script) if outcome is None else script.send(outcome)
        except StopIteration:
            if (following := next(self._waiting, None)) is not None:
                self._resume(following, None)
            return
        self._running[request.job] = (script, 1 / max(request.most_tokens, 1))
        self._show(request.prompt, is_prompt=True)
        self._engine.submit(request.job)

    def _show(self, text: str, is_prompt: bool = False) -> None:
        if self._stream:
            self._observer.streamed(text, is_prompt)
