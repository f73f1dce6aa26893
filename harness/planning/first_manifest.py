"""What a run records about itself."""

import datetime
from typing import Any

from harness.cache import UNBOUNDED
from harness.cache.registry import source_sha256
from harness.device.hardware import describe_hardware
from harness.files.text import text_sha256
from harness.models.positions import PositionScheme
from harness.planning.planner import PlannedRun
from harness.settings.applicability import applicable
from harness.store.saved_run import journal_sha256
from harness.store.versions import versions


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def first_manifest(run: PlannedRun, index: int) -> dict[str, Any]:
    """The manifest of a run that has yet to start."""
    model, origin, source = run.settings.model, run.origin, run.task.template.source
    context = PositionScheme.of(run.checkpoint.config).context
    return {
        "run_id": run.run_id,
        "index": index,
        "status": "pending",
        "error": None,
        "started": None,
        "ended": None,
        "model": model.name,
        "model_commit": model.revision,
        "model_sha256": model.sha256,
        "template": run.task.template.name,
        "cache": run.settings.cache.name,
        "dtype": model.dtype,
        "device": model.device,
        "backend": None,
        "attention": None,
        "compute_path": None,
        "draws": None,
        "weights_bytes": None,
        "placement": None,
        "batch_limit": None,
        "trained_context": context if context < UNBOUNDED else None,
        "planned_turns": run.task.turn_count,
        "prompts_sha256": run.prompts_sha256,
        "template_sha256": source and text_sha256(source),
        "strategy_sha256": source_sha256(run.settings.cache),
        "settings": run.effective,
        "resolved_from": run.resolved_from,
        "rerun_of": origin and {"run_id": origin.manifest["run_id"], "journal_sha256": journal_sha256(origin.path)},
        "notes": [],
        "versions": versions(),
        "hardware": describe_hardware(model.device),
        "attempts": [],
    }


def saved_config(run: PlannedRun) -> dict[str, Any]:
    config = applicable(run.settings.as_tree()) | {"out": None}
    del config["objective"]
    if not config["metrics"]:
        del config["metrics"]
    return config
