"""The metrics that every run gets. docs/metrics.md defines each."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache, partial
from statistics import fmean
from typing import Any

from harness.metrics.answer import Answer
from harness.metrics.benchmarks import longbench, ruler
from harness.metrics.marks import mark
from harness.metrics.marks.commitments import continued, final_answer
from harness.metrics.marks.quantities import reference_number
from harness.metrics.parsing import (
    bare,
    bare_number,
    numbers_in,
    overlap_f1,
    places_of,
    rouge_words,
    spaced,
    squad_words,
)
from harness.records import CUT_SHORT

_REPEATED_NGRAM = 4  # tokens
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Kind:
    """How to read a metric's values. A user's metric declares it as its attribute `kind`."""

    low: float = -math.inf
    high: float = math.inf
    is_share: bool = False  # each value is 0 or 1
    lowest_first: bool = False
    decimals: int | None = None  # None shows three significant digits
    has_ties: bool = False  # of a share of games, in which a tie counts one half


SHARE = Kind(0, 1, is_share=True)
_SCORE = Kind(0, 1, decimals=3)
RATING = Kind(1, 10)  # of MT-Bench's judge
WIN_RATE = Kind(0, 1, is_share=True, has_ties=True)


@dataclass(frozen=True)
class BuiltIn:
    measure: Callable[[Answer], float | None]
    kind: Kind
    needs_references: bool = False
    needs_samples: bool = False  # it has a value only where sampling.samples is above 1
    needs_token_ids: bool = False  # so a server's answers have no value
    counts_tokens: bool = False  # so it does not compare between models whose tokenizers differ
    # As `measure`, for all of a run's answers at once.
    measure_all: Callable[[Sequence[Answer]], Sequence[float]] | None = None


def length(answer: Answer) -> int:
    return len(answer.response_ids) if answer.response_tokens is None else answer.response_tokens


def is_truncated(answer: Answer) -> bool:
    return answer.finish_reason in CUT_SHORT


def repetition(answer: Answer) -> float:
    ngrams = list(zip(*(answer.response_ids[start:] for start in range(_REPEATED_NGRAM)), strict=False))
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def diversity(answer: Answer) -> float | None:
    """The mean Jaccard distance to each other sample's bigrams. A mean does not grow with the number of samples."""
    bigrams, *others = (set(_bigrams(ids)) for ids in (answer.response_ids, *answer.other_samples))
    return fmean(len(bigrams ^ other) / (len(bigrams | other) or 1) for other in others) if others else None


def diversities(answers: Sequence[Answer]) -> Sequence[float]:
    """Each answer's `diversity`, with the shared bigrams of all pairs counted by one sparse product."""
    # Imported here, so that reading a config does not wait for them.
    import numpy as np
    from scipy.sparse import csr_array

    if not any(answer.other_samples for answer in answers):
        return [math.nan] * len(answers)
    new_column = itertools.count()
    # Each prompt's turn has columns of its own, so only its samples have any in common.
    columns_by_turn: dict[tuple[str, int], dict[tuple[int, ...], int]] = defaultdict(
        lambda: defaultdict(new_column.__next__)
    )

    rows = []
    for answer in answers:
        column_of = columns_by_turn[answer.prompt_id, answer.turn]
        rows.append(set(map(column_of.__getitem__, _bigrams(answer.response_ids))))
    sizes = np.array(list(map(len, rows)))
    columns = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    holds = csr_array((np.ones(len(columns)), columns, [0, *sizes.cumsum()]), (len(rows), next(new_column) + 1))
    transposed = holds.T.tocsr()

    similarity = np.zeros(len(rows))  # summed over a turn's samples, the answer itself included
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        shared = (holds[start : start + _ROWS_AT_ONCE] @ transposed).tocoo()
        unions = sizes[start + shared.row] + sizes[shared.col] - shared.data
        similarity[start : start + _ROWS_AT_ONCE] = np.bincount(shared.row, shared.data / unions, shared.shape[0])
    empty = Counter((answer.prompt_id, answer.turn) for answer in answers if not answer.response_ids)
    found = []
    for answer, total in zip(answers, similarity.tolist(), strict=True):
        others = len(answer.other_samples)
        alike = total if answer.response_ids else empty[answer.prompt_id, answer.turn]
        found.append(1 - (alike - 1) / others if others else math.nan)
    return found


