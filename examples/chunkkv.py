"""ChunkKV (arXiv 2502.00299): python run.py cache._target_=examples.chunkkv.ChunkKV cache.ratio=0.5"""

import torch
from torch import Tensor

from harness.cache import HeldPrompt, KeyDiff, PromptScored, Wrapped


class ChunkKV(PromptScored):
    """Keeps whole chunks of neighbouring tokens: those to which another method gives the best mean score."""

    inner: Wrapped = KeyDiff()
    chunk: int = 20

    def score(self, prompt: HeldPrompt) -> Tensor:
        return prompt.scores_of(self.inner)

    def choose_tokens(self, prompt: HeldPrompt, scores: Tensor) -> Tensor:
        held = scores.shape[1]  # all heads keep equally many tokens, so none has an empty place
        share = prompt.budget / held if self.ratio is None else (1 - self.ratio) * (prompt.tokens / held)
        # A method protects a token by an infinite score, with which chunks could not be ranked.
        scores = scores.nan_to_num(posinf=float(scores.nan_to_num(posinf=0).max()) + 1)
        if held < self.chunk:
            return _best(scores, share)
        means = torch.stack([chunk.mean() for chunk in scores.split(self.chunk, dim=1)])
        return _best(means, share).repeat_interleave(self.chunk)[:held]


def _best(scores: Tensor, share: float) -> Tensor:
    count = max(1, int(scores.shape[-1] * min(1, share)))
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)
