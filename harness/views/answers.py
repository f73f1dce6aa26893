"""Each run's answer to each turn, with its mark, figures and verdicts. The page and `show` both present these."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from harness.analysis.judged import judged_runs
from harness.analysis.results import Results
from harness.analysis.run_metrics import RunMetrics
from harness.analysis.run_state import state_of
from harness.metrics.requested import ACCURACY
from harness.records import TurnKey, TurnRecord
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN, Game, Judgment
from harness.views.display import labels_by_saved_id
from harness.wording import counted

_OUTCOMES = {WIN: "won", TIE: "tied", LOSS: "lost"}
_LONGEST_EXTRACTED = 60  # characters; a longer one is the answer itself


@dataclass(frozen=True)
class Verdict:
    summary: str
    games: Sequence[tuple[str, str]]  # how each went, if it had an opponent, and the judge's explanation


@dataclass(frozen=True)
class Answer:
    turn: TurnRecord
    mark: str | None  # right, wrong or unanswered
    facts: str
    verdicts: Sequence[Verdict]

    @property
    def with_prefix(self) -> str:
        """The answer as it reads in the conversation, after the words that were put in the model's mouth."""
        parts = self.turn.parts
        return parts.final_response if parts.reasoning else self.turn.answer_prefix + parts.final_response


class RunAnswers:
    """One run's answers. Each is put into words only on request, since a page shows few of a large study's."""

    def __init__(self, results: Results, metrics: RunMetrics, opponents: Mapping[str, str]) -> None:
        """`opponents` name the runs by their saved ids."""
        self.run = metrics.run
        self.label = results.labels[self.run.run_id]
        self.state = state_of(self.run)
        self.rows = {turn.key: row for row, turn in enumerate(self.run.turns)}
        self.marks: list[float] = metrics.column(ACCURACY).tolist()
        self.scores: list[float] = metrics.column(results.main_metric or ACCURACY).tolist()
        self._metrics = metrics
        self._opponents = opponents
        name = results.main_metric
        # A verdict gives its own score, and a baseline's win rate is one half only by definition.
        is_of_judge = name in metrics.stored and metrics.stored[name].judging is not None
        self._score_name = None if name == ACCURACY or is_of_judge else name

    def answer(self, key: TurnKey) -> Answer | None:
        row = self.rows.get(key)
        if row is None:
            return None
        turn = self.run.turns[row]
        extracted = self._metrics.built_in.extracted[row]
        facts = _facts(self.run, turn, extracted)
        if self._score_name and not math.isnan(self.scores[row]):
            facts.append(f"{self._score_name} {self.scores[row]:.3g}")
        mark = None
        if not math.isnan(self.marks[row]):
            mark = "right" if self.marks[row] else "unanswered" if extracted is None else "wrong"
        verdicts = [_verdict(name, judgment, self._opponents) for name, judgment in self._judgments.get(key, ())]
        return Answer(turn, mark, " · ".join(facts), verdicts)

    @cached_property
    def _judgments(self) -> dict[TurnKey, list[tuple[str, Judgment]]]:
        judgments = defaultdict(list)
        for one in judged_runs([self._metrics]):
            for judgment in one.judging.judgments:
                judgments[judgment.key].append((one.name, judgment))
        return judgments


def answers_by_run(results: Results) -> list[RunAnswers]:
    """Leaves out the runs that have no answer, such as those that score a text."""
    opponents = labels_by_saved_id(results)
    return [RunAnswers(results, metrics, opponents) for metrics in results.run_metrics if _has_answers(metrics.run)]


def turn_keys(runs: Sequence[RunAnswers]) -> list[TurnKey]:
    """Each turn that some run has, in the runs' own order."""
    return list(dict.fromkeys(key for run in runs for key in run.rows))


def _has_answers(run: SavedRun) -> bool:
    return any(run.task.response(turn) is not None for turn in run.turns)


def _verdict(name: str, judgment: Judgment, labels: Mapping[str, str]) -> Verdict:
    games = [
        (_lead(game, side) if judgment.opponent else "", _explanation(game))
        for game, side in zip(judgment.games, "AB", strict=False)
    ]
    return Verdict(f"{name}: {_outcome(judgment, labels)}", games)


def _outcome(judgment: Judgment, labels: Mapping[str, str]) -> str:
    score = judgment.score
    if judgment.opponent is None:
        return "no verdict" if score is None else f"{score:g}"
    outcome = "no verdict" if score is None else _OUTCOMES[score]
    words = f"{outcome} against {labels.get(judgment.opponent, judgment.opponent)}"
    is_swayed = score is not None and len({game.score for game in judgment.games}) > 1
    return f"{words}, since the order changed the verdict" if is_swayed else words


def _lead(game: Game, side: str) -> str:
    outcome = "got no verdict" if game.score is None else _OUTCOMES[game.score]
    return f"As assistant {side}, it {outcome}."


def _explanation(game: Game) -> str:
    if game.fault:
        return f"No reply came. {game.fault}"
    text = game.explanation or "There is no explanation."
    return f"{text}\n(A length limit cut this reply.)" if game.is_cut else text


def _facts(run: SavedRun, turn: TurnRecord, extracted: str | None) -> list[str]:
    remarks = run.task.remarks(turn)
    if remarks is not None:
        return remarks
    facts = [] if turn.response_length is None else [counted(turn.response_length, "token")]
    facts.append(str(turn.finish_reason))
    if extracted is not None and len(extracted) <= _LONGEST_EXTRACTED:
        facts.append(f"taken as {extracted}")
    return facts
