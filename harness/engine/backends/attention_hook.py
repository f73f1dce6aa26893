"""Takes over a transformers model's attention and recurrent layers. No other file depends on how it calls them.

Recurrent layers keep transformers' code, and each conversation has its own state. Neighbouring rows that feed equally
many tokens go through them together.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel
from transformers.cache_utils import Cache, LinearAttentionLayer

from harness.cache.paged.page_tables import RecurrentState, RecurrentStates
from harness.engine.backends.base import call_model

IMPLEMENTATION = "harness"
# Among a layer's options, its attention module.
MODULE = "module"

# (layer, queries [tokens, kv_heads, group, dim], keys and values [tokens, kv_heads, dim], the layer's options)
# -> [tokens, kv_heads, group, dim]. Layers are numbered in the order of their calls.
Attend = Callable[[int, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]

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


@dataclass
class _Pass:
    attend: Attend
    positions: Tensor
    layer: int = -1


_PASS: ContextVar[_Pass] = ContextVar("pass")


def accepts_our_attention(model: PreTrainedModel) -> bool:
    # Falcon and the hybrids call the attention interface like the rest, without declaring it.
    declared = model.is_backend_compatible() or model.config.model_type == "falcon" or recurrent_layers(model)
    return bool(declared and model._can_set_attn_implementation())


def stock_implementation(model: PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def recurrent_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in _KNOWN_CLASSES]


def continues_in_chunks(model: torch.nn.Module) -> bool:
    return not any(type(module).__name__ in _GOES_ON_BY_SINGLE_TOKENS for module in model.modules())


def take_over(model: PreTrainedModel, undo: ExitStack) -> None:
    """From here on, the model runs only through `forward_with`, and with recurrent layers only inside `carrying`."""
    undo.callback(model.set_attn_implementation, stock_implementation(model))
    model.set_attn_implementation(IMPLEMENTATION)
    # Llama 4's layers without rotation scale a query by its place in the input, which in a batch is not its position.
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            undo.callback(setattr, module, "attn_temperature_tuning", True)
            vars(module).update(attn_temperature_tuning=False, leaves_scaling_to_us=True)
    for layer in recurrent_layers(model):
        undo.callback(setattr, layer, "forward", layer.forward)
        forward = layer.forward if continues_in_chunks(layer) else partial(_token_by_token, layer.forward)
        layer.forward = partial(_forward_by_row, forward, layer.layer_idx)  # type: ignore[arg-type]


def forward_with(model: PreTrainedModel, attend: Attend, tokens: Tensor, wanted: Sequence[int]) -> Tensor:
    """Runs a model that was taken over, with `attend` in place of its attention, for the logits [wanted, vocabulary].

    `tokens` are the ids and the positions [2, tokens], where the model takes its input.
    """
    entered = _PASS.set(_Pass(attend, tokens[1]))
    try:
        return call_model(model, tokens[:1], wanted, position_ids=tokens[1:], use_cache=False)[0]
    finally:
        _PASS.reset(entered)


@contextmanager
def carrying(rows: Sequence[tuple[int, RecurrentStates]]) -> Iterator[None]:
    """Surrounds a pass. Each row is its number of tokens and its states, whose entries the layers replace."""
    alike = itertools.groupby(rows, key=lambda row: (row[0], bool(row[1])))
    entered = _GROUPS.set([(count, [states for _, states in group]) for (count, _), group in alike])
    try:
        yield
    finally:
        _GROUPS.reset(entered)


@contextmanager
def showing_inputs(modules: Sequence[torch.nn.Module], show: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Inside it, each layer's number and its attention module's input [tokens, hidden] are passed to `show`."""

    def hook(layer: int, _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        show(layer, (args[0] if args else kwargs["hidden_states"])[0])

    with ExitStack() as hooks:
        for layer, module in enumerate(modules):
            hooks.enter_context(module.register_forward_pre_hook(partial(hook, layer), with_kwargs=True))
        yield


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("it makes an attention mask of its own")
    current = _PASS.get()
    current.layer += 1
    queries, keys, values = (states[0].transpose(0, 1) for states in (query, key, value))
    if "leaves_scaling_to_us" in vars(module):
        queries = _scaled_by_position(module, queries, current.positions)
    options[MODULE] = module
    output = current.attend(current.layer, queries.unflatten(1, (keys.shape[1], -1)), keys, values, options)
    return output.flatten(1, 2)[None].contiguous(), None  # [1, tokens, heads, dim]


def _scaled_by_position(module: Any, queries: Tensor, positions: Tensor) -> Tensor:
    steps = torch.floor((positions.to(queries.device) + 1).float() / module.floor_scale)
    scales: Tensor = 1 + module.attn_scale * steps.log1p()
    return (queries * scales[:, None, None]).to(queries.dtype)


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


# With no mask function under this name, transformers makes no mask, and does not wait for the device to inspect one.
AttentionInterface.register(IMPLEMENTATION, _attention)
