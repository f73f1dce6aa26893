"""Feeds each baseline's saved tokens through the runs paired with it (teacher forcing), and stores the predictions."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.cache import UNBOUNDED, Strategy, find_strategy
from harness.device.free_memory import free_bytes, is_out_of_memory, release
from harness.device.hardware import has_device
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.teacher_forcing import CHUNK, ForcedConversation, ForcedTurn, teacher_force
from harness.errors import InputError
from harness.models.checkpoint import Checkpoint, open_checkpoint
from harness.models.positions import PositionScheme
from harness.planning.planner import PlannedRun
from harness.python_gc import collector_paused
from harness.records import TurnRecord
from harness.results.compare.alignment import unforced
from harness.results.compare.baselines import Pair, find_pairs
from harness.runner.observer import Observer
from harness.settings import ModelSettings
from harness.settings.keys import LATER_DEFAULTS
from harness.settings.trees import group_of
from harness.settings.validation import validated
from harness.store.predictions import PredictedConversation, append_predictions, conversations_of
from harness.store.saved_run import SavedRun
from harness.user_code import is_user_code

# Runs that are forced together. Each holds a cache meanwhile.
_MOST_AT_ONCE = 6
# Conversations in a batch, and the share of the free memory that their caches and logits may take.
_MOST_ROWS = {"cpu": 4, "mps": 4, "cuda": 16}
_USABLE = 0.25


@dataclass(frozen=True, eq=False)
class _Side:
    run: SavedRun
    checkpoint: Checkpoint
    strategy: Strategy

    @property
    def context(self) -> int:
        return PositionScheme.of(self.checkpoint.config).longest_stream(self.strategy.retention())


@dataclass(frozen=True)
class _Pass:
    """What the runs that are fed a baseline's tokens together have in common."""

    baseline: _Side
    checkpoint: Checkpoint
    first: int  # the first position that a text is scored from
    reach: int  # the longest stream that is fed
    context: int  # from here on, one of the two is past its trained context


class TeacherForcingPass:
    def __init__(
        self,
        models: ModelSlot,
        observer: Observer,
        planned: Iterable[PlannedRun] = (),
        trust_code: bool = False,
        changes: Mapping[str, Any] | None = None,
    ) -> None:
        """The user has vouched for the code of the `planned` runs. `changes` say where a model is now, or runs."""
        self._models = models
        self._observer = observer
        self._trust_code = trust_code
        self._changes = changes or {}
        self._second = ModelSlot(observer.working_on)  # for runs whose model is not their baseline's
        self._checkpoints: dict[str, Checkpoint] = {}
        self._targets = set[str]()
        for run in planned:
            self._checkpoints[run.settings.model.model_dump_json()] = run.checkpoint
            self._targets.add(run.settings.cache.target())
        self._sides: dict[SavedRun, _Side] = {}

    def run(self, pairs: Sequence[Pair]) -> None:
        """Does only what is not yet saved, a conversation at a time."""
        passes: dict[_Pass, dict[_Side, set[str]]] = defaultdict(dict)
        for pair in pairs:
            left = unforced(pair)
            if left:
                side = self._side(pair.run)
                baseline = self._side(pair.baseline)
                if _reads_alike(side.checkpoint, baseline.checkpoint):
                    passes[_pass_of(side, baseline)][side] = left
                else:
                    self._observer.note(
                        f"Warning: {side.checkpoint.settings.name} and {baseline.checkpoint.settings.name} have "
                        "other vocabularies, so one cannot be fed the other's tokens."
                    )
        batches = [(one, part) for one, sides in passes.items() for part in _in_parts(sides)]
        self._observer.planned(sum(len(turns) for one, part in batches for _, turns, _ in _work(one, part)))
        for one, part in sorted(batches, key=lambda batch: str(batch[0].baseline.checkpoint.settings)):
            self._carry_out(one, part)

    def _carry_out(self, one: _Pass, part: Mapping[_Side, set[str]]) -> None:
        baseline = one.baseline
        theirs = self._models.get(baseline.checkpoint)
        ours = theirs if one.checkpoint is baseline.checkpoint else self._second.get(one.checkpoint)
        self._observer.working_on(f"Comparing with {baseline.strategy.name}")
        by_sides: dict[tuple[_Side, ...], dict[str, list[TurnRecord]]] = defaultdict(dict)
        for sha256, turns, sides in _work(one, part):
            by_sides[tuple(sides)][sha256] = turns
        for alike, left in by_sides.items():
            rows = _rows_that_fit(theirs, one, len(alike))
            while left:
                try:
                    self._force(one, alike, (theirs, ours), left, rows)
                except (MemoryError, OSError, RuntimeError) as error:
                    if rows == 1 or not is_out_of_memory(error):
                        raise
                    rows //= 2
                if left:
                    release()

    def _force(
        self,
        one: _Pass,
        sides: Sequence[_Side],
        models: Sequence[LoadedModel],
        left: dict[str, list[TurnRecord]],
        rows: int,
    ) -> None:
        """Forces the conversations in `left`.

        `models` are the baseline's and the other sides'. Each conversation is taken out of `left` as it is saved.
        """
        caches = [
            (models[side is not one.baseline].backend(side.strategy), side.strategy.retention())
            for side in (one.baseline, *sides)
        ]
        on_turn = partial(self._observer.advanced, 1)
        hashes = {ForcedConversation(_forced_turns(turns, one), on_turn): sha256 for sha256, turns in left.items()}
        for conversation in teacher_force(caches, list(hashes), one.context, rows):
            sha256 = hashes[conversation]
            by_side = zip(*conversation.by_turn, strict=True)
            for number, (side, predictions) in enumerate(zip(sides, by_side, strict=True), start=1):
                evicted = not conversation.evicted.isdisjoint({0, number})
                append_predictions(side.run.path, sha256, PredictedConversation(predictions, evicted))
            conversation.by_turn.clear()
            del left[sha256]

    def _side(self, run: SavedRun) -> _Side:
        if run not in self._sides:
            self._sides[run] = self._open_side(run)
        return self._sides[run]

    def _open_side(self, run: SavedRun) -> _Side:
        model_values = group_of(run.settings | dict(self._changes), "model")
        if not has_device(model_values["device"]) and "model.device" not in self._changes:
            model_values["device"] = "auto"
        model = validated(ModelSettings, model_values, "model")
        model_key = model.model_dump_json()
        target = run.settings["cache._target_"]
        runs_model_code = model.trust_remote_code and model_key not in self._checkpoints
        runs_strategy_code = is_user_code(target) and target not in self._targets
        if (runs_model_code or runs_strategy_code) and not self._trust_code:
            raise InputError(f"{run.path} runs code from outside the harness. If you trust it, add --trust-code.")
        if model_key not in self._checkpoints:
            self._checkpoints[model_key] = open_checkpoint(model)

        strategy = find_strategy(target)
        # A manifest is read as having every later key, whether or not its strategy has that key.
        foreign = group_of(LATER_DEFAULTS, "cache").keys() - strategy.model_fields.keys() | {"_target_"}
        values = {name: value for name, value in group_of(run.settings, "cache").items() if name not in foreign}
        return _Side(run, self._checkpoints[model_key], validated(strategy, values, "cache"))


