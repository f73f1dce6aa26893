"""Expands arguments and files into the cells of a sweep, and checks every cell before anything runs."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from harness.config.config_files import as_layers, read_files
from harness.config.hydra_bridge import Catalogue
from harness.config.interpolation import interpolated, shared_defaults, with_shared_defaults
from harness.config.launchers import Plugins, choose_plugins, is_for_hydra
from harness.config.merging import (
    Layer,
    by_key,
    cell_count,
    cell_trees,
    drop_overridden_sweeps,
    narrowed,
    renaming_notes,
    require_one_cache_sweep,
    winners,
    with_default_schedule,
)
from harness.config.nested_arguments import arguments_taken, drop_others_arguments
from harness.config.overrides import (
    Axis,
    as_plain_data,
    read_axis,
    read_flag,
    read_named,
    read_value,
    require_few_cells,
    spelled,
)
from harness.config.sweep_points import ZIP, check_zip
from harness.config.trust import require_trust, require_trusted_plugins, use_saved_code
from harness.errors import InputError
from harness.files.text import require_text
from harness.files.user_code import is_user_code
from harness.schema import Tree, dotted
from harness.settings import Settings
from harness.settings.keys import require_all_known, require_all_possible, user_keys
from harness.settings.other_tools import DO_SAMPLE, other_name, our_key
from harness.settings.validation import refusal, to_settings

# These say where runs happen and not what they are, and a launcher's or a storage's settings may hold a password.
_UNRECORDED = re.compile(r"\+*(out=|hydra[./]launcher|hydra\.sweeper\.storage)")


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
            if not isinstance(overrides, Collection) or not all(isinstance(text, str) for text in overrides):
                raise InputError("The overrides must be a list of texts, such as ['seed=1'].")
            require_text(overrides)
        require_text(dotted(self.values).values())

    def as_words(self) -> tuple[str, ...] | None:
        """The command line that a run records, or None if a value from Python has no spelling."""
        try:
            values = [
                f"{key}={spelled(our_key(key), as_plain_data(value))}" for key, value in dotted(self.values).items()
            ]
        except TypeError:
            return None
        return (
            *(["-m"] if self.multirun else []),
            *self.catalogue.flags,
            *(["--config", str(self.config)] if self.config else []),
            *(text for text in (*self.overrides, *values) if not _UNRECORDED.match(text)),
            *(f"--{key}={text}" for key, text in self.flags if key != "out"),
            *(["--trust-code"] if self.trust_code else []),
        )


def arguments_from(settings: Mapping[str, Any] | Sequence[str], config: Path | None, trust_code: bool) -> Arguments:
    """Takes a Python caller's settings: keys with their values, or command-line overrides."""
    if isinstance(settings, Mapping):
        return Arguments(values=settings, config=config, trust_code=trust_code)
    return Arguments(settings, config=config, trust_code=trust_code)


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
    base_keys: tuple[frozenset[str], ...] = ()  # in each file that base_config names, the nearest first
    experiment_keys: frozenset[str] = frozenset()  # swept by the experiment
    trusts_code: bool = False  # that saved runs hold
    command: tuple[str, ...] | None = None  # which each new run records

    @property
    def out(self) -> str | None:
        return self.cells[0].out

    @property
    def is_verbose(self) -> bool:
        return any(cell.runner.verbose for cell in self.cells)


