"""Feeds each baseline's saved tokens through the runs paired with it (teacher forcing), and stores the predictions.

On the way it pauses at some places, where each pair's caches are timed.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from harness.analysis.baselines import Pair, find_pairs, unforced
from harness.analysis.timing import awaits_timing, batch_rows
from harness.cache import UNBOUNDED, Strategy, find_strategy
from harness.cache.kv_cache import Cache
from harness.devices import free_bytes, has_device, is_out_of_memory, release
from harness.engine.draws import default_draws
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.models.checkpoint import Checkpoint, PositionScheme, open_checkpoint
from harness.engine.paired_timing import Arm, Snapshot
from harness.engine.teacher_forcing import ForcedConversation, ForcedTurn, teacher_force, teacher_force_apart
from harness.engine.teacher_forcing import Side as FedSide
from harness.errors import InputError
from harness.files.user_code import is_library, plain_target
from harness.providers.local.driver import engine_driver
from harness.providers.local.forcing_memory import Extent, Group, Load, ModelShape, plan_groups
from harness.providers.local.paired_timing import PairTimer, Place, TimingPlan, places_of, plan_timings
from harness.python_gc import collector_paused
from harness.records import PromptSpan, TurnKey, TurnRecord
from harness.runner.observer import Observer
from harness.runner.plan import PlannedRun
from harness.runner.plugin_code import require_saved_strategy, running_targets
from harness.schema import group_of
from harness.settings import ModelSettings, SamplingSettings
from harness.settings.keys import SPEED_KEYS
from harness.settings.sampling import PROCESSORS
from harness.settings.validation import validated
from harness.store.comparisons import Floor, PredictedConversation, append_predictions, conversations_of
from harness.store.saved_run import SavedRun


@dataclass(frozen=True, eq=False)
class Side:
    """A saved run, with its checkpoint and its cache strategy."""

    run: SavedRun
    checkpoint: Checkpoint
    strategy: Strategy
    sampling: SamplingSettings

    @property
    def context(self) -> int:
        return PositionScheme.of(self.checkpoint.config).longest_stream(self.strategy.retention())

    @property
    def longest_stream(self) -> int:
        """The length at which its run would stop."""
        return UNBOUNDED if self.run.spec.runner.on_overflow == "continue" else self.context

    def reads_like(self, other: "Side") -> bool:
        """Tells whether one can be fed the other's tokens."""

        def reading(checkpoint: Checkpoint) -> object:
            return checkpoint.is_encoder_decoder, checkpoint.config.vocab_size, checkpoint.tokenizer.get_vocab()

        return self.checkpoint is other.checkpoint or reading(self.checkpoint) == reading(other.checkpoint)


