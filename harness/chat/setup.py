"""A loaded model with the settings that its conversations start from."""

from dataclasses import dataclass
from typing import Self

from harness.cache.kv_cache import Cache
from harness.chat.lock import TurnLock
from harness.config.compose import Arguments
from harness.config.single_config import Single
from harness.drivers.dialogue import TurnRules
from harness.engine.loaded_model import LoadedModel
from harness.errors import InputError
from harness.models.checkpoint import Checkpoint, open_checkpoint
from harness.planning.resolution import unread_warnings, with_model, with_schedule, with_template
from harness.results.caveats import idle_gpus
from harness.settings import ResolvedSettings, dotted
from harness.settings.keys import DEFAULTS, unread_keys
from harness.settings.sampling import MT_BENCH
from harness.templates.encoding import Encoder
from harness.templates.selection import require_carried
from harness.terminal.progress import TerminalObserver


@dataclass(frozen=True)
class ChatSetup:
    arguments: Arguments
    rules: TurnRules
    model: LoadedModel
    observer: TerminalObserver
    # Held for each use of the model or the tokenizer, and so for a step at most: never while a caller reads a piece.
    lock: TurnLock

    @classmethod
    def load(cls, config: Single, observer: TerminalObserver) -> Self:
        checkpoint = open_checkpoint(config.settings.model)
        rules = _rules(config, checkpoint, observer)
        model = LoadedModel(checkpoint)
        model.backend(rules.settings.cache)
        warning = idle_gpus(model.placement, checkpoint.settings.num_gpus)
        if warning:
            observer.note(f"Warning: {warning}")
        return cls(config.arguments, rules, model, observer, TurnLock())

    def changed(self, config: Single) -> Self:
        """Gives a setup with other settings, on the same weights."""
        with self.lock:
            rules = _rules(config, self.rules.checkpoint, self.observer)
        self.model.backend(rules.settings.cache)
        return type(self)(config.arguments, rules, self.model, self.observer, self.lock)

    def new_cache(self) -> Cache:
        strategy = self.rules.settings.cache
        return self.model.backend(strategy).new_cache(strategy.retention())

    def rules_for(self, settings: ResolvedSettings) -> TurnRules:
        """Gives the rules for one call, whose settings may differ in sampling, seed and system prompt."""
        configured = self.rules
        with self.lock:
            if settings.template.system != configured.settings.template.system:
                require_carried(configured.template, settings.template.system)
            return TurnRules(settings, configured.checkpoint, configured.template, configured.encoder)


def _rules(config: Single, checkpoint: Checkpoint, observer: TerminalObserver) -> TurnRules:
    if config.settings.sampling.temperature == MT_BENCH:
        raise InputError(
            "sampling=mt_bench goes by a prompt's category, and a chat has none. Set sampling.temperature."
        )
    settings = with_model(config.settings, checkpoint, observer.note)
    settings = with_schedule(settings, (), observer.note)
    settings, template = with_template(settings, checkpoint, observer.note)
    if "template.date" in config.named_keys and config.settings.template.date and not settings.template.date:
        raise InputError("template.date does not apply: the template prints no date.")
    rules = TurnRules(settings, checkpoint, template, Encoder(checkpoint.tokenizer, checkpoint.is_encoder_decoder))
    values = dotted(settings.as_tree())
    unread = [
        key for key in unread_keys(settings.sampling) if key in config.named_keys and values[key] != DEFAULTS[key]
    ]
    if values.get("cache.seed") == settings.seed:
        unread = [key for key in unread if key != "seed"]
    for warning in filter(None, [*config.notes, *unread_warnings(unread), rules.foreign_stop_tokens()]):
        observer.note(warning)
    return rules
