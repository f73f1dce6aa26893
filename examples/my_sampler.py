"""A sampler of your own: python run.py sampling.temperature=1 sampling.processors=examples.my_sampler.TopA"""

import math

from torch import Tensor
from transformers import LogitsProcessor


class TopA(LogitsProcessor):
    """Cuts each token whose probability is below `a` times the square of the highest."""

    def __init__(self, a: float = 0.2) -> None:
        self.a = a

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        probabilities = scores.softmax(dim=-1)
        bound = self.a * probabilities.amax(dim=-1, keepdim=True) ** 2
        return scores.masked_fill(probabilities < bound, -math.inf)
