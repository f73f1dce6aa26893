"""In the first layer, the copies of a token have keys of one length. Their ages decide, and never the rounding."""

import itertools

import numpy as np
import pytest
import torch

from harness.cache import KNorm, Scored
from harness.cache.held import Held
from harness.cache.paged.view import GroupView
from harness.cache.schedule import Point
from harness.records import PromptSpan
from tests.cache.test_schedules import backend, model, new_cache
from tests.driving import feed

IDS = (4 + np.random.default_rng(0).integers(5, size=48)).tolist()
PROMPT, QUESTION_START, BUDGET = 36, 30, 13


class OwnKNorm(Scored):
    def score(self, held):
        return -held.key_lengths


def kept_by_rule(schedule):
    """Gives the first layer's positions, by the lengths of keys that were never rotated."""
    stock = model().model
    keys = stock.layers[0].self_attn.k_proj(stock.layers[0].input_layernorm(stock.embed_tokens.weight))
    compressed_at = {"every_token": 0, "before_question": QUESTION_START}.get(schedule, PROMPT)
    for lengths in keys.view(len(keys), stock.config.num_key_value_heads, -1).norm(dim=-1).T.tolist():
        ranks = [(lengths[token], -position) for position, token in enumerate(IDS)]
        held = sorted(range(compressed_at), key=ranks.__getitem__)[:BUDGET]
        for position in range(compressed_at, len(IDS)):
            if schedule in ("every_token", "while_decoding") and len(held) == BUDGET:
                held.remove(max(held, key=ranks.__getitem__))
            held.append(position)
        yield sorted(held)


@pytest.mark.parametrize("method", [KNorm, OwnKNorm])
@pytest.mark.parametrize("schedule", ["every_token", "while_decoding", "after_prompt", "before_question"])
def test_the_newest_copies_stay_on_both_paths_and_in_any_chunks(method, schedule):
    expected = list(kept_by_rule(schedule))
    for native, chunk_size in itertools.product((True, False), (1, 7, 48)):
        strategy = method(budget=BUDGET, schedule=schedule)
        store = new_cache(backend(native), strategy, [PromptSpan(0, PROMPT, QUESTION_START)])
        feed(backend(native), store, IDS, chunk_size)
        assert (
            next(GroupView(store, store.groups[0]).prompts(BUDGET, Point.at_end_of(store.length))).positions.tolist()
            == expected
        )


def test_no_edge_parts_two_lengths_that_differ_in_the_last_bit():
    lengths = torch.linspace(1, 4, 100_000)
    keys = torch.stack([lengths, lengths.nextafter(lengths + 1)], dim=1).view(1, -1, 1)
    positions = torch.arange(keys.shape[1])[None]
    first, second = Held(0, 0, positions, positions, positions, lambda: keys, lambda: keys).key_lengths.view(-1, 2).T
    assert first.tolist() == second.tolist() == lengths.tolist()
