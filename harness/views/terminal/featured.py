"""Prints the turns on which the runs differ most, with each run's answer."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from harness.analysis.featured import featured_turns
from harness.analysis.labels import turn_names
from harness.analysis.number_formats import megabytes, seconds
from harness.analysis.results import Results
from harness.records import TurnRecord
from harness.views.answers import Answer, answers_by_run
from harness.views.terminal.progress import printable
from harness.views.terminal.tables import plain_table, say, show

_MOST_RUNS = 4
_QUESTION_CHARACTERS = (30, 150)  # at least and at most
_ANSWER_CHARACTERS = 200
_MARK_STYLES = {"right": "green", "wrong": "red"}

# Each run's answer to one turn, with the run's label.
_Answers = Sequence[tuple[str, Answer]]


def print_side_by_side(results: Results) -> None:
    for name, answers in _featured(results):
        turn = answers[0][1].turn
        heading = Text(f"\n{name[0].upper()}{name[1:]}: ", "bold")
        show(heading.append(_question(turn, max(_QUESTION_CHARACTERS)), "cyan"))
        if sum(len(run.turns) for run in results.runs) == 1:
            say(turn.response)
        else:
            show(_side_by_side(answers))


def print_most_different(results: Results) -> None:
    """Prints one turn, in a line for its question and one for each answer."""
    for name, answers in _featured(results)[:1]:
        if len({answer.turn.parts.final_response for _, answer in answers}) == 1:
            return
        heading = Text(f"\nMost different, {name}: ")
        room = max(Console().width - len(heading), min(_QUESTION_CHARACTERS))
        show(heading.append(_question(answers[0][1].turn, room), "cyan"))
        columns = (Column(no_wrap=True), Column(no_wrap=True), Column(no_wrap=True, ratio=1))
        table = plain_table(*columns, show_header=False)
        table.expand = True
        for label, answer in answers:
            mark = answer.mark or ""
            table.add_row(Text(printable(label)), Text(mark, _MARK_STYLES.get(mark, "")), Text(_answer(answer)))
        show(table)


def _featured(results: Results) -> list[tuple[str, _Answers]]:
    """Names the featured turns that every run was asked alike, where the runs are few enough to read."""
    runs = answers_by_run(results) if len(results.runs) <= _MOST_RUNS else []
    names = turn_names(run.run for run in runs)
    found: list[tuple[str, _Answers]] = []
    for key in featured_turns(results) if runs else ():
        answers = [(run.label, answer) for run in runs if (answer := run.answer(key))]
        if len(answers) == len(runs) and len({answer.turn.prompt_text for _, answer in answers}) == 1:
            found.append((printable(names[key]), answers))
    return found


def _question(turn: TurnRecord, characters: int) -> str:
    """Keeps a long prompt's end, since the question usually follows its context."""
    line = _on_one_line(turn.prompt_text.brief)
    return line if len(line) <= characters else "…" + line[1 - characters :]


def _answer(answer: Answer) -> str:
    line = _on_one_line(answer.with_prefix or answer.turn.response) or f"({answer.turn.finish_reason})"
    return line if len(line) <= _ANSWER_CHARACTERS else line[:_ANSWER_CHARACTERS].rstrip() + "…"


def _on_one_line(text: str) -> str:
    return " ".join(printable(text).split())


def _side_by_side(answers: _Answers) -> Table:
    table = Table(box=box.ROUNDED, expand=True, show_footer=True, footer_style="dim")
    for label, answer in answers:
        measures = answer.turn.measures
        context = answer.turn.context_length
        costs = [] if measures.cache_bytes is None else [f"cache {megabytes(measures.cache_bytes)} MB"]
        if measures.latency_s is not None and not answer.turn.shared_batch:
            costs.append(f"{seconds(measures.latency_s)} s")
        lines = [answer.mark, None if context is None else f"context {context:,} tokens", ", ".join(costs)]
        table.add_column(Text(printable(label)), "\n".join(filter(None, lines)), ratio=1, overflow="fold")
    table.add_row(*(Text(_answer(answer)) for _, answer in answers))
    return table
