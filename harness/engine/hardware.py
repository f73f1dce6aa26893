"""Chooses a device and a dtype, and describes the machine."""

import os
import platform
from typing import Any

import psutil
import torch

from harness.errors import InputError


def choose_device(requested: str) -> str:
    gpus, has_mps = torch.cuda.device_count(), torch.backends.mps.is_available()
    if requested == "auto":
        return "cuda" if gpus else "mps" if has_mps else "cpu"
    kind, _, index = requested.partition(":")
    if (kind == "cuda" and int(index or 0) >= gpus) or (kind == "mps" and not has_mps):
        raise InputError(f"model.device={requested} is not on this machine. Use model.device={choose_device('auto')}.")
    return requested


def choose_dtype(requested: str, device: str, stored: torch.dtype | None) -> str:
    """`stored` is the checkpoint's own dtype."""
    if requested != "auto":
        return requested
    if device == "cpu":
        # Most CPUs are several times slower in 16 bits, and on the rest its rounding would blur a comparison.
        return "float32"
    native_bfloat16 = device == "mps" or torch.cuda.get_device_capability(device)[0] >= 8
    return "bfloat16" if native_bfloat16 and stored != torch.float16 else "float16"


def describe_hardware(device: str) -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.processor(),
        "cpu_count": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    }
