"""Attention for one token, which reads the cache's pages in place, and for a chunk of a prompt."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.engine.cpu_kernels.jit import kernel, signed
from harness.engine.cpu_kernels.linear import Floats, aligned_zeros, exp, largest, total
from harness.engine.cpu_kernels.openmp import together
from harness.engine.cpu_kernels.vectors import (
    BROADCAST_ROWS,
    LANES,
    ROWS,
    dots,
    outer_products,
    running_softmax,
    unpack_codes,
)

Int32s = NDArray[np.int32]
Int64s = NDArray[np.int64]
Codes = NDArray[np.uint8]
Halves = NDArray[np.int16]  # float16, which numba lacks

# Of the queries [rows, tokens], then of the keys and their expiry [rows, heads, keys], as in `Visibility`.
Positions = tuple[Int32s, Int32s, Int32s]

_dots_by_two = dots(ROWS, 2)
_dots_by_one = dots(ROWS, 1)
_single_dot = dots(1, 1)
_two_heads = outer_products(2, 4, adds=True)
_one_head = outer_products(1, 4, adds=True)
_one_vector = outer_products(1, 1, adds=True)
_unpack_keys = unpack_codes(by_channel=True)
_unpack_values = unpack_codes(by_channel=False)

_VECTORS = 3
_WIDTH = _VECTORS * LANES  # the queries of a tile
_BLOCK = 64  # keys
_set_rows, _set_row = (outer_products(rows, _VECTORS, adds=False) for rows in (BROADCAST_ROWS, 1))
_add_rows, _add_row = (outer_products(rows, _VECTORS, adds=True) for rows in (BROADCAST_ROWS, 1))
_running_softmax = running_softmax(_VECTORS)


class Step(NamedTuple):
    """What the layers of one group share in a step. An array that does not apply is empty."""

    table: Int32s  # [layers, rows, heads, pages]
    held: Int64s  # [layers, rows, heads], the new token included
    write_slots: Int64s  # [layers, rows * heads]
    query_positions: Int32s  # [rows]
    last_positions: Int32s  # [rows]
    positions: Int32s  # [layers, slots]
    total_attention: Floats  # [layers, slots]
    last_attention: Floats
    key_scale_pages: Int32s  # [layers, slots]
    open_pages: Int32s  # [layers, rows, heads]
    open_from: Int32s  # [rows]
    page_size: int
    sinks: int
    bits: int  # 0 where nothing is quantised


class Layer(NamedTuple):
    number: int  # in its group
    scale: float
    window: int
    keys: Floats  # [slots, dim], as the model made them
    values: Floats
    key_codes: Codes  # [slots, bytes]
    value_codes: Codes
    key_scales: Halves  # [pages, 2 * dim]
    value_scales: Halves  # [slots, 2 * groups]
    cos: Floats  # [rows, dim]: the rotation from the position that the model saw to that in the stream
    sin: Floats
    partner: Int64s  # [dim]


@kernel()
def attend_tokens(
    step: tuple[object, ...], layer: tuple[object, ...], states: tuple[Floats, Floats, Floats, Floats], threads: int
) -> None:
    """Stores each row's key and value, attends, and updates the statistics.

    It takes a `Step` and a `Layer` as plain tuples, whose types numba tells far faster. `states` are the queries
    [rows, heads, group, dim], the keys and values [rows, heads, dim], and the result, which is like the queries.
    """
    together(_attend_part, threads, (Step(*step), Layer(*layer), *states))  # type: ignore[arg-type]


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
    """Attends for a chunk of a prompt, with a running softmax over blocks of keys.

    A vector's lanes hold different queries, so keys and values are read as they lie, and no sum crosses a vector.
    `states` are the queries, those that the first `sinks` keys meet, and the result. Each is
    [rows, tokens, heads, group, dim], and the keys and values are [rows, heads, keys, dim]. A row's padding repeats its
    last position, and gets no result.
    """
    together(_attend_chunk_part, threads, (states, keys, values, places, sinks, scale))


@kernel()
def _attend_part(
    part: int, parts: int, step: Step, layer: Layer, queries: Floats, keys: Floats, values: Floats, out: Floats
) -> None:
    rows, heads, group, dim = queries.shape
    size = step.page_size
    scratch = (
        aligned_zeros(group, dim),
        aligned_zeros(group, step.table.shape[3] * size),
        aligned_zeros(size if step.bits else 0, dim),
        aligned_zeros(size if step.bits else 0, values.shape[2]),
        aligned_zeros(group, size),
    )
    for item in range(part, rows * heads, parts):
        row, head = divmod(item, heads)
        slot = step.write_slots[layer.number, item]
        _rotate(layer, row, keys[row, head], layer.keys[slot])
        for channel in range(values.shape[2]):
            layer.values[slot, channel] = values[row, head, channel]
        _attend_head(step, layer, row, head, queries[row, head], out[row, head], scratch)


@kernel(allocates=False)
def _attend_head(
    step: Step, layer: Layer, row: int, head: int, shown: Floats, out: Floats, scratch: tuple[Floats, ...]
) -> None:
    """Attends for one key-value head. `shown` [group, dim] are the queries as the model rotated them."""
    queries, weights, page_keys, page_values, drawn = scratch
    pages = step.table[layer.number, row, head]
    held = step.held[layer.number, row, head]
    size = step.page_size
    last_page = (held - 1) // size
    positions = step.positions[layer.number]
    scale_pages = step.key_scale_pages[layer.number] if step.bits else positions
    open_start = step.open_pages[layer.number, row, head] * size if step.bits else 0
    for query_head in range(len(shown)):
        _rotate(layer, row, shown[query_head], queries[query_head])

    for page in range(last_page + 1):
        first = pages[page] * size
        column = page * size
        count = min(size, held - column)
        keys = layer.keys
        start = first
        ahead = pages[min(page + 1, last_page)] * size - first
        if step.bits:
            _unpack_key_page(layer.key_codes, layer.key_scales, scale_pages, first, count, page_keys)
            _copy_open_group(positions[first : first + count], step.open_from[row], layer.keys[open_start:], page_keys)
            keys = page_keys
            start = 0
            ahead = 0
        _score_page(keys, start, count, queries, weights, column, ahead)
        for sink in range(min(count, step.sinks - column) if len(layer.cos) else 0):
            for query_head in range(len(shown)):
                _single_dot(keys, start + sink, shown, query_head, weights, column + sink, 0)
        if layer.window <= step.query_positions[row]:
            _hide_beyond_window(step, layer, row, first, count, weights, column)

    for query_head in range(len(shown)):
        _softmax(weights[query_head, :held], np.float32(layer.scale))
    out[:] = 0
    for page in range(last_page + 1):
        first = pages[page] * size
        column = page * size
        count = min(size, held - column)
        values = layer.values
        start = first
        ahead = pages[min(page + 1, last_page)] * size - first
        if step.bits:
            _unpack_value_page(layer.value_codes, layer.value_scales, first, count, page_values)
            _copy_open_group(
                positions[first : first + count], step.open_from[row], layer.values[open_start:], page_values
            )
            values = page_values
            start = 0
            ahead = 0
        _mix_page(values, start, count, weights, column, out, ahead)
        if len(step.total_attention) or len(step.last_attention):
            _record_attention(step, layer.number, first, count, weights, column, drawn[0])


@kernel(allocates=False)
def _rotate(layer: Layer, row: int, source: Floats, out: Floats) -> None:
    if not len(layer.cos):
        for channel in range(len(source)):
            out[channel] = source[channel]
        return
    cos = layer.cos[row]
    sin = layer.sin[row]
    partner = layer.partner
    for channel in range(len(source)):
        out[channel] = source[channel] * cos[channel] + source[partner[channel]] * sin[channel]


@kernel(allocates=False)
def _unpack_key_page(codes: Codes, scales: Halves, scale_pages: Int32s, first: int, count: int, out: Floats) -> None:
    for index in range(count):
        _unpack_keys(codes, first + index, scales, scale_pages[first + index], out, index)


@kernel(allocates=False)
def _unpack_value_page(codes: Codes, scales: Halves, first: int, count: int, out: Floats) -> None:
    for index in range(count):
        _unpack_values(codes, first + index, scales, first + index, out, index)


@kernel(allocates=False)
def _copy_open_group(positions: Int32s, open_from: int, exact: Floats, out: Floats) -> None:
    """Copies the tokens of a page that have no codes yet. They wait in `exact`, in their order."""
    for index in range(len(positions)):
        if positions[index] >= open_from:
            source = exact[positions[index] - open_from]
            target = out[index]
            for channel in range(len(target)):
                target[channel] = source[channel]


@kernel(allocates=False)
def _score_page(keys: Floats, first: int, count: int, queries: Floats, scores: Floats, column: int, ahead: int) -> None:
    """Scores one page's keys. The count is rounded up to whole tiles, which a page always has."""
    for index in range(0, count, ROWS):
        head = 0
        while head + 2 <= len(queries):
            _dots_by_two(keys, first + index, queries, head, scores, column + index, ahead)
            head += 2
        if head < len(queries):
            _dots_by_one(keys, first + index, queries, head, scores, column + index, ahead)