@collector_paused()
def waiting_pairs(runs: Sequence[SavedRun], run_ids: Collection[str]) -> list[Pair]:
    """Gives the folder's finished pairs that hold one of these runs, and that teacher forcing has yet to cover."""
    wanted = set(run_ids)
    return [
        pair
        for pair in find_pairs(runs)
        if wanted & {pair.run.run_id, pair.baseline.run_id}
        and pair.run.is_done
        and pair.baseline.is_done
        and unforced(pair)
    ]


def _reads_alike(one: Checkpoint, other: Checkpoint) -> bool:
    def reading(checkpoint: Checkpoint) -> object:
        return checkpoint.is_encoder_decoder, checkpoint.config.vocab_size, checkpoint.tokenizer.get_vocab()

    return one is other or reading(one) == reading(other)


def _pass_of(side: _Side, baseline: _Side) -> _Pass:
    lengths = (turn.context_tokens + len(turn.response_ids) for turn in baseline.run.turns)
    reach = min(max(lengths), UNBOUNDED if side.run.settings["runner.on_overflow"] == "continue" else side.context)
    context = min(reach, side.context, baseline.context)
    if not side.run.task.scores_text:
        return _Pass(baseline, side.checkpoint, 1, reach, context)
    first = max(side.run.task.first_scored, baseline.run.task.first_scored)
    longest = max(len(turn.added_ids) for turn in side.run.turns)
    return _Pass(baseline, side.checkpoint, first, min(context, longest), context)


def _in_parts(sides: Mapping[_Side, set[str]]) -> Iterator[dict[_Side, set[str]]]:
    items = list(sides.items())
    for start in range(0, len(items), _MOST_AT_ONCE):
        yield dict(items[start : start + _MOST_AT_ONCE])


def _work(one: _Pass, part: Mapping[_Side, set[str]]) -> Iterator[tuple[str, list[TurnRecord], list[_Side]]]:
    for sha256, turns in conversations_of(one.baseline.run).items():
        sides = [side for side, left in part.items() if sha256 in left]
        if sides:
            yield sha256, turns, sides


def _rows_that_fit(model: LoadedModel, one: _Pass, sides: int) -> int:
    caches = (sides + 1) * model.token_bytes * one.reach
    logits = 3 * CHUNK * 4 * one.checkpoint.config.vocab_size  # the baseline's, a side's, and the next side's
    usable = _USABLE * min(map(free_bytes, model.devices))
    return max(1, min(_MOST_ROWS[model.device.type], int(usable / (caches + logits))))


def _forced_turns(turns: Sequence[TurnRecord], one: _Pass) -> Iterator[ForcedTurn]:
    stream: list[int] = []
    for turn, next_turn in itertools.zip_longest(turns, turns[1:]):
        context = stream[: turn.kept_tokens] + turn.added_ids
        stream = context + turn.response_ids
        first = one.first if one.baseline.run.task.scores_text else len(context)
        prompt = range(turn.kept_tokens, len(context))
        yield ForcedTurn(stream[: one.reach], prompt, first, next_turn.kept_tokens if next_turn else 0)
