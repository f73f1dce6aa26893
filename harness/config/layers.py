"""Lays the sources of settings over one another, so that later ones win."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config.hydra_bridge import Catalogue
from harness.config.overrides import Axis
from harness.errors import InputError, first_line
from harness.settings import applicability as keys
from harness.settings.sections import dotted

Tree = dict[str, Any]

# What belongs to one model or strategy, and is dropped when a later source picks another.
_TIED_TO_VALUE: dict[str, Tree] = {
    "model.name": {"model.revision": None, "model.sha256": None, "model.trust_remote_code": False},
    "model.adapters": {"model.adapter_revisions": []},
    "cache._target_": {"cache.name": None},
}
# A preset's adapters belong to its model. A file's or an argument's stay, as the model may only have been moved.
_PRESET_ADAPTERS: Tree = {"model.adapters": [], "model.adapter_revisions": []}
# What is dropped when a later source names where the prompts or the template come from.
_TIED_TO_SOURCE = {
    "prompts.name": ("prompts.path", "prompts.message", "prompts.url", "prompts.sha256"),
    "prompts.path": ("prompts.message", "prompts.sha256"),
    "prompts.message": ("prompts.path", "prompts.sha256"),
    "prompts.field": ("prompts.format",),
    "prompts.format": ("prompts.field",),
    "template.path": ("template.sha256",),
}


@dataclass(frozen=True)
class Layer:
    """One source of settings: an experiment's sweep, a file, or arguments."""

    axes: Mapping[str, Axis]
    file: Path | None = None
    # Hydra lays an experiment over every option. The options of any other source must win over the experiment.
    is_experiment: bool = False


def winners(layers: Sequence[Layer]) -> dict[str, Axis]:
    return {key: axis for layer in layers for key, axis in layer.axes.items()}


def unswept(layer: Layer, later: Sequence[Layer], catalogue: Catalogue, notes: list[str]) -> Layer:
    """Without the sweeps over keys that a later source's option sets."""
    axes, winning = dict(layer.axes), winners(later)
    for group in (axis for key, axis in winning.items() if key in keys.GROUPS):
        options = [dotted(catalogue.own_values(group.key, option)) for option in group.values]
        for key, axis in layer.axes.items():
            if len(axis.values) > 1 and key not in winning and all(key in option for option in options):
                axes[key] = replace(axis, values=axis.values[:1])
                notes.append(f"Warning: {group.key}={','.join(group.values)} sets {key}, which is therefore not swept.")
    return replace(layer, axes=axes)


def narrowed(layer: Layer, point: Mapping[str, Axis]) -> Layer:
    """With its sweeps at one point. Each value stays in its own layer, and so wins over no more than the sweep did."""
    swept = {key: axis for key, axis in layer.axes.items() if len(axis.values) > 1 and key in point}
    return replace(layer, axes={**layer.axes, **{key: replace(swept[key], values=point[key].values) for key in swept}})


def cell_count(layers: Sequence[Layer]) -> int:
    return math.prod(len(axis.values) for axis in winners(layers).values() if axis.key != "experiment")


def trees(base: Callable[[dict[str, str]], Tree], layers: Sequence[Layer], catalogue: Catalogue) -> Iterator[Tree]:
    """Every cell. `base` gives the config for a choice of options; Hydra would fail a key that one of them lacks."""
    axes = [axis for axis in winners(layers).values() if axis.key != "experiment"]
    tied = _TIED_TO_VALUE
    if "model.adapters" not in winners([layer for layer in layers if not layer.is_experiment]):
        tied = tied | {"model.name": tied["model.name"] | _PRESET_ADAPTERS}
    for choices in _points([axis for axis in axes if axis.key in keys.GROUPS]):
        config = base(choices)
        for values in _points([axis for axis in axes if axis.key not in keys.GROUPS]):
            tree = copy.deepcopy(config)
            for layer in layers:
                for step in _values_of(layer, layers, choices | values, catalogue):
                    _lay(tree, step, tied)
            _name_cache(tree)
            yield _resolved(tree)


def _points(axes: Sequence[Axis]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*(axis.values for axis in axes)):
        yield {axis.key: value for axis, value in zip(axes, values, strict=True)}


def _values_of(
    layer: Layer, layers: Sequence[Layer], point: Mapping[str, Any], catalogue: Catalogue
) -> tuple[Tree, Tree]:
    """What a layer sets in one cell: the values of its options, then its own."""
    winning = winners(layers)
    options: Tree = {}
    values: Tree = {}
    for key, axis in layer.axes.items():
        value = point[key] if winning[key] is axis and key in point else axis.values[0]
        if key in keys.GROUPS and not layer.is_experiment:
            own = dotted(catalogue.own_values(key, value))
            # A replaced option still says whose the layer's other keys are.
            options |= own if winning[key] is axis else {name: own[name] for name in own.keys() & _TIED_TO_VALUE}
            if key == "cache":
                options.setdefault("cache.name", value)
        elif key not in (*keys.GROUPS, "experiment"):
            values[key] = _protected(value) if axis.literal or keys.is_users_text(key) else value
    return options, values


def _lay(tree: Tree, values: Tree, tied: Mapping[str, Tree]) -> None:
    present = dotted(tree)
    dropped: Tree = {}
    for key, value in values.items():
        if present.get(key) not in (value, [value]):  # one item stands for a list of it
            dropped |= tied.get(key, {})
        if value is not None or present.get(key) is not None:
            dropped |= dict.fromkeys(_TIED_TO_SOURCE.get(key, ()))
    nested(dropped | values, tree)


def nested(values: Mapping[str, Any], tree: Tree | None = None) -> Tree:
    """Dotted keys, laid into `tree` or a new one."""
    tree = {} if tree is None else tree
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[leaf] = copy.deepcopy(value)
    return tree


def _name_cache(tree: Tree) -> None:
    if tree["cache"].get("name") is None:
        tree["cache"]["name"] = str(tree["cache"].get("_target_")).rpartition(".")[2].lower()


class _Protected(str):
    """Text that must come through interpolation as it is."""


def _protected(value: Any) -> Any:
    return _map_texts(value, _Protected)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value


def _resolved(tree: Tree) -> Tree:
    live = {key: value for key, value in dotted(tree).items() if not isinstance(value, _Protected)}
    if missing := [key for key, value in live.items() if value == "???"]:
        raise InputError(f"{missing[0]} needs a value.")
    if "${" not in str(live):
        return cast(Tree, _map_texts(tree, str.__str__))
    try:
        return cast(Tree, OmegaConf.to_container(OmegaConf.create(_map_texts(tree, _escaped)), resolve=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {first_line(error)}") from error


def _escaped(text: str) -> str:
    return escape_interpolation(text) if isinstance(text, _Protected) else text


def escape_interpolation(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", str.__str__(text))
