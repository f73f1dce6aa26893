"""A user's or a saved config file, and the files that its `base_config` names, as layers."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from harness.config.hydra_bridge import Catalogue
from harness.config.merging import Layer, by_key
from harness.config.overrides import Axis, read_axis, read_named, read_option
from harness.errors import InputError
from harness.files.text import MOST_SETTINGS_BYTES, read_text
from harness.files.yaml_text import YamlReader
from harness.settings.keys import (
    GROUPS,
    KNOWN_KEYS,
    LIST_KEYS,
    OPEN_PREFIXES,
    PATH_KEYS,
    TEMPLATE_VARIABLES,
    TEXT_KEYS,
    is_literal_text,
    require_all_possible,
)
from harness.settings.other_tools import other_name, our_key
from harness.store.layout import run_of_config


def read_keys(path: Path) -> dict[str, Any]:
    """Reads one file as dotted keys. A key that takes text gets even a number as it was written."""
    reader = YamlReader(read_text(path, MOST_SETTINGS_BYTES), path, fast=run_of_config(path) is not None)
    documents = [node for node in reader.documents if node.value != ""]
    if len(documents) > 1:
        raise reader.error(documents[1], "a second document begins here, and a config is one. Remove the --- line")
    if not documents or not isinstance(documents[0], yaml.MappingNode):
        raise InputError(f"{path} holds no settings. Write a line for each, such as `sampling.temperature: 0.7`.")
    return _keys(reader, documents[0], "", 0)


def _keys(reader: YamlReader, mapping: yaml.MappingNode, prefix: str, depth: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, node in reader.entries(mapping, depth).items():
        key = prefix + name
        if isinstance(node, yaml.MappingNode) and node.value and not key.startswith(TEMPLATE_VARIABLES):
            values = _keys(reader, node, f"{key}.", depth + 1)
        else:
            is_text = our_key(key) in TEXT_KEYS or key == "base_config"
            values = {key: reader.value(node, "text" if is_text else "typed", depth)}
        repeated = found.keys() & values.keys()
        if repeated:
            raise reader.error(node, f"{min(repeated)} is set twice")
        found |= values
    return found


_SWEEP = "hydra.sweeper.params."


def read_files(path: Path) -> dict[Path, dict[str, Any]]:
    """The keys of a file and of its bases, the deepest base first."""
    files: dict[Path, dict[str, Any]] = {}
    if path.expanduser().is_dir():
        raise InputError(f"{path} is a folder, and --config takes a file. To repeat saved runs, type rerun {path}")
    file: Path | None = path.expanduser()
    while file is not None:
        if any(file.samefile(other) for other in files):
            raise InputError(f"base_config goes in a circle: {path} leads back to {file}.")
        files[file] = read_keys(file)
        with _within(file):
            file = _base(file, files[file].pop("base_config", None))
    return dict(reversed(files.items()))


def as_layers(files: Mapping[Path, dict[str, Any]], catalogue: Catalogue, searching: bool) -> list[Layer]:
    layers = []
    for file, values in files.items():
        with _within(file):
            axes = _axes(dict(values), catalogue, searching)
            layers.append(Layer(by_key(replace(axis, literal=True) for axis in axes), file))
    return layers


@contextmanager
def _within(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from None


def _base(file: Path, name: object) -> Path | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise InputError("base_config names one file, which may name a base of its own.")
    given = Path(name).expanduser()
    beside = Path(os.path.normpath(file.resolve().parent / given))
    if not beside.is_file() and not given.is_file():
        raise InputError(f"base_config names {name}, and there is no file {beside}.")
    return beside if beside.is_file() else given


def _axes(values: dict[str, Any], catalogue: Catalogue, searching: bool) -> Iterator[Axis]:
    yield from _defaults(values.pop("defaults", []), catalogue)
    swept = {key.removeprefix(_SWEEP): values.pop(key) for key in list(values) if key.startswith(_SWEEP)}
    for key in values:
        if key.partition(".")[0] == "hydra":
            raise InputError(f"{key} could run code, so a file cannot set it. Type it on the command line.")
    require_all_possible([*(key for key in values if not other_name(key)), *swept], [*catalogue.groups, *GROUPS])
    for key, value in values.items():
        if key not in catalogue.groups and key not in GROUPS:
            yield read_named(key, value, partial(_plain_axis, value=value))
        elif value not in (None, {}):
            yield Axis(key, (read_option(key, value, catalogue),))
    for key, text in swept.items():
        if isinstance(text, list):
            raise InputError(f"write the values of {_SWEEP}{key} as on the command line, without brackets.")
        yield read_axis(f"{key}={'null' if text is None else text}", catalogue, searching)


def _defaults(entries: object, catalogue: Catalogue) -> Iterator[Axis]:
    """Reads a `defaults` list, which is Hydra's own way to pick options: `- override /cache: sink`."""
    for entry in entries if isinstance(entries, list) else [entries]:
        if entry == "_self_":
            continue
        picks = entry.items() if isinstance(entry, dict) else [(str(entry), None)]
        for name, option in picks:
            group = name.removeprefix("override ").strip(" /")
            if group not in catalogue.groups:
                raise InputError(f"defaults picks options, as in `- cache: sink`, and {group} is no group.")
            yield Axis(group, (read_option(group, option, catalogue),))


def _plain_axis(key: str, value: object) -> Axis:
    is_open = f"{key}.".startswith(OPEN_PREFIXES) or key not in KNOWN_KEYS  # a strategy checks its own keys
    if isinstance(value, list) and key not in LIST_KEYS and not is_open:
        raise InputError(f"{key} takes one value. To sweep it, write `{_SWEEP}{key}: {','.join(map(str, value))}`.")
    if isinstance(value, str) and "${" in value and not is_literal_text(key) and key not in PATH_KEYS:
        raise InputError(f"{key} holds ${{...}}, and a file's values do not interpolate. Type it on the command line.")
    return Axis(key, (value,))
