"""The seam to the CPU kernels. This package alone imports them, and this file does so only where they will run."""

import importlib.util
import platform
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from harness.cache.paged.attention import AttentionKernel
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.models.sources import ADAPTER_CONFIG
from harness.engine.models.weights import NativeLinears
from harness.engine.sampling import ChooseTokens, choose_tokens
from harness.settings import ModelSettings

if TYPE_CHECKING:
    from harness.engine.cpu_kernels.decoder import FusedDecoder


# These read a weight only by calling its layer, and take no dtype from one. A test holds each to stock float32.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "smollm3", "gpt_neox")


def allows_native(settings: ModelSettings) -> bool:
    if not (_compiles(settings) and settings.dtype == "float32"):
        return False
    from harness.engine.cpu_kernels import openmp

    return openmp.HAS_TEAM


def native_linears(checkpoint: Checkpoint) -> NativeLinears | None:
    """None where something else changes or reads this model's weights."""
    settings = checkpoint.settings
    config = checkpoint.whole_config
    if settings.quantising_key or settings.adapters or settings.max_cpu_memory or settings.trust_remote_code:
        return None
    if checkpoint.quantisation or (Path(settings.name) / ADAPTER_CONFIG).is_file():
        return None
    if not (allows_native(settings) and config.model_type in FAMILIES):
        return None
    from harness.engine.cpu_kernels import decoder as linears

    return linears


def native_attention() -> AttentionKernel:
    from harness.engine.cpu_kernels.decoder import NativeAttention

    return NativeAttention()


def fused_decoder(model: PreTrainedModel) -> "FusedDecoder | None":
    from harness.engine.cpu_kernels import decoder

    return decoder.FusedDecoder(model) if decoder.can_fuse(model) else None


def token_chooser(settings: ModelSettings) -> ChooseTokens:
    """A kernel is compiled here, so that no timed step does it."""
    if not _compiles(settings):
        return choose_tokens
    from harness.engine.cpu_kernels import sampling

    sampling.compile_kernels()
    return sampling.choose_tokens


def _compiles(settings: ModelSettings) -> bool:
    is_tested_machine = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    is_asked = (settings.kernels, settings.device) == ("auto", "cpu")
    return is_tested_machine and is_asked and importlib.util.find_spec("numba") is not None
