"""What a strategy is given to score. None of its tensors may be changed in place."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.cache.constants import LAST_ATTENTION, TOTAL_ATTENTION, UNBOUNDED
from harness.cache.layers import LayerSpec
from harness.devices import Integers, upload
from harness.errors import InputError

if TYPE_CHECKING:
    from harness.cache.strategies.base import Evicting

# From an instruction to the most attention [heads, positions] that a replay paid each token, for each layer.
Replay = Callable[[str], Sequence[Tensor]]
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
    read_states: Callable[[], tuple[Tensor, Tensor]]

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

    def check_scores(self, scores: object, target: str, is_used: Tensor) -> Tensor:
        """Checks what a user's `score_batch` gave. A score may be NaN unless it `is_used` [rows, heads, slots]."""
        rows, heads, slots = self.positions.shape
        if not isinstance(scores, Tensor) or scores.shape not in ((rows, heads, slots), (rows, 1, slots)):
            raise InputError(
                f"{target}.score_batch gave {describe(scores)}. It must give a tensor of "
                f"[rows, heads, slots] or [rows, 1, slots], here {[rows, heads, slots]}."
            )
        scores = scores.to(self.positions.device)
        if (scores.isnan() & is_used).any():
            raise InputError(f"{target}.score_batch gave NaN, in layer {self.row_layers[0]}.")
        return scores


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
        return _as_batch(self, self.position, np.full(heads, tokens), (TOTAL_ATTENTION, LAST_ATTENTION))


@dataclass(frozen=True)
class ModelAccess:
    """What a method that compresses may ask of the model."""

    model: nn.Module
    attention_module: Callable[[int], nn.Module]  # by the layer's number
    replay: Replay


@dataclass(frozen=True)
class HeldPrompt:
    """One layer's tokens, oldest first. Where its heads hold unequally many, the first places of some are empty."""

    layer: int
    layers: int
    tokens: int  # of the stream so far
    budget: int  # the tokens that a head keeps on average
    counts: Integers  # [heads], of the tokens that each holds
    positions: Tensor  # [heads, tokens], in the stream; -1 in an empty place
    _spec: LayerSpec
    _read_keys: Callable[[], Tensor]
    _read_values: Callable[[], Tensor]
    # Each of these is None unless the method's `reads` asked for it.
    _read_queries: Callable[[], Tensor] | None
    _read_moments: Callable[[], tuple[Tensor, Tensor] | None] | None
    _read_hidden_states: Callable[[], Tensor] | None
    _total_attention: Tensor | None
    _access: ModelAccess | None

    @cached_property
    def keys(self) -> Tensor:
        """[heads, tokens, dim] in float32, rotated to their positions."""
        return self._read_keys()

    @cached_property
    def values(self) -> Tensor:
        return self._read_values()

    @property
    def scale(self) -> float:
        """What the layer multiplies the product of a query and a key by."""
        return self._spec.scale

    @property
    def model(self) -> Any:
        assert self._access is not None
        return self._access.model

    @property
    def module(self) -> Any:
        """The layer's attention module. Its weights have the dtype of the hidden states."""
        assert self._access is not None
        return self._access.attention_module(self.layer)

    @cached_property
    def hidden_states(self) -> Tensor:
        """That module's input [tokens, hidden] for the stream's last tokens, in the model's dtype."""
        if self._read_hidden_states is None:
            raise InputError("To read hidden_states, a method's `reads` must return Reads(hidden_states=N).")
        return self._read_hidden_states()

    @cached_property
    def queries(self) -> Tensor:
        """The stream's last queries [heads, group, queries, dim], rotated to their positions."""
        if self._read_queries is None:
            raise InputError(
                "To read queries or attention, a method's `reads` must return Reads(queries=N). "
                "For a strategy that it wraps, a field of the type Wrapped does that."
            )
        return self._read_queries()

    @property
    def unrotated_queries(self) -> Tensor:
        return self._spec.unrotate(self.queries, self.tokens)

    @property
    def query_moments(self) -> tuple[Tensor, Tensor]:
        """The unrotated queries' mean [heads, group, dim] and covariance, without those of the first four tokens."""
        if self._read_moments is None:
            raise InputError("To read query_moments, a method's `reads` must return Reads(query_moments=True).")
        moments = self._read_moments()
        if moments is not None:
            return moments
        zeros = self.keys.new_zeros(len(self.keys), 1, self.keys.shape[2])  # the prompt has only unscored sinks
        return zeros, torch.diag_embed(zeros)

    @property
    def total_attention(self) -> Tensor:
        """[heads, tokens], from all queries so far; the mean of the query heads that share a head."""
        if self._total_attention is None:
            raise InputError("To read total_attention, a method's `reads` must return Reads(total_attention=True).")
        return self._total_attention.masked_fill(self.positions < 0, 0)

    @cached_property
    def last_attention(self) -> Tensor:
        return self.attention(1).mean(dim=(1, 2))

    def logits(self, last: int = UNBOUNDED) -> Tensor:
        """The scaled products [heads, group, queries, tokens] of the last queries with all keys, before any mask."""
        queries = self.queries[:, :, -last:]
        return self._spec.scores(queries.flatten(1, 2)[None], self.keys[None]).view(*queries.shape[:3], -1)

    def attention(self, last: int = UNBOUNDED) -> Tensor:
        """The weights [heads, group, queries, tokens] of the last queries."""
        scores = self.logits(last)
        query_positions = torch.arange(self.tokens - scores.shape[2], self.tokens, device=scores.device)
        distances = query_positions[:, None] - self.positions[:, None]
        is_empty = self.positions[:, None] < 0
        is_hidden = (distances < 0) | (distances >= self._spec.reach(query_positions[:, None])) | is_empty
        return self._spec.softmax(scores.masked_fill_(is_hidden[:, None], -math.inf)[None])[0].nan_to_num_(0.0)

    def mean_rotation(self, positions: range) -> Tensor:
        """The mean R [dim, dim] of the matrices that turn a query q to these positions, as R @ q."""
        dim = self._spec.states.key_dim
        identities = torch.eye(dim, dtype=torch.float32, device=self.positions.device)
        shift = self._spec.require_rotary().shift(np.array(positions), identities.device)
        return torch.addcmul(identities * shift.cos.mean(dim=0), identities[:, shift.partner], shift.sin.mean(dim=0)).T

    def replay_attention(self, instruction: str) -> Tensor:
        """The most attention [heads, tokens] that the model pays each token while it repeats the stream."""
        assert self._access is not None
        return self._access.replay(instruction)[self.layer].gather(1, self.positions.clamp(min=0))

    def scores_of(self, strategy: "Evicting") -> Tensor:
        """Another strategy's scores, as [heads, tokens] in float32."""
        return checked_scores(strategy._as_score(), self)

    def checked(self, scores: object, target: str) -> Tensor:
        return check_scores(scores, target, self.positions, self.layer)

    def evenly(self, score: Callable[["HeldPrompt"], Tensor]) -> Tensor:
        """Scores with a function that cannot take empty places. It is called once for each of the heads' counts."""
        counts = np.unique(self.counts).tolist()
        if len(counts) == 1:
            return score(self)
        scores = torch.zeros_like(self.positions, dtype=torch.float32)
        for count in counts:
            heads = upload(np.flatnonzero(self.counts == count), scores.device)
            scores[:, -count:].index_copy_(0, heads, score(self._last(count)).float().expand(len(scores), count)[heads])
        return scores

    def _last(self, count: int) -> "HeldPrompt":
        """Each head's last so many tokens. A head with fewer repeats its first."""
        width = self.positions.shape[1]
        places = upload(np.arange(width - count, width).clip(min=width - self.counts[:, None]), self.positions.device)
        return replace(
            self,
            counts=np.full_like(self.counts, count),
            positions=self.positions.gather(1, places),
            _read_keys=lambda: self.keys.take_along_dim(places[..., None], dim=1),
            _read_values=lambda: self.values.take_along_dim(places[..., None], dim=1),
            _total_attention=None if self._total_attention is None else self._total_attention.gather(1, places),
        )

    def joined(self, others: Sequence["HeldPrompt"]) -> "HeldPrompt":
        """One layer with the keys and queries of these layers' heads after its own. All are equally wide."""
        layers = [self, *others]
        return replace(
            self,
            counts=np.concatenate([layer.counts for layer in layers]),
            positions=torch.cat([layer.positions for layer in layers]),
            _read_keys=lambda: torch.cat([layer._read_keys() for layer in layers]),
            _read_values=lambda: torch.cat([layer._read_values() for layer in layers]),
            _read_queries=lambda: torch.cat([layer.queries for layer in layers]),
        )

    def as_held(self) -> Held:
        statistics = (self.total_attention, self.last_attention)
        return Held(self.layer, self.tokens, self.positions, *statistics, lambda: self.keys, lambda: self.values)

    def as_batch(self, statistics: Sequence[str]) -> HeldBatch:
        return _as_batch(self, self.tokens, self.counts, statistics)


