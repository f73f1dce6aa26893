"""Evicts by score: for all layers at once before a decode step, and token by token inside a prompt."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.cache.constants import NEVER, TOTAL_ATTENTION, UNBOUNDED
from harness.cache.held import Held, HeldBatch, check_scores
from harness.cache.paged.attention import prefill_scores
from harness.cache.paged.batch import Batch
from harness.cache.paged.pool import POSITIONS, Addresses, Contents
from harness.cache.strategies.base import BatchScored, Scored
from harness.devices import Booleans, Integers, upload


def choose_victims(batch: Batch, addresses: Addresses, table: Tensor) -> Tensor:
    """Picks the slot that each head evicts in a decode step, as [layers, rows, heads, 1], by the batch's own table."""
    assert batch.scorer is not None
    pool = batch.pool
    layers, rows, heads = batch.held.shape
    metadata = pool.slots.read_metadata([POSITIONS, *pool.statistics], table)
    width = int(batch.held.max())

    def read_states(layer: int) -> tuple[Tensor, Tensor]:
        contents = pool.read(layer, addresses)
        return _fitted(contents.keys[:rows], width), _fitted(contents.values[:rows], width)

    # A copy of every layer's keys would outweigh the cache. A user's subclass may read more than its base does.
    layers_at_once = 1 if batch.scorer._reads_states or batch.scorer._runs_user_code() else layers
    reaches = pool.layers.reaches(np.minimum(batch.starts, batch.last_positions))
    victims = []
    for first in range(0, layers, layers_at_once):
        part = slice(first, first + layers_at_once)
        statistics = {name: tensor[part, :, :, :width].flatten(0, 1) for name, tensor in metadata.items()}
        held = HeldBatch(
            row_layers=np.repeat(pool.layers.numbers[part], rows),
            row_positions=np.tile(batch.starts, layers_at_once),
            counts=batch.held[part].reshape(-1, heads),
            positions=statistics.pop(POSITIONS),
            statistics=statistics,
            read_states=partial(read_states, first),
        )
        is_full = held.counts >= batch.capacity[part].reshape(-1, heads)
        victims.append(_lowest_slots(batch.scorer, held, is_full, reaches[part].ravel(), batch.sinks))
    return torch.cat(victims).view(layers, rows, heads, 1)


def evict_in_order(
    batch: Batch, layer: int, queries: Tensor, contents: Contents, statistics: Mapping[str, Tensor], first: int
) -> tuple[Tensor, Tensor]:
    """Takes the chunk's tokens from `first` on, before which no head was full, and updates `statistics` by slot.

    Each eviction depends on the query before it, so all rows go token by token. It returns the expiry of each entry
    [rows, heads, entries], and the slot that each token took [rows, heads, tokens].
    """
    assert batch.scorer is not None
    spec = batch.pool.layers.specs[layer]
    held = batch.held[layer]
    capacity = batch.capacity[layer]
    rows, heads, entries = contents.positions.shape
    tokens = queries.shape[1]
    width = int(batch.held_after[layer].max())
    steps = np.arange(tokens)
    chunk_entries = held[:, :, None] + steps  # [rows, heads, tokens]
    is_full = chunk_entries >= capacity[:, :, None]
    is_real = (steps < batch.counts[:, None])[:, None]
    shown_positions = np.minimum(batch.starts[:, None] + steps, batch.last_positions[:, None])
    reaches = np.broadcast_to(spec.reach(shown_positions), shown_positions.shape)  # [rows, tokens]

    new_entries = batch.upload(chunk_entries)
    new_positions = contents.positions.gather(2, new_entries)
    evicts = batch.upload(is_full & is_real)
    slots = batch.upload(np.where(is_full | ~is_real, 0, chunk_entries))
    evicted = torch.zeros_like(slots)
    # By slot. Until a head is full, a slot holds the entry of its own number.
    slot_entries = torch.arange(width, device=batch.device).repeat(rows, heads, 1)
    is_filled = slot_entries < new_entries[:, :, first, None]
    slot_positions = torch.where(is_filled, contents.positions[:, :, :width], -1)
    all_scores = prefill_scores(spec, queries[:, first:], contents.keys) if statistics else None

    # The rows are sorted from long to short, so those that still have tokens are always the first.
    for start, stop in itertools.pairwise(sorted({first, *batch.counts[batch.counts > first].tolist()})):
        active = int((batch.counts >= stop).sum())
        occupants = slot_entries[:active]
        positions = slot_positions[:active]
        by_slot = {name: tensor[:active, :, :width] for name, tensor in statistics.items()}
        layers = np.full(active, batch.pool.layers.numbers[layer])
        read_states = partial(_states_in_slots, contents, occupants)
        by_query_head = occupants[:, :, None].expand(-1, -1, queries.shape[3], -1)
        # One call each for the views of all tokens, since a small tensor's operations cost what their calls do.
        scores = None if all_scores is None else all_scores[:active].unbind(dim=3)
        by_token = (tensor[:active].split(1, dim=2) for tensor in (new_entries, new_positions, evicts, slots, evicted))
        for step, token_views in itertools.islice(enumerate(zip(*by_token, strict=True)), start, stop):
            new_entry, new_position, does_evict, taken_slot, evicted_entry = token_views
            counts = np.minimum(held[:active] + step, capacity[:active])
            tokens_held = HeldBatch(layers, batch.starts[:active] + step, counts, positions, by_slot, read_states)
            slot = _lowest_slots(
                batch.scorer, tokens_held, is_full[:active, :, step], reaches[:active, step], batch.sinks
            )
            if not is_full[:active, :, step].all():
                slot = torch.where(does_evict, slot, taken_slot)
            taken_slot.copy_(slot)
            torch.gather(occupants, 2, slot, out=evicted_entry)
            occupants.scatter_(2, slot, new_entry)
            positions.scatter_(2, slot, new_position)
            if scores is not None:
                slot_scores = scores[step - first].gather(3, by_query_head)
                if counts.min() < width:
                    slot_scores.masked_fill_(positions[:, :, None] < 0, -math.inf)
                if spec.is_chunked:  # a whole chunk goes out of reach at once, and is evicted a token at a time
                    is_hidden = positions <= new_position - batch.upload(reaches[:active, step, None, None].copy())
                    slot_scores.masked_fill_(is_hidden[:, :, None], -math.inf)
                _record_attention(by_slot, slot, spec.softmax(slot_scores).mean(dim=2))

    # One more entry takes the writes of the tokens that evicted nothing.
    expiry = contents.positions.new_full((rows, heads, entries + 1), NEVER)
    expiry.scatter_(2, torch.where(evicts, evicted, entries), new_positions)
    return expiry[:, :, :entries].contiguous(), slots


