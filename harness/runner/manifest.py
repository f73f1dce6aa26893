"""What a run records about itself."""

import datetime
import platform
from importlib import metadata
from typing import Any

from harness.engine.hardware import describe_hardware
from harness.runner.identity import effective_settings
from harness.runner.plan import PlannedRun

_PACKAGES = ("harness", "torch", "transformers", "tokenizers", "fschat", "hydra-core", "numpy")


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def first_manifest(run: PlannedRun, index: int) -> dict[str, Any]:
    """The manifest of a run that has yet to start."""
    model = run.settings.model
    return {
        "run_id": run.run_id,
        "index": index,
        "status": "pending",
        "error": None,
        "started": None,
        "ended": None,
        "model": model.name,
        "model_commit": model.revision,
        "template": run.task.template.name,
        "cache": run.settings.cache.name,
        "dtype": model.dtype,
        "device": model.device,
        "backend": None,
        "weights_bytes": None,
        "prompts_sha256": run.prompts_sha256,
        "settings": effective_settings(run.settings),
        "resolved_from": run.resolved_from,
        "notes": [],
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        "hardware": describe_hardware(model.device),
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None  # the harness itself, run from a checkout
