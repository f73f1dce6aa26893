"""How much memory there is, and how to tell that it ran out."""

import errno
import gc
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + unused)
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    resident = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - resident for limit in _group_limits())])


def _group_limits() -> Iterator[int]:
    """Gives the limits that a container or Slurm sets.

    Past one, the kernel kills the process with no error to catch.
    """
    with suppress(OSError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controller, name = line.split(":", 2)
            if controller in ("", "memory"):
                innermost = Path(name.lstrip("/"))
                for group in (innermost, *innermost.parents):
                    file = _GROUPS / controller / group / ("memory.limit_in_bytes" if controller else "memory.max")
                    with suppress(OSError, ValueError):
                        yield int(file.read_text())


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
