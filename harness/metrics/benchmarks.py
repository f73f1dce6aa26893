"""The scores of RULER, LongBench and our needles. A prompt's `meta` names its benchmark, and its category its task."""

import difflib
import logging
import re
import string
from collections.abc import Callable, Sequence

from harness.errors import require_extra
from harness.metrics.answer import Answer
from harness.metrics.parsing import overlap_f1, squad_words

BENCHMARK = "benchmark"
# The metrics whose figure for a run is the mean of its tasks' means.
BY_TASK = ("ruler", "longbench")

_FIRST_LINE_ONLY = ("trec", "triviaqa", "samsum", "lsht")
# The marks that LongBench takes out of Chinese text. It leaves some, such as the opening of a title.
_CHINESE_MARKS = re.compile(
    f"[{re.escape(string.punctuation)}\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64\u3001-\u3003"
    "\u300b-\u3011\u3014-\u301f\u3030\u303e\u303f\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\ufe4f\\s]"
)


def found_share(response: str, references: Sequence[str], task: str | None) -> float:
    """The share of the references that a response holds. RULER's questions need only one of theirs."""
    found = [reference.lower() in response.lower() for reference in references]
    return float(any(found)) if str(task).startswith("qa") else sum(found) / len(found)


def ruler(answer: Answer) -> float | None:
    if answer.meta.get(BENCHMARK) != "ruler":
        return None
    return found_share(answer.response, answer.references, answer.category)


def longbench(answer: Answer) -> float | None:
    if answer.meta.get(BENCHMARK) != "longbench" or answer.category not in LONGBENCH_SETS:
        return None
    require_longbench_libraries(answer.category)
    response = answer.response
    if answer.category in _FIRST_LINE_ONLY:
        response = response.lstrip("\n").partition("\n")[0]
    score = LONGBENCH_SETS[answer.category]
    if score is _class_share:
        return max(_class_share(response, reference, answer.meta["all_classes"]) for reference in answer.references)
    return max(score(response, reference) for reference in answer.references)


def require_longbench_libraries(task: str) -> None:
    needs: dict[object, list[str]] = {_rouge: ["rouge"], _chinese_f1: ["jieba"], _chinese_rouge: ["jieba", "rouge"]}
    for library in needs.get(LONGBENCH_SETS[task], []):
        require_extra(library, "longbench", f"scoring {task}")


def _f1(response: str, reference: str) -> float:
    return overlap_f1(squad_words(response), squad_words(reference))


def _chinese_words(text: str) -> list[str]:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    return list(jieba.cut(text))


def _chinese_f1(response: str, reference: str) -> float:
    def bare_words(text: str) -> list[str]:
        words = (_CHINESE_MARKS.sub("", word.lower()) for word in _chinese_words(text))
        return list(filter(None, words))

    return overlap_f1(bare_words(response), bare_words(reference))


def _rouge(response: str, reference: str) -> float:
    from rouge import Rouge

    try:
        return float(Rouge(["rouge-l"]).get_scores(response, reference)[0]["rouge-l"]["f"])
    except (ValueError, RecursionError):  # an empty text, or a very long sentence; LongBench gives both 0
        return 0.0


def _chinese_rouge(response: str, reference: str) -> float:
    return _rouge(" ".join(_chinese_words(response)), " ".join(_chinese_words(reference)))


def _class_share(response: str, reference: str, classes: Sequence[str] = ()) -> float:
    """Shares the point among the classes that a response names, but for those that are part of the right one's name."""
    named = []
    follows_a_part = False
    for name in (name for name in classes if name in response):
        # LongBench's loop does not look at the class after one that it has dropped.
        follows_a_part = not follows_a_part and name in reference and name != reference
        if not follows_a_part:
            named.append(name)
    return 1 / len(named) if reference in named else 0.0


def _number_share(response: str, reference: str) -> float:
    numbers = re.findall(r"\d+", response)
    return numbers.count(re.findall(r"\d+", reference)[0]) / len(numbers) if numbers else 0.0


def _line_similarity(response: str, reference: str) -> float:
    """Compares the first line of code, in whole per cent, as fuzzywuzzy does on difflib."""
    lines = (line for line in response.lstrip("\n").split("\n") if not re.search("`|#|//", line))
    return round(100 * difflib.SequenceMatcher(None, next(lines, ""), reference).ratio()) / 100


LONGBENCH_SETS: dict[str, Callable[[str, str], float]] = {
    **dict.fromkeys(("narrativeqa", "qasper", "multifieldqa_en"), _f1),
    "multifieldqa_zh": _chinese_f1,
    **dict.fromkeys(("hotpotqa", "2wikimqa", "musique"), _f1),
    "dureader": _chinese_rouge,
    **dict.fromkeys(("gov_report", "qmsum", "multi_news"), _rouge),
    "vcsum": _chinese_rouge,
    "trec": _class_share,
    "triviaqa": _f1,
    "samsum": _rouge,
    "lsht": _class_share,
    **dict.fromkeys(("passage_count", "passage_retrieval_en", "passage_retrieval_zh"), _number_share),
    **dict.fromkeys(("lcc", "repobench-p"), _line_similarity),
}
