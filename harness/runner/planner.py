"""Resolves each cell of a sweep into a run, and refuses what cannot work, before any weights load."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from harness.errors import InputError
from harness.files.text import text_sha256
from harness.files.user_sources import Code
from harness.records import Prompt
from harness.runner.cells import Cell
from harness.runner.folder_constraints import FolderConstraints
from harness.runner.open_model import OpenModel, open_model
from harness.runner.run_ids import token_identity, variant_id
from harness.runner.turns import TaskDriver
from harness.settings import ResolvedSettings, Settings, dotted
from harness.settings.applicability import effective_settings
from harness.settings.keys import VARIANT_KEYS
from harness.store.saved_run import SavedRun, prompts_as_jsonl
from harness.wording import Note

if TYPE_CHECKING:
    from harness.engine.models.checkpoint import Checkpoint
    from harness.providers.local.driver import Driver
    from harness.providers.local.model import LocalModel


@dataclass(frozen=True, eq=False)
class PlannedRun:
    run_id: str
    settings: ResolvedSettings
    effective: Mapping[str, Any]  # those of its dotted keys that take effect
    resolved_from: Mapping[str, Any]  # what was asked for, where that differs
    model: OpenModel
    prompts: Sequence[Prompt]
    prompts_sha256: str
    driver: TaskDriver
    origin: SavedRun | None  # the saved run that it repeats
    code: Mapping[str, Code]  # of its plug-ins, by their keys

    @property
    def checkpoint(self) -> "Checkpoint":
        """Only a run on the engine has this, and an `engine_driver`."""
        return cast("LocalModel", self.model).checkpoint

    @property
    def engine_driver(self) -> "Driver":
        return cast("Driver", self.driver)

    def is_same_variant(self, saved: SavedRun, is_only_match: bool) -> bool:
        """Tells whether a saved run with the same tokens also has the same batch size, device and so on.

        `is_only_match` says that the folder holds no other run with those tokens.
        """
        moved = set()
        if self.origin is not None and self.origin.path.resolve() == saved.path.resolve() and is_only_match:
            moved.add("model.url")  # it is being resumed, and its server has another address now
        if self.settings.model.sha256 and not Path(saved.manifest.model).exists():
            moved.add("model.name")
        adapters = saved.settings.get("model.adapters", ())
        if any(Path(name).is_absolute() and not Path(name).exists() for name in adapters):
            moved.add("model.adapters")
        return all(
            self.effective[key] == saved.settings.get(key)
            or self.resolved_from.get(key, self.effective[key]) == saved.asked(key)
            for key in VARIANT_KEYS
            if key in self.effective and key not in moved
        )


def is_finished(run: PlannedRun, saved: SavedRun) -> bool:
    """Tells whether a run is whole.

    The journal is counted too, since a power cut can take its end and leave the status.
    """
    return saved.is_done and saved.turn_count >= run.driver.turn_count


@dataclass(frozen=True)
class Plan:
    by_cell: Sequence[PlannedRun]
    saved: Mapping[str, SavedRun]  # what the folder holds already, by run_id

    @property
    def runs(self) -> list[PlannedRun]:
        return list(dict.fromkeys(self.by_cell))

    def unfinished(self) -> dict[PlannedRun, int]:
        """Gives the runs that have yet to finish, each with the number of turns that it has left."""
        left = {}
        for run in self.runs:
            saved = self.saved.get(run.run_id)
            if saved is None or not is_finished(run, saved):
                left[run] = run.driver.turn_count - (saved.turn_count if saved else 0)
        return left


class Planner:
    def __init__(self, note: Note, runs_here: bool = True) -> None:
        self._note = note
        self._runs_here = runs_here
        self._model = cache(partial(open_model, runs_here=runs_here))

    def plan(self, cells: Sequence[Cell], saved: Sequence[SavedRun]) -> Plan:
        constraints = FolderConstraints(saved)
        selections = {id(cell.prompts): cell.prompts for cell in cells}
        sha256s = {key: text_sha256(prompts_as_jsonl(prompts)) for key, prompts in selections.items()}
        resolved = [self._resolve(cell, saved, constraints, sha256s[id(cell.prompts)]) for cell in cells]
        _require_one_version(resolved)

        variants: dict[str, set[str]] = defaultdict(set)
        for run in resolved:
            variants[run.run_id].add(variant_id(run.run_id, run.effective))
        ids: dict[str, str] = {}
        runs: dict[str, PlannedRun] = {}
        by_cell = []
        taken = {run.run_id for run in saved}
        for run in resolved:
            variant = variant_id(run.run_id, run.effective)
            if variant not in ids:
                ids[variant] = self._run_id(run, constraints, len(variants[run.run_id]) > 1, taken)
                taken.add(ids[variant])
            by_cell.append(runs.setdefault(ids[variant], replace(run, run_id=ids[variant])))
        return Plan(by_cell, {run.run_id: run for run in saved})

    def _run_id(self, run: PlannedRun, constraints: FolderConstraints, swept: bool, taken: Collection[str]) -> str:
        """Gives a run its final id. Until now, `run.run_id` is the hash of what decides its tokens."""
        constraints.require_same_class(run.settings.cache)
        alike = constraints.alike(run.run_id)
        if run.code:  # an earlier release left the code out of its ids
            inherited = run.settings.cache.keys_outside_id()
            without_code = token_identity(run.effective, run.prompts_sha256, run.driver.template.source, {}, inherited)
            alike = alike + constraints.alike(without_code)
        same = next((saved for saved in alike if run.is_same_variant(saved, is_only_match=len(alike) == 1)), None)
        if same:
            return str(same.run_id)
        constraints.require_same_content(run.effective, run.prompts_sha256)
        constraints.require_same_code(run.effective, run.code)
        if alike:
            before = alike[0].settings
            changed = " and ".join(key for key in VARIANT_KEYS if before.get(key) != run.effective.get(key))
            self._note(f"The folder holds runs with another {changed}. These are new runs beside them.")
        variant = variant_id(run.run_id, run.effective)
        swept |= run.origin is not None and run.origin.run_id == variant  # a rerun of one such run
        return variant if swept or run.run_id in taken else run.run_id

    def _on_this_machine(self, cell: Cell) -> Settings:
        model = cell.settings.model
        if not (cell.device_was_auto and self._runs_here) or model.server is not None:
            return cell.settings
        from harness.devices import has_device  # it needs torch

        if has_device(model.device):
            return cell.settings
        self._note(f"Warning: the saved runs used {model.device}, which this machine lacks.")
        return cell.settings.model_copy(update={"model": model.model_copy(update={"device": "auto"})})

    def _resolve(
        self, cell: Cell, saved: Sequence[SavedRun], constraints: FolderConstraints, prompts_sha256: str
    ) -> PlannedRun:
        given = self._on_this_machine(cell)
        constrained = constraints.applied(given)
        model = self._model(constrained.model)
        if constrained.model.server is None:
            model = cast("LocalModel", model).as_in([cell.origin] if cell.origin else saved, self._note)
        settings, driver = model.resolve(constrained, cell.prompts, cell.template_source, self._note)
        settings = _with_absolute_paths(settings)

        effective = effective_settings(settings)
        asked = dotted(given.as_tree())
        resolved = dotted(settings.as_tree())
        code_hashes = {key: code.sha256 for key, code in cell.code.items()}
        inherited = settings.cache.keys_outside_id()
        return PlannedRun(
            run_id=token_identity(effective, prompts_sha256, driver.template.source, code_hashes, inherited),
            settings=settings,
            effective=effective,
            resolved_from={key: asked.get(key) for key, value in resolved.items() if asked.get(key) != value},
            model=model,
            prompts=cell.prompts,
            prompts_sha256=prompts_sha256,
            driver=driver,
            origin=cell.origin,
            code=cell.code,
        )


def _require_one_version(runs: Sequence[PlannedRun]) -> None:
    """Refuses two versions of one plug-in, whose runs would look alike and could be batched as if they were."""
    hashes: dict[str, str] = {}
    for run in runs:
        for key, code in run.code.items():
            target = run.effective[f"{key}._target_"]
            if hashes.setdefault(target, code.sha256) != code.sha256:
                raise InputError(
                    f"These runs have two versions of the code of {target}, and cannot go together. Name one run's "
                    f"folder, or type {key}._target_={target} to give them all the module that you have now."
                )


def _with_absolute_paths(settings: ResolvedSettings) -> ResolvedSettings:
    """Makes paths absolute, so that a saved config means the same from any working folder."""
    for group, key in (
        ("template", "path"),
        ("prompts", "path"),
        ("prompts", "shots_path"),
        ("prompts", "protocol_dir"),
    ):
        section = getattr(settings, group)
        if getattr(section, key) is not None:
            path = str(Path(getattr(section, key)).expanduser().absolute())
            settings = settings.model_copy(update={group: section.model_copy(update={key: path})})
    return settings
