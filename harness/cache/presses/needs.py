"""What kvpress's own presses need and assume, which they do not declare."""

from dataclasses import dataclass
from typing import Any, Self

from harness.cache.presses.building import classes_in, is_kind_of

# These are spared the memory for hidden states, unless a subclass has a `score` of its own.
_READ_NO_HIDDEN_STATES = (
    *("CURPress", "KeyDiffPress", "KnormPress", "LagKVPress", "ObservedAttentionPress"),
    *("QFilterPress", "RandomPress", "StreamingLLMPress"),
)
# Each takes the tokens that are held to be those of one prefill.
_PREFILL_ONLY = ("CompactorPress", "KVzapPress", "LeverageScorePress", "NonCausalAttnPress", "ObservedAttentionPress")
# Each makes queries or keys of the hidden states as Llama does, whatever the model.
_REBUILD_QUERIES = (
    *("CapPress", "CompactorPress", "ExpectedAttentionPress", "LeverageScorePress", "NonCausalAttnPress"),
    *("SnapKVPress", "TOVAPress"),
)
_POSITION_BY_COUNT = ("CapPress", "ExpectedAttentionPress")


@dataclass(frozen=True)
class Needs:
    """Those of a press and of the presses inside it."""

    hidden_states: bool
    attentions: bool
    is_prefill_only: bool
    rebuilds_queries: bool
    counts_positions: bool  # it takes the number of hidden states for the next token's position
    has_layer_budgets: bool

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        from kvpress import PyramidKVPress

        classes: list[Any] = list(classes_in(settings))
        # A subclass with a `score` of its own may read more, or have lifted a limit.
        scorers = [_whose_score(found) for found in classes]
        return cls(
            hidden_states=scorers[0] not in _READ_NO_HIDDEN_STATES,
            attentions=any(is_kind_of(found, ("ObservedAttentionPress",)) for found in classes),
            is_prefill_only=any(scorer in _PREFILL_ONLY for scorer in scorers),
            rebuilds_queries=any(is_kind_of(found, _REBUILD_QUERIES) for found in classes),
            counts_positions=any(is_kind_of(found, _POSITION_BY_COUNT) for found in classes),
            has_layer_budgets=classes[0].compress is PyramidKVPress.compress,
        )


def _whose_score(found: type) -> str | None:
    """The name of the press of kvpress's whose `score` the class has, or None for a user's."""
    owner = next(base for base in found.__mro__ if "score" in vars(base))
    return owner.__name__ if owner.__module__.startswith("kvpress.") else None
