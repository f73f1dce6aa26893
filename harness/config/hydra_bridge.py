"""Every use of Hydra's internals, so that a new release of Hydra breaks one file."""

import argparse
import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import hydra
import yaml
from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import _run_hydra, create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.types import ChoiceSweep, Override, RangeSweep
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, setup_globals
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from harness.config.interpolation import all_defaults
from harness.errors import InputError, WorkerLostError, first_line
from harness.schema import group_of
from harness.settings.keys import DEFAULTS

T = TypeVar("T")

MOST_CELLS = 10_000  # of a sweep
_VERSION_BASE = "1.3"
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Catalogue:
    """The config groups and their options. It leaves Hydra's global instance to the caller's own program."""

    def __init__(
        self, config_dir: str | None = None, config_path: str | None = None, config_name: str | None = None
    ) -> None:
        for folder in (config_dir, config_path):
            if folder is not None and not Path(folder).is_dir():
                raise InputError(f"There is no config folder {folder}.")
        hydra.version.setbase(_VERSION_BASE)
        search_path = create_config_search_path(f"file://{Path(config_path or CONFIGS).resolve()}")
        last = SearchPathQuery(provider="schema")  # Hydra needs this entry to stay at the end
        if config_path:
            search_path.prepend("harness", f"file://{CONFIGS}", anchor=last)
        if config_dir:
            search_path.prepend("command-line", f"file://{Path(config_dir).resolve()}", anchor=last)
        self.flags = config_flags(config_dir, config_path, config_name)
        self._loader = ConfigLoaderImpl(search_path)
        self._parser = _override_parser(self._loader)
        self._config_name = config_name or "config"
        self._options: dict[str, list[str]] = {}
        self._option_values: dict[tuple[str, str], dict[str, Any]] = {}
        self._composed: dict[tuple[str | None, ...], DictConfig] = {}  # each takes a tenth of a second
        self.groups = sorted(set(self._loader.get_group_options("", ObjectType.GROUP)) - {"hydra", "__pycache__"})

    def options(self, group: str) -> list[str]:
        if group not in self._options:
            self._options[group] = self._loader.get_group_options(group)
        return self._options[group]

    def option_values(self, group: str, option: str) -> dict[str, Any]:
        """What an option's file sets, laid out as in the whole config."""
        if (group, option) not in self._option_values:
            with _explained():
                loaded = self._loader.repository.load_config(f"{group}/{option}.yaml")
            assert loaded is not None
            values = cast(dict[str, Any], OmegaConf.to_container(loaded.config))
            values.pop("hydra", None)
            if (group, option) == ("runner", "default"):
                values = group_of(DEFAULTS, group) | values
            self._option_values[group, option] = (
                values if loaded.header.get("package") == "_global_" else {group: values}
            )
        return self._option_values[group, option]

    def parse(self, argument: str) -> Override:
        try:
            return self._parser.parse_overrides([argument])[0]
        except HydraException as error:
            if isinstance(error.__cause__, InputError):
                raise InputError(f"{argument}: {error.__cause__}") from error
            raise

    def compose(self, choices: Mapping[str, str | None]) -> tuple[dict[str, Any], str | None]:
        """The config for one option of each group, still unresolved, and the name of its cache option."""
        tree = cast(dict[str, Any], OmegaConf.to_container(self._load(choices, ())))
        return tree, tree.pop("hydra")["runtime"]["choices"].get("cache")

    def sweep_of(self, experiment: str | None) -> dict[str, Any]:
        params = self._load({"experiment": experiment}, ()).hydra.sweeper.get("params")
        return cast(dict[str, Any], OmegaConf.to_container(params)) if params else {}

    def hydra_node(self, overrides: Sequence[str], choices: Mapping[str, str | None] | None) -> DictConfig:
        """Hydra's own settings, without the sweep that they may hold. With no `choices`, no file is read."""
        config = OmegaConf.masked_copy(self._load(choices, overrides), ["hydra"])
        with _explained(), open_dict(config):
            config.hydra.sweeper.params = None
            config.hydra.job.name = "harness"
            setup_globals()
            OmegaConf.to_container(config.hydra.launcher, resolve=True)
        return config

    def _load(self, choices: Mapping[str, str | None] | None, overrides: Sequence[str]) -> DictConfig:
        picks = [f"{group}='{option}'" for group, option in (choices or {}).items() if option is not None]
        name = None if choices is None else self._config_name
        key = (name, *picks, *overrides)
        if key not in self._composed:
            loader = self._loader if name else ConfigLoaderImpl(create_config_search_path(None))
            with _explained():
                self._composed[key] = loader.load_configuration(name, [*picks, *overrides], RunMode.MULTIRUN)
        return self._composed[key]


def config_flags(config_dir: str | None, config_path: str | None, config_name: str | None) -> list[str]:
    given = {"--config-dir": config_dir, "--config-path": config_path, "--config-name": config_name}
    return [f"{flag}={value}" for flag, value in given.items() if value]


def _override_parser(loader: ConfigLoaderImpl | None = None) -> OverridesParser:
    grammar = create_functions()
    grammar.functions = grammar.functions | with_exact_ranges(grammar.functions)
    return OverridesParser(grammar, loader)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        raise InputError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error
    except OverflowError as error:
        raise InputError("A config file has a \\U escape that names no character, or too large a number.") from error
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        raise InputError(f"The config cannot be composed: {first_line(error)}") from error


def argument_parser() -> argparse.ArgumentParser:
    return argparse.ArgumentParser(parents=[get_args_parser()], add_help=False, conflict_handler="resolve")


