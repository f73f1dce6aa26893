"""The usual driver on the engine: a response to every turn of every prompt."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from harness.cache.kv_cache import Cache, kept_ranges
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation
from harness.engine.models.checkpoint import Checkpoint
from harness.errors import InputError
from harness.prompts.templates.conversation import Context
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.template import Template
from harness.providers.local.cache_sizes import Extent
from harness.providers.local.dialogue import Decoding, Dialogue, TurnRules
from harness.providers.local.driver import EngineDriver, Request, RunHooks, Script
from harness.providers.local.lengths import conversation_extents
from harness.providers.local.sizing import sized
from harness.records import FinishReason, Message, Prompt, TokenColumns, TurnRecord, first_difference
from harness.settings import RunSpec
from harness.store.migration import is_saved_response


class GenerateDriver(EngineDriver):
    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template, checkpoint: Checkpoint) -> None:
        self._encoder = Encoder(checkpoint.tokenizer, checkpoint.is_encoder_decoder)
        self._rules = TurnRules(spec, checkpoint, template, self._encoder)
        prompts = [spec.task.fit(prompt, lambda text: len(self._encoder.continuation(text))) for prompt in prompts]
        super().__init__(spec, sized(prompts, self._rules), template, checkpoint)
        self._groups = self.conversations.groups
        # The questions on one context run one after another, so that the prefix cache encodes it once.
        self._by_context: dict[object, list[int]] = defaultdict(list)
        for number, group in enumerate(self._groups):
            self._by_context[_context_of(group[0]) or number].append(number)
        self._rehearse_history()
        if self.turn_count > self.conversation_count:
            self._rehearse_second_turn()

    def by_prompt(self) -> Sequence[Sequence[int]]:
        samples = self.spec.sampling.samples
        numbers = itertools.chain.from_iterable(self._by_context.values())
        return [range(number * samples, (number + 1) * samples) for number in numbers]

    def first_context(self) -> list[int]:
        first = self._groups[0][0]
        dialogue = self._dialogue(first, _no_cache)
        return dialogue.ask(first.turns[0], self._rules.for_prompt(first), f"The prompt {first.id}").ids

    def _dialogue(self, first: Prompt, new_cache: Callable[[], Cache]) -> Dialogue:
        return Dialogue(self._rules.for_prompt(first).new_conversation(first.history, first.system), new_cache)

    def common_prefix(self) -> list[int]:
        if len(self._groups) == 1 and self.spec.template.history == "append":
            return []  # nothing would use it twice
        first = self._groups[0][0]
        # Two unlike messages share only the prefix. They keep the `input`, since Alpaca's preamble depends on it.
        probes = (Message(text, first.turns[0].input) for text in ("Alpha", "zero"))
        examples = first.history[: first.shots]
        one, other = (self._rules.new_conversation(examples, first.system).ask(probe).ids for probe in probes)
        return one[: first_difference(one, other)]

    @cached_property
    def extents(self) -> list[list[Extent]]:
        return conversation_extents(self._groups, self._rules)

    def _rehearse_history(self) -> None:
        recorded = next((prompt for group in self._groups for prompt in group if prompt.history), None)
        if recorded:
            self._rules.new_conversation(recorded.history, recorded.system).ask(recorded.turns[0])

    def _rehearse_second_turn(self) -> None:
        """Brings out a template that cannot go on, before the first answers are paid for."""
        conversation = self._rules.new_conversation()
        conversation.ask(Message("Hello"))
        conversation.record("Hello", self._encoder.plain("Hello"))
        conversation.ask(Message("Hello"))

    def converse(self, index: int, hooks: RunHooks) -> Script:
        """Runs one conversation.

        Journalled turns are taken from their tokens, without the model, and the rest are generated.
        """
        warning = self._rules.foreign_stop_tokens()
        if warning:
            hooks.note(warning)
        on_overflow = self.spec.runner.on_overflow
        requests = self.conversations.requests(index)
        first = requests[0].prompt
        dialogue = self._dialogue(first, hooks.new_cache)
        shares_context = _context_of(first) is not None and len(self._by_context[_context_of(first)]) > 1
        ended: FinishReason | None = None  # why the rest of the conversation cannot be answered
        fed_earlier = 0
        removed_share: float | None = None  # by the latest compression
        for request, stored in itertools.zip_longest(requests, hooks.journalled.get(index, ())):
            prompt = request.prompt
            message = request.message
            rules = self._rules.for_prompt(prompt)
            if prompt is not first and request.turn == 0:
                dialogue.conversation.insert(prompt.history)
            context = dialogue.ask(message, rules, f"The prompt {prompt.id}", follows_up=request.turn > 0)
            fed_earlier = min(fed_earlier, context.kept_tokens)
            random = random_stream(self.spec.seed, prompt.id, request.turn, request.sample, hooks.draws)
            job = dialogue.answer(context, rules, random, Decoding() if stored else hooks.decoding, ended)

            if stored:
                fed_earlier = _retrace(job, context, stored) or fed_earlier
                measures = stored.measures
            else:
                if hooks.show_prompt and not job.finish_reason:
                    added = self._encoder.as_text(context.ids[context.kept_tokens :])
                    hooks.show_prompt(f"Prompt {prompt.id}, turn {request.turn}", added, context.kept_tokens)
                finished = yield Request(
                    job, message.whole, job.limit.length - len(context.ids), fed_earlier, shares_context
                )
                fed_earlier = 0
                measures = finished.measures

            span = dialogue.prompts[-1]
            if span.compressed_at(job.cache.retention.schedule) <= span.start and measures.removed_share is not None:
                # An earlier turn compressed the context. The questions and answers since would dilute its share.
                measures = replace(measures, removed_share=removed_share)
            removed_share = measures.removed_share

            assert job.finish_reason is not None
            is_last = request.is_last or job.finish_reason in ("overflow", "error")
            held = kept_ranges(job.cache) if is_last and not stored else ()
            dialogue.close(job)
            if not stored:
                hooks.record(
                    request.recorder(rules.spec.sampling)(
                        response=job.response,
                        response_ids=job.response_ids,
                        finish_reason=job.finish_reason,
                        kept_tokens=context.kept_tokens,
                        added_ids=context.ids[context.kept_tokens :],
                        dropped_turns=dialogue.conversation.dropped_turns,
                        past_context=rules.is_past_context(job),
                        shared_batch=hooks.shared_batch,
                        measures=measures,
                        tokens=TokenColumns.of(finished.tokens),
                        held=held,
                        span=span,
                        cut_tokens=dialogue.cut_tokens,
                        parsed=job.parts,
                    )
                )
                del finished
            self._note_surprises(job, dialogue, hooks)
            if job.finish_reason == "error" or (job.finish_reason == "overflow" and on_overflow == "stop"):
                ended = job.finish_reason
            # The generator would hold the old cache through the next turn's memory peak.
            del job

    def _note_surprises(self, job: Generation, dialogue: Dialogue, hooks: RunHooks) -> None:
        for note in dialogue.surprises(job, self._rules):
            hooks.note(note)
        if job.finish_reason == "overflow":
            hooks.note(
                f"Warning: with cache={self.spec.cache.name}, a conversation passes the model's context of "
                f"{self._rules.longest} tokens and is recorded as overflow. "
                f"An answer that had begun counts as cut short. {self._rules.overflow_choices()}"
            )


def _context_of(prompt: Prompt) -> int | None:
    """A hash, or each run would hold a copy of every context."""
    message = prompt.turns[0]
    return None if message.context_end is None else hash(message.text[: message.context_end])


def _no_cache() -> Cache:
    raise NotImplementedError("a prompt that is only shown needs no cache")


def _retrace(job: Generation, context: Context, stored: TurnRecord) -> int:
    """Takes a job through a journalled turn. Gives the tokens that its cache held at the end, or 0 if it fed none."""
    fed = 0
    for token_id in [*stored.response_ids, None]:
        if not job.finish_reason:
            fed = len(job.stream)
            job.accept(token_id)
    same_context = (context.kept_tokens, context.ids[context.kept_tokens :]) == (stored.kept_tokens, stored.added_ids)
    same_answer = job.response_ids == stored.response_ids and is_saved_response(stored.response, job.response)
    if not (same_context and same_answer and job.finish_reason == stored.finish_reason):
        raise InputError(
            f"The journal's turn {stored.turn} of prompt {stored.prompt_id} does not follow from the turns "
            "before it, so it was edited, or the template or tokenizer has changed. Run it into a new folder."
        )
    return fed
