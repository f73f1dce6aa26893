"""Two passing changes to how a model rounds, for teacher forcing. Both are hooks, which a CUDA graph must not see."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

HEAD_BLOCK = 2**24  # numbers of the head's weights that are in float32 at a time
# Moving one number in six by its last bit has the variance of rounding them all twice.
_MOVED_EVERY = 6


@contextmanager
def float32_logits(model: PreTrainedModel) -> Iterator[None]:
    """Takes a 16-bit model's last projection in float32, which halves the KL that rounding gives.

    The model still caps or scales the result itself. A quantised, adapted or offloaded head is left as it is.
    """
    head = model.get_output_embeddings()
    with head.register_forward_hook(_project_again) if type(head) is nn.Linear else ExitStack():
        yield


@contextmanager
def other_rounding(model: PreTrainedModel) -> Iterator[None]:
    """Moves the last bit of some of the embeddings, after which every layer rounds otherwise.

    So does any change in a cache, however small. Other chunk sizes would not do: some kernels round alike in all.
    """
    # An encoder-decoder has several.
    embeddings = {model.get_input_embeddings(), *(part for part in model.modules() if isinstance(part, nn.Embedding))}
    with ExitStack() as hooks:
        for embedding in embeddings:
            hooks.enter_context(embedding.register_forward_hook(_move_last_bits))
        yield


def _project_again(head: nn.Linear, arguments: tuple[Tensor, ...], rounded: Tensor) -> Tensor:
    weight = head.weight
    is_plain = type(weight) is nn.Parameter and not weight.is_meta
    if not (is_plain and weight.dtype in (torch.bfloat16, torch.float16) and rounded.numel()):
        return rounded
    hidden = arguments[0].to(weight.device, torch.float32)
    logits = hidden.new_empty(rounded.shape)
    rows = max(1, HEAD_BLOCK // head.in_features)
    for block, part in zip(weight.split(rows), logits.split(rows, dim=-1), strict=True):
        part.copy_(nn.functional.linear(hidden, block.float()))
    if head.bias is not None:
        logits += head.bias
    return logits.to(rounded.device)


def _move_last_bits(embedding: nn.Module, arguments: object, embedded: Tensor) -> Tensor:
    moved = embedded.clone()
    moved[..., ::_MOVED_EVERY] *= 1 - torch.finfo(moved.dtype).eps / 2
    return moved
