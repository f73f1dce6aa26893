"""Reads everything of a model but its weights, from the hub or a folder."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from harness.device.hardware import choose_device, choose_dtype, has_device
from harness.errors import InputError
from harness.models.adapters import Adapter, locate_adapters
from harness.models.failures import require_extra
from harness.models.placement import check_placement
from harness.models.random_weights import stand_in_tokenizer
from harness.models.sources import find_file, locate_model, reading
from harness.settings import ModelSettings, ResolvedModelSettings

_T5_TYPES = ("t5", "mt5", "umt5", "longt5")
# FastChat's figure. Without a penalty these models tend to repeat themselves.
_T5_PENALTY = 1.2


@dataclass(frozen=True, eq=False)
class Checkpoint:
    settings: ResolvedModelSettings
    whole_config: PreTrainedConfig
    generation: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    adapters: tuple[Adapter, ...]

    @property
    def config(self) -> PreTrainedConfig:
        """The config of the part that reads and writes text."""
        return self.whole_config.get_text_config()

    @property
    def is_encoder_decoder(self) -> bool:
        return bool(self.whole_config.is_encoder_decoder)

    @property
    def decoder_start_id(self) -> int | None:
        """The token that a decoder is fed before its answer; None for a model with no encoder."""
        ids: tuple[Any, ...] = (self.generation.decoder_start_token_id, self.generation.bos_token_id)
        return next((token_id for token_id in ids if token_id is not None), None) if self.is_encoder_decoder else None

    @property
    def end_token_ids(self) -> set[int]:
        configured: Any = self.generation.eos_token_id
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return {token_id for token_id in ids if token_id is not None}

    @property
    def default_penalty(self) -> float:
        return _T5_PENALTY if self.whole_config.model_type in _T5_TYPES else 1.0


def open_checkpoint(settings: ModelSettings, runs_here: bool = True) -> Checkpoint:
    """Reads a model's config and tokenizer, and resolves its settings.

    A model that is to run on another machine is checked without asking for its device.
    """
    device = choose_device(settings.device) if runs_here or settings.device == "auto" else settings.device
    if runs_here or settings.device != "auto":
        check_placement(settings.model_copy(update={"device": device}), runs_here)
    if settings.load_8bit:
        require_extra("torchao", "int8", "model.load_8bit")
    name, revision, sha256 = locate_model(settings)
    adapters = tuple(locate_adapters(settings))
    with reading(name, revision):
        config, generation, tokenizer = _read(name, revision, settings)
    if settings.random_weights and hasattr(config, "quantization_config"):
        raise InputError(f"{name} is quantised, so model.random_weights cannot build it. Name its unquantised model.")
    if settings.load_8bit and hasattr(config, "quantization_config"):
        raise InputError(f"{name} is quantised already, so model.load_8bit would have no effect. Drop it.")

    stored = config.dtype if isinstance(config.dtype, torch.dtype) else None
    dtype = choose_dtype(settings.dtype, device if has_device(device) else "cpu", stored, settings.load_8bit)
    resolved: dict[str, Any] = {"name": name, "revision": revision, "sha256": sha256, "device": device, "dtype": dtype}
    resolved["adapters"] = tuple(adapter.name for adapter in adapters)
    resolved["adapter_revisions"] = tuple(adapter.revision for adapter in adapters)
    checkpoint = Checkpoint(ResolvedModelSettings(**dict(settings) | resolved), config, generation, tokenizer, adapters)
    if checkpoint.is_encoder_decoder and checkpoint.decoder_start_id is None:
        raise InputError(f"{name} states no decoder_start_token_id. Add it to its generation_config.json.")
    return checkpoint


def _read(
    name: str, revision: str | None, settings: ModelSettings
) -> tuple[Any, GenerationConfig, PreTrainedTokenizerBase]:
    trusted = settings.trust_remote_code
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusted)
    auto_class = "AutoModelForCausalLM"
    known = MODEL_FOR_CAUSAL_LM_MAPPING
    if config.is_encoder_decoder:
        auto_class = "AutoModelForSeq2SeqLM"
        known = MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if not (type(config) in known or (trusted and auto_class in getattr(config, "auto_map", {}))):
        raise InputError(f"{name} is a {config.model_type} model, which does not generate text from text.")
    if settings.random_weights:
        tokenizer = stand_in_tokenizer(config.get_text_config().vocab_size)
    else:
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusted)
    if set(tokenizer.encode("a", add_special_tokens=False)[-1:]) <= {tokenizer.unk_token_id}:
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if find_file(name, "generation_config.json", revision):
        return config, GenerationConfig.from_pretrained(name, revision=revision or "main"), tokenizer
    return config, GenerationConfig.from_model_config(config), tokenizer
