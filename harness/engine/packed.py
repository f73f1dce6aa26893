"""The main back end: a batch's tokens go through the model as one sequence, with no padding.

Only attention mixes tokens, and there each conversation meets its own cache.
"""

from collections.abc import Sequence
from typing import cast

from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.layer import LayerSpec
from harness.cache.selecting import SelectingCache
from harness.cache.store import AttendedCache, SlotCache
from harness.engine.attention import forward_with
from harness.engine.backend import Feed
from harness.engine.fused import FusedDecoder
from harness.engine.step_attention import StepAttention


class PackedBackend:
    name = "packed"

    def __init__(
        self,
        model: PreTrainedModel,
        layers: Sequence[LayerSpec],
        native_attention: bool = False,
        decoder: FusedDecoder | None = None,
    ) -> None:
        """A `decoder` takes the place of the model's own modules."""
        self._model, self._layers, self._decoder = model, layers, decoder
        self.kernel = (
            "eager" if not all(layer.is_fused for layer in layers) else "native" if native_attention else "sdpa"
        )
        self.is_fused = decoder is not None

    def refusal(self, retention: Retention) -> str | None:
        if retention.renumbers and any(layer.rotary is None for layer in self._layers):
            return "its rotary embedding has a layout that cannot be renumbered"
        return None

    def new_cache(self, retention: Retention) -> AttendedCache:
        return (SelectingCache if retention.needs_weights else SlotCache)(self._layers, retention)

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        token_ids: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        rows, echoes, places = [], [], []
        originals = self._originals(feeds)
        for feed, original in zip(feeds, originals, strict=True):
            cache, ids = cast(AttendedCache, feed.cache), feed.token_ids
            span = cache.advance(len(ids))
            if original is None:
                token_ids += ids
                positions += span.shown_positions()
                places.append(slice(len(wanted), len(wanted) + feed.wanted))
                wanted += range(len(token_ids) - feed.wanted, len(token_ids))
                rows.append((cache, span))
            else:
                places.append(places[original])
                echoes.append((wanted[places[original].start], cast(SlotCache, cache), span))

        attention = StepAttention(rows, echoes, self._layers, native=self.kernel == "native")
        if self._decoder is None:
            logits = forward_with(self._model, attention.on_tensors, token_ids, positions, wanted)
        else:
            logits = self._decoder.logits(attention.on_arrays, token_ids, positions, wanted)
        return [logits[place] for place in places]

    def _originals(self, feeds: Sequence[Feed]) -> list[int | None]:
        """For each feed, an earlier one that does the same work. Runs that share their draws agree for many tokens."""
        found: list[int | None] = [None] * len(feeds)
        firsts: dict[object, int] = {}
        for index, feed in enumerate(feeds if self.kernel == "native" else ()):
            decodes = feed.wanted == 1 and 0 < feed.cache.length == feed.stop - 1
            if feed.may_share and decodes and isinstance(feed.cache, SlotCache):
                first = firsts.setdefault((feed.cache.retention, *feed.stream[: feed.stop]), index)
                found[index] = None if first == index else first
        return found
