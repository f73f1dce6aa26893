"""Takes over the attention of a transformers model. The one file that depends on how transformers calls it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from harness.engine.backends import recurrent_layers
from harness.engine.backends.base import call_model

IMPLEMENTATION = "harness"

# (layer, queries [tokens, kv_heads, group, dim], keys and values [tokens, kv_heads, dim], the layer's options)
# -> [tokens, kv_heads, group, dim]. Layers are numbered in the order of their calls.
Attend = Callable[[int, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


@dataclass
class _Pass:
    attend: Attend
    positions: Tensor
    layer: int = -1


_PASS: ContextVar[_Pass] = ContextVar("pass")


def accepts_our_attention(model: PreTrainedModel) -> bool:
    # Falcon and the hybrids call the attention interface like the rest, without declaring it.
    declared = model.is_backend_compatible() or model.config.model_type == "falcon" or recurrent_layers.find(model)
    return bool(declared and model._can_set_attn_implementation())


def stock_implementation(model: PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def take_over(model: PreTrainedModel, undo: ExitStack) -> None:
    """Installs the harness's attention. From here on, the model runs only through `forward_with`."""
    undo.callback(model.set_attn_implementation, stock_implementation(model))
    model.set_attn_implementation(IMPLEMENTATION)
    # Llama 4's layers without rotation scale a query by its place in the input, which in a batch is not its position.
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            undo.callback(setattr, module, "attn_temperature_tuning", True)
            vars(module).update(attn_temperature_tuning=False, leaves_scaling_to_us=True)


def forward_with(model: PreTrainedModel, attend: Attend, tokens: Tensor, wanted: Sequence[int]) -> Tensor:
    """Runs a model that was taken over, with `attend` in place of its attention, for the logits [wanted, vocabulary].

    `tokens` are the ids and the positions [2, tokens], where the model takes its input.
    """
    entered = _PASS.set(_Pass(attend, tokens[1]))
    try:
        return call_model(model, tokens[:1], wanted, position_ids=tokens[1:], use_cache=False)[0]
    finally:
        _PASS.reset(entered)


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
    output = current.attend(current.layer, queries.unflatten(1, (keys.shape[1], -1)), keys, values, options)
    return output.flatten(1, 2)[None].contiguous(), None  # [1, tokens, heads, dim]


def _scaled_by_position(module: Any, queries: Tensor, positions: Tensor) -> Tensor:
    steps = torch.floor((positions.to(queries.device) + 1).float() / module.floor_scale)
    scales: Tensor = 1 + module.attn_scale * steps.log1p()
    return (queries * scales[:, None, None]).to(queries.dtype)


# With no mask function under this name, transformers makes no mask, and does not wait for the device to inspect one.
AttentionInterface.register(IMPLEMENTATION, _attention)
