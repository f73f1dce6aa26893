"""`cache=random`."""

from typing import TYPE_CHECKING, Annotated

from harness.cache.strategies.base import BatchScored
from harness.schema import Count, Key

if TYPE_CHECKING:
    from torch import Tensor

    from harness.cache.held import HeldBatch


class Random(BatchScored):
    """A control: each head evicts a token at random. The draws depend only on the seed, layer and position."""

    _reads = ()
    _reads_states = False

    seed: Annotated[Count, Key(follows="seed")] = 0

    def score_batch(self, held: "HeldBatch") -> "Tensor":
        import numpy as np  # here, so that reading a config does not wait for it

        draws = np.zeros(held.positions.shape, np.float32)
        for row, (layer, position) in enumerate(zip(held.row_layers, held.row_positions, strict=True)):
            heads = len(held.counts[row])
            tokens = held.counts[row].max()
            generator = np.random.default_rng([self.seed, layer, position])
            draws[row, :, draws.shape[2] - tokens :] = generator.random((heads, tokens), np.float32)
        return held.by_age(draws)
