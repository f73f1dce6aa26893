"""Shows a sweep as it runs: notes, a progress bar with an estimate, and streamed tokens."""

import datetime
import re
import sys
import time
from dataclasses import dataclass
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_REDRAW_S = 0.25
_LOG_EVERY_S = 30.0  # where standard error is a file
_LEAST_ACTIVITY_WIDTH = 56
_BAR_AND_STATUS_WIDTH = 60
_ROUNDING = 1e-6
# A guess at what comparing a turn costs beside answering one, until the first has been compared.
_COMPARISON_COST = 0.5
_STYLES = {"Warning": "yellow", "Error": "red"}


@dataclass
class _Work:
    """One kind of work, counted in turns."""

    total: int = 0
    done: float = 0.0
    seconds: float = 0.0

    @property
    def has_begun(self) -> bool:
        return self.done > _ROUNDING

    @property
    def left(self) -> float:
        return max(0.0, self.total - self.done)

    def __str__(self) -> str:
        return f"{min(self.total, int(self.done + _ROUNDING))}/{self.total}"


class TerminalObserver:
    """Draws only when it is called, between the engine's steps: a drawing thread would disturb the timings."""

    def __init__(self, unit: str = "turns") -> None:
        self._unit = unit
        self._console = Console(stderr=True, highlight=False)
        room = max(_LEAST_ACTIVITY_WIDTH, self._console.width - _BAR_AND_STATUS_WIDTH)  # for the swept settings
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=room)),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            disable=not self._console.is_interactive,
        )
        self._task = self._bar.add_task("", total=None, status="")
        self._said: set[str] = set()
        self._activity = ""
        self._answers = _Work()
        self._comparisons = _Work()
        self._counted = self._drawn = time.monotonic()
        self._mid_line = False  # streamed text holds the terminal's last line

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_line()
        self._bar.live.stop()

    def note(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.say(message)

    def say(self, message: str, style: str = "") -> None:
        """Prints a message. Unlike a note, it may be repeated."""
        self._end_line()
        style = style or _STYLES.get(message.partition(":")[0], "")
        self._console.print(Text(printable(message), style), soft_wrap=not self._console.is_terminal)

    def command(self, lead: str, command: str) -> None:
        """Prints a command without wrapping it, so that it can be copied."""
        self._console.print(Text(f"{lead} ").append(printable(command), "bold"), soft_wrap=True)

    def working_on(self, activity: str) -> None:
        self._activity = printable(activity)
        self._draw()

    def planned(self, turns: int, compared: int = 0) -> None:
        self._answers = _Work(turns)
        self._comparisons = _Work(compared)
        self._counted = time.monotonic()

    def advanced(self, turns: float) -> None:
        self._count(self._answers, turns)

    def compared(self, turns: int) -> None:
        self._count(self._comparisons, turns)

    def _count(self, work: _Work, turns: float) -> None:
        if turns:
            before, self._counted = self._counted, time.monotonic()
            work.done += turns
            work.seconds += self._counted - before
        interval = _REDRAW_S if self._bar.live.is_started else _LOG_EVERY_S
        if time.monotonic() - self._drawn >= interval and not self._mid_line:
            self._draw()

    def streamed(self, text: str, is_prompt: bool = False) -> None:
        if sys.stdout.isatty():
            self._bar.live.stop()  # the bar and the tokens would overwrite each other
        if is_prompt:
            Console().print(Text(f"\n> {printable(text)}", style="bold cyan"), soft_wrap=True)
        elif text:
            print(printable(text), end="", flush=True)
            self._mid_line = sys.stdout.isatty() and not text.endswith("\n")

    def prompted(self, place: str, text: str, kept_tokens: int) -> None:
        self._end_line()
        earlier = f", after {kept_tokens:,} earlier tokens" if kept_tokens else ""
        self._console.print(Text(printable(f"{place}, as the model sees it{earlier}:"), "bold"), soft_wrap=True)
        self._console.print(Text(printable(text), "cyan"), soft_wrap=True)

    def _end_line(self) -> None:
        if self._mid_line:
            self.streamed("\n")

    def _seconds_left(self) -> float | None:
        answers, comparisons = self._answers, self._comparisons
        if not (answers.has_begun or comparisons.has_begun):
            return None
        answer_s = answers.seconds / answers.done if answers.has_begun else 0.0
        comparison_s = comparisons.seconds / comparisons.done if comparisons.has_begun else _COMPARISON_COST * answer_s
        return answers.left * answer_s + comparisons.left * comparison_s

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        kinds = {self._unit: self._answers, "compared": self._comparisons}
        facts = [f"{work} {name}" for name, work in kinds.items() if work.total]
        left_s = self._seconds_left()
        if left_s is not None:
            facts.append(f"about {datetime.timedelta(seconds=round(left_s))} left")
        status = ", ".join(facts)
        if self._bar.live.is_started:
            total = sum(work.total for work in kinds.values()) or None
            done = sum(work.done for work in kinds.values())
            self._bar.update(self._task, description=self._activity, total=total, completed=done, status=status)
            self._bar.refresh()
        else:
            self._console.print(
                Text(f"{self._activity} ({status})" if status else self._activity, "dim"), soft_wrap=True
            )


def printable(text: str) -> str:
    """Spells out control characters other than newline and tab, which could otherwise drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
