"""Describes a planned run as it is first saved: its manifest and its config."""

from typing import Any

from harness.cache.registry import source_sha256
from harness.files.text import text_sha256
from harness.records import DrawKind
from harness.runner.plan import PlannedRun, keys_outside_id
from harness.settings.validation import applicable
from harness.store.journal import journal_sha256
from harness.store.manifest import (
    Manifest,
    RerunOf,
    SavedCode,
    versions,
)


def initial_manifest(run: PlannedRun, index: int) -> Manifest:
    model = run.spec.model
    template = run.driver.template
    rerun_of = None
    if run.origin is not None:
        rerun_of = RerunOf(run_id=run.origin.run_id, journal_sha256=journal_sha256(run.origin.path))
    return Manifest(
        run_id=run.run_id,
        index=index,
        model=model.name,
        model_commit=model.revision,
        model_sha256=model.sha256,
        template=template.name,
        cache=str(run.spec.cache.name),
        dtype=run.driver.dtype,
        device=run.driver.device,
        draws=draws_for(run),
        trained_context=run.driver.trained_context,
        planned_turns=run.driver.turn_count,
        prompts_sha256=run.prompts_sha256,
        template_sha256=template.source and text_sha256(template.source),
        strategy_sha256=source_sha256(run.spec.cache),
        code={key: SavedCode.of(code) for key, code in run.code.items()},
        settings=run.spec,
        command_words=run.command,
        keys_outside_id=keys_outside_id(run.spec.cache),
        resolved_from=dict(run.resolved_from),
        rerun_of=rerun_of,
        versions=versions(run.spec),
        hardware=run.driver.hardware(),
    )


def draws_for(run: PlannedRun) -> DrawKind:
    """Picks where a run draws its random numbers. A rerun draws them as its saved run did, on any device."""
    origin = run.origin
    if (
        origin is not None
        and origin.manifest.started is not None
        and origin.capabilities == run.spec.model.capabilities
    ):
        return origin.manifest.draws
    return run.driver.draws


def saved_config(run: PlannedRun) -> dict[str, Any]:
    config = applicable(run.spec.as_tree()) | {"out": None}
    del config["objective"]
    if not config["metrics"]:
        del config["metrics"]
    return config
