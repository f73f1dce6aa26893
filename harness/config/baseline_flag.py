"""Reads what `--baseline` asks of a run, as the values that a saved run's manifest would have."""

from typing import Any

from harness.config.compose import Arguments
from harness.config.overrides import as_plain_data, read_axis
from harness.errors import InputError
from harness.records import LABEL_COLUMNS
from harness.settings import dotted
from harness.settings.keys import require_possible


def read_baseline(arguments: Arguments) -> dict[str, Any]:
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