@kernel(allocates=False)
def _mix_page(values: Floats, first: int, count: int, weights: Floats, column: int, out: Floats, ahead: int) -> None:
    """Adds a page's weighted values to `out` [group, dim]."""
    dim = values.shape[1]
    width = weights.shape[1]
    head = 0
    while head < len(out):
        heads = 2 if head + 2 <= len(out) else 1
        channel = 0
        while channel + 4 * LANES <= dim:
            left = (weights, head * width + column, width, 1)
            right = (values, first * dim + channel, dim, ahead * dim)
            if heads == 2:
                _two_heads(left, right, (out, head * dim + channel, dim), count)
            else:
                _one_head(left, right, (out, head * dim + channel, dim), count)
            channel += 4 * LANES
        for query_head in range(head, head + heads):
            rest = channel
            while rest + LANES <= dim:
                left = (weights, query_head * width + column, width, 1)
                right = (values, first * dim + rest, dim, ahead * dim)
                _one_vector(left, right, (out, query_head * dim + rest, dim), count)
                rest += LANES
            for last in range(rest, dim):
                for index in range(count):
                    out[query_head, last] += weights[query_head, column + index] * values[first + index, last]
        head += heads


@kernel(allocates=False)
def _softmax(scores: Floats, scale: np.float32) -> None:
    highest = largest(scores)
    for index in range(len(scores)):
        score = (scores[index] - highest) * scale
        scores[index] = exp(np.float32(-70) if score < np.float32(-70) else score)  # subnormal weights would be slow
    share = np.float32(1) / total(scores)
    for index in range(len(scores)):
        scores[index] *= share


@kernel(allocates=False)
def _hide_beyond_window(
    step: Step, layer: Layer, row: int, first: int, count: int, scores: Floats, column: int
) -> None:
    query = step.query_positions[row]
    for index in range(count):
        position = step.positions[layer.number, first + index]
        if position + layer.window <= (min(query, step.last_positions[row]) if position < step.sinks else query):
            scores[:, column + index] = -np.inf


@kernel(allocates=False)
def _record_attention(
    step: Step, layer: int, first: int, count: int, weights: Floats, column: int, drawn: Floats
) -> None:
    drawn[:] = 0
    for head in range(len(weights)):
        page_weights = weights[head, column : column + count]
        for index in range(count):
            drawn[index] += page_weights[index]
    heads = np.float32(len(weights))
    if len(step.total_attention):
        totals = step.total_attention[layer, first : first + count]
        for index in range(count):
            totals[index] += drawn[index] / heads
    if len(step.last_attention):
        lasts = step.last_attention[layer, first : first + count]
        for index in range(count):
            lasts[index] = drawn[index] / heads


@kernel()
def _attend_chunk_part(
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
            _running_softmax(scores, count, running, mixed)
            _mix(values, first, count, scores, mixed)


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