def let_hydra_answer(arguments: Sequence[str]) -> None:
    """Serves the flags that only print: --help, --info, completion and the like."""
    parser = get_args_parser()
    flags = parser.parse_intermixed_args(arguments)
    # Hydra shows and completes only the keys that a config holds, so it gets one that holds every default.
    with_defaults = {"defaults": ["_self_", flags.config_name or "config"], **all_defaults()}
    flags.config_name = "config_with_defaults"
    ConfigStore.instance().store(flags.config_name, with_defaults)
    hydra.version.setbase(_VERSION_BASE)
    _run_hydra(flags, parser, lambda _: None, str(CONFIGS), flags.config_name)


def launch(config: DictConfig, task: Callable[[int], T], count: int, folder: str) -> list[T]:
    """Calls `task` with each number below `count`, through the configured launcher, which logs into `folder`."""
    config = _for_folder(config, folder)
    with open_dict(config):  # submitit pickles the config into its logs, and a sweeper's storage may hold a password
        config.hydra.overrides.hydra = []
        config.hydra.sweeper = None
    launcher = Plugins.instance().instantiate_launcher(_context(), partial(_numbered, task), config)
    try:
        jobs = launcher.launch([[str(number)] for number in range(count)], initial_job_idx=0)
    except Exception as error:  # each launcher has its own errors, and a task's own come back in its job
        raise WorkerLostError(first_line(error)) from error
    return [job.return_value for job in jobs]


def search(
    config: DictConfig, space: Sequence[str], evaluate: Callable[[Sequence[Sequence[str]]], Sequence[Any]], folder: str
) -> None:
    """Runs the configured sweeper. `evaluate` gives a value or an exception for each trial's overrides."""

    def launch_trials(overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        return [
            JobReturn(trial, status=JobStatus.COMPLETED, _return_value=outcome)
            if not isinstance(outcome, Exception)
            else _FailedTrial(trial, status=JobStatus.FAILED, _return_value=outcome)
            for trial, outcome in zip(overrides, evaluate(overrides), strict=True)
        ]

    with _explained():
        sweeper: Any = Plugins.instance().instantiate_sweeper(
            hydra_context=_context(), task_function=lambda _: None, config=_for_folder(config, folder)
        )
    # Hydra takes launchers only from its own namespace package, and the trials must come to the harness as a batch.
    sweeper.sweeper.launcher = SimpleNamespace(launch=launch_trials)
    sweeper.sweep(list(map(_for_sweeper, space)))


def _for_sweeper(argument: str) -> str:
    """Lists the values of a range inside a function, since a sweeper reads its space with Hydra's own functions."""
    override = _override_parser().parse_override(argument)
    values = override.value()
    if not isinstance(values, ChoiceSweep) or "range(" not in argument.replace(" ", ""):
        return argument
    values.shuffle = False  # or the same command would ask for other trials
    return f"{override.key_or_group}=choice({','.join(override.sweep_string_iterator())})"


class _FailedTrial(JobReturn):
    @property  # type: ignore[misc]
    def return_value(self) -> Any:
        raise self._return_value  # without Hydra's own line on standard error


class _JobNumbers:
    """Stands in for Hydra's config loader. Cells are composed before a launch, so a job needs only its number."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        config = copy.deepcopy(master_config)
        with open_dict(config):
            config.number = int(sweep_overrides[0])
        return config


def _numbered(task: Callable[[int], T], config: DictConfig) -> T:
    return task(config.number)


def _context() -> HydraContext:
    return HydraContext(cast(Any, _JobNumbers()), Callbacks())


def _for_folder(config: DictConfig, folder: str) -> DictConfig:
    """Copies the config so that Hydra logs into `folder`, writes no configs and sets up no logging.

    `folder` has its `${` escaped.
    """
    config = copy.deepcopy(config)
    with open_dict(config):
        config.hydra.sweep.dir = folder
        config.hydra.sweep.subdir = "."
        config.hydra.output_subdir = None
        config.hydra.job.chdir = False
        config.hydra.hydra_logging = config.hydra.job_logging = {"version": 1, "root": None}
    return config


class ExactRange(RangeSweep):
    """`range()` in exact decimals.

    Hydra adds up binary fractions. It also sorts and casts a range by changing its ends, which gives other values.
    """

    def range(self) -> Any:
        numbers: Any = (self.start, self.stop, self.step)
        if not self.step or not all(isinstance(number, int) or math.isfinite(number) for number in numbers):
            raise InputError(f"range{numbers} never reaches its end.")
        start, stop, step = (Fraction(str(number)) for number in numbers)
        count = math.ceil((stop - start) / step)
        if count > MOST_CELLS:
            raise InputError(f"range{numbers} has {count:,} values, and the limit is {MOST_CELLS:,}. Narrow it.")
        kind = int if all(isinstance(number, int) for number in numbers) else float
        return [kind(start + index * step) for index in range(count)]


def with_exact_ranges(functions: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:

    def exact_range(*arguments: Any) -> ExactRange:
        return ExactRange(**vars(functions["range"](*arguments)))

    def on_values(name: str) -> Callable[..., Any]:
        def call(*arguments: Any, **named: Any) -> Any:
            result = functions[name](*map(_listed, arguments), **{key: _listed(value) for key, value in named.items()})
            if name == "sort" and isinstance(result, ChoiceSweep):
                result.shuffle = False  # Hydra would shuffle `sort(shuffle(...))` last
            return result

        return call

    return {"range": exact_range} | {
        name: on_values(name) for name in ("sort", "shuffle", "int", "float", "str", "bool")
    }


def _listed(value: Any) -> Any:
    return ChoiceSweep(value.tags, value.range()) if isinstance(value, ExactRange) else value
