"""Tiny random models and tokenizers, and the names of the real ones."""

import copy
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

from harness.prompts.downloads import SHIPPED

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-160m"
FLAN_T5 = "google/flan-t5-small"
DISTILGPT2 = "distilbert/distilgpt2"

VOCABULARY = 512
SPECIALS = ["<s>", "</s>", "<|start|>", "<|end|>"]
BOS, EOS, START, END = range(4)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _wrapped(tokenizer, chat_template, layout="<s> $A"):
    tokenizer.post_processor = processors.TemplateProcessing(
        single=layout, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


@cache
def byte_tokenizer(chat_template=CHAT_TEMPLATE, layout="<s> $A"):
    """Byte-level BPE, as in GPT-2 and Llama 3."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(SHIPPED["starter"])], trainer)
    return _wrapped(tokenizer, chat_template, layout)


@cache
def sentencepiece_tokenizer():
    """A leading space and byte fallback, as in Llama 2."""
    letters = "▁abcdefghijklmnopqrstuvwxyz"
    merges = [("▁", letter) for letter in letters[1:]] + [("h", "e"), ("▁t", "he"), ("i", "n")]
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrapped(tokenizer, None)


_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    # Large weights make attention sharp, so that a wrong key or position moves the logits.
    "initializer_range": 0.3,
}
_GROUPED = {"num_key_value_heads": 2}
_MIXED_LAYERS = _GROUPED | {"head_dim": 8, "sliding_window": 9, "query_pre_attn_scalar": 8}
_LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_NEW_FALCON = {"new_decoder_architecture": True, "num_kv_heads": 2}
_HALF = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
ARCHITECTURES = {
    "llama": ("llama", _GROUPED),
    "llama_yarn": ("llama", _GROUPED | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    "llama3": ("llama", _GROUPED | {"rope_parameters": _LLAMA3_ROPE}),
    "mixtral": ("mixtral", _GROUPED | {"sliding_window": 9, "num_local_experts": 4}),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 9}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen2_sliding": ("qwen2", _GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 0}),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 16}),
    "gemma2": ("gemma2", _MIXED_LAYERS | {"attn_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _MIXED_LAYERS | {"sliding_window_pattern": 2}),
    "phi3": ("phi3", {}),
    "phi3_sliding": ("phi3", {"sliding_window": 9}),
    "cohere": ("cohere", _GROUPED),
    "smollm3": ("smollm3", _GROUPED | {"no_rope_layer_interval": 2}),
    "gpt_neox": ("gpt_neox", {"hidden_size": 64}),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3}),
    "gptj": ("gptj", {"rotary_dim": 4}),
    "falcon": ("falcon", {}),
    "falcon_40b": ("falcon", _NEW_FALCON),
    "falcon_alibi": ("falcon", {"alibi": True, "multi_query": False, "parallel_attn": False}),
    "bloom": ("bloom", {}),
    "mamba": ("mamba", {}),
}

_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_SMALL_HEADS = _GROUPED | {"head_dim": 8}
_DELTA_NET = _SMALL_HEADS | {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
_DELTA_NET |= {"linear_num_value_heads": 4, "layer_types": ["linear_attention", "full_attention"]}
_QWEN_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 16}
_MAMBA2 = _GROUPED | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_CONVOLVED = _GROUPED | {"layer_types": ["conv", "full_attention"]}
# Attention is their last layer, and the one before it carries a state from token to token.
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _QWEN_EXPERTS),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _QWEN_EXPERTS),
    "olmo_hybrid": ("olmo_hybrid", _DELTA_NET),
    "lfm2": ("lfm2", _CONVOLVED),
    "lfm2_moe": ("lfm2_moe", _CONVOLVED | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}),
    "bamba": ("bamba", _MAMBA2 | {"attn_layer_indices": [1]}),
    "granite_hybrid": ("granitemoehybrid", _MAMBA2 | _EXPERTS | {"layer_types": ["mamba", "attention"]}),
    "falcon_h1": ("falcon_h1", _MAMBA2 | {"mamba_d_ssm": 64}),
    "jamba": ("jamba", _GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
    "nemotron_h": (
        "nemotron_h",
        _SMALL_HEADS
        | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
        | {"layers_block_type": ["mamba", "mlp", "attention"], "num_hidden_layers": 3},
    ),
}
# Both scale their queries by position, here from the 16th token on.
_MISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0, "original_max_position_embeddings": 16}
_MISTRAL_ROPE |= {"llama_4_scaling_beta": 0.5}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
# Its first layer attends within chunks of 9. Its second has no positions, and scales queries from the 4th token on.
_LLAMA4 = {"attention_chunk_size": 9, "no_rope_layer_interval": 2, "floor_scale": 4, "attn_scale": 0.5}
ARCHITECTURES |= {
    "gpt_oss": ("gpt_oss", _SMALL_HEADS | _EXPERTS | {"sliding_window": 9}),
    "llama4": ("llama4_text", _SMALL_HEADS | _EXPERTS | _LLAMA4 | {"intermediate_size_mlp": 48}),
    "ministral3": ("ministral3", _SMALL_HEADS | {"rope_parameters": _MISTRAL_ROPE}),
}

_PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_MROPE = _GROUPED | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
# The configs of each one's text side and vision tower.
WITH_VISION = {
    "ministral3": ("mistral3", ARCHITECTURES["ministral3"][1] | {"model_type": "ministral3"}, _PIXTRAL),
    "mistral_small3": ("mistral3", _SMALL_HEADS | {"model_type": "mistral"}, _PIXTRAL),
    "mistral_small4": ("mistral3", _LATENT | {"model_type": "mistral4"}, _PIXTRAL),
    "qwen2_vl": ("qwen2_vl", _MROPE, {"depth": 1, "embed_dim": 16, "num_heads": 2, "hidden_size": 32}),
    "qwen2_5_vl": ("qwen2_5_vl", _MROPE, _QWEN_VISION),
    "qwen3_vl": ("qwen3_vl", _MROPE | {"head_dim": 8}, _QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_5": ("qwen3_5", _DELTA_NET, _QWEN_VISION),
    "llama4": ("llama4", ARCHITECTURES["llama4"][1], _PIXTRAL | {"projector_input_dim": 8, "projector_output_dim": 8}),
}


def tiny_model(architecture="llama", **changes):
    model_type, sizes = (ARCHITECTURES | HYBRIDS)[architecture]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **copy.deepcopy(_SIZES | sizes | changes))
    model = AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith(".sinks"):  # so that they draw about as much attention as the keys
            parameter.data.uniform_(0, 5)
    return model


def tiny_vision_model(architecture):
    model_type, text, vision = copy.deepcopy(WITH_VISION[architecture])
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, text_config=_SIZES | text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config).eval()


def tiny_encoder_decoder(model_type="t5", **changes):
    ids = {"eos_token_id": EOS, "pad_token_id": BOS, "decoder_start_token_id": BOS, "vocab_size": VOCABULARY}
    sizes = {
        "t5": {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0},
        "bart": {"d_model": 32, "init_std": 0.3, "forced_eos_token_id": None, "max_position_embeddings": 128}
        | {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in _HALF.items()},
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **ids | sizes[model_type] | changes)
    return AutoModelForSeq2SeqLM.from_config(config).eval()


def encoder_tokenizer():
    """It ends each text with a token, as T5's does."""
    return byte_tokenizer(None, "$A </s>")


def save_adapter(folder, model, seed=0, **options):
    """A LoRA adapter with random weights that are large enough to change the tokens."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, lora_alpha=8, init_lora_weights=False, **{"target_modules": "all-linear"} | options)
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(folder)
    return folder


def save(folder, model=None, tokenizer=None):
    (model or tiny_model()).save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def random_ids(count, seed=0):
    return torch.randint(len(SPECIALS), VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