class SavedSides:
    def __init__(
        self, planned: Iterable[PlannedRun] = (), trust_code: bool = False, changes: Mapping[str, Any] | None = None
    ) -> None:
        """The code of the `planned` runs is trusted. `changes` replace saved keys, such as a model's path or device."""
        self._trust_code = trust_code
        self._changes = group_of(changes or {}, "model")
        self._checkpoints: dict[str, Checkpoint] = {}
        self._planned_code: dict[str, tuple[str, str]] = {}  # by a target as typed: its hash, and its running name
        for run in planned:
            if run.spec.model.capabilities.has_logits:
                self._checkpoints[run.spec.model.model_dump_json()] = engine_driver(run).checkpoint
                for key, target in running_targets(run.spec).items():
                    self._planned_code[plain_target(target)] = (run.code[key].sha256, target)
        self._sides: dict[tuple[SavedRun, str], Side] = {}

    def of(self, pair: Pair) -> tuple[Side, Side]:
        """The run's side and the baseline's.

        The baseline takes the run's device and kernels unless those are what is compared, so both take one path.
        """
        borrowed = {
            name: value
            for name, value in pair.run.spec.model
            if f"model.{name}" in SPEED_KEYS and f"model.{name}" in pair.other_differences
        }
        return self._side(pair.run, {}), self._side(pair.baseline, borrowed)

    def lacks_device(self, device: str) -> bool:
        return not has_device(device) and "device" not in self._changes

    def _side(self, run: SavedRun, borrowed: Mapping[str, Any]) -> Side:
        model_values = {**dict(run.spec.model), **borrowed, **self._changes}
        key = (run, str(model_values))
        if key not in self._sides:
            self._sides[key] = self._open(run, model_values)
        return self._sides[key]

    def _open(self, run: SavedRun, model_values: dict[str, Any]) -> Side:
        if self.lacks_device(model_values["device"]):
            model_values["device"] = "auto"
        model = validated(ModelSettings, model_values, "model")
        model_key = model.model_dump_json()
        if model.trust_remote_code and model_key not in self._checkpoints:
            self._require_trust(run)
        targets = {key: self._runnable(run, key) for key in run.spec.plugins}
        if model_key not in self._checkpoints:
            self._checkpoints[model_key] = open_checkpoint(model)
        return Side(run, self._checkpoints[model_key], _strategy(run, targets), _sampling(run, targets))

    def _runnable(self, run: SavedRun, key: str) -> str:
        """The name under which a plug-in runs the code that the run had."""
        target = run.spec.plugins[key]
        if target in self._planned_code:
            sha256, running = self._planned_code[target]
            if run.manifest.code_hashes.get(key, sha256) == sha256:
                return running
        if not is_library(target):
            self._require_trust(run)
        return run.runnable_target(key)

    def _require_trust(self, run: SavedRun) -> None:
        if not self._trust_code:
            raise InputError(f"{run.path} runs code from outside the harness. If you trust it, add --trust-code.")


def _strategy(run: SavedRun, targets: Mapping[str, str]) -> Strategy:
    found = find_strategy(targets.get("cache") or run.spec.by_key["cache._target_"])
    values = run.spec.cache.model_dump(exclude_unset=True)
    if "bits" not in found.model_fields:  # every saved run is read as having this key
        values.pop("bits", None)
    strategy = validated(found, values, "cache")
    if "cache" in targets:
        require_saved_strategy(run, strategy)
    return strategy


def _sampling(run: SavedRun, targets: Mapping[str, str]) -> SamplingSettings:
    processors = {
        name: entry | {"_target_": targets.get(f"{PROCESSORS}{name}", entry["_target_"])}
        for name, entry in run.spec.sampling.processors.items()
    }
    values = dict(run.spec.sampling) | {"processors": processors}
    return validated(SamplingSettings, values, "sampling").for_category(None)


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