def mean_logprob(answer: Answer) -> float | None:
    losses = [loss for loss in answer.nll if loss is not None]
    return -fmean(losses) if losses and len(losses) == len(answer.nll) else None


def exact_match(answer: Answer) -> bool | None:
    wanted = _wanted(answer)
    return bare(answer.response).casefold() in map(str.casefold, wanted) if wanted else None


def contains(answer: Answer) -> bool | None:
    response = spaced(answer.response)

    numbers = cache(partial(numbers_in, response))

    def holds(text: str) -> bool:
        number = bare_number(text)
        return bool(places_of(text, response)) if number is None else number in numbers()

    wanted = _wanted(answer)
    return any(map(holds, wanted)) if wanted else None


def has_final_number(answer: Answer) -> bool | None:
    numbers = [reference for reference in answer.references if stated_number(reference) is not None]
    response = continued(answer.answer_prefix, answer.response)
    return mark(response, numbers, answer.prompt, is_truncated(answer)).correct


def stated_number(reference: str) -> Fraction | None:
    return reference_number(final_answer(reference))


def f1(answer: Answer) -> float:
    words = squad_words(answer.response)
    return max(overlap_f1(words, squad_words(reference)) for reference in answer.references)


def rouge_l(answer: Answer) -> float:
    from rapidfuzz.distance import LCSseq

    words = rouge_words(answer.response)
    references = map(rouge_words, answer.references)
    return max(2 * LCSseq.similarity(words, wanted) / (len(words) + len(wanted) or 1) for wanted in references)


def chrf(answer: Answer) -> float:
    return _chrf_score(answer.response, tuple(answer.references))


BUILT_IN = {
    "ruler": BuiltIn(ruler, _SCORE, needs_references=True),
    "longbench": BuiltIn(longbench, _SCORE, needs_references=True),
    "final_number": BuiltIn(has_final_number, SHARE, needs_references=True),
    "exact_match": BuiltIn(exact_match, SHARE, needs_references=True),
    "contains": BuiltIn(contains, SHARE, needs_references=True),
    "chrf": BuiltIn(chrf, Kind(0, 100, decimals=1), needs_references=True),
    "f1": BuiltIn(f1, _SCORE, needs_references=True),
    "rouge_l": BuiltIn(rouge_l, _SCORE, needs_references=True),
    "length": BuiltIn(length, Kind(low=0, decimals=1), counts_tokens=True),
    "truncated": BuiltIn(is_truncated, Kind(0, 1, is_share=True, lowest_first=True), counts_tokens=True),
    "repetition": BuiltIn(
        repetition, Kind(0, 1, lowest_first=True, decimals=3), needs_token_ids=True, counts_tokens=True
    ),
    "diversity": BuiltIn(
        diversity, _SCORE, needs_samples=True, needs_token_ids=True, counts_tokens=True, measure_all=diversities
    ),
    "mean_logprob": BuiltIn(mean_logprob, Kind(high=0, decimals=3), needs_token_ids=True, counts_tokens=True),
}


@lru_cache(maxsize=128)  # runs often agree
def _chrf_score(response: str, references: Sequence[str]) -> float:
    return float(_chrf().sentence_score(response, references).score)


@cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()


def _bigrams(ids: Sequence[int]) -> Iterable[tuple[int, ...]]:
    """The start counts as a token, so that an answer of one token has a bigram."""
    return itertools.pairwise((-1, *ids))


def _wanted(answer: Answer) -> list[str]:
    return list(filter(None, (bare(final_answer(reference)) for reference in answer.references)))
