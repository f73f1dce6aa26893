"""One step's attention: the packed sequence is split, and each row meets its own conversation's cache."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.cache.layer import LayerSpec
from harness.cache.span import Span
from harness.cache.store import AttendedCache, SlotCache
from harness.kernels.attention import attend_tokens
from harness.kernels.linear import Floats, empty
from harness.kernels.team import threads

_NO_PARTNERS = np.empty(0, np.int64)


class StepAttention:
    def __init__(
        self,
        rows: Sequence[tuple[AttendedCache, Span]],
        echoes: Sequence[tuple[int, SlotCache, Span]],
        layers: Sequence[LayerSpec],
        native: bool,
    ) -> None:
        """If `native`, the rows that add one token to a ring of slots go through one kernel together.

        An echo only stores the key and value of another row's token, which it names by its index.
        """
        self._rows, self._layers = rows, layers
        self._sizes = [len(span) for _, span in rows]
        self._together = [(token, False, cache, span) for token, cache, span in echoes]
        self._apart: list[tuple[slice, AttendedCache, Span]] = []
        for (cache, span), first in zip(rows, itertools.accumulate(self._sizes, initial=0), strict=False):
            if native and len(span) == 1 and span.start and isinstance(cache, SlotCache):
                self._together.append((first, True, cache, span))
            else:
                self._apart.append((slice(first, first + len(span)), cache, span))

    def on_tensors(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        """As transformers' modules give and take them: [heads, tokens, dim]."""
        queries = queries.unflatten(0, (len(keys), -1))
        if self._together:
            arrays = [part.detach().movedim(-2, 0).contiguous().numpy() for part in (queries, keys, values)]
            out = empty(*arrays[0].shape[:3], values.shape[2])
            self.on_arrays(layer, arrays[0], arrays[1], arrays[2], out)
            return torch.from_numpy(out).flatten(1, 2).transpose(0, 1)
        by_row = zip(
            *(part.split(self._sizes, dim=2) for part in (queries, keys[:, None], values[:, None])), strict=True
        )
        outputs = [cache.attend(layer, span, *own) for (cache, span), own in zip(self._rows, by_row, strict=True)]
        return (torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]).flatten(0, 1)

    def on_arrays(self, layer: int, queries: Floats, keys: Floats, values: Floats, out: Floats) -> None:
        """In the shapes of `attend_tokens`."""
        if self._together:
            spec = self._layers[layer]
            rows = [
                (
                    token,
                    attends,
                    *cache.open_slot(layer, span),
                    span.turn_address(spec.rotary) if span.renumbered else 0,
                )
                for token, attends, cache, span in self._together
            ]
            partners = _NO_PARTNERS if spec.rotary is None else spec.rotary.partners
            attend_tokens(np.array(rows, np.int64), queries, keys, values, partners, spec.scale, out, threads())
        for tokens, cache, span in self._apart:
            own = (queries[tokens], keys[tokens, :, None], values[tokens, :, None], out[tokens])
            *states, target = (torch.from_numpy(part.transpose(1, 2, 0, 3)) for part in own)
            target.copy_(cache.attend(layer, span, *states))
