"""Resolves each cell of a sweep into a run, and refuses what cannot work, before any weights load."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from harness.config.sweep import Sweep
from harness.config.validation import validated
from harness.engine.checkpoint import Checkpoint, open_checkpoint
from harness.engine.generation_config import sampling_values
from harness.engine.model import check_positions
from harness.errors import InputError
from harness.records import Prompt
from harness.results.folder import prompts_as_jsonl
from harness.runner import identity
from harness.runner.generate import GenerateTask
from harness.runner.observer import Observer
from harness.runner.score import ScoreTask
from harness.runner.task import Task
from harness.settings import SamplingSettings, Settings, dotted
from harness.templates.choice import choose_template

_LARGEST_AUTO_BATCH = 16


@dataclass(frozen=True)
class PlannedRun:
    run_id: str
    settings: Settings  # with nothing left at `auto`
    resolved_from: Mapping[str, Any]  # what was asked for, where that differs
    checkpoint: Checkpoint
    prompts: Sequence[Prompt]
    prompts_sha256: str
    task: Task


def plan(sweep: Sweep, prompts_by_cell: Sequence[Sequence[Prompt]], observer: Observer) -> list[PlannedRun]:
    checkpoint_for = cache(open_checkpoint)
    variants: dict[str, dict[tuple[Any, ...], PlannedRun]] = defaultdict(dict)
    for cell, prompts in zip(sweep.cells, prompts_by_cell, strict=True):
        run = _resolve(cell, checkpoint_for(cell.model), prompts, observer)
        variants[run.run_id].setdefault(identity.incidentals(identity.effective_settings(run.settings)), run)
    runs = [
        replace(run, run_id=identity.run_id(run.run_id, incidentals, swept=len(alike) > 1))
        for alike in variants.values()
        for incidentals, run in alike.items()
    ]

    if len(runs) < len(sweep.cells):
        observer.note(
            f"{len(sweep.cells)} cells make {len(runs)} to run: cells that must give the same result run once."
        )
    read = {key for run in runs for key in identity.effective_settings(run.settings)}
    if moot := sorted(sweep.typed_keys.intersection(identity.SAMPLING_ONLY) - read):
        generates = any(run.settings.task.kind == "generate" for run in runs)
        advice = " To sample, set sampling.temperature above 0." if generates else ""
        observer.note(f"Warning: {' and '.join(moot)} cannot change these results, since nothing is sampled.{advice}")
    return runs


def _resolve(cell: Settings, checkpoint: Checkpoint, prompts: Sequence[Prompt], observer: Observer) -> PlannedRun:
    settings = cell.model_copy(update={"model": checkpoint.settings, "sampling": _sampling(cell, checkpoint)})
    check_positions(checkpoint, settings)
    task: Task
    if settings.task.kind == "score":
        task = ScoreTask(settings, checkpoint, prompts)
    else:
        choice = choose_template(settings.template, checkpoint.tokenizer, checkpoint.settings.name)
        if choice.note:
            observer.note(choice.note)
        settings = settings.model_copy(update={"template": choice.settings})
        task = GenerateTask(settings, checkpoint, prompts, choice.template)
    settings = _with_absolute_paths(_with_batch_size(settings, task.conversation_count))

    prompts_sha256 = identity.sha256(prompts_as_jsonl(prompts))
    effective, asked = identity.effective_settings(settings), dotted(cell.as_tree())
    return PlannedRun(
        run_id=identity.token_identity(effective, prompts_sha256, task.template.source),
        settings=settings,
        resolved_from={key: asked[key] for key, value in dotted(settings.as_tree()).items() if asked[key] != value},
        checkpoint=checkpoint,
        prompts=prompts,
        prompts_sha256=prompts_sha256,
        task=task,
    )


def _sampling(cell: Settings, checkpoint: Checkpoint) -> SamplingSettings:
    if not cell.sampling.from_checkpoint:
        return cell.sampling
    given = cell.sampling.model_dump(exclude_unset=True, exclude={"from_checkpoint"})
    stated = sampling_values(checkpoint.generation, checkpoint.settings.name)
    try:
        return validated(SamplingSettings, stated | given, "sampling")
    except InputError as error:
        raise InputError(f"With the generation config of {checkpoint.settings.name}: {error}") from None


def _with_batch_size(settings: Settings, conversations: int) -> Settings:
    if settings.runner.batch_size != "auto":
        return settings
    size = 1 if settings.runner.stream else min(conversations, _LARGEST_AUTO_BATCH)
    return settings.model_copy(update={"runner": settings.runner.model_copy(update={"batch_size": size})})


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that a saved config means the same from any working folder."""
    for group in ("template", "prompts"):
        section = getattr(settings, group)
        if section.path is not None:
            path = str(Path(section.path).expanduser().absolute())
            settings = settings.model_copy(update={group: section.model_copy(update={"path": path})})
    return settings
