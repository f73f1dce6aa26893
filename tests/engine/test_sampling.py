import math
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.engine.sampling import Sampler, guard, random_stream
from harness.settings import SamplingSettings
from tests.models import EOS, random_ids, tiny_model

model = cache(tiny_model)
CONTEXT = random_ids(30)


def sampler(context=(), **settings):
    return Sampler(SamplingSettings(**settings), {EOS}, context, np.random.default_rng(0))


@given(
    st.fixed_dictionaries(
        {
            "temperature": st.floats(0.05, 3),
            "top_k": st.sampled_from([0, 1, 5, 50, 10_000]),
            "top_p": st.floats(0.01, 1),
            "min_p": st.floats(0, 0.5),
            "repetition_penalty": st.floats(0.5, 2),
            "min_new_tokens": st.integers(0, 1),
        }
    )
)
def test_distributions_equal_those_inside_generate(settings):
    output = model().generate(
        torch.tensor([CONTEXT]),
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    ours = sampler(CONTEXT, **settings).scores(output.logits[0][0])
    torch.testing.assert_close(ours.softmax(0), output.scores[0][0].softmax(0), atol=1e-7, rtol=0)


def test_draws_follow_the_distribution():
    chooser = sampler(temperature=1.0, top_k=3)
    logits = torch.tensor([0.4, 0.1, 0.3, 0.2]).log()
    shares = np.bincount([chooser.choose(logits) for _ in range(10_000)]) / 10_000
    assert shares == pytest.approx([4 / 9, 0, 3 / 9, 2 / 9], abs=0.015)
    assert shares[1] == 0


def test_the_penalty_counts_the_context_and_what_was_chosen():
    chooser = sampler([0], repetition_penalty=10.0)
    assert [chooser.choose(torch.tensor([5.0, 4.0, 3.0, 2.0])) for _ in range(4)] == [1, 2, 3, 0]


def test_each_part_of_a_turn_s_identity_changes_its_draws():
    keys = [(0, "a", 0, 0), (1, "a", 0, 0), (0, "b", 0, 0), (0, "a", 1, 0), (0, "a", 0, 1)]
    assert len({random_stream(*key).random() for key in keys + keys}) == len(keys)


@pytest.mark.parametrize("temperature", [0.0, 0.5])
@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([math.nan, -math.inf, -50.0], 2),
        ([9.0, math.inf, math.nan], 1),
        ([math.nan, math.nan, math.nan], None),
        ([math.nan, -math.inf, -math.inf], None),
    ],
)
def test_the_guard_never_makes_a_token_up(temperature, logits, expected):
    assert sampler(temperature=temperature, top_p=0.9).choose(guard(torch.tensor(logits))) == expected


@given(
    st.integers(0, 10**6),
    st.sampled_from([0.05, 0.7, 1.5]),
    st.sampled_from([0, 1, 7]),
    st.sampled_from([0.01, 0.5, 0.93, 1.0]),
    st.sampled_from([0.0, 0.1]),
    st.booleans(),
)
def test_the_race_picks_what_transformers_processors_and_the_same_noise_would(
    seed, temperature, top_k, top_p, min_p, ties
):
    settings = SamplingSettings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    chooser, random = Sampler(settings, (), (), np.random.default_rng(seed)), np.random.default_rng(seed)
    for logits in 2 * torch.randn(20, 200, generator=torch.Generator().manual_seed(seed)):
        logits = ranked = logits.round() if ties else logits
        if ties and not top_k:  # which keeps all equals
            ranked = logits.double() + torch.arange(200) * 1e-9
        elif ties and top_p < 1:
            continue
        noise = -torch.from_numpy(random.standard_exponential(200)).log()
        assert chooser.choose(logits) == int((chooser.scores(ranked) + noise).argmax())
