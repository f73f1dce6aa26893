"""The command line in a process of its own, forked from one that has done the slow imports."""

import ctypes
import math
import multiprocessing
import os
import signal
import sys

from harness.cli import program


class Command:
    def __init__(self, words, log, prepare=None):
        """`prepare` runs first in the new process."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        self._log = log
        self.process = context.Process(target=_run, args=([*map(str, words)], log, prepare))
        self.process.start()

    def wait(self):
        """Its exit status and all that it printed."""
        self.process.join()
        return self.process.exitcode, self._log.read_text()


def _run(words, log, prepare):
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    sys.argv = ["harness", *words]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell has its background jobs ignore Ctrl-C
    shorten_timings()
    if prepare is not None:
        prepare()
    sys.exit(program())


def shorten_timings(set_value=setattr):
    """A tiny model's timings would take seconds, and only their own tests need so many steps."""
    from harness.providers.local import paired_timing, timing_plan

    set_value(timing_plan, "_LAP_STEPS", (4,))
    set_value(timing_plan, "_LEAST_S", 1e6)  # or a busy machine would leave pairs untimed
    set_value(paired_timing, "_PRECISION", math.inf)
    set_value(paired_timing, "_MOST_WAITED", math.inf)


def obey_permissions():
    """Linux lets root write anywhere, unless it gives up that capability."""
    if os.geteuid() == 0:
        libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~(1 << 1)  # CAP_DAC_OVERRIDE, among those in effect
        assert libc.capset(header, sets) == 0


def journals(out):
    """The whole lines of each run's journal."""
    texts = {path.parent.name: path.read_bytes() for path in out.glob("runs/*/journal.jsonl")}
    return {run_id: text[: text.rfind(b"\n") + 1] for run_id, text in texts.items()}


def journalled(out):
    return sum(text.count(b"\n") for text in journals(out).values())
