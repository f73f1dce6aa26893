"""One conversation with its cache, and the rules of a turn. Runs and chats both go through it."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from harness.cache import UNBOUNDED
from harness.cache.kv_cache import Cache
from harness.engine.beams import BeamSearch
from harness.engine.detokenizer import ReasoningFormat, ResponseText
from harness.engine.draws import RandomStream
from harness.engine.jobs import Generation, Limit
from harness.engine.models.checkpoint import Checkpoint, PositionScheme
from harness.engine.sampling import Processors, Sampler
from harness.errors import InputError
from harness.prompts.templates.conversation import Context, Conversation, cut_middle
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.template import PLAIN_TEMPLATES, History, Template
from harness.reasoning import USUAL_TAGS
from harness.records import FinishReason, Message, Prompt, PromptSpan
from harness.runner.driver import answer_start, sampling_for
from harness.schema import replaced
from harness.settings import RunSpec, SamplingSettings


@dataclass(frozen=True)
class Decoding:
    """The classes that pick an answer's tokens. Verification replaces them by ones that replay saved tokens."""

    sampler: Callable[..., Sampler] = Sampler
    search: Callable[..., Generation] = BeamSearch


class TurnRules:
    """What the settings, model and template make of a turn: its stops and its limits."""

    def __init__(self, spec: RunSpec, checkpoint: Checkpoint, template: Template, encoder: Encoder) -> None:
        self.spec = spec
        self.checkpoint = checkpoint
        self.template = template
        self.encoder = encoder
        self._reasoning = ReasoningFormat(checkpoint.tokenizer, encoder.special_ids, template.reasoning_tags)
        self._header = template.header()
        self.stops = encoder.stops(
            template, spec.sampling.stop, checkpoint.end_token_ids, self._reasoning.closes_reasoning
        )
        self.longest = PositionScheme.of(checkpoint.config).longest_stream(spec.cache.retention())
        require_usable_sampling(spec.sampling, checkpoint)

    def new_conversation(self, history: History = (), system: str | None = None) -> Conversation:
        """Starts a conversation. `system` is a prompt's own, which template.system replaces."""
        settings = self.spec.template
        if system and settings.system is None:
            settings = replaced(settings, system=system)
        return Conversation(self.template, settings, self.encoder, history)

    def for_prompt(self, prompt: Prompt) -> Self:
        sampling = sampling_for(self.spec.sampling, prompt)
        other = copy.copy(self._untemplated if prompt.is_untemplated else self)
        other.spec = replaced(self.spec, sampling=sampling)
        if prompt.ends_at_newline:
            other.stops = replace(other.stops, token_ids=other.stops.token_ids | {self.encoder.plain("\n")[-1]})
        return other

    @cached_property
    def _untemplated(self) -> Self:
        return type(self)(self.spec, self.checkpoint, PLAIN_TEMPLATES["raw"], self.encoder)

    def response_text(self, message: Message, in_mid_text: bool) -> ResponseText:
        reader = self._reasoning.reader(answer_start(self._header, message))
        return ResponseText(self.checkpoint.tokenizer, self.stops.strings, reader, in_mid_text)

    def counted(self, context: list[int]) -> list[int]:
        """The tokens that the penalty and `max_length` count besides the answer.

        As in generate(), an encoder's input is not among them.
        """
        start_id = self.checkpoint.decoder_start_id
        return context if start_id is None else [start_id]

    def longest_context(self) -> int | None:
        """Under `truncate`, the longest context that leaves room for the longest answer."""
        sampling = self.spec.sampling
        if self.spec.runner.on_overflow != "truncate":
            return None
        if self.checkpoint.is_encoder_decoder:
            return self.longest
        if (sampling.max_length or UNBOUNDED) <= self.longest:
            return None  # max_length ends every answer in time
        return self.longest - (sampling.max_new_tokens or 1)

    def longest_prompt(self) -> int:
        """The context that cut_middle leaves. It is the same under every cache, so that they compare."""
        trained = PositionScheme.of(self.checkpoint.config).context
        answer = 0 if self.checkpoint.is_encoder_decoder else self.spec.sampling.max_new_tokens or 1
        return min(trained - answer, self.spec.runner.cut_to or UNBOUNDED)

    def limit(self, context: list[int]) -> Limit:
        sampling = self.spec.sampling
        counted = len(self.counted(context))
        wanted = min(sampling.max_new_tokens or UNBOUNDED, (sampling.max_length or UNBOUNDED) - counted)
        room = self.longest - counted if len(context) <= self.longest else self.longest - len(context)
        if wanted > room and self.spec.runner.on_overflow != "continue":
            return Limit(len(context) + room, "overflow")
        return Limit(len(context) + wanted, "length")

    def is_past_context(self, job: Generation) -> bool:
        counted = job.context_tokens if self.checkpoint.decoder_start_id is None else 1
        positions = max(job.context_tokens, counted + len(job.response_ids))
        return bool(job.response_ids) and positions > self.longest

    def overflow_choices(self) -> str:
        truncates = self.spec.runner.on_overflow == "truncate"
        shorter = "a shorter prompt or answer"
        if self.checkpoint.is_encoder_decoder:
            choices = shorter if truncates else f"{shorter}, or runner.on_overflow=truncate"
            return f"The choices: {choices}."
        choices = shorter if truncates else "runner.on_overflow=truncate, cut_middle or continue"
        if self.spec.cache.retention().schedule != "every_token":  # no cache can renumber under another
            return f"The choices: {choices}."
        return (
            f"The choices: {choices}, or a cache that renumbers, with a budget inside the context: "
            "recompute, or sink or window under cache.schedule=every_token."
        )

    def foreign_stop_tokens(self) -> str | None:
        """A warning if the template stops at token ids that were meant for another tokenizer."""
        ordinary = sorted(set(self.template.stop_token_ids) - set(self.encoder.special_ids.values()))
        if not ordinary:
            return None
        return (
            f"Warning: the template {self.template.name} stops at token ids {ordinary}, which are not special "
            "tokens of this tokenizer. It was made for another model, and answers may end early."
        )


