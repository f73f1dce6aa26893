"""Loads a checkpoint's weights as the settings ask: placed, quantised and with their adapters."""

import copy
import tempfile
import weakref
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel, TorchAoConfig
from transformers.utils import logging

from harness.devices import free_bytes, is_out_of_memory
from harness.engine.models.adapters import apply_adapters
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.models.placement import devices_of, weight_limits
from harness.engine.models.sources import reading
from harness.errors import InputError
from harness.settings import ModelSettings


class NativeLinears(Protocol):
    """Linear layers that compute in float32 from the weights as the checkpoint stores them."""

    def stored_dtype(self, checkpoint: Checkpoint) -> torch.dtype: ...

    def use_native_linears(self, model: PreTrainedModel) -> None: ...


def load_weights(checkpoint: Checkpoint, native: NativeLinears | None = None) -> PreTrainedModel:
    settings = checkpoint.settings
    with reading(settings.name, settings.revision):
        limits = weight_limits(settings)
        dtype = _dtype_that_fits(checkpoint, limits, native)
        try:
            model = _from_pretrained(checkpoint, limits, dtype)
        except Exception as error:
            if is_out_of_memory(error):
                raise InputError(too_large(settings, "memory ran out as it loaded")) from error
            raise
    if "disk" in getattr(model, "hf_device_map", {}).values() and settings.max_cpu_memory is None:
        raise InputError(too_large(settings, "its layers do not all fit"))
    if settings.device.startswith("cuda") and not any(parameter.is_cuda for parameter in model.parameters()):
        raise InputError(
            too_large(settings, "not even its first layer fits on a GPU, so the CPU would do all the work")
        )
    if native is not None:
        native.use_native_linears(model)
    if settings.load_8bit:
        _ready_8bit(model, settings.name)
    # A folder's file may be saved over during a run. With 8 bits, one mapped weight would keep all of it in memory.
    if settings.sha256 is not None or settings.load_8bit:
        _leave_file(model)
    if checkpoint.adapters:
        apply_adapters(model, checkpoint.adapters, checkpoint.vocabulary)
    return model


def too_large(settings: ModelSettings, cause: str) -> str:
    on_gpu = settings.device.startswith("cuda")
    choices = {
        "model.dtype=bfloat16": settings.dtype == "float32",
        "model.load_8bit=true": not settings.load_8bit and settings.device != "mps",
        "a higher model.max_gpu_memory": settings.max_gpu_memory is not None,
        f"model.num_gpus={torch.cuda.device_count()}": on_gpu and settings.num_gpus < torch.cuda.device_count(),
        "model.cpu_offloading=true": on_gpu and not settings.cpu_offloading,
        "model.max_cpu_memory=SIZE, which leaves the rest on disk": settings.device == "cpu" or settings.cpu_offloading,
        "a smaller model": True,
    }
    advice = ", or ".join(choice for choice, helps in choices.items() if helps)
    return f"{settings.name} is too large for {settings.device}: {cause}.\nTry {advice}."


def _dtype_that_fits(
    checkpoint: Checkpoint, limits: dict[int | str, int] | None, native: NativeLinears | None
) -> torch.dtype:
    """Picks the dtype to load the weights in, and refuses a model that has no room in it."""
    settings = checkpoint.settings
    dtype: torch.dtype = getattr(torch, settings.dtype)
    if settings.max_cpu_memory is not None:
        return dtype  # what does not fit stays on disk
    room = sum(limits.values()) if limits else free_bytes(devices_of(settings)[0])
    # Only the files show which dtype the weights have, so the config's claim is checked before they are downloaded.
    claims_16_bits = native is not None and checkpoint.whole_config.dtype in (torch.float16, torch.bfloat16)
    _require_room(checkpoint, room, 2 if claims_16_bits else dtype.itemsize)
    if native is not None:
        dtype = native.stored_dtype(checkpoint)
    if claims_16_bits and dtype == torch.float32:
        _require_room(checkpoint, room, dtype.itemsize)
    return dtype


def _require_room(checkpoint: Checkpoint, room: int, weight_bytes: int) -> None:
    """Refuses a model that cannot fit. If it were loaded, the system could end the process with no error to catch."""
    settings = checkpoint.settings
    if hasattr(checkpoint.whole_config, "quantization_config"):
        return  # the config does not tell its size
    outline = _outline(checkpoint)
    needed = outline.num_parameters() * weight_bytes
    if settings.load_8bit:
        needed -= sum(layer.weight.numel() for layer in _layers_to_quantise(outline).values()) * (weight_bytes - 1)
    if needed > room:
        raise InputError(too_large(settings, f"its weights take {_size(needed)}, and there is room for {_size(room)}"))


