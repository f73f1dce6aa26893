"""Decides which keys apply to a run, and turns them into typed settings or into one sentence on what is wrong."""

import copy
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from harness.cache import PromptScored, Scored, find_strategy
from harness.cache.wrapped import with_defaults
from harness.errors import InputError
from harness.files.secrets import add_key_variable, first_secret, has_login
from harness.files.user_code import plain_target
from harness.metrics.requested import metric_entries
from harness.schema import Section, SectionT, Tree, dotted, group_of
from harness.settings.keys import (
    CLASSES,
    COMMAND_KEYS,
    GROUPS,
    KNOWN_KEYS,
    LIST_KEYS,
    ROLES,
    UNSET_WORDS,
    require_all_known,
    unread_keys,
    user_keys,
)
from harness.settings.model import checked_url, require_variable_name
from harness.settings.providers import PROVIDERS
from harness.settings.run import Settings
from harness.settings.sampling import FROM_CHECKPOINT
from harness.tasks import find_task
from harness.wording import listed, suggest

_NEEDS = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "string_too_short": "text that is not empty",
    "string_pattern_mismatch": "64 hexadecimal digits",
    "dict_type": "a mapping, such as {{name: value}}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:,.12g}",
    "too_long": "a list of at most {max_length:,}",
    "literal_error": "{expected}",
}
_SINGLE_VALUE_PROBLEMS = ("int_type", "float_type", "bool_type", "string_type", "literal_error")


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
        return task.why_unused or f"task={tree['task']['kind']} does not read it"
    roles = ROLES.get(f"{group}.{leaf}")
    if group in CLASSES and leaf not in ("", "_target_") and leaf not in class_of(group, tree).model_fields:
        owners = [option_name(cls) for cls in CLASSES[group] if leaf in cls.model_fields] or ["a class of your own"]
        reason = f"it belongs to {group}={listed(owners, 'or')}"
        return f"{reason}; {roles.hint}" if roles and roles.hint else reason
    if group == "cache" and (unused := find_strategy(tree["cache"].get("_target_")).why_unused(leaf, tree["cache"])):
        return unused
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


def _keeps_original_positions(tree: Mapping[str, Any]) -> bool:
    return issubclass(class_of("cache", tree), Scored | PromptScored)


def to_settings(tree: Mapping[str, Any], extra_keys: Collection[str] = ()) -> Settings:
    """Checks one cell. `extra_keys` are those that users' strategies add to its sweep."""
    require_all_known(dotted(tree), extra_keys)
    values = applicable(tree)
    _require_server(values["model"])
    require_no_secret(dotted(values))
    values["metrics"] = checked_metrics(values.get("metrics"))
    values["cache"].pop("_target_", None)
    seed = tree.get("seed")
    seed = seed if type(seed) is int and seed >= 0 else None  # a bad one is refused below, under its own key
    for group in CLASSES:
        section = class_of(group, tree)
        values[group] = validated(section, with_defaults(section, values[group], seed), group, seed)
    values["sampling"] = _without_unset(values.get("sampling", {}))
    return validated(Settings, values)


def _require_server(model: Mapping[str, Any]) -> None:
    """Comes before the other checks, whose messages would quote a key that was typed in the wrong place."""
    server = model.get("server")
    if server is None:
        return
    if str(server) not in PROVIDERS:
        raise InputError(
            f"model.server={server} is not a choice. {suggest(str(server), list(filter(None, PROVIDERS)))}"
        )
    if PROVIDERS[server].needs_url:
        checked_url(model.get("url"))
        require_variable_name(model.get("api_key_env"))
    if model.get("name") is None:
        raise InputError("model=server needs model.name: the name under which the server offers the model.")


