"""The one model of what a cache takes in memory, and a forward pass beside it. It errs on the large side."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from harness.cache import GROUP, Full, KVzip, Reads, Retention
from harness.cache.constants import QUERY_TILE, UNBOUNDED
from harness.cache.paged.replay import REPLAY_CHUNK
from harness.cache.retention import shared_retention
from harness.cache.strategies.base import Evicting
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import Checkpoint
from harness.records import PromptSpan

FLOAT_BYTES = 4
# The activations of one token in a layer, in units of the hidden size.
_ACTIVATION_WIDTHS = 20
_POOL_GROWTH = 1.125
# What a quantised number's scales add to its bits.
_SCALE_BITS = 2
# Copies of a layer's unpacked codes that live at once.
_UNPACKED_COPIES = 3
# Among a config's layer_types.
_WITHOUT_KEYS = ("linear_attention", "mamba", "conv", "mlp", "moe")


class Extent(NamedTuple):
    """The lengths of a turn, as a `ForcedTurn` has them."""

    prompt: PromptSpan
    first: int
    length: int
    next_kept: int


@dataclass(frozen=True, eq=False)
class ModelShape:
    token_bytes: int  # of keys and values, over all layers
    number_bytes: int
    vocabulary: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    state_bytes: int = 0
    is_paged: bool = True  # or else a fork is a whole copy
    is_eager: bool = False

    @classmethod
    def of(cls, model: LoadedModel, checkpoint: Checkpoint) -> Self:
        return replace(
            cls.of_config(checkpoint),
            token_bytes=model.token_bytes,
            state_bytes=model.state_bytes,
            is_paged=model.backend(Full()).name == "packed",
            is_eager=not model.fuses_prompts,
        )

    @classmethod
    def of_config(cls, checkpoint: Checkpoint) -> Self:
        """What can be told without the weights. That leaves out the state of recurrent layers."""
        config = checkpoint.config
        heads = getattr(config, "num_attention_heads", 1)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        hidden_size = getattr(config, "hidden_size", 0)
        layers = getattr(config, "num_hidden_layers", 1)
        number_bytes = 4 if checkpoint.settings.dtype == "float32" else 2
        key_width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or hidden_size // heads
        widths = key_width + (getattr(config, "v_head_dim", None) or key_width)
        kinds = getattr(config, "layer_types", None) or ["attention"] * layers * hasattr(config, "num_attention_heads")
        attending = sum(kind not in _WITHOUT_KEYS for kind in kinds)
        return cls(
            token_bytes=attending * kv_heads * widths * number_bytes,
            number_bytes=number_bytes,
            vocabulary=checkpoint.vocabulary,
            hidden_size=hidden_size,
            layers=layers,
            heads=heads,
            kv_heads=kv_heads,
            is_paged=not checkpoint.is_encoder_decoder,
            is_eager=checkpoint.settings.attention == "eager",
        )


@dataclass(frozen=True, eq=False)
class Load:
    """A run's cache on its model."""

    shape: ModelShape
    retention: Retention
    timed_rows: int = 0  # that its laps should have, if it is to be timed

    @property
    def pool(self) -> Hashable:
        return self.shape, self.retention.bits, self.retention.statistics

    @classmethod
    def of_prefill(cls, takers: Sequence["Load"]) -> Self:
        return cls(takers[0].shape, shared_retention([taker.retention for taker in takers]))

    def copies(self, prefill: "Load") -> bool:
        """A cache with other statistics or with sinks cannot share a prefill's pages."""
        return self.pool != prefill.pool or bool(self.retention.sinks)

    def cache_bytes(self, tokens: int) -> float:
        shape, retention = self.shape, self.retention
        states: float = shape.token_bytes
        open_group = 0
        if retention.bits:
            states *= (retention.bits + _SCALE_BITS) / (8 * shape.number_bytes)
            open_group = GROUP * shape.token_bytes
        # Each slot has its position, its statistics, and the place of its scales.
        notes = shape.layers * shape.kv_heads * FLOAT_BYTES * (1 + len(retention.statistics) + bool(retention.bits))
        return _POOL_GROWTH * ((tokens + GROUP) * (states + notes) + open_group) + shape.state_bytes

    def tokens_in(self, size_bytes: int) -> int:
        """The most tokens that each head of a cache of this size can hold on average."""
        share = self.retention.bits / (8 * self.shape.number_bytes) if self.retention.bits else 1
        return math.ceil(size_bytes / (share * self.shape.token_bytes))

    def log_bytes(self, tokens: int) -> int:
        """The queries and hidden states that wait for a method. A covariance is as large as a head's width of them."""
        shape, reads = self.shape, self.retention.reads
        logged = min(tokens, reads.queries) + min(tokens, reads.hidden_states) * shape.number_bytes / FLOAT_BYTES
        logged += reads.query_moments * (shape.hidden_size // shape.heads + self.retention.interval)
        return int(FLOAT_BYTES * logged * shape.hidden_size * shape.layers)

    def layer_bytes(self, tokens: int) -> float:
        """The copy of one layer that attention reads."""
        copies = _UNPACKED_COPIES * FLOAT_BYTES / self.shape.number_bytes if self.retention.bits else 1
        return copies * tokens * self.shape.token_bytes / self.shape.layers

    def replay_bytes(self, tokens: int) -> float:
        """What a method needs to have the model repeat so many tokens, as KVzip does and a user's may."""
        method = self.retention.compressor
        if not (method and (isinstance(method, KVzip) or method._runs_user_code())):
            return 0
        repeated = min(tokens, REPLAY_CHUNK)
        fork = Load(self.shape, Retention(read_for_others=Reads(queries=QUERY_TILE, total_attention=True)))
        return fork.cache_bytes(repeated) + fork.log_bytes(repeated) + fork.working_bytes(QUERY_TILE, 2 * repeated, 0)

    def working_bytes(self, chunk: int, seen: int, logit_rows: int) -> float:
        """What one row needs besides its cache, in a pass that feeds it `chunk` tokens after `seen` others."""
        shape, retention = self.shape, self.retention
        # Until it compresses, a method that reads no attention weights runs as the full cache does.
        has_scores = retention.budget < UNBOUNDED or retention.head_budgets or retention.statistics or retention.bits
        queries = min(chunk, QUERY_TILE) if shape.is_paged else chunk
        scores = 2 * shape.heads * queries * (seen + chunk) if has_scores or shape.is_eager else 0
        numbers = scores + chunk * shape.hidden_size * _ACTIVATION_WIDTHS + logit_rows * shape.vocabulary
        return FLOAT_BYTES * numbers + self.layer_bytes(seen)


class Sizes:
    """The most tokens that one cache holds in any of the turns, which come conversation by conversation."""

    def __init__(self, load: Load, turns: Sequence[Extent], measured_tokens: int = UNBOUNDED) -> None:
        """`measured_tokens` are the most that it was seen to hold, which bounds a method that counts for itself."""
        self.load = load
        self.turns = turns
        retention = load.retention
        self.opening_tokens = 0  # of a conversation's first prompt, which a shared prefill may hold for it
        self.own_tokens = 0  # its peak besides those
        self.peak_tokens = 0
        self.answering_tokens = 0
        self.seen_tokens = 0  # by one query
        held = fed = 0
        for prompt, _, length, _ in turns:
            if not prompt.start:
                held = fed = 0
                self.opening_tokens = max(self.opening_tokens, min(prompt.stop, length))
            read = moving = copying = 0
            budget = retention.budget
            if retention.compressor:
                at = min(prompt.compressed_at(retention.schedule), length)
                read = held + at - fed
                kept = _most_kept(retention.compressor, at, measured_tokens)
                held = min(read, kept)
                fed = at
                moving = read + held  # the tokens that stay are copied before the old pages are freed
                if retention.schedule == "while_decoding":
                    budget = kept
                if retention.interval and length - at > retention.interval:
                    kept = _most_kept(retention.compressor, length, measured_tokens - retention.interval)
                    budget = kept + retention.interval
                    copying = min(held + length - at, budget) + kept if held + length - at > kept else 0
            held = min(held + length - fed, budget)
            fed = length
            self.peak_tokens = max(self.peak_tokens, held, moving, copying)
            self.own_tokens = max(self.own_tokens, held, moving if prompt.start else 0, copying)
            self.seen_tokens = max(self.seen_tokens, held, read)
            # A lap from an answer's first token begins before that compression.
            is_pending = prompt.compressed_at(retention.schedule) == prompt.stop
            self.answering_tokens = max(self.answering_tokens, held, moving if is_pending else 0, copying)

    @cached_property
    def longest_stream(self) -> int:
        return max((turn.length for turn in self.turns), default=0)

    @cached_property
    def log_bytes(self) -> int:
        """Only one prompt's tokens are logged at a time, or one interval's."""
        prompts = (turn.prompt.stop - turn.prompt.start for turn in self.turns)
        return self.load.log_bytes(min(self.seen_tokens, max([self.load.retention.interval, *prompts])))


def _most_kept(compressor: Evicting, tokens: int, measured: int) -> int:
    return min(tokens, max(1, measured)) if compressor._counts_for_itself() else compressor._kept_of(tokens)
