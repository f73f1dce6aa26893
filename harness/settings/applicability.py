"""Decides which keys apply to a run. A key that the user sets must apply to some run, or it is refused."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from harness.cache import PromptScored, Scored, find_strategy
from harness.files.user_code import plain_target
from harness.schema import Section, Tree, dotted
from harness.settings.keys import CLASSES, COMMAND_KEYS, GROUPS, ROLES, require_all_known, unread_keys, user_keys
from harness.settings.run import Settings
from harness.tasks import find_task
from harness.wording import listed


def class_of(group: str, tree: Mapping[str, Any]) -> type[Section]:
    """The strategy or the task that a run's `cache` or `task` names. It imports a user's strategy."""
    if group == "cache":
        return find_strategy(tree["cache"].get("_target_"))
    return find_task(tree["task"].get("kind"))


def option_name(section: type[Section]) -> str:
    """The option that picks a built-in strategy or task, which is named like its file."""
    return section.__module__.rpartition(".")[2]


def why_unused(key: str, tree: Mapping[str, Any]) -> str | None:
    group, _, rest = key.partition(".")
    leaf = rest.partition(".")[0]
    task = find_task(tree["task"].get("kind"))
    if group in task.unused_keys or key in task.unused_keys:
        return task.why_unused
    roles = ROLES.get(f"{group}.{leaf}")
    if group in CLASSES and leaf not in ("", "_target_") and leaf not in class_of(group, tree).model_fields:
        owners = [option_name(cls) for cls in CLASSES[group] if leaf in cls.model_fields] or ["a class of your own"]
        reason = f"it belongs to {group}={listed(owners, 'or')}"
        return f"{reason}; {roles.hint}" if roles and roles.hint else reason
    if key == "cache.budget" and _has_ratio(tree["cache"]):
        return "cache.ratio takes its place"
    return roles.unused_when(tree) if roles and roles.unused_when else None


def refusal(key: str, values: Sequence[Any], trees: Sequence[Mapping[str, Any]]) -> str | None:
    """The message that refuses a key which the user set, or None if it applies to one of the runs."""
    if (key, tuple(values)) == ("template", ("raw",)):
        return None  # a task that takes no template reads its text raw
    if (key, tuple(values)) == ("cache.positions", ("original",)) and any(map(_keeps_original_positions, trees)):
        return None
    if not all(why_unused(key, tree) for tree in trees):
        return None
    require_all_known([key], [*GROUPS, *user_keys(trees)])
    return f"{key} applies to no run here: {why_unused(key, trees[0])}."


def applicable(tree: Mapping[str, Any]) -> Tree:
    """Copies a run's settings without the groups and keys that do not apply to it."""
    kept = {group: copy.deepcopy(value) for group, value in tree.items() if why_unused(group, tree) is None}
    for group, section in kept.items():
        if isinstance(section, dict):
            kept[group] = {leaf: value for leaf, value in section.items() if not why_unused(f"{group}.{leaf}", tree)}
    if "_target_" in kept["cache"]:  # only now, since the checks above need the class of a saved copy
        kept["cache"]["_target_"] = plain_target(str(kept["cache"]["_target_"]))
    return kept


def effective_settings(settings: Settings) -> dict[str, Any]:
    """The dotted keys that apply to a run and take effect in it. A manifest holds these."""
    unread = {*COMMAND_KEYS, *unread_keys(settings.sampling)}
    if settings.task.writes_prompts:
        unread.discard("seed")
    return {key: value for key, value in dotted(applicable(settings.as_tree())).items() if key not in unread}


def _has_ratio(cache: Mapping[str, Any]) -> bool:
    return cache.get("ratio") is not None and find_strategy(cache.get("_target_")).has_built_in("ratio")


def _keeps_original_positions(tree: Mapping[str, Any]) -> bool:
    return issubclass(class_of("cache", tree), Scored | PromptScored)
