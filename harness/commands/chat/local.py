"""A chat with a model that the engine runs."""

from dataclasses import dataclass, replace
from typing import Self

from harness.analysis.caveats import idle_gpus
from harness.cache.kv_cache import Cache
from harness.commands.chat.setup import (
    ChatAnswer,
    ChatRequest,
    ChatSetup,
    ContextFullError,
    Turn,
    TurnLock,
    config_warnings,
    require_one_temperature,
)
from harness.config.single_config import Single
from harness.engine.detokenizer import INCOMPLETE
from harness.engine.draws import default_draws, random_stream
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import Checkpoint, open_checkpoint
from harness.errors import InputError, RunError
from harness.prompts.templates.encoding import Encoder
from harness.prompts.templates.selection import require_carried
from harness.providers.local.dialogue import Decoding, Dialogue, TurnRules
from harness.providers.local.resolution import with_model, with_schedule, with_template
from harness.records import MESSAGE_ID
from harness.settings import RunSpec
from harness.views.terminal.progress import TerminalObserver
from harness.wording import counted


@dataclass(frozen=True)
class LocalSetup(ChatSetup):
    rules: TurnRules
    model: LoadedModel
    lock: TurnLock  # held for each use of the model or the tokenizer

    @classmethod
    def open(cls, config: Single, observer: TerminalObserver) -> Self:
        checkpoint = open_checkpoint(config.settings.model)
        rules = _rules(config, checkpoint, observer)
        model = LoadedModel(checkpoint)
        model.backend(rules.spec.cache)
        warning = idle_gpus(model.placement, checkpoint.settings.num_gpus)
        if warning:
            observer.note(f"Warning: {warning}")
        return cls(config.arguments, rules.spec, observer, rules, model, TurnLock())

    def changed(self, config: Single) -> Self:
        with self.lock:
            rules = _rules(config, self.rules.checkpoint, self.observer)
        self.model.backend(rules.spec.cache)
        return replace(self, arguments=config.arguments, settings=rules.spec, rules=rules)

    def session_lock(self) -> TurnLock:
        return self.lock

    def require_usable(self, settings: RunSpec) -> None:
        self._rules_for(settings)

    def begin(self, request: ChatRequest) -> Turn:
        rules = self._rules_for(request.settings)
        if request.dialogue is None:
            dialogue = Dialogue(rules.new_conversation(request.history), self._new_cache)
        else:
            dialogue = request.dialogue.copy(self._new_cache)
        return _LocalTurn(self, rules, dialogue, request)

    def _new_cache(self) -> Cache:
        strategy = self.settings.cache
        return self.model.backend(strategy).new_cache(strategy.retention())

    def _rules_for(self, settings: RunSpec) -> TurnRules:
        configured = self.rules
        with self.lock:
            if settings.template.system != configured.spec.template.system:
                require_carried(configured.template, settings.template.system)
            return TurnRules(settings, configured.checkpoint, configured.template, configured.encoder)


def _rules(config: Single, checkpoint: Checkpoint, observer: TerminalObserver) -> TurnRules:
    require_one_temperature(config)
    settings = with_model(config.settings, checkpoint, observer.note)
    settings = with_schedule(settings, (), observer.note)
    settings, template = with_template(settings, checkpoint, observer.note)
    rules = TurnRules(settings, checkpoint, template, Encoder(checkpoint.tokenizer, checkpoint.is_encoder_decoder))
    for warning in filter(None, [*config_warnings(config, settings), rules.foreign_stop_tokens()]):
        observer.note(warning)
    return rules


class _LocalTurn(Turn):
    def __init__(self, setup: LocalSetup, rules: TurnRules, dialogue: Dialogue, request: ChatRequest) -> None:
        super().__init__()
        settings = rules.spec
        number = len(request.history)
        self._rules = rules
        self._dialogue = dialogue
        self._keep = request.keep
        self._observer = setup.observer
        self._is_stopped = request.is_stopped
        self._dropped_before = dialogue.conversation.dropped_turns
        context = dialogue.ask(request.message, rules)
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
        self._said: list[str] = []

    def _step(self) -> None:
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
            self._keep(self.answer, self._dialogue)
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
