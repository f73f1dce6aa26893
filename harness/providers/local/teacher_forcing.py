"""Feeds each baseline's saved tokens through the runs paired with it (teacher forcing), and stores the predictions.

On the way it pauses at some places, where each pair's caches are timed.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from harness.analysis.baselines import Pair, find_pairs, unforced
from harness.analysis.timing import awaits_timing, timed_rows
from harness.cache.kv_cache import Cache
from harness.devices import free_bytes, is_out_of_memory, release
from harness.engine.draws import default_draws
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.paired_timing import Arm, Snapshot
from harness.engine.teacher_forcing import ForcedConversation, ForcedTurn, teacher_force, teacher_force_apart
from harness.engine.teacher_forcing import Side as FedSide
from harness.providers.local.cache_sizes import Load, ModelShape
from harness.providers.local.forced_turns import extents_of, floor_tokens, forced_turns, take_predictions
from harness.providers.local.forcing_memory import Group, plan_groups
from harness.providers.local.paired_timing import PairTimer
from harness.providers.local.sides import SavedSides, Side
from harness.providers.local.timing_plan import Allowance, Place, TimingPlan, places_of, plan_timings
from harness.python_gc import collector_paused
from harness.runner.observer import Observer
from harness.runner.recorder import Worker
from harness.store.comparisons import append_predictions, conversations_of, turns_in_conversations
from harness.store.saved_run import SavedRun


@dataclass(frozen=True)
class _Pass:
    """What the runs that are fed a baseline's tokens together have in common."""

    baseline: Side
    checkpoint: Checkpoint
    first: int  # the first position that a text is scored from
    reach: int  # the longest stream that is fed
    context: int  # from here on, one of the two is past its trained context
    timed_conversations: frozenset[str] | None = None  # where only some have places

    @cached_property
    def places(self) -> list[Place]:
        """Where pairs may be timed. Chunks end at each place even if none is, so timing changes no KL's rounding."""
        return places_of(self.baseline.run, self.reach, self.baseline.longest_stream, self.timed_conversations)


@dataclass(eq=False)
class _Need:
    """What one run still lacks."""

    side: Side
    unforced: set[str]  # the hashes of the baseline's conversations
    timing: TimingPlan | None = None


class TeacherForcingPass:
    def __init__(self, models: ModelSlot, observer: Observer, sides: SavedSides) -> None:
        self._models = models
        self._observer = observer
        self._sides = sides
        self._second_model = ModelSlot(observer.working_on)  # for runs whose model is not their baseline's

    def run(self, pairs: Sequence[Pair], allowance: Allowance | None, worker: Worker | None = None) -> None:
        """Forces and times the pairs, as far as that is not yet saved. Each conversation is saved as it ends.

        With no `allowance`, nothing is timed. A `worker` forces only its share of the conversations.
        """
        left = {pair: _share_of(pair, worker or Worker()) for pair in pairs}
        fed = [pair for pair in pairs if len(left[pair]) == len(conversations_of(pair.baseline))]
        plans = plan_timings(list(filter(awaits_timing, pairs)), allowance, fed) if allowance else []
        timings = {plan.pairs[0]: plan for plan in plans}
        passes: dict[_Pass, dict[Side, _Need]] = defaultdict(dict)
        turns = 0
        for pair in pairs:
            if not (left[pair] or pair in timings):
                continue
            side, baseline = self._sides.of(pair)
            if not side.reads_like(baseline):
                self._observer.note(
                    f"Warning: {side.checkpoint.settings.name} and {baseline.checkpoint.settings.name} have "
                    "other vocabularies, so one cannot be fed the other's tokens."
                )
                continue
            forcing = _pass_of(side, baseline)
            if left[pair]:
                passes[forcing][side] = _Need(side, left[pair])
                turns += turns_in_conversations(pair.baseline, left[pair])
            if pair in timings:
                timed = replace(forcing, timed_conversations=timings[pair].conversations)
                passes[timed].setdefault(side, _Need(side, set())).timing = timings[pair]
        self._observer.planned(0, turns)
        # In this order, each baseline's model is loaded once.
        for forcing in sorted(passes, key=lambda forcing: str(forcing.baseline.checkpoint.settings)):
            self._carry_out(forcing, list(passes[forcing].values()))

    def _carry_out(self, forcing: _Pass, needs: Sequence[_Need]) -> None:
        baseline = forcing.baseline
        baseline_model = self._models.get(baseline.checkpoint)
        is_same_model = forcing.checkpoint is baseline.checkpoint
        run_model = baseline_model if is_same_model else self._second_model.get(forcing.checkpoint)
        if any(need.unforced for need in needs):
            self._observer.working_on(f"Comparing with {baseline.strategy.name}")
        else:
            seconds = sum(need.timing.cap_s for need in needs if need.timing)
            self._observer.working_on(f"Timing against {baseline.strategy.name}, for up to about {seconds:,.0f} s")
        feeder = _Feeder(forcing, needs, baseline_model, run_model, self._observer)
        # Timing takes memory only in the conversations that have a place, so the others are planned without it.
        with_places = {place.conversation for place in forcing.places}
        feeder.feed(with_places, is_timed=True)
        feeder.feed(conversations_of(baseline.run).keys() - with_places, is_timed=False)


