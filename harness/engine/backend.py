"""What the step loop asks of a model."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.store import Cache
from harness.engine.loading.placement import execution_device


@dataclass(frozen=True)
class Feed:
    """Feed `stream` up to `stop`, from where the cache left off, and give the logits after the last `wanted` tokens."""

    cache: Cache
    stream: Sequence[int]
    stop: int
    wanted: int
    may_share: bool = False  # the work of another feed that has the very same stream

    @property
    def token_ids(self) -> Sequence[int]:
        return self.stream[self.cache.length : self.stop]


class Backend(Protocol):
    name: str
    kernel: str  # of attention

    def refusal(self, retention: Retention) -> str | None:
        """Why this model cannot keep a cache in that way; None if it can."""

    def new_cache(self, retention: Retention) -> Cache: ...

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        """[wanted, vocabulary] for each feed."""


def call_model(
    model: PreTrainedModel, token_ids: Sequence[int], wanted: Sequence[int], **arguments: Any
) -> tuple[Tensor, Any]:
    """The logits [wanted, vocabulary] at those indices of one sequence, and the model's whole output."""
    input_ids = as_input(model, token_ids)
    # A list serves on whichever device the last layer is. accelerate would move a tensor to the first.
    indices = list(wanted) if hasattr(model, "hf_device_map") else as_input(model, list(wanted))[0]
    if "logits_to_keep" in parameters(type(model).forward):
        output = model(input_ids=input_ids, logits_to_keep=indices, **arguments)
        return output.logits[0], output
    output = model(input_ids=input_ids, **arguments)
    return output.logits[0, indices], output


def as_input(model: PreTrainedModel, numbers: Sequence[int]) -> Tensor:
    """[1, tokens], where the model takes its input."""
    device = model.device
    return torch.tensor(
        [numbers], dtype=torch.long, device=execution_device(model) if device.type == "meta" else device
    )


@cache
def parameters(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
