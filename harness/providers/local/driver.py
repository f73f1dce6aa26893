"""What the runner asks of a task's driver, and what it lends to that driver's conversations."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from harness.cache import UNBOUNDED
from harness.cache.kv_cache import Cache
from harness.devices import describe_hardware, gpu_places
from harness.engine.backends.recompute import RecomputedCache
from harness.engine.beams import BeamSearch
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import default_draws, random_stream
from harness.engine.jobs import Generation, Job, Limit
from harness.engine.loop import Finished
from harness.engine.models.checkpoint import Checkpoint, PositionScheme
from harness.engine.sampling import Sampler
from harness.prompts.templates.template import Template
from harness.providers.local.cache_sizes import Extent
from harness.providers.local.dialogue import Decoding
from harness.records import DrawKind, Prompt, TurnRecord
from harness.runner.driver import Driver
from harness.runner.plan import PlannedRun
from harness.settings.spec import RunSpec
from harness.wording import Note

# The sampler's working space, in rows of logits.
_SAMPLER_COPIES = 12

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


class EngineDriver(Driver, ABC):
    """Makes one run's jobs for the engine. Each task names its subclass."""

    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template, checkpoint: Checkpoint) -> None:
        super().__init__(spec, prompts, template)
        self.checkpoint = checkpoint
        self.device = spec.model.device
        self.dtype = spec.model.dtype
        self.draws = default_draws(self.device)
        positions = PositionScheme.of(checkpoint.config)
        self.trained_context = positions.context if positions.context < UNBOUNDED else None
        self.context = positions.longest_stream(spec.cache.retention())
        # Streaming shows one answer at a time, and a trial times a known batch, so there `auto` means 1.
        self.shares_batches = spec.runner.batch_size == "auto" and not (spec.runner.stream or self.takes_turns)

    @cached_property
    def parts(self) -> Sequence[Sequence[int]]:
        size = self.spec.runner.batch_size
        if not isinstance(size, int):
            return self.by_prompt()
        # A worker that had less than a batch would time another size than was asked for.
        in_order = list(itertools.chain.from_iterable(self.by_prompt()))
        return [in_order[start : start + size] for start in range(0, len(in_order), size)]

    def by_prompt(self) -> Sequence[Sequence[int]]:
        """For each prompt, the conversations that open with it."""
        return [[number] for number in range(self.conversation_count)]

    @abstractmethod
    def first_context(self) -> list[int]:
        """The tokens that the model is fed first."""

    @cached_property
    @abstractmethod
    def extents(self) -> Sequence[Sequence[Extent]]:
        """Estimates the turns of each distinct conversation, with the longest answers. It errs on the long side."""

    def most_tokens(self) -> tuple[int, int]:
        turns = [turn for conversation in self.extents for turn in conversation]
        answers = sum(turn.length - turn.first for turn in turns) * self.conversation_count // len(self.extents)
        return sum(turn.prompt.stop - turn.prompt.start for turn in turns), answers

    def common_prefix(self) -> list[int]:
        """The tokens that most conversations begin with, such as a system prompt, for the prefix cache."""
        return []

    def logit_rows(self, chunk: int) -> int:
        """Estimates the rows of logits that one conversation holds in a step."""
        return self.spec.sampling.num_beams * _SAMPLER_COPIES

    def rehearsal(self, cache: Cache, ids: list[int], new_tokens: int, draws: DrawKind) -> Job:
        """Makes a short job of the kind that the run will have, to warm the model up."""
        sampling = self.spec.sampling.for_category(None)
        sampler = Sampler(sampling, (), ids, random_stream(0, "", 0, 0, draws))
        text = ResponseText(self.checkpoint.tokenizer, ())
        kind = BeamSearch if sampling.num_beams > 1 else Generation
        return kind(cache, ids, sampler, text, frozenset(), Limit(len(ids) + new_tokens, "length"))

    @abstractmethod
    def converse(self, index: int, hooks: RunHooks) -> Script:
        """Runs one conversation, from where its journal ends."""

    def asked_again(self, turn: TurnRecord, earlier: Sequence[TurnRecord]) -> tuple[str, list[int]]:
        new_cache = partial(RecomputedCache, self.spec.cache.retention())  # it needs no model
        hooks = RunHooks(new_cache, lambda turn: None, lambda note: None, {turn.conversation: earlier})
        request = (
            next(self.converse(turn.conversation, hooks), None) if turn.conversation < self.conversation_count else None
        )
        return (request.prompt, request.job.stream) if request else ("", [])

    def hardware(self) -> dict[str, Any]:
        return describe_hardware(self.device)

    def gpu_places(self) -> int | None:
        return None if self.device == "cpu" else gpu_places(self.device, self.spec.model.num_gpus)

    def control_tokens(self) -> Iterable[str]:
        return (token.content for token in self.checkpoint.tokenizer.added_tokens_decoder.values() if token.special)

    def first_prompt(self) -> tuple[str, int | None]:
        ids = self.first_context()
        return str(self.checkpoint.tokenizer.decode(ids, clean_up_tokenization_spaces=False)), len(ids)


def engine_driver(run: PlannedRun) -> EngineDriver:
    assert isinstance(run.driver, EngineDriver)
    return run.driver
