"""The settings of a command that makes no runs: one point, and only the keys that the command reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from harness.config.compose import Arguments, compose_sweep, typed_keys
from harness.config.launchers import is_for_hydra
from harness.config.overrides import as_plain_data, read_axis
from harness.errors import InputError
from harness.records import LABEL_COLUMNS
from harness.schema import dotted
from harness.settings import Settings
from harness.settings.keys import ROLES, require_possible

_SHOWN_BY_TEMPLATES = (
    *("model", "model.name", "model.revision", "model.trust_remote_code", "experiment"),
    *("template", "template.name", "template.variant", "template.path", "template.system", "template.date"),
)


@dataclass(frozen=True)
class Single:
    settings: Settings
    arguments: Arguments
    named_keys: frozenset[str]  # by the arguments, or by their latest change
    notes: tuple[str, ...] = ()


def why_not_in_chat(key: str) -> str | None:
    for name in (key, key.partition(".")[0]):
        if name in ROLES and ROLES[name].not_in_chat:
            return ROLES[name].not_in_chat
    return None


def compose_chat(arguments: Arguments) -> Single:
    return _compose(arguments, "chat", why_not_in_chat)


def compose_for_templates(arguments: Arguments) -> Single:
    def why_not(key: str) -> str | None:
        shown = key in _SHOWN_BY_TEMPLATES or key.startswith("template.kwargs")
        return None if shown else "it reads only the model's tokenizer and the template"

    config = _compose(arguments, "templates", why_not)
    if config.settings.model.server is not None:
        raise InputError("templates needs a local model's tokenizer. --dry-run shows what a server would be sent.")
    return config


def change_chat(arguments: Arguments, overrides: Sequence[str]) -> Single:
    def why_not(key: str) -> str | None:
        if key.partition(".")[0] in ("model", "experiment"):
            return "the model stays loaded; to use another, start chat again"
        return why_not_in_chat(key)

    return _compose(replace(arguments, changes=[*arguments.changes, overrides]), "a chat that has begun", why_not)


def _compose(arguments: Arguments, command: str, why_not: Callable[[str], str | None]) -> Single:
    override = next(filter(is_for_hydra, arguments.overrides), None)
    if override:
        raise InputError(f"{override.partition('=')[0]} does not apply to {command}: it launches nothing.")
    named = typed_keys(arguments)
    for key in named:
        reason = why_not(key)
        if reason:
            raise InputError(f"{key} does not apply to {command}: {reason}.")
    # What a file or an experiment says of prompts and tasks is dropped.
    sweep = compose_sweep(replace(arguments, overrides=[*arguments.overrides, "task=generate"], multirun=True))
    cells = sweep.cells
    if any(cell != cells[0] for cell in cells):
        raise InputError(f"These settings make a sweep, and {command} takes one value for each key.")
    return Single(cells[0], arguments, frozenset(named), sweep.notes)


def read_baseline(arguments: Arguments) -> dict[str, Any]:
    """Reads what `--baseline` asks of a run, as the values that a saved run would have."""
    catalogue = arguments.catalogue
    given = {key: as_plain_data(value) for key, value in dotted(arguments.values).items()}
    for text in arguments.overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--baseline takes KEY=VALUE, such as cache=full, and not {text}.")
        # A label need not be an option.
        values = [value] if key in LABEL_COLUMNS else read_axis(text, catalogue).values
        if len(values) > 1 or key in given:
            raise InputError(f"--baseline takes one value for {key}.")
        given[key] = values[0]

    wanted: dict[str, Any] = {}
    for key, value in given.items():
        is_option = key in catalogue.groups and value in catalogue.options(key)
        if is_option and key != "cache":
            option = dotted(catalogue.option_values(key, value))
            wanted |= {"template": option.get("template.name") or value} if key == "template" else option
        else:
            if key not in LABEL_COLUMNS:
                require_possible(key, ())
            wanted[key] = value
    return wanted
