"""Plans paired timing within its share of a sweep's time: which pairs are timed, where, and for how long."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.analysis.baselines import Pair, differing_keys
from harness.cache import GROUP, UNBOUNDED
from harness.cache.strategies.base import ONCE_A_PROMPT
from harness.settings.keys import SAMPLING_ONLY
from harness.store.comparisons import conversations_of
from harness.store.saved_run import SavedRun, once_a_run

# All of a sweep's timings get this share of its time so far, or else _LEAST_S.
_SHARE_OF_SWEEP = 0.3
_LEAST_S = 10.0
_LEAST_S_WHEN_ASKED = 20.0  # for each pair
# Of that, for feeding the conversations that teacher forcing does not feed anyway.
_FOR_FEEDING = 0.25
_SAME_LENGTH = 0.1
PLACES = 12
# A round takes every third place, so the first three rounds take each place once.
ROUNDS = 3
# The longest holds each step that a cache takes once in 2, 4, 8, 16 or 32 exactly as often as it occurs.
_LAP_STEPS = (GROUP, 16, 8, 4)
_FEWEST_STEPS = min(_LAP_STEPS)
# What it costs to copy a lap's caches and to settle them.
_UNTIMED_STEPS = 2
_MOST_SPREAD = 1.5  # of steps that only decode, from the shortest tenth to the median
_DRAW_KEYS = frozenset({"sampling.temperature", *SAMPLING_ONLY})
_SIZE_KEYS = ("cache.budget", "cache.ratio", "cache.schedule")


class Place(NamedTuple):
    """A token of a baseline's answer."""

    conversation: str  # its hash
    turn: int  # within that conversation
    position: int


@dataclass(frozen=True)
class Allowance:
    sweep_s: float
    is_asked_for: bool = False  # by `compare`, which times every pair however long that takes


@dataclass(frozen=True)
class TimingPlan:
    pairs: Sequence[Pair]  # the first is timed, for all of them
    steps: int  # in a lap
    cap_s: float  # for its laps
    conversations: frozenset[str] | None  # the hashes of those that have its places, or None for all


def plan_timings(pairs: Sequence[Pair], allowance: Allowance, fed: Collection[Pair] = ()) -> list[TimingPlan]:
    """Leaves out the pairs for which there is no time. Teacher forcing passes all the places of the `fed` ones."""
    groups = _doing_the_same(pairs)
    least_s = _LEAST_S_WHEN_ASKED * len(groups) if allowance.is_asked_for else _LEAST_S
    allowed_s = max(_SHARE_OF_SWEEP * allowance.sweep_s, least_s)
    shortest: dict[Pair, float] = {}  # the seconds of each timed pair's shortest round

    def feeding_s(timed: Iterable[Pair], conversations: int) -> float:
        unfed = (pair for pair in timed if pair not in fed)
        return sum(dict(side for pair in unfed for side in _feeding_s(pair, conversations)).values())

    for pair in groups:
        more = shortest | {pair: _round_s(pair, _lap_steps(pair)[-1])}
        if allowance.is_asked_for or sum(more.values()) + feeding_s(more, 1) <= allowed_s:
            shortest = more

    spare_s = min(_FOR_FEEDING * allowed_s, allowed_s - sum(shortest.values()))
    count = next((count for count in range(PLACES, 1, -1) if feeding_s(shortest, count) <= spare_s), 1)
    rounds = (allowed_s - feeding_s(shortest, count)) / (sum(shortest.values()) or 1)
    return [
        _plan(groups[pair], rounds * round_s, None if pair in fed else _samples(pair.baseline)[count])
        for pair, round_s in shortest.items()
    ]


def places_of(
    baseline: SavedRun, reach: int = UNBOUNDED, limit: int = UNBOUNDED, only: Collection[str] | None = None
) -> list[Place]:
    """Spreads places evenly over the baseline's decode steps, in all its conversations or `only` in some.

    Only the first `reach` tokens of a stream are fed, and no lap may pass the position `limit`.
    """
    conversations = conversations_of(baseline)
    answers = {}  # the steps from each answer's first place
    for sha256 in conversations if only is None else filter(only.__contains__, conversations):
        for number, turn in enumerate(conversations[sha256]):
            end = min(turn.context_tokens + len(turn.response_ids), reach) - 1
            end = min(end, limit - _FEWEST_STEPS)
            if end > turn.context_tokens:
                answers[Place(sha256, number, turn.context_tokens)] = end - turn.context_tokens
    return _spread(answers)


@once_a_run
def _samples(baseline: SavedRun) -> dict[int, frozenset[str] | None]:
    """For each count, the fewest conversations from that many on that can stand for all. None is all.

    A ratio depends on the context's length, so their places must have about the mean position of the usual ones.
    """
    places = sorted(places_of(baseline), key=lambda place: place.position)
    samples: dict[int, frozenset[str] | None] = {PLACES: None}
    for count in range(PLACES - 1, 0, -1):
        chosen = frozenset(places[index].conversation for index in _middles(count, PLACES) if places)
        is_fewer = len(chosen) < len({place.conversation for place in places})
        means = (fmean(place.position for place in some) for some in (places, places_of(baseline, only=chosen)))
        samples[count] = chosen if is_fewer and math.isclose(*means, rel_tol=_SAME_LENGTH) else samples[count + 1]
    return samples