def _from_pretrained(
    checkpoint: Checkpoint, limits: dict[int | str, int] | None, dtype: torch.dtype
) -> PreTrainedModel:
    settings = checkpoint.settings
    options: dict[str, Any] = {"device_map": str(devices_of(settings)[0])}
    if limits is not None:
        # It takes offloaded weights that cannot be read from the checkpoint's own files.
        scratch = tempfile.TemporaryDirectory(prefix="harness-")
        options = {"device_map": "auto", "max_memory": limits, "offload_folder": scratch.name}
    if settings.attention != "auto":
        options["attn_implementation"] = settings.attention
    if settings.load_8bit:
        from torchao.quantization import Int8WeightOnlyConfig

        # Its inductor settings would lower the precision of every float32 product in the process.
        options["quantization_config"] = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))

    if settings.random_weights:
        return _with_random_weights(checkpoint, dtype, options)
    loaded: tuple[PreTrainedModel, dict[str, Any]] = checkpoint.model_class.from_pretrained(
        settings.name,
        revision=settings.revision,
        trust_remote_code=settings.trust_remote_code,
        dtype=dtype,
        output_loading_info=True,
        **options,
    )
    model, report = loaded
    if limits is not None:
        weakref.finalize(model, scratch.cleanup)
    missing = sorted(report["missing_keys"])
    if missing:
        raise InputError(f"{settings.name} lacks {len(missing)} weights, such as {missing[0]}; they would be random.")
    return model


def _with_random_weights(checkpoint: Checkpoint, dtype: torch.dtype, options: dict[str, Any]) -> PreTrainedModel:
    """Loads a checkpoint that lacks every weight, so that transformers places and initialises them all."""
    outline = _outline(checkpoint)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list them all as missing
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            given = _weights_to_quantise(outline, dtype) if checkpoint.settings.load_8bit else {}
            model: PreTrainedModel = type(outline).from_pretrained(
                None, config=outline.config, state_dict=given, dtype=dtype, **options
            )
    finally:
        logging.set_verbosity(verbosity)
    return model


def _weights_to_quantise(outline: PreTrainedModel, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """transformers quantises only what it loads. Each random matrix repeats one row, and takes no memory till then."""
    return {
        f"{name}.weight": (torch.randn(layer.in_features, dtype=dtype) / layer.in_features).expand_as(layer.weight)
        for name, layer in _layers_to_quantise(outline).items()
    }


def _layers_to_quantise(outline: PreTrainedModel) -> dict[str, torch.nn.Linear]:
    head = outline.get_output_embeddings()
    modules = outline.named_modules()
    return {name: layer for name, layer in modules if isinstance(layer, torch.nn.Linear) and layer is not head}


def _outline(checkpoint: Checkpoint) -> Any:
    """Builds the model's modules without their weights."""
    with torch.device("meta"):
        return checkpoint.model_class.from_config(
            copy.deepcopy(checkpoint.whole_config), trust_remote_code=checkpoint.settings.trust_remote_code
        )


def _ready_8bit(model: PreTrainedModel, name: str) -> None:
    from torchao.utils import TorchAOBaseTensor

    layers = [layer for layer in model.modules() if isinstance(getattr(layer, "weight", None), TorchAOBaseTensor)]
    if not layers:
        raise InputError(f"model.load_8bit quantises torch's linear layers, and {name} has none. Drop it.")
    for layer in layers:
        if type(layer).__name__ == "FalconLinear":  # the same product, written in a way that torchao lacks
            layer.__class__ = torch.nn.Linear
        # accelerate converts an offloaded weight as it moves it, which torchao cannot do in inference mode.
        hook = getattr(layer, "_hf_hook", None)
        if getattr(hook, "offload", False):
            for method in ("pre_forward", "post_forward"):
                setattr(hook, method, torch.inference_mode(False)(getattr(hook, method)))


def _leave_file(model: PreTrainedModel) -> None:
    """Copies into memory the weights that are still mapped from the checkpoint's file."""
    for parameter in model.parameters():
        if parameter.is_cpu and type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.clone()


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
