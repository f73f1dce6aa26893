"""`cache=kvpress`."""

import json
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator

from harness.cache.constants import UNBOUNDED
from harness.cache.presses.building import classes_in, is_kind_of, require_kvpress
from harness.cache.presses.needs import Needs
from harness.cache.retention import Reads
from harness.cache.strategies.base import PromptScored
from harness.schema import Count, Key

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldPrompt
    from harness.cache.presses.running import RunningPress


class KVPress(PromptScored):
    """Scores with a `ScorerPress` of NVIDIA's kvpress, or with a user's subclass of one."""

    seed: Annotated[Count, Key(follows="seed")] = 0
    attentions: bool = False
    press: dict[str, Any] = Field(default_factory=dict, validate_default=True)

    @field_validator("press")
    @classmethod
    def _can_be_built(cls, press: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        require_kvpress()
        from harness.cache.presses.running import built_with_seed

        built = built_with_seed(press, info.data.get("ratio") or 0.0, info.data.get("seed", 0))
        name = type(built).__name__
        needs = Needs.of(press)
        if needs.has_layer_budgets and info.data.get("threshold") is not None:
            raise ValueError(f"{name} gives each layer a budget, which cache.threshold would ignore; use SnapKVPress")
        if needs.has_layer_budgets and info.data.get("allocation") == "pyramid":
            raise ValueError(f"{name} gives each layer a budget of its own; drop cache.allocation=pyramid")
        if info.data.get("schedule") == "periodic":
            _require_periodic(built, needs, info.data.get("interval", UNBOUNDED))
        return press

    def reads(self) -> Reads:
        needs = self._needs()
        return Reads(
            queries=UNBOUNDED if needs.attentions else int(needs.rebuilds_queries),
            hidden_states=UNBOUNDED if needs.hidden_states else 0,
        )

    def score(self, prompt: "HeldPrompt") -> "Tensor":
        from harness.cache.presses.running import with_ties_as_in_adakv, with_ties_as_in_topk

        press = self._running(prompt.model)
        if prompt.layer == 0:
            press.begin_compression()
        budget = self._allotted(prompt)
        scores = prompt.evenly(lambda even: press.score(even, self._ratio_for(even, budget, even.positions.shape[1])))
        if self.threshold is not None or self.allocation == "global":
            return scores
        scores = scores.masked_fill(prompt.positions < 0, -math.inf)
        with_ties = with_ties_as_in_adakv if self.allocation == "heads" else with_ties_as_in_topk
        return with_ties(scores, min(self._layer_budget(prompt), scores.shape[1]))

    def _layer_budget(self, prompt: "HeldPrompt") -> int:
        press = self._running(prompt.model)
        if not press.needs.has_layer_budgets or prompt.budget >= prompt.tokens:
            return self._allotted(prompt)
        # It goes by the whole stream, so that a layer's budget does not depend on what the layer kept last time.
        return press.layer_budget(prompt, self._ratio_for(prompt, prompt.budget, prompt.tokens))

    def _is_pyramid(self) -> bool:
        return super()._is_pyramid() or self._needs().has_layer_budgets

    def _as_score(self) -> Self:
        return self  # a copy with another schedule would be set up again

    def _prepare(self, model: Any) -> None:
        from harness.cache.presses.running import RunningPress, built_with_seed

        # The model holds its presses, so that both are freed together even if a press refers to the model.
        presses = vars(model).setdefault("_presses", {})
        classes = list(classes_in(self.press))  # a notebook may have defined one anew
        if self._setup() not in presses or presses[self._setup()][0] != classes:
            press = built_with_seed(self.press, self._setting("ratio") or 0.0, self.seed)
            running = RunningPress(press, self._needs(), self.seed, self.schedule == "periodic", model)
            presses[self._setup()] = (classes, running)

    def _needs(self) -> Needs:
        needs = Needs.of(self.press)
        return replace(needs, attentions=True) if self.attentions else needs

    def _setup(self) -> Hashable:
        """Equal for the runs that can share a press."""
        return json.dumps(self.press), self.ratio, self.seed, self.attentions, self.schedule == "periodic"

    def _running(self, model: Any) -> "RunningPress":
        if self._setup() not in vars(model).get("_presses", ()):
            self._prepare(model)
        running: RunningPress = vars(model)["_presses"][self._setup()][1]
        return running

    def _ratio_for(self, prompt: "HeldPrompt", budget: int, held: int) -> float:
        """The `compression_ratio` with which kvpress would keep `budget` of `held` tokens. Some scores read it."""
        if self.threshold is not None:
            return 0.0
        if self.ratio is not None and (held, budget) == (prompt.tokens, prompt.budget):
            return self.ratio
        ratio = max(0.0, 1 - budget / held)
        return ratio if int(held * (1 - ratio)) >= min(budget, held) else ratio - math.ulp(1.0)


def _require_periodic(press: Any, needs: Needs, interval: int) -> None:
    name = type(press).__name__
    if needs.is_prefill_only:
        raise ValueError(f"{name} only supports prefill; use cache.schedule=after_prompt or before_question")
    for part in (press, getattr(press, "press", None)):
        if is_kind_of(type(part), ("SnapKVPress",)) and interval <= (window := getattr(part, "window_size", 0)):
            raise ValueError(
                f"{name} needs the hidden states of more than window_size={window} tokens, and gets those of one "
                f"interval; use a cache.interval above {window}, or a smaller window_size"
            )
