"""Feeds each baseline's saved tokens through the runs paired with it (teacher forcing), and stores the predictions.

On the way it pauses at some places, where each pair's caches are timed.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from harness.analysis.alignment import unforced
from harness.analysis.baselines import Pair, find_pairs
from harness.analysis.speed_ratios import awaits_timing
from harness.cache.kv_cache import Cache
from harness.devices import free_bytes, is_out_of_memory, release
from harness.engine.draws import default_draws
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.paired_timing import Arm, Snapshot
from harness.engine.teacher_forcing import CHUNK, ForcedConversation, ForcedTurn, teacher_force
from harness.providers.local.paired_timing import PairTimer, Place, TimingPlan, places_of, plan_timings
from harness.providers.local.saved_sides import SavedSides, Side
from harness.python_gc import collector_paused
from harness.records import PromptSpan, TurnKey, TurnRecord
from harness.runner.observer import Observer
from harness.store.comparisons import PredictedConversation, append_predictions, conversations_of
from harness.store.saved_run import SavedRun

# Runs that are forced together. Each holds a cache meanwhile.
_MOST_AT_ONCE = 6
# Conversations in a batch, and the share of the free memory that their caches and logits may take.
_MOST_ROWS = {"cpu": 4, "mps": 4, "cuda": 16}
_USABLE = 0.25


@dataclass(frozen=True)
class _Pass:
    """What the runs that are fed a baseline's tokens together have in common."""

    baseline: Side
    checkpoint: Checkpoint
    first: int  # the first position that a text is scored from
    reach: int  # the longest stream that is fed
    context: int  # from here on, one of the two is past its trained context

    @cached_property
    def places(self) -> list[Place]:
        """Where pairs may be timed. Chunks end at each place even if none is, so timing changes no KL's rounding."""
        return places_of(self.baseline.run, self.reach, self.baseline.longest_stream)


@dataclass(frozen=True, eq=False)
class _Need:
    """What one run lacks."""

    side: Side
    unforced: Collection[str]  # the hashes of the baseline's conversations
    timing: TimingPlan | None

    def wants(self, conversation: str, forcing: _Pass) -> bool:
        places = forcing.places if self.timing else []
        return conversation in self.unforced or any(place.conversation == conversation for place in places)


class TeacherForcingPass:
    def __init__(self, models: ModelSlot, observer: Observer, sides: SavedSides) -> None:
        self._models = models
        self._observer = observer
        self._sides = sides
        self._second_model = ModelSlot(observer.working_on)  # for runs whose model is not their baseline's

    def run(self, pairs: Sequence[Pair], sweep_s: float | None) -> None:
        """Forces and times the pairs, as far as that is not yet saved. Each conversation is saved as it ends.

        `sweep_s` says how long the timings may take. With None, nothing is timed.
        """
        plans = [] if sweep_s is None else plan_timings(list(filter(awaits_timing, pairs)), sweep_s)
        timings = {plan.pairs[0]: plan for plan in plans}
        passes: dict[_Pass, list[_Need]] = defaultdict(list)
        for pair in pairs:
            left = unforced(pair)
            if not (left or pair in timings):
                continue
            side, baseline = self._sides.of(pair)
            if side.reads_like(baseline):
                passes[_pass_of(side, baseline)].append(_Need(side, left, timings.get(pair)))
            else:
                self._observer.note(
                    f"Warning: {side.checkpoint.settings.name} and {baseline.checkpoint.settings.name} have "
                    "other vocabularies, so one cannot be fed the other's tokens."
                )
        parts = []
        for forcing, needs in passes.items():
            size = _at_once(needs)
            parts += [(forcing, needs[start : start + size]) for start in range(0, len(needs), size)]
        self._observer.planned(sum(_turn_count(forcing, needs) for forcing, needs in parts))
        # In this order, each baseline's model is loaded once.
        for forcing, needs in sorted(parts, key=lambda part: str(part[0].baseline.checkpoint.settings)):
            self._carry_out(forcing, needs)

    def _carry_out(self, forcing: _Pass, needs: Sequence[_Need]) -> None:
        baseline = forcing.baseline
        baseline_model = self._models.get(baseline.checkpoint)
        is_same_model = forcing.checkpoint is baseline.checkpoint
        run_model = baseline_model if is_same_model else self._second_model.get(forcing.checkpoint)
        self._observer.working_on(f"Comparing with {baseline.strategy.name}")
        timers = {}
        for need in needs:
            if need.timing:
                arms = [_arm(baseline, baseline_model), _arm(need.side, run_model)]
                limit = min(baseline.longest_stream, need.side.longest_stream)
                timers[need] = PairTimer(need.timing, forcing.places, limit, arms, run_model)

        by_needs: dict[tuple[_Need, ...], dict[str, list[TurnRecord]]] = defaultdict(dict)
        for sha256, turns, wanting in _work(forcing, needs):
            by_needs[wanting][sha256] = turns
        for alike, left in by_needs.items():
            rows = _rows_that_fit(baseline_model, forcing, len(alike))
            timer_by_need = {need: timers.get(need) for need in alike}
            while left:
                try:
                    self._force(forcing, timer_by_need, baseline_model, run_model, left, rows)
                except (MemoryError, OSError, RuntimeError) as error:
                    if rows == 1 or not is_out_of_memory(error):
                        raise
                    rows //= 2
                if left:
                    release()
        for need, timer in timers.items():
            if not timer.finish():
                self._observer.note(f"Warning: memory ran out while {need.side.strategy.name} was being timed.")

    def _force(
        self,
        forcing: _Pass,
        needs: Mapping[_Need, PairTimer | None],
        baseline_model: LoadedModel,
        run_model: LoadedModel,
        left: dict[str, list[TurnRecord]],
        rows: int,
    ) -> None:
        """Forces the conversations in `left`, and takes each out of it as it is saved."""
        strategy = forcing.baseline.strategy
        sides = [(baseline_model.backend(strategy), strategy.retention())]
        sides += [(run_model.backend(need.side.strategy), need.side.strategy.retention()) for need in needs]
        on_turn = partial(self._observer.advanced, 1)
        # A baseline that an earlier release saved does not say where its questions begin.
        spans = {(turn.key, turn.context_tokens): turn.span for need in needs for turn in need.side.run.turns}
        timers = list(needs.values())
        hashes = {
            ForcedConversation(_forced_turns(sha256, turns, forcing, timers, spans), on_turn): sha256
            for sha256, turns in left.items()
        }
        for conversation in teacher_force(sides, list(hashes), forcing.context, rows):
            sha256 = hashes[conversation]
            by_side = zip(*conversation.by_turn, strict=True)
            for number, (need, predictions) in enumerate(zip(needs, by_side, strict=True), start=1):
                if sha256 in need.unforced:
                    evicted = not conversation.evicted.isdisjoint({0, number})
                    append_predictions(need.side.run.path, sha256, PredictedConversation(predictions, evicted))
            conversation.by_turn.clear()
            del left[sha256]


