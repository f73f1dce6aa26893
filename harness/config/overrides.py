"""Reads one KEY=VALUE argument, in Hydra's grammar."""

import re
import shlex
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.types import Override, Transformer
from hydra.errors import HydraException

from harness.config import keys
from harness.config.hydra_bridge import Catalogue
from harness.errors import InputError, suggest

_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


@dataclass(frozen=True)
class Axis:
    """A group or key, and the values that a sweep gives it: just one if it is not swept."""

    key: str
    values: tuple[Any, ...]


def read_axis(argument: str, catalogue: Catalogue) -> Axis:
    name, equals, text = argument.partition("=")
    key = name.lstrip("+")
    if key.startswith("~"):
        raise InputError(f"{argument}: keys cannot be deleted. Give {key[1:]} another value, or null.")
    if not equals:
        raise InputError(f"'{argument}' is not of the form KEY=VALUE. --help lists the groups and keys.")
    if re.match(r"hydra[./]", key):
        raise InputError(f"{key} would have no effect: the harness runs sweeps itself. out=DIR names the folder.")
    if key not in catalogue.groups:
        keys.require_known(key, catalogue.groups)

    try:
        override = catalogue.parse(argument)
        values = _values(override)
    except HydraException as error:
        hint = f"If it is text, type {quoted(key, text)}"
        if key in keys.LISTS and text.startswith("[") and text.endswith("]"):
            items = ",".join(_in_quotes(item.strip().strip("'\"")) for item in text[1:-1].split(","))
            hint = f"Quote each item, as in {shlex.quote(f'{key}=[{items}]')}"
        raise InputError(f"Hydra's grammar cannot read {argument}\n{hint}") from error
    if not values:
        raise InputError(f"{argument} gives no values to run.")

    if key in catalogue.groups:
        return Axis(key, tuple(_option(key, value, catalogue) for value in values))
    if key in keys.PROSE and len(values) > 1 and re.match(r"""[^'"\[(]*,\s""", text):
        raise InputError(f"The comma in {key} would start a sweep. For one text, type {quoted(key, text)}")
    if key in keys.TEXT:
        values = _as_typed(values, text)
    if key == "sampling.stop":
        values = [_unescaped(value) for value in values]
    return Axis(key, tuple(values))


def quoted(key: str, text: str) -> str:
    """The argument that carries `text` unchanged through both a shell and Hydra."""
    return shlex.quote(f"{key}={_in_quotes(text)}")


def _in_quotes(text: str) -> str:
    escaped = re.sub(r'(\\*)("|$)', lambda match: match[1] * 2 + ('\\"' if match[2] else ""), text)
    return f'"{escaped}"'


def _values(override: Override) -> list[Any]:
    if not override.is_sweep_override():
        return [override.value()]
    if not override.is_discrete_sweep():
        raise InputError(f"{override.input_line} has no end of values. List them, or use range(start,stop,step).")
    return list(override.sweep_iterator(Transformer.identity if override.is_range_sweep() else _plain))


def _plain(element: Any) -> Any:
    if isinstance(element, list):
        return [_plain(item) for item in element]
    if isinstance(element, dict):
        return {key: _plain(item) for key, item in element.items()}
    return getattr(element, "text", element)


def _option(group: str, value: object, catalogue: Catalogue) -> str | None:
    if group == "experiment" and value in (None, "none"):
        return None
    options = catalogue.options(group)
    if str(value) not in options:
        hint = f"For a hub id or folder, type model.name={value}" if group == "model" and "/" in str(value) else None
        raise InputError(f"There is no option {group}={value}. {hint or suggest(str(value), options)}")
    return str(value)


def _as_typed(values: list[Any], text: str) -> list[Any]:
    """Undoes the grammar's reading of `1e5` or `true` as a number or flag, for a key that takes text."""
    words = [text] if len(values) == 1 else text.split(",")
    if len(words) != len(values) or "(" in text:
        return values
    return [
        word.strip() if isinstance(value, int | float) else value for value, word in zip(values, words, strict=True)
    ]


def _unescaped(value: Any) -> Any:
    # The grammar has no way to spell a newline, the commonest stop string.
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], value) if isinstance(value, str) else value