@dataclass(eq=False)
class _Need:
    """What one run still lacks."""

    side: Side
    unforced: set[str]  # the hashes of the baseline's conversations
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
        self._observer.planned(sum(_turn_count(forcing, needs) for forcing, needs in passes.items()))
        # In this order, each baseline's model is loaded once.
        for forcing in sorted(passes, key=lambda forcing: str(forcing.baseline.checkpoint.settings)):
            self._carry_out(forcing, passes[forcing])

    def _carry_out(self, forcing: _Pass, needs: Sequence[_Need]) -> None:
        baseline = forcing.baseline
        baseline_model = self._models.get(baseline.checkpoint)
        is_same_model = forcing.checkpoint is baseline.checkpoint
        run_model = baseline_model if is_same_model else self._second_model.get(forcing.checkpoint)
        self._observer.working_on(f"Comparing with {baseline.strategy.name}")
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
        self._extents = {sha256: _extents(turns, forcing, spans) for sha256, turns in self._conversations.items()}
        # In float32 the floor is far below any cache's KL, so one chunk of each run's first conversation will do.
        self._floor_tokens = dict.fromkeys(self._conversations, UNBOUNDED)
        if forcing.baseline.checkpoint.settings.dtype == "float32":
            firsts = (next(filter(need.unforced.__contains__, self._conversations), "") for need in needs)
            self._floor_tokens = dict.fromkeys(firsts, 1)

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
        rows = {need: batch_rows(need.side.run) if is_timed and need.timing else 0 for need in self._needs}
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
            floor_tokens = self._floor_tokens.get(sha256, 0) if any(sha256 in need.unforced for need in needs) else 0
            by_conversation[ForcedConversation(turns, self._observer.advanced, floor_tokens)] = sha256
        if group.is_apart:
            ended = teacher_force_apart(sides, by_conversation, forcing.context, next(iter(needs)).side.run.path)
        else:
            ended = teacher_force(sides, by_conversation, forcing.context, group.rows)
        for conversation in ended:
            sha256 = by_conversation[conversation]
            floor = Floor.of(conversation.floor)
            by_side = zip(*conversation.by_turn, strict=True)
            for number, (need, predictions) in enumerate(zip(needs, by_side, strict=True), start=1):
                if sha256 in need.unforced:
                    evicted = not conversation.evicted.isdisjoint({0, number})
                    append_predictions(need.side.run.path, sha256, PredictedConversation(predictions, evicted, floor))
                    need.unforced.remove(sha256)
            conversation.by_turn.clear()
            conversation.floor.clear()

    def _turns(self, sha256: str, timers: Sequence[PairTimer | None]) -> Iterator[ForcedTurn]:
        stream: list[int] = []
        for number, (turn, extent) in enumerate(zip(self._conversations[sha256], self._extents[sha256], strict=True)):
            stream = stream[: turn.kept_tokens] + turn.added_ids + turn.response_ids
            places = [place for place in self._forcing.places if (place.conversation, place.turn) == (sha256, number)]
            pauses = {place.position: partial(_hand_to_timers, timers, place) for place in places}
            yield ForcedTurn(stream[: extent.length], extent.prompt, extent.first, extent.next_kept, pauses)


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


def _pass_of(side: Side, baseline: Side) -> _Pass:
    lengths = (turn.context_tokens + len(turn.response_ids) for turn in baseline.run.turns)
    reach = min(max(lengths), side.longest_stream)
    context = min(reach, side.context, baseline.context)
    if not side.run.task.scores_text:
        return _Pass(baseline, side.checkpoint, 1, reach, context)
    first = max(side.run.task.first_scored, baseline.run.task.first_scored)
    longest = max(len(turn.added) for turn in side.run.turns)
    return _Pass(baseline, side.checkpoint, first, min(context, longest), context)


def _turn_count(forcing: _Pass, needs: Sequence[_Need]) -> int:
    """Counts each turn once for each run that needs it."""
    conversations = conversations_of(forcing.baseline.run).items()
    return sum(len(turns) for sha256, turns in conversations for need in needs if need.wants(sha256, forcing))


def _fed(side: Side, model: LoadedModel) -> FedSide:
    return FedSide(model.backend(side.strategy), side.strategy.retention(), model.module)


def _arm(side: Side, model: LoadedModel) -> Arm:
    engine = model.engine(side.strategy, side.run.spec.runner.chunk_size, metered=False)
    return Arm(engine, side.checkpoint.tokenizer, side.sampling, default_draws(model.device.type))


def _extents(
    turns: Sequence[TurnRecord], forcing: _Pass, spans: Mapping[tuple[TurnKey, int], PromptSpan | None]
) -> list[Extent]:
    extents = []
    length = 0
    for turn, next_turn in itertools.zip_longest(turns, turns[1:]):
        context = min(length, turn.kept_tokens) + len(turn.added)
        length = context + len(turn.response_ids)
        first = max(forcing.first, length - len(forcing.baseline.run.task.output_ids(turn)))
        prompt = turn.span or spans.get((turn.key, context)) or PromptSpan(turn.kept_tokens, context)
        extents.append(Extent(prompt, first, min(length, forcing.reach), next_turn.kept_tokens if next_turn else 0))
    return extents


def _hand_to_timers(
    timers: Sequence[PairTimer | None], place: Place, caches: Sequence[Cache], stream: Sequence[int]
) -> None:
    for number, timer in enumerate(timers, start=1):
        if timer and timer.wants(place):
            timer.add(place, Snapshot(stream, (caches[0].fork(), caches[number].fork()), place.position))