class _Feeder:
    """Carries out one pass, in groups of runs that fit in memory."""

    def __init__(
        self,
        forcing: _Pass,
        needs: Sequence[_Need],
        baseline_model: LoadedModel,
        run_model: LoadedModel,
        observer: Observer,
    ) -> None:
        self._forcing = forcing
        self._needs = needs
        self._baseline_model = baseline_model
        self._run_model = run_model
        self._observer = observer
        self._conversations = conversations_of(forcing.baseline.run)
        # For a baseline whose turns do not say where their questions begin.
        spans = {(turn.key, turn.context_tokens): turn.span for need in needs for turn in need.side.run.turns}
        task = forcing.baseline.run.task
        self._extents = {
            sha256: extents_of(turns, task, forcing.first, forcing.reach, spans)
            for sha256, turns in self._conversations.items()
        }
        self._firsts = {next(filter(need.unforced.__contains__, self._conversations), None) for need in needs}

    def feed(self, hashes: Collection[str], is_timed: bool) -> None:
        """Forces these conversations for all the runs that need them. Where memory runs out, it takes less at once."""
        wanted = [sha256 for sha256 in self._conversations if sha256 in hashes]
        waiting = deque(self._plan(wanted, is_timed))
        while waiting:
            group = waiting.popleft()
            try:
                waiting += self._feed_group(group, wanted)
                continue
            except (MemoryError, OSError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            release()
            smaller = group.smaller()
            waiting.extendleft(reversed(smaller))
            if not smaller:
                (need,) = group.runs
                need.timing = None
                self._observer.note(
                    f"Warning: memory ran out while {need.side.strategy.name} was being compared, even with one cache "
                    "at a time. Free some and run `compare`, or run `compare` with model.device=cpu."
                )
        for need in self._needs if is_timed else ():
            if need.timing:
                self._observer.note(
                    f"Warning: memory ran out while {need.side.strategy.name} was being timed, which takes two copies "
                    "of both caches. task=speed can time it."
                )

    def _plan(self, hashes: Sequence[str], is_timed: bool) -> list[Group[_Need]]:
        forcing = self._forcing
        rows = {need: timed_rows(need.timing.pairs[0]) if is_timed and need.timing else 0 for need in self._needs}
        needs = [need for need in self._needs if rows[need] or not need.unforced.isdisjoint(hashes)]
        if not needs:
            return []
        models = (self._baseline_model, self._run_model)
        baseline_shape = ModelShape.of(self._baseline_model, forcing.baseline.checkpoint)
        is_same_model = self._run_model is self._baseline_model
        run_shape = baseline_shape if is_same_model else ModelShape.of(self._run_model, forcing.checkpoint)
        runs = {need: Load(run_shape, need.side.strategy.retention(), rows[need]) for need in needs}
        # A model's layers are spread over its devices about evenly, and so is its cache.
        free = min(len(model.devices) * min(map(free_bytes, model.devices)) for model in models)
        baseline = Load(baseline_shape, forcing.baseline.strategy.retention())
        conversations = [self._extents[sha256] for sha256 in hashes]
        return plan_groups(baseline, runs, conversations, free, self._baseline_model.device.type)

    def _feed_group(self, group: Group[_Need], hashes: Sequence[str]) -> list[Group[_Need]]:
        """Returns a group of its own for each run that had no room to be timed beside the rest."""
        baseline = self._forcing.baseline
        timers = {}
        for need, room in group.runs.items():
            if need.timing and room:
                arms = [_arm(baseline, self._baseline_model), _arm(need.side, self._run_model)]
                limit = min(baseline.longest_stream, need.side.longest_stream)
                timers[need] = PairTimer(need.timing, room, self._forcing.places, limit, arms, self._run_model)

        by_needs = defaultdict(list)
        for sha256 in hashes:
            wanting = (need for need in group.runs if need in timers or sha256 in need.unforced)
            by_needs[tuple(wanting)].append(sha256)
        for needs, alike in by_needs.items():
            if needs:
                self._force({need: timers.get(need) for need in needs}, alike, group)
        for need, timer in timers.items():
            if timer.finish():
                need.timing = None
        is_least = len(group.runs) == group.rows == 1
        return [Group({need: group.runs[need]}, rows=1) for need in timers if need.timing and not is_least]

    def _force(self, needs: Mapping[_Need, PairTimer | None], hashes: Sequence[str], group: Group[_Need]) -> None:
        forcing = self._forcing
        sides = [_fed(forcing.baseline, self._baseline_model), *(_fed(need.side, self._run_model) for need in needs)]
        by_conversation = {}
        for sha256 in hashes:
            turns = partial(self._turns, sha256, list(needs.values()))
            forced = sum(sha256 in need.unforced for need in needs)
            floor = floor_tokens(forcing.baseline.checkpoint.settings.dtype, sha256 in self._firsts) if forced else 0
            by_conversation[ForcedConversation(turns, partial(self._observer.compared, forced), floor)] = sha256
        if group.is_apart:
            ended = teacher_force_apart(sides, by_conversation, forcing.context, next(iter(needs)).side.run.path)
        else:
            ended = teacher_force(sides, by_conversation, forcing.context, group.rows)
        for conversation in ended:
            sha256 = by_conversation[conversation]
            for need, predicted in zip(needs, take_predictions(conversation), strict=True):
                if sha256 in need.unforced:
                    append_predictions(need.side.run.path, sha256, predicted)
                    need.unforced.remove(sha256)

    def _turns(self, sha256: str, timers: Sequence[PairTimer | None]) -> Iterator[ForcedTurn]:
        for number, turn in enumerate(forced_turns(self._conversations[sha256], self._extents[sha256])):
            places = [place for place in self._forcing.places if (place.conversation, place.turn) == (sha256, number)]
            pauses = {place.position: partial(_hand_to_timers, timers, place) for place in places}
            if places:
                pauses[len(turn.stream) - 1] = partial(_end_answer, timers, len(places))
            yield replace(turn, pauses=pauses)


@collector_paused()
def waiting_pairs(runs: Sequence[SavedRun], run_ids: Collection[str]) -> list[Pair]:
    """The folder's finished pairs that hold one of these runs, and that have yet to be forced or timed."""
    wanted = set(run_ids)
    return [
        pair
        for pair in find_pairs(runs)
        if wanted & {pair.run.run_id, pair.baseline.run_id}
        and pair.run.is_done
        and pair.baseline.is_done
        and (unforced(pair) or awaits_timing(pair))
    ]


def _share_of(pair: Pair, worker: Worker) -> set[str]:
    """Each worker takes every so-manyth conversation. Where those are too few, the runs go to different workers."""
    conversations = conversations_of(pair.baseline)
    shift = pair.run.manifest.index if len(conversations) < worker.count else 0
    numbers = {sha256: conversations[sha256][0].conversation + shift for sha256 in unforced(pair)}
    return {sha256 for sha256, number in numbers.items() if number % worker.count == worker.number}


def _pass_of(side: Side, baseline: Side) -> _Pass:
    lengths = (turn.context_tokens + len(turn.response_ids) for turn in baseline.run.turns)
    reach = min(max(lengths), side.longest_stream)
    context = min(reach, side.context, baseline.context)
    if not side.run.task.scores_text:
        return _Pass(baseline, side.checkpoint, 1, reach, context)
    first = max(side.run.task.first_scored, baseline.run.task.first_scored)
    longest = max(turn.context_tokens for turn in side.run.turns)
    return _Pass(baseline, side.checkpoint, first, min(context, longest), context)


def _fed(side: Side, model: LoadedModel) -> FedSide:
    return FedSide(model.backend(side.strategy), side.strategy.retention(), model.module)


def _arm(side: Side, model: LoadedModel) -> Arm:
    engine = model.engine(side.strategy, side.run.spec.runner.chunk_size, metered=False)
    return Arm(engine, side.checkpoint.tokenizer, side.sampling, default_draws(model.device.type))


def _hand_to_timers(
    timers: Sequence[PairTimer | None], place: Place, caches: Sequence[Cache], stream: Sequence[int]
) -> None:
    for number, timer in enumerate(timers, start=1):
        if timer and timer.wants(place):
            timer.add(place, Snapshot(stream, (caches[0].fork(), caches[number].fork()), place.position))


def _end_answer(timers: Sequence[PairTimer | None], places: int, caches: Sequence[Cache], _: Sequence[int]) -> None:
    for number, timer in enumerate(timers, start=1):
        if timer:
            timer.end_answer((caches[0], caches[number]), places)
