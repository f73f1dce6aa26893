"""What the step loop asks of a model."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.kv_cache import Cache
from harness.devices import upload
from harness.engine.backends.foreign_patches import unpatched_attention
from harness.engine.models.placement import execution_device


@dataclass(frozen=True)
class Feed:
    """A request to feed `stream` from the cache's length up to `stop`, for the last `num_logits` tokens' logits."""

    cache: Cache
    stream: Sequence[int]
    stop: int
    num_logits: int
    # Where the prompt ends, if `stream` goes on with an answer that was made a token at a time.
    prompt_end: int | None = None

    @property
    def text_length(self) -> int:
        """The tokens that the stock model would get in its first pass. LongRoPE picks its frequencies by that."""
        return len(self.stream) if self.prompt_end is None else self.prompt_end

    @property
    def token_ids(self) -> Sequence[int]:
        return self.stream[self.cache.length : self.stop]


class Backend(Protocol):
    name: str
    kernel: str  # of attention

    @property
    def parts(self) -> "Sequence[Backend]":
        """The back ends that it passes its work on to."""
        return ()

    @property
    def untimed_s(self) -> float:
        """The seconds that its steps have spent on setting themselves up, which belong to no turn."""
        return sum(part.untimed_s for part in self.parts)

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        """Inside it, every step runs the model's own modules, and so their hooks."""
        with ExitStack() as stack:
            for part in self.parts:
                stack.enter_context(part.without_graphs())
            yield

    def reserving(self, retention: Retention, rows: int, tokens: int) -> AbstractContextManager[None]:
        """Inside it, there is room for so many such caches of so many tokens, as far as memory allows."""
        return nullcontext()

    def take_spare_bytes(self) -> int:
        """The room that no cache has used since the last call."""
        return sum(part.take_spare_bytes() for part in self.parts)

    def refusal(self, retention: Retention) -> str | None:
        """Why this model cannot keep a cache in that way, or None if it can."""

    def new_cache(self, retention: Retention) -> Cache: ...

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """Returns the logits [num_logits, vocabulary] of each feed."""


def call_model(
    model: PreTrainedModel, input_ids: Tensor, wanted: Sequence[int], **arguments: Any
) -> tuple[Tensor, Any]:
    """Returns the logits [wanted, vocabulary] at those rising indices of one sequence, and the whole output."""
    indices: list[int] | Tensor | None = None
    if len(wanted) < input_ids.shape[1]:
        # A list serves on whichever device the last layer is. accelerate would move a tensor to the first.
        indices = list(wanted) if hasattr(model, "hf_device_map") else as_input(model, wanted)[0]
    if indices is not None and "logits_to_keep" in parameters(type(model).forward):
        arguments["logits_to_keep"] = indices
        indices = None
    with unpatched_attention():
        output = model(input_ids=input_ids, **arguments)
    return output.logits[0] if indices is None else output.logits[0, indices], output


def input_device(model: PreTrainedModel) -> torch.device:
    return execution_device(model) if model.device.type == "meta" else model.device


def as_input(model: PreTrainedModel, numbers: Sequence[int]) -> Tensor:
    """Uploads the numbers as [1, tokens], to the device on which the model takes its input."""
    return upload(np.array([numbers], np.int64), input_device(model))


@cache
def parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
