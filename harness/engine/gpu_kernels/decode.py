"""The four programs of a layer's decode step: store the token, attend in splits, join them, and record the weights.

A `query` is one query head of one row. Every split has the same size, so a row's sums do not depend on how long the
other rows are. Sizes that end in `_TILE` are rounded up to a power of two.
"""

import triton
import triton.language as tl

from harness.cache.paged import pool

PAGE = tl.constexpr(pool.PAGE)
# Below any score. Minus infinity would give NaN where a whole block is hidden.
LOWEST = tl.constexpr(-1e38)
HIDDEN = tl.constexpr(float("-inf"))
# Triton would compile again, inside a timed step, whenever one of these became 1 or a multiple of 16.
_CHANGING = (
    *("write_slots", "cos", "sin", "table", "lines", "held", "query_positions", "last_positions", "open_pages"),
    *("open_from", "heads", "table_width", "splits", "slot_splits", "sinks", "window", "adds"),
)


@triton.jit(do_not_specialize=_CHANGING)
def store_token(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    write_slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    partner: tl.tensor,
    moved_queries: tl.tensor,
    stored_keys: tl.tensor,
    stored_values: tl.tensor,
    heads: tl.tensor,
    GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    """Writes one head's key and value. Under renumbering, it first moves the key and the queries along the stream."""
    head = tl.program_id(0)  # among those of all rows
    slot = tl.load(write_slots + head).to(tl.int64)
    channels = tl.arange(0, KEY_TILE)
    is_channel = channels < KEY_DIM
    key = tl.load(keys + head * KEY_DIM + channels, mask=is_channel)
    if cos is not None:
        angles = head // heads * KEY_DIM + channels
        row_cos = tl.load(cos + angles, mask=is_channel)
        row_sin = tl.load(sin + angles, mask=is_channel)
        partners = tl.load(partner + channels, mask=is_channel, other=0)
        key_partners = tl.load(keys + head * KEY_DIM + partners)
        key = _rotated(key, key_partners, row_cos, row_sin)

        members = tl.arange(0, GROUP_TILE)[:, None]
        query_starts = (head * GROUP + members) * KEY_DIM
        query_places = query_starts + channels[None, :]
        partner_places = query_starts + partners[None, :]
        is_real = (members < GROUP) & is_channel[None, :]
        shown = tl.load(queries + query_places, mask=is_real)
        shown_partners = tl.load(queries + partner_places, mask=is_real)
        moved = _rotated(shown, shown_partners, row_cos[None, :], row_sin[None, :])
        tl.store(moved_queries + query_places, moved, mask=is_real)
    tl.store(stored_keys + slot * KEY_DIM + channels, key, mask=is_channel)
    value_channels = tl.arange(0, VALUE_TILE)
    value = tl.load(values + head * VALUE_DIM + value_channels, mask=value_channels < VALUE_DIM)
    tl.store(stored_values + slot * VALUE_DIM + value_channels, value, mask=value_channels < VALUE_DIM)


@triton.jit(do_not_specialize=_CHANGING)
def attend_split(
    shown_queries: tl.tensor,
    moved_queries: tl.tensor,
    table: tl.tensor,
    lines: tl.tensor,
    held: tl.tensor,
    query_positions: tl.tensor,
    last_positions: tl.tensor,
    open_pages: tl.tensor,
    open_from: tl.tensor,
    stored_keys: tl.tensor,
    stored_values: tl.tensor,
    positions: tl.tensor,
    key_codes: tl.tensor,
    key_scales: tl.tensor,
    key_scale_pages: tl.tensor,
    value_codes: tl.tensor,
    value_scales: tl.tensor,
    split_outputs: tl.tensor,
    split_maxima: tl.tensor,
    split_sums: tl.tensor,
    all_scores: tl.tensor,
    heads: tl.tensor,
    table_width: tl.tensor,
    splits: tl.tensor,
    slot_splits: tl.tensor,
    sinks: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    IS_CHUNKED: tl.constexpr,
    BITS: tl.constexpr,
    VALUE_GROUP: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLIT: tl.constexpr,
    PRODUCT: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Takes one head's queries over one split of its slots, with an online softmax.

    Renumbered sinks meet the queries as the model rotated them, so they have splits of their own, after the others.
    """
    head = tl.program_id(0)
    split = tl.program_id(1)
    row = head // heads
    query_position = tl.load(query_positions + row)
    last_position = tl.load(last_positions + row)
    length = tl.load(held + head).to(tl.int32)
    renumbered_sinks = tl.where(query_position > last_position, sinks, 0)
    is_of_sinks = split >= slot_splits
    start = tl.where(is_of_sinks, split - slot_splits, split) * SPLIT
    first = tl.where(is_of_sinks, 0, renumbered_sinks)
    stop = tl.where(is_of_sinks, tl.minimum(renumbered_sinks, length), length)

    members = tl.arange(0, GROUP_TILE)
    is_member = members < GROUP
    query_numbers = (head * GROUP + members).to(tl.int64)
    results = query_numbers * splits + split
    if start >= stop:
        tl.store(split_sums + results, 0.0, mask=is_member)
        return

    channels = tl.arange(0, KEY_TILE)[None, :]
    query_places = query_numbers[:, None] * KEY_DIM + channels
    is_real = is_member[:, None] & (channels < KEY_DIM)
    if is_of_sinks:
        queries = tl.load(shown_queries + query_places, mask=is_real, other=0.0)
    else:
        queries = tl.load(moved_queries + query_places, mask=is_real, other=0.0)
    queries = queries.to(PRODUCT)
    pages = table + (tl.load(lines + row) * heads + head % heads).to(tl.int64) * table_width
    if BITS:
        first_open = tl.load(open_from + row)
        open_start = tl.load(open_pages + head).to(tl.int64) * PAGE

    maxima = tl.full([GROUP_TILE], LOWEST, tl.float32)
    sums = tl.full([GROUP_TILE], 0.0, tl.float32)
    outputs = tl.full([GROUP_TILE, VALUE_TILE], 0.0, tl.float32)
    # The count is fixed, since Triton 3.6's interpreter cannot loop up to a loaded number.
    for offset in range(0, SPLIT, BLOCK):
        slots = start + offset + tl.arange(0, BLOCK)
        is_held = (slots >= first) & (slots < stop)
        places = _places(pages, slots, is_held)
        is_seen = is_held
        if BITS or window is not None:
            key_positions = tl.load(positions + places, mask=is_held, other=0)
        if window is not None:
            is_seen &= _is_in_reach(key_positions, query_position, last_position, sinks, window, IS_CHUNKED)
        if BITS:
            is_open = is_held & (key_positions >= first_open)
            is_closed = is_held & (key_positions < first_open)
            open_places = open_start + key_positions - first_open
            scale_pages = tl.load(key_scale_pages + places, mask=is_closed, other=0).to(tl.int64)
            keys = _unpacked(key_codes, places, is_closed, BITS, KEY_DIM, KEY_TILE)
            keys *= _rows(key_scales, 2 * scale_pages + 1, is_closed, KEY_DIM, KEY_TILE).to(tl.float32)
            keys += _rows(key_scales, 2 * scale_pages, is_closed, KEY_DIM, KEY_TILE).to(tl.float32)
            keys += _rows(stored_keys, open_places, is_open, KEY_DIM, KEY_TILE).to(tl.float32)
            values = _unpacked(value_codes, places, is_closed, BITS, VALUE_DIM, VALUE_TILE)
            values = _scaled_values(values, value_scales, places, is_closed, VALUE_GROUP, VALUE_DIM)
            values += _rows(stored_values, open_places, is_open, VALUE_DIM, VALUE_TILE).to(tl.float32)
        else:
            keys = _rows(stored_keys, places, is_held, KEY_DIM, KEY_TILE).to(PRODUCT)
            values = _rows(stored_values, places, is_held, VALUE_DIM, VALUE_TILE).to(PRODUCT)

        scores = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * scale
        if softcap is not None:
            scores = softcap - 2 * softcap / (tl.exp(2 * scores / softcap) + 1)  # softcap * tanh(scores / softcap)
        scores = tl.where(is_seen[None, :], scores, HIDDEN)
        if all_scores is not None:
            score_places = query_numbers[:, None] * (slot_splits * SPLIT) + slots[None, :]
            tl.store(all_scores + score_places, scores, mask=is_member[:, None] & is_held[None, :])
        raised = tl.maximum(maxima, tl.max(scores, axis=1))
        fading = tl.exp(maxima - raised)
        weights = tl.exp(scores - raised[:, None])
        sums = sums * fading + tl.sum(weights, axis=1)
        outputs = tl.dot(weights.to(PRODUCT), values, outputs * fading[:, None], input_precision=PRECISION)
        maxima = raised

    value_channels = tl.arange(0, VALUE_TILE)[None, :]
    is_output = is_member[:, None] & (value_channels < VALUE_DIM)
    tl.store(split_outputs + results[:, None] * VALUE_DIM + value_channels, outputs, mask=is_output)
    tl.store(split_maxima + results, maxima, mask=is_member)
    tl.store(split_sums + results, sums, mask=is_member)


@triton.jit(do_not_specialize=_CHANGING)
def join_splits(
    split_outputs: tl.tensor,
    split_maxima: tl.tensor,
    split_sums: tl.tensor,
    learned_sinks: tl.tensor,
    outputs: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    GROUP: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    JOINED: tl.constexpr,
) -> None:
    """Gives one query's output, and the maximum and the sum of its softmax. A row that sees nothing gets zeros."""
    query = tl.program_id(0).to(tl.int64)
    maximum = tl.full([], LOWEST, tl.float32)
    total = tl.full([], 0.0, tl.float32)
    if learned_sinks is not None:
        maximum = tl.load(learned_sinks + query % (heads * GROUP))
        total += 1
    output = tl.full([VALUE_TILE], 0.0, tl.float32)
    first = 0
    while first < splits:
        numbers = first + tl.arange(0, JOINED)
        results = query * splits + numbers
        part_sums = tl.load(split_sums + results, mask=numbers < splits, other=0.0)
        is_used = part_sums != 0  # as NaN is, which must reach the logits' guard
        part_maxima = tl.load(split_maxima + results, mask=is_used, other=LOWEST)
        parts = _rows(split_outputs, results, is_used, VALUE_DIM, VALUE_TILE)
        raised = tl.maximum(maximum, tl.max(part_maxima, axis=0))
        fading = tl.exp(maximum - raised)
        shares = tl.exp(part_maxima - raised)
        total = total * fading + tl.sum(part_sums * shares, axis=0)
        output = output * fading + tl.sum(parts * shares[:, None], axis=0)
        maximum = raised
        first += JOINED
    total = tl.where(total == 0, 1.0, total)
    channels = tl.arange(0, VALUE_TILE)
    tl.store(outputs + query * VALUE_DIM + channels, output / total, mask=channels < VALUE_DIM)
    tl.store(maxima + query, maximum)
    tl.store(sums + query, total)


@triton.jit(do_not_specialize=_CHANGING)
def record_weights(
    all_scores: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    lines: tl.tensor,
    held: tl.tensor,
    statistic: tl.tensor,
    adds: tl.tensor,
    heads: tl.tensor,
    table_width: tl.tensor,
    slot_splits: tl.tensor,
    GROUP: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    """Writes the weight that each slot of a split drew, as the mean over the head's queries, or adds it."""
    head = tl.program_id(0)
    slots = tl.program_id(1) * SPLIT + tl.arange(0, SPLIT)
    is_held = slots < tl.load(held + head)
    drawn = tl.full([SPLIT], 0.0, tl.float32)
    for member in range(GROUP):
        query = (head * GROUP + member).to(tl.int64)
        scores = tl.load(all_scores + query * (slot_splits * SPLIT) + slots, mask=is_held, other=HIDDEN)
        drawn += tl.exp(scores - tl.load(maxima + query)) / tl.load(sums + query)
    pages = table + (tl.load(lines + head // heads) * heads + head % heads).to(tl.int64) * table_width
    places = _places(pages, slots, is_held)
    earlier = tl.load(statistic + places, mask=is_held & (adds != 0), other=0.0)
    tl.store(statistic + places, earlier + drawn / GROUP, mask=is_held)


@triton.jit
def _rotated(states: tl.tensor, partners: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Turns each channel in a plane with its partner, as `Shift` does."""
    return states.to(tl.float32) * cos + partners.to(tl.float32) * sin


@triton.jit
def _places(pages: tl.tensor, slots: tl.tensor, is_held: tl.tensor) -> tl.tensor:
    """Turns a head's own slots into those of the pool."""
    return tl.load(pages + slots // PAGE, mask=is_held, other=0).to(tl.int64) * PAGE + slots % PAGE


@triton.jit
def _rows(matrix: tl.tensor, rows: tl.tensor, is_wanted: tl.tensor, DIM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[rows, TILE], with zeros in all that is not wanted."""
    channels = tl.arange(0, TILE)[None, :]
    return tl.load(matrix + rows[:, None] * DIM + channels, mask=is_wanted[:, None] & (channels < DIM), other=0.0)


@triton.jit
def _unpacked(
    codes: tl.tensor, places: tl.tensor, is_wanted: tl.tensor, BITS: tl.constexpr, DIM: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """The codes as [slots, TILE] in float32, from the layout of `pool._pack`."""
    BYTES: tl.constexpr = DIM * BITS // 8
    channels = tl.arange(0, TILE)[None, :]
    is_real = is_wanted[:, None] & (channels < DIM)
    packed = tl.load(codes + places[:, None] * BYTES + channels % BYTES, mask=is_real, other=0)
    shifts = channels // BYTES * BITS
    numbers = (packed.to(tl.int32) >> shifts) & ((1 << BITS) - 1)
    return numbers.to(tl.float32)


@triton.jit
def _scaled_values(
    codes: tl.tensor,
    scales: tl.tensor,
    places: tl.tensor,
    is_wanted: tl.tensor,
    VALUE_GROUP: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Each group of so many channels has a lowest value and a step."""
    GROUPS: tl.constexpr = (DIM + VALUE_GROUP - 1) // VALUE_GROUP
    GROUPS_TILE: tl.constexpr = codes.shape[1] // VALUE_GROUP
    lowest = _rows(scales, 2 * places, is_wanted, GROUPS, GROUPS_TILE).to(tl.float32)
    step = _rows(scales, 2 * places + 1, is_wanted, GROUPS, GROUPS_TILE).to(tl.float32)
    by_group = tl.reshape(codes, [codes.shape[0], GROUPS_TILE, VALUE_GROUP])
    return tl.reshape(by_group * step[:, :, None] + lowest[:, :, None], codes.shape)


@triton.jit
def _is_in_reach(
    positions: tl.tensor,
    query_position: tl.tensor,
    last_position: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    IS_CHUNKED: tl.constexpr,
) -> tl.tensor:
    """The rule of `window_expiry`, for a layer's own window or chunk."""
    shown_position = tl.minimum(query_position, last_position)
    reach = shown_position % window + 1 if IS_CHUNKED else window
    return tl.where(positions < sinks, shown_position, query_position) - positions < reach
