"""`templates`: lists them, or shows one conversation through each, as the model would see it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from harness.config.compose import Arguments, typed_keys
from harness.config.hydra_bridge import Catalogue
from harness.config.overrides import as_text_override
from harness.config.single_config import compose_for_templates
from harness.errors import InputError
from harness.records import Message
from harness.settings import ResolvedSettings, Settings
from harness.terminal.progress import TerminalObserver
from harness.terminal.templates import print_legend, print_names, print_rendering
from harness.wording import suggest

_HISTORY = [(Message("What is the capital of Peru?"), "Lima.")]
_MESSAGE = Message("And of Chile?")
_FASTCHAT = "fastchat:"
_NEED_MORE = ("fastchat", "jinja")  # options that name no template by themselves


def show_templates(names: Sequence[str], arguments: Arguments) -> bool:
    """Prints the templates, and tells whether all of them could be shown."""
    from harness.templates.fastchat import NAMES

    catalogue = arguments.catalogue
    if not (names or arguments.overrides or arguments.flags or arguments.config):
        print_names(_options(catalogue), sorted(NAMES))
        return True
    clash = {"template", "template.name", "template.path"}.intersection(typed_keys(arguments))
    if names and clash:
        raise InputError(f"{min(clash)} and the names after `templates` both pick a template. Keep one of them.")
    picks = {name: _overrides_for(name, catalogue, NAMES) for name in names} or {"": []}
    composed = {
        name: compose_for_templates(replace(arguments, overrides=[*arguments.overrides, *overrides])).settings
        for name, overrides in picks.items()
    }
    return _show(composed)


def _options(catalogue: Catalogue) -> list[str]:
    return [option for option in catalogue.options("template") if option not in _NEED_MORE]


def _overrides_for(name: str, catalogue: Catalogue, fastchat_names: Sequence[str]) -> list[str]:
    options = _options(catalogue)
    if name in options:
        return [f"template={name}"]
    if name in fastchat_names or name.startswith(_FASTCHAT):
        return ["template=fastchat", as_text_override("template.name", name.removeprefix(_FASTCHAT))]
    if Path(name).expanduser().is_file() or "/" in name or name.endswith((".jinja", ".j2")):
        return ["template=jinja", as_text_override("template.path", name)]
    if name in _NEED_MORE:
        raise InputError(f"In place of {name}, name {'the file' if name == 'jinja' else 'one of its templates'}.")
    raise InputError(f"There is no template or file {name}. {suggest(name, [*options, *fastchat_names])}")


def _show(composed: dict[str, Settings]) -> bool:
    # Imported after the quick checks, since torch takes seconds.
    from harness.drivers.dialogue import TurnRules
    from harness.models.checkpoint import open_checkpoint
    from harness.planning.resolution import with_template
    from harness.templates.encoding import Encoder

    observer = TerminalObserver()
    opened = cache(open_checkpoint)
    all_shown = True
    for name, asked in composed.items():
        checkpoint = opened(asked.model, runs_here=False)
        encoder = Encoder(checkpoint.tokenizer, checkpoint.is_encoder_decoder)
        try:
            resolved = ResolvedSettings.of(asked, checkpoint.settings)
            settings, template = with_template(resolved, checkpoint, observer.note)
            rules = TurnRules(settings, checkpoint, template, encoder)
            ids = rules.new_conversation(_HISTORY).ask(_MESSAGE).ids
        except InputError as error:
            observer.say(f"Error: {error}")
            all_shown = False
            continue
        ends = [encoder.as_text([token_id]) for token_id in sorted(rules.stops.token_ids)]
        title = template.name if name in ("", template.name) else f"{name} ({template.name})"
        print_rendering(title, encoder.as_text(ids), len(ids), [*ends, *rules.stops.strings], encoder.special_ids)
        warning = rules.foreign_stop_tokens()
        if warning:
            observer.note(warning)
    print_legend(checkpoint.settings.name)
    return all_shown
