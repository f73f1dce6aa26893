"""`cache=expected_attention`."""

import math
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from harness.cache.constants import UNSCORED_SINKS
from harness.cache.retention import Reads
from harness.cache.strategies.base import PromptScored

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt

_FUTURE_POSITIONS = 512


class ExpectedAttention(PromptScored):
    """Keeps what queries like the prompt's would attend to from the next positions (arXiv 2510.00636)."""

    epsilon: Annotated[float, Field(ge=0)] = 0.0

    def reads(self) -> Reads:
        return Reads(query_moments=True)

    def score(self, prompt: "HeldPrompt") -> "Tensor":
        mean, covariance = prompt.query_moments
        # Turning the keys back is the same as turning the queries forward.
        rotation = prompt.mean_rotation(range(prompt.tokens, prompt.tokens + _FUTURE_POSITIONS))
        keys = prompt.scale * prompt.keys @ rotation
        logits = mean @ keys.mT + ((keys[:, None] @ covariance) * keys[:, None]).sum(dim=-1) / 2
        is_sink = prompt.positions < UNSCORED_SINKS
        attention = logits.masked_fill(is_sink[:, None], -math.inf).softmax(dim=-1).mean(dim=1)
        scores: Tensor = (attention + self.epsilon) * prompt.values.norm(dim=-1)
        return scores.masked_fill(is_sink, math.inf)

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return UNSCORED_SINKS