def compose_sweep(arguments: Arguments) -> Sweep:
    catalogue = arguments.catalogue
    notes: list[str] = []
    written_files = read_files(arguments.config) if arguments.config else {}
    # How ranges are read depends on the sweeper, which the experiment may choose.
    first_look = winners([*as_layers(written_files, catalogue, searching=True), *_typed(arguments, searching=True)])
    experiments = first_look["experiment"].values if "experiment" in first_look else (None,)
    plugins = choose_plugins(catalogue, arguments.overrides, experiments)
    files = as_layers(written_files, catalogue, plugins.searches)
    typed = _typed(arguments, plugins.searches)
    notes += renaming_notes([*files, *typed])

    layers = [
        drop_overridden_sweeps(file, [*files[number + 1 :], *typed], catalogue, notes)
        for number, file in enumerate(files)
    ]
    layers += typed
    presets = {}
    for experiment in experiments:
        preset = _experiment_layer(experiment, catalogue, plugins.searches)
        presets[experiment] = drop_overridden_sweeps(preset, [*files, *typed], catalogue, notes)
        axes = winners([presets[experiment], *layers])
        notes += check_zip(axes, _swept_keys([preset, *files, *typed]), plugins.searches)
    if not (plugins.searches or any(preset.axes for preset in presets.values()) or _sweeps(files)):
        _require_multirun(typed, arguments.multirun)

    cells = _trusted_cells(_expand(presets, layers, catalogue), layers, arguments.trust_code)
    require_all_known(dict.fromkeys(key for cell in cells for key in dotted(cell)), user_keys(cells))
    _require_applied(typed[-1].axes, cells)  # only the latest change, which may switch earlier keys off
    written = _set_in(files[-1]) if files else {}
    unapplied = {key: axis for key, axis in written.items() if refusal(key, axis.values, cells)}
    if unapplied:
        # The arguments may switch a file's key off, as `cache=full` does to the budget of a saved sink run. So the key
        # need only apply to the runs of the file alone. That check is skipped where it would import untrusted code.
        chosen = Layer({"experiment": Axis("experiment", experiments)})
        file_cells = _expand(presets, [*files, chosen], catalogue)
        if not any(is_user_code(cell["cache"].get("_target_")) for cell in file_cells):
            _require_applied(unapplied, list(map(interpolated, file_cells)), f"{arguments.config}: ")

    def cell_at(trial: Sequence[str]) -> Settings:
        (cell,) = _trusted_cells(_expand(presets, layers, catalogue, trial), layers, arguments.trust_code)
        return _as_settings([cell], cells)[0]

    return Sweep(
        search=Search(_space([*presets.values(), *layers]), cell_at) if plugins.searches else None,
        cells=_checked(cells, plugins),
        files=(arguments.config,) * len(cells),
        typed_keys=frozenset(winners(typed)),
        written_keys=frozenset(written),
        plugins=plugins,
        notes=tuple(notes),
        base_keys=tuple(frozenset(_set_in(base)) for base in reversed(files[:-1])),
        experiment_keys=frozenset(winners(list(presets.values()))),
        command=arguments.as_words(),
        trusts_code=arguments.trust_code,
    )


def _set_in(file: Layer) -> dict[str, Axis]:
    return {key: axis for key, axis in file.axes.items() if axis.values != (None,)}


def _expand(
    presets: Mapping[str | None, Layer], layers: Sequence[Layer], catalogue: Catalogue, trial: Sequence[str] = ()
) -> list[Tree]:
    """The cells of each experiment under the layers. A search's `trial` narrows them to one point."""
    point = _typed_layer(trial, catalogue, searching=False).axes
    stacks = {name: [narrowed(layer, point) for layer in (preset, *layers)] for name, preset in presets.items()}
    require_few_cells(sum(map(cell_count, stacks.values())))
    cells: list[Tree] = []
    for experiment, stack in stacks.items():
        cells += cell_trees(partial(_composed, catalogue, experiment), stack, catalogue, experiment)
    return cells


def _trusted_cells(cells: Sequence[Tree], layers: Sequence[Layer], trust_code: bool) -> list[Tree]:
    """Interpolates the cells, once it is clear that the user trusts the code that they name."""
    if trust_code:
        for cell in cells:
            use_saved_code(cell, layers)
    else:
        require_trust(layers, cells)
    resolved = [with_default_schedule(interpolated(cell), layers) for cell in cells]
    if not trust_code:
        require_trusted_plugins(layers, resolved)
    return resolved


def compose_rerun(configs: Sequence[Path], arguments: Arguments) -> Sweep:
    """Composes the saved configs again.

    Saved configs stand alone: no preset is read, other than an option that the arguments pick.
    """
    catalogue = arguments.catalogue
    typed = _typed(arguments, searching=False)
    plugins = choose_plugins(catalogue, arguments.overrides, experiments=())
    if "experiment" in winners(typed):
        raise InputError("experiment= would have no effect: a saved config sets every key. Type the keys to change.")
    if plugins.searches:
        raise InputError("A rerun cannot search. To search from a saved run, give its config.yaml by --config.")
    check_zip(winners(typed), _swept_keys(typed), searching=False)
    _require_multirun(typed, arguments.multirun)

    cells_per_config = cell_count(typed)
    if cells_per_config > 1:  # a folder that has grown past the limit can still be resumed and repeated
        require_few_cells(cells_per_config * len(configs))
    cells: list[Tree] = []
    files: list[Path | None] = []
    defaults = shared_defaults()
    no_out = _typed_layer(["out=null"], catalogue, searching=False)
    for config in configs:
        saved = as_layers(read_files(config), catalogue, searching=False)
        stack = [*saved, no_out, *typed]
        laid = list(cell_trees(lambda choices: defaults, stack, catalogue))
        cells += _trusted_cells(laid, stack, arguments.trust_code)
        files += [config] * len(laid)
    _require_applied(winners(typed), cells)
    return Sweep(
        cells=_checked(cells, plugins),
        files=tuple(files),
        typed_keys=frozenset(winners(typed)),
        written_keys=frozenset(),
        plugins=plugins,
        notes=tuple(renaming_notes(typed)),
        trusts_code=arguments.trust_code,
    )


