"""Measures how much other programs keep this process from its devices."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

if TYPE_CHECKING:
    import torch


_THREADS = Path("/proc/self/task")
# CUDA's context and libraries take memory outside torch's allocator, and so does a desktop.
_OWN_GPU_OVERHEAD = 2 * 10**9


class Contention(NamedTuple):
    seconds: float  # for which the meter ran
    lost_s: float  # the part of them that other programs took


class ContentionMeter:
    """Counts the time for which the process's threads were ready to run, and Linux or a hypervisor ran others."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._waits = _waits_by_thread()
        self._cpu = psutil.cpu_times()

    def read(self) -> Contention | None:
        """None on a system that does not count those waits."""
        waits = _waits_by_thread()
        if not waits:
            return None
        seconds = time.monotonic() - self._started
        # The threads of a step wait for one another, so each one's wait delays the step.
        waited_s = sum(max(0, wait - self._waits.get(thread, 0)) for thread, wait in waits.items())
        cpu = psutil.cpu_times()
        stolen_s = cpu.steal - self._cpu.steal
        busy_s = cpu.user + cpu.system - self._cpu.user - self._cpu.system
        stolen_share = stolen_s / (stolen_s + busy_s) if stolen_s > 0 else 0.0
        return Contention(seconds, min(seconds, waited_s + stolen_share * seconds))


def waited_seconds() -> float:
    """The time for which the process's threads have waited for a core, or 0 where the system does not tell."""
    return sum(_waits_by_thread().values())


def foreign_gpu_bytes(device: "torch.device") -> int:
    """The memory that other processes hold on a GPU. It is the only sign of them that CUDA gives."""
    if device.type != "cuda":
        return 0
    import torch  # not above, since a server's runs are recorded without it

    free, total = torch.cuda.mem_get_info(device)
    unexplained = int(total - free - torch.cuda.memory_reserved(device))
    return unexplained if unexplained > _OWN_GPU_OVERHEAD else 0


def _waits_by_thread() -> dict[str, float]:
    waits = {}
    for file in _THREADS.glob("*/schedstat"):
        with suppress(OSError, IndexError):  # the thread has ended
            waits[file.parent.name] = int(file.read_bytes().split()[1]) / 1e9
    return waits
