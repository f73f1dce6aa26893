"""A chat with a model that the engine runs."""

from functools import partial
from typing import Self

from harness.analysis.caveats import idle_gpus
from harness.commands.chat.setup import ChatAnswer, ChatRequest, ChatSetup, ContextFullError, Turn, TurnLock
from harness.config.single_config import Single
from harness.engine.detokenizer import INCOMPLETE
from harness.engine.draws import default_draws, random_stream
from harness.engine.jobs import Generation
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import Checkpoint, open_checkpoint
from harness.errors import InputError, RunError
from harness.prompts.templates.conversation import Context
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.template import Template
from harness.providers.local.dialogue import Decoding, Dialogue, TurnRules
from harness.providers.local.resolution import with_model, with_schedule, with_template
from harness.records import MESSAGE_ID, Message
from harness.settings import RunSpec, Settings
from harness.views.terminal.progress import TerminalObserver
from harness.wording import Note, counted


def chat_rules(asked: Settings, checkpoint: Checkpoint, encoder: Encoder, note: Note) -> TurnRules:
    """Resolves the settings for messages that come from no prompt file."""
    spec = with_schedule(with_model(asked, checkpoint, note), (), note)
    spec, template = with_template(spec, checkpoint, note)
    return TurnRules(spec, checkpoint, template, encoder)


def start_answer(dialogue: Dialogue, message: Message, rules: TurnRules, turn: int) -> tuple[Context, Generation]:
    """The job draws what the same turn of `prompts.message` would in a run."""
    spec = rules.spec
    context = dialogue.ask(message, rules)
    if not context.ids:
        raise InputError("The message is empty, and the template adds nothing for the model to go on from.")
    random = random_stream(spec.seed, MESSAGE_ID, turn, 0, default_draws(spec.model.device))
    return context, dialogue.answer(context, rules, random, Decoding())


class LocalSetup(ChatSetup):
    def __init__(self, config: Single, observer: TerminalObserver) -> None:
        self._checkpoint = open_checkpoint(config.settings.model)
        self._encoder = Encoder(self._checkpoint.tokenizer, self._checkpoint.is_encoder_decoder)
        self._lock = TurnLock()  # held for each use of the model or the tokenizer
        super().__init__(config, observer)
        self._model = LoadedModel(self._checkpoint)
        self._model.backend(self.spec.cache)
        for note in self._model.notes:
            observer.note(note)
        warning = idle_gpus(self._model.placement, self.spec.model.num_gpus)
        if warning:
            observer.note(f"Warning: {warning}")

    def changed(self, config: Single) -> Self:
        with self._lock:
            other = super().changed(config)
        self._model.backend(other.spec.cache)
        return other

    def session_lock(self) -> TurnLock:
        return self._lock

    def require_usable(self, spec: RunSpec) -> None:
        with self._lock:
            super().require_usable(spec)
            self._rules_for(spec)

    def begin(self, request: ChatRequest) -> Turn:
        spec = request.spec
        rules = self._rules_for(spec)
        new_cache = partial(self._model.backend(spec.cache).new_cache, spec.cache.retention())
        if request.dialogue is None:
            dialogue = Dialogue(rules.new_conversation(request.history), new_cache)
        else:
            dialogue = request.dialogue.copy(new_cache)
        return _LocalTurn(request, self.observer, self._model, rules, dialogue)

    def _resolve(self, asked: Settings) -> tuple[RunSpec, Template]:
        self.rules = chat_rules(asked, self._checkpoint, self._encoder, self.observer.note)
        warning = self.rules.foreign_stop_tokens()
        if warning:
            self.observer.note(warning)
        return self.rules.spec, self.rules.template

    def _rules_for(self, spec: RunSpec) -> TurnRules:
        return TurnRules(spec, self._checkpoint, self._template, self._encoder)


class _LocalTurn(Turn):
    def __init__(
        self, request: ChatRequest, observer: TerminalObserver, model: LoadedModel, rules: TurnRules, dialogue: Dialogue
    ) -> None:
        super().__init__(request, observer)
        spec = request.spec
        self._rules = rules
        self._dialogue = dialogue
        self._dropped_before = dialogue.conversation.dropped_turns
        context, self._job = start_answer(dialogue, request.message, rules, len(request.history))
        if self._job.finish_reason == "overflow":
            raise ContextFullError(
                f"With this message the conversation has {len(context.ids):,} tokens, which leaves no room in the "
                f"model's context of {rules.longest:,}. {rules.overflow_choices()}"
            )
        if spec.runner.verbose:
            self._show_prompt(rules.encoder.as_text(context.ids[context.kept_tokens :]), context.kept_tokens)
        self._engine = model.engine(spec.cache, spec.runner.chunk_size, metered=False)
        self._engine.submit(self._job)
        self._said: list[str] = []

    def _step(self) -> None:
        if not self._job.finish_reason:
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
        if self._request.is_stopped() or self._job.finish_reason:
            self.end()

    def _close(self) -> None:
        job = self._job
        measures = self._engine.withdraw(job).measures
        response = "".join(self._said)
        self.answer = ChatAnswer(
            response=response,
            response_ids=job.response_ids,
            finish_reason=job.finish_reason or "interrupted",
            context_tokens=job.context_tokens,
            dropped_turns=self._dialogue.conversation.dropped_turns,
            measures=measures,
            reasoning=job.parts.reasoning if job.parts else None,
            final_response=job.parts.final_response if job.parts else response,
            response_tokens=len(job.response_ids),
        )
        if job.finish_reason or job.response_ids:
            self._dialogue.close(job)
            self._request.keep(self.answer, self._dialogue)
            self._note_surprises()

    def _note_surprises(self) -> None:
        """Warns of what went wrong with this answer each time, and of what holds for the whole chat only once."""
        job = self._job
        rules = self._rules
        say = self._observer.say
        warn = self._observer.note if job.response_ids else say  # an empty answer is explained each time
        for surprise in self._dialogue.surprises(job, rules):
            warn(surprise)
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
        if self._dialogue.cut_tokens:
            cut = counted(self._dialogue.cut_tokens, "token")
            say(f"Warning: runner.on_overflow=cut_middle took {cut} out of the middle of the message.")
        if job.guarded_tokens:
            say("Warning: some logits were not finite, so the answer is not to be trusted. Use model.dtype=float32.")
