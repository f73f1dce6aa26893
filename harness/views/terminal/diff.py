"""Prints what differs between two runs: one table of values, and then the first answer that differs."""

from collections.abc import Iterator
from typing import Any

from rich.table import Table
from rich.text import Text

from harness.analysis.columns import ENDS
from harness.analysis.labels import as_typed
from harness.analysis.number_formats import significant
from harness.analysis.run_diff import Changes, RunDiff
from harness.records import TurnRecord, first_difference
from harness.views.terminal.progress import printable
from harness.views.terminal.tables import plain_table, say, show
from harness.wording import counted, listed, with_brackets

Line = tuple[str, str, str]  # a name, A's value and B's

_LONGEST_TEXT = 160
_LEAD = 40  # characters that are shown before the first that differs
_HASH_CHARACTERS = 12
_FEWEST_DIGITS = 3
_MOST_DIGITS = 17


def print_diff(diff: RunDiff) -> None:
    say(f"A: {diff.a}\nB: {diff.b}\n", wrap=False)
    sections = {
        "Settings": list(_values(diff.settings)),
        "Versions": list(_values(diff.versions)),
        "Machine": list(_values(diff.machine)),
        "Prompts and code": [(name, _hash(a), _hash(b)) for name, (a, b) in diff.code.items()],
        "Results": list(_figures(diff.results)),
        "Times and peak memory": list(_figures(diff.times)),
    }
    if any(sections.values()):
        show(_table({title: lines for title, lines in sections.items() if lines}), "")
    for sentence in _remarks(diff):
        say(sentence)
    for caveat in diff.caveats:
        say(caveat, "yellow")
    shared = counted(diff.shared_turns, "shared turn")
    if diff.answers:
        one, other = diff.answers[0]
        say(f"\nThe answers differ in {len(diff.answers):,} of {shared}. The first is {diff.turn_names[one.key]}:")
        show(_first_answer(one, other))
    elif diff.shared_turns:
        say(f"The answers are the same in {shared}.")


def _values(changes: Changes) -> Iterator[Line]:
    for name, (a, b) in changes.items():
        if name.endswith("sha256"):
            yield name, _hash(a), _hash(b)
        else:
            yield name, *_excerpts(_spelled(a), _spelled(b))


def _hash(value: str | None) -> str:
    return "-" if value is None else value[:_HASH_CHARACTERS]


def _excerpts(a: str, b: str) -> tuple[str, str]:
    """Shortens two long texts to the place where they first differ."""
    start = 0
    if max(len(a), len(b)) > _LONGEST_TEXT:
        start = max(0, (first_difference(a, b) or 0) - _LEAD)
    return _excerpt(a, start), _excerpt(b, start)


def _excerpt(text: str, start: int) -> str:
    excerpt = text[start : start + _LONGEST_TEXT].replace("\n", "\\n")
    if start:
        excerpt = f"…{excerpt}"
    return f"{excerpt}…" if len(text) > start + _LONGEST_TEXT else excerpt


def _spelled(value: object) -> str:
    return "-" if value is None else as_typed(value) or '""'


def _figures(changes: Changes) -> Iterator[Line]:
    ends = {name + end for name in changes for end in ENDS[1:]}
    for name, values in changes.items():
        if name not in ends:
            digits = _digits_that_differ(*values)
            yield name, _figure(changes, name, 0, digits), _figure(changes, name, 1, digits)


def _digits_that_differ(a: Any, b: Any) -> int:
    counts = range(_FEWEST_DIGITS, _MOST_DIGITS)
    return next((digits for digits in counts if _number(a, digits) != _number(b, digits)), _MOST_DIGITS)


def _number(value: Any, digits: int) -> str:
    if isinstance(value, float):
        return significant(value) if digits == _FEWEST_DIGITS else f"{value:,.{digits}g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)


def _figure(changes: Changes, name: str, side: int, digits: int) -> str:
    value, low, high = (changes.get(name + end, (None, None))[side] for end in ENDS)
    interval = "" if low is None or high is None else f"{significant(low)} to {significant(high)}"
    return with_brackets(_number(value, digits), interval)


def _table(sections: dict[str, list[Line]]) -> Table:
    table = plain_table()
    for heading in ("", "A", "B"):
        table.add_column(heading, overflow="fold")
    for title, lines in sections.items():
        table.add_row(Text(title, "bold"))
        for name, a, b in lines:
            table.add_row(*(Text(printable(text)) for text in (f"  {name}", a, b)))
    return table


def _remarks(diff: RunDiff) -> Iterator[str]:
    parts = {"settings": diff.settings, "versions": diff.versions, "machine": diff.machine}
    same = [name for name, changes in parts.items() if not changes]
    if "prompts" not in diff.code:
        same.append("prompts")
    if diff.code.keys() <= {"prompts"}:
        same.append("code")
    if diff.has_figures and not diff.results:
        same.append("results")
    if same:
        yield f"The runs recorded the same {listed(same)}."
    if any(name.endswith(ENDS[1]) and values != (None, None) for name, values in diff.results.items()):
        yield "Ranges are 95% intervals of each run alone. `compare A B --metric NAME` tests a difference."
    if diff.times:
        yield "Times vary between any two runs. task=speed compares them fairly."


def _first_answer(one: TurnRecord, other: TurnRecord) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    a, b = _excerpts(one.response, other.response)
    for name, text in (("Prompt", _excerpt(one.prompt_text.brief, 0)), ("A", a), ("B", b)):
        table.add_row(name, Text(printable(text or "(empty)")))
    return table
