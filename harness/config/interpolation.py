"""Lays each key's default beneath a cell, and resolves `${...}` in it, except in users' own text."""

import re
from collections.abc import Callable
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.errors import InputError, first_line
from harness.files.text import TOO_MANY_DIGITS, is_digit_limit
from harness.schema import Section, Tree, dotted, group_of, nested
from harness.settings.keys import CLASSES, DEFAULTS, GROUPS, ROLES, UNSET_WORDS
from harness.settings.validation import class_of

_TRIAL_MODELS = "HuggingFaceTB/SmolLM2-"


def shared_defaults() -> Tree:
    """The defaults of every key but those of strategies and tasks, which depend on the class that is chosen."""
    shared = {key: value for key, value in DEFAULTS.items() if key.partition(".")[0] not in CLASSES}
    return nested(shared | UNSET_WORDS | {"cache": {}, "task.kind": DEFAULTS["task.kind"]})


def all_defaults() -> Tree:
    """The defaults with those of every built-in strategy and task, for Hydra's help and completion."""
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
    """A value for each built-in key of `cache` or `task`. The chosen class's own default comes first."""
    defaults = group_of(DEFAULTS, group)
    for name, field in section.model_fields.items():
        if name in defaults and not field.is_required():
            defaults[name] = field.get_default(call_default_factory=True)
    return defaults


class _Literal(str):
    """Text that must come through interpolation as it is."""


def as_literal(value: Any) -> Any:
    return _map_texts(value, _Literal)


def escape_interpolation(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", str.__str__(text))


def interpolated(tree: Tree) -> Tree:
    """Resolves one cell. It imports a user's strategy, since `${cache.KEY}` may stand for one of its defaults."""
    live = {key: value for key, value in dotted(tree).items() if not isinstance(value, _Literal)}
    for key, value in live.items():
        if value == "???":
            raise InputError(f"{key} needs a value.")
    try:
        return _resolved(tree) if "${" in str(live) else _with_required(_map_texts(tree, str.__str__))
    except OmegaConfBaseException as error:
        cause = f"{TOO_MANY_DIGITS}." if is_digit_limit(error) else first_line(error)
        raise InputError(f"{error.full_key}: {cause}") from error


def _trial_or(small: Any, large: Any, *, _root_: Any) -> Any:
    """`${trial_or:A,B}` lets one experiment have a size for a first trial on a CPU, and one for a real study."""
    prompts = _root_.prompts
    is_built_in = prompts.name and not any(prompts[key] for key in ("url", "path", "dataset"))
    return small if is_built_in or str(_root_.model.name).startswith(_TRIAL_MODELS) else large


def _resolved(tree: Tree) -> Tree:
    OmegaConf.register_new_resolver("trial_or", _trial_or, replace=True)
    config = OmegaConf.create(_map_texts(tree, _escaped))
    for group in CLASSES:
        for name, value in class_defaults(group, class_of(group, config)).items():
            if name not in tree[group]:
                config[group][name] = value
    resolved = cast(Tree, OmegaConf.to_container(config, resolve=True))
    for group in CLASSES:  # the class fills in its own defaults
        resolved[group] = {name: resolved[group][name] for name in tree[group]}
    return _with_required(resolved)


def _with_required(tree: Tree) -> Tree:
    """Lends a built-in key's default to a user's strategy that declares that key, such as `sinks`, without one."""
    strategy = class_of("cache", tree)
    for name, value in class_defaults("cache", strategy).items():
        # A seed that silently stayed at 0 would make the runs of a sweep over seeds alike.
        is_fixed = not ROLES[f"cache.{name}"].follows
        if is_fixed and name in strategy.model_fields and strategy.model_fields[name].is_required():
            tree["cache"].setdefault(name, value)
    return tree


def _escaped(text: str) -> str:
    return escape_interpolation(text) if isinstance(text, _Literal) else text


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