@collector_paused()
def waiting_pairs(runs: Sequence[SavedRun], run_ids: Collection[str]) -> list[Pair]:
    """Gives the folder's finished pairs that hold one of these runs, and that have yet to be forced or timed."""
    wanted = set(run_ids)
    return [
        pair
        for pair in find_pairs(runs)
        if wanted & {pair.run.run_id, pair.baseline.run_id}
        and pair.run.is_done
        and pair.baseline.is_done
        and (unforced(pair) or awaits_timing(pair))
    ]


def _at_once(needs: Sequence[_Need]) -> int:
    """Gives how many runs are forced together. Methods that compress a shared prefill hold less, so more fit."""
    retentions = [need.side.strategy.retention() for need in needs]
    are_small = all(retention.shares_prefill and retention.schedule == "before_question" for retention in retentions)
    return 3 * _MOST_AT_ONCE if are_small else _MOST_AT_ONCE


def _pass_of(side: Side, baseline: Side) -> _Pass:
    lengths = (turn.context_tokens + len(turn.response_ids) for turn in baseline.run.turns)
    reach = min(max(lengths), side.longest_stream)
    context = min(reach, side.context, baseline.context)
    if not side.run.task.scores_text:
        return _Pass(baseline, side.checkpoint, 1, reach, context)
    first = max(side.run.task.first_scored, baseline.run.task.first_scored)
    longest = max(len(turn.added_ids) for turn in side.run.turns)
    return _Pass(baseline, side.checkpoint, first, min(context, longest), context)


def _work(forcing: _Pass, needs: Sequence[_Need]) -> Iterator[tuple[str, list[TurnRecord], tuple[_Need, ...]]]:
    """Yields each of the baseline's conversations that some run needs: its hash, its turns, and those runs."""
    for sha256, turns in conversations_of(forcing.baseline.run).items():
        wanting = tuple(need for need in needs if need.wants(sha256, forcing))
        if wanting:
            yield sha256, turns, wanting


def _turn_count(forcing: _Pass, needs: Sequence[_Need]) -> int:
    return sum(len(turns) for _, turns, _ in _work(forcing, needs))


def _arm(side: Side, model: LoadedModel) -> Arm:
    engine = model.engine(side.strategy, side.run.spec.runner.chunk_size, metered=False)
    return Arm(engine, side.checkpoint.tokenizer, side.sampling, default_draws(model.device.type))


def _rows_that_fit(model: LoadedModel, forcing: _Pass, sides: int) -> int:
    caches = (sides + 1) * (model.token_bytes * forcing.reach + model.state_bytes)
    logits = 3 * CHUNK * 4 * forcing.checkpoint.config.vocab_size  # the baseline's, a side's, and the next side's
    usable = _USABLE * min(map(free_bytes, model.devices))
    return max(1, min(_MOST_ROWS[model.device.type], int(usable / (caches + logits))))


def _forced_turns(
    sha256: str,
    turns: Sequence[TurnRecord],
    forcing: _Pass,
    timers: Sequence[PairTimer | None],
    spans: Mapping[tuple[TurnKey, int], PromptSpan | None],
) -> Iterator[ForcedTurn]:
    stream: list[int] = []
    for number, (turn, next_turn) in enumerate(itertools.zip_longest(turns, turns[1:])):
        context = stream[: turn.kept_tokens] + turn.added_ids
        stream = context + turn.response_ids
        first = forcing.first if forcing.baseline.run.task.scores_text else len(context)
        prompt = turn.span or spans.get((turn.key, len(context))) or PromptSpan(turn.kept_tokens, len(context))
        places = [place for place in forcing.places if (place.conversation, place.turn) == (sha256, number)]
        pauses = {place.position: partial(_hand_to_timers, timers, place) for place in places}
        yield ForcedTurn(stream[: forcing.reach], prompt, first, next_turn.kept_tokens if next_turn else 0, pauses)


def _hand_to_timers(
    timers: Sequence[PairTimer | None], place: Place, caches: Sequence[Cache], stream: Sequence[int]
) -> None:
    baseline, *others = caches
    for timer, cache in zip(timers, others, strict=True):
        if timer and timer.wants(place):
            timer.add(place, Snapshot(stream, (baseline.fork(), cache.fork()), place.position))
