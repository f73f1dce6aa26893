"""Finds which heads held each token of a saved turn's context as its answer began.

That is once the whole context has been read, and any compression that is due at its end has been made. A cache that
goes by age needs only arithmetic. Any other is fed the turn's stream again.
"""

import math
import re
import time
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from harness.cache import UNBOUNDED
from harness.cache.paged.page_tables import PagedCache
from harness.cache.strategies.full import Full
from harness.cache.strategies.recompute import Recompute
from harness.engine.detokenizer import token_texts
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.teacher_forcing import ForcedTurn
from harness.errors import InputError
from harness.providers.local.forced_turns import extents_of, forced_turns
from harness.providers.local.sides import Side
from harness.records import PromptSpan, TurnRecord
from harness.settings.run import chunk_size_on, chunk_tokens
from harness.store.kept import Kept, turns_up_to

# The keys by which a model's config may give a layer a window. Qwen's max_window_layers stands there even without one.
_WINDOW_KEY = re.compile(r"(?<!max_)window|attention_chunk|local_att")
_CHECKED_TOKENS = 16  # of the answer, whose losses show whether a replay held what the run did


def needs_weights(side: Side, turn: TurnRecord) -> bool:
    if _has_windows(side, turn):  # only the model's layers tell which of them have one
        return True
    return bool(turn.measures.evicted_tokens and (_chooses(side) or side.strategy.retention().head_budgets))


def find_kept(side: Side, turn: TurnRecord, models: ModelSlot, tolerance: float, deadline: float = math.inf) -> Kept:
    """A loss may be `tolerance` from the run's. A replay raises TimeoutError once time.monotonic passes `deadline`."""
    forced, prompts = _stream_of(side, turn)
    # A scored text has no answer, and its last token stands for one.
    length = turn.context_tokens - side.run.task.scores_text
    retention = side.strategy.retention()
    is_doubtful = False
    if not needs_weights(side, turn):
        capacities = [retention.budget if turn.measures.evicted_tokens else UNBOUNDED]
        holders, heads = _holders_by_age(length, retention.sinks, capacities), 1
    elif not _chooses(side):
        capacities = _capacities(side, models.get(side.checkpoint))
        holders, heads = _holders_by_age(length, retention.sinks, capacities), len(capacities)
    else:
        holders, heads, logits = _replay(side, models.get(side.checkpoint), forced, prompts, length, deadline)
        is_doubtful = _largest_loss_gap(turn, logits, length) > tolerance
    texts = _texts(side.checkpoint.tokenizer, tuple(forced.stream[:length]))
    return Kept(texts, holders, heads, heads > 1 and _has_windows(side, turn), is_doubtful)


def _has_windows(side: Side, turn: TurnRecord) -> bool:
    """Tells whether some layer may have a window that is shorter than the turn's context."""
    values = (value for key, value in side.checkpoint.config.to_dict().items() if value and _WINDOW_KEY.search(key))
    return any(not isinstance(value, int) or value < turn.context_tokens for value in values)


def _chooses(side: Side) -> bool:
    retention = side.strategy.retention()
    return retention.scorer is not None or retention.compressor is not None


def _stream_of(side: Side, turn: TurnRecord) -> tuple[ForcedTurn, list[PromptSpan]]:
    turns = turns_up_to(side.run, turn)
    extents = extents_of(turns, side.run.task, 1, UNBOUNDED, {})
    *_, forced = forced_turns(turns, extents)
    if len(forced.stream) != turn.context_tokens + len(turn.response_ids):
        raise InputError(f"The journal of {side.run.path} lacks a turn before {turn.key}. `resume` makes it again.")
    side.checkpoint.require_known(forced.stream, f"The saved {turn.key}")
    return forced, [extent.prompt for extent in extents]


@lru_cache(maxsize=1)  # the runs of a sweep mostly share a turn's context
def _texts(tokenizer: PreTrainedTokenizerBase, context: tuple[int, ...]) -> list[str]:
    return token_texts(tokenizer, context)


def _capacities(side: Side, model: LoadedModel) -> list[int]:
    """The most tokens that each head holds."""
    budget = side.strategy.retention().budget
    stored = Full() if isinstance(side.strategy, Recompute) else side.strategy  # which reads its window into a full one
    cache = model.backend(stored).new_cache(stored.retention())
    if not isinstance(cache, PagedCache):
        return [budget]  # the model keeps its own cache, and shows no heads
    return [min(capacity, budget) for group in cache.groups for capacity in group.capacity.ravel().tolist()]


def _holders_by_age(length: int, sinks: int, capacities: Sequence[int]) -> np.ndarray:
    """Each head holds the sinks, and fills the rest of its capacity with the newest tokens."""
    oldest = np.sort([length - (capacity - sinks) for capacity in capacities])
    holders = np.searchsorted(oldest, np.arange(length), side="right")
    holders[:sinks] = len(capacities)
    return holders


@torch.inference_mode()
def _replay(
    side: Side, model: LoadedModel, turn: ForcedTurn, prompts: Sequence[PromptSpan], length: int, deadline: float
) -> tuple[np.ndarray, int, Tensor]:
    """Returns each token's holders and the heads after `length` tokens, and the logits for the few that follow."""
    backend = model.backend(side.strategy)
    chunk = chunk_tokens(chunk_size_on(model.device.type, side.run.spec.runner.chunk_size), reading_rows=1)
    cache = backend.new_cache(side.strategy.retention())
    assert isinstance(cache, PagedCache)
    cache.prompts = prompts
    with backend.without_graphs():
        while cache.length < length:
            if time.monotonic() > deadline:
                raise TimeoutError
            stop = min(cache.length + chunk, length)
            logits = backend.forward([turn.feed(cache, stop, num_logits=int(stop == length))])
        holders, heads = cache.holders()
        # A prompt is compressed once the next token comes, and so not at all if the answer has only one.
        stop = min(length + _CHECKED_TOKENS, len(turn.stream)) - 1
        if stop > length:
            cache.keeps_compressed = True
            logits += backend.forward([turn.feed(cache, stop, num_logits=stop - length)])
            compressed = cache.as_compressed
            if isinstance(compressed, PagedCache) and compressed.length == length:
                holders, heads = compressed.holders()
    return holders, heads, torch.cat(logits)


def _largest_loss_gap(turn: TurnRecord, logits: Tensor, first: int) -> float:
    """`logits` predict the positions from `first` on."""
    replayed = -logits.float().log_softmax(dim=1).cpu()
    saved = zip(turn.tokens.position, turn.tokens.token_id, turn.tokens.losses(), strict=True)
    gaps = (
        abs(float(replayed[position - first, token_id]) - loss)
        for position, token_id, loss in saved
        if loss is not None and first <= position < first + len(replayed)
    )
    return max(gaps, default=0.0)
