"""Quantised weights: those that a checkpoint comes with, and those of `model.load_8bit` and `model.load_4bit`.

transformers' quantisers do the work. They are asked before any weight is downloaded what they lack and what they
would change, since most of them tell of a change only in a warning.
"""

import copy
import importlib.util
import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel, TorchAoConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, AutoHfQuantizer

from harness.errors import InputError, first_line, require_extra
from harness.settings import ModelSettings

_LIBRARIES = {"model.load_8bit": "torchao", "model.load_4bit": "bitsandbytes"}
_EXTRAS = {"torchao": "int8", "bitsandbytes": "bitsandbytes"}
# transformers names these one at a time, or asks for a GPU instead. For other methods its own message serves.
_PACKAGES = {"awq": ["gptqmodel"], "gptq": ["gptqmodel", "optimum"], "compressed-tensors": ["compressed-tensors"]}
# Their quantisers look at the machine's GPUs, and not at the device that the model is to run on.
_NEED_CUDA = ("fp8", "mxfp8", "mxfp4")


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint that comes quantised will be loaded."""

    method: str
    dtype: str
    dequantising_config: Any = None  # for `from_pretrained`, where this device has no kernels for the method

    @property
    def stays_small(self) -> bool:
        # compressed-tensors unpacks all weights in the first forward pass.
        return self.dequantising_config is None and self.method != "compressed-tensors"


def require_library(settings: ModelSettings) -> None:
    if key := settings.quantising_key:
        require_extra(_LIBRARIES[key], _EXTRAS[_LIBRARIES[key]], key)


def plan_quantisation(
    config: PreTrainedConfig, settings: ModelSettings, dtype: str, runs_here: bool
) -> Quantisation | None:
    """Refuses a quantised checkpoint that cannot run as asked. `dtype` is what an unquantised one would get."""
    stated = getattr(config, "quantization_config", None)
    stated = stated or getattr(config.get_text_config(decoder=True), "quantization_config", None)
    if not stated:
        return None
    name = settings.name
    if settings.random_weights:
        raise InputError(f"{name} is quantised, so model.random_weights cannot build it. Name its unquantised model.")
    if settings.quantising_key:
        raise InputError(f"{name} is quantised already, so {settings.quantising_key} would have no effect. Drop it.")
    method = _method(stated, name)
    _require_packages(method, f"{name} is quantised by {method}, which")
    if stated.get("kv_cache_scheme"):
        raise InputError(
            f"{name} also quantises its cache, which the harness's caches replace. Set kv_cache_scheme to null in a "
            "copy of its config.json, and use cache.bits."
        )
    if not runs_here:
        return Quantisation(method, dtype)

    try:
        quantiser = AutoHfQuantizer.from_config(copy.deepcopy(stated), pre_quantized=True)
        if method in _NEED_CUDA and not settings.device.startswith("cuda"):
            quantiser.quantization_config.dequantize = True
        quantiser.validate_environment(device_map={"": torch.device(settings.device)}, weights_only=True)
        used = str(quantiser.update_dtype(getattr(torch, dtype))).removeprefix("torch.")
    except Exception as error:  # each quantiser refuses in its own way
        raise InputError(f"{name} is quantised by {method}, and cannot be loaded: {first_line(error)}") from error
    if used == "float32" and stated.get("load_in_8bit") and quantiser.quantization_config.llm_int8_threshold:
        used = "bfloat16"  # LLM.int8 rounds a token by its neighbours' outliers, far above float32's own error
    if settings.dtype not in ("auto", used):
        raise InputError(f"{name} is quantised by {method}, which runs in {used} here. Use model.dtype=auto.")
    dequantises = getattr(quantiser.quantization_config, "dequantize", False)
    # accelerate moves a layer's parameters, and many quantisers keep their scales elsewhere.
    if not dequantises and (settings.cpu_offloading or settings.max_cpu_memory):
        key = "cpu_offloading" if settings.cpu_offloading else "max_cpu_memory"
        raise InputError(f"{name} is quantised by {method}, so its weights cannot be offloaded. Drop model.{key}.")
    return Quantisation(method, used, quantiser.quantization_config if dequantises else None)


def quantising_config(settings: ModelSettings) -> Any:
    if settings.load_4bit:
        return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    from torchao.quantization import Int8WeightOnlyConfig

    # Its inductor settings would lower the precision of every float32 product in the process.
    return TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))


def weights_to_quantise(outline: PreTrainedModel, settings: ModelSettings) -> dict[str, torch.Tensor]:
    kinds = (torch.nn.Linear, Conv1D) if settings.load_4bit else (torch.nn.Linear,)
    head = outline.get_output_embeddings()
    modules = outline.named_modules()
    return {f"{name}.weight": layer.weight for name, layer in modules if isinstance(layer, kinds) and layer is not head}


def ready_layers(model: PreTrainedModel, settings: ModelSettings) -> None:
    """Mends what the libraries' layers would get wrong, and refuses a key that quantised nothing."""
    dtype = getattr(torch, settings.dtype)
    layers = _ready_8bit(model) if settings.load_8bit else _ready_4bit(model, dtype)
    if getattr(model, "quantization_method", None) == "bitsandbytes":
        _cast_plain_weights(model, dtype)
    if settings.quantising_key and not layers:
        raise InputError(
            f"{settings.quantising_key} quantises torch's linear layers, and {settings.name} has none. Drop it."
        )


