"""Aligns a run with its baseline, turn by turn and token by token."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from harness.analysis.baselines import Pair
from harness.analysis.intervals import Floats
from harness.records import Predictions, TurnKey, TurnRecord, first_difference
from harness.store.comparisons import conversations_of, predictions_for
from harness.store.saved_run import SavedRun

# Each run's mark for each of its turns: 1, 0 or NaN.
Marks = Mapping[SavedRun, Floats]


@dataclass(frozen=True)
class AlignedTokens:
    """An array for each figure, with an entry for each compared token. NaN stands for what was not measured."""

    row: np.ndarray  # of the token's turn
    position: np.ndarray
    past_context: np.ndarray  # there, `kl` and `top1_agreement` are NaN
    kl: Floats
    top1_agreement: Floats
    nll: Floats
    baseline_nll: Floats

    def __len__(self) -> int:
        return len(self.row)

    def where(self, chosen: np.ndarray) -> Self:
        return type(self)(**{name: values[chosen] for name, values in vars(self).items()})


@dataclass(frozen=True)
class AlignedPair:
    pair: Pair
    turns: list[tuple[TurnRecord, TurnRecord]]  # the run's and the baseline's, in the baseline's order
    marks: Floats  # [turns, 2], for the run and the baseline
    is_forced: list[bool]  # whether each turn has been through teacher forcing
    tokens: AlignedTokens
    evicted: bool  # by either side, in the tokens that are compared

    @property
    def awaits_forcing(self) -> bool:
        return self.pair.logits_can_differ and not all(self.is_forced)

    @property
    def within(self) -> AlignedTokens:
        """The tokens inside the trained context."""
        return self.tokens.where(~self.tokens.past_context)

    def largest_caches(self) -> tuple[int, int]:
        """Gives the bytes of the run's and of the baseline's largest cache."""
        return self._largest(_peak_bytes)

    @property
    def compresses(self) -> bool:
        """Whether either side read a prompt whole and then compressed it, so that its peak hides what it saves."""
        return any(turn.measures.compressed_cache_bytes is not None for both in self.turns for turn in both)

    def decoding_caches(self) -> tuple[int, int]:
        """Gives the bytes of both largest caches while answering, which is after any compression of the prompt."""
        return self._largest(_decoding_bytes)

    def decoding_caches_within(self) -> tuple[int, int]:
        """Gives `decoding_caches` over only the span that KL covers."""
        if not self.tokens.past_context.any():
            return self.decoding_caches()
        last = self.within.position.max(initial=-1)

        def largest(run: SavedRun) -> int:
            return int(run.token_column("cache_bytes")[run.token_column("position") <= last].max(initial=0))

        return largest(self.pair.run), largest(self.pair.baseline)

    def _largest(self, size: Callable[[TurnRecord], int]) -> tuple[int, int]:
        return max(size(turn) for turn, _ in self.turns), max(size(base) for _, base in self.turns)


def on_common_turns(pairs: Sequence[AlignedPair]) -> list[AlignedPair]:
    """Narrows each baseline's pairs to the turns and tokens that all of them have."""
    by_baseline = defaultdict(list)
    for aligned in pairs:
        by_baseline[aligned.pair.baseline].append(aligned)
    narrowed: dict[Pair, AlignedPair] = {}
    for peers in by_baseline.values():
        by_pair = {aligned.pair: _spans(aligned) for aligned in peers}
        spans = [found for found in by_pair.values() if found]
        if all(found == spans[0] for found in spans):
            continue
        common = {key: _overlap([found[key] for found in spans]) for key in set.intersection(*map(set, spans))}
        narrowed |= {aligned.pair: _narrowed(aligned, common) for aligned in peers if by_pair[aligned.pair]}
    return [narrowed.get(aligned.pair, aligned) for aligned in pairs]


