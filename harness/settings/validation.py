"""Turns a composed config into typed settings, or into one sentence on what is wrong."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationError

from harness.errors import InputError
from harness.files.secrets import add_key_variable, first_secret, has_login
from harness.metrics.requested import metric_entries
from harness.schema import SectionT, dotted, group_of
from harness.settings.applicability import applicable, class_of
from harness.settings.keys import CLASSES, KNOWN_KEYS, UNSET_WORDS, require_all_known
from harness.settings.model import checked_url, require_variable_name
from harness.settings.providers import PROVIDERS
from harness.settings.run import Settings
from harness.settings.sampling import FROM_CHECKPOINT
from harness.wording import suggest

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


def to_settings(tree: Mapping[str, Any], extra_keys: Collection[str] = ()) -> Settings:
    """Checks one cell. `extra_keys` are those that users' strategies add to its sweep."""
    require_all_known(dotted(tree), extra_keys)
    values = applicable(tree)
    _require_server(values["model"])
    require_no_secret(dotted(values))
    values["metrics"] = checked_metrics(values.get("metrics"))
    values["cache"].pop("_target_", None)
    for group in CLASSES:
        values[group] = validated(class_of(group, tree), values[group], group)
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


def validated(section: type[SectionT], values: Mapping[str, Any], group: str | None = None) -> SectionT:
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError(_explain(error, [group] if group else [])) from None


def _explain(error: ValidationError, prefix: list[str]) -> str:
    # A union reports one problem for each of its members, all at the same key.
    located = [(".".join(map(str, [*prefix, *problem["loc"]][:2])), problem) for problem in error.errors()]
    key, first = located[0]
    if first["type"] == "missing":
        return f"{key} needs a value."
    shown = f"{key}={'null' if first['input'] is None else first['input']}"
    if first["type"] == "value_error":
        reason = first["ctx"]["error"]
        return f"{shown}: {reason}." if key in KNOWN_KEYS else f"{reason}."

    problems = [problem for place, problem in located if place == key]
    if len(problems) == 1 and first["type"] == "literal_error" and "'" in first["ctx"]["expected"]:
        choices = re.findall(r"'([^']*)'", first["ctx"]["expected"])
        return f"{shown} is not a choice. {suggest(str(first['input']), choices)}"
    needs = [
        _NEEDS[problem["type"]].format(**problem.get("ctx", {})) if problem["type"] in _NEEDS else problem["msg"]
        for problem in problems
    ]
    if isinstance(first["input"], str) and re.fullmatch(r"[-+.\d]+|true|false", first["input"]):
        shown = f'{key}="{first["input"]}", which is text,'
    return f"{shown} is not valid: it must be {' or '.join(dict.fromkeys(needs))}."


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
