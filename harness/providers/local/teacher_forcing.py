"""Feeds each baseline's saved tokens through the runs paired with it (teacher forcing), and stores the predictions.

On the way it pauses at some places, where each pair's caches are timed.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from harness.analysis.baselines import Pair, find_pairs, unforced
from harness.analysis.timing import awaits_timing
from harness.cache import UNBOUNDED, Strategy, find_strategy
from harness.cache.kv_cache import Cache
from harness.devices import free_bytes, has_device, is_out_of_memory, release
from harness.engine.draws import default_draws
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.models.checkpoint import Checkpoint, PositionScheme, open_checkpoint
from harness.engine.paired_timing import Arm, Snapshot
from harness.engine.teacher_forcing import CHUNK, ForcedConversation, ForcedTurn, teacher_force
from harness.errors import InputError
from harness.files.user_code import is_library, plain_target
from harness.providers.local.driver import engine_driver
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
from harness.store.comparisons import PredictedConversation, append_predictions, conversations_of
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
        # For a baseline whose turns do not say where their questions begin.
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


def _at_once(needs: Sequence[_Need]) -> int:
    """How many runs are forced together. Methods that compress a shared prefill hold less, so more fit."""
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
        first = max(forcing.first, len(stream) - len(forcing.baseline.run.task.output_ids(turn)))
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
