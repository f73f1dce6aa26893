"""Expands arguments into the cells of a sweep, and checks every cell before anything runs."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.config import keys
from harness.config.hydra_bridge import Catalogue
from harness.config.overrides import Axis, read_axis
from harness.config.validation import to_settings
from harness.errors import InputError, first_line
from harness.settings import Settings, dotted

_GROUPS = ("model", "template", "sampling", "cache", "prompts", "task", "runner")


@dataclass(frozen=True)
class Sweep:
    cells: tuple[Settings, ...]
    typed_keys: frozenset[str]  # named by the user, rather than by a preset


def compose_sweep(arguments: Sequence[str], catalogue: Catalogue | None = None, multirun: bool = True) -> Sweep:
    catalogue = catalogue or Catalogue()
    typed = _read_axes(arguments, catalogue)
    experiments = typed.pop("experiment", Axis("experiment", (None,)))

    trees: list[dict[str, Any]] = []
    may_sweep = multirun
    for experiment in experiments.values:
        preset = _experiment_axes(experiment, catalogue)
        may_sweep = may_sweep or bool(preset)
        trees.extend(_trees(experiment, preset, typed, catalogue))
    for axis in (experiments, *typed.values()):
        if len(axis.values) > 1 and not may_sweep:
            raise InputError(f"{axis.key} has {len(axis.values)} values. Add -m to sweep them, or quote the text.")
        _require_applied(axis, trees)

    cells = tuple(to_settings(tree) for tree in trees)
    if len({cell.out for cell in cells}) > 1:
        raise InputError("out differs between the runs, but a sweep writes one folder. Give it one value.")
    return Sweep(cells, frozenset(typed))


def _read_axes(arguments: Iterable[str], catalogue: Catalogue) -> dict[str, Axis]:
    return {axis.key: axis for axis in (read_axis(argument, catalogue) for argument in arguments)}


def _experiment_axes(experiment: str | None, catalogue: Catalogue) -> dict[str, Axis]:
    params = catalogue.compose({"experiment": experiment}).hydra.sweeper.get("params") or {}
    return _read_axes((f"{key}={value}" for key, value in params.items()), catalogue)


def _points(axes: Sequence[Axis]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*(axis.values for axis in axes)):
        yield {axis.key: value for axis, value in zip(axes, values, strict=True)}


def _trees(
    experiment: str | None, preset: Mapping[str, Axis], typed: Mapping[str, Axis], catalogue: Catalogue
) -> Iterator[dict[str, Any]]:
    """Hydra composes each choice of options once. Values are laid on here, since Hydra fails a key that one lacks."""
    axes = {**preset, **typed}.values()
    for choices in _points([axis for axis in axes if axis.key in catalogue.groups]):
        config = catalogue.compose({"experiment": experiment, **choices})
        cache_option = config.hydra.runtime.choices.get("cache")
        OmegaConf.set_struct(config, False)
        del config["hydra"]
        # Hydra lays an experiment over every option, but an option that the user typed must win.
        options: dict[str, Any] = {}
        for group in (group for group in choices if group in typed and experiment):
            options |= dotted(catalogue.own_values(group, choices[group]))

        for values in _points([axis for axis in axes if axis.key not in catalogue.groups]):
            tree = _with_values(config, values | options | {key: values[key] for key in values if key in typed})
            cache = tree["cache"]
            if cache.get("name") is None:
                class_name = str(cache.get("_target_")).rpartition(".")[2].lower()
                cache["name"] = class_name if "cache._target_" in values else cache_option or class_name
            yield tree


def _with_values(config: DictConfig, values: Mapping[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    if values.get("model.name", config.model.get("name")) != config.model.get("name"):
        # These belong to the preset's model, not to the one named in its place.
        values = {"model.revision": None, "model.trust_remote_code": False, **values}
    if values.keys() & {"prompts.name", "prompts.path", "prompts.message"}:
        values = {"prompts.path": None, "prompts.message": None, **values}
    try:
        for key, value in values.items():
            if key not in keys.PROSE:
                OmegaConf.update(config, key, value, merge=False)
        tree = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise InputError(f"{error.full_key}: {first_line(error)}") from error

    for group in _GROUPS:
        if not isinstance(tree.get(group), dict):
            raise InputError(f"{group} must hold keys. In a config file, pick its option under `defaults:`.")
    for key in keys.PROSE & values.keys():
        group, leaf = key.split(".")
        tree[group][leaf] = values[key]
    return tree


def _require_applied(axis: Axis, trees: Sequence[Mapping[str, Any]]) -> None:
    if axis == Axis("template", ("raw",)):
        return  # true of task=score too, which has no template
    reasons = [keys.why_not(axis.key, tree) for tree in trees]
    if all(reasons):
        raise InputError(f"{axis.key} applies to no run here: {reasons[0]}.")
