"""A cache method of your own: python run.py cache._target_=examples.my_cache.MeanQuery cache.ratio=0.5"""

import math

from torch import Tensor

from harness.cache import HeldPrompt, PromptScored, Reads


class MeanQuery(PromptScored):
    """Keeps the keys that best match the mean of the last queries, and more of them in early layers."""

    window: int = 8

    def reads(self) -> Reads:
        return Reads(queries=self.window)

    def score(self, prompt: HeldPrompt) -> Tensor:
        query = prompt.queries.mean(dim=(1, 2))  # [heads, dim]
        scores = (prompt.keys * query[:, None]).sum(dim=-1)  # [heads, tokens]
        return scores.masked_fill(prompt.positions >= prompt.tokens - self.window, math.inf)

    def layer_budget(self, prompt: HeldPrompt) -> int:
        depth = prompt.layer / max(1, prompt.layers - 1)
        return max(1, round(prompt.budget * (1.25 - depth / 2)))
