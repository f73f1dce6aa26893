"""Reads a model from the hub or a folder: first everything but its weights, then those."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file, extract_commit_hash

from harness.engine.fingerprint import folder_sha256
from harness.engine.hardware import choose_device, choose_dtype, has_device
from harness.errors import InputError, first_line
from harness.settings import ModelSettings


@dataclass(frozen=True, eq=False)
class Checkpoint:
    settings: ModelSettings  # with the folder, commit, device and dtype resolved
    config: PreTrainedConfig
    generation: GenerationConfig
    tokenizer: PreTrainedTokenizerBase

    @property
    def end_token_ids(self) -> set[int]:
        configured: Any = self.generation.eos_token_id
        ids = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return {token_id for token_id in ids if token_id is not None}


def open_checkpoint(settings: ModelSettings, runs_here: bool = True) -> Checkpoint:
    """A model that is to run on another machine is checked without asking for its device."""
    device = choose_device(settings.device) if runs_here or settings.device == "auto" else settings.device
    name, revision, sha256 = _locate(settings)
    source: dict[str, Any] = {"revision": revision, "trust_remote_code": settings.trust_remote_code}
    with _explained(name):
        config = AutoConfig.from_pretrained(name, **source)
        has_own_code = settings.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        if config.is_encoder_decoder or not (has_own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            raise InputError(f"{name} is a {config.model_type} model; only decoder-only models can run.")
        tokenizer = AutoTokenizer.from_pretrained(name, **source)
        if not tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
        if cached_file(name, "generation_config.json", revision=revision, _raise_exceptions_for_missing_entries=False):
            generation = GenerationConfig.from_pretrained(name, revision=revision or "main")
        else:
            generation = GenerationConfig.from_model_config(config)
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else None
    dtype = choose_dtype(settings.dtype, device if has_device(device) else "cpu", stored)
    resolved = {"name": name, "revision": revision, "sha256": sha256, "device": device, "dtype": dtype}
    return Checkpoint(settings.model_copy(update=resolved), config.get_text_config(), generation, tokenizer)


def load_weights(settings: ModelSettings) -> PreTrainedModel:
    with _explained(settings.name):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            settings.name,
            revision=settings.revision,
            trust_remote_code=settings.trust_remote_code,
            dtype=getattr(torch, settings.dtype),
            # transformers reads a bare `cuda` as the first GPU, but a worker has its own.
            device_map=f"cuda:{torch.cuda.current_device()}" if settings.device == "cuda" else settings.device,
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        raise InputError(f"{settings.name} lacks {len(missing)} weights, such as {missing[0]}; they would be random.")
    return model


def full_name(name: str) -> str:
    """A folder's absolute path, or a hub id as it is."""
    folder = Path(name).expanduser()
    # resolve() would follow links and lose the folder's name.
    return os.path.abspath(folder) if folder.is_dir() else name  # noqa: PTH100


def _locate(settings: ModelSettings) -> tuple[str, str | None, str | None]:
    """The full name, with the commit that a hub id's revision stands for now, or the hash of a folder."""
    folder = Path(settings.name).expanduser()
    if folder.is_dir():
        if settings.revision is not None:
            raise InputError(f"model.revision applies to hub ids, and {folder} is a folder.")
        if not (folder / "config.json").is_file():
            raise InputError(f"The folder {folder} holds no config.json, so it is not a model.")
        sha256 = folder_sha256(folder)
        if settings.sha256 not in (None, sha256):
            raise InputError(
                f"The model in {folder} has changed: its files no longer have the saved model.sha256.\n"
                "Give the original by model.name=FOLDER, or run this one with model.sha256=null."
            )
        return full_name(settings.name), None, sha256
    if settings.name.startswith(("/", ".", "~")) or settings.name.count("/") > 1:
        raise InputError(f"There is no folder {settings.name}. model.name takes a folder or a hub id (owner/name).")
    if settings.sha256 is not None:
        raise InputError(f"model.sha256 applies to folders. Pin {settings.name} by model.revision.")
    with _explained(settings.name):
        config_file = cached_file(settings.name, "config.json", revision=settings.revision)
    return settings.name, extract_commit_hash(config_file, None) or settings.revision, None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Loads without transformers' own progress bars, and reports a failure in a line or two."""
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the libraries that parse it
        hint = "\nIf you trust its code, add model.trust_remote_code=true." if "trust_remote_code" in str(error) else ""
        raise InputError(f"The model {name} cannot be loaded: {first_line(error)}{hint}") from error
    finally:
        if had_bars:
            transformers_logging.enable_progress_bar()
