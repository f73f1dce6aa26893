"""Checks the scores that a user's strategy gave. Ours are spared these checks, which make a GPU wait."""

from torch import Tensor

from harness.cache.held import HeldBatch
from harness.errors import InputError


def checked_scores(scores: object, target: str, positions: Tensor, layer: int) -> Tensor:
    """Checks what `score` gave for the tokens at `positions` [heads, tokens]."""
    shape = positions.shape
    if not isinstance(scores, Tensor) or scores.shape not in (shape, shape[1:]):
        raise InputError(
            f"{target}.score gave {_described(scores)}. It must give a tensor of "
            f"[heads, tokens] or [tokens], here {list(shape)}."
        )
    scores = scores.to(positions.device)
    if (scores.isnan() & (positions >= 0)).any():
        raise InputError(f"{target}.score gave NaN, in layer {layer} at position {int(positions.max()) + 1}.")
    return scores


def checked_batch_scores(scores: object, target: str, held: HeldBatch, is_used: Tensor) -> Tensor:
    """Checks what `score_batch` gave. A score may be NaN unless it `is_used` [rows, heads, slots]."""
    rows, heads, slots = held.positions.shape
    if not isinstance(scores, Tensor) or scores.shape not in ((rows, heads, slots), (rows, 1, slots)):
        raise InputError(
            f"{target}.score_batch gave {_described(scores)}. It must give a tensor of "
            f"[rows, heads, slots] or [rows, 1, slots], here {[rows, heads, slots]}."
        )
    scores = scores.to(held.positions.device)
    if (scores.isnan() & is_used).any():
        raise InputError(f"{target}.score_batch gave NaN, in layer {held.row_layers[0]}.")
    return scores


def _described(scores: object) -> object:
    return list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
