"""`task=generate`: a response to every turn of every prompt."""

import itertools
from collections.abc import Iterator, Sequence

from harness.cache import UNBOUNDED
from harness.engine.checkpoint import Checkpoint
from harness.engine.jobs import Generation, Limit
from harness.engine.positions import PositionScheme
from harness.engine.sampling import Sampler, random_stream
from harness.engine.text import ResponseText
from harness.errors import InputError
from harness.records import FinishReason, Message, Prompt, TurnRecord, first_difference
from harness.results.saved import Turn
from harness.runner.task import Request, Script, Task, Workbench
from harness.settings import Settings
from harness.templates.conversation import Context, Conversation
from harness.templates.encoding import Encoder
from harness.templates.template import Template

_RETRACED = ("kept_tokens", "added_ids", "response_ids", "response", "finish_reason")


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

    def scripts(self, bench: Workbench) -> Iterator[list[Script]]:
        if ordinary := sorted(set(self.template.stop_token_ids) - set(self._encoder.special_ids.values())):
            bench.note(
                f"Warning: the template {self.template.name} stops at token ids {ordinary}, which are not special "
                "tokens of this tokenizer. It was made for another model, and answers may end early."
            )
        samples = self._settings.sampling.samples
        for number, group in enumerate(self._groups):
            turns = sum(len(prompt.turns) for prompt in group)
            indices = range(number * samples, (number + 1) * samples)
            yield [self.converse(index, bench) for index in indices if len(bench.journalled.get(index, ())) < turns]

    def first_context(self) -> list[int]:
        return self._new_conversation().ask(self._groups[0][0].turns[0]).ids

    def common_opening(self) -> list[int]:
        if len(self._groups) == 1 and self._settings.template.history == "append":
            return []  # nothing would use it twice
        given = self._groups[0][0].turns[0].input  # Alpaca's preamble depends on it
        one, other = (self._new_conversation().ask(Message(text, given)).ids for text in ("Alpha", "zero"))
        return one[: first_difference(one, other)]

    def longest_stream(self) -> int:
        sampling = self._settings.sampling
        answer = sampling.max_new_tokens or sampling.max_length or 0
        conversations = ([turn.whole for prompt in group for turn in prompt.turns] for group in self._groups)
        # No token is shorter than a byte, which leaves room for what the template puts between turns.
        longest = max(sum(len(text.encode()) + answer for text in texts) for texts in conversations)
        context = UNBOUNDED if self._settings.runner.on_overflow == "continue" else self._longest
        return min(longest + len(self.first_context()), context, sampling.max_length or UNBOUNDED)

    def _new_conversation(self) -> Conversation:
        return Conversation(self.template, self._settings.template, self._encoder)

    def _rehearse_second_turn(self) -> None:
        """Brings out a template that cannot go on, before the first answers are paid for."""
        conversation = self._new_conversation()
        conversation.ask(Message("Hello"))
        conversation.record("Hello", self._encoder.plain("Hello"))
        conversation.ask(Message("Hello"))

    def converse(self, index: int, bench: Workbench) -> Script:
        """Journalled turns are taken from their tokens, without the model, and the rest are generated."""
        sampling, on_overflow = self._settings.sampling, self._settings.runner.on_overflow
        group, sample = divmod(index, sampling.samples)
        turns = [(prompt, turn) for prompt in self._groups[group] for turn in range(len(prompt.turns))]
        conversation, cache = self._new_conversation(), bench.new_cache()
        ended: FinishReason | None = None  # why the rest of the conversation cannot be answered
        fed_earlier = 0
        for (prompt, turn), stored in itertools.zip_longest(turns, bench.journalled.get(index, ())):
            message = prompt.turns[turn]
            context = conversation.ask(message, self._longest_context() if on_overflow == "truncate" else None)
            if not context.kept_tokens:
                cache, fed_earlier = bench.new_cache(), 0
            limit = Limit(0, ended) if ended else self._limit(len(context.ids))
            random = random_stream(self._settings.seed, prompt.id, turn, sample)
            sampler = (Sampler if stored else bench.new_sampler)(sampling, self._stops.token_ids, context.ids, random)
            text = ResponseText(self._tokenizer, self._stops.strings)
            job = Generation(cache, context.ids, sampler, text, self._stops.token_ids, limit)

            if stored:
                fed_earlier = _retrace(job, context, stored) or fed_earlier
            else:
                finished = yield Request(job, message.whole, limit.length - len(context.ids), fed_earlier)
                fed_earlier = 0

            assert job.finish_reason is not None
            kept_ids, unencoded = job.kept()
            cache.rewind(len(context.ids) + len(kept_ids))
            fed_earlier = min(fed_earlier, len(context.ids) + len(kept_ids))
            conversation.record(job.response, kept_ids, unencoded)
            if not stored:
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
                        shared_batch=bench.shared_batch,
                        measures=finished.measures,
                        tokens=finished.tokens,
                        meta=prompt.meta,
                    )
                )
                del finished
            self._note_surprises(job, conversation, bench)
            if job.finish_reason == "error" or (job.finish_reason == "overflow" and on_overflow == "stop"):
                ended = job.finish_reason
            # The generator would hold the old cache through the next turn's memory peak.
            del job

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


def _retrace(job: Generation, context: Context, stored: Turn) -> int:
    """Takes a job through a journalled turn. Gives the tokens that its cache held at the end, or 0 if it fed none."""
    fed = 0
    for token_id in [*stored["response_ids"], None]:
        if not job.finish_reason:
            fed = len(job.stream)
            job.accept(token_id)
    retraced = (context.kept_tokens, context.ids[context.kept_tokens :], job.response_ids, job.response)
    if (*retraced, job.finish_reason) != tuple(stored[name] for name in _RETRACED):
        raise InputError(
            f"The journal's turn {stored['turn']} of prompt {stored['prompt_id']} does not follow from the turns "
            "before it, so it was edited, or the template or tokenizer has changed. Run it into a new folder."
        )
    return fed
