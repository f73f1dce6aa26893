"""The turns that the page shows first, each with its question, its right answer and the runs' answers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.analysis.featured import featured_turns
from harness.analysis.results import Results
from harness.content import Text
from harness.records import TurnKey
from harness.views.answers import Answer, RunAnswers
from harness.wording import counted

_RUNS_IN_VIEW = 4
_MOST_RUNS = 24  # the rest are among all the answers
_QUESTION_ENDS = (200, 500)  # characters; the question usually follows its context
_ANSWER_ENDS = 2000


@dataclass(frozen=True)
class FeaturedAnswer:
    run: RunAnswers
    answer: Answer

    @property
    def question(self) -> str:
        return self.answer.turn.prompt_text.shortened(*_QUESTION_ENDS)

    @property
    def references(self) -> Sequence[str]:
        task = self.run.run.task
        return [task.right_answer(self.answer.turn)] if task.marks_answers else self.answer.turn.references

    @property
    def is_shortened(self) -> bool:
        turn = self.answer.turn
        return len(self.question) != len(turn.prompt_text) or self.text != self.answer.with_prefix

    @property
    def text(self) -> str:
        return Text.of(self.answer.with_prefix).shortened(_ANSWER_ENDS, _ANSWER_ENDS)


@dataclass(frozen=True)
class FeaturedTurn:
    key: TurnKey
    name: str
    in_view: Sequence[FeaturedAnswer]
    folded: Sequence[FeaturedAnswer]
    left_out: int  # runs

    @property
    def answers(self) -> list[FeaturedAnswer]:
        return [*self.in_view, *self.folded]

    @property
    def is_asked_alike(self) -> bool:
        return len({(one.answer.turn.prompt_text, one.answer.turn.references) for one in self.answers}) == 1

    @property
    def folded_summary(self) -> str:
        """Such as "9 more runs: 2 right, 7 wrong"."""
        marks = Counter(one.answer.mark for one in self.folded if one.answer.mark)
        tally = ", ".join(f"{count} {mark}" for mark, count in sorted(marks.items()))
        return ": ".join(filter(None, (counted(len(self.folded), "more run"), tally)))


def featured_on_page(results: Results, runs: Sequence[RunAnswers], names: Mapping[TurnKey, str]) -> list[FeaturedTurn]:
    baselines = {pair.baseline for pair in results.pairs}
    ordered = sorted(runs, key=lambda run: run.run not in baselines)
    turns = []
    for key in featured_turns(results):
        answers = [FeaturedAnswer(run, answer) for run in ordered if (answer := run.answer(key))]
        places = _unlike_first(answers)
        in_view = [answers[place] for place in sorted(places[:_RUNS_IN_VIEW])]
        folded = [answers[place] for place in sorted(places[_RUNS_IN_VIEW:_MOST_RUNS])]
        turns.append(FeaturedTurn(key, names[key], in_view, folded, len(places[_MOST_RUNS:])))
    return turns


def _unlike_first(answers: Sequence[FeaturedAnswer]) -> list[int]:
    """Their places, beginning with one answer of each mark and then one of each text, so that the contrast shows."""
    first_by_mark: dict[str | None, int] = {}
    first_by_text: dict[str, int] = {}
    for place, one in enumerate(answers):
        first_by_mark.setdefault(one.answer.mark, place)
        first_by_text.setdefault(one.answer.turn.parts.final_response, place)
    return list(dict.fromkeys([*first_by_mark.values(), *first_by_text.values(), *range(len(answers))]))
