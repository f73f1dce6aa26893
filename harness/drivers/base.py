"""What a task is: conversations that hand jobs to the engine and make records of the outcomes."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from harness.cache.kv_cache import Cache
from harness.drivers.dialogue import Choosers
from harness.engine.draws import DrawKind
from harness.engine.jobs import Job
from harness.engine.loop import Finished
from harness.records import TurnRecord
from harness.runner.observer import ShowPrompt
from harness.store.saved_run import Turn
from harness.templates.template import Template


@dataclass(frozen=True)
class Request:
    job: Job
    prompt: str
    most_tokens: int  # that the job can yield, for the progress bar
    fed_earlier: int = 0  # tokens of its stream that the cache held in the process that journalled the turns before


@dataclass(frozen=True)
class Workbench:
    """What a conversation may use while it runs."""

    new_cache: Callable[[], Cache]
    record: Callable[[TurnRecord], None]
    note: Callable[[str], None]
    journalled: Mapping[int, Sequence[Turn]] = field(default_factory=dict)  # by conversation; it goes on after these
    shared_batch: bool = False
    choosers: Choosers = field(default_factory=Choosers)
    show_prompt: ShowPrompt | None = None
    draws: DrawKind = "host"


# Yields a request for each turn, and is sent that turn's outcome.
Script = Generator[Request, Finished, None]


class Task(Protocol):
    template: Template
    conversation_count: int
    turn_count: int

    def scripts(self, bench: Workbench) -> Iterator[list[Script]]:
        """For each prompt, the unfinished conversations that open with it."""

    def first_context(self) -> list[int]:
        """What the model is fed first."""

    def common_opening(self) -> list[int]:
        """Tokens that conversations are likely to begin with whatever their prompt, such as a system prompt."""

    def longest_stream(self) -> int:
        """An estimate that errs on the long side."""
