"""`templates`: lists them, or shows one conversation through each, as the model would see it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from rich.columns import Columns
from rich.console import Console
from rich.text import Text

from harness.config.compose import Arguments, typed_keys
from harness.config.hydra_bridge import Catalogue
from harness.config.overrides import as_text_override
from harness.config.single_config import compose_for_templates
from harness.errors import InputError
from harness.records import Message
from harness.settings import RunSpec, Settings
from harness.views.terminal.progress import TerminalObserver, printable
from harness.wording import suggest

_SIGNS = {" ": "·", "\t": "→", "\n": "↵"}
# All but a lone space between two words.
_NOTABLE_SPACE = re.compile(r"((?:[\t\n]|(?<!\S) | (?!\S))+)")
_HISTORY = [(Message("What is the capital of Peru?"), "Lima.")]
_MESSAGE = Message("And of Chile?")
_FASTCHAT = "fastchat:"
_NEED_MORE = ("fastchat", "jinja")  # options that name no template by themselves


def show_templates(names: Sequence[str], arguments: Arguments) -> bool:
    """Prints the templates, and tells whether all of them could be shown."""
    from harness.prompts.templates.selection import NAMES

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
    from harness.engine.models.checkpoint import open_checkpoint
    from harness.prompts.templates.encoding import Encoder
    from harness.providers.local.dialogue import TurnRules
    from harness.providers.local.resolution import with_template

    observer = TerminalObserver()
    opened = cache(open_checkpoint)
    all_shown = True
    for name, asked in composed.items():
        checkpoint = opened(asked.model, runs_here=False)
        encoder = Encoder(checkpoint.tokenizer, checkpoint.is_encoder_decoder)
        try:
            resolved = RunSpec.of(asked, checkpoint.settings)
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


def print_names(options: Sequence[str], fastchat_names: Sequence[str]) -> None:
    console = Console(highlight=False)
    for heading, names in (("template=NAME", options), ("template=fastchat template.name=NAME", fastchat_names)):
        console.print(Text(heading, "bold"), Columns(map(Text, names), padding=(0, 2)), "")
    console.print(Text("template=jinja template.path=FILE", "bold"), "")
    console.print(Text("To see a conversation through some: templates NAME FILE ... [model=...]", "dim"))


def print_rendering(title: str, text: str, tokens: int, stops: Sequence[str], special: Collection[str]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    console.print(Text(printable(f"{title} · {tokens:,} tokens"), "bold"))
    console.print(_visible(text, special, breaks_lines=True))
    shown = Text("  ").join(_visible(stop, special, breaks_lines=False) for stop in stops)
    console.print(Text("Stops at: ", "dim").append(shown).append("\n"))


def print_legend(model_name: str) -> None:
    legend = f"↵ newline  → tab  · space, unless alone between words  ⟦ ⟧ special token of {model_name}"
    Console(highlight=False).print(Text(printable(legend), "dim"))


def _visible(text: str, special: Collection[str], breaks_lines: bool) -> Text:
    tokens = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
    shown = Text()
    for number, part in enumerate(re.split(f"({tokens})", text)):
        if number % 2:
            shown.append(printable(f"⟦{part}⟧"), "bold magenta")
            continue
        for index, words in enumerate(_NOTABLE_SPACE.split(part)):
            if index % 2:
                signs = words.translate(str.maketrans(_SIGNS))
                shown.append(signs.replace("↵", "↵\n") if breaks_lines else signs, "yellow")
            else:
                shown.append(printable(words))
    return shown
