"""Reads everything of a model but its weights, from the hub or a folder."""

import copy
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from harness.cache import UNBOUNDED, Retention
from harness.devices import choose_device, choose_dtype, has_device
from harness.engine.models.adapters import Adapter, adapted_tokenizer, locate_adapters, vocabulary_with
from harness.engine.models.placement import can_replay, check_placement
from harness.engine.models.quantisation import Quantisation, plan_quantisation, require_library
from harness.engine.models.sources import find_file, locate_model, reading
from harness.engine.models.tokenizer import processor_template, read_tokenizer, stand_in_tokenizer
from harness.errors import InputError
from harness.settings import ModelSettings, ResolvedModelSettings, SamplingSettings

# Loading changes global settings. Two threads that loaded at once would each put back what the other had set.
LOADING = threading.RLock()

# These configs state no limit, since their positions are relative. FastChat gives such a model 2,048 tokens.
T5_CONTEXTS = {"t5": 2048, "mt5": 2048, "umt5": 2048, "longt5": 16_384}
# Their attention has no positions, so there is nothing that renumbering could break.
_WITHOUT_POSITIONS = ("jamba", "nemotron_h")
_HELD_CONTEXT = "harness_held_context"

# FastChat's figure. Without a penalty these models tend to repeat themselves.
_T5_PENALTY = 1.2

# sampling=checkpoint takes these over as they are. A checkpoint can name no code, and no number of samples.
_SHARED_KEYS = tuple(
    key for key in SamplingSettings.model_fields if key not in ("from_checkpoint", "processors", "samples")
)
# Keys that change the tokens but that the sampler lacks, each with its value for "off".
_UNSUPPORTED: dict[str, object] = {
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "renormalize_logits": False,
    "top_h": None,
    "min_length": 0,
    "penalty_alpha": 0.0,
    "guidance_scale": 1.0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "force_words_ids": None,
    "dola_layers": None,
    "token_healing": False,
}


@dataclass(frozen=True)
class PositionScheme:
    context: int  # positions that the model was trained on; UNBOUNDED if it states none
    rotary: bool
    rescales: bool  # dynamic NTK changes its frequencies past `context`, for a whole batch at once
    alibi: bool
    extends: bool  # it can take positions past `context`
    switch: int | None = None  # LongRoPE rotates all of a text by other frequencies if it is longer than this

    @classmethod
    def of(cls, config: PreTrainedConfig) -> Self:
        config = config.get_text_config()
        if config.model_type in T5_CONTEXTS:
            longest = max(T5_CONTEXTS[config.model_type], getattr(config, "n_positions", None) or 0)
            return cls(longest, rotary=False, rescales=False, alibi=False, extends=True)
        context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        context = context if context and context > 0 else UNBOUNDED
        parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
        by_layer_type = [entry for entry in parameters.values() if isinstance(entry, dict)]
        rescales = False
        switch = None
        for entry in by_layer_type or [parameters]:
            kind = entry.get("rope_type")
            rescales |= kind == "dynamic"
            if kind == "longrope":
                switch = entry["original_max_position_embeddings"]
            elif kind == "yarn" and entry.get("factor"):
                # Qwen's model cards add YaRN to a config, and leave max_position_embeddings as it was.
                context = max(context, int(entry["factor"] * entry["original_max_position_embeddings"]))
        context = getattr(config, _HELD_CONTEXT, context)
        alibi = bool(getattr(config, "alibi", False)) or config.model_type in ("bloom", "mpt")
        takes_any_position = (bool(parameters) or config.model_type in _WITHOUT_POSITIONS) and not alibi
        has_table_of_sines = bool(getattr(config, "rotary_dim", None))  # GPT-J
        rotary = takes_any_position or has_table_of_sines
        return cls(context, rotary, rescales, alibi, extends=takes_any_position and not rescales, switch=switch)

    def longest_stream(self, retention: Retention) -> int:
        """How long a stream can grow before its positions pass the context."""
        return UNBOUNDED if retention.last_position < self.context else self.context


def with_context(config: PreTrainedConfig, context: int) -> PreTrainedConfig:
    """A copy whose `PositionScheme` has that context. The model's own positions stay as they are."""
    config = copy.deepcopy(config)
    setattr(config.get_text_config(), _HELD_CONTEXT, context)
    return config


@dataclass(frozen=True, eq=False)
class Checkpoint:
    settings: ResolvedModelSettings
    whole_config: PreTrainedConfig
    generation: GenerationConfig
    tokenizer: PreTrainedTokenizerBase
    adapters: tuple[Adapter, ...]
    quantisation: Quantisation | None = None  # of a checkpoint that comes quantised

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
    def forced_first_id(self) -> int | None:
        """The token that generate() forces after the decoder's start, such as a translation's language."""
        token_id: int | None = self.generation.forced_bos_token_id
        return token_id if self.is_encoder_decoder else None

    @property
    def end_token_ids(self) -> set[int]:
        configured: Any = self.generation.eos_token_id
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return {token_id for token_id in ids if token_id is not None}

    @property
    def default_penalty(self) -> float:
        return _T5_PENALTY if self.whole_config.model_type in T5_CONTEXTS else 1.0

    @property
    def model_class(self) -> Any:
        return _auto_class(self.whole_config, self.settings.trust_remote_code)

    @property
    def vocabulary(self) -> int:
        """The number of tokens that the model has weights for. Its tokenizer may have more, or fewer."""
        return getattr(self.config, "vocab_size", None) or len(self.tokenizer)

    def require_known(self, token_ids: Sequence[int], holder: str) -> None:
        """Refuses a token that the model lacks. On a GPU, one would make every later step of the process fail."""
        highest = max(token_ids, default=0)
        if highest >= self.vocabulary:
            raise InputError(
                f"{holder} holds the token {self.tokenizer.convert_ids_to_tokens(highest)!r} (id {highest}), which "
                f"{self.settings.name} has no weights for: its ids end at {self.vocabulary - 1}.\n"
                "Take it out of the text or the template, or give the model or adapter that was trained with it."
            )


