"""Runs steps in another process, which can be stopped at a deadline and replaced once CUDA has failed in it."""

import gc
import multiprocessing
import pkgutil
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from harness.python_gc import own_process

# Takes a case's name, and what was found. That has a `status`: passed, failed, measured, skipped or left out.
Report = Callable[[str, dict[str, Any]], None]


class StepError(Exception):
    """A step raised an error, or its process died."""


class Worker:
    def __init__(self) -> None:
        self._running: tuple[multiprocessing.process.BaseProcess, Connection] | None = None

    def run(self, function: str, arguments: tuple[Any, ...], seconds: float, report: Report) -> None:
        """Calls `module:name` with a `Report` and the arguments. It raises TimeoutError or StepError."""
        deadline = time.monotonic() + seconds
        process, pipe = self._running = self._running or _start()
        try:
            pipe.send((function, arguments))
            while (left := deadline - time.monotonic()) > 0 and pipe.poll(left):
                message = pipe.recv()
                if message is None:
                    return
                if isinstance(message, StepError):
                    self.stop()
                    raise message
                report(*message)
        except (EOFError, ConnectionError):
            self.stop()
            raise StepError(f"its process died with the exit code {process.exitcode}") from None
        self.stop()
        raise TimeoutError

    def stop(self) -> None:
        if self._running:
            process, pipe = self._running
            self._running = None
            process.kill()
            process.join()
            pipe.close()


def _start() -> tuple[multiprocessing.process.BaseProcess, Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()
    return process, ours


def _serve(pipe: Connection) -> None:
    with own_process(), suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # these say that the command has ended
        while True:
            name, arguments = pipe.recv()
            try:
                pkgutil.resolve_name(name)(lambda *case: pipe.send(case), *arguments)
            except ModuleNotFoundError as error:
                pipe.send(StepError(f"{error}. Run `make install`, or bring the file that `make gpu-pack` writes."))
            except Exception:
                pipe.send(StepError(traceback.format_exc().strip()))
            else:
                gc.collect()  # so that the next step finds none of this one's caches or graphs
                pipe.send(None)
