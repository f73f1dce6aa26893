"""Lays the sources of settings over one another, so that later ones win."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.cache.registry import find_strategy
from harness.config.hydra_bridge import Catalogue
from harness.config.interpolation import as_literal
from harness.config.overrides import Axis
from harness.config.sweep_points import point_count, points
from harness.errors import InputError
from harness.files.user_code import plain_target
from harness.schema import Tree, dotted, nested
from harness.settings.keys import DEFAULTS, GROUPS, REPLACED_BY, RESET_BY, is_literal_text
from harness.settings.other_tools import DO_SAMPLE
from harness.settings.sampling import FROM_CHECKPOINT, by_name
from harness.tasks import find_task
from harness.wording import listed

_TEMPERATURE = "sampling.temperature"
_TARGET = "cache._target_"


@dataclass(frozen=True)
class Layer:
    """One source of settings: an experiment's sweep, a file, or arguments."""

    axes: Mapping[str, Axis]
    file: Path | None = None
    # Hydra lays an experiment over every option. The options of any other source must win over the experiment.
    is_experiment: bool = False


def winners(layers: Sequence[Layer]) -> dict[str, Axis]:
    return {key: axis for layer in layers for key, axis in layer.axes.items()}


def drop_overridden_sweeps(layer: Layer, later: Sequence[Layer], catalogue: Catalogue, notes: list[str]) -> Layer:
    """A later source's option overrides a sweep over any key that it sets, and a `_target_` one over caches."""
    axes = dict(layer.axes)
    winning = winners(later)
    for group in (axis for key, axis in winning.items() if key in GROUPS):
        options = [dotted(catalogue.option_values(group.key, option)) for option in group.values]
        for key, axis in layer.axes.items():
            if len(axis.values) > 1 and key not in winning and all(key in option for option in options):
                axes[key] = replace(axis, values=axis.values[:1])
                notes.append(f"Warning: {group.key}={','.join(group.values)} sets {key}, which is therefore not swept.")
    target = winners([layer, *later]).get(_TARGET)
    if target and "cache" not in winning and (swept := _swept_targets(layer, catalogue)):
        caches = axes["cache"]
        axes["cache"] = replace(caches, values=caches.values[:1])
        note = f"Warning: {_TARGET} takes the place of cache={','.join(caches.values)}, which is therefore not swept."
        notes.append(note if set(swept) <= set(map(str, target.values)) else f"{note} {_how_to_run_all(swept, target)}")
    return replace(layer, axes=axes)


def require_one_cache_sweep(typed: Layer, catalogue: Catalogue) -> None:
    if _TARGET in typed.axes and (swept := _swept_targets(typed, catalogue)):
        raise InputError(
            f"{_TARGET} would take the place of every cache in cache={','.join(typed.axes['cache'].values)}. "
            + _how_to_run_all(swept, typed.axes[_TARGET])
        )


def _swept_targets(layer: Layer, catalogue: Catalogue) -> list[str]:
    """The classes of a sweep over `cache`. There are none if its options differ only in their other keys."""
    options = layer.axes["cache"].values if "cache" in layer.axes else ()
    named = (dotted(catalogue.option_values("cache", option)).get(_TARGET) for option in options)
    targets = list(dict.fromkeys(filter(None, named)))
    return targets if len(targets) > 1 else []


def _how_to_run_all(swept: Sequence[str], target: Axis) -> str:
    return f"To run them all, type only {_TARGET}={','.join(dict.fromkeys(map(str, [*swept, *target.values])))}"


def narrowed(layer: Layer, point: Mapping[str, Axis]) -> Layer:
    """The layer with its sweeps at one point.

    Each value stays in its own layer, and so wins over no more than the sweep did.
    """
    axes = dict(layer.axes)
    for key, axis in layer.axes.items():
        if len(axis.values) > 1 and key in point:
            axes[key] = replace(axis, values=point[key].values)
    return replace(layer, axes=axes)


def cell_count(layers: Sequence[Layer]) -> int:
    """The cells under one of the layers' experiments."""
    axes = winners(layers)
    return point_count(axes) // (len(axes["experiment"].values) if "experiment" in axes else 1)


def cell_trees(
    base: Callable[[dict[str, str]], Tree], layers: Sequence[Layer], catalogue: Catalogue, experiment: str | None = None
) -> Iterator[Tree]:
    """Yields an experiment's cells, with their `${...}` unresolved. `base` gives the config for a choice of options."""
    reset_by = dict(RESET_BY)
    # A preset's adapters belong to its model. A file's or an argument's stay, as the model may only have been moved.
    if "model.adapters" not in winners([layer for layer in layers if not layer.is_experiment]):
        reset_by["model.name"] += ("model.adapters", *RESET_BY["model.adapters"])
    of_experiment = (point for point in points(winners(layers)) if point.get("experiment", experiment) == experiment)
    for choices, alike in itertools.groupby(
        of_experiment, lambda point: {key: point[key] for key in point if key in GROUPS}
    ):
        config = base(choices)
        for point in alike:
            tree = copy.deepcopy(config)
            for layer in layers:
                for step in _values_of(layer, layers, point, catalogue):
                    _lay(tree, step, reset_by)
            _name_cache(tree)
            yield tree


