"""Attention for all the rows of a step that feed one token, each over the slots of its own cache."""

import numpy as np
from numba import carray
from numpy.typing import NDArray

from harness.kernels.jit import kernel, signed
from harness.kernels.linear import Floats, multiply
from harness.kernels.pointwise import exp, largest, total
from harness.kernels.team import together
from harness.kernels.vectors import LANES, floats_at, weighted_sums

Integers = NDArray[np.int64]

_four_vectors, _one_vector = weighted_sums(4), weighted_sums(1)


@kernel()
def _turn(source: Floats, turn: Floats, partner: Integers, out: Floats) -> None:
    for row in range(len(source)):
        for channel in range(len(partner)):
            out[row, channel] = (
                source[row, channel] * turn[0, channel] + source[row, partner[channel]] * turn[1, channel]
            )


@kernel()
def _softmax(scores: Floats, scale: np.float32) -> None:
    highest = largest(scores)
    for index in range(len(scores)):
        score = (scores[index] - highest) * scale
        scores[index] = exp(np.float32(-70) if score < np.float32(-70) else score)  # subnormal weights would be slow
    share = np.float32(1) / total(scores)
    for index in range(len(scores)):
        scores[index] *= share


@kernel()
def _attend(queries: Floats, keys: Floats, values: Floats, scale: np.float32, out: Floats) -> None:
    """For the heads [group, dim] that share these keys and values [slots, dim]."""
    weights, dim = np.empty((len(queries), len(keys)), np.float32), values.shape[1]
    multiply(keys, queries, weights, signed(0), len(keys))
    for head in range(len(queries)):
        _softmax(weights[head], scale)
        column = 0
        while column + 4 * LANES <= dim:
            _four_vectors(weights, head, values, column, out)
            column += 4 * LANES
        while column + LANES <= dim:
            _one_vector(weights, head, values, column, out)
            column += LANES
        for rest in range(column, dim):
            out[head, rest] = 0
            for slot in range(len(values)):
                out[head, rest] += weights[head, slot] * values[slot, rest]


@kernel()
def _attend_head(
    row: Integers,
    head: int,
    queries: Floats,
    keys: Floats,
    values: Floats,
    partner: Integers,
    scale: float,
    out: Floats,
) -> None:
    token, attends, keys_at, values_at, slots, slot, first, stop, sinks_at, sinks, turn_at = row
    heads, dim = keys.shape[1:]
    stored_keys = carray(floats_at(keys_at), (heads, slots, dim))[head]
    stored_values = carray(floats_at(values_at), (heads, slots, values.shape[2]))[head]
    own = queries[token, head]
    for channel in range(values.shape[2]):
        stored_values[slot, channel] = values[token, head, channel]
    if turn_at:
        turn, own = carray(floats_at(turn_at), (2, dim)), np.empty(own.shape, np.float32)
        _turn(queries[token, head], turn, partner, own)
        _turn(keys[token, head : head + 1], turn, partner, stored_keys[slot : slot + 1])
        _turn(carray(floats_at(sinks_at), (heads, sinks, dim))[head], turn, partner, stored_keys)
    else:
        for channel in range(dim):
            stored_keys[slot, channel] = keys[token, head, channel]
    if attends:
        _attend(own, stored_keys[first:stop], stored_values[first:stop], np.float32(scale), out[token, head])


@kernel()
def _attend_part(
    part: int,
    parts: int,
    rows: Integers,
    queries: Floats,
    keys: Floats,
    values: Floats,
    partner: Integers,
    scale: float,
    out: Floats,
) -> None:
    for item in range(part, len(rows) * keys.shape[1], parts):
        row, head = divmod(item, keys.shape[1])
        _attend_head(rows[row], head, queries, keys, values, partner, scale, out)


@kernel()
def attend_tokens(
    rows: Integers,
    queries: Floats,
    keys: Floats,
    values: Floats,
    partner: Integers,
    scale: float,
    out: Floats,
    threads: int,
) -> None:
    """Stores each row's key and value, and sets its part of `out`, as `LayerStore.attend` would.

    Queries and `out` are [tokens, kv_heads, group, dim], and keys and values [tokens, kv_heads, dim]. A row is its
    token's index, whether it attends too, what `LayerStore.open_slot` gives, then its `Span.turn_address` or 0.
    """
    together(_attend_part, threads, (rows, queries, keys, values, partner, scale, out))
