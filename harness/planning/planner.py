"""Resolves each cell of a sweep into a run, and refuses what cannot work, before any weights load."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from harness.device.hardware import has_device
from harness.drivers.base import Task
from harness.drivers.generate import GenerateTask
from harness.drivers.recall import RecallTask
from harness.drivers.score import ScoreTask
from harness.files.text import text_sha256
from harness.models.checkpoint import Checkpoint, open_checkpoint
from harness.planning import run_ids as identity
from harness.planning.cells import Cell
from harness.planning.folder_constraints import Pins
from harness.planning.resolution import with_model, with_template
from harness.records import Prompt
from harness.runner.observer import Observer
from harness.settings.keys import INCIDENTAL
from harness.settings.sections import Settings, dotted
from harness.store.saved_run import RunFolder
from harness.store.writer import prompts_as_jsonl


@dataclass(frozen=True, eq=False)
class PlannedRun:
    run_id: str
    settings: Settings  # with nothing left at `auto` but the batch size
    effective: Mapping[str, Any]  # those of its dotted keys that take effect
    resolved_from: Mapping[str, Any]  # what was asked for, where that differs
    checkpoint: Checkpoint
    prompts: Sequence[Prompt]
    prompts_sha256: str
    task: Task
    origin: RunFolder | None  # the saved run that it repeats

    def is_run_as(self, saved: RunFolder) -> bool:
        """Whether a saved run with the same tokens also has the same batch size, device and so on."""
        moved = {"model.name"} if self.settings.model.sha256 and not Path(saved.manifest["model"]).exists() else set()
        if any(
            Path(name).is_absolute() and not Path(name).exists()
            for name in saved.manifest["settings"]["model.adapters"]
        ):
            moved.add("model.adapters")
        return all(
            self.effective[key] == saved.manifest["settings"][key]
            or self.resolved_from.get(key, self.effective[key]) == saved.asked(key)
            for key in INCIDENTAL
            if key not in moved
        )


@dataclass(frozen=True)
class Plan:
    by_cell: Sequence[PlannedRun]
    saved: Mapping[str, RunFolder]  # what the folder holds already, by run_id

    @property
    def runs(self) -> list[PlannedRun]:
        return list(dict.fromkeys(self.by_cell))


class Planner:
    def __init__(self, observer: Observer, runs_here: bool = True) -> None:
        self._observer, self._runs_here = observer, runs_here
        self._checkpoint = cache(partial(open_checkpoint, runs_here=runs_here))

    def plan(self, cells: Sequence[Cell], saved: Sequence[RunFolder]) -> Plan:
        pins = Pins(saved)
        selections = {id(cell.prompts): cell.prompts for cell in cells}
        sha256s = {key: text_sha256(prompts_as_jsonl(prompts)) for key, prompts in selections.items()}
        resolved = [self._resolve(cell, pins, sha256s[id(cell.prompts)]) for cell in cells]

        variants: dict[str, set[str]] = defaultdict(set)
        for run in resolved:
            variants[run.run_id].add(identity.variant_id(run.run_id, run.effective))
        ids: dict[str, str] = {}
        runs: dict[str, PlannedRun] = {}
        by_cell = []
        taken = {run.manifest["run_id"] for run in saved}
        for run in resolved:
            variant = identity.variant_id(run.run_id, run.effective)
            if variant not in ids:
                ids[variant] = self._run_id(run, pins, len(variants[run.run_id]) > 1, taken)
                taken.add(ids[variant])
            by_cell.append(runs.setdefault(ids[variant], replace(run, run_id=ids[variant])))
        return Plan(by_cell, {run.manifest["run_id"]: run for run in saved})

    def _run_id(self, run: PlannedRun, pins: Pins, swept: bool, taken: Collection[str]) -> str:
        """`run.run_id` is still the hash of what decides its tokens."""
        pins.require_same_strategy(run.settings.cache)
        alike = pins.alike(run.run_id)
        if same := next(filter(run.is_run_as, alike), None):
            return str(same.manifest["run_id"])
        pins.require_same_content(run.effective)
        if alike:
            before = alike[0].manifest["settings"]
            changed = " and ".join(key for key in INCIDENTAL if before[key] != run.effective[key])
            self._observer.note(f"The folder holds runs with another {changed}. These are new runs beside them.")
        variant = identity.variant_id(run.run_id, run.effective)
        swept |= run.origin is not None and run.origin.manifest["run_id"] == variant  # a rerun of one such run
        return variant if swept or run.run_id in taken else run.run_id

    def _on_this_machine(self, cell: Cell) -> Settings:
        model = cell.settings.model
        if not (cell.device_was_auto and self._runs_here) or has_device(model.device):
            return cell.settings
        self._observer.note(f"Warning: the saved runs used {model.device}, which this machine lacks.")
        return cell.settings.model_copy(update={"model": model.model_copy(update={"device": "auto"})})

    def _resolve(self, cell: Cell, pins: Pins, prompts_sha256: str) -> PlannedRun:
        given = self._on_this_machine(cell)
        settings = pins.applied(given)
        checkpoint = self._checkpoint(settings.model)
        settings = with_model(settings, checkpoint, self._observer.note, self._runs_here)
        task: Task
        if settings.task.kind == "score":
            task = ScoreTask(settings, checkpoint, cell.prompts)
        elif settings.task.kind == "recall":
            task = RecallTask(settings, checkpoint, cell.prompts)
        else:
            settings, template = with_template(settings, checkpoint, self._observer.note, cell.template_source)
            task = GenerateTask(settings, checkpoint, cell.prompts, template)
        settings = _with_absolute_paths(settings)

        effective, asked = identity.effective_settings(settings), dotted(given.as_tree())
        return PlannedRun(
            run_id=identity.token_identity(effective, prompts_sha256, task.template.source),
            settings=settings,
            effective=effective,
            resolved_from={key: asked[key] for key, value in dotted(settings.as_tree()).items() if asked[key] != value},
            checkpoint=checkpoint,
            prompts=cell.prompts,
            prompts_sha256=prompts_sha256,
            task=task,
            origin=cell.origin,
        )


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that a saved config means the same from any working folder."""
    for group in ("template", "prompts"):
        section = getattr(settings, group)
        if section.path is not None:
            path = str(Path(section.path).expanduser().absolute())
            settings = settings.model_copy(update={group: section.model_copy(update={"path": path})})
    return settings
