"""Which devices hold a model's weights. accelerate spreads the layers, and moves offloaded ones in for each step."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import convert_file_size_to_int
from torch import Tensor
from transformers import PreTrainedModel

from harness.devices import free_bytes
from harness.errors import InputError
from harness.settings import ModelSettings

# Of a device's free memory, where weights are spread by size. The rest is for caches and activations.
_WEIGHTS_SHARE = 0.85
# The deepest known is MXFP4's layer.precision_config.weight_scale.storage.data.
_ATTRIBUTE_DEPTH = 4


def check_placement(settings: ModelSettings, runs_here: bool) -> None:
    """Refuses the placement keys that do not fit the device, which must be resolved."""
    on_gpu = settings.device.startswith("cuda")
    for_gpus = {
        "cuda_graphs": settings.cuda_graphs is True,
        "num_gpus": settings.num_gpus > 1,
        "max_gpu_memory": settings.max_gpu_memory is not None,
        "cpu_offloading": settings.cpu_offloading,
    }
    key = next((key for key, is_set in for_gpus.items() if is_set), None)
    if key and not on_gpu:
        message = f"model.{key} applies to CUDA GPUs, and the device is {settings.device}. Drop it."
        if key != "cuda_graphs":
            message += " On a CPU, model.max_cpu_memory leaves weights on disk."
        raise InputError(message)
    if settings.cuda_graphs is True and not can_replay(settings):
        raise InputError("model.cuda_graphs needs all of the model on one GPU. Drop it, or stop spreading the model.")
    if settings.max_cpu_memory is not None and not (settings.device == "cpu" or settings.cpu_offloading):
        raise InputError("model.max_cpu_memory applies to weights in main memory. Add model.cpu_offloading=true.")
    if settings.quantising_key and settings.device == "mps":
        raise InputError(f"{settings.quantising_key} runs on a CPU or a CUDA GPU. Drop it, or use model.device=cpu.")
    if on_gpu and runs_here:
        left = torch.cuda.device_count() - int(settings.device.partition(":")[2] or 0)
        if settings.num_gpus > left:
            raise InputError(f"model.num_gpus={settings.num_gpus} is more than the {left} from {settings.device} on.")


def can_replay(settings: ModelSettings) -> bool:
    """Tells whether all of the model is on one CUDA GPU, as a CUDA graph needs."""
    return settings.device.startswith("cuda") and settings.num_gpus == 1 and not settings.cpu_offloading


def devices_of(settings: ModelSettings) -> list[torch.device]:
    """The devices that compute. A bare `cuda` starts at the current GPU, since each worker has its own."""
    device = torch.device(settings.device)
    if device.type != "cuda":
        return [device]
    first = torch.cuda.current_device() if device.index is None else device.index
    return [torch.device("cuda", (first + step) % torch.cuda.device_count()) for step in range(settings.num_gpus)]


def weight_limits(settings: ModelSettings) -> dict[int | str, int] | None:
    """accelerate's `max_memory`, or None where all the weights go to one device."""
    if not (settings.num_gpus > 1 or settings.max_gpu_memory or settings.cpu_offloading or settings.max_cpu_memory):
        return None
    gpus = [device for device in devices_of(settings) if device.type == "cuda"]
    limits: dict[int | str, int] = {gpu.index: _limit(gpu, settings.max_gpu_memory) for gpu in gpus}
    if settings.cpu_offloading or not gpus:
        limits["cpu"] = _limit(torch.device("cpu"), settings.max_cpu_memory)
    return limits


def execution_device(module: torch.nn.Module) -> torch.device:
    """The device on which the first layer computes. An offloaded layer's own weights are on no device."""
    for part in module.modules():
        hook: Any = getattr(part, "_hf_hook", None)
        for inner_hook in getattr(hook, "hooks", [hook]):
            if getattr(inner_hook, "execution_device", None) is not None:
                return torch.device(inner_hook.execution_device)
    return next(module.parameters()).device


def bytes_by_place(model: PreTrainedModel) -> dict[str, int]:
    """The size of the weights on each device, and on `disk`."""
    places: dict[str, Any] = getattr(model, "hf_device_map", None) or {}
    sizes: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        place = str(parameter.device)
        if parameter.is_meta:
            enclosing = [module for module in places if not module or f"{name}.".startswith(f"{module}.")]
            place = places[max(enclosing, key=len)]
        sizes[place] += _stored_bytes(parameter)
    if getattr(model, "is_quantized", False):
        for tensor in _beside_parameters(model):
            sizes[str(tensor.device)] += tensor.nbytes
    return dict(sizes)


def _beside_parameters(model: PreTrainedModel) -> list[Tensor]:
    """What quantisers' layers hold outside their parameters: scales, and for some the weights themselves."""
    layers = [
        module
        for module in model.modules()
        if not type(module).__module__.startswith(("torch.", "transformers.models."))
    ]
    held = {
        (tensor.device, tensor.data_ptr()): tensor
        for layer in layers
        for name, value in vars(layer).items()
        if name != "_hf_hook"  # it refers to all that is offloaded
        for tensor in _tensors_in(value, _ATTRIBUTE_DEPTH)
    }
    for parameter in model.parameters():
        held.pop((parameter.device, parameter.data_ptr()), None)
    return list(held.values())


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    if not depth or callable(value) or hasattr(value, "__tensor_flatten__"):
        return
    if isinstance(value, Tensor) and not value.is_meta:
        yield value
    for part in (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values():
        yield from _tensors_in(part, depth - 1)


def _limit(device: torch.device, asked: str | None) -> int:
    free = free_bytes(device)
    return int(free * _WEIGHTS_SHARE) if asked is None else min(free, convert_file_size_to_int(asked))


def _stored_bytes(tensor: Tensor) -> int:
    """A quantised tensor reports the size that it would have unquantised, so its parts are counted."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(_stored_bytes(getattr(tensor, part)) for part in tensor.__tensor_flatten__()[0])
