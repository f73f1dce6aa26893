"""Runs a hybrid model's recurrent layers on a packed batch, each conversation from its own state.

The layers keep transformers' code. Neighbouring rows that feed equally many tokens go through it together.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer

from harness.cache.paged.page_tables import RecurrentState, RecurrentStates

# Each has one convolution state and at most one recurrent state, and a test holds it to the stock model.
_KNOWN_CLASSES = (
    *("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet", "OlmoHybridGatedDeltaNet"),
    *("BambaMixer", "FalconH1Mixer", "GraniteMoeHybridMambaLayer", "JambaMambaMixer", "NemotronHMamba2Mixer"),
    *("Lfm2ShortConv", "Lfm2MoeShortConv"),
)
# The scan of Mamba 1 starts from zeros whenever it is given several tokens. In 16 bits, no probe would notice.
_GOES_ON_BY_SINGLE_TOKENS = ("MambaMixer", "FalconMambaMixer", "JambaMambaMixer", "ZambaMambaMixer")

# The rows of the pass in their order, in groups: the tokens that each row feeds, and the rows' states.
_GROUPS: ContextVar[Sequence[tuple[int, Sequence[RecurrentStates]]]] = ContextVar("groups")


def find(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in _KNOWN_CLASSES]


def continues_in_chunks(model: torch.nn.Module) -> bool:
    return not any(type(module).__name__ in _GOES_ON_BY_SINGLE_TOKENS for module in model.modules())


def take_over(model: PreTrainedModel, undo: ExitStack) -> None:
    """Wraps the recurrent layers, so that each row has its own state. The model then runs only inside `carrying`."""
    for layer in find(model):
        undo.callback(setattr, layer, "forward", layer.forward)
        forward = layer.forward if continues_in_chunks(layer) else partial(_token_by_token, layer.forward)
        layer.forward = partial(_forward_by_row, forward, layer.layer_idx)  # type: ignore[arg-type]


@contextmanager
def carrying(rows: Sequence[tuple[int, RecurrentStates]]) -> Iterator[None]:
    """Surrounds a pass. Each row is its number of tokens and its states, whose entries the layers replace."""
    alike = itertools.groupby(rows, key=lambda row: (row[0], bool(row[1])))
    entered = _GROUPS.set([(count, [states for _, states in group]) for (count, _), group in alike])
    try:
        yield
    finally:
        _GROUPS.reset(entered)


def _forward_by_row(forward: Callable[..., Tensor], number: int, hidden_states: Tensor, **_: Any) -> Tensor:
    """The hidden states and the result are [1, tokens, hidden]."""
    groups = _GROUPS.get()
    outputs = []
    parts = hidden_states[0].split([count * len(rows) for count, rows in groups])
    for (count, rows), part in zip(groups, parts, strict=True):
        stacked = _stacked([states[number] for states in rows if number in states])
        output = forward(part.unflatten(0, (len(rows), count)), cache=Cache(layers=[stacked] * (number + 1)))
        for states, state in zip(rows, _by_row(stacked), strict=True):
            states[number] = state
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs)[None]


def _token_by_token(forward: Callable[..., Tensor], hidden_states: Tensor, cache: Cache) -> Tensor:
    pieces = hidden_states.split(1, dim=1) if cache.has_previous_state() else [hidden_states]
    return torch.cat([forward(piece, cache=cache) for piece in pieces], dim=1)


def _stacked(rows: Sequence[RecurrentState]) -> LinearAttentionLayer:
    """Copies the rows' states, since transformers writes in place and forks share theirs."""
    layer = LinearAttentionLayer()
    if not rows:
        return layer
    convolution, *recurrent = map(torch.cat, zip(*rows, strict=True))
    layer.conv_states[0] = convolution
    layer.conv_kernel_size[0] = convolution.shape[-1]
    layer.is_conv_states_initialized[0] = True
    layer.has_previous_state[0] = True
    if recurrent:
        layer.recurrent_states[0] = recurrent[0]
        layer.is_recurrent_states_initialized[0] = True
    return layer


def _by_row(layer: LinearAttentionLayer) -> Iterator[RecurrentState]:
    """Copies each row's state out, since a view would keep the whole batch's memory."""
    tensors = [tensor for tensor in (layer.conv_states[0], layer.recurrent_states[0]) if tensor is not None]
    if len(tensors[0]) == 1:
        return iter([tuple(tensors)])
    return zip(*(torch.ops.aten.split_copy(tensor, 1) for tensor in tensors), strict=True)
