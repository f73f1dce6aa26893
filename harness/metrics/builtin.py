"""The metrics that every run gets. docs/metrics.md defines each."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from statistics import fmean
from typing import Any

from harness.metrics.answer import Answer
from harness.metrics.final_answer import bare_number, final_answer, final_number, numbers_in, stated_number

_REPEATED_RUN, _SHARED_RUN = 4, 2  # tokens
_WORD = "[0-9A-Za-z_\u00c0-\u024f\u0370-\u052f]"  # in the scripts that put spaces between words


@dataclass(frozen=True)
class Kind:
    """How to read a metric's values."""

    low: float = -math.inf
    high: float = math.inf
    is_share: bool = False  # each value is 0 or 1
    lowest_first: bool = False


SHARE = Kind(0, 1, is_share=True)


@dataclass(frozen=True)
class BuiltIn:
    measure: Callable[[Answer], float | None]
    kind: Kind
    needs_references: bool = False


def repetition(answer: Answer) -> float:
    runs = _runs_of(answer.response_ids, _REPEATED_RUN)
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def diversity(answer: Answer) -> float | None:
    """A mean over pairs, so that it does not depend on the number of samples."""
    own, *others = (_token_pairs(tuple(ids)) for ids in (answer.response_ids, *answer.other_samples))
    return fmean(len(own ^ other) / (len(own | other) or 1) for other in others) if others else None


def mean_logprob(answer: Answer) -> float | None:
    losses = [loss for loss in answer.nll if loss is not None]
    return -fmean(losses) if losses and len(losses) == len(answer.nll) else None


def exact_match(answer: Answer) -> bool:
    return any(_bare(answer.response).casefold() == _bare(final_answer(one)).casefold() for one in answer.references)


def contains(answer: Answer) -> bool:
    response = _spaced(answer.response)
    return any(_holds(response, _bare(final_answer(reference))) for reference in answer.references)


def has_final_number(answer: Answer) -> bool | None:
    right = {stated_number(reference) for reference in answer.references} - {None}
    return final_number(answer.response) in right if right else None


def chrf(answer: Answer) -> float:
    return float(_chrf().sentence_score(answer.response, answer.references).score)


BUILT_IN = {
    "final_number": BuiltIn(has_final_number, SHARE, needs_references=True),
    "exact_match": BuiltIn(exact_match, SHARE, needs_references=True),
    "contains": BuiltIn(contains, SHARE, needs_references=True),
    "chrf": BuiltIn(chrf, Kind(0, 100), needs_references=True),
    "length": BuiltIn(lambda answer: len(answer.response_ids), Kind(low=0)),
    "truncated": BuiltIn(lambda answer: answer.finish_reason == "length", Kind(0, 1, True, lowest_first=True)),
    "repetition": BuiltIn(repetition, Kind(0, 1, lowest_first=True)),
    "diversity": BuiltIn(diversity, Kind(0, 1)),
    "mean_logprob": BuiltIn(mean_logprob, Kind(high=0)),
}


@cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()


def _runs_of(ids: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return list(zip(*(ids[start:] for start in range(size)), strict=False))


@lru_cache(maxsize=1024)
def _token_pairs(ids: tuple[int, ...]) -> frozenset[tuple[int, ...]]:
    """With the start as a token, so that an answer of one token has a pair."""
    return frozenset(_runs_of((-1, *ids), _SHARED_RUN))


def _spaced(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _bare(text: str) -> str:
    """Without the quotes, emphasis and full stop around it. Other marks may be the answer's own, as in -5 or C++."""
    spaced = _spaced(text)
    return spaced.lstrip("\"'`*“ ").rstrip("\"'`*”.!。 ") or spaced


def _holds(response: str, wanted: str) -> bool:
    """As whole words, and as a whole number: 4 is not in 42, 4.5 or -4."""
    if (number := bare_number(wanted)) is not None:
        return number in numbers_in(response)
    if len(wanted) > 1:  # the choice A is not the word a
        response, wanted = response.casefold(), wanted.casefold()
    if wanted not in response:
        return False
    before = rf"(?<!{_WORD})" * bool(re.match(_WORD, wanted[0])) + r"(?<!\d[.,])" * wanted[0].isdigit()
    after = rf"(?!{_WORD})" * bool(re.match(_WORD, wanted[-1])) + r"(?![.,]\d)" * wanted[-1].isdigit()
    return re.search(before + re.escape(wanted) + after, response) is not None
