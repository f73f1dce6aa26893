"""Chooses the turns that the page has room for, and writes them as the data of its script."""

import itertools
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from harness.analysis.featured import most_telling_first
from harness.analysis.labels import turn_names
from harness.analysis.results import Results
from harness.content import Text
from harness.records import TurnKey
from harness.views.answers import Answer, RunAnswers, answers_by_run, turn_keys
from harness.views.page.featured import FeaturedTurn, featured_on_page


class _Detail(NamedTuple):
    text_ends: int  # the characters that are kept at each end of an answer, or of any text but a prompt
    runs: int


_ALL = sys.maxsize
_WHOLE = _Detail(_ALL, _ALL)
# In these a long prompt keeps only its ends. The first with room for `_ENOUGH_TURNS` holds.
_LESSER_DETAILS = (
    _Detail(10_000, _ALL),
    _Detail(2000, _ALL),
    _Detail(500, _ALL),
    _Detail(500, 200),
    _Detail(200, 50),
    _Detail(100, 8),
)
_ENOUGH_TURNS = 30
_MOST_PASSED_OVER = 20  # turns that are too large for the room that is left


@dataclass(frozen=True)
class ShownTurns:
    data: str  # JSON in ASCII, so its length is its size
    shown: int
    total: int
    shown_runs: int
    total_runs: int
    has_cuts: bool
    example_id: str  # of a prompt that is not there whole, if there is any

    @property
    def is_whole(self) -> bool:
        return (self.shown, self.shown_runs) == (self.total, self.total_runs) and not self.has_cuts


class PageTurns:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._runs = answers_by_run(results)
        self._names = turn_names(run.run for run in self._runs)
        self._keys = turn_keys(self._runs)
        self._baselines = {pair.run: pair.baseline for pair in results.pairs}

    def within(self, room: int) -> ShownTurns | None:
        """Every turn whole if that fits so many bytes, and else a choice. It is None if the runs have no answers."""
        if not self._keys:
            return None
        turns = self._filled(room, _WHOLE, self._keys, most_passed_over=0)
        if turns.is_whole:
            return turns
        for detail in _LESSER_DETAILS:
            turns = self._filled(room, detail, self._by_priority, _MOST_PASSED_OVER)
            if turns.shown >= min(_ENOUGH_TURNS, turns.total):
                break
        return turns

    @cached_property
    def _by_priority(self) -> list[TurnKey]:
        return most_telling_first(self._results)

    def featured(self) -> list[FeaturedTurn]:
        return featured_on_page(self._results, self._runs, self._names)

    def _filled(self, room: int, detail: _Detail, keys: Sequence[TurnKey], most_passed_over: int) -> ShownTurns:
        runs = self._runs[: detail.runs]
        writer = _TurnWriter(runs, detail)
        numbers = {run.run: number for number, run in enumerate(runs)}
        baselines = {run: numbers.get(baseline) for run, baseline in self._baselines.items()}
        names = [
            {"label": writer.cut(run.label), "state": run.state, "baseline": baselines.get(run.run)} for run in runs
        ]
        frame = (f'{{"runs":{_as_json(names)},"turns":[', "]}")
        room -= sum(map(len, frame))

        written = {}
        cut = []
        passed_over = itertools.count(1)
        for key in (key for key in keys if any(key in run.rows for run in runs)):
            cuts = writer.cuts
            text = _as_json(writer.turn(key, self._names[key]))
            if len(text) < room:
                room -= len(text) + 1
                written[key] = text
                cut += [key] if writer.cuts > cuts else []
            elif next(passed_over) > most_passed_over:
                break

        turns = ",".join(written[key] for key in self._keys if key in written)
        example = next(itertools.chain((key for key in self._keys if key not in written), cut, self._keys))
        data = turns.join(frame) if written else ""
        return ShownTurns(data, len(written), len(self._keys), len(runs), len(self._runs), bool(cut), example.prompt_id)


class _TurnWriter:
    """Gives a turn with a place for each run's answer, and counts the texts that it cuts."""

    def __init__(self, runs: Sequence[RunAnswers], detail: _Detail) -> None:
        self._runs = runs
        self._detail = detail
        self.cuts = 0

    def turn(self, key: TurnKey, name: str) -> dict[str, Any]:
        """Each answer has the number of its question, since runs may word that differently."""
        questions: dict[tuple[str | None, Text, tuple[str, ...]], int] = {}
        answers: list[dict[str, Any] | None] = []
        for answer in (run.answer(key) for run in self._runs):
            if answer is None:
                answers.append(None)
                continue
            question = (answer.turn.category, answer.turn.prompt_text, answer.turn.references)
            answers.append(self._answer(answer) | {"question": questions.setdefault(question, len(questions))})
        asked = [self._question(*question) for question in questions]
        return {"id": key.prompt_id, "name": name, "questions": asked, "answers": answers}

    def cut(self, text: str) -> str:
        """The mark has a hash of the whole, so the script can still tell which answers are the same."""
        kept = Text.of(text).shortened(self._detail.text_ends, self._detail.text_ends)
        self.cuts += kept != text
        return kept

    def _question(self, category: str | None, prompt: Text, references: Sequence[str]) -> dict[str, Any]:
        kept = prompt.shortened(_ALL, _ALL) if self._detail is _WHOLE else prompt.brief
        self.cuts += len(kept) != len(prompt)
        return {"category": category and self.cut(category), "prompt": kept, "references": [*map(self.cut, references)]}

    def _answer(self, answer: Answer) -> dict[str, Any]:
        text = answer.turn.parts.final_response
        data: dict[str, Any] = {"text": self.cut(text), "facts": self.cut(answer.facts)}
        if data["text"] != text:
            data["cutAfter"] = self._detail.text_ends
        if answer.turn.parts.reasoning:
            data["reasoning"] = self.cut(answer.turn.parts.reasoning)
        if answer.mark:
            data["mark"] = answer.mark
        for verdict in answer.verdicts:
            games = [{"lead": lead, "text": self.cut(explanation)} for lead, explanation in verdict.games]
            data.setdefault("verdicts", []).append({"summary": self.cut(verdict.summary), "games": games})
        return data


def _as_json(value: object) -> str:
    # With `<` spelled out, no text can end the element that holds it.
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
