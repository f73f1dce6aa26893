"""Decides which pairs are timed, at which of the baseline's tokens, and for how many steps."""

import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.results.compare.baselines import Pair, differing_keys
from harness.settings.keys import SAMPLING_ONLY, SEED_KEYS
from harness.store.predictions import conversations_of
from harness.store.saved_run import SavedRun

# Of the time that the command has taken before the comparison.
_SHARE_OF_SWEEP = 0.15
_PLACES = 12
# Where time is short, every second or third place is used.
_STRIDES = (1, 2, 3)
_MOST_LAPS_A_PLACE = 4
_FEWEST_STEPS = 2
_USUAL_STEPS = 4
_MOST_STEPS = 32
# What a lap's copies and its untimed step cost, in steps.
_SETUP_STEPS = 2
# A lap of a quantised cache also feeds a row up to the end of its group.
_QUANTISED_SETUP_STEPS = 4
_DRAW_KEYS = frozenset({"sampling.temperature", *SAMPLING_ONLY, *SEED_KEYS})


class Place(NamedTuple):
    """A token of a baseline's answer."""

    conversation: str  # its hash
    turn: int  # within that conversation
    position: int


@dataclass(frozen=True)
class TimingPlan:
    pairs: Sequence[Pair]  # the first is timed, for all of them
    stride: int  # between the places that are used
    laps_a_place: int
    steps: int  # in a lap

    def used(self, places: Sequence[Place]) -> list[Place]:
        return list(places[self.stride // 2 :: self.stride])


def plan_timings(pairs: Sequence[Pair], sweep_s: float) -> list[TimingPlan]:
    """Shares out the time that the timings may take, so that each gets about as many steps."""
    groups = _sharing_batches(pairs)
    if not groups:
        return []
    step_of_each_s = sum(_usual_step_s(group[0].run) + _usual_step_s(group[0].baseline) for group in groups)
    affordable = _SHARE_OF_SWEEP * sweep_s / step_of_each_s
    return [_plan(group, affordable) for group in groups]


def places_of(baseline: SavedRun, reach: int, limit: int) -> list[Place]:
    """Spreads places evenly over the baseline's decode steps.

    Only the first `reach` tokens of a stream are fed, and no lap may pass the position `limit`.
    """
    answers = []
    for sha256, turns in conversations_of(baseline).items():
        for number, turn in enumerate(turns):
            end = min(turn.context_tokens + len(turn.response_ids), reach) - 1
            end = min(end, limit - _USUAL_STEPS)
            if end > turn.context_tokens:
                answers.append((Place(sha256, number, turn.context_tokens), end - turn.context_tokens))
    if not answers:
        return []
    ends = np.cumsum([steps for _, steps in answers])
    places = []
    for step in ((np.arange(_PLACES) + 0.5) * ends[-1] / _PLACES).astype(int):
        index = int(np.searchsorted(ends, step, side="right"))
        start, steps = answers[index]
        places.append(start._replace(position=start.position + int(step - ends[index]) + steps))
    return places


def _plan(pairs: Sequence[Pair], affordable: float) -> TimingPlan:
    """Picks the stride, the laps and their length, where each side has time for `affordable` steps."""
    is_quantised = any(run.settings["cache.bits"] for run in (pairs[0].run, pairs[0].baseline))
    setup = _QUANTISED_SETUP_STEPS if is_quantised else _SETUP_STEPS
    fewest = _USUAL_STEPS if is_quantised else _FEWEST_STEPS
    wanted = _USUAL_STEPS + setup
    stride = next((stride for stride in _STRIDES if affordable * stride / _PLACES >= wanted), _STRIDES[-1])
    steps_a_place = affordable * stride / _PLACES
    # A lap much longer than an answer would time contexts that the run never had.
    answer = statistics.median(len(turn.response_ids) for turn in pairs[0].baseline.turns)
    longest = np.clip(answer // 2, _USUAL_STEPS, _MOST_STEPS)
    steps = int(np.clip(steps_a_place - setup, fewest, longest))
    laps = int(np.clip(steps_a_place / (steps + setup), 1, _MOST_LAPS_A_PLACE))
    return TimingPlan(pairs, stride, laps, steps)


def _usual_step_s(run: SavedRun) -> float:
    """Gives the median of its decode steps, or of its first tokens where it has no others."""
    steps = [seconds for turn in run.turns for seconds in turn.tokens.step_s[1:]]
    return statistics.median(steps or run.token_column("step_s").tolist())


def _sharing_batches(pairs: Sequence[Pair]) -> list[list[Pair]]:
    """Groups the pairs whose runs took their steps together, and differ only in their random draws."""
    groups: dict[object, list[Pair]] = defaultdict(list)
    for pair in pairs:
        is_shared = pair.run.shared_batches and _DRAW_KEYS.isdisjoint(differing_keys(pair.run, pair.baseline))
        groups[(_batch_of(pair.run), _batch_of(pair.baseline)) if is_shared else pair].append(pair)
    return list(groups.values())


def _batch_of(run: SavedRun) -> str:
    settings = {key: value for key, value in run.settings.items() if key not in _DRAW_KEYS}
    launches = [process.launch for process in run.manifest.processes]
    return json.dumps([settings, run.manifest.prompts_sha256, str(run.path.parent), launches], sort_keys=True)
