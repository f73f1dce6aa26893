"""What a strategy is given to score. None of its tensors may be changed in place."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from harness.cache.strategies.base import LAST_ATTENTION, TOTAL_ATTENTION
from harness.devices import Integers, upload
from harness.errors import InputError

ReadStates = Callable[[], tuple[Tensor, Tensor]]
# Several times the share by which rounding in float32 changes the length of a first layer's key.
_ROUNDING = 2e-6


@dataclass(frozen=True)
class HeldBatch:
    """The tokens of many rows, in any order. A row is one layer of one conversation."""

    row_layers: Integers  # [rows]
    row_positions: Integers  # [rows], of the token that needs room
    counts: Integers  # [rows, heads], of the slots that hold a token
    positions: Tensor  # [rows, heads, slots], in the stream; -1 in an empty slot
    statistics: Mapping[str, Tensor]
    read_states: ReadStates

    @cached_property
    def position(self) -> Tensor:
        """The position of each row's new token, as [rows, 1, 1] on the device."""
        return upload(self.row_positions.astype(np.int32)[:, None, None], self.positions.device)

    @property
    def total_attention(self) -> Tensor:
        return self.statistics[TOTAL_ATTENTION]

    @property
    def last_attention(self) -> Tensor:
        return self.statistics[LAST_ATTENTION]

    @property
    def keys(self) -> Tensor:
        """The held keys [rows, heads, slots, dim] in float32, rotated to their positions."""
        return self._states[0]

    @property
    def values(self) -> Tensor:
        return self._states[1]

    @property
    def key_lengths(self) -> Tensor:
        """[rows, heads, slots]. All copies of a token have one length in the first layer, so their ages decide."""
        lengths: Tensor = self.keys.norm(dim=-1)
        # Only there does a key depend on its token alone. Elsewhere a tolerance would just move the edge of a tie.
        return lengths if self.row_layers.all() else _without_rounding(lengths.masked_fill(self.positions < 0, 0))

    @cached_property
    def _states(self) -> tuple[Tensor, Tensor]:
        keys, values = self.read_states()
        return keys.float(), values.float()

    def by_age(self, numbers: np.ndarray) -> Tensor:
        """Reorders numbers [rows, heads, slots] from age order (empty slots, then the oldest token) into slot order."""
        ordered = upload(numbers, self.positions.device)
        return torch.empty_like(ordered).scatter_(2, self.positions.argsort(dim=2), ordered)


@dataclass(frozen=True)
class Held:
    """The tokens of each key-value head of one layer of one conversation, oldest first."""

    layer: int
    position: int  # of the token that needs room
    positions: Tensor  # [heads, tokens], in the stream
    total_attention: Tensor  # [heads, tokens], from all queries so far; the mean of the query heads that share a head
    last_attention: Tensor  # [heads, tokens], from the last query
    _read_keys: Callable[[], Tensor]
    _read_values: Callable[[], Tensor]

    @property
    def keys(self) -> Tensor:
        """The held keys [heads, tokens, dim] in float32, rotated to their positions."""
        return self._read_keys()

    @property
    def values(self) -> Tensor:
        return self._read_values()

    @property
    def key_lengths(self) -> Tensor:
        return self.as_batch().key_lengths[0]

    def as_batch(self) -> HeldBatch:
        heads, tokens = self.positions.shape
        return HeldBatch(
            row_layers=np.array([self.layer]),
            row_positions=np.array([self.position]),
            counts=np.full((1, heads), tokens),
            positions=self.positions[None],
            statistics={TOTAL_ATTENTION: self.total_attention[None], LAST_ATTENTION: self.last_attention[None]},
            read_states=lambda: (self.keys[None], self.values[None]),
        )


def _without_rounding(lengths: Tensor) -> Tensor:
    """Makes lengths equal that only rounding parts. It goes by their gaps, since a grid's edge could part them too."""
    ordered, order = lengths.sort(dim=-1)
    is_tied = ordered.diff(dim=-1, prepend=torch.zeros_like(ordered[..., :1])) <= _ROUNDING * ordered
    shortest_of_tie = ordered.masked_fill(is_tied, 0).cummax(dim=-1).values
    return torch.empty_like(lengths).scatter_(-1, order, shortest_of_tie)


# ~ Checks the scores that a user's strategy gave. Ours are spared these checks, which make a GPU wait.


def checked_scores(scores: object, target: str, positions: Tensor, layer: int) -> Tensor:
    """Checks what `score` gave for the tokens at `positions` [heads, tokens]."""
    shape = positions.shape
    if not isinstance(scores, Tensor) or scores.shape not in (shape, shape[1:]):
        raise InputError(
            f"{target}.score gave {_described(scores)}. It must give a tensor of "
            f"[heads, tokens] or [tokens], here {list(shape)}."
        )
    scores = scores.to(positions.device)
    if (scores.isnan() & (positions >= 0)).any():
        raise InputError(f"{target}.score gave NaN, in layer {layer} at position {int(positions.max()) + 1}.")
    return scores


def checked_batch_scores(scores: object, target: str, held: HeldBatch, is_used: Tensor) -> Tensor:
    """Checks what `score_batch` gave. A score may be NaN unless it `is_used` [rows, heads, slots]."""
    rows, heads, slots = held.positions.shape
    if not isinstance(scores, Tensor) or scores.shape not in ((rows, heads, slots), (rows, 1, slots)):
        raise InputError(
            f"{target}.score_batch gave {_described(scores)}. It must give a tensor of "
            f"[rows, heads, slots] or [rows, 1, slots], here {[rows, heads, slots]}."
        )
    scores = scores.to(held.positions.device)
    if (scores.isnan() & is_used).any():
        raise InputError(f"{target}.score_batch gave NaN, in layer {held.row_layers[0]}.")
    return scores


def _described(scores: object) -> object:
    return list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
