"""Reads one argument: KEY=VALUE in Hydra's grammar, --KEY VALUE, or a key and value from Python."""

import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hydra.core.override_parser.types import Glob, IntervalSweep, Override, Transformer
from hydra.errors import HydraException

from harness.cache import Strategy
from harness.config.hydra_bridge import MOST_CELLS, Catalogue
from harness.config.interpolation import escape_interpolation
from harness.errors import InputError
from harness.files.text import MOST_DIGITS, TOO_LONG_A_NUMBER, is_digit_limit
from harness.settings.keys import (
    ESCAPED_KEYS,
    LIST_KEYS,
    PROSE_KEYS,
    TEMPLATE_VARIABLES,
    TEXT_KEYS,
    is_literal_text,
    require_possible,
)
from harness.settings.other_tools import other_name
from harness.settings.validation import how_to_sweep
from harness.wording import suggest

_PLAIN_WORD = re.compile(r"[A-Za-z_/][\w./-]*", re.ASCII)
_NOT_TEXT = ("null", "true", "false", "inf", "nan")
_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}
_SOURCES = {"model": "a hub id or folder, type model.name", "prompts": "a file, type prompts.path"}


@dataclass(frozen=True)
class Axis:
    """A group or key, and the values that a sweep gives it: just one if it is not swept."""

    key: str
    values: tuple[Any, ...]
    argument: str = ""  # the same in Hydra's grammar
    literal: bool = False  # `${...}` in the values is text
    typed_as: str | None = None  # another tool's name for the key


def require_few_cells(count: int, subject: str = "This sweep") -> None:
    if count > MOST_CELLS:
        raise InputError(f"{subject} has {count:,} cells, and the limit is {MOST_CELLS:,}. Narrow it, or split it.")


def read_flag(key: str, text: str, catalogue: Catalogue, searching: bool) -> Axis:
    """Reads `--KEY VALUE`. The shell has already said where the value ends, so text needs no further quotes."""
    is_list = key in LIST_KEYS and text.startswith("[") and text.endswith("]")
    if key in TEXT_KEYS and not is_list and (key in PROSE_KEYS or text != "null"):
        return replace(read_axis(as_text_override(key, text), catalogue), literal=True)
    if key.startswith(TEMPLATE_VARIABLES) and not re.fullmatch(r"""[-+.\w]+|[\[{"'].*""", text, re.ASCII):
        return read_axis(as_text_override(key, text), catalogue)
    return read_axis(f"{key}={text}", catalogue, searching)


def read_value(key: str, value: Any, catalogue: Catalogue) -> Axis:
    """Reads a value from Python, which is never swept or interpolated."""
    if key in catalogue.groups:
        return Axis(key, (read_option(key, value, catalogue),))
    require_possible(key, catalogue.groups)
    if key.endswith("._target_") and isinstance(value, type):
        name = value.target() if issubclass(value, Strategy) else f"{value.__module__}.{value.__qualname__}"
        raise InputError(f"{key} must be the name of a class, and not the class itself. Give it {name!r}.")
    plain = as_plain_data(value)
    _require_short_numbers(key, plain)
    return Axis(key, (plain,), literal=True)


def _require_short_numbers(key: str, value: Any) -> None:
    """Refuses a number that the saved config could not give back."""
    if isinstance(value, int) and abs(value) >= 10**MOST_DIGITS:
        raise InputError(f"{key}: {TOO_LONG_A_NUMBER}.")
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _require_short_numbers(key, item)


def as_plain_data(value: Any) -> Any:
    """Turns a Python caller's tuples, paths and numpy values into what a YAML file would hold."""
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [as_plain_data(item) for item in value]
    if type(value).__module__ == "numpy":  # as from a loop over an array or a table
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def read_axis(argument: str, catalogue: Catalogue, searching: bool = False) -> Axis:
    """Reads `KEY=VALUE`. Under a search, a range stands as its two ends."""
    name, equals, text = argument.partition("=")
    key = name.lstrip("+")
    if key.startswith("~"):
        raise InputError(f"{argument}: keys cannot be deleted. Give {key[1:]} another value, or null.")
    if not equals and argument.endswith((".yaml", ".yml")):
        raise InputError(f"To start from a config file, type --config {argument}")
    if not equals:
        raise InputError(f"'{argument}' is not of the form KEY=VALUE. --help lists the groups and keys.")
    if other_name(key):
        return read_named(key, text, lambda ours: read_axis(f"{ours}={text}", catalogue, searching))
    if key not in catalogue.groups:
        require_possible(key, catalogue.groups)
    if key in TEXT_KEYS and text.isdecimal() and len(text) > MOST_DIGITS:
        argument = as_text_override(key, text)

    try:
        override = catalogue.parse(argument)
        values = _values(override, searching)
    except HydraException as error:
        hint = f"If it is text, type {quoted(key, text)}"
        if key not in PROSE_KEYS and text.endswith(","):
            hint = "A sweep's values take no space after their commas."
        if key in LIST_KEYS and text.startswith("[") and text.endswith("]"):
            items = ",".join(_in_quotes(item.strip().strip("'\"")) for item in text[1:-1].split(","))
            hint = f"Quote each item, as in {shlex.quote(f'{key}=[{items}]')}"
        raise InputError(f"Hydra's grammar cannot read {argument}\n{hint}") from error
    except (ValueError, OverflowError) as error:
        if isinstance(error, ValueError) and not is_digit_limit(error):
            raise
        raise InputError(f"{key}: {TOO_LONG_A_NUMBER}.") from None
    if not values:
        raise InputError(f"{argument} gives no values to run.")

    if key in catalogue.groups:
        options = tuple(read_option(key, value, catalogue) for value in values)
        return Axis(key, options, f"{key}={','.join(map(str, options))}")
    if key in PROSE_KEYS and len(values) > 1 and re.match(r"""[^'"\[(]*,\s""", text):
        raise InputError(f"The comma in {key} would start a sweep. For one text, type {quoted(key, text)}")
    if key in TEXT_KEYS:
        values = _as_typed(values, text)
        if all(isinstance(value, str) for value in values):
            text = ",".join(map(_in_quotes, values))  # so that a sweeper too reads them as text
    _require_short_numbers(key, values)
    if key in ESCAPED_KEYS:
        values = [_unescaped(value) for value in values]
    return Axis(key, tuple(values), f"{key}={text}")


