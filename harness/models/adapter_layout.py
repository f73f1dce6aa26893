"""Fits an adapter to a model whose text layers have other names than in the class that it was trained on.

A model for images and text has a class for both and often one for text alone, and either may be trained.
"""

from typing import Any

from torch import Tensor

_PEFT = "base_model.model."
# Where each kind of class has its decoder, and its output head.
_HEADS = {
    "model.language_model.": "lm_head",
    "language_model.model.": "language_model.lm_head",
    "model.": "lm_head",
}


def fit_layout(modules: list[str], config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames the targets in peft's `config` after the model's `modules`, and gives the renamed weights.

    Those outside the text layers are left out, since no text passes through them.
    """
    model_path = _decoder_path(modules)
    trained_path = _decoder_path([key.removeprefix(_PEFT) for key in weights])
    if model_path is None or trained_path is None or model_path == trained_path:
        return weights
    trained_names = {name: _moved(name, model_path, trained_path) for name in modules}
    _retarget(config, {name: trained for name, trained in trained_names.items() if trained}, trained_path)
    moved = {key: _moved(key.removeprefix(_PEFT), trained_path, model_path) for key in weights}
    return {_PEFT + name: weights[key] for key, name in moved.items() if name}


def _decoder_path(names: list[str]) -> str | None:
    return next((path for path in _HEADS if any(name.startswith(f"{path}layers.") for name in names)), None)


def _moved(name: str, source: str, target: str) -> str | None:
    """Gives a name under the other layout, or None if it is not in the text layers."""
    if name.startswith(source):
        return target + name.removeprefix(source)
    if name.startswith(_HEADS[source]):
        return _HEADS[target] + name.removeprefix(_HEADS[source])
    return None


def _retarget(config: Any, trained_names: dict[str, str], trained_path: str) -> None:
    """Replaces each of the config's patterns by the modules that it matched in training."""
    from peft.tuners.tuners_utils import check_target_module_exists
    from peft.utils.other import get_pattern_key

    targets = {name: old for name, old in trained_names.items() if check_target_module_exists(config, old)}
    for field in ("rank_pattern", "alpha_pattern"):
        patterns = getattr(config, field)
        matches = {name: get_pattern_key(patterns, old) for name, old in targets.items()}
        setattr(config, field, patterns | {name: patterns[key] for name, key in matches.items() if key in patterns})
    config.target_modules = set(targets)
    config.exclude_modules = None
    config.layers_to_transform = None
    config.layers_pattern = None
    # peft matches these by the ends of their names.
    for field in ("modules_to_save", "target_parameters"):
        names = getattr(config, field)
        if names:
            setattr(config, field, [name.removeprefix(trained_path).rpartition("language_model.")[2] for name in names])