def typed_keys(arguments: Arguments) -> list[str]:
    """The keys that the user typed, or those of the latest change if there is one."""
    return list(_typed(arguments, searching=False)[-1].axes)


def typed_values(arguments: Arguments) -> dict[str, Any]:
    axes = winners(_typed(arguments, searching=False))
    swept = next((key for key, axis in axes.items() if len(axis.values) > 1), None)
    if swept:
        raise InputError(f"{swept} takes one value here.")
    return {key: axis.values[0] for key, axis in axes.items()}


def _typed(arguments: Arguments, searching: bool) -> list[Layer]:
    """A layer for the arguments, and then one for each later change.

    KEY=VALUE, --KEY VALUE and Python's values share a layer, so that an option or model in one drops no key of another.
    """
    catalogue = arguments.catalogue
    overrides = [text for text in arguments.overrides if not is_for_hydra(text)]
    values = {str(key): value for key, value in dotted(arguments.values).items()}
    keys = [text.partition("=")[0].lstrip("+~") for text in overrides if "=" in text]
    keys += [*dict(arguments.flags), *values]
    require_all_possible([key for key in keys if not other_name(key)], catalogue.groups)

    axes = [read_axis(text, catalogue, searching) for text in overrides]
    for key, text in arguments.flags:
        axes.append(read_named(key, text, partial(read_flag, text=text, catalogue=catalogue, searching=searching)))
    for key, value in values.items():
        axes.append(read_named(key, value, partial(read_value, value=value, catalogue=catalogue)))
    changes = (_typed_layer(overrides, catalogue, searching) for overrides in arguments.changes)
    typed = Layer(by_key(axes))
    require_one_cache_sweep(typed, catalogue)
    return [typed, *changes]


def _typed_layer(overrides: Sequence[str], catalogue: Catalogue, searching: bool) -> Layer:
    return Layer({axis.key: axis for axis in (read_axis(text, catalogue, searching) for text in overrides)})


def _experiment_layer(experiment: str | None, catalogue: Catalogue, searching: bool) -> Layer:
    overrides = [f"{key}={value}" for key, value in catalogue.sweep_of(experiment).items()]
    axes = _typed_layer(overrides, catalogue, searching).axes
    zipped = catalogue.compose({"experiment": experiment})[0].get(ZIP)
    return Layer({ZIP: Axis(ZIP, (zipped,)), **axes} if zipped else axes, is_experiment=True)


def _composed(catalogue: Catalogue, experiment: str | None, choices: Mapping[str, str]) -> Tree:
    composed, cache_option = catalogue.compose({"experiment": experiment, **choices})
    tree = with_shared_defaults(composed)
    cache = tree["cache"]
    option = dotted(catalogue.option_values("cache", cache_option)) if cache_option else {}
    if cache.get("name") is None and option.get("cache._target_") in (None, cache.get("_target_")):
        cache["name"] = cache_option
    return tree


def _sweeps(layers: Sequence[Layer]) -> bool:
    return any(len(axis.values) > 1 for axis in winners(layers).values())


def _swept_keys(layers: Sequence[Layer]) -> set[str]:
    """Those too whose sweep a later layer overrides."""
    return {key for layer in layers for key, axis in layer.axes.items() if len(axis.values) > 1}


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
        message = refusal("sampling.temperature" if key == DO_SAMPLE else key, axis.values, cells)
        if message:
            raise InputError(place + message)


def _as_settings(cells: Sequence[Tree], whole_sweep: Sequence[Tree]) -> tuple[Settings, ...]:
    """A cell may lack the keys that apply elsewhere in its sweep."""
    extra_keys = user_keys(whole_sweep)
    taken = arguments_taken(whole_sweep)
    for cell in cells:
        drop_others_arguments(cell, taken)
    return tuple(to_settings(cell, extra_keys) for cell in cells)


def _checked(cells: Sequence[Tree], plugins: Plugins) -> tuple[Settings, ...]:
    settings = _as_settings(cells, cells)
    for key in ("out", "objective"):
        if len({getattr(cell, key) for cell in settings}) > 1:
            raise InputError(f"{key} differs between the runs, but a sweep has one folder and one objective.")
    plugins.check(settings)
    return settings
