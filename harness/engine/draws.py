"""The random numbers of sampling. They follow from the seed, prompt, turn, sample and position alone."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.devices import upload
from harness.records import DrawKind

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed numbers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
_BELOW_ONE = 1 - 2**-24


class HostStream:
    """A stream of numpy's generator, which draws on the host."""

    # Runs that differ only in sampling make the same draws one after another, and those are most of the cost.
    _last: tuple[object, NDArray[np.float32], Any] = (None, np.empty(0, np.float32), None)

    def __init__(self, generator: np.random.Generator, digest: bytes = b"") -> None:
        self._generator = generator
        self.digest = digest

    def exponentials(self, count: int) -> NDArray[np.float32]:
        bits = self._generator.bit_generator
        state = bits.state
        before, draws, after = HostStream._last
        if before == state and len(draws) == count:
            bits.state = after
        else:
            draws = self._generator.standard_exponential(count).astype(np.float32)
            HostStream._last = (state, draws, bits.state)
        return draws


class DeviceStream:
    """A counter-based generator: each draw is a hash of a key and a token's id, which any device can compute."""

    def __init__(self, digest: bytes) -> None:
        self.digest = digest
        self._position = 0

    def next_key(self) -> int:
        digest = hashlib.sha256(self.digest + self._position.to_bytes(8)).digest()
        self._position += 1
        return int.from_bytes(digest[:8], signed=True)

    def exponentials(self, count: int) -> NDArray[np.float32]:
        return exponentials([self], count, torch.device("cpu"))[0].numpy()


RandomStream = HostStream | DeviceStream


def default_draws(device: str) -> DrawKind:
    """Drawing a vocabulary of numbers for each row on the host would take longer than a GPU's whole step."""
    return "host" if device == "cpu" else "device"


def random_stream(seed: int, prompt_id: str, turn: int, sample_index: int, kind: DrawKind = "host") -> RandomStream:
    digest = hashlib.sha256(json.dumps([seed, prompt_id, turn, sample_index]).encode()).digest()
    if kind == "device":
        return DeviceStream(digest)
    return HostStream(np.random.Generator(np.random.PCG64(int.from_bytes(digest))), digest)


def processor_seed(stream: RandomStream, position: int) -> int:
    """Seeds the draws that users' logits processors make at one place of an answer."""
    return int.from_bytes(hashlib.sha256(b"processors" + stream.digest + position.to_bytes(8)).digest()[:7])


def exponentials(streams: Sequence[RandomStream | None], count: int, device: torch.device) -> Tensor:
    """Draws [rows, count] from the exponential distribution. A row without a stream gets ones."""
    draws = None
    is_keyed = np.array([isinstance(stream, DeviceStream) for stream in streams])
    if is_keyed.any():
        keys = [stream.next_key() if isinstance(stream, DeviceStream) else 0 for stream in streams]
        draws = _hashed_exponentials(upload(np.array(keys, np.int64), device), count)
        if is_keyed.all():
            return draws
    width = count if any(isinstance(stream, HostStream) for stream in streams) else 1
    ones = np.ones(width, np.float32)
    rows = [stream.exponentials(count) if isinstance(stream, HostStream) else ones for stream in streams]
    from_host = upload(np.stack(rows), device).expand(-1, count)
    return from_host if draws is None else torch.where(upload(is_keyed[:, None], device), draws, from_host)


def _hashed_exponentials(keys: Tensor, count: int) -> Tensor:
    bits = keys[:, None] + torch.arange(1, count + 1, device=keys.device) * _INCREMENT
    bits.bitwise_xor_(_shifted(bits, 30)).mul_(_MULTIPLIERS[0])
    bits.bitwise_xor_(_shifted(bits, 27)).mul_(_MULTIPLIERS[1])
    bits.bitwise_xor_(_shifted(bits, 31))
    # The smallest draws decide which rare token wins, and near 0 a float32 keeps their digits.
    uniform = _shifted(bits, 11).float().add_(0.5).mul_(2.0**-53).clamp_(max=_BELOW_ONE)
    return uniform.neg_().log1p_().neg_()


def _shifted(bits: Tensor, places: int) -> Tensor:
    """Shifts the bits to the right, as if they had no sign."""
    return (bits >> places).bitwise_and_(2 ** (64 - places) - 1)
