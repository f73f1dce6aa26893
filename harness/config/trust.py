"""A config file is data: what would run code, or reach a server, needs the user's word on the command line."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.config.merging import Layer
from harness.errors import InputError
from harness.files.user_code import is_user_code, needs_trust
from harness.schema import Tree, dotted
from harness.settings.model import checked_url, require_variable_name
from harness.settings.sampling import PROCESSORS
from harness.settings.targets import plugin_targets, retargeted, targets_in
from harness.settings.validation import checked_metrics, why_unused
from harness.store.layout import CODE, run_of_config
from harness.store.saved_run import open_run


def require_trust(layers: Sequence[Layer], cells: Sequence[Tree]) -> None:
    """Refuses code that only a file names. Call it before any strategy or metric is imported."""
    for cell in cells:
        trusts_model = cell["model"].get("trust_remote_code")
        file = _file_behind(layers, "model.trust_remote_code", trusts_model)
        if file and trusts_model:
            raise _untrusted(file, "model.trust_remote_code=true")
        target = cell["cache"].get("_target_")
        file = _file_behind(layers, "cache._target_", target)
        if file and is_user_code(target):
            raise _untrusted(file, f"cache._target_={target}", _where_to_read(file))


def _untrusted(file: Path, setting: str, where_to_read: str = "") -> InputError:
    return InputError(
        f"{file} sets {setting}, which runs code from outside the harness.\n{where_to_read}"
        f"If you trust that code, add --trust-code, or type {setting} yourself."
    )


def _require_trusted_server(layers: Sequence[Layer], cells: Sequence[Tree]) -> None:
    """Refuses an address, or the variable of a key, that only a file names."""
    served = [cell["model"] for cell in cells if cell["model"].get("server") is not None]
    for model in served:
        files = {leaf: _file_behind(layers, f"model.{leaf}", model.get(leaf)) for leaf in ("url", "api_key_env")}
        file = next(filter(None, files.values()), None)
        if file is None:
            continue
        url = checked_url(model.get("url"))
        variable = model.get("api_key_env")
        require_variable_name(variable)
        sent = f"the prompts, and the value of your environment variable {variable}," if variable else "the prompts"
        words = shlex.join(f"model.{leaf}={model[leaf]}" for leaf in files if files[leaf])
        raise InputError(
            f"{file} would send {sent} to {url}\nIf you trust that address, type {words} yourself, or add --trust-code."
        )


def _file_behind(layers: Sequence[Layer], key: str, value: object) -> Path | None:
    """The file that set a key to this value, or None if the user typed it or no source did."""
    source = next((layer for layer in reversed(layers) if key in layer.axes), None)
    return source.file if source and value is not None and value in source.axes[key].values else None


def require_trusted_plugins(layers: Sequence[Layer], cells: Sequence[Tree]) -> None:
    """Refuses a server or a plug-in that only a file names. The cells must be interpolated."""
    _require_trusted_server(layers, cells)
    for cell in cells:
        for key, target in targets_in(cell["cache"], "cache"):
            source = _source_of(layers, key, target)
            if key != "cache" and needs_trust(target) and source and source.file and not why_unused(key, cell):
                raise _untrusted(source.file, f"{key}._target_={target}", _where_to_read(source.file))
    metrics = {entry["_target_"] for cell in cells for entry in checked_metrics(cell.get("metrics"))}
    _require_typed(layers, "metrics", "metric", metrics)
    processors = {
        target
        for cell in cells
        for key, target in dotted(cell).items()
        if key.startswith(PROCESSORS) and key.endswith("._target_") and isinstance(target, str)
    }
    _require_typed(layers, "sampling.processors", "logits processor", processors)


def _require_typed(layers: Sequence[Layer], prefix: str, noun: str, targets: set[str]) -> None:
    typed = {text for layer in layers if layer.file is None for text in texts_under(layer, prefix)}
    for layer in layers:
        untrusted = sorted(filter(is_user_code, (texts_under(layer, prefix) & targets) - typed))
        if layer.file is not None and untrusted:
            raise InputError(
                f"{layer.file} names the {noun} {untrusted[0]}, which runs code from outside the harness.\n"
                f"{_where_to_read(layer.file)}"
                f"If you trust that code, add --trust-code. To go without it, add '{prefix}=[]'."
            )


def texts_under(layer: Layer, prefix: str) -> set[str]:
    return {text for key, axis in layer.axes.items() if key.startswith(prefix) for text in _texts(axis.values)}


def _where_to_read(file: Path) -> str:
    run = run_of_config(file)
    return f"You can read the saved code in {run / CODE}\n" if run and (run / CODE).is_dir() else ""


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value


def use_saved_code(cell: Tree, layers: Sequence[Layer]) -> None:
    """Points the plug-ins that a saved config names at their run's copies. The cell then imports that code."""
    copies = {}
    for key, target in plugin_targets(dotted(cell)).items():
        source = _source_of(layers, key, target)
        path = run_of_config(source.file) if source and source.file else None
        if path is None:
            continue
        run = open_run(path)
        if run.spec.plugins.get(key) == target:
            copies[key] = run.runnable_target(key)
    for group in ("cache", "sampling"):
        cell[group] = retargeted(cell[group], group, copies.get)


def _source_of(layers: Sequence[Layer], key: str, target: str) -> Layer | None:
    """The last layer that names a plug-in."""
    return next((layer for layer in reversed(layers) if _names(layer, key, target)), None)


def _names(layer: Layer, key: str, target: str) -> bool:
    if key == "cache":
        return "cache" in layer.axes or "cache._target_" in layer.axes
    if key.startswith("cache."):  # by its own key, or in a mapping or a list above it
        above = (axis for name, axis in layer.axes.items() if f"{key}._target_.".startswith(f"{name}."))
        return any(target in _texts(axis.values) for axis in above)
    return f"{key}._target_" in layer.axes or target in texts_under(layer, "sampling.processors")
