"""Attention for a chunk of a prompt, with a running softmax over blocks of keys.

A vector's lanes hold different queries, so keys and values are read as they lie, and no sum crosses a vector.
"""

import numpy as np

from harness.cpu_kernels.decode_attention import Int32s
from harness.cpu_kernels.jit import kernel, signed
from harness.cpu_kernels.linear import Floats, aligned_zeros
from harness.cpu_kernels.openmp import together
from harness.cpu_kernels.vectors import BROADCAST_ROWS, LANES, outer_products, running_softmax

# Of the queries [rows, tokens], then of the keys and their expiry [rows, heads, keys], as in `Visibility`.
Positions = tuple[Int32s, Int32s, Int32s]

_VECTORS = 3
_WIDTH = _VECTORS * LANES  # the queries of a tile
_BLOCK = 64  # keys
_set_rows, _set_row = (outer_products(rows, _VECTORS, adds=False) for rows in (BROADCAST_ROWS, 1))
_add_rows, _add_row = (outer_products(rows, _VECTORS, adds=True) for rows in (BROADCAST_ROWS, 1))
_softmax = running_softmax(_VECTORS)


@kernel(allocates=False)
def _load_tile(queries: Floats, head: int, first: int, scale: np.float32, tile: Floats) -> None:
    """Sets `tile` [dim, lanes] from a row's [tokens, heads, group, dim]. Spare lanes repeat the last query."""
    tokens, _, group, dim = queries.shape
    for lane in range(_WIDTH):
        token, query_head = divmod(min(first + lane, tokens * group - 1), group)
        for channel in range(dim):
            tile[channel, lane] = queries[token, head, query_head, channel] * scale


@kernel(allocates=False)
def _score(keys: Floats, first: int, count: int, tile: Floats, scores: Floats) -> None:
    dim = keys.shape[1]
    index = 0
    while index < count:
        left = (keys, (first + index) * dim, dim, 1)
        right = (tile, 0, _WIDTH, 0)
        out = (scores, index * _WIDTH, _WIDTH)
        if index + BROADCAST_ROWS <= count:
            _set_rows(left, right, out, dim)
            index += BROADCAST_ROWS
        else:
            _set_row(left, right, out, dim)
            index += 1


@kernel(allocates=False)
def _mix(values: Floats, first: int, count: int, weights: Floats, mixed: Floats) -> None:
    dim = values.shape[1]
    channel = 0
    while channel < dim:
        left = (values, first * dim + channel, 1, dim)
        right = (weights, 0, _WIDTH, 0)
        if channel + BROADCAST_ROWS <= dim:
            _add_rows(left, right, (mixed, channel * _WIDTH, _WIDTH), count)
            channel += BROADCAST_ROWS
        else:
            _add_row(left, right, (mixed, channel * _WIDTH, _WIDTH), count)
            channel += 1


@kernel(allocates=False)
def _keys_seen(positions: Int32s, expiry: Int32s, queries: Int32s) -> int:
    """Counts a block's keys up to the last one that any of the queries sees."""
    count = len(positions)
    while count and not (0 <= positions[count - 1] <= queries[-1] and expiry[count - 1] > queries[0]):
        count -= 1
    return count


@kernel(allocates=False)
def _hide(positions: Int32s, expiry: Int32s, queries: Int32s, scores: Floats) -> None:
    for key in range(len(positions)):
        since = positions[key]
        until = expiry[key] if positions[key] >= 0 else np.int32(0)
        if since > queries[0] or until <= queries[-1]:
            key_scores = scores[key]
            for lane in range(_WIDTH):
                key_scores[lane] = (
                    key_scores[lane] if (since <= queries[lane]) & (queries[lane] < until) else np.float32(-np.inf)
                )


@kernel(allocates=False)
def _attend_tile(
    keys: Floats,
    values: Floats,
    positions: Int32s,
    expiry: Int32s,
    queries: Int32s,
    sinks: int,
    scratch: tuple[Floats, ...],
) -> None:
    tile, shown_tile, scores, mixed, running = scratch
    mixed[:] = 0
    running[0] = -1e30  # the highest score so far, kept finite for a query that has yet to see a key
    running[1] = 0  # the sum of the weights
    for first in range(0, len(keys), _BLOCK):
        count = _keys_seen(positions[first : first + _BLOCK], expiry[first : first + _BLOCK], queries)
        if count:
            _score(keys, first, count, tile, scores)
            _score(keys, first, min(count, sinks - first), shown_tile, scores)
            _hide(positions[first : first + count], expiry[first : first + count], queries, scores)
            _softmax(scores, count, running, mixed)
            _mix(values, first, count, scores, mixed)


@kernel()
def _attend_part(
    part: int,
    parts: int,
    states: tuple[Floats, Floats, Floats],
    keys: Floats,
    values: Floats,
    places: Positions,
    sinks: int,
    scale: float,
) -> None:
    queries, shown, out = states
    query_positions, positions, expiry = places
    rows, tokens, heads, group, dim = queries.shape
    width = signed(_WIDTH)
    scratch = (
        aligned_zeros(dim, width),
        aligned_zeros(dim, width),
        aligned_zeros(signed(_BLOCK), width),
        aligned_zeros(values.shape[3], width),
        aligned_zeros(signed(2), width),
    )
    tile, shown_tile, _, mixed, running = scratch
    lanes = np.empty(_WIDTH, np.int32)
    tiles = -(-tokens * group // _WIDTH)
    for item in range(part, rows * heads * tiles, parts):
        row = item // (heads * tiles)
        head = item // tiles % heads
        first = item % tiles * _WIDTH
        token = first // group
        if token and query_positions[row, token] == query_positions[row, token - 1]:
            continue  # padding
        for lane in range(_WIDTH):
            lanes[lane] = query_positions[row, min((first + lane) // group, tokens - 1)]
        _load_tile(queries[row], head, first, np.float32(scale), tile)
        if sinks:
            _load_tile(shown[row], head, first, np.float32(scale), shown_tile)
        _attend_tile(keys[row, head], values[row, head], positions[row, head], expiry[row, head], lanes, sinks, scratch)
        for lane in range(min(_WIDTH, tokens * group - first)):
            token, query_head = divmod(first + lane, group)
            share = np.float32(1) / running[1, lane]
            for channel in range(len(mixed)):
                out[row, token, head, query_head, channel] = mixed[channel, lane] * share


@kernel()
def attend_prompt(
    states: tuple[Floats, Floats, Floats],
    keys: Floats,
    values: Floats,
    places: Positions,
    sinks: int,
    scale: float,
    threads: int,
) -> None:
    """Attends for a chunk of a prompt.

    `states` are the queries, those that the first `sinks` keys meet, and the result. Each is
    [rows, tokens, heads, group, dim], and the keys and values are [rows, heads, keys, dim]. A row's padding repeats its
    last position, and gets no result.
    """
    together(_attend_part, threads, (states, keys, values, places, sinks, scale))