def _spans(aligned: AlignedPair) -> dict[TurnKey, range | None]:
    """Gives each turn that the run answered, with its compared positions inside the context if it has any."""
    within = aligned.within
    rows, firsts, counts = np.unique(within.row, return_index=True, return_counts=True)
    starts = within.position[firsts]
    by_row = dict(zip(rows.tolist(), map(range, starts.tolist(), (starts + counts).tolist()), strict=True))
    scores_text = aligned.pair.run.task.scores_text  # a text that overflowed has been scored up to there
    turns = enumerate(aligned.turns)
    return {turn.key: by_row.get(row) for row, (turn, _) in turns if turn.is_answered or scores_text}


def _overlap(spans: Sequence[range | None]) -> range | None:
    present = [span for span in spans if span is not None]
    return range(max(span.start for span in present), min(span.stop for span in present)) if present else None


def _narrowed(aligned: AlignedPair, spans: Mapping[TurnKey, range | None]) -> AlignedPair:
    is_kept = np.array([turn.key in spans for turn, _ in aligned.turns])
    by_row = [spans.get(turn.key) or range(0) for turn, _ in aligned.turns]
    starts, stops = np.array([(span.start, span.stop) for span in by_row]).T[:, aligned.tokens.row]
    is_inside = (starts <= aligned.tokens.position) & (aligned.tokens.position < stops)
    tokens = aligned.tokens.where(is_kept[aligned.tokens.row] & (is_inside | aligned.tokens.past_context))
    return dataclasses.replace(
        aligned,
        turns=list(itertools.compress(aligned.turns, is_kept)),
        marks=aligned.marks[is_kept],
        is_forced=list(itertools.compress(aligned.is_forced, is_kept)),
        tokens=dataclasses.replace(tokens, row=(is_kept.cumsum() - 1)[tokens.row]),
    )


def _peak_bytes(turn: TurnRecord) -> int:
    return turn.measures.cache_bytes or 0


def _decoding_bytes(turn: TurnRecord) -> int:
    compressed = turn.measures.compressed_cache_bytes
    if compressed is None:
        return _peak_bytes(turn)
    # The first token's figure may be from before the compression.
    return max([compressed, *turn.tokens.cache_bytes[1:][-1:]])


def shared_turns(pair: Pair) -> dict[TurnKey, int]:
    """Gives the index of each of the run's turns that the baseline ran too, on the same prompt."""
    baseline_turns = {turn.key: turn for turn in pair.baseline.turns if turn.has_output}
    shared = {}
    for index, turn in enumerate(pair.run.turns):
        key = turn.key
        base = baseline_turns.get(key)
        if base is None or not turn.has_output:
            continue
        if _common_positions(turn, base) if pair.run.task.scores_text else turn.prompt == base.prompt:
            shared[key] = index
    return shared


def unforced(pair: Pair) -> set[str]:
    """Gives the hashes of the baseline's conversations that have yet to be fed through the run's cache."""
    if not pair.logits_can_differ:
        return set()
    done = predictions_for(pair.run.path, pair.baseline)
    left = {sha256: turns for sha256, turns in conversations_of(pair.baseline).items() if sha256 not in done}
    shared = shared_turns(pair) if left else {}
    return {sha256 for sha256, turns in left.items() if any(turn.key in shared for turn in turns)}


def align(pair: Pair, marks: Marks) -> AlignedPair:
    shared = shared_turns(pair)
    predicted = predictions_for(pair.run.path, pair.baseline) if pair.logits_can_differ else {}
    columns: dict[str, list[Any]] = {field.name: [] for field in dataclasses.fields(AlignedTokens)}
    turns: list[tuple[TurnRecord, TurnRecord]] = []
    indices = []
    is_forced = []
    evicted = False
    baseline_indices = itertools.count()
    for sha256, baseline_turns in conversations_of(pair.baseline).items():
        conversation = predicted.get(sha256)
        for number, (base, baseline_index) in enumerate(zip(baseline_turns, baseline_indices, strict=False)):
            index = shared.get(base.key)
            if index is None or not base.has_output:
                continue
            turn = pair.run.turns[index]
            predictions = conversation.turns[number] if conversation else None
            token_count = _add_tokens(columns, len(turns), turn, base, predictions, pair.run.task.scores_text)
            turns.append((turn, base))
            indices.append((index, baseline_index))
            is_forced.append(predictions is not None)
            evicted |= conversation is not None and conversation.evicted
            if predictions is None or len(predictions.nll) < token_count:  # some figures are from the runs themselves
                evicted |= bool(turn.measures.evicted_tokens or base.measures.evicted_tokens)

    run_rows, baseline_rows = np.array(indices, np.int64).reshape(-1, 2).T
    both_marks = np.column_stack([marks[pair.run][run_rows], marks[pair.baseline][baseline_rows]])
    dtypes = {"row": np.int64, "position": np.int64, "past_context": np.bool_}
    tokens = AlignedTokens(**{name: np.array(values, dtypes.get(name, float)) for name, values in columns.items()})
    return AlignedPair(pair, turns, both_marks, is_forced, tokens, evicted)