def _method(stated: dict[str, Any], name: str) -> str:
    if stated.get("load_in_4bit") or stated.get("load_in_8bit"):
        return "bitsandbytes"
    method = stated.get("quant_method")
    if not isinstance(method, str) or method not in AUTO_QUANTIZER_MAPPING:
        # transformers would go on, and read the codes as if they were weights.
        raise InputError(
            f"{name} is quantised in a way that transformers cannot read (its quant_method is {method}). "
            "Name its unquantised model with model.load_4bit=true, or serve it and use model=server."
        )
    return method


def _require_packages(method: str, subject: str) -> None:
    if method in _EXTRAS:
        require_extra(method, _EXTRAS[method], subject)
    missing = [name for name in _PACKAGES.get(method, ()) if not importlib.util.find_spec(name.replace("-", "_"))]
    if missing:
        raise InputError(f"{subject} needs {' and '.join(missing)}. Run: pip install {' '.join(missing)}")


def _cast_plain_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """transformers leaves a bitsandbytes checkpoint's embeddings and norms in the dtype that they were saved in."""
    exceptions = model._get_dtype_plan(dtype)  # layers that a model keeps in float32
    for name, parameter in model.named_parameters():
        if name.endswith(".weight") and type(parameter) is torch.nn.Parameter and parameter.is_floating_point():
            wanted = next((kept for pattern, kept in exceptions.items() if re.search(pattern, name)), dtype)
            parameter.data = parameter.data.to(wanted)


def _ready_4bit(model: PreTrainedModel, dtype: torch.dtype) -> list[Any]:
    layers: list[Any] = [layer for layer in model.modules() if type(layer).__name__ == "Linear4bit"]
    for layer in layers:
        # Left alone, a layer computes in the dtype that the checkpoint names, and on some CPUs in bfloat16.
        layer.compute_dtype = dtype
        layer.support_avx512bf16_for_cpu = False
    return layers


def _ready_8bit(model: PreTrainedModel) -> list[Any]:
    from torchao.utils import TorchAOBaseTensor

    layers = [layer for layer in model.modules() if isinstance(getattr(layer, "weight", None), TorchAOBaseTensor)]
    for layer in layers:
        if type(layer).__name__ == "FalconLinear":  # the same product, written in a way that torchao lacks
            layer.__class__ = torch.nn.Linear
        # accelerate converts an offloaded weight as it moves it, which torchao cannot do in inference mode.
        hook = getattr(layer, "_hf_hook", None)
        if getattr(hook, "offload", False):
            for method in ("pre_forward", "post_forward"):
                setattr(hook, method, torch.inference_mode(False)(getattr(hook, method)))
    return layers
