"""The back end of encoder-decoder models: their own attention and cache, a conversation at a time.

The encoder reads a turn's whole context. The decoder is fed its start token, and then the answer.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.engine.backends.attention_hook import stock_implementation
from harness.engine.backends.base import Backend, Feed, as_input
from harness.engine.backends.stock import StockCache

ENCODER_READS_ALL = (
    "its encoder reads the whole conversation at once, in both directions, so there is no stream of keys to evict from"
)


class DecoderCache(StockCache):
    """The decoder's keys and values, for the answer and for the encoded context. It serves one turn."""

    takes_chunks = False

    def __init__(self) -> None:
        super().__init__()
        self.context_tokens = 0
        self.encoded: Any = None

    def open_turn(self, context_tokens: int) -> None:
        super().open_turn(context_tokens)
        self.context_tokens = context_tokens
        self.encoded = None
        self.state = {}
        self.length = 0


class EncoderDecoderBackend(Backend):
    name = "encoder_decoder"

    def __init__(self, model: PreTrainedModel, start_id: int, sample_ids: Sequence[int]) -> None:
        """Tries the model on `sample_ids`, so that one which cannot run says so as it loads."""
        self._model = model
        self._start_id = start_id
        self.kernel = stock_implementation(model)
        cache = DecoderCache()
        cache.open_turn(1)
        with torch.inference_mode():
            self._forward(Feed(cache, sample_ids, 1, 1))

    def refusal(self, retention: Retention) -> str | None:
        return None if retention.is_plain else ENCODER_READS_ALL

    def new_cache(self, retention: Retention) -> DecoderCache:
        return DecoderCache()

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        return [self._forward(feed) for feed in feeds]

    def _forward(self, feed: Feed) -> Tensor:
        cache = cast(DecoderCache, feed.cache)
        model = self._model
        if cache.encoded is None:
            cache.encoded = model.get_encoder()(input_ids=as_input(model, feed.stream[: cache.context_tokens]))
        ids = feed.token_ids if cache.state else [self._start_id, *feed.stream[cache.context_tokens : feed.stop]]
        output = model(
            encoder_outputs=cache.encoded, decoder_input_ids=as_input(model, ids), use_cache=True, **cache.state
        )
        cache.keep(output, feed.stop)
        return cast(Tensor, output.logits[0, len(ids) - feed.num_logits :])
