"""Turns a composed config into typed settings, or into one sentence on what is wrong."""

import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from harness.cache import find_strategy
from harness.errors import InputError, suggest
from harness.metrics.requested import metric_entries
from harness.schema import Section
from harness.settings import applicability as keys
from harness.settings.secrets import require_no_secret
from harness.settings.sections import FROM_CHECKPOINT, Settings, dotted

SectionT = TypeVar("SectionT", bound=Section)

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
    "less_than_equal": "at most {le:g}",
    "literal_error": "{expected}",
}


def to_settings(tree: Mapping[str, Any], outside_keys: Collection[str] = ()) -> Settings:
    """`outside_keys` are those that a sweep's strategies from outside the harness add."""
    for key in dotted(tree):
        keys.require_known(key, outside_keys)
    values = keys.applicable(tree)
    require_no_secret(dotted(values))
    values["metrics"] = checked_metrics(values.get("metrics"))
    values["cache"] = validated(find_strategy(values["cache"].pop("_target_", None)), values["cache"], "cache")

    # These are left unset, so that the checkpoint can fill them.
    sampling = values.get("sampling", {})
    if sampling.get("repetition_penalty") == "auto":
        del sampling["repetition_penalty"]
    if sampling.get("from_checkpoint"):
        values["sampling"] = {key: value for key, value in sampling.items() if value != FROM_CHECKPOINT}
    return validated(Settings, values)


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
        return f"{shown}: {reason}." if key in keys.KNOWN else f"{reason}."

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
