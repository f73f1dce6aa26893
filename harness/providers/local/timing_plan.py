"""Plans paired timing within its share of a sweep's time: which pairs are timed, where, and for how long."""

import json
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.analysis.baselines import Pair, differing_keys
from harness.cache import GROUP
from harness.cache.strategies.base import ONCE_A_PROMPT
from harness.records import TurnRecord
from harness.settings.keys import SAMPLING_ONLY, SEED_KEYS
from harness.store.comparisons import conversations_of
from harness.store.saved_run import SavedRun

# All of a sweep's timings get this share of its time so far, or else _LEAST_S.
_SHARE_OF_SWEEP = 0.3
_LEAST_S = 10.0
_LEAST_S_WHEN_ASKED = 20.0  # for each pair
# Of that, for feeding the conversations that teacher forcing does not feed anyway.
_FOR_FEEDING = 0.25
PLACES = 12
# A round takes every third place, so the first three rounds take each place once.
ROUNDS = 3
# The longest holds each step that a cache takes once in 2, 4, 8, 16 or 32 exactly as often as it occurs.
_LAP_STEPS = (GROUP, 16, 8, 4)
_FEWEST_STEPS = min(_LAP_STEPS)
# What it costs to copy a lap's caches and to settle them.
_UNTIMED_STEPS = 2
_DRAW_KEYS = frozenset({"sampling.temperature", *SAMPLING_ONLY, *SEED_KEYS})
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
    conversations: int  # the most that it may have places in


def plan_timings(pairs: Sequence[Pair], allowance: Allowance, fed: Collection[Pair] = ()) -> list[TimingPlan]:
    """Leaves out the pairs for which there is no time. Teacher forcing passes all the places of the `fed` ones."""
    groups = _doing_the_same(pairs)
    least_s = _LEAST_S_WHEN_ASKED * len(groups) if allowance.is_asked_for else _LEAST_S
    allowed_s = max(_SHARE_OF_SWEEP * allowance.sweep_s, least_s)
    shortest: dict[Pair, float] = {}  # the seconds of each timed pair's shortest round
    feeding: dict[SavedRun, float] = {}  # the seconds that each run takes for one conversation
    for pair in groups:
        round_s = _round_s(pair, _lap_steps(pair)[-1])
        more_feeding = feeding if pair in fed else feeding | _feeding_s(pair)
        if allowance.is_asked_for or round_s + sum(shortest.values()) + sum(more_feeding.values()) <= allowed_s:
            shortest[pair] = round_s
            feeding = more_feeding

    feeding_s = sum(feeding.values())
    spare_s = min(_FOR_FEEDING * allowed_s, allowed_s - sum(shortest.values()))
    conversations = max(1, min(PLACES, int(spare_s / feeding_s))) if feeding_s else PLACES
    rounds = (allowed_s - conversations * feeding_s) / (sum(shortest.values()) or 1)
    return [
        _plan(groups[pair], rounds * round_s, PLACES if pair in fed else conversations)
        for pair, round_s in shortest.items()
    ]


def places_of(baseline: SavedRun, reach: int, limit: int, most_conversations: int) -> list[Place]:
    """Spreads places evenly over the baseline's decode steps, or over those of so many conversations of usual lengths.

    Only the first `reach` tokens of a stream are fed, and no lap may pass the position `limit`.
    """
    answers = {}  # the steps from each answer's first place
    for sha256, turns in conversations_of(baseline).items():
        for number, turn in enumerate(turns):
            end = min(turn.context_tokens + len(turn.response_ids), reach) - 1
            end = min(end, limit - _FEWEST_STEPS)
            if end > turn.context_tokens:
                answers[Place(sha256, number, turn.context_tokens)] = end - turn.context_tokens
    places = _spread(answers)
    if len({place.conversation for place in places}) <= most_conversations:
        return places
    by_length = sorted(places, key=lambda place: place.position)
    chosen = {by_length[index].conversation for index in _middles(most_conversations, PLACES)}
    return _spread({start: steps for start, steps in answers.items() if start.conversation in chosen})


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


def _plan(pairs: Sequence[Pair], cap_s: float, conversations: int) -> TimingPlan:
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


def _usual_step_s(run: SavedRun) -> float:
    """The median of its decode steps, or of its first tokens where it has no others."""
    steps = [seconds for turn in run.turns for seconds in turn.tokens.step_s[1:]]
    return statistics.median(steps or run.token_column("step_s").tolist())


def _feeding_s(pair: Pair) -> dict[SavedRun, float]:
    """Estimates each side's time for one conversation. A cache that compresses it takes over the baseline's prefill."""
    conversations = len(conversations_of(pair.baseline))
    reading_s = sum(map(_reading_s, pair.baseline.turns)) / conversations
    compressing_s = sum(turn.measures.compression_s or 0 for turn in pair.run.turns) / conversations
    baseline_s, run_s = _steps_s(pair)  # a pass ends at each place
    return {pair.baseline: reading_s + PLACES * baseline_s, pair.run: (compressing_s or reading_s) + PLACES * run_s}


def _reading_s(turn: TurnRecord) -> float:
    """The time in which a turn's answer would be read too, at the pace of its prompt."""
    measures = turn.measures
    if not (measures.ttft_s and measures.latency_s and measures.prefill_tokens):
        return 0.0
    share = measures.ttft_s / measures.latency_s * (1 + len(turn.response_ids) / measures.prefill_tokens)
    return min(1.0, share) * (measures.step_share_s or measures.latency_s)


def _doing_the_same(pairs: Iterable[Pair]) -> dict[Pair, list[Pair]]:
    """Groups the pairs whose decode steps do the same work, under the first of each group."""
    groups: dict[object, list[Pair]] = defaultdict(list)
    for pair in pairs:
        # Runs that took their steps together differ only in their random draws.
        draws_alike = pair.run.shared_batches and _DRAW_KEYS.isdisjoint(differing_keys(pair.run, pair.baseline))
        ignored = _DRAW_KEYS if draws_alike else frozenset()
        groups[_work_of(pair.run, ignored), _work_of(pair.baseline, ignored)].append(pair)
    return {group[0]: group for group in groups.values()}


def _work_of(run: SavedRun, ignored: frozenset[str]) -> str:
    settings = {key: value for key, value in run.spec.by_key.items() if key not in ignored}
    if _decodes_by_size_alone(run):
        settings = {key: value for key, value in settings.items() if key in _SIZE_KEYS or not key.startswith("cache.")}
    return json.dumps([settings, run.manifest.prompts_sha256, str(run.path.parent)], sort_keys=True)


def _decodes_by_size_alone(run: SavedRun) -> bool:
    """Tells whether its method only picks which of a prompt's tokens stay, equally many for each head."""
    if "cache" in run.spec.plugins or run.spec.by_key.get("cache.allocation") != "uniform":
        return False
    retention = run.spec.cache.retention()
    return retention.schedule in ONCE_A_PROMPT and not (retention.statistics or retention.bits)
