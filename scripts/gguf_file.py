"""Writes a Llama checkpoint with a byte-level tokenizer, such as SmolLM2, as a file that llama.cpp reads."""

import json
from pathlib import Path
from typing import Any

import gguf


def write_gguf(name: str, file: Path, kind: str = "F16") -> Path:
    """`kind` is the type of the weight matrices: F16, BF16 or F32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    config = model.config
    names: Any = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    writer = gguf.GGUFWriter(file, "llama")
    _describe(writer, config, tokenizer)
    for key, weight in model.named_parameters():
        array = weight.detach().numpy()
        count = heads.get(key.split(".")[-2])
        if count:  # llama.cpp rotates neighbouring channels
            array = array.reshape(count, 2, -1, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        stored_as = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(key, (".weight",)), gguf.quantize(array, stored_as), raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _describe(writer: Any, config: Any, tokenizer: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(range(config.vocab_size))))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    # Without these two, a server would read a chat's markers as plain text, and would pick a template of its own.
    special = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if number in special else kinds.NORMAL for number in range(config.vocab_size)]
    )
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