def _without_unset(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the keys that the checkpoint is to fill."""
    unset = {name: [word] for name, word in group_of(UNSET_WORDS, "sampling").items()}
    if sampling.get("from_checkpoint"):
        unset = {name: [*unset.get(name, ()), FROM_CHECKPOINT] for name in sampling}
    return {name: value for name, value in sampling.items() if value not in unset.get(name, ())}


def checked_metrics(value: object) -> tuple[dict[str, Any], ...]:
    require_no_secret({"metrics": value})
    try:
        return metric_entries(value)
    except ValueError as error:
        raise InputError(f"metrics: {error}.") from None


def validated(
    section: type[SectionT], values: Mapping[str, Any], group: str | None = None, seed: int | None = None
) -> SectionT:
    """Wrapped strategies follow `seed`."""
    try:
        return section.model_validate(values, context={"seed": seed})
    except ValidationError as error:
        raise InputError(_explain(error, values, group)) from None


def _key_at(place: Sequence[int | str], values: Any, group: str | None) -> str:
    """The key that a problem's place names. A place goes on into a list's items and a union's members."""
    depth = 0
    while group == "cache" and depth < len(place) and isinstance(values, Mapping):
        values = values.get(place[depth])
        depth += 1
    return ".".join(map(str, [group, *place[: max(1, depth)]] if group else place[:2]))


def _explain(error: ValidationError, values: Mapping[str, Any], group: str | None) -> str:
    # A union reports one problem for each of its members, all at the same key.
    located = [(_key_at(problem["loc"], values, group), problem) for problem in error.errors()]
    key, first = located[0]
    if first["type"] == "missing":
        return f"{key} needs a value."
    if first["type"] == "extra_forbidden":
        return f"There is no key {key}."
    shown = f"{key}={'null' if first['input'] is None else first['input']}"
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"])
        if key.startswith("cache.") and (key not in KNOWN_KEYS or isinstance(first["input"], Mapping)):
            return ("" if reason.startswith(key) else f"{key}: ") + reason + ("" if reason.endswith("?") else ".")
        return f"{shown}: {reason}." if key in KNOWN_KEYS else f"{reason}."

    problems = [problem for place, problem in located if place == key]
    if len(problems) == 1 and first["type"] == "literal_error" and "'" in first["ctx"]["expected"]:
        choices = re.findall(r"'([^']*)'", first["ctx"]["expected"])
        return f"{shown} is not a choice. {how_to_sweep(key, first['input']) or suggest(str(first['input']), choices)}"
    needs = [
        _NEEDS[problem["type"]].format(**problem.get("ctx", {})) if problem["type"] in _NEEDS else problem["msg"]
        for problem in problems
    ]
    if isinstance(first["input"], str) and re.fullmatch(r"[-+.\d]+|true|false", first["input"]):
        shown = f'{key}="{first["input"]}", which is text,'
    advice = _advice(key, first["input"], first["type"])
    return f"{shown} is not valid: it must be {' or '.join(dict.fromkeys(needs))}. {advice}".rstrip()


def _advice(key: str, value: object, problem: str) -> str:
    if problem == "dict_type" and key.startswith("cache.") and isinstance(value, str):
        return f"To name a class, type {key}._target_={value}"
    return how_to_sweep(key, value) if problem in _SINGLE_VALUE_PROBLEMS and key not in LIST_KEYS else ""


def how_to_sweep(key: str, value: object) -> str:
    """Advice for a list that was given as a key's one value. It is empty for any other value."""
    if not (isinstance(value, list) and len(value) > 1):
        return ""
    argument = f"{key}={','.join(map(str, value))}"
    return (
        f"To sweep, type {argument}. In Python, a mapping gives one value to each key, "
        f"and a sweep takes a list of arguments: harness.run([{argument!r}])."
    )


def require_no_secret(settings: Mapping[str, object]) -> None:
    """Blanking a secret is no way out: the saved config could not repeat the run."""
    for key, value in settings.items():
        if key.endswith(".api_key_env") and isinstance(value, str):
            add_key_variable(value)
    found = first_secret((key, str(value)) for key, value in settings.items())
    if found:
        raise InputError(
            f"{found}, and would be saved with the results.\n"
            "Have the code that needs it read the environment. If it is no secret, unset the variable."
        )
    if has_login(str(settings.get("prompts.url"))):
        raise InputError("prompts.url holds a login, and would be saved with the results. Put it in ~/.netrc.")
