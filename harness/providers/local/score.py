"""Drives `task=score`: the loss of each token of a text, under the run's cache."""

from collections.abc import Sequence
from functools import cached_property

from harness.cache.kv_cache import Cache, kept_ranges
from harness.engine.jobs import Job, Scoring
from harness.engine.models.checkpoint import Checkpoint
from harness.errors import InputError
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.template import Template
from harness.providers.local.cache_sizes import Extent
from harness.providers.local.driver import EngineDriver, Request, RunHooks, Script
from harness.providers.local.lengths import message_tokens
from harness.records import DrawKind, FinishReason, Message, Prompt, PromptSpan, TokenColumns, TurnRecord
from harness.settings import RunSpec
from harness.tasks.score import Score

_MOST_TOKEN_CHARACTERS = 8


class ScoreDriver(EngineDriver):
    """Each turn of each prompt is a text of its own."""

    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template, checkpoint: Checkpoint) -> None:
        super().__init__(spec, prompts, template, checkpoint)
        assert isinstance(spec.task, Score)
        self._task = spec.task
        self._encoder = Encoder(checkpoint.tokenizer)
        self._texts = [(prompt, turn) for prompt in prompts for turn in range(len(prompt.turns))]
        for prompt, turn in self._texts:
            self._require_scorable(prompt.id, prompt.turns[turn].whole)

    @property
    def conversation_count(self) -> int:
        return len(self._texts)

    @property
    def turn_count(self) -> int:
        return len(self._texts)

    def resumable(self, journalled: list[TurnRecord]) -> list[TurnRecord]:
        return journalled

    def turns_in(self, conversation: int) -> int:
        return 1

    def first_context(self) -> list[int]:
        first = self._texts[0][0]
        ids = self._encoder.first_tokens(first.turns[0].whole, self._task.max_tokens)
        self.checkpoint.require_known(ids, f"The text {first.id}")
        return ids

    def logit_rows(self, chunk: int) -> int:
        return chunk

    def rehearsal(self, cache: Cache, ids: list[int], new_tokens: int, draws: DrawKind) -> Job:
        return Scoring(cache, ids, "eos")

    @cached_property
    def extents(self) -> list[list[Extent]]:
        stops = self.spec.runner.on_overflow == "stop"
        most = min(self._task.max_tokens, self.context) if stops else self._task.max_tokens
        texts = [prompt.turns[turn].whole for prompt, turn in self._texts]
        # Only the start of a longer text is scored, so it needs no counting.
        short = [Message(text) for text in texts if len(text) < _MOST_TOKEN_CHARACTERS * most]
        tokens = message_tokens(self.checkpoint.tokenizer, short)
        lengths = (min(tokens[Message(text)].rest + 1, most) if Message(text) in tokens else most for text in texts)
        return [[Extent(PromptSpan(0, length), min(self._task.score_from, length), length, 0)] for length in lengths]

    def _require_scorable(self, prompt_id: str, text: str) -> None:
        first = self._task.score_from
        end = len(self._encoder.first_tokens(text, first + 1))
        if end < 2:
            raise InputError(f"The text {prompt_id} is a single token, and scoring starts at the second.")
        if self.spec.runner.on_overflow == "stop":
            end = min(end, self.context)
        if first >= end:
            raise InputError(f"task.score_from={first} leaves nothing of {prompt_id}, which ends at {end}.")

    def converse(self, index: int, hooks: RunHooks) -> Script:
        prompt, turn = self._texts[index]
        text = prompt.turns[turn].whole
        first = self._task.score_from
        ids, reason = self._cut(self._encoder.first_tokens(text, self._task.max_tokens + 1), prompt.id, hooks)
        self.checkpoint.require_known(ids, f"The text {prompt.id}")
        if reason != "eos":
            text = self._encoder.as_text(ids)
        if hooks.show_prompt:
            hooks.show_prompt(f"Text {prompt.id}, turn {turn}", self._encoder.as_text(ids), 0)
        finished = yield Request(Scoring(hooks.new_cache(), ids, reason, first), text, len(ids) - first)
        hooks.record(
            TurnRecord(
                conversation=index,
                prompt_id=prompt.id,
                turn=turn,
                sample_index=0,
                category=prompt.category,
                prompt=text,
                response="",
                response_ids=[],
                finish_reason=reason,
                kept_tokens=0,
                added_ids=ids,
                dropped_turns=0,
                past_context=len(ids) > self.context,
                shared_batch=hooks.shared_batch,
                measures=finished.measures,
                tokens=TokenColumns.of(finished.tokens),
                meta=dict(prompt.meta),
                held=kept_ranges(finished.job.cache),
            )
        )

    def _cut(self, ids: list[int], prompt_id: str, hooks: RunHooks) -> tuple[list[int], FinishReason]:
        most = self._task.max_tokens
        if min(len(ids), most) > self.context and self.spec.runner.on_overflow == "stop":
            hooks.note(
                f"Warning: with cache={self.spec.cache.name}, scoring stops at the model's context of "
                f"{self.context} tokens and is recorded as overflow. The choices: runner.on_overflow=continue, "
                "or a cache that renumbers, with a budget inside the context: "
                "recompute, or sink or window under cache.schedule=every_token."
            )
            return ids[: self.context], "overflow"
        if len(ids) > most:
            hooks.note(f"The text {prompt_id} is longer than task.max_tokens={most}, and is cut there.")
            return ids[:most], "length"
        return ids, "eos"
