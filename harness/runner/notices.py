"""The notes and warnings that the user should hear of a plan before it runs."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from harness.config.compose import Sweep
from harness.errors import InputError
from harness.files.user_code import copy_behind, plain_target
from harness.files.user_sources import edited_since_import
from harness.runner.cells import Cell
from harness.runner.plan import Plan, PlannedRun
from harness.runner.plugin_code import running_targets
from harness.schema import dotted
from harness.settings.keys import BEAMS_ONLY, DEFAULTS, SAMPLING_ONLY
from harness.settings.sampling import MT_BENCH, MT_BENCH_OTHERWISE, MT_BENCH_TEMPERATURES
from harness.store.manifest import environment_changes, versions
from harness.wording import counted, listed


def plan_notices(plan: Plan, cells: Sequence[Cell], sweep: Sweep) -> Iterator[str]:
    named_keys = sweep.typed_keys
    if cells[0].origin is None:  # a saved config sets every key, and the user wrote none of them
        named_keys |= sweep.written_keys
    asked = [dotted(cell.settings.as_tree()) for cell in cells]
    _require_applied(plan, asked, named_keys)

    if len(plan.runs) < len(cells) and sweep.search is None:
        yield _merged_cells(plan, asked)
    yield from sweep.notes
    yield from _prompt_warnings(cells)
    generating = [run for run in plan.runs if run.spec.task.answers_prompts]
    for run in {(run.prompts_sha256, run.spec.model.name): run for run in generating}.values():
        yield from _special_token_warning(run)
    if any(map(_may_write_more_examples, generating)):
        yield (
            "Warning: under template=raw, a model may go on to write more examples after its answer. "
            "A blank line parts them, so consider sampling.stop='\"\\n\\n\"'."
        )
    for run in filter(_has_other_weights, plan.runs):
        yield f"Warning: {run.spec.model.name} is not the saved model: its files have another hash."
    yield from _unread_key_warnings(plan.runs, asked, named_keys)
    yield from dict.fromkeys(notice for run in plan.runs for notice in _code_notices(run))


def _require_applied(plan: Plan, asked: Sequence[Mapping[str, Any]], named_keys: Collection[str]) -> None:
    """Refuses the keys that only planning can show to have no effect."""
    has_date = any(values["template.date"] for values in asked)
    if "template.date" in named_keys and has_date and not any(run.spec.template.date for run in plan.runs):
        raise InputError("template.date applies to no run here: the template prints no date.")
    modes = {values["runner.on_overflow"] for values in asked if values["runner.cut_to"]}
    if "runner.cut_to" in named_keys and modes == {"stop"}:  # composing takes LongBench's `stop` for the default
        raise InputError("runner.cut_to applies to no run here: it goes with runner.on_overflow=cut_middle.")


def _may_write_more_examples(run: PlannedRun) -> bool:
    return bool(run.prompts[0].shots) and run.driver.template.name == "raw" and not run.spec.sampling.stop


def _has_other_weights(run: PlannedRun) -> bool:
    """Tells whether a rerun's model folder differs from that of its saved run."""
    saved = run.origin.manifest.model_sha256 if run.origin else None
    return bool(saved) and run.spec.model.sha256 not in (None, saved)


def _code_notices(run: PlannedRun) -> Iterator[str]:
    for key, target in running_targets(run.spec).items():
        name = plain_target(target)
        code = run.code[key]
        if copy_behind(target):
            yield f"{name} runs from its saved copy. To run a module of your own, type {key}._target_={name}"
            continue
        for file in edited_since_import(code):
            yield f"Warning: {file} was edited after it was imported. The runs use the old code until you reload it."
        saved = run.origin and run.origin.manifest.code.get(key)
        if run.origin and saved and run.origin.spec.plugins.get(key) == name and saved.sha256 != code.sha256:
            yield f"Warning: the code of {name} has changed since the runs were saved."


