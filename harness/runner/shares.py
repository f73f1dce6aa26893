"""Divides a sweep among a launch's workers. Every worker finds the same shares, whatever has been done so far."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.runner.plan import LARGEST_GROUP, PlannedRun, batch_groups

# Runs that are claimed together: those that share batches, or those that take turns.
Group = tuple[PlannedRun, ...]
# For each group, the numbers of some of its parts.
Share = dict[Group, list[int]]
# With fewer conversations a worker's batches would not fill, and it is faster with whole runs.
_FULL_BATCH = 256


class _Piece(NamedTuple):
    block: int
    group: Group
    part: int
    turns: float


def groups_of(runs: Sequence[PlannedRun], workers: int) -> list[Group]:
    """Runs that share batches are parted only where the workers outnumber the prompts."""
    in_turns = [run for run in runs if run.driver.takes_turns]
    others = [run for run in runs if not run.driver.takes_turns]
    groups = batch_groups(others)
    if 0 < sum(len(group[0].driver.parts) for group in groups) < workers:
        groups = batch_groups(others, math.ceil(len(others) / workers))
    groups += [in_turns[start : start + LARGEST_GROUP] for start in range(0, len(in_turns), LARGEST_GROUP)]
    return list(map(tuple, groups))


def all_parts(group: Group) -> list[int]:
    return list(range(len(group[0].driver.parts)))


def divide(groups: Sequence[Group], workers: int) -> list[Share]:
    """Cuts the sweep into stretches of about as many turns, so that few workers load each model.

    A large sweep is cut by its prompts. So is one whose runs share a prefill, since a worker then knows their
    baseline's answers in time.
    """
    pieces: list[_Piece] = []
    for _, same_model in itertools.groupby(groups, key=lambda group: group[0].spec.model):
        of_model = list(same_model)
        shares_prefill = any(len(group) > 1 and group[0].spec.cache.retention().shares_prefill for group in of_model)
        by_group = (piece for group in of_model for piece in _pieces(group, workers, shares_prefill))
        pieces += sorted(by_group, key=lambda piece: piece.block)
    total = sum(piece.turns for piece in pieces)
    shares: list[Share] = [defaultdict(list) for _ in range(workers)]
    before = 0.0
    worker = -1
    for number, piece in enumerate(pieces):
        by_turns = int(workers * (before + piece.turns / 2) / total)
        # No worker is passed over, and enough pieces are left for those that follow.
        worker = min(max(by_turns, workers - (len(pieces) - number)), worker + 1)
        shares[worker][piece.group].append(piece.part)
        before += piece.turns
    return [{group: share[group] for group in groups if group in share} for share in shares]


def _pieces(group: Group, workers: int, by_prompts: bool) -> Iterator[_Piece]:
    parts = all_parts(group)
    blocks = workers if by_prompts else max(1, min(workers, group[0].driver.conversation_count // _FULL_BATCH))
    turns = sum(run.driver.turn_count for run in group) / len(parts)
    return (_Piece(part * blocks // len(parts), group, part, turns) for part in parts)
