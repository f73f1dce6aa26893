"""`cache=snapkv`."""

import math
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from harness.cache.retention import Reads
from harness.cache.strategies.base import PromptScored, Schedule
from harness.schema import Positive, Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt

_DEFAULT_WINDOW = 32


def _odd(tokens: int) -> int:
    if tokens % 2 == 0:
        raise ValueError("it has no middle token; use an odd number")
    return tokens


Pooling = Annotated[Positive, Field(le=10_001), AfterValidator(_odd)]


class SnapKV(PromptScored):
    """Reads a turn's prompt whole, then keeps its last `window` tokens and what they attend to (arXiv 2404.14469)."""

    _keeps_older_of_equals = True

    schedule: Schedule = "after_prompt"
    window: Tokens | None = None  # 32, or half of a smaller budget
    pooling: Pooling = 7
    pool: Literal["max", "mean"] = "max"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        self._require_within_budget("window", self.window)
        return self

    def reads(self) -> Reads:
        if self._sums_while_reading():
            return Reads(observation_window=self._window_within(self.budget))
        return Reads(queries=self.window or _DEFAULT_WINDOW)

    def score(self, prompt: "HeldPrompt") -> "Tensor":
        from torch.nn.functional import avg_pool1d, max_pool1d

        window = self._always_kept(prompt)
        votes = prompt.total_attention if self._sums_while_reading() else prompt.attention(window).mean(dim=(1, 2))
        votes[:, -window:] = 0
        pool = max_pool1d if self.pool == "max" else avg_pool1d
        scores: Tensor = pool(votes, self.pooling, stride=1, padding=self.pooling // 2)
        scores[:, -window:] = math.inf
        return scores

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return self._window_within(prompt.budget)

    def _window_within(self, budget: int) -> int:
        return min(budget, self.window or max(1, min(_DEFAULT_WINDOW, budget // 2)))

    def _sums_while_reading(self) -> bool:
        """At its default settings, the votes are the attention that the window paid as the prompt was read.

        Computed afterwards, they would miss the keys that were quantised or slid out meanwhile, and change the tokens.
        """
        settings = (self.schedule, self._has_budget(), self.allocation, self.pool)
        hooks = ("score", "reads", "layer_budget", "choose_tokens", "rewrite_states")
        is_overridden = any(getattr(type(self), name) is not getattr(SnapKV, name) for name in hooks)
        return settings == ("after_prompt", True, "uniform", "max") and not is_overridden
