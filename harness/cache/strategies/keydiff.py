"""`cache=keydiff`."""

from typing import TYPE_CHECKING

from harness.cache.strategies.base import BatchScored, Schedule

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldBatch


class KeyDiff(BatchScored):
    """Keeps the keys that are least like their head's mean key (arXiv 2504.15364)."""

    _reads = ()
    _scores_heads_apart = True

    schedule: Schedule = "auto"

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        from torch.nn.functional import normalize

        directions = normalize(held.keys.masked_fill(held.positions[..., None] < 0, 0), dim=-1)
        mean = normalize(directions.sum(dim=2, keepdim=True), dim=-1)
        return -(directions * mean).sum(dim=-1)
