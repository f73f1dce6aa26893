"""Lays each key's default beneath what Hydra has composed."""

from typing import Any

from harness.errors import InputError
from harness.schema import Section, Tree
from harness.settings.keys import CLASSES, DEFAULTS, GROUPS, UNSET_WORDS
from harness.settings.trees import group_of, nested


def shared_defaults() -> Tree:
    """Gives the defaults of every key but those of strategies and tasks, which depend on the class that is chosen."""
    shared = {key: value for key, value in DEFAULTS.items() if key.partition(".")[0] not in CLASSES}
    return nested(shared | UNSET_WORDS | {"cache": {}, "task.kind": DEFAULTS["task.kind"]})


def all_defaults() -> Tree:
    """Gives the defaults with those of every built-in strategy and task, for Hydra's help and completion."""
    return nested(DEFAULTS | UNSET_WORDS)


def with_shared_defaults(composed: Tree) -> Tree:
    tree = shared_defaults()
    for key, value in composed.items():
        if key not in GROUPS:
            tree[key] = value
        elif isinstance(value, dict):
            tree[key] |= value
        else:
            raise InputError(f"{key} must hold keys. In an option's file, pick its option under `defaults:`.")
    return tree


def class_defaults(group: str, section: type[Section]) -> dict[str, Any]:
    """Gives a value for each built-in key of `cache` or `task`. The chosen class's own default comes first."""
    defaults = group_of(DEFAULTS, group)
    for name, field in section.model_fields.items():
        if name in defaults and not field.is_required():
            defaults[name] = field.get_default(call_default_factory=True)
    return defaults
