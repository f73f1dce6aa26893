"""What the runner asks of a task's driver, and what it lends to that driver's conversations."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from harness.cache.kv_cache import Cache
from harness.engine.jobs import Job
from harness.engine.loop import Finished
from harness.providers.local.dialogue import Decoding
from harness.records import DrawKind, TurnRecord
from harness.runner.turns import TaskDriver
from harness.wording import Note

# Takes what a prompt belongs to, its text as the model sees it, and the number of earlier tokens that it follows.
ShowPrompt = Callable[[str, str, int], None]


@dataclass(frozen=True)
class Request:
    """One turn that a conversation hands to the scheduler."""

    job: Job
    prompt: str
    most_tokens: int  # that the job can yield, for the progress bar
    fed_earlier: int = 0  # tokens of its stream that the cache held in the process that journalled the turns before
    shares_context: bool = False  # other prompts ask about the same context


@dataclass(frozen=True)
class RunHooks:
    """What a conversation may use while it runs."""

    new_cache: Callable[[], Cache]
    record: Callable[[TurnRecord], None]
    note: Note
    # The turns that are done already, by conversation. Each conversation goes on after its own.
    journalled: Mapping[int, Sequence[TurnRecord]] = field(default_factory=dict)
    shared_batch: bool = False
    decoding: Decoding = field(default_factory=Decoding)
    show_prompt: ShowPrompt | None = None
    draws: DrawKind = "host"


# One conversation. It yields a request for each turn, and is sent that turn's outcome.
Script = Generator[Request, Finished, None]


class Driver(TaskDriver, Protocol):
    """Runs one task for one run, on the engine.

    It is built from a run's settings, checkpoint, prompts and template, and refuses there what cannot work.
    """

    def scripts(self, hooks: RunHooks) -> Iterator[list[Script]]:
        """Yields, for each prompt, the unfinished conversations that open with it."""

    def first_context(self) -> list[int]:
        """Gives the tokens that the model is fed first."""

    def common_prefix(self) -> list[int]:
        """Gives the tokens that most conversations begin with, such as a system prompt, for the prefix cache."""

    def longest_stream(self) -> int:
        """Estimates the longest conversation in tokens. It errs on the long side."""
