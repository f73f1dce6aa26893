"""Which keys exist, and which runs each applies to."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from harness.cache import STRATEGIES
from harness.errors import InputError, suggest
from harness.schema import Section
from harness.settings import Settings

# Users' own words: never interpolated, never split at a comma by accident.
PROSE = frozenset({"prompts.message", "prompts.input", "template.system", "sampling.stop"})
# Keys whose values stay text even where they look like numbers.
TEXT = PROSE | {
    "model.name",
    "model.revision",
    "template.name",
    "template.path",
    "cache.name",
    "prompts.path",
    "prompts.categories",
    "out",
}
LISTS = frozenset({"sampling.stop", "prompts.categories"})

_JINJA_KINDS = ("auto", "tokenizer", "jinja")


def _schema_keys() -> Iterable[str]:
    for name, field in Settings.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, Section):
            yield from (f"{name}.{key}" for key in section.model_fields)
        else:
            yield name
    for strategy in STRATEGIES.values():
        yield from (f"cache.{key}" for key in ("_target_", *strategy.model_fields))


KNOWN = frozenset(_schema_keys())


def require_known(key: str, groups: Iterable[str] = ()) -> None:
    if key in KNOWN or key.startswith("template.kwargs."):
        return
    same_leaf = [known for known in KNOWN if known.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f"Did you mean {same_leaf[0]}?" if len(same_leaf) == 1 else suggest(key, [*KNOWN, *groups])
    raise InputError(f"There is no key {key}. {hint}")


def why_not(key: str, tree: Mapping[str, Any]) -> str | None:
    """Why `key` (or a whole group) does not apply to the run that `tree` describes; None if it does."""
    group, _, rest = key.partition(".")
    leaf = rest.partition(".")[0]
    if tree["task"].get("kind") == "score":
        if group in ("template", "sampling") or key in ("prompts.conversation", "prompts.input", "runner.stream"):
            return "task=score reads each text as it is and generates nothing"
    elif key == "task.max_tokens":
        return "it belongs to task=score; sampling.max_new_tokens limits an answer"

    strategy = STRATEGIES.get(tree["cache"].get("_target_"))
    if group == "cache" and strategy and leaf not in ("", "_target_", *strategy.model_fields):
        owners = [kind.__name__.lower() for kind in STRATEGIES.values() if leaf in kind.model_fields]
        return f"it belongs to cache={' or '.join(owners)}"

    if group == "template":
        kind = tree["template"].get("kind")
        if leaf == "name" and kind != "fastchat":
            return "it belongs to template=fastchat"
        if leaf == "path" and kind != "jinja":
            return "it belongs to template=jinja"
        if leaf in ("kwargs", "date") and kind not in _JINJA_KINDS:
            return "it belongs to template=tokenizer or jinja"

    prompts = tree["prompts"]
    if key in ("prompts.name", "prompts.url", "prompts.sha256") and (prompts.get("path") or prompts.get("message")):
        return "prompts.path or prompts.message replaces the named set"
    if key == "prompts.input" and prompts.get("message") is None:
        return "it goes with prompts.message"
    return None


def applicable(tree: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `tree` without the groups and keys that do not apply to it."""
    kept = {group: copy.deepcopy(value) for group, value in tree.items() if why_not(group, tree) is None}
    for group, section in kept.items():
        if isinstance(section, dict):
            kept[group] = {leaf: value for leaf, value in section.items() if why_not(f"{group}.{leaf}", tree) is None}
    return kept