def _merged_cells(plan: Plan, asked: Sequence[Mapping[str, Any]]) -> str:
    first_cell: dict[PlannedRun, Mapping[str, Any]] = {}
    without_effect: dict[str, None] = {}
    for run, values in zip(plan.by_cell, asked, strict=True):
        first = first_cell.setdefault(run, values)
        without_effect |= dict.fromkeys(key for key in values if values[key] != first.get(key))
    notice = f"{len(asked)} cells make {counted(len(plan.runs), 'run')}: cells that must give the same result run once."
    if without_effect:
        notice += f" In them, {listed(list(without_effect))} changed nothing."
    return notice


def _unread_key_warnings(
    runs: Sequence[PlannedRun], asked: Sequence[Mapping[str, Any]], named_keys: Collection[str]
) -> Iterator[str]:
    read = {key for run in runs for key in run.spec.by_key}
    if any(run.spec.reads_seed for run in runs):
        read.add("seed")
    unread = [key for key in (*SAMPLING_ONLY, *BEAMS_ONLY) if key in named_keys and key not in read]
    changed = [key for key in unread if any(values[key] != DEFAULTS[key] for values in asked)]
    return unread_warnings(changed, generates=any(run.spec.task.answers_prompts for run in runs))


def _prompt_warnings(cells: Sequence[Cell]) -> Iterator[str]:
    by_category = {id(cell.prompts): cell.prompts for cell in cells if cell.settings.sampling.temperature == MT_BENCH}
    for prompts in by_category.values():
        others = sum((prompt.category or "").lower() not in MT_BENCH_TEMPERATURES for prompt in prompts)
        if others:
            yield (
                f"Warning: {others:,} of {len(prompts):,} prompts are in no category of MT-Bench. "
                f"As in FastChat, they get temperature {MT_BENCH_OTHERWISE}."
            )
    replaced = {id(cell.prompts): cell.prompts for cell in cells if cell.settings.template.system is not None}
    if any(prompt.system for prompts in replaced.values() for prompt in prompts):
        yield "Warning: template.system replaces the system messages in the prompt file."


def _special_token_warning(run: PlannedRun) -> Iterator[str]:
    tokens = run.driver.control_tokens()
    special = re.compile("|".join(map(re.escape, tokens)) or "(?!)")
    found: dict[str, list[str]] = {}
    for prompt in run.prompts:
        texts = [prompt.system or "", *(turn.whole for turn in prompt.turns)]
        history = prompt.history if prompt is run.prompts[0] else prompt.history[prompt.shots :]
        texts += [f"{asked.whole}\n{answer}" for asked, answer in history]
        held = special.findall("\n".join(texts))
        if held:
            found[prompt.id] = held
    if found:
        prompt_id, held = next(iter(found.items()))
        others = f" Such tokens are in {counted(len(found) - 1, 'more prompt')}." if len(found) > 1 else ""
        yield (
            f"Warning: the prompt {prompt_id} holds {listed(list(dict.fromkeys(held)))}, which "
            f"{run.spec.model.name} reads as a control token and not as text.{others}"
        )


def environment_notices(plan: Plan) -> Iterator[str]:
    for run in plan.runs:
        if run.origin is not None:
            before = run.origin.manifest.processes[0].environment
            # What only a server can tell is not known yet.
            here = before | versions(run.spec) | run.driver.hardware()
            changes = environment_changes(before, here)
            if changes:
                yield f"Since the runs were saved: {'; '.join(changes)}."


def unread_warnings(keys: Collection[str], generates: bool = True) -> Iterator[str]:
    """Warns of keys that the user set and that nothing reads."""
    for group, cause, advice in (
        (SAMPLING_ONLY, "nothing is sampled", "To sample, set sampling.temperature above 0."),
        (BEAMS_ONLY, "there is no beam search", "To search, set sampling.num_beams above 1."),
    ):
        unread = sorted(key for key in keys if key in group)
        if unread:
            warning = f"Warning: {listed(unread)} cannot change these results, since {cause}."
            yield f"{warning} {advice}" if generates else warning
