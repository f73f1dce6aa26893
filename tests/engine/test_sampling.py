import math
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from harness.engine import sampling
from harness.engine.draws import HostStream, exponentials, random_stream
from harness.engine.native import token_chooser
from harness.engine.sampling import Sampler, constrain, warp
from harness.settings import ModelSettings, SamplingSettings
from tests.models import EOS, random_ids, tiny_model

model = cache(tiny_model)
CONTEXT = random_ids(30)


CPU = torch.device("cpu")
BOTH_PATHS = pytest.mark.parametrize("kernels", ["auto", "torch"])


@cache
def chooser(kernels):
    return token_chooser(ModelSettings(name="any", device="cpu", kernels=kernels))


def sampler(context=(), draws="host", seed=0, **settings):
    return Sampler(SamplingSettings(**settings), {EOS}, context, random_stream(seed, "a", 0, 0, draws))


def choose(tested, logits, kernels="torch"):
    (choice,) = chooser(kernels)([tested], logits[None])
    if choice.token_id is not None:
        tested.count(choice.token_id)
    return choice.token_id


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
    batch = [
        sampler(top_k=2, temperature=0.3, repetition_penalty=3.0, context=[5]),
        sampler(CONTEXT, **settings),
        sampler(),
    ]
    ours = warp(batch, constrain(batch, output.logits[0].expand(3, -1)))[1]
    torch.testing.assert_close(ours.softmax(0), output.scores[0][0].softmax(0), atol=1e-7, rtol=0)


@BOTH_PATHS
@pytest.mark.parametrize("draws", ["host", "device"])
def test_draws_follow_the_distribution(kernels, draws):
    batch = [sampler(draws=draws, seed=seed, temperature=1.0, top_k=3) for seed in range(100)]
    logits = torch.tensor([0.4, 0.1, 0.3, 0.2]).log().repeat(100, 1)
    shares = np.bincount([choice.token_id for _ in range(100) for choice in chooser(kernels)(batch, logits)]) / 10_000
    assert shares == pytest.approx([4 / 9, 0, 3 / 9, 2 / 9], abs=0.015)
    assert shares[1] == 0


def test_a_device_s_draws_are_splitmix64_and_exponential():
    key, state, expected = random_stream(0, "a", 0, 0, "device").next_key(), 0, []
    for _ in range(5):  # in Python's own integers
        state += 0x9E3779B97F4A7C15
        bits = (key + state) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        expected.append(-math.log1p(-(bits ^ bits >> 31) / 2**64))
    stream = random_stream(0, "a", 0, 0, "device")
    first, second = (exponentials([stream], 200_000, CPU)[0].numpy() for _ in range(2))
    assert first[:5] == pytest.approx(expected, rel=1e-5)
    assert stats.kstest(first, "expon").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.01


@given(st.permutations(range(6)), st.integers(1, 6))
def test_a_row_s_choices_depend_on_neither_its_batch_nor_its_place(order, size):
    def rows():
        return [
            sampler([3, 4], ("host", "device")[n % 2], n, temperature=n // 2, top_p=0.9, repetition_penalty=1 + n / 4)
            for n in range(6)
        ]

    alone, together = rows(), [rows()[n] for n in order[:size]]
    for logits in torch.randn(3, 6, 50, generator=torch.Generator().manual_seed(0)):
        expected = [sampling.choose_tokens([alone[n]], logits[n, None])[0] for n in range(6)]
        assert sampling.choose_tokens(together, logits[order[:size]]) == [expected[n] for n in order[:size]]


@BOTH_PATHS
def test_the_penalty_counts_the_context_and_what_was_chosen(kernels):
    tested = sampler([0], repetition_penalty=10.0)
    assert [choose(tested, torch.tensor([5.0, 4.0, 3.0, 2.0]), kernels) for _ in range(4)] == [1, 2, 3, 0]


@pytest.mark.parametrize("draws", ["host", "device"])
def test_each_part_of_a_turn_s_identity_changes_its_draws(draws):
    keys = [(0, "a", 0, 0), (1, "a", 0, 0), (0, "b", 0, 0), (0, "a", 1, 0), (0, "a", 0, 1)]
    assert len({random_stream(*key, draws).exponentials(1).item() for key in keys + keys}) == len(keys)


@BOTH_PATHS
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
def test_the_guard_never_makes_a_token_up(kernels, temperature, logits, expected):
    assert choose(sampler(temperature=temperature, top_p=0.9), torch.tensor(logits), kernels) == expected


@BOTH_PATHS
@given(
    st.integers(0, 10**6),
    st.sampled_from([0.05, 0.7, 1.5]),
    st.sampled_from([0, 1, 7]),
    st.sampled_from([0.01, 0.5, 0.93, 1.0]),
    st.sampled_from([0.0, 0.1]),
    st.booleans(),
)
def test_it_picks_what_transformers_processors_and_the_same_noise_would(
    kernels, seed, temperature, top_k, top_p, min_p, ties
):
    settings = SamplingSettings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    tested, random = Sampler(settings, (), (), HostStream(np.random.default_rng(seed))), np.random.default_rng(seed)
    processors = [TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 200), TopPLogitsWarper(top_p)]
    processors = LogitsProcessorList([*processors, MinPLogitsWarper(min_p)])
    for logits in 2 * torch.randn(20, 200, generator=torch.Generator().manual_seed(seed)):
        logits = ranked = logits.round() if ties else logits
        if ties and not top_k:  # which keeps all equals
            ranked = logits.double() + torch.arange(200) * 1e-9
        elif ties and top_p < 1:
            continue
        noise = -torch.from_numpy(random.standard_exponential(200)).log()
        assert choose(tested, logits, kernels) == int((processors(None, ranked[None])[0] + noise).argmax())


@BOTH_PATHS
def test_a_new_filter_acts_though_the_kernel_has_never_heard_of_it(monkeypatch, kernels):
    class Extended(SamplingSettings):
        below: float = 0.0

    monkeypatch.setitem(sampling._DEFAULTS, "below", 0.0)
    monkeypatch.setitem(sampling._AFTER_MIN_P, "below", lambda scores, gap: (-scores, scores > -gap))
    tested = Sampler(Extended(temperature=1.0, below=1.0), (), (), random_stream(0, "a", 0, 0))
    assert {choose(tested, torch.tensor([9.0, 0.0, 0.0]), kernels) for _ in range(20)} == {1, 2}