def checked_scores(strategy: "Evicting", prompt: HeldPrompt) -> Tensor:
    scores = strategy._score_prompt(prompt)
    if strategy._runs_user_code():
        scores = prompt.checked(scores, strategy.target())
    return scores.float().expand_as(prompt.positions)


def check_scores(scores: object, target: str, positions: Tensor, layer: int) -> Tensor:
    """Checks what a user's `score` gave. Ours are spared the check, which makes a GPU wait."""
    shape = positions.shape
    if not isinstance(scores, Tensor) or scores.shape not in (shape, shape[1:]):
        raise InputError(
            f"{target}.score gave {describe(scores)}. It must give a tensor of "
            f"[heads, tokens] or [tokens], here {list(shape)}."
        )
    scores = scores.to(positions.device)
    if (scores.isnan() & (positions >= 0)).any():
        raise InputError(f"{target}.score gave NaN, in layer {layer} at position {int(positions.max()) + 1}.")
    return scores


def _without_rounding(lengths: Tensor) -> Tensor:
    """Makes lengths equal that only rounding parts. It goes by their gaps, since a grid's edge could part them too."""
    ordered, order = lengths.sort(dim=-1)
    is_tied = ordered.diff(dim=-1, prepend=torch.zeros_like(ordered[..., :1])) <= _ROUNDING * ordered
    shortest_of_tie = ordered.masked_fill(is_tied, 0).cummax(dim=-1).values
    return torch.empty_like(lengths).scatter_(-1, order, shortest_of_tie)


def describe(scores: object) -> object:
    return list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__


def _as_batch(row: Held | HeldPrompt, position: int, counts: Integers, statistics: Sequence[str]) -> HeldBatch:
    return HeldBatch(
        row_layers=np.array([row.layer]),
        row_positions=np.array([position]),
        counts=counts[None],
        positions=row.positions[None],
        statistics={name: getattr(row, name)[None] for name in statistics},
        read_states=lambda: (row.keys[None], row.values[None]),
    )
