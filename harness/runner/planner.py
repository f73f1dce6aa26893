"""Resolves each cell of a sweep into a run, and refuses what cannot work, before any weights load."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from harness.errors import InputError
from harness.runner.cells import Cell
from harness.runner.folder_constraints import FolderConstraints
from harness.runner.plan import Plan, PlannedRun, keys_outside_id, token_identity, variant_id
from harness.runner.provider import Providers
from harness.schema import dotted, replaced
from harness.settings import RunSpec
from harness.settings.keys import VARIANT_KEYS
from harness.store import prompt_copies
from harness.store.saved_run import SavedRun


class Planner:
    def __init__(self, providers: Providers) -> None:
        self._providers = providers
        self._note = providers.observer.note

    def plan(self, cells: Sequence[Cell], saved: Sequence[SavedRun]) -> Plan:
        constraints = FolderConstraints(saved)
        selections = {id(cell.prompts): cell.prompts for cell in cells}
        sha256s = {key: prompt_copies.prompts_sha256(prompts) for key, prompts in selections.items()}
        resolved = [self._resolve(cell, constraints, sha256s[id(cell.prompts)]) for cell in cells]
        _require_one_version(resolved)

        variants: dict[str, set[str]] = defaultdict(set)
        for run in resolved:
            variants[run.run_id].add(variant_id(run.run_id, run.spec.by_key))
        ids: dict[str, str] = {}
        runs: dict[str, PlannedRun] = {}
        by_cell = []
        taken = {run.run_id for run in saved}
        for run in resolved:
            variant = variant_id(run.run_id, run.spec.by_key)
            if variant not in ids:
                ids[variant] = self._run_id(run, constraints, len(variants[run.run_id]) > 1, taken)
                taken.add(ids[variant])
            by_cell.append(runs.setdefault(ids[variant], replace(run, run_id=ids[variant])))
        return Plan(by_cell, {run.run_id: run for run in saved})

    def _run_id(self, run: PlannedRun, constraints: FolderConstraints, swept: bool, taken: Collection[str]) -> str:
        """Until now, `run.run_id` is the hash of what decides its tokens."""
        constraints.require_same_class(run.spec.cache)
        alike = constraints.alike(run)
        same = next((saved for saved in alike if run.is_same_variant(saved, is_only_match=len(alike) == 1)), None)
        if same:
            return str(same.run_id)
        constraints.require_same_content(run.spec.by_key, run.prompts_sha256)
        constraints.require_same_code(run.spec, run.code)
        if alike:
            before = alike[0].spec.by_key
            changed = " and ".join(key for key in VARIANT_KEYS if before.get(key) != run.spec.by_key.get(key))
            self._note(f"The folder holds runs with another {changed}. These are new runs beside them.")
        variant = variant_id(run.run_id, run.spec.by_key)
        swept |= run.origin is not None and run.origin.run_id == variant  # a rerun of one such run
        return variant if swept or run.run_id in taken else run.run_id

    def _resolve(self, cell: Cell, constraints: FolderConstraints, prompts_sha256: str) -> PlannedRun:
        provider = self._providers.of(cell.settings.model)
        given = provider.on_this_machine(cell)
        driver = provider.plan(replace(cell, settings=constraints.with_date(given)), constraints)
        spec = _with_absolute_paths(driver.spec)
        asked = dotted(given.as_tree())
        resolved = dotted(spec.as_tree())
        code_hashes = {key: code.sha256 for key, code in cell.code.items()}
        inherited = keys_outside_id(spec.cache)
        return PlannedRun(
            run_id=token_identity(spec.by_key, prompts_sha256, driver.template.source, code_hashes, inherited),
            spec=spec,
            resolved_from={key: asked.get(key) for key, value in resolved.items() if asked.get(key) != value},
            prompts=cell.prompts,
            prompts_sha256=prompts_sha256,
            driver=driver,
            origin=cell.origin,
            code=cell.code,
            command=cell.command,
        )


def _require_one_version(runs: Sequence[PlannedRun]) -> None:
    """Refuses two versions of one plug-in, whose runs would look alike and could be batched as if they were."""
    hashes: dict[str, str] = {}
    for run in runs:
        for key, code in run.code.items():
            target = run.spec.plugins[key]
            if hashes.setdefault(target, code.sha256) != code.sha256:
                raise InputError(
                    f"These runs have two versions of the code of {target}, and cannot go together. Name one run's "
                    f"folder, or type {key}._target_={target} to give them all the module that you have now."
                )


def _with_absolute_paths(spec: RunSpec) -> RunSpec:
    """Makes a saved config mean the same from any working folder."""

    def absolute(path: str | None) -> str | None:
        return path and str(Path(path).expanduser().absolute())

    prompts = replaced(
        spec.prompts,
        path=absolute(spec.prompts.path),
        shots_path=absolute(spec.prompts.shots_path),
        protocol_dir=absolute(spec.prompts.protocol_dir),
    )
    return replaced(spec, prompts=prompts, template=replaced(spec.template, path=absolute(spec.template.path)))
