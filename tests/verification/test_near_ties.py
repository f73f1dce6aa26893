import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.commands.verification.replay import ReplaySampler
from harness.engine.draws import random_stream
from harness.engine.sampling import choose_tokens, gumbel_noise
from tests.internals import Sampler, SamplingSettings

TOLERANCE = 0.01
DRAWS = ("host", "device")
SETTINGS = st.builds(
    SamplingSettings,
    temperature=st.sampled_from([0.0, 0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 3]),
    top_p=st.sampled_from([1.0, 0.5, 0.9]),
    min_p=st.sampled_from([0.0, 0.37]),
)


def passes(settings, logits, token_id, seed):
    sampler = ReplaySampler(
        settings, (), (), random_stream(seed, "a", 0, 0, DRAWS[seed % 2]), [token_id], None, TOLERANCE
    )
    return sampler.review(choose_tokens([sampler], logits[None])[0], logits[None], 0).token_id is not None


def choice(settings, logits, seed):
    sampler = Sampler(settings, (), (), random_stream(seed, "a", 0, 0, DRAWS[seed % 2]))
    return choose_tokens([sampler], logits[None])[0].token_id


@given(SETTINGS, st.integers(0, 1000))
def test_whatever_rounding_can_choose_passes(settings, seed):
    """The logits come in near-equal pairs, so that the edge of a filter often falls inside one."""
    random = torch.Generator().manual_seed(seed)
    logits = torch.randn(6, generator=random).repeat(2) + 1e-4 * torch.randn(12, generator=random)
    for _ in range(8):
        rounded = logits + 0.4 * TOLERANCE * (torch.rand(12, generator=random) - 0.5)
        assert passes(settings, logits, choice(settings, rounded, seed), seed)


@pytest.mark.parametrize("filters", [{"temperature": 0.0}, {}, {"top_k": 3}, {"top_p": 0.8}, {"min_p": 0.2}])
def test_with_no_tie_only_the_sampler_s_choice_passes(filters):
    settings, logits = SamplingSettings(**{"temperature": 1.0} | filters), torch.arange(8) * 0.5
    untied = 0
    for seed in range(30):
        noise = gumbel_noise(
            [Sampler(settings, (), (), random_stream(seed, "a", 0, 0, DRAWS[seed % 2]))], 8, logits.device
        )
        if (logits + noise[0]).sort().values.diff().min() < TOLERANCE:
            continue  # the draws made a tie
        untied += 1
        passing = [token_id for token_id in range(-1, 9) if passes(settings, logits, token_id, seed)]
        assert passing == [choice(settings, logits, seed)]
    assert untied >= 20
