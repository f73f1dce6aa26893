"""One answer while it is made. It advances only when someone wants its next piece, so streaming needs no thread."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from harness.chat.setup import ChatSetup
from harness.drivers.dialogue import Decoding, Dialogue, TurnRules
from harness.engine.detokenizer import INCOMPLETE
from harness.engine.draws import default_draws, random_stream
from harness.errors import InputError, RunError
from harness.records import MESSAGE_ID, FinishReason, Measures, Message


class ContextFullError(InputError):
    pass


@dataclass(frozen=True)
class ChatAnswer:
    response: str
    response_ids: list[int]  # with the end token, or those of the stop string
    finish_reason: FinishReason | Literal["interrupted"]
    context_tokens: int
    dropped_turns: int  # that `truncate` has dropped from the conversation so far
    measures: Measures
    reasoning: str | None = None
    final_response: str = ""  # `response` without the reasoning


class Turn:
    """One answer while it is generated.

    Make it and call its methods under the setup's lock. `keep` gets the answer, unless the turn fails.
    """

    def __init__(
        self,
        setup: ChatSetup,
        rules: TurnRules,
        dialogue: Dialogue,
        message: Message,
        number: int,
        keep: Callable[[ChatAnswer], None],
        is_stopped: Callable[[], bool],
    ) -> None:
        settings = rules.settings
        self._rules = rules
        self._dialogue = dialogue
        self._keep = keep
        self._observer = setup.observer
        self._is_stopped = is_stopped
        self._dropped_before = dialogue.conversation.dropped_turns
        context = dialogue.ask(message, rules)
        if not context.ids:
            raise InputError("The message is empty, and the template adds nothing for the model to go on from.")
        random = random_stream(settings.seed, MESSAGE_ID, number, 0, default_draws(settings.model.device))
        self._job = dialogue.answer(context, rules, random, Decoding())
        if self._job.finish_reason == "overflow":
            raise ContextFullError(
                f"With this message the conversation has {len(context.ids):,} tokens, which leaves no room in the "
                f"model's context of {rules.longest:,}. {rules.overflow_choices()}"
            )
        if settings.runner.verbose:
            added = rules.encoder.as_text(context.ids[context.kept_tokens :])
            self._observer.prompted(f"Turn {number}", added, context.kept_tokens)
        self._engine = setup.model.engine(settings.cache, settings.runner.chunk_size, metered=False)
        self._engine.submit(self._job)

        self.reader = threading.current_thread()
        self.pieces: deque[str] = deque()  # made, and not yet read
        self._said: list[str] = []
        self.error: BaseException | None = None
        self.answer: ChatAnswer | None = None
        self.is_over = False

    def advance(self) -> None:
        """Takes one step. A failure is kept for the reader, who may be another thread."""
        try:
            if not (self._is_stopped() or self._job.finish_reason):
                piece = "".join(event.text for event in self._engine.step())
                if self._job.finish_reason in ("length", "overflow"):
                    piece = piece.rstrip(INCOMPLETE)  # the limit fell inside a character
                if piece:
                    self.pieces.append(piece)
                    self._said.append(piece)
            if self._job.finish_reason == "error":
                raise RunError(
                    "The model's logits left no token to choose. If they are not finite, use model.dtype=float32."
                )
            if self._is_stopped() or self._job.finish_reason:
                self.end()
        except BaseException as error:
            self.error = error
            self.is_over = True
            if not isinstance(error, Exception):
                raise

    def end(self) -> None:
        """Keeps the answer as far as it has come. A turn that is stopped before its first token leaves no trace."""
        if self.is_over:
            return
        job = self._job
        self.is_over = True
        measures = self._engine.withdraw(job).measures
        dropped = self._dialogue.conversation.dropped_turns
        self.answer = ChatAnswer(
            "".join(self._said),
            job.response_ids,
            job.finish_reason or "interrupted",
            job.context_tokens,
            dropped,
            measures,
            reasoning=job.parts.reasoning if job.parts else None,
            final_response=job.parts.final_response if job.parts else "".join(self._said),
        )
        if job.finish_reason or job.response_ids:
            self._dialogue.close(job)
            self._keep(self.answer)
            self._note_surprises()

    def _note_surprises(self) -> None:
        """Warns of what went wrong with this answer each time, and of what holds for the whole chat only once."""
        job = self._job
        rules = self._rules
        say = self._observer.say
        for surprise in self._dialogue.surprises(job, rules):
            (self._observer.note if job.response_ids else say)(surprise)
        if job.finish_reason == "overflow":
            say(
                f"Warning: the answer ends at the model's context of {rules.longest:,} tokens. "
                f"{rules.overflow_choices()}"
            )
        if rules.is_past_context(job):
            say(f"Warning: the conversation has passed the model's trained context of {rules.longest:,} tokens.")
        dropped = self._dialogue.conversation.dropped_turns - self._dropped_before
        if dropped:
            say(f"Warning: to fit the model's context, it no longer sees {dropped} more of the oldest turns.")
        if job.guarded_tokens:
            say("Warning: some logits were not finite, so the answer is not to be trusted. Use model.dtype=float32.")
