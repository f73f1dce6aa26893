"""Every use of Hydra's internals, so that a new release of Hydra breaks one file."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast
from unittest import mock

import hydra
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from harness.errors import InputError, first_line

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
        self._loader = ConfigLoaderImpl(search_path)
        self._parser = OverridesParser.create(self._loader)
        self._config_name = config_name or "config"
        self.groups = sorted(set(self._loader.get_group_options("", ObjectType.GROUP)) - {"hydra", "__pycache__"})

    def options(self, group: str) -> list[str]:
        return self._loader.get_group_options(group)

    def own_values(self, group: str, option: str) -> dict[str, Any]:
        """What an option's file sets, laid out as in the whole config."""
        loaded = self._loader.repository.load_config(f"{group}/{option}.yaml")
        assert loaded is not None
        values = cast(dict[str, Any], OmegaConf.to_container(loaded.config))
        return values if loaded.header.get("package") == "_global_" else {group: values}

    def parse(self, argument: str) -> Override:
        return self._parser.parse_overrides([argument])[0]

    def compose(self, choices: Mapping[str, str | None]) -> DictConfig:
        """The config for one option of each group, with nothing resolved yet."""
        overrides = [f"{group}='{option}'" for group, option in choices.items() if option is not None]
        try:
            return self._loader.load_configuration(self._config_name, overrides, RunMode.MULTIRUN)
        except yaml.YAMLError as error:
            raise InputError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error
        except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
            raise InputError(f"The config cannot be composed: {first_line(error)}") from error


def argument_parser() -> argparse.ArgumentParser:
    """Hydra's own flags."""
    parser: argparse.ArgumentParser = get_args_parser()
    return parser


def let_hydra_answer(arguments: Sequence[str]) -> None:
    """Serves the flags that only print: --help, --info, completion and the like."""
    program = hydra.main(version_base=_VERSION_BASE, config_path=str(CONFIGS), config_name="config")(lambda _: None)
    with mock.patch.object(sys, "argv", [sys.argv[0], *arguments]):
        program()
