"""`sampling=checkpoint`: sampling settings from a model's own generation config."""

from typing import Any

from transformers import GenerationConfig

from harness.errors import InputError
from harness.settings import SamplingSettings

# A sampling key with the name that transformers gives it is taken over as it is.
_SHARED_KEYS = tuple(SamplingSettings.model_fields)
# Keys that change the tokens but that the sampler lacks, each with its value for "off".
_UNSUPPORTED: dict[str, object] = {
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "typical_p": 1.0,
    "top_h": None,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "penalty_alpha": 0.0,
    "guidance_scale": 1.0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


def sampling_values(generation: GenerationConfig, model_name: str) -> dict[str, Any]:
    """Gives what the checkpoint states, and none of transformers' defaults for the rest (such as its top_k of 50)."""
    stated = {key: value for key, value in generation.to_dict().items() if value is not None}
    for key, off in _UNSUPPORTED.items():
        if key not in _SHARED_KEYS and stated.get(key, off) != off:
            raise InputError(
                f"sampling=checkpoint cannot apply {key}={stated[key]}, which {model_name} sets. "
                "Use sampling=greedy or nucleus and set the other keys yourself."
            )
    values = {key: stated[key] for key in _SHARED_KEYS if key in stated and key in vars(GenerationConfig())}
    if "max_new_tokens" in values:
        values.pop("max_length", None)  # as generate() does
    values["temperature"] = stated.get("temperature", 1.0) if stated.get("do_sample") else 0.0
    values["stop"] = stated.get("stop_strings")
    return values