def _spread(answers: dict[Place, int]) -> list[Place]:
    if not answers:
        return []
    starts = list(answers)
    ends = np.cumsum(list(answers.values()))
    places = []
    for step in _middles(PLACES, ends[-1]):
        index = int(np.searchsorted(ends, step, side="right"))
        start = starts[index]
        places.append(start._replace(position=start.position + int(step - ends[index]) + answers[start]))
    return places


def _middles(count: int, length: int) -> list[int]:
    """The middle of each of `count` equal stretches of `length`."""
    return [int((number + 0.5) * length / count) for number in range(count)]


def _plan(pairs: Sequence[Pair], cap_s: float, conversations: frozenset[str] | None) -> TimingPlan:
    """Picks the longest lap with which there is time for two rounds."""
    choices = _lap_steps(pairs[0])
    steps = next((steps for steps in choices if 2 * _round_s(pairs[0], steps) <= cap_s), choices[-1])
    return TimingPlan(pairs, steps, cap_s, conversations)


def _lap_steps(pair: Pair) -> Sequence[int]:
    """A quantised cache's lap always closes a group."""
    return (GROUP,) if pair.run.spec.bits or pair.baseline.spec.bits else _LAP_STEPS


def _round_s(pair: Pair, steps: int) -> float:
    return PLACES / ROUNDS * (steps + _UNTIMED_STEPS) * sum(_steps_s(pair))


def _steps_s(pair: Pair) -> tuple[float, float]:
    """A step of the baseline and one of the run, whose steps in a shared batch were longer than its own would be."""
    return _usual_step_s(pair.baseline), _usual_step_s(pair.baseline if pair.run.shared_batches else pair.run)


@once_a_run
def _usual_step_s(run: SavedRun) -> float:
    """The median of its decode steps, unless most of those also read other rows' prompts, and were far longer."""
    steps = [seconds for turn in run.turns for seconds in turn.tokens.step_s[1:]]
    short, median = np.quantile(steps or run.token_column("step_s"), [0.1, 0.5])
    return float(min(median, _MOST_SPREAD * short))


def _feeding_s(pair: Pair, count: int) -> list[tuple[SavedRun, float]]:
    """Estimates each side's time for a sample. One that compresses takes over the baseline's prefill."""
    tokens = _sampled_tokens(pair.baseline)[count]
    reading_s = tokens * _token_s(pair.baseline)
    compressing_s = tokens * _compressed_token_s(pair.run)
    baseline_s, run_s = _steps_s(pair)  # a pass ends at each place
    return [(pair.baseline, reading_s + PLACES * baseline_s), (pair.run, (compressing_s or reading_s) + PLACES * run_s)]


@once_a_run
def _sampled_tokens(baseline: SavedRun) -> dict[int, int]:
    conversations = conversations_of(baseline)
    usual = {place.conversation for place in places_of(baseline)}
    return {
        count: sum(turn.new_tokens for sha256 in sample or usual for turn in conversations[sha256])
        for count, sample in _samples(baseline).items()
    }


@once_a_run
def _token_s(run: SavedRun) -> float:
    """Its time for reading a token of a prompt: what its decode steps leave, over the tokens that it really fed."""
    seconds = 0.0
    tokens = 0
    for turn in run.turns:
        measures = turn.measures
        decoding_s = max(0, len(turn.tokens) - 1) * _usual_step_s(run) / (measures.batch_size or 1)
        seconds += (measures.step_share_s or measures.latency_s or 0) - decoding_s
        tokens += (measures.prefill_tokens or 0) - (measures.shared_prefill_tokens or 0)
    tokens += sum({turn.measures.shared_prefill_tokens or 0 for turn in run.turns})  # each prefix was fed once
    return min(max(0.0, seconds) / max(1, tokens), _usual_step_s(run))


@once_a_run
def _compressed_token_s(run: SavedRun) -> float:
    return sum(turn.measures.compression_s or 0 for turn in run.turns) / sum(turn.new_tokens for turn in run.turns)


def _doing_the_same(pairs: Iterable[Pair]) -> dict[Pair, list[Pair]]:
    """Groups the pairs whose decode steps do the same work, under the first of each group."""
    groups: dict[object, list[Pair]] = defaultdict(list)
    for pair in pairs:
        # Runs that took their steps together differ only in their random draws.
        draw_keys = _DRAW_KEYS.union(pair.run.spec.seed_keys, pair.baseline.spec.seed_keys)
        draws_alike = pair.run.shared_batches and draw_keys.isdisjoint(differing_keys(pair.run, pair.baseline))
        ignored = draw_keys if draws_alike else frozenset()
        groups[_work_of(pair.run, ignored), _work_of(pair.baseline, ignored)].append(pair)
    return {group[0]: group for group in groups.values()}


def _work_of(run: SavedRun, ignored: frozenset[str]) -> str:
    settings = {key: value for key, value in run.spec.by_key.items() if key not in ignored}
    if _decodes_by_size_alone(run):
        settings = {key: value for key, value in settings.items() if key in _SIZE_KEYS or not key.startswith("cache.")}
    return json.dumps([settings, run.manifest.prompts_sha256, str(run.path.parent)], sort_keys=True)


def _decodes_by_size_alone(run: SavedRun) -> bool:
    """Tells whether its method only picks which of a prompt's tokens stay, equally many for each head."""
    # A plug-in or a press may give each layer its own budget, and only importing it would tell.
    has_outside_code = any(key.partition(".")[0] == "cache" for key in run.spec.plugins)
    if has_outside_code or run.spec.by_key.get("cache.allocation") != "uniform":
        return False
    retention = run.spec.cache.retention()
    return retention.schedule in ONCE_A_PROMPT and not (retention.statistics or retention.bits)
