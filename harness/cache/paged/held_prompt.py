"""What a method is given to score when a prompt is compressed. None of its tensors may be changed in place."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from harness.cache.held import Held, HeldBatch, checked_batch_scores
from harness.cache.paged.attention import attention_scores
from harness.cache.paged.layers import LayerSpec
from harness.cache.paged.page_tables import GroupCache, PagedCache
from harness.cache.paged.pool import POSITIONS, Addresses, Contents, pages_for
from harness.cache.paged.query_log import unrotated
from harness.cache.strategies.base import TOTAL_ATTENTION, UNBOUNDED
from harness.cache.strategies.scored import BatchScored
from harness.devices import Integers, upload
from harness.errors import InputError
from harness.files.user_code import is_user_code

# Takes an instruction, and gives for each layer the most attention [heads, positions] that a replay paid each token.
Replay = Callable[[str], Sequence[Tensor]]


class GroupView:
    """A conversation's tokens in one group of layers, from oldest to newest. Empty places come first."""

    def __init__(self, cache: PagedCache, group: GroupCache) -> None:
        self.cache = cache
        self.group = group
        self.held = group.held
        pool = group.pool
        metadata = pool.slots.read_metadata([POSITIONS, *pool.statistics], group.slots.ids)
        self.slots = metadata[POSITIONS].argsort(dim=2)[:, :, -self.held.max() :]  # [layers, heads, tokens]
        self.metadata = {name: tensor.gather(2, self.slots) for name, tensor in metadata.items()}

    @cached_property
    def addresses(self) -> Addresses:
        device = self.group.pool.device
        table = upload(self.group.slots.ids[:, None], device)
        widths = tuple(pages_for(self.held.max(axis=1)).tolist())
        if not self.group.pool.bits:
            return Addresses(table, widths)
        open_pages = upload(self.group.open_group.ids[:, None, :, 0], device)
        open_from = upload(np.array([[[self.cache.open_from]]], np.int32), device)
        return Addresses(table, widths, open_pages, open_from)

    def prompts(self, budget: int, replay: Replay | None = None) -> Iterator["HeldPrompt"]:
        layers = sum(len(group.pool.layers) for group in self.cache.groups)
        for index, number in enumerate(self.group.pool.layers.numbers):
            yield HeldPrompt(number, layers, self.cache.length, budget, self, index, replay)


