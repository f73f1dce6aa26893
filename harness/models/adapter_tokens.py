"""The tokens that an adapter adds to its model: their tokenizer, and their rows of the embeddings."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from harness.errors import InputError
from harness.models.placement import execution_device

# How peft saves a whole embedding or output head.
_EMBEDDING = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|embeddings|shared|lm_head)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)


def embedding_rows(weights_file: Path) -> int | None:
    """Gives the number of tokens in the embeddings that an adapter's file holds, or None if it holds none."""
    if weights_file.suffix == ".bin":
        shapes = {key: tensor.shape for key, tensor in torch.load(weights_file, "meta", weights_only=True).items()}
    else:
        with safe_open(weights_file, "pt") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    return max((shape[0] for key, shape in shapes.items() if _EMBEDDING.search(key)), default=None)


def with_added_tokens(
    current: PreTrainedTokenizerBase, adapter_tokenizer: PreTrainedTokenizerBase, adapter: str, kept: Sequence[str]
) -> PreTrainedTokenizerBase:
    """Gives the adapter's tokenizer if it has tokens that `current` lacks. The `kept` tokens must keep their ids."""
    known = current.get_vocab()
    adapter_ids = adapter_tokenizer.get_vocab()
    added = [token for token, token_id in adapter_ids.items() if known.get(token) != token_id]
    if not added:
        return current
    lost = next((token for token in kept if adapter_ids.get(token) != known[token]), None)
    if lost is not None:
        raise InputError(
            f"The tokenizer of the adapter {adapter} does not extend that of the model and of any adapter before it: "
            f"it lacks {lost!r} as token {known[lost]}. Give the model that it was trained on as model.name, alone."
        )
    if not any(token in str(adapter_tokenizer.chat_template or "") for token in added):
        adapter_tokenizer.chat_template = current.chat_template
    return adapter_tokenizer


def resize_embeddings(model: PreTrainedModel, rows: int) -> None:
    """Makes room for an adapter's tokens. New rows are NaN, so that `require_filled` finds any that stay unset."""
    before = model.config.get_text_config().vocab_size
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        model.resize_token_embeddings(rows, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            layer.get_parameter("weight")[before:] = torch.nan


@torch.no_grad()
def require_filled(model: PreTrainedModel, new_ids: range, adapter: str) -> None:
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    embedded = embedding(torch.tensor([new_ids], device=execution_device(embedding)))
    logits = head(torch.ones_like(embedded[:, :1], device=execution_device(head)))
    for part, values in (("embeddings", embedded), ("output head", logits)):
        if values.isnan().any():
            raise InputError(
                f"The adapter {adapter} adds tokens, and has no weights for some of them in the {part}, which would "
                "be random. Save it with save_embedding_layers=True, or with both layers in modules_to_save."
            )
