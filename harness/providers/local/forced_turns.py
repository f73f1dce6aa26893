"""Makes the turns that teacher forcing feeds of a baseline's saved ones, and its findings into what is stored."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from harness.cache import UNBOUNDED
from harness.engine.teacher_forcing import ForcedConversation, ForcedTurn
from harness.providers.local.cache_sizes import Extent
from harness.records import PromptSpan, TurnKey, TurnRecord
from harness.store.comparisons import Floor, PredictedConversation
from harness.tasks.base import Task

Spans = Mapping[tuple[TurnKey, int], PromptSpan | None]


def extents_of(turns: Sequence[TurnRecord], task: Task, first: int, reach: int, spans: Spans) -> list[Extent]:
    """Positions from `first` up to `reach` are predicted. `spans` stand in for those that the turns lack."""
    extents = []
    length = 0
    for turn, next_turn in itertools.zip_longest(turns, turns[1:]):
        context = turn.context_tokens - max(0, turn.kept_tokens - length)
        length = context + len(turn.response_ids)
        predicted_from = max(first, length - len(task.output_ids(turn)))
        prompt = turn.span or spans.get((turn.key, context)) or PromptSpan(turn.kept_tokens, context)
        extents.append(Extent(prompt, predicted_from, min(length, reach), next_turn.kept_tokens if next_turn else 0))
    return extents


def forced_turns(turns: Sequence[TurnRecord], extents: Sequence[Extent]) -> Iterator[ForcedTurn]:
    stream: list[int] = []
    for turn, extent in zip(turns, extents, strict=True):
        stream = stream[: turn.kept_tokens] + turn.added_ids + turn.response_ids
        yield ForcedTurn(stream[: extent.length], extent.prompt, extent.first, extent.next_kept, {})


def take_predictions(conversation: ForcedConversation) -> list[PredictedConversation]:
    """Empties a conversation that has been fed. It gives what each side but the baseline predicted."""
    floor = Floor.of(conversation.floor)
    predicted = [
        PredictedConversation(turns, not conversation.evicted.isdisjoint({0, side}), floor)
        for side, turns in enumerate(zip(*conversation.by_turn, strict=True), start=1)
    ]
    conversation.by_turn.clear()
    conversation.floor.clear()
    return predicted


def floor_tokens(dtype: str, is_first: bool) -> int:
    """In float32 the floor is far below any cache's KL, so one chunk of each run's first conversation will do."""
    return int(is_first) if dtype == "float32" else UNBOUNDED
