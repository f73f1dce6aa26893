"""One chain from logits to a token, for sampling, beams, chat and verification: `constrain`, `warp`, then the draw."""

from harness.engine.sampling.choosing import ChooseTokens, choose_tokens, gumbel_noise
from harness.engine.sampling.constraints import constrain, guard
from harness.engine.sampling.filters import warp
from harness.engine.sampling.sampler import Choice, Sampler

__all__ = ["Choice", "ChooseTokens", "Sampler", "choose_tokens", "constrain", "guard", "gumbel_noise", "warp"]
