"""The settings of a command that makes no runs: one point, and only the keys that the command reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from harness.config.compose import Arguments, compose_sweep, typed_keys
from harness.config.plugins import is_for_hydra
from harness.errors import InputError
from harness.settings.sections import Settings

_ONLY_FOR_RUNS = {
    "prompts": "its messages come from you",
    "task": "it always generates",
    "out": "it writes no folder",
    "objective": "it runs no search",
    "metrics": "it scores no answers",
    "sampling.samples": "it gives one answer; ask again with another seed",
    "runner.batch_size": "it answers one message at a time",
    "runner.compare": "it makes no runs",
    "runner.report": "it writes no folder",
    "runner.stream": "the way that you ask decides whether it streams",
}
_SHOWN_BY_TEMPLATES = (
    *("model", "model.name", "model.revision", "model.trust_remote_code", "experiment"),
    *("template", "template.name", "template.path", "template.system", "template.date"),
)


@dataclass(frozen=True)
class Single:
    settings: Settings
    arguments: Arguments
    named_keys: frozenset[str]  # by the arguments, or by their latest change
    notes: tuple[str, ...] = ()


def why_not_in_chat(key: str) -> str | None:
    return _ONLY_FOR_RUNS.get(key) or _ONLY_FOR_RUNS.get(key.partition(".")[0])


def compose_chat(arguments: Arguments) -> Single:
    return _compose(arguments, "chat", why_not_in_chat)


def compose_for_templates(arguments: Arguments) -> Single:
    def why_not(key: str) -> str | None:
        shown = key in _SHOWN_BY_TEMPLATES or key.startswith("template.kwargs")
        return None if shown else "it reads only the model's tokenizer and the template"

    return _compose(arguments, "templates", why_not)


def change_chat(arguments: Arguments, overrides: Sequence[str]) -> Single:
    def why_not(key: str) -> str | None:
        if key.partition(".")[0] in ("model", "experiment"):
            return "the model stays loaded; to use another, start chat again"
        return why_not_in_chat(key)

    return _compose(replace(arguments, changes=[*arguments.changes, overrides]), "a chat that has begun", why_not)


def _compose(arguments: Arguments, command: str, why_not: Callable[[str], str | None]) -> Single:
    if override := next(filter(is_for_hydra, arguments.overrides), None):
        raise InputError(f"{override.partition('=')[0]} does not apply to {command}: it launches nothing.")
    named = typed_keys(arguments)
    for key in named:
        if reason := why_not(key):
            raise InputError(f"{key} does not apply to {command}: {reason}.")
    # What a file or an experiment says of prompts and tasks is dropped.
    sweep = compose_sweep(replace(arguments, overrides=[*arguments.overrides, "task=generate"], multirun=True))
    cells = sweep.cells
    if any(cell != cells[0] for cell in cells):
        raise InputError(f"These settings make a sweep, and {command} takes one value for each key.")
    return Single(cells[0], arguments, frozenset(named), sweep.notes)