def _lowest_slots(strategy: Scored, held: HeldBatch, is_full: Booleans, reaches: Integers, sinks: int) -> Tensor:
    """Picks the slot [rows, heads, 1] with each head's lowest score. It counts only where `is_full` [rows, heads].

    `reaches` [rows] count the newest tokens that each layer can see. One beyond them goes first, and no sink goes.
    """
    positions = held.positions
    if isinstance(strategy, BatchScored) and strategy._is_batched():
        scores = _batch_scores(strategy, held, is_full)
    else:
        scores = _row_scores(strategy, held, is_full)
    if reaches.min() < UNBOUNDED:
        horizons = (held.row_positions - reaches).clip(min=-1)[:, None, None]
        scores = torch.where(positions <= upload(horizons, positions.device), -math.inf, scores)
    if sinks or held.counts.min() < positions.shape[2]:
        is_spared = positions < sinks  # so is an empty slot
        scores = torch.where(is_spared, math.inf, scores)
        positions = positions.masked_fill(is_spared, NEVER)
    is_lowest = scores == scores.amin(dim=2, keepdim=True)
    return torch.where(is_lowest, positions, NEVER).min(dim=2, keepdim=True).indices


def _batch_scores(strategy: BatchScored, held: HeldBatch, is_full: Booleans) -> Tensor:
    if not strategy._runs_user_code():
        return strategy.score_batch(held)
    # An empty slot's statistics are whatever padding last wrote there.
    statistics = {name: tensor.masked_fill(held.positions < 0, 0) for name, tensor in held.statistics.items()}
    scores = strategy.score_batch(replace(held, statistics=statistics))
    is_used = (held.positions >= 0) & upload(is_full[:, :, None], held.positions.device)
    return held.check_scores(scores, strategy.target(), is_used)


def _row_scores(strategy: Scored, held: HeldBatch, is_full: Booleans) -> Tensor:
    """Calls `score` for each row, on its tokens from oldest to newest. The slot that it picks scores 0, the rest 1."""
    scores = torch.ones_like(held.positions, dtype=torch.float32)
    by_age = held.positions.argsort(dim=2)
    for row in np.flatnonzero(is_full.any(axis=1)).tolist():
        counts = held.counts[row].tolist()
        strategy._require_equal_heads(counts)
        slots = by_age[row, :, -counts[0] :]
        tokens = _one_row(held, row, slots)
        given = check_scores(strategy.score(tokens), strategy.target(), tokens.positions, tokens.layer)
        lowest = given.argmin(dim=-1, keepdim=True)
        scores[row].scatter_(1, slots.gather(1, lowest.expand(len(slots), 1)), 0.0)
    return scores


def _one_row(held: HeldBatch, row: int, slots: Tensor) -> Held:
    return Held(
        int(held.row_layers[row]),
        int(held.row_positions[row]),
        held.positions[row].gather(1, slots).long(),
        held.total_attention[row].gather(1, slots),
        held.last_attention[row].gather(1, slots),
        lambda: held.keys[row].take_along_dim(slots[:, :, None], dim=1),
        lambda: held.values[row].take_along_dim(slots[:, :, None], dim=1),
    )


def _fitted(states: Tensor, slots: int) -> Tensor:
    """Cuts or pads the states to [rows, heads, slots, dim]."""
    return torch.nn.functional.pad(states, (0, 0, 0, slots - states.shape[2]))


def _states_in_slots(contents: Contents, occupants: Tensor) -> tuple[Tensor, Tensor]:
    rows = len(occupants)
    entries = occupants[..., None]
    return contents.keys[:rows].take_along_dim(entries, dim=2), contents.values[:rows].take_along_dim(entries, dim=2)


def _record_attention(statistics: Mapping[str, Tensor], new_slot: Tensor, drawn: Tensor) -> None:
    for name, tensor in statistics.items():
        if name == TOTAL_ATTENTION:
            tensor.scatter_(2, new_slot, 0).add_(drawn)
        else:
            tensor.copy_(drawn)
