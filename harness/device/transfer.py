"""Sends arrays to a device without waiting for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.integer[Any]]
Booleans = NDArray[np.bool_]


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Sends an array to a device. On a CPU, the tensor shares the array's memory."""
    # CUDA copies the array aside before it returns. MPS may read it after it has been freed.
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type != "mps")
