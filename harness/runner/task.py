"""What a task is: conversations that hand jobs to the engine and make records of the outcomes."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Protocol

from harness.cache.store import Cache
from harness.engine.jobs import Job
from harness.engine.loop import Finished
from harness.records import TurnRecord
from harness.templates.template import Template


@dataclass(frozen=True)
class Request:
    job: Job
    prompt: str
    most_tokens: int  # that the job can yield, for the progress bar


@dataclass(frozen=True)
class Workbench:
    """What a conversation may use while it runs."""

    new_cache: Callable[[], Cache]
    record: Callable[[TurnRecord], None]
    note: Callable[[str], None]


# Yields a request for each turn, and is sent that turn's outcome.
Script = Generator[Request, Finished, None]


class Task(Protocol):
    template: Template
    conversation_count: int
    turn_count: int

    def scripts(self, bench: Workbench) -> Iterator[Script]:
        """One for each conversation."""
