"""Points the plug-ins that a saved run's config names at the copies in that run's folder."""

from collections.abc import Sequence

from harness.config.merging import Layer
from harness.config.trust import texts_under
from harness.schema import Tree
from harness.settings.plugin_targets import plugin_targets
from harness.settings.trees import dotted, nested
from harness.store.layout import run_of_config
from harness.store.saved_run import open_run


def use_saved_code(cell: Tree, layers: Sequence[Layer]) -> None:
    """Changes the cell in place. Call it only when the user trusts the code, since the cell then imports it."""
    for key, target in plugin_targets(dotted(cell)).items():
        source = next((layer for layer in reversed(layers) if _names(layer, key, target)), None)
        path = run_of_config(source.file) if source and source.file else None
        if path is None:
            continue
        run = open_run(path)
        if run.settings.get(f"{key}._target_") == target:
            nested({f"{key}._target_": run.runnable_target(key)}, cell)


def _names(layer: Layer, key: str, target: str) -> bool:
    if key == "cache":
        return "cache" in layer.axes or "cache._target_" in layer.axes
    return f"{key}._target_" in layer.axes or target in texts_under(layer, "sampling.processors")
