"""`cache=sink`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from harness.cache.strategies.base import ByAge
from harness.schema import MOST_TOKENS, Count


class Sink(ByAge):
    """Keeps the first `sinks` tokens and the newest others (StreamingLLM, arXiv 2309.17453)."""

    sinks: Annotated[Count, Field(le=MOST_TOKENS)] = 4

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.sinks >= self.budget and self._setting("ratio") is None:
            raise ValueError(
                f"cache.sinks={self.sinks} leaves no room in cache.budget={self.budget}; "
                f"use cache.sinks={self.budget - 1} or less, or a larger budget"
            )
        return self

    def _sinks(self) -> int:
        return self.sinks