def _values_of(
    layer: Layer, layers: Sequence[Layer], point: Mapping[str, Any], catalogue: Catalogue
) -> tuple[Tree, Tree]:
    """What a layer sets in one cell: first the values of its options, then those of its keys."""
    winning = winners(layers)
    options: Tree = {}
    values: Tree = {}
    for key, axis in layer.axes.items():
        value = point[key] if winning[key] is axis and key in point else axis.values[0]
        if key in GROUPS and not layer.is_experiment:
            option = dotted(catalogue.option_values(key, value))
            if winning[key] is not axis:
                # A replaced option still says which model or strategy the layer's other keys belong to.
                option = {name: option[name] for name in option.keys() & RESET_BY}
            options |= option
            if key == "cache":
                options.setdefault("cache.name", value)
            if key == "model" and winning[key] is axis:
                options.setdefault("model.server", None)  # a local model's option takes the place of a server
        elif key not in (*GROUPS, "experiment"):
            values[key] = as_literal(value) if axis.literal or is_literal_text(key) else value
    return options, values


def _lay(tree: Tree, values: Tree, reset_by: Mapping[str, Sequence[str]]) -> None:
    """Sets the values, after dropping the keys that belonged to what they replace."""
    _name_processors(tree)
    present = dotted(tree)
    dropped: list[str] = []
    for key, value in values.items():
        if present.get(key) not in (value, [value]):  # one item stands for a list of it
            dropped += reset_by.get(key, ())
        if value is not None or present.get(key) is not None:
            dropped += REPLACED_BY.get(key, ())
    _drop_replaced_arguments(tree, present, values)
    for key, value in ({key: DEFAULTS[key] for key in dropped} | values).items():
        nested({key: value}, tree)
        _name_processors(tree)
    if DO_SAMPLE in values:
        _apply_do_sample(tree["sampling"], sets_temperature="sampling.temperature" in values)


def _drop_replaced_arguments(tree: Tree, present: Mapping[str, Any], values: Tree) -> None:
    """Inside a strategy, a new `_target_` takes none of the arguments of the one that it replaces."""
    for key, target in values.items():
        owner, _, leaf = key.rpartition(".")
        if owner.startswith("cache.") and leaf == "_target_" and present.get(key, target) != target:
            nested({owner: {}}, tree)


def _apply_do_sample(sampling: Tree, sets_temperature: bool) -> None:
    if not sampling.pop("do_sample"):
        sampling["temperature"] = 0.0
    elif not sets_temperature and sampling.get("temperature", 0) == 0:
        sampling["temperature"] = 1.0
    elif sampling.get("temperature") == FROM_CHECKPOINT:
        raise InputError(
            "do_sample=true needs a temperature under sampling=checkpoint, since the checkpoint may ask for greedy "
            "decoding. Set sampling.temperature, or leave do_sample out."
        )


def _name_processors(tree: Tree) -> None:
    tree["sampling"]["processors"] = by_name(tree["sampling"].get("processors"))


def _name_cache(tree: Tree) -> None:
    if tree["cache"].get("name") is None:
        tree["cache"]["name"] = str(tree["cache"].get("_target_")).rpartition(".")[2].lower()


def by_key(axes: Iterable[Axis]) -> dict[str, Axis]:
    """Lets the later of two axes of one key win, unless they go by two names, which would hide that from the user."""
    found: dict[str, Axis] = {}
    for axis in axes:
        earlier = found.get(axis.key, axis)
        if earlier.typed_as != axis.typed_as:
            names = listed([one.typed_as or one.key for one in (earlier, axis)])
            raise InputError(f"{names} both set {axis.key}; keep one of them.")
        found[axis.key] = axis
    return found


def renaming_notes(layers: Sequence[Layer]) -> Iterator[str]:
    sources = [layer.axes for layer in layers]
    renamed = {axis.typed_as: _meaning(axis) for axes in sources for axis in axes.values() if axis.typed_as}
    if renamed:
        readings = [f"{name} as {meaning}" for name, meaning in renamed.items()]
        yield f"The harness reads {listed(readings)}."
    for axes in sources:
        if DO_SAMPLE in axes and _TEMPERATURE in axes:
            (samples,) = axes[DO_SAMPLE].values
            if samples and 0 in axes[_TEMPERATURE].values:
                yield "Warning: temperature=0 makes the answer greedy, although do_sample is true."
            if not samples and any(axes[_TEMPERATURE].values):
                yield "Warning: do_sample is false, which makes the answer greedy, whatever the temperature."


def _meaning(axis: Axis) -> str:
    if axis.key == DO_SAMPLE:
        return f"a {_TEMPERATURE} above 0" if axis.values[0] else f"{_TEMPERATURE}=0"
    return f"cache={axis.values[0]}" if axis.key == "cache" else axis.key


def with_default_schedule(cell: Tree, layers: Sequence[Layer]) -> Tree:
    """Sets the schedule that the method's authors use, where no source names one. It imports a user's strategy."""
    cache = cell["cache"]
    target = cache.get("_target_")
    has_prompts = not find_task(cell["task"].get("kind")).scores_text
    schedule = find_strategy(target).default_schedule(has_prompts, cache)
    if schedule and not any(_is_saved_config_of(layer, plain_target(target)) for layer in layers):
        cache.setdefault("schedule", schedule)
    return cell


def _is_saved_config_of(layer: Layer, target: str) -> bool:
    """A saved config pins its model. Where it names no schedule, its run had the field's default."""
    named = layer.axes.get(_TARGET)
    return layer.file is not None and "model.sha256" in layer.axes and named is not None and target in named.values
