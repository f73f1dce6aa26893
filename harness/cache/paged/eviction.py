"""Asks a strategy which token each head gives up."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.cache.held import Held, HeldBatch, checked_batch_scores, checked_scores
from harness.cache.strategies.base import UNBOUNDED
from harness.cache.strategies.scored import BatchScored, Scored
from harness.devices import Booleans, Integers, upload
from harness.files.user_code import is_user_code

# Later than any position of a stream.
NEVER = 2**31 - 1


def choose_victims(strategy: Scored, held: HeldBatch, is_full: Booleans, reaches: Integers, sinks: int) -> Tensor:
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
    if not is_user_code(strategy.target()):
        return strategy.score_batch(held)
    # An empty slot's statistics are whatever padding last wrote there.
    statistics = {name: tensor.masked_fill(held.positions < 0, 0) for name, tensor in held.statistics.items()}
    scores = strategy.score_batch(replace(held, statistics=statistics))
    is_used = (held.positions >= 0) & upload(is_full[:, :, None], held.positions.device)
    return checked_batch_scores(scores, strategy.target(), held, is_used)


def _row_scores(strategy: Scored, held: HeldBatch, is_full: Booleans) -> Tensor:
    """Calls `score` for each row, on its tokens from oldest to newest. The slot that it picks scores 0, the rest 1."""
    scores = torch.ones_like(held.positions, dtype=torch.float32)
    by_age = held.positions.argsort(dim=2)
    for row in np.flatnonzero(is_full.any(axis=1)).tolist():
        counts = held.counts[row].tolist()
        strategy._require_equal_heads(counts)
        slots = by_age[row, :, -counts[0] :]
        tokens = _one_row(held, row, slots)
        given = checked_scores(strategy.score(tokens), strategy.target(), tokens.positions, tokens.layer)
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
