"""`cache=tova`."""

import math
from typing import TYPE_CHECKING

from harness.cache.constants import LAST_ATTENTION
from harness.cache.strategies.base import BY_LAYER, BatchScored

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldBatch, HeldPrompt


class TOVA(BatchScored):
    """Evicts the token that the last query attended to least, over all of a layer's heads (arXiv 2401.06104)."""

    _reads = (LAST_ATTENTION,)
    _reads_states = False
    _schedule_with_prompts = "while_decoding"
    _allocations = BY_LAYER  # all heads score alike

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        # Heads that always evict alike have each token in the same slot.
        return held.last_attention.mean(dim=1, keepdim=True)

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        return super()._score_prompt(prompt).masked_fill(prompt.positions == prompt.tokens - 1, math.inf)
