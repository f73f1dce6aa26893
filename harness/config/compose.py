"""Expands arguments and files into the cells of a sweep, and checks every cell before anything runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from harness.config.base_configs import as_layers, read_files
from harness.config.hydra_bridge import Catalogue
from harness.config.layers import Layer, Tree, cell_count, narrowed, trees, unswept, winners
from harness.config.overrides import Axis, read_axis, read_flag, read_value
from harness.config.plugins import Plugins, choose_plugins, is_for_hydra
from harness.config.trust import require_trust
from harness.errors import InputError
from harness.files.limits import require_few_cells
from harness.settings import applicability as keys
from harness.settings.sections import Settings, TaskSettings, TemplateSettings, dotted
from harness.settings.validation import to_settings
from harness.user_code import is_outside


@dataclass(frozen=True)
class Arguments:
    overrides: Sequence[str] = ()  # KEY=VALUE
    flags: Sequence[tuple[str, str]] = ()  # --KEY VALUE
    values: Mapping[str, Any] = field(default_factory=dict)  # from Python, dotted or nested
    changes: Sequence[Sequence[str]] = ()  # overrides that came later, each list winning over all before it
    config: Path | None = None
    multirun: bool = True
    trust_code: bool = False
    catalogue: Catalogue = field(default_factory=Catalogue)

    def __post_init__(self) -> None:
        for overrides in (self.overrides, *self.changes):
            if isinstance(overrides, str):
                raise InputError(f"The overrides must be a list, such as {overrides.split()}.")


@dataclass(frozen=True)
class Search:
    space: tuple[str, ...]  # in Hydra's grammar
    cell_at: Callable[[Sequence[str]], Settings]  # for a trial's overrides


@dataclass(frozen=True)
class Sweep:
    cells: tuple[Settings, ...]  # under a search, the corners of its space
    files: tuple[Path | None, ...]  # the config file of each cell
    typed_keys: frozenset[str]  # on the command line
    written_keys: frozenset[str]  # in the --config file
    plugins: Plugins
    search: Search | None = None
    notes: tuple[str, ...] = ()

    @property
    def out(self) -> str | None:
        return self.cells[0].out


def compose_sweep(arguments: Arguments) -> Sweep:
    catalogue, notes = arguments.catalogue, list[str]()
    written_files = read_files(arguments.config, notes.append) if arguments.config else {}
    # How ranges are read depends on the sweeper, which the experiment may choose.
    first_look = winners([*as_layers(written_files, catalogue, searching=True), *_typed(arguments, searching=True)])
    experiments = first_look["experiment"].values if "experiment" in first_look else (None,)
    plugins = choose_plugins(catalogue, arguments.overrides, experiments)
    files, typed = as_layers(written_files, catalogue, plugins.searches), _typed(arguments, plugins.searches)
    presets = {experiment: _experiment_layer(experiment, catalogue, plugins.searches) for experiment in experiments}

    for experiment, preset in presets.items():
        presets[experiment] = unswept(preset, [*files, *typed], catalogue, notes)
    layers = [*(unswept(file, [*files[n + 1 :], *typed], catalogue, notes) for n, file in enumerate(files)), *typed]

    def cells_of(given: Sequence[Layer], trial: Sequence[str] = ()) -> list[Tree]:
        point, cells = _typed_layer(trial, catalogue, searching=False).axes, list[Tree]()
        stacks = {name: [narrowed(layer, point) for layer in (preset, *given)] for name, preset in presets.items()}
        require_few_cells(sum(map(cell_count, stacks.values())))
        for experiment, stack in stacks.items():
            cells += trees(partial(_composed, catalogue, experiment), stack, catalogue)
        return cells

    if not (plugins.searches or any(preset.axes for preset in presets.values()) or _sweeps(files)):
        _require_multirun(typed, arguments.multirun)
    cells = cells_of(layers)
    if not arguments.trust_code:
        require_trust(layers, cells)
    _require_applied(typed[-1].axes, cells)  # a change may make earlier keys moot
    written = {key: axis for key, axis in winners(files[-1:]).items() if axis.values != (None,)}
    if unapplied := {key: axis for key, axis in written.items() if keys.refusal(key, axis.values, cells)}:
        # What the arguments made moot is dropped, as `cache=full` does to the budget of a saved sink run.
        alone = cells_of(files)
        if not any(is_outside(cell["cache"].get("_target_")) for cell in alone):  # which nobody has yet trusted
            _require_applied(unapplied, alone, f"{arguments.config}: ")

    search = None
    if plugins.searches:

        def cell_at(overrides: Sequence[str]) -> Settings:
            (cell,) = cells_of(layers, overrides)
            return to_settings(cell, keys.outside_keys(cells))

        search = Search(_space([*presets.values(), *layers]), cell_at)
    settings = _checked(cells, plugins)
    return Sweep(
        settings,
        (arguments.config,) * len(cells),
        frozenset(winners(typed)),
        frozenset(written),
        plugins,
        search,
        tuple(notes),
    )


def compose_rerun(configs: Sequence[Path], arguments: Arguments) -> Sweep:
    """Saved configs stand alone: no preset is read, other than an option that the arguments pick."""
    catalogue = arguments.catalogue
    typed = _typed(arguments, searching=False)
    plugins = choose_plugins(catalogue, arguments.overrides, experiments=())
    if "experiment" in winners(typed):
        raise InputError("experiment= would have no effect: a saved config sets every key. Type the keys to change.")
    if plugins.searches:
        raise InputError("A rerun cannot search. To search from a saved run, give its config.yaml by --config.")
    _require_multirun(typed, arguments.multirun)

    if (each := cell_count(typed)) > 1:  # a folder that has grown past the limit can still be resumed and repeated
        require_few_cells(each * len(configs))
    cells: list[Tree] = []
    files: list[Path | None] = []
    for config in configs:
        saved = as_layers(read_files(config), catalogue, searching=False)
        stack = [*saved, _typed_layer(["out=null"], catalogue, searching=False), *typed]
        own = list(trees(lambda choices: _blank(), stack, catalogue))
        if not arguments.trust_code:
            require_trust(stack, own)
        cells += own
        files += [config] * len(own)
    _require_applied(winners(typed), cells)
    return Sweep(_checked(cells, plugins), tuple(files), frozenset(winners(typed)), frozenset(), plugins)


def typed_keys(arguments: Arguments) -> list[str]:
    """Those of the latest change, if there is one."""
    return list(_typed(arguments, searching=False)[-1].axes)


def typed_values(arguments: Arguments) -> dict[str, Any]:
    """For a command that takes no sweep."""
    axes = winners(_typed(arguments, searching=False))
    if swept := next((key for key, axis in axes.items() if len(axis.values) > 1), None):
        raise InputError(f"{swept} takes one value here.")
    return {key: axis.values[0] for key, axis in axes.items()}


def _typed(arguments: Arguments, searching: bool) -> list[Layer]:
    """KEY=VALUE, then --KEY VALUE. They make one layer, so that an option or model in one drops no key of the other."""
    catalogue = arguments.catalogue
    axes = [read_axis(text, catalogue, searching) for text in arguments.overrides if not is_for_hydra(text)]
    axes += [read_flag(key, text, catalogue, searching) for key, text in arguments.flags]
    axes += [read_value(str(key), value, catalogue) for key, value in dotted(arguments.values).items()]
    changes = (_typed_layer(overrides, catalogue, searching) for overrides in arguments.changes)
    return [Layer({axis.key: axis for axis in axes}), *changes]


def _typed_layer(overrides: Sequence[str], catalogue: Catalogue, searching: bool) -> Layer:
    return Layer({axis.key: axis for axis in (read_axis(text, catalogue, searching) for text in overrides)})


def _experiment_layer(experiment: str | None, catalogue: Catalogue, searching: bool) -> Layer:
    overrides = [f"{key}={value}" for key, value in catalogue.sweep_of(experiment).items()]
    return Layer(_typed_layer(overrides, catalogue, searching).axes, is_experiment=True)


def _composed(catalogue: Catalogue, experiment: str | None, choices: Mapping[str, str]) -> Tree:
    tree, cache_option = catalogue.compose({"experiment": experiment, **choices})
    for group in keys.GROUPS:
        if not isinstance(tree.get(group), dict):
            raise InputError(f"{group} must hold keys. In an option's file, pick its option under `defaults:`.")
    cache, own = tree["cache"], dotted(catalogue.own_values("cache", cache_option)) if cache_option else {}
    if cache.get("name") is None and own.get("cache._target_") in (None, cache.get("_target_")):
        cache["name"] = cache_option
    return tree


def _blank() -> Tree:
    """What `keys.why_not` reads, for a saved config that lacks a group."""
    kinds = {"task": {"kind": TaskSettings().kind}, "template": {"kind": TemplateSettings().kind}}
    return {group: {} for group in keys.GROUPS} | kinds


def _sweeps(layers: Sequence[Layer]) -> bool:
    return any(len(axis.values) > 1 for axis in winners(layers).values())


def _space(layers: Sequence[Layer]) -> tuple[str, ...]:
    swept = [axis for axis in winners(layers).values() if len(axis.values) > 1]
    if not swept or any(axis.key == "experiment" for axis in swept):
        raise InputError("A search needs one experiment at most, and a range: sampling.temperature='interval(0.1,1)'.")
    return tuple(axis.argument for axis in swept)


def _require_multirun(typed: Sequence[Layer], multirun: bool) -> None:
    for axis in winners(typed).values():
        if len(axis.values) > 1 and not multirun:
            raise InputError(f"{axis.key} has {len(axis.values)} values. Add -m to sweep them, or quote the text.")


def _require_applied(axes: Mapping[str, Axis], cells: Sequence[Tree], place: str = "") -> None:
    for key, axis in axes.items():
        if refusal := keys.refusal(key, axis.values, cells):
            raise InputError(place + refusal)


def _checked(cells: Sequence[Tree], plugins: Plugins) -> tuple[Settings, ...]:
    outside = keys.outside_keys(cells)
    settings = tuple(to_settings(cell, outside) for cell in cells)
    for key in ("out", "objective"):
        if len({getattr(cell, key) for cell in settings}) > 1:
            raise InputError(f"{key} differs between the runs, but a sweep has one folder and one objective.")
    plugins.check(settings)
    return settings
