"""`cache=kvzip`."""

import math
from typing import TYPE_CHECKING, Annotated

from harness.cache.constants import UNSCORED_SINKS
from harness.cache.strategies.base import ONCE_A_PROMPT, Allocation, PromptScored
from harness.schema import Key, Text

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt


class KVzip(PromptScored):
    """Has the model repeat the context, and keeps what it attends to while it does (arXiv 2505.23416)."""

    _schedules = ONCE_A_PROMPT  # it would repeat the whole stream after each interval

    allocation: Allocation = "global"
    instruction: Annotated[Text, Key(text="prose", escapes=True)] = "\n\nWrite out the text above again, word for word."

    def score(self, prompt: "HeldPrompt") -> "Tensor":
        return prompt.replay_attention(self.instruction).masked_fill(prompt.positions < UNSCORED_SINKS, math.inf)

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return UNSCORED_SINKS
