"""`task=generate`: a response to every turn of every prompt."""

from collections.abc import Iterator, Sequence

from harness.cache import UNBOUNDED
from harness.engine.checkpoint import Checkpoint
from harness.engine.jobs import Generation, Limit
from harness.engine.positions import PositionScheme
from harness.engine.sampling import Sampler, random_stream
from harness.engine.text import ResponseText
from harness.records import FinishReason, Message, Prompt, TurnRecord
from harness.runner.task import Request, Script, Task, Workbench
from harness.settings import Settings
from harness.templates.conversation import Conversation
from harness.templates.encoding import Encoder
from harness.templates.template import Template


class GenerateTask(Task):
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, prompts: Sequence[Prompt], template: Template
    ) -> None:
        self._settings, self._tokenizer, self.template = settings, checkpoint.tokenizer, template
        self._encoder = Encoder(checkpoint.tokenizer)
        self._stops = self._encoder.stops(template, settings.sampling.stop, checkpoint.end_token_ids)
        self._longest = PositionScheme.of(checkpoint.config).longest_stream(settings.cache.retention())
        continuous = settings.prompts.conversation == "continuous"
        self._groups = [prompts] if continuous else [[prompt] for prompt in prompts]
        self.conversation_count = len(self._groups) * settings.sampling.samples
        self.turn_count = sum(len(prompt.turns) for prompt in prompts) * settings.sampling.samples
        if self.turn_count > self.conversation_count:
            self._rehearse_second_turn()

    def scripts(self, bench: Workbench) -> Iterator[Script]:
        if ordinary := sorted(set(self.template.stop_token_ids) - set(self._encoder.special_ids.values())):
            bench.note(
                f"Warning: the template {self.template.name} stops at token ids {ordinary}, which are not special "
                "tokens of this tokenizer. It was made for another model, and answers may end early."
            )
        samples = range(self._settings.sampling.samples)
        conversations = ((group, sample) for group in self._groups for sample in samples)
        for index, (group, sample) in enumerate(conversations):
            yield self._converse(index, group, sample, bench)

    def _rehearse_second_turn(self) -> None:
        """Brings out a template that cannot go on, before the first answers are paid for."""
        conversation = Conversation(self.template, self._settings.template, self._encoder)
        conversation.ask(Message("Hello"))
        conversation.record("Hello", self._encoder.plain("Hello"))
        conversation.ask(Message("Hello"))

    def _converse(self, index: int, prompts: Sequence[Prompt], sample: int, bench: Workbench) -> Script:
        sampling, on_overflow = self._settings.sampling, self._settings.runner.on_overflow
        conversation = Conversation(self.template, self._settings.template, self._encoder)
        cache = bench.new_cache()
        ended: FinishReason | None = None  # why the rest of the conversation cannot be answered
        for prompt, turn, message in ((p, turn, message) for p in prompts for turn, message in enumerate(p.turns)):
            context = conversation.ask(message, self._longest_context() if on_overflow == "truncate" else None)
            if not context.kept_tokens:
                cache = bench.new_cache()
            limit = Limit(0, ended) if ended else self._limit(len(context.ids))
            random = random_stream(self._settings.seed, prompt.id, turn, sample)
            sampler = Sampler(sampling, self._stops.token_ids, context.ids, random)
            text = ResponseText(self._tokenizer, self._stops.strings)
            job = Generation(cache, context.ids, sampler, text, self._stops.token_ids, limit)

            finished = yield Request(job, message.whole, limit.length - len(context.ids))

            assert job.finish_reason is not None
            kept_ids, unencoded = job.kept()
            cache.rewind(len(context.ids) + len(kept_ids))
            conversation.record(job.response, kept_ids, unencoded)
            bench.record(
                TurnRecord(
                    conversation=index,
                    prompt_id=prompt.id,
                    turn=turn,
                    sample_index=sample,
                    category=prompt.category,
                    prompt=message.whole,
                    response=job.response,
                    response_ids=job.response_ids,
                    finish_reason=job.finish_reason,
                    kept_tokens=context.kept_tokens,
                    added_ids=context.ids[context.kept_tokens :],
                    dropped_turns=conversation.dropped_turns,
                    past_context=bool(job.response_ids) and len(job.stream) > self._longest,
                    measures=finished.measures,
                    tokens=finished.tokens,
                    meta=prompt.meta,
                )
            )
            self._note_surprises(job, conversation, bench)
            if job.finish_reason == "error" or (job.finish_reason == "overflow" and on_overflow == "stop"):
                ended = job.finish_reason
            # The generator would hold the old cache through the next turn's memory peak.
            del job, finished

    def _longest_context(self) -> int:
        """The longest context that leaves room for the longest answer."""
        sampling = self._settings.sampling
        if (sampling.max_length or UNBOUNDED) <= self._longest:
            return UNBOUNDED  # max_length ends every answer in time
        return self._longest - (sampling.max_new_tokens or 1)

    def _limit(self, context_tokens: int) -> Limit:
        sampling = self._settings.sampling
        length = min(context_tokens + (sampling.max_new_tokens or UNBOUNDED), sampling.max_length or UNBOUNDED)
        if length > self._longest and self._settings.runner.on_overflow != "continue":
            return Limit(self._longest, "overflow")
        return Limit(length, "length")

    def _note_surprises(self, job: Generation, conversation: Conversation, bench: Workbench) -> None:
        if conversation.rewrites_history:
            bench.note(
                f"The template {self.template.name} would rewrite earlier turns (if only their spacing), "
                "but the stream keeps them as they were. template.history=render follows the template instead."
            )
        if job.finish_reason == "overflow":
            truncates = self._settings.runner.on_overflow == "truncate"
            bench.note(
                f"Warning: with cache={self._settings.cache.name}, a conversation passes the model's context of "
                f"{self._longest} tokens and is recorded as overflow. The choices: "
                f"{'a shorter prompt or answer' if truncates else 'runner.on_overflow=truncate or continue'}, "
                "or a cache that renumbers (sink, window, recompute) with a budget inside the context."
            )
        elif job.finish_reason == "length" and not job.response_ids:
            bench.note(
                f"Warning: a context already reaches sampling.max_length={self._settings.sampling.max_length}, "
                "which counts the whole stream, so its answer is empty."
            )
