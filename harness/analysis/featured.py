"""Orders a sweep's turns by how much the runs differ on them. The terminal, the page and `kept` feature the first."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from harness.analysis.results import Results
from harness.metrics.requested import ACCURACY
from harness.records import TurnKey, TurnRecord

_MOST_FEATURED = 3
_COMPARED_CHARACTERS = 2000  # of an answer


class _Answer(NamedTuple):
    turn: TurnRecord
    mark: float  # NaN where the turn has none
    score: float


class _Contrast(NamedTuple):
    """How much the runs differ on one turn. An earlier field outweighs all later ones."""

    only_one_is_right: bool
    only_some_are_right: bool
    score_range: float
    texts_differ: bool
    largest_kl: float
    unshared_words: float


def featured_turns(results: Results) -> list[TurnKey]:
    """The few turns on which the runs differ most, among those that the most runs were asked alike."""
    answers = _answers_by_turn(results)
    asked_alike = {key: max(Counter(one.turn.prompt_text for one in found).values()) for key, found in answers.items()}
    most = max(asked_alike.values(), default=0)
    candidates = {key: found for key, found in answers.items() if asked_alike[key] == most}
    contrasts = _contrasts(results, candidates)
    return sorted(contrasts, key=contrasts.__getitem__, reverse=True)[:_MOST_FEATURED]


def most_telling_first(results: Results) -> list[TurnKey]:
    """All turns. The categories take turns, and each gives first those on which the runs differ most."""
    answers = _answers_by_turn(results)
    contrasts = _contrasts(results, answers)
    # Ties go by a hash, since a file is often sorted by length or subject. A conversation's turns share theirs.
    shuffled = sorted(answers, key=lambda key: (zlib.crc32(ascii(key.prompt_id).encode()), key))
    by_category = defaultdict(list)
    for key in sorted(shuffled, key=contrasts.__getitem__, reverse=True):
        by_category[answers[key][0].turn.category].append(key)
    places = {key: place for keys in by_category.values() for place, key in enumerate(keys)}
    return sorted(places, key=places.__getitem__)


def _answers_by_turn(results: Results) -> dict[TurnKey, list[_Answer]]:
    answers = defaultdict(list)
    for metrics in results.run_metrics:
        marks = metrics.column(ACCURACY).tolist()
        scores = metrics.column(results.main_metric or ACCURACY).tolist()
        for turn, mark, score in zip(metrics.run.turns, marks, scores, strict=True):
            if metrics.run.task.response(turn) is not None:
                answers[turn.key].append(_Answer(turn, mark, score))
    return answers


def _contrasts(results: Results, answers: dict[TurnKey, list[_Answer]]) -> dict[TurnKey, _Contrast]:
    largest_kl = results.paired_turns.groupby(list(TurnKey._fields))["kl"].max().dropna().to_dict()
    return {key: _contrast(found, largest_kl.get(key, 0.0)) for key, found in answers.items()}


def _contrast(answers: Sequence[_Answer], largest_kl: float) -> _Contrast:
    marks = _known(answer.mark for answer in answers)
    scores = _known(answer.score for answer in answers)
    texts = {answer.turn.parts.final_response for answer in answers}
    words = [set(text[:_COMPARED_CHARACTERS].casefold().split()) for text in texts]
    marks_differ = len(set(marks)) > 1
    return _Contrast(
        only_one_is_right=marks_differ and sum(marks) == 1,
        only_some_are_right=marks_differ,
        score_range=max(scores, default=0) - min(scores, default=0),
        texts_differ=len(texts) > 1,
        largest_kl=largest_kl,
        unshared_words=1 - len(set.intersection(*words)) / max(map(len, words)) if any(words) else 0,
    )


def _known(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]