def require_usable_sampling(sampling: SamplingSettings, checkpoint: Checkpoint) -> None:
    """Refuses the sampling settings that would otherwise fail, or do nothing, once the model has loaded."""
    Processors(sampling.processors)
    vocabulary = checkpoint.vocabulary
    if max(sampling.suppress_tokens, default=0) >= vocabulary:
        raise InputError(
            f"sampling.suppress_tokens has {max(sampling.suppress_tokens)}, and the token ids of "
            f"{checkpoint.settings.name} end at {vocabulary - 1}."
        )


class Dialogue:
    """One conversation with its cache. Call `ask`, `answer` and `close` for each turn."""

    def __init__(self, conversation: Conversation, new_cache: Callable[[], Cache]) -> None:
        self.conversation = conversation
        self._new_cache = new_cache
        self.cache: Cache | None = None  # between turns; without one, the next turn feeds the whole stream
        self.prompts: tuple[PromptSpan, ...] = ()
        self.cut_tokens = 0  # of the last message
        self._asked = Message("")
        self._shared_text: str | None = None  # the context of the last message that began a prompt, if it has one

    def copy(self, new_cache: Callable[[], Cache]) -> Self:
        """Copies the conversation. The copy shares the cache, if there is one."""
        other = copy.copy(self)
        other.conversation = self.conversation.copy()
        other._new_cache = new_cache
        return other

    def ask(self, message: Message, rules: TurnRules, named: str = "The message", follows_up: bool = False) -> Context:
        """A message that `follows_up` is a later turn of one prompt, and asks about the context of its first."""
        self.cut_tokens = 0
        if rules.spec.runner.on_overflow == "cut_middle":
            message, self.cut_tokens = cut_middle(message, self.conversation, rules.encoder, rules.longest_prompt())
        self._asked = message
        context = self.conversation.ask(message, rules.longest_context())
        rules.checkpoint.require_known(context.ids[context.kept_tokens :], f"{named}, in its template,")
        if message.context_end is not None or not follows_up:
            self._shared_text = None if message.context_end is None else message.text[: message.context_end]
        elif self._shared_text is not None:
            context = replace(context, question_start=self._shared_end(self._shared_text, context, rules.encoder))
        if not context.kept_tokens:
            self.cache = None
            self.prompts = ()
        self.prompts += (self.conversation.span_of(context),)
        return context

    def _shared_end(self, shared_text: str, context: Context, encoder: Encoder) -> int | None:
        """Finds where the first turn's context ends, so that before_question compresses there and nowhere later."""
        if context.kept_tokens:
            return self.prompts[-1].question_start
        # The stream was rendered anew, and its tokens may have moved. Truncation may have dropped the context.
        shown = encoder.as_text(encoder.plain(shared_text)).lstrip()
        before, found, _ = encoder.as_text(context.ids).partition(shown or "\0")
        if not found:
            return None
        lengths = range(len(context.ids))
        return bisect_left(lengths, True, key=lambda end: encoder.as_text(context.ids[:end]).startswith(before + found))

    def answer(
        self,
        context: Context,
        rules: TurnRules,
        random: RandomStream,
        decoding: Decoding,
        ended: FinishReason | None = None,
    ) -> Generation:
        """Makes the job that answers, and hands it the cache. `ended` is why an earlier turn left no way to answer."""
        cache = self.cache or self._new_cache()
        self.cache = None
        cache.prompts = self.prompts
        sampling = rules.spec.sampling
        stops = rules.stops
        searches = sampling.num_beams > 1
        new_sampler = Sampler if searches else decoding.sampler
        new_job = decoding.search if searches else Generation
        sampler = new_sampler(sampling, stops.token_ids, rules.counted(context.ids), random)
        sampler.first_id = rules.checkpoint.forced_first_id
        text = rules.response_text(self._asked, self.conversation.answers_in_mid_text)
        limit = Limit(0, ended) if ended else rules.limit(context.ids)
        return new_job(cache, context.ids, sampler, text, stops.token_ids, limit)

    def close(self, job: Generation) -> None:
        """Keeps the answer as far as it has been reported."""
        kept_ids, unencoded = job.kept()
        if job.cache_follows_stream:
            self.cache = job.cache
            self.cache.rewind(job.context_tokens + len(kept_ids))
        # A template can find reasoning between tags by itself, and not where special tokens marked it.
        shows_tags = USUAL_TAGS.opening.search(job.response) or USUAL_TAGS.closing.search(job.response)
        final = None if shows_tags or job.parts is None else job.parts.final_response
        self.conversation.record(job.response, kept_ids, unencoded, final)

    def surprises(self, job: Generation, rules: TurnRules) -> Iterator[str]:
        """Yields the warnings about a turn, other than that of an overflow."""
        if self.conversation.rewrites_history:
            yield (
                f"The template {rules.template.name} would rewrite earlier turns (if only their spacing), "
                "but the stream keeps them as they were. template.history=render follows the template instead."
            )
        if self.conversation.lost_characters:
            yield (
                f"Warning: the tokenizer of {rules.spec.model.name} has no tokens for some characters of a prompt, "
                f"and the model sees {rules.checkpoint.tokenizer.unk_token} in their place."
            )
        if job.cache.has_flat_pyramid:
            yield (
                "Warning: all layers of the pyramid got the same budget for some prompts, since "
                "the last layer's share was below what the method always keeps, such as its window or sinks. "
                "For a pyramid, keep more tokens or make that part smaller."
            )
        if job.finish_reason == "length" and not job.response_ids:
            yield (
                f"Warning: a context already reaches sampling.max_length={rules.spec.sampling.max_length}, "
                "which counts the whole stream, so its answer is empty."
            )
