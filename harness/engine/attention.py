"""Takes over the attention of a transformers model. The one file that depends on how transformers calls it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from harness.engine.backend import call_model

IMPLEMENTATION = "harness"

# (layer, queries [heads, tokens, dim], keys and values [kv_heads, tokens, dim], the layer's options)
# -> [heads, tokens, dim]. Layers are numbered in the order of their calls.
Attend = Callable[[int, Tensor, Tensor, Tensor, dict[str, Any]], Tensor]


def accepts_our_attention(model: PreTrainedModel) -> bool:
    return bool(model.is_backend_compatible() and model._can_set_attn_implementation())


def stock_implementation(model: PreTrainedModel) -> str:
    return str(model.config._attn_implementation)


def forward_with(
    model: PreTrainedModel, attend: Attend, token_ids: Sequence[int], positions: Sequence[int], wanted: Sequence[int]
) -> Tensor:
    """Logits [wanted, vocabulary] from a model set to IMPLEMENTATION, with `attend` in place of its attention."""
    position_ids = torch.tensor([positions], device=model.device)
    pass_ = _Pass(attend)
    return call_model(model, token_ids, wanted, position_ids=position_ids, use_cache=False, harness_pass=pass_)[0]


class _Pass:
    def __init__(self, attend: Attend) -> None:
        self.attend = attend
        self.layer = -1


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    harness_pass: _Pass,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("it makes an attention mask of its own")
    harness_pass.layer += 1
    output = harness_pass.attend(harness_pass.layer, query[0], key[0], value[0], options)
    return output.transpose(0, 1)[None].contiguous(), None  # [1, tokens, heads, dim]


def _no_mask(*args: Any, **kwargs: Any) -> None:
    return None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _no_mask)
