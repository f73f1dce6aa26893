"""What a run is to its provider: a `Driver`, and the turns that its prompts ask for. It needs no torch."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from harness.errors import InputError
from harness.prompts.templates.selection import require_carried
from harness.prompts.templates.template import Template
from harness.reasoning import TAG, ResponseParts
from harness.records import (
    UNMEASURED,
    DrawKind,
    FinishReason,
    Measures,
    Message,
    Prompt,
    ServerReport,
    TokenColumns,
    TurnKey,
    TurnRecord,
)
from harness.schema import replaced
from harness.settings import SamplingSettings
from harness.settings.spec import RunSpec

# Enough for a tag at the very end of a message, and too few for one that the message talks about.
_TAG_CHARACTERS = 12
_NO_REPORT = ServerReport(model=None, fingerprint=None, context_tokens=None, response_tokens=None)


@dataclass(frozen=True)
class TurnRequest:
    conversation: int
    prompt: Prompt
    turn: int
    sample: int
    is_last: bool  # of its conversation

    @property
    def message(self) -> Message:
        return self.prompt.turns[self.turn]

    @property
    def key(self) -> TurnKey:
        return TurnKey(self.prompt.id, self.turn, self.sample)

    def recorder(self, sampling: SamplingSettings) -> partial[TurnRecord]:
        """A constructor of `TurnRecord` that lacks only the fields which depend on the answer."""
        prompt = self.prompt
        return partial(
            TurnRecord,
            conversation=self.conversation,
            prompt_id=prompt.id,
            turn=self.turn,
            sample_index=self.sample,
            category=prompt.category,
            prompt=self.message.whole,
            meta=dict(prompt.meta),
            numeric_id=prompt.numeric_id,
            references=prompt.references[self.turn] if prompt.references else (),
            temperature=float(sampling.temperature),
            answer_prefix=self.message.answer_prefix,
            context_end=self.message.context_end,
        )

    def text_record(
        self,
        sampling: SamplingSettings,
        response: str,
        finish_reason: FinishReason,
        measures: Measures = UNMEASURED,
        parts: ResponseParts | None = None,
        report: ServerReport = _NO_REPORT,
    ) -> TurnRecord:
        """Records an answer whose token ids are not known."""
        return self.recorder(sampling)(
            response=response,
            response_ids=[],
            finish_reason=finish_reason,
            kept_tokens=0,
            added_ids=[],
            dropped_turns=0,
            past_context=False,
            shared_batch=False,
            measures=measures,
            tokens=TokenColumns.of([]),
            parsed=parts,
            served=report,
        )


class Conversations:
    """A run's conversations: one for each sample of each group of prompts."""

    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template) -> None:
        if template.name == "raw":
            prompts = list(map(_with_spaced_examples, prompts))
        is_continuous = spec.prompts.conversation == "continuous"
        self.groups = [prompts] if is_continuous else [[prompt] for prompt in prompts]
        self._samples = spec.sampling.samples
        self.count = len(self.groups) * self._samples
        self.turn_count = sum(len(prompt.turns) for prompt in prompts) * self._samples
        _require_systems_and_histories(spec, prompts, template, is_continuous)

    def requests(self, conversation: int) -> list[TurnRequest]:
        group, sample = divmod(conversation, self._samples)
        turns = [(prompt, turn) for prompt in self.groups[group] for turn in range(len(prompt.turns))]
        return [
            TurnRequest(conversation, prompt, turn, sample, is_last=number == len(turns))
            for number, (prompt, turn) in enumerate(turns, start=1)
        ]

    def before_any_gap(self, turns: Iterable[TurnRecord]) -> list[TurnRecord]:
        """Drops the turns that follow a lost one in their conversation, since they have to be answered after it."""
        kept = []
        for conversation, group in itertools.groupby(turns, key=lambda turn: turn.conversation):
            saved = list(group)
            keys = {turn.key for turn in saved}
            planned = [request.key for request in self.requests(conversation)] if conversation < self.count else []
            after_gap = set(itertools.dropwhile(keys.__contains__, planned))
            kept += [turn for turn in saved if turn.key not in after_gap]
        return kept


