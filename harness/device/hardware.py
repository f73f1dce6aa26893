"""Chooses a device and a dtype, and describes the machine."""

import os
import platform
import warnings
from typing import Any

import psutil
import torch

from harness.errors import InputError


def usable_gpus() -> int:
    """Counts the GPUs that torch can use. torch's own count includes those whose driver is too old for it."""
    with warnings.catch_warnings(action="ignore"):  # `unusable_gpus` says it in our words
        return torch.cuda.device_count() if torch.cuda.is_available() else 0


def unusable_gpus() -> str | None:
    """Gives the reason why the machine's GPUs cannot be used, if it has some that cannot."""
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
