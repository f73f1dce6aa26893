"""Scored eviction inside a prompt. Each eviction depends on the query before it, so all rows go token by token."""

import itertools
import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.cache.held import HeldBatch
from harness.cache.paged.attention import prefill_scores
from harness.cache.paged.batch import Batch
from harness.cache.paged.eviction import NEVER, choose_victims
from harness.cache.paged.pool import Contents
from harness.cache.strategies.base import TOTAL_ATTENTION


def evict_in_order(
    batch: Batch, layer: int, queries: Tensor, contents: Contents, statistics: Mapping[str, Tensor], first: int
) -> tuple[Tensor, Tensor]:
    """Takes the chunk's tokens from `first` on, before which no head was full, and updates `statistics` by slot.

    It gives the expiry of each entry [rows, heads, entries], and the slot that each token took [rows, heads, tokens].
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
            slot = choose_victims(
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