def _common_positions(turn: TurnRecord, base: TurnRecord) -> range:
    """Gives the positions of a scored text at which both runs scored the same tokens."""
    divergence = first_difference(turn.added_ids, base.added_ids)
    first = max(turn.tokens.position[0], base.tokens.position[0])
    return range(first, len(base.added_ids) if divergence is None else divergence)


def _add_tokens(
    columns: dict[str, list[Any]],
    row: int,
    turn: TurnRecord,
    base: TurnRecord,
    predictions: Predictions | None,
    scores_text: bool,
) -> int:
    """Appends one turn's tokens to the columns, and gives their number."""
    if not (turn.has_token_ids and base.has_token_ids):
        return 0
    if scores_text:
        positions = _common_positions(turn, base)
    else:
        first = base.tokens.position[0]
        positions = range(first, first + len(predictions.nll if predictions else base.tokens))
    count = len(positions)
    within = min(count, len(predictions.kl)) if predictions else count
    columns["row"] += [row] * count
    columns["position"] += positions
    columns["past_context"] += [False] * within + [True] * (count - within)

    forced = predictions or Predictions([], [], [], [])
    measured: dict[str, Sequence[float]] = {
        "kl": forced.kl,
        "top1_agreement": forced.agrees,
        "nll": forced.nll,
        "baseline_nll": forced.baseline_nll,
    }
    if scores_text and predictions:  # past the context nothing was fed, since both journals have the losses
        for name, side in (("nll", turn), ("baseline_nll", base)):
            start = positions.start + len(measured[name]) - side.tokens.position[0]
            measured[name] = [*measured[name], *side.tokens.nll[start:]]
    for name, values in measured.items():
        columns[name] += values[:count]
        columns[name] += [math.nan] * (count - len(values))
    return count


# ~ The reasons for which a pair's figures may show something other than what is being compared.


def comparison_caveats(pairs: Sequence[AlignedPair], labels: Mapping[str, str]) -> Iterator[str]:
    for aligned in pairs:
        pair = aligned.pair
        run = labels[pair.run.run_id]
        baseline = labels[pair.baseline.run_id]
        if pair.other_differences:
            yield f"{run} also differs from its baseline {baseline} in {', '.join(pair.other_differences)}."
        if not aligned.turns:
            yield f"{run} and its baseline {baseline} have no turn in common."
        if pair.logits_can_differ and any(turn.dropped_turns for turn in pair.baseline.turns):
            yield f"{baseline} dropped turns, and KL is measured on its shortened stream, not on all that {run} read."
        if pair.run.task.answers_prompts and aligned.tokens.past_context.any():
            yield (
                f"Past the trained context, the loss of {run} is on the answers of {baseline}. Those favour their "
                "author however broken they are, so judge quality there by task=score."
            )
    if any(aligned.pair.run.manifest.dtype != "float32" and not np.isnan(aligned.tokens.kl).all() for aligned in pairs):
        yield "In 16 bits, rounding alone gives some KL. Check a small one with model.dtype=float32."
    waiting = sum(aligned.awaits_forcing and not aligned.pair.has_failed for aligned in pairs)
    if waiting:
        yield f"KL, agreement and loss are missing for {waiting} of the compared runs. The command `compare` adds them."
