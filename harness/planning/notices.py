"""What the user should hear of a plan before it runs."""

from collections.abc import Iterator, Sequence

from harness.config.compose import Sweep
from harness.device.hardware import describe_hardware
from harness.errors import InputError
from harness.planning.cells import Cell
from harness.planning.planner import Plan
from harness.planning.resolution import unread_warnings, unset_value
from harness.runner.observer import Observer
from harness.settings.keys import BEAMS_ONLY, SAMPLING_ONLY
from harness.settings.sections import MT_BENCH, MT_BENCH_OTHERWISE, MT_BENCH_TEMPERATURES, dotted
from harness.store.saved_run import attempts_of
from harness.store.versions import versions
from harness.verify.differences import environment_changes


def review(plan: Plan, cells: Sequence[Cell], sweep: Sweep, observer: Observer) -> None:
    # A saved config sets every key, and the user wrote none of them.
    named_keys = sweep.typed_keys | (frozenset() if cells[0].origin else sweep.written_keys)
    runs, asked = plan.runs, [dotted(cell.settings.as_tree()) for cell in cells]
    dated = any(values["template.date"] for values in asked)
    if "template.date" in named_keys and dated and not any(run.settings.template.date for run in runs):
        raise InputError("template.date applies to no run here: the template prints no date.")

    if len(runs) < len(cells) and sweep.search is None:
        first = dict(zip(reversed(plan.by_cell), reversed(asked), strict=True))
        twins = [(values, first[run]) for run, values in zip(plan.by_cell, asked, strict=True)]
        moot = dict.fromkeys(key for values, other in twins for key in values if values[key] != other.get(key))
        reason = f" In them, {' and '.join(moot)} changed nothing." if moot else ""
        observer.note(
            f"{len(cells)} cells make {len(runs)} run{'s' * (len(runs) > 1)}: "
            f"cells that must give the same result run once.{reason}"
        )

    for note in (*sweep.notes, *_prompt_warnings(cells)):
        observer.note(note)
    for run in runs:
        saved, model = run.origin and run.origin.manifest.get("model_sha256"), run.settings.model
        if saved and model.sha256 not in (None, saved):
            observer.note(f"Warning: {model.name} is not the saved model: its files have another hash.")

    read = {key for run in runs for key in run.effective}
    read |= {"seed" for run in runs if run.effective.get("cache.seed") == run.settings.seed}
    unread = [key for key in (*SAMPLING_ONLY, *BEAMS_ONLY) if key in named_keys and key not in read]
    unread = [key for key in unread if any(values[key] != unset_value(key) for values in asked)]
    for warning in unread_warnings(unread, generates=any(run.settings.task.kind == "generate" for run in runs)):
        observer.note(warning)


def _prompt_warnings(cells: Sequence[Cell]) -> Iterator[str]:
    by_category = {id(cell.prompts): cell.prompts for cell in cells if cell.settings.sampling.temperature == MT_BENCH}
    for prompts in by_category.values():
        if others := sum((prompt.category or "").lower() not in MT_BENCH_TEMPERATURES for prompt in prompts):
            yield (
                f"Warning: {others:,} of {len(prompts):,} prompts are in no category of MT-Bench. "
                f"As in FastChat, they get temperature {MT_BENCH_OTHERWISE}."
            )
    replaced = {id(cell.prompts): cell.prompts for cell in cells if cell.settings.template.system is not None}
    if any(prompt.system for prompts in replaced.values() for prompt in prompts):
        yield "Warning: template.system replaces the system messages in the prompt file."


def note_new_environment(plan: Plan, observer: Observer) -> None:
    for run in plan.runs:
        if run.origin is not None:
            here = {"versions": versions(), "hardware": describe_hardware(run.settings.model.device)}
            if changes := environment_changes(attempts_of(run.origin.manifest)[0], here):
                observer.note(f"Since the runs were saved: {'; '.join(changes)}.")
