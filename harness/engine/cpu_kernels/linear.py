"""Linear layers that widen 16-bit weights in registers, and the arithmetic on one token between those layers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from harness.engine.cpu_kernels.jit import kernel
from harness.engine.cpu_kernels.openmp import together
from harness.engine.cpu_kernels.vectors import (
    LANES,
    LINE,
    LN2_HIGH,
    LN2_LOW,
    LOG2_E,
    ROUNDER,
    ROWS,
    bits_of_float,
    dots,
    float_from_bits,
    spread_dots,
)

Floats = NDArray[np.float32]
Weights = NDArray[Any]  # [outputs, inputs], from `as_weights`
Linear = tuple[Weights, Floats]  # with its bias, which may be empty

# Six tokens stay in the first cache while a block of rows passes from the second, where a block of tokens stays too.
_BLOCK_ROWS = 32
_BLOCK_TOKENS = 96
_BYTES_AHEAD = 10_000
_by_six, _by_four, _by_two, _by_one = (dots(ROWS, tokens) for tokens in (6, 4, 2, 1))
_single = dots(1, 1)
_STREAMS = min(8, LANES)
_by_streams = spread_dots(_STREAMS, _BYTES_AHEAD // _STREAMS)

_f = np.float32


def as_weights(tensor: torch.Tensor) -> Weights:
    """Views a tensor as the array that the kernels take, without a copy."""
    stand_in = {torch.bfloat16: torch.uint16, torch.float16: torch.int16, torch.float32: torch.float32}[tensor.dtype]
    return tensor.detach().contiguous().view(stand_in).numpy()


def empty(*shape: int) -> Floats:
    """Allocates an array that starts on a cache line, which numpy's own do not."""
    return torch.empty(shape, dtype=torch.float32).numpy()


@kernel()
def aligned_zeros(rows: int, columns: int) -> Floats:
    """Allocates a kernel's working space, which starts on a cache line."""
    room = np.zeros(rows * columns + 16, np.float32)
    start = (16 - np.int64(room.ctypes.data) // 4 % 16) % 16
    return room[start : start + rows * columns].reshape(rows, columns)


@kernel()
def multiply(weights: Weights, inputs: Floats, out: Floats, first: int, stop: int) -> None:
    """Sets the columns from `first` to `stop` of `out` [tokens, outputs] to those of `inputs @ weights.T`."""
    if len(inputs) == 1 and weights.shape[1] % LINE == 0:
        apart = (stop - first) // _STREAMS
        for row in range(first, first + apart):
            _by_streams(weights, row, apart, inputs, out)
        first += apart * _STREAMS
    tiled = stop - (stop - first) % ROWS
    rows_ahead = max(ROWS, _BYTES_AHEAD // weights.strides[0])
    for token_block in range(0, len(inputs), _BLOCK_TOKENS):
        last_token = min(token_block + _BLOCK_TOKENS, len(inputs))
        for block in range(first, tiled, _BLOCK_ROWS):
            token = token_block
            while token < last_token:
                left = last_token - token
                if left >= 6 and left != 8:
                    step = 6
                elif left >= 4:
                    step = 4
                else:
                    step = min(left, 2)
                ahead = rows_ahead if token == token_block else _BLOCK_ROWS
                for row in range(block, min(block + _BLOCK_ROWS, tiled), ROWS):
                    if step == 6:
                        _by_six(weights, row, inputs, token, out, row, ahead)
                    elif step == 4:
                        _by_four(weights, row, inputs, token, out, row, ahead)
                    elif step == 2:
                        _by_two(weights, row, inputs, token, out, row, ahead)
                    else:
                        _by_one(weights, row, inputs, token, out, row, ahead)
                token += step
    for row in range(tiled, stop):
        for token in range(len(inputs)):
            _single(weights, row, inputs, token, out, row, 0)


@kernel()
def project_part(part: int, parts: int, linear: Linear, inputs: Floats, out: Floats) -> tuple[int, int]:
    """Does one thread's columns of `project`, and returns their range."""
    weights, bias = linear
    share = -(-len(weights) // (16 * parts)) * 16  # no two threads write to one cache line
    first = min(part * share, len(weights))
    stop = min(first + share, len(weights))
    multiply(weights, inputs, out, first, stop)
    for token in range(len(out) if len(bias) else 0):
        for column in range(first, stop):
            out[token, column] += bias[column]
    return first, stop


@kernel()
def project(linear: Linear, inputs: Floats, out: Floats, threads: int) -> None:
    """Computes `out = inputs @ weights.T + bias`."""
    together(project_part, threads, (linear, inputs, out))


@kernel()
def exp(x: np.float32) -> np.float32:
    """Computes e^x within two units in the last place, from e^-87 to e^88. The C library's cannot run on a vector."""
    x = _f(-87) if x < _f(-87) else x
    x = _f(88) if x > _f(88) else x
    rounded = x * _f(LOG2_E) + _f(ROUNDER)
    power = rounded - _f(ROUNDER)
    r = x - power * _f(LN2_HIGH) - power * _f(LN2_LOW)
    series = _f(1 / 24) + r * (_f(1 / 120) + r * (_f(1 / 720) + r * _f(1 / 5040)))
    series = _f(1) + r * (_f(1) + r * (_f(1 / 2) + r * (_f(1 / 6) + r * series)))
    return _f(series * float_from_bits((bits_of_float(rounded) + 127) << 23))


@kernel()
def largest(values: Floats) -> np.float32:
    """Compares integers that are in the floats' order, since LLVM vectorises a maximum only over integers."""
    best = np.int32(-(2**31))
    for index in range(len(values)):
        bits = bits_of_float(values[index])
        best = max(best, np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)))
    return _f(float_from_bits(best ^ ((best >> 31) & 0x7FFFFFFF)))


@kernel(reorders=True)
def total(values: Floats) -> np.float32:
    so_far = _f(0)
    for index in range(len(values)):
        so_far += values[index]
    return so_far


@kernel(reorders=True)
def normalise(states: Floats, weight: Floats, epsilon: float, out: Floats) -> None:
    """Applies RMS norm to each row. `out` may be `states`."""
    for row in range(len(states)):
        squares = _f(0)
        for column in range(len(weight)):
            squares += states[row, column] * states[row, column]
        scale = _f(1 / np.sqrt(squares / len(weight) + epsilon))
        for column in range(len(weight)):
            out[row, column] = weight[column] * (states[row, column] * scale)


@kernel()
def rotate(states: Floats, cos: Floats, sin: Floats) -> None:
    """Applies the rotary embedding in place to [tokens, heads * dim].

    `cos` and `sin` are [tokens, dim], and each pair (x, y) lies half a head apart.
    """
    half = cos.shape[1] // 2
    for token in range(len(states)):
        for head in range(0, states.shape[1], 2 * half):
            xs = states[token, head : head + half]
            ys = states[token, head + half : head + 2 * half]
            for pair in range(half):
                x = xs[pair]
                y = ys[pair]
                xs[pair] = x * cos[token, pair] - y * sin[token, pair]
                ys[pair] = y * cos[token, pair] + x * sin[token, pair]


@kernel()
def gate(gates: Floats, values: Floats) -> None:
    """Computes `values *= silu(gates)`, for one token."""
    for column in range(len(gates)):
        values[column] *= gates[column] / (_f(1) + exp(-gates[column]))


@kernel()
def add(states: Floats, more: Floats) -> None:
    for column in range(len(states)):
        states[column] += more[column]
