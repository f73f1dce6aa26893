"""Whole numbers packed into bytes, with a lowest value and a step for each group, as in KIVI (arXiv 2402.02750)."""

import math

import torch
from torch import Tensor

from harness.cache.strategies.base import GROUP

SCALE_DTYPE = torch.float16
_LARGEST = torch.finfo(SCALE_DTYPE).max


def value_groups(dim: int) -> int:
    return 1 if dim % GROUP else dim // GROUP


def quantise_keys(keys: Tensor, is_held: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Turns [..., tokens, dim] to codes and to scales [..., 2, dim], which only the held [..., tokens] keys set."""
    keys = keys.float()
    is_evicted = ~is_held[..., None]
    lowest = keys.masked_fill(is_evicted, math.inf).amin(dim=-2, keepdim=True)
    highest = keys.masked_fill(is_evicted, -math.inf).amax(dim=-2, keepdim=True)
    scales = _scales(lowest, highest, bits)
    return _pack(_codes(keys, *scales, bits), bits), torch.cat(scales, dim=-2)


def quantise_values(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Turns [..., dim] to codes and to scales [..., 2, value_groups]."""
    parts = values.float().unflatten(-1, (value_groups(values.shape[-1]), -1))
    scales = _scales(parts.amin(dim=-1, keepdim=True), parts.amax(dim=-1, keepdim=True), bits)
    return _pack(_codes(parts, *scales, bits).flatten(-2), bits), torch.cat(scales, dim=-1).mT


def dequantise_keys(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    """Turns codes back into float32 keys. Each key comes with the scales [..., 2, dim] of its group."""
    lowest, step = scales.unbind(dim=-2)
    return torch.addcmul(lowest, _unpack(codes, bits), step)


def dequantise_values(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    lowest, step = scales[..., None].unbind(dim=-3)
    parts = _unpack(codes, bits).unflatten(-1, (scales.shape[-1], -1))
    return torch.addcmul(lowest, parts, step).flatten(-2)


def _scales(lowest: Tensor, highest: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Gives the lowest value and the step, as they are stored."""
    step = (highest - lowest) / (2**bits - 1)
    return lowest.clamp(-_LARGEST, _LARGEST).to(SCALE_DTYPE), step.clamp(0, _LARGEST).to(SCALE_DTYPE)


def _codes(values: Tensor, lowest: Tensor, step: Tensor, bits: int) -> Tensor:
    return (values - lowest.float()).div_(step.float()).nan_to_num_(0.0).round_().clamp_(0, 2**bits - 1).to(torch.uint8)


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Packs [..., dim] to [..., dim * bits / 8]. The channels of one byte lie a half or a quarter of a head apart."""
    packed, *others = codes.chunk(8 // bits, dim=-1)
    for number, part in enumerate(others, start=1):
        packed = packed | part << number * bits
    return packed


def _unpack(packed: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return packed.float()
    middle = [packed >> shift & 2**bits - 1 for shift in range(bits, 8 - bits, bits)]
    return torch.cat([packed & 2**bits - 1, *middle, packed >> 8 - bits], dim=-1).float()
