"""Describes a loaded model for a run's manifest."""

from harness.device.contention import foreign_gpu_bytes
from harness.engine.loaded_model import LoadedModel
from harness.planning.planner import PlannedRun
from harness.runner.recorder import Setup


def engine_setup(model: LoadedModel, run: PlannedRun) -> Setup:
    backend = model.backend(run.settings.cache)
    devices = model.devices  # not the model itself, which a recorder would then keep in memory
    return Setup(
        backend=backend.name,
        attention=backend.kernel,
        compute_path=model.compute_path,
        weights_bytes=model.weights_bytes,
        placement=model.placement,
        foreign_gpu_bytes=lambda: sum(map(foreign_gpu_bytes, devices)),
    )