class Driver:
    """Takes one run from its prompts to its turns. A subclass refuses, as it is made, whatever cannot work.

    As it stands, it describes a model that runs elsewhere, and of which nothing is known.
    """

    device = "server"
    dtype: str | None = None
    trained_context: int | None = None
    draws: DrawKind = "server"
    shares_batches = False  # with the other runs that differ from it only in sampling, or that share its prefill
    takes_turns = False  # with the sweep's other such runs, a trial at a time, and with nothing beside them

    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template) -> None:
        self.spec = spec
        self.prompts = prompts
        self.template = template

    @cached_property
    def conversations(self) -> Conversations:
        return Conversations(self.spec, self.prompts, self.template)

    @property
    def conversation_count(self) -> int:
        return self.conversations.count

    @property
    def turn_count(self) -> int:
        return self.conversations.turn_count

    @property
    def parts(self) -> Sequence[Sequence[int]]:
        """Its conversations in the order in which they start, in the lots that a worker claims at once."""
        return [range(self.conversation_count)]

    def turns_in(self, conversation: int) -> int:
        return len(self.conversations.requests(conversation))

    def resumable(self, journalled: list[TurnRecord]) -> list[TurnRecord]:
        """The journalled turns that the run can go on from."""
        return self.conversations.before_any_gap(journalled)

    def asked_again(self, turn: TurnRecord, earlier: Sequence[TurnRecord]) -> tuple[str, list[int]]:
        """The text and the tokens that a saved turn would begin with today, after its conversation's `earlier` ones."""
        requests = self.conversations.requests(turn.conversation) if turn.conversation < self.conversation_count else ()
        return next((request.message.whole for request in requests if request.key == turn.key), ""), []

    def most_tokens(self) -> tuple[int, int]:
        """The tokens that it journals: of its distinct prompts, and at most of all its answers."""
        sampling = self.spec.sampling
        limit = sampling.max_new_tokens or sampling.max_length or 0
        return 0, sampling.samples * sum(
            (prompt.max_new_tokens or limit) * len(prompt.turns) for prompt in self.prompts
        )

    def hardware(self) -> dict[str, Any]:
        return {}

    def gpu_places(self) -> int | None:
        """How many copies of the model this machine's GPUs hold, or None if it needs no GPU here."""
        return None

    def control_tokens(self) -> Iterable[str]:
        """The texts that the model is known to read as control tokens."""
        return ()

    def first_prompt(self) -> tuple[str, int | None]:
        """The first prompt as the model is given it, and its tokens if they can be counted."""
        return self.prompts[0].turns[0].whole, None


def sampling_for(sampling: SamplingSettings, prompt: Prompt) -> SamplingSettings:
    """Applies a prompt's category and its own limits to the run's sampling spec."""
    sampling = sampling.for_category(prompt.category)
    if prompt.max_new_tokens is not None:
        sampling = replaced(sampling, max_new_tokens=prompt.max_new_tokens)
    if prompt.ends_at_newline:
        sampling = replaced(sampling, min_new_tokens=max(1, sampling.min_new_tokens))
    return sampling


def answer_start(header: str, message: Message) -> str:
    """What the prompt holds of the assistant's turn. A think tag there opens the reasoning.

    `header` is what the template writes after the message. Without one, the message's own end takes its place.
    """
    last_line = message.whole.rstrip().rpartition("\n")[2]
    last_tag = next((tag for tag in TAG.findall(last_line) if last_line.endswith(tag)), "")
    return (header or max(last_line[-_TAG_CHARACTERS:], last_tag, key=len)) + message.answer_prefix


def _require_systems_and_histories(
    spec: RunSpec, prompts: Sequence[Prompt], template: Template, is_continuous: bool
) -> None:
    """Refuses a file's system messages and histories where they could not reach the model."""
    systems = {prompt.system for prompt in prompts} if spec.template.system is None else set()
    leave_out = "Leave the file's system messages out by template.system=''"
    if is_continuous and len(systems) > 1:
        raise InputError(f"The prompts' system messages differ, and one conversation has one. {leave_out}.")
    system = next(filter(None, systems), None)
    if system:
        require_carried(template, system, f"{leave_out},")
    recorded = next((prompt for prompt in prompts if prompt.history), None)
    # A file's histories often repeat one conversation's earlier turns, which would then be read many times.
    if recorded and is_continuous and spec.prompts.benchmark != "memory":
        raise InputError(f"The prompt {recorded.id} has a history of its own. Use separate conversations.")


def _with_spaced_examples(prompt: Prompt) -> Prompt:
    """Puts a space before each worked answer and a blank line after it, since the raw template adds neither."""
    if not prompt.shots:
        return prompt
    examples = []
    for asked, answer in prompt.history[: prompt.shots]:
        space = "" if asked.whole[-1:].isspace() or answer[:1].isspace() else " "
        examples.append((asked, f"{space}{answer}\n\n"))
    return replace(prompt, history=(*examples, *prompt.history[prompt.shots :]))