@dataclass(frozen=True)
class HeldPrompt:
    """One layer's tokens, oldest first. Where its heads hold unequally many, the first places of some are empty."""

    layer: int
    layers: int
    tokens: int  # of the stream so far
    budget: int  # the tokens that a head keeps on average
    _view: GroupView
    _index: int  # of the layer in its group
    _replay: Replay | None

    @property
    def counts(self) -> Integers:
        """The tokens that each head holds."""
        counts: Integers = self._view.held[self._index]
        return counts

    @cached_property
    def positions(self) -> Tensor:
        """[heads, tokens], in the stream; -1 in an empty place."""
        return self._of_layer(self._view.metadata[POSITIONS]).long()

    @cached_property
    def keys(self) -> Tensor:
        """[heads, tokens, dim] in float32, rotated to their positions."""
        return self._in_order(self._contents.keys[0])

    @cached_property
    def values(self) -> Tensor:
        return self._in_order(self._contents.values[0])

    @property
    def chunk_start(self) -> int:
        """In a layer that attends within chunks, the first position that any later query can see. Otherwise 0."""
        return self.tokens - self.tokens % self._spec.window if self._spec.is_chunked else 0

    @property
    def scale(self) -> float:
        """What the layer multiplies the product of a query and a key by."""
        return self._spec.scale

    @cached_property
    def queries(self) -> Tensor:
        """The prompt's last queries [heads, group, queries, dim], rotated to their positions."""
        cache = self._view.cache
        if not cache.retention.reads.queries or cache.query_log is None:
            raise InputError("To read queries or attention, a method's `reads` must return Reads(queries=N).")
        return cache.query_log.queries(self.layer, cache.retention.reads.queries)

    @property
    def unrotated_queries(self) -> Tensor:
        return unrotated(self._spec, self.queries, self.tokens)

    @property
    def query_moments(self) -> tuple[Tensor, Tensor]:
        """The unrotated queries' mean [heads, group, dim] and covariance, without those of the first four tokens."""
        cache = self._view.cache
        if not cache.retention.reads.query_moments or cache.query_log is None:
            raise InputError("To read query_moments, a method's `reads` must return Reads(query_moments=True).")
        moments = cache.query_log.moments(self.layer)
        if moments is not None:
            return moments
        zeros = self.keys.new_zeros(len(self.keys), 1, self.keys.shape[2])  # the prompt has only unscored sinks
        return zeros, torch.diag_embed(zeros)

    @property
    def total_attention(self) -> Tensor:
        """[heads, tokens], from all queries so far; the mean of the query heads that share a head."""
        if TOTAL_ATTENTION not in self._view.metadata:
            raise InputError("To read total_attention, a method's `reads` must return Reads(total_attention=True).")
        return self._of_layer(self._view.metadata[TOTAL_ATTENTION]).masked_fill(self.positions < 0, 0)

    @cached_property
    def last_attention(self) -> Tensor:
        return self.attention(1).mean(dim=(1, 2))

    def attention(self, last: int = UNBOUNDED, among: Tensor | None = None) -> Tensor:
        """Gives the weights [heads, group, queries, tokens] of the last queries. `among` masks the keys they see."""
        queries = self.queries[:, :, -last:]
        scores = attention_scores(self._spec, queries.flatten(1, 2)[None], self.keys[None]).view(*queries.shape[:3], -1)
        query_positions = torch.arange(self.tokens - queries.shape[2], self.tokens, device=scores.device)
        distances = query_positions[:, None] - self.positions[:, None]
        is_seen = self.positions >= 0 if among is None else among & (self.positions >= 0)
        is_hidden = (distances < 0) | (distances >= self._spec.reach(query_positions[:, None])) | ~is_seen[:, None]
        return self._spec.softmax(scores.masked_fill_(is_hidden[:, None], -math.inf)[None])[0].nan_to_num_(0.0)

    def mean_rotation(self, positions: range) -> Tensor:
        """Gives the mean R [dim, dim] of the matrices that turn a query q to these positions, as R @ q."""
        dim = self._spec.states.key_dim
        identities = torch.eye(dim, dtype=torch.float32, device=self.positions.device)
        shift = self._spec.require_rotary().shift(np.array(positions), identities.device)
        return torch.addcmul(identities * shift.cos.mean(dim=0), identities[:, shift.partner], shift.sin.mean(dim=0)).T

    def replay_attention(self, instruction: str) -> Tensor:
        """Has the model repeat the stream, and gives the most attention [heads, tokens] that it paid each token."""
        assert self._replay is not None
        return self._replay(instruction)[self.layer].gather(1, self.positions.clamp(min=0))

    def as_held(self) -> Held:
        return Held(
            self.layer,
            self.tokens,
            self.positions,
            self.total_attention,
            self.last_attention,
            lambda: self.keys,
            lambda: self.values,
        )

    def scores_as_batch(self, strategy: BatchScored) -> Tensor:
        """Has a strategy score these tokens as a batch of one row, and gives [heads, tokens] or [tokens]."""
        held = HeldBatch(
            row_layers=np.array([self.layer]),
            row_positions=np.array([self.tokens]),
            counts=self.counts[None],
            positions=self.positions[None],
            statistics={name: getattr(self, name)[None] for name in strategy._statistics()},
            read_states=lambda: (self.keys[None], self.values[None]),
        )
        scores = strategy.score_batch(held)
        if is_user_code(strategy.target()):
            scores = checked_batch_scores(scores, strategy.target(), held, held.positions >= 0)
        return scores[0].squeeze(0)

    @property
    def _spec(self) -> LayerSpec:
        return self._view.group.pool.layers.specs[self._index]

    @cached_property
    def _contents(self) -> Contents:
        return self._view.group.pool.read(self._index, self._view.addresses)

    def _of_layer(self, tensor: Tensor) -> Tensor:
        return tensor[self._index, :, -self.counts.max() :]

    def _in_order(self, states: Tensor) -> Tensor:
        heads, width, dim = states.shape
        # An empty place may be a slot beyond this layer's last page.
        slots = self._of_layer(self._view.slots).clamp(max=width - 1)
        rows = slots + width * torch.arange(heads, device=slots.device)[:, None]
        ordered = states.flatten(0, 1).index_select(0, rows.flatten()).view(heads, -1, dim).float()
        is_ragged = self.counts.min() < self.counts.max()
        return ordered.masked_fill_(self.positions[..., None] < 0, 0) if is_ragged else ordered