def open_checkpoint(settings: ModelSettings, runs_here: bool = True) -> Checkpoint:
    """Reads a model's config and tokenizer, and resolves its settings.

    A model that is to run on another machine is checked without asking for its device.
    """
    device = choose_device(settings.device) if runs_here or settings.device == "auto" else settings.device
    placed = settings.model_copy(update={"device": device})
    if runs_here or settings.device != "auto":
        check_placement(placed, runs_here)
    require_library(settings)
    name, revision, sha256 = locate_model(settings)
    adapters = tuple(locate_adapters(settings))
    with LOADING, reading(name, revision):
        config, generation, tokenizer = _read(name, revision, settings)
    if adapters and not settings.random_weights:
        tokenizer = adapted_tokenizer(tokenizer, adapters, settings.trust_remote_code)
        text_config = config.get_text_config()
        text_config.vocab_size = vocabulary_with(adapters, text_config.vocab_size, len(tokenizer))

    stored = config.dtype if isinstance(config.dtype, torch.dtype) else None
    dtype = choose_dtype(settings.dtype, device if has_device(device) else "cpu", stored, settings.load_8bit)
    quantisation = plan_quantisation(config, placed, dtype, runs_here)
    dtype = quantisation.dtype if quantisation else dtype
    resolved: dict[str, Any] = {"name": name, "revision": revision, "sha256": sha256, "device": device, "dtype": dtype}
    if settings.cuda_graphs == "auto" and not can_replay(placed):
        resolved["cuda_graphs"] = False
    resolved["adapters"] = tuple(adapter.name for adapter in adapters)
    resolved["adapter_revisions"] = tuple(adapter.revision for adapter in adapters)
    settled = ResolvedModelSettings(**dict(settings) | resolved)
    checkpoint = Checkpoint(settled, config, generation, tokenizer, adapters, quantisation)
    if checkpoint.is_encoder_decoder and checkpoint.decoder_start_id is None:
        raise InputError(f"{name} states no decoder_start_token_id. Add it to its generation_config.json.")
    forced = checkpoint.forced_first_id
    if forced is not None and forced not in range(checkpoint.vocabulary):
        raise InputError(f"{name} has no token {forced}. Mend forced_bos_token_id in its generation_config.json.")
    return checkpoint


def sampling_values(generation: GenerationConfig, model_name: str) -> dict[str, Any]:
    """What the checkpoint states, and none of transformers' defaults for the rest (such as its top_k of 50)."""
    stated = {key: value for key, value in generation.to_dict().items() if value is not None}
    for key, off in _UNSUPPORTED.items():
        if stated.get(key, off) != off:
            raise InputError(
                f"sampling=checkpoint cannot apply {key}={stated[key]}, which {model_name} sets. "
                "Use sampling=greedy or nucleus and set the other keys yourself."
            )
    values = {key: stated[key] for key in _SHARED_KEYS if key in stated}
    if "max_new_tokens" in values:
        values.pop("max_length", None)  # as generate() does
    values["temperature"] = stated.get("temperature", 1.0) if stated.get("do_sample") else 0.0
    values["stop"] = stated.get("stop_strings")
    return values


def _read(
    name: str, revision: str | None, settings: ModelSettings
) -> tuple[Any, GenerationConfig, PreTrainedTokenizerBase]:
    trusted = settings.trust_remote_code
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=trusted)
    if _auto_class(config, trusted) is None:
        raise InputError(f"{name} is a {config.model_type} model, which does not generate text from text.")
    if settings.random_weights:
        tokenizer = stand_in_tokenizer(config.get_text_config().vocab_size)
    else:
        tokenizer = read_tokenizer(name, revision, trusted)
        if not tokenizer.chat_template and config.get_text_config() is not config:
            tokenizer.chat_template = processor_template(name, revision)
    if find_file(name, "generation_config.json", revision):
        return config, GenerationConfig.from_pretrained(name, revision=revision or "main"), tokenizer
    return config, GenerationConfig.from_model_config(config), tokenizer


def _auto_class(config: PreTrainedConfig, trusted: bool) -> Any:
    """Picks the class that loads the model, or None. A class for text alone comes before one for images and text."""
    choices: dict[Any, Any] = {
        AutoModelForCausalLM: MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoModelForImageTextToText: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }
    if config.is_encoder_decoder:
        choices = {AutoModelForSeq2SeqLM: MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING}
    remote_classes = getattr(config, "auto_map", {}) if trusted else {}
    for auto_class, known in choices.items():
        if type(config) in known or auto_class.__name__ in remote_classes:
            return auto_class
    return None
