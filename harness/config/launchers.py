"""Which of Hydra's launchers and sweepers a sweep uses, and whether they can serve it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from harness.config.hydra_bridge import Catalogue
from harness.errors import InputError, missing_extra
from harness.settings import Settings
from harness.settings.validation import require_no_secret
from harness.wording import suggest

# The supported launchers and sweepers, each with the extra that installs it.
_OPTIONS = {
    "hydra/launcher": {"basic": None, "joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm"},
    "hydra/sweeper": {"basic": None, "optuna": "optuna"},
}
_WRITES_OUTSIDE = "would write outside the results folder. out=DIR names the folder."
_APPLIED = (
    r"hydra/(launcher|sweeper|sweeper/sampler)|hydra\.(launcher|sweeper)\.(?!params|max_batch_size|search_space).+"
)


@dataclass(frozen=True)
class Plugins:
    config: DictConfig  # with the `hydra` node alone

    @property
    def launcher(self) -> str:
        return str(self.config.hydra.runtime.choices["hydra/launcher"])

    @property
    def launches(self) -> bool:
        return self.launcher != "basic"

    @property
    def is_remote(self) -> bool:
        """Whether the runs happen on other machines than this one."""
        return self.launcher == "submitit_slurm"

    @property
    def searches(self) -> bool:
        return bool(self.config.hydra.runtime.choices["hydra/sweeper"] != "basic")

    def launcher_setting(self, name: str) -> Any:
        return self.config.hydra.launcher.get(name)

    def check(self, cells: Sequence[Settings]) -> None:
        if self.launches:
            self._check_launcher(cells[0].out)
        if self.searches:
            self._check_search(cells[0].objective)
        elif cells[0].objective:
            raise InputError("objective applies to no run here: it belongs to hydra/sweeper=optuna.")
        for key in ("stream", "verbose"):
            if self.launches and any(getattr(cell.runner, key) for cell in cells):
                raise InputError(f"runner.{key}=true cannot print from the workers of hydra/launcher={self.launcher}.")

    def _check_search(self, objective: Sequence[str]) -> None:
        if not objective:
            raise InputError("A search needs a column of the summary to optimise, such as objective=mean_nll.")
        sweeper = self.config.hydra.sweeper
        for name in ("n_trials", "n_jobs"):
            if sweeper[name] < 1:
                raise InputError(f"hydra.sweeper.{name} must be at least 1.")
        directions = list(sweeper.direction) if isinstance(sweeper.direction, ListConfig) else [sweeper.direction]
        if len(directions) != len(objective):
            wanted = ",".join(["minimize"] * len(objective))
            raise InputError(f"Each objective needs a direction, as in 'hydra.sweeper.direction=[{wanted}]'.")
        for direction in directions:
            if getattr(direction, "name", direction) not in ("minimize", "maximize"):
                raise InputError(f"hydra.sweeper.direction={direction} is not a choice. Use minimize or maximize.")

    def _check_launcher(self, out: str | None) -> None:
        """Refuses launcher settings that would put submitit's files outside `out`, or a secret into them."""
        launcher = self.config.hydra.launcher
        require_no_secret({"hydra.launcher": OmegaConf.to_container(launcher, resolve=True)})
        if self.launcher != "joblib" and "%" in str(Path(out or "").absolute()):
            raise InputError("submitit reads a % in a folder's path as a pattern. Name an out without one.")
        logs = {"output", "error"}.intersection(launcher.get("additional_parameters") or ())
        if logs:
            raise InputError(f"hydra.launcher.additional_parameters.{min(logs)} {_WRITES_OUTSIDE}")


def is_for_hydra(override: str) -> bool:
    return bool(re.match(r"[+~]*hydra[./]", override))


def choose_plugins(catalogue: Catalogue, overrides: Sequence[str], experiments: Sequence[str | None]) -> Plugins:
    """Composes the launcher and the sweeper. With no experiments at all, not even None, no preset is read."""
    for_hydra = [override for override in overrides if is_for_hydra(override)]
    for override in for_hydra:
        key, _, value = override.lstrip("+").partition("=")
        if not re.fullmatch(_APPLIED, key):
            raise InputError(f"{key} would have no effect: the harness runs sweeps itself. out=DIR names the folder.")
        if key in ("hydra.launcher.submitit_folder", "hydra.launcher.temp_folder"):
            raise InputError(f"{key} {_WRITES_OUTSIDE}")
        if key in _OPTIONS:
            _require_available(key, value, catalogue)

    configs = [catalogue.hydra_node(for_hydra, {"experiment": name}) for name in experiments]
    first, *others = configs or [catalogue.hydra_node(for_hydra, None)]
    if any(
        (other.hydra.launcher, other.hydra.sweeper) != (first.hydra.launcher, first.hydra.sweeper) for other in others
    ):
        raise InputError("The experiments differ in their launcher or sweeper. Run them one by one.")
    for group in _OPTIONS:
        _require_available(group, first.hydra.runtime.choices[group], catalogue)
    return Plugins(first)


def _require_available(group: str, option: str, catalogue: Catalogue) -> None:
    if option not in _OPTIONS[group]:
        raise InputError(f"{group}={option} is not supported. {suggest(option, _OPTIONS[group])}")
    extra = _OPTIONS[group][option]
    if extra and option not in catalogue.options(group):
        raise missing_extra(extra, f"{group}={option}")
