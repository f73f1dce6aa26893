"""The base class of the strategies that keep the newest tokens."""

import math
from abc import abstractmethod
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from harness.cache.strategies.base import Positions, Retention
from harness.cache.strategies.evicting import BY_LAYER, Evicting

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.paged.held_prompt import HeldPrompt


class ByAge(Evicting):
    _allocations = BY_LAYER  # all heads score alike
    _keeps_older_of_equals = True  # of the sinks, where a ratio leaves room for only some

    positions: Positions = "cache"

    @model_validator(mode="before")
    @classmethod
    def _positions_by_schedule(cls, values: Any) -> Any:
        if cls.has_built_in("schedule") and values.get("schedule", "every_token") != "every_token":
            return {"positions": "original", **values}
        return values

    @model_validator(mode="after")
    def _can_renumber(self) -> Self:
        if self.positions == "cache" and self._schedule() != "every_token":
            raise ValueError("cache.positions=cache goes only with cache.schedule=every_token; use original")
        return self

    @abstractmethod
    def _sinks(self) -> int: ...

    def retention(self) -> Retention:
        if self._schedule() == "every_token":
            return Retention(self.budget, self._sinks(), renumbers=self.positions == "cache", bits=self.bits)
        sinks = self._sinks() if self._schedule() == "while_decoding" else 0
        return Retention(sinks=sinks, bits=self.bits, compressor=self)

    def _always_kept(self, prompt: "HeldPrompt") -> int:
        return self._sinks() + 1

    def _layer_budget(self, prompt: "HeldPrompt") -> int:
        # While it decodes, a head's first slots are never overwritten, so they must be the sinks.
        return max(self._allotted(prompt), self.retention().sinks + 1)

    def _score_prompt(self, prompt: "HeldPrompt") -> "Tensor":
        return prompt.positions.float().masked_fill(prompt.positions < self._sinks(), math.inf)
