"""What happens to one token's vector between the linear layers."""

import numpy as np

from harness.cpu_kernels.jit import kernel
from harness.cpu_kernels.linear import Floats
from harness.cpu_kernels.vectors import LN2_HIGH, LN2_LOW, LOG2_E, ROUNDER, bits_of_float, float_from_bits

_f = np.float32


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
    """Finds the largest value.

    It compares integers that are in the floats' order, since LLVM vectorises a maximum only over integers.
    """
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

    `cos` and `sin` are [tokens, dim], and pairs lie half a head apart.
    """
    half = cos.shape[1] // 2
    for token in range(len(states)):
        for head in range(0, states.shape[1], 2 * half):
            first = states[token, head : head + half]
            second = states[token, head + half : head + 2 * half]
            for pair in range(half):
                one = first[pair]
                other = second[pair]
                first[pair] = one * cos[token, pair] - other * sin[token, pair]
                second[pair] = other * cos[token, pair] + one * sin[token, pair]


@kernel()
def gate(gates: Floats, values: Floats) -> None:
    """Computes `values *= silu(gates)`, for one token."""
    for column in range(len(gates)):
        values[column] *= gates[column] / (_f(1) + exp(-gates[column]))


@kernel()
def add(states: Floats, more: Floats) -> None:
    """Adds one token's vector to another."""
    for column in range(len(states)):
        states[column] += more[column]
