"""The back ends that use the model's own attention and cache, a conversation at a time. They cannot evict."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.kv_cache import Cache
from harness.engine.backends.attention_hook import stock_implementation
from harness.engine.backends.base import Backend, Feed, as_input, call_model, parameters
from harness.engine.backends.foreign_patches import unpatched_attention

# What models call their state, as an argument and in their output.
_STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")

ENCODER_READS_ALL = (
    "its encoder reads the whole conversation at once, in both directions, so there is no stream of keys to evict from"
)


class StockCache(Cache):
    def __init__(self) -> None:
        super().__init__(Retention())
        self.state: dict[str, Any] = {}

    def keep(self, output: Mapping[str, Any], length: int) -> None:
        """Takes the state from the model's output after `length` tokens."""
        self.state = next(({name: output[name]} for name in _STATE_NAMES if name in output), {})
        self.length = length

    def bytes_at(self, length: int) -> int:
        """The present size, whatever `length` is, since the state's layout is the model's own."""
        return sum(tensor.nbytes for tensor in _tensors(self.state))

    def rewind(self, length: int) -> None:
        # Recurrent states and sliding windows cannot be cropped, so the stream is fed again.
        if length < self.length:
            self.state = {}
            self.length = 0

    def copy_from(self, other: Self) -> None:
        super().copy_from(other)
        self.state = copy.deepcopy(other.state)


class StockBackend(Backend):
    name = "stock"

    def __init__(self, model: PreTrainedModel, reason: str, continues_in_chunks: bool) -> None:
        """`reason` is why the packed back end cannot serve.

        Without `continues_in_chunks`, all tokens after the first chunk are fed singly, as some recurrent models need.
        """
        self._model = model
        self._reason = reason
        self._continues_in_chunks = continues_in_chunks
        self.kernel = stock_implementation(model)

    def refusal(self, retention: Retention) -> str | None:
        return None if retention.is_plain else self._reason

    def new_cache(self, retention: Retention) -> StockCache:
        return StockCache()

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        return [self._forward(feed) for feed in feeds]

    def _forward(self, feed: Feed) -> Tensor:
        cache = cast(StockCache, feed.cache)
        logits = []
        while cache.length < feed.stop:
            stop = feed.stop if self._continues_in_chunks or not cache.length else cache.length + 1
            start = cache.length if cache.state else 0  # a model that keeps no state reads everything again
            wanted = range(max(cache.length, feed.stop - feed.num_logits) - start, stop - start)
            arguments = {"use_cache": True, **cache.state}
            if "position_ids" in parameters(type(self._model).forward):
                arguments["position_ids"] = as_input(self._model, range(start, stop))
            piece, output = call_model(self._model, as_input(self._model, feed.stream[start:stop]), wanted, **arguments)
            cache.keep(output, stop)
            logits.append(piece)
        return torch.cat(logits)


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


class EncoderDecoderBackend(StockBackend):
    """The encoder reads a turn's whole context. The decoder is fed its start token, and then the answer."""

    name = "encoder_decoder"

    def __init__(self, model: PreTrainedModel, start_id: int, sample_ids: Sequence[int]) -> None:
        """Tries the model on `sample_ids`, so that one which cannot run says so as it loads."""
        super().__init__(model, ENCODER_READS_ALL, continues_in_chunks=True)
        self._start_id = start_id
        cache = DecoderCache()
        cache.open_turn(1)
        with torch.inference_mode():
            self._forward(Feed(cache, sample_ids, 1, 1))

    def new_cache(self, retention: Retention) -> DecoderCache:
        return DecoderCache()

    @unpatched_attention()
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


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.dim():
            yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif type(value).__module__.startswith("transformers") and hasattr(value, "__dict__"):
        yield from _tensors(vars(value))
