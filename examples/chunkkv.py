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
        held = scores.shape[1]  # all heads keep the same tokens, so none has an empty place
        means = torch.stack([chunk.mean() for chunk in scores.split(self.chunk, dim=1)])
        wanted = prompt.budget if self.ratio is None else prompt.tokens * (1 - self.ratio)
        count = max(1, int(len(means) * min(1, wanted / held)))
        is_kept = torch.zeros_like(means, dtype=torch.bool).index_fill(0, means.topk(count).indices, True)
        return is_kept.repeat_interleave(self.chunk)[:held]
