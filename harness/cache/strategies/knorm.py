"""`cache=knorm`."""

from typing import TYPE_CHECKING

from harness.cache.strategies.base import BatchScored, Schedule

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldBatch


class KNorm(BatchScored):
    """Keeps the shortest keys (arXiv 2406.11430), and the newer of equally long ones."""

    _reads = ()

    schedule: Schedule = "auto"

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        return -held.key_lengths