def quoted(key: str, text: str) -> str:
    """The argument that carries `text` unchanged through both a shell and Hydra."""
    return shlex.quote(as_text_override(key, text))


def as_text_override(key: str, text: str) -> str:
    return f"{key}={_in_quotes(text)}"


def _in_quotes(text: str) -> str:
    escaped = re.sub(r'(\\*)("|\Z)', lambda match: match[1] * 2 + ('\\"' if match[2] else ""), text)
    return f'"{escaped}"'


def _values(override: Override, searching: bool) -> list[Any]:
    value = override.value()
    if not override.is_sweep_override():
        return [value]
    if isinstance(value, IntervalSweep):
        if not searching:
            raise InputError(
                f"{override.input_line} has no end of values. List them, use range(start,stop,step), "
                "or search with hydra/sweeper=optuna."
            )
        return [value.start, value.end]
    if isinstance(value, Glob) and override.key_or_group == "cache" and "kvpress" not in value.include:
        # It is no method by itself, and needs a press and an extra.
        return [option for option in override.sweep_iterator(_plain) if option != "kvpress"]
    if not override.is_range_sweep():
        return list(override.sweep_iterator(_plain))
    span: Any = value
    count = _length(override, span)
    if count > MOST_CELLS:
        if searching:
            return [span.start, span.start + (count - 1) * span.step]
        require_few_cells(count, str(override.input_line))
    steps: list[Any] = list(override.sweep_iterator(Transformer.identity))
    return [steps[0], steps[-1]] if searching and len(steps) > 2 else steps


def _length(override: Override, span: Any) -> int:
    steps = (span.stop - span.start) / span.step if span.step else math.inf
    if not math.isfinite(steps):
        raise InputError(f"{override.input_line} never reaches its end.")
    return math.ceil(round(float(steps), 9))


def _plain(element: Any) -> Any:
    if isinstance(element, list):
        return [_plain(item) for item in element]
    if isinstance(element, dict):
        return {key: _plain(item) for key, item in element.items()}
    return getattr(element, "text", element)


def read_option(group: str, value: object, catalogue: Catalogue) -> str | None:
    if group == "experiment" and value in (None, "none"):
        return None
    options = catalogue.options(group)
    if str(value) not in options:
        hints = []
        if group not in _SOURCES or "/" not in str(value):
            hints.append(suggest(str(value), options))
        if group in _SOURCES:
            hints.append(f"For {_SOURCES[group]}={value}")
        if group == "cache" and re.fullmatch(r"\w+([.:]\w+)+", str(value)):
            key = "cache=kvpress cache.press" if str(value).startswith("kvpress.") else "cache"
            hints = [f"For a class, type {key}._target_={value}"]
        raise InputError(f"There is no option {group}={value}. {how_to_sweep(group, value) or ' '.join(hints)}")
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
    # The grammar has no way to spell a newline, the commonest stop string and separator.
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], value) if isinstance(value, str) else value


def spelled(key: str, value: Any) -> str:
    """Spells a value so that Hydra's grammar reads it back unchanged."""
    if isinstance(value, list | tuple):
        return f"[{','.join(spelled(key, item) for item in value)}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{spelled(key, item)}" for name, item in value.items()) + "}"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN_WORD.fullmatch(value) and value.lower() not in _NOT_TEXT:
        return value
    if key in ESCAPED_KEYS:
        value = value.replace("\\", "\\\\").replace("\n", r"\n").replace("\t", r"\t")
    if not is_literal_text(key):
        value = escape_interpolation(value)
    return _in_quotes(value)


def read_named(name: str, value: object, read: Callable[[str], Axis]) -> Axis:
    """Reads a value that may have another tool's name. `read` reads the value under a key of ours."""
    other = other_name(name)
    if other is None:
        return read(name)
    axis = Axis(other.key, (_as_switch(name, value),)) if other.is_switch else read(other.key)
    return replace(axis, values=tuple(map(other.convert, axis.values)), typed_as=name)


def _as_switch(name: str, value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "false"):
        raise InputError(f"{name}={value} is not valid: it must be true or false.")
    return word == "true"
