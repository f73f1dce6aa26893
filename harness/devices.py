"""The devices that a model runs on: which there are, their memory, and the way to them."""

import ctypes
import errno
import gc
import os
import platform
import re
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.errors import InputError
from harness.python_gc import owns_process

Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")

_STATUS = Path("/proc/self/status")
_CLEAR_REFS = Path("/proc/self/clear_refs")
_RESET_PEAK = "5"
# glibc's numbers for these options
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Sends an array to a device without waiting for it. On a CPU, the tensor shares the array's memory."""
    # CUDA copies the array aside before it returns. MPS may read it after it has been freed.
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type != "mps")


def synchronize(device: torch.device) -> None:
    """Waits for the device, and for every other GPU in use, since a model's layers may be spread over several."""
    if device.type == "cuda":
        for index in filter(torch.cuda.memory_reserved, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


class Stopwatch:
    """Times a part of a step. On a CUDA GPU it marks the device's queue, so that the step waits no more than before."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._mark()
        self._end = self._start

    def stop(self) -> None:
        self._end = self._mark()

    def seconds(self) -> float:
        if self._device.type != "cuda":
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1e3

    def _mark(self) -> Any:
        if self._device.type == "cuda":
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        if self._device.type == "mps":
            synchronize(self._device)
        return time.perf_counter()


def usable_gpus() -> int:
    """Counts the GPUs that torch can use. torch's own count includes those whose driver is too old for it."""
    with warnings.catch_warnings(action="ignore"):  # `unusable_gpus` says it in our words
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def unusable_gpus() -> str | None:
    """Why the machine's GPUs cannot be used, if it has some that cannot."""
    if usable_gpus() or not torch.cuda.device_count():
        return None
    return (
        f"torch {torch.__version__} cannot start CUDA on this machine's GPU, most likely because the driver is too "
        "old for it. Update the driver, or install a build of torch for an older CUDA."
    )


def gpu_places(device: str, gpus_each: int) -> int:
    """Counts the workers that can each have GPUs of their own. Under `cuda:N`, they would all use the same one."""
    return max(1, usable_gpus() // gpus_each) if device == "cuda" else 1


def has_device(device: str) -> bool:
    kind, _, index = device.partition(":")
    if kind == "cuda":
        return int(index or 0) < usable_gpus()
    return kind != "mps" or torch.backends.mps.is_available()


def choose_device(requested: str) -> str:
    if requested == "auto":
        return next(filter(has_device, ("cuda", "mps", "cpu")))
    reason = unusable_gpus() if requested.startswith("cuda") else None
    if reason:
        raise InputError(f"model.device={requested} cannot run: {reason} Until then, use model.device=cpu.")
    if not has_device(requested):
        raise InputError(f"model.device={requested} is not on this machine. Use model.device={choose_device('auto')}.")
    return requested


def choose_dtype(requested: str, device: str, stored: torch.dtype | None, load_8bit: bool = False) -> str:
    """Resolves `model.dtype`. `stored` is the checkpoint's own dtype."""
    if requested == "float16" and load_8bit:
        raise InputError(
            "model.load_8bit cannot run in float16: the 8-bit products overflow it before they are scaled, and the "
            "logits become NaN. Use model.dtype=auto, bfloat16 or float32."
        )
    if requested != "auto":
        return requested
    if device == "cpu":
        # Most CPUs are several times slower in 16 bits, and on the rest its rounding would blur a comparison.
        return "float32"
    native_bfloat16 = device == "mps" or torch.cuda.get_device_capability(device)[0] >= 8
    if load_8bit:
        return "bfloat16" if native_bfloat16 else "float32"
    return "bfloat16" if native_bfloat16 and stored != torch.float16 else "float16"


def take_share(worker: int, workers: int, gpus_each: int = 1) -> None:
    """Confines this process to its part of a machine: its GPUs, and a share of the cores."""
    gpus = usable_gpus()
    if gpus:
        torch.cuda.set_device(worker * gpus_each % gpus)
    torch.set_num_threads(max(1, usable_cores() // workers))


def usable_cores() -> int:
    """Counts the physical cores, or fewer where a scheduler allows fewer."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allowed = min(allowed, int(os.environ.get("SLURM_CPUS_ON_NODE", allowed)))  # not every cluster binds its jobs
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def describe_hardware(device: str) -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.processor(),
        "cpu_count": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") and has_device(device) else None,
    }


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + unused)
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    resident = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - resident for limit in _group_limits())])


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    # Only CUDA's allocator has an error of its own.
    words = ("out of memory", "can't allocate memory", "not enough memory", "std::bad_alloc")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)


def release() -> None:
    """Hands back what nothing refers to any more."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def keeps_resident_peak(device: torch.device) -> bool:
    return device.type == "cpu" and os.access(_CLEAR_REFS, os.W_OK)


class MemoryMeter:
    """The allocator's peak on CUDA, and resident memory on a CPU. Making one discards what earlier work left."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        gc.collect()
        if device.type != "cpu":
            getattr(torch, device.type).empty_cache()
        elif sys.platform == "linux":
            _settle_allocator()
        self.take_peak()

    def take_peak(self) -> int:
        """The peak in bytes since the last call, or the present use where the system keeps no peak."""
        if self._device.type == "cuda":
            return sum(map(_take_gpu_peak, range(torch.cuda.device_count())))
        if self._device.type == "mps":
            return int(torch.mps.current_allocated_memory())
        try:
            peak = re.search(rb"VmHWM:\s*(\d+) kB", _STATUS.read_bytes())
            _CLEAR_REFS.write_text(_RESET_PEAK)
        except OSError:
            peak = None
        return int(peak[1]) * 1024 if peak else int(psutil.Process().memory_info().rss)


def _group_limits() -> Iterator[int]:
    """The limits that a container or Slurm sets. Past one, the kernel kills the process with no error to catch."""
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in ("", "memory"):
                innermost = Path(name.lstrip("/"))
                for group in (innermost, *innermost.parents):
                    file = _GROUPS / controller / group / ("memory.limit_in_bytes" if controller else "memory.max")
                    with suppress(OSError, ValueError):
                        yield int(file.read_text())


def _settle_allocator() -> None:
    """Returns free memory to the system, and fixes the size from which blocks are returned as soon as they are freed.

    Left alone, glibc raises that size as a process runs. Large tensors then leave holes in the heap, and the same
    run's peak moves by a quarter with what came before it. A size below 2 MiB slows prefill with page faults.
    That cannot be undone, and it slows other NumPy code, so a Python caller's process is spared.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        return
    if owns_process():
        libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
    libc.malloc_trim(0)


def _take_gpu_peak(index: int) -> int:
    peak = torch.cuda.max_memory_allocated(index)
    if peak:
        torch.cuda.reset_peak_memory_stats(index)
    return peak
