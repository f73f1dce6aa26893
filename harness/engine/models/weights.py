"""Loads a checkpoint's weights as the settings ask: placed, quantised and with their adapters."""

import copy
import tempfile
import weakref
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel
from transformers.utils import logging

from harness.devices import free_bytes, is_out_of_memory
from harness.engine.models.adapters import apply_adapters
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.models.placement import devices_of, execution_device, weight_limits
from harness.engine.models.quantisation import quantising_config, ready_layers, weights_to_quantise
from harness.engine.models.sources import reading
from harness.errors import InputError, first_line
from harness.wording import in_bytes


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
                raise InputError(too_large(checkpoint, "memory ran out as it loaded")) from error
            if "dispatched on the CPU or the disk" in str(error):  # bitsandbytes' quantiser
                raise InputError(too_large(checkpoint, "its layers do not all fit")) from error
            raise
    if "disk" in getattr(model, "hf_device_map", {}).values() and settings.max_cpu_memory is None:
        raise InputError(too_large(checkpoint, "its layers do not all fit"))
    if settings.device.startswith("cuda") and not any(parameter.is_cuda for parameter in model.parameters()):
        raise InputError(
            too_large(checkpoint, "not even its first layer fits on a GPU, so the CPU would do all the work")
        )
    if native is not None:
        native.use_native_linears(model)
    if checkpoint.quantisation or settings.quantising_key:
        ready_layers(model, settings)
        _first_pass(model, checkpoint)
    # A folder's file may be saved over during a run. Once quantised, one mapped weight would keep all of it in memory.
    if settings.sha256 is not None or settings.quantising_key:
        _leave_file(model)
    if checkpoint.adapters:
        apply_adapters(model, checkpoint.adapters, checkpoint.vocabulary)
    return model


def too_large(checkpoint: Checkpoint, cause: str) -> str:
    settings = checkpoint.settings
    on_gpu = settings.device.startswith("cuda")
    stored = checkpoint.quantisation
    can_quantise = not stored and settings.device != "mps"
    can_offload = bool(stored.dequantising_config) if stored else not settings.load_4bit
    can_use_disk = can_offload and not settings.load_8bit and (settings.device == "cpu" or settings.cpu_offloading)
    choices = {
        "model.dtype=bfloat16": settings.dtype == "float32",
        "model.load_8bit=true": can_quantise and not settings.quantising_key,
        "model.load_4bit=true": can_quantise and not settings.load_4bit and not settings.cpu_offloading,
        "a higher model.max_gpu_memory": settings.max_gpu_memory is not None,
        f"model.num_gpus={torch.cuda.device_count()}": on_gpu and settings.num_gpus < torch.cuda.device_count(),
        "model.cpu_offloading=true": can_offload and on_gpu and not settings.cpu_offloading,
        "model.max_cpu_memory=SIZE, which leaves the rest on disk": can_use_disk,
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


def weights_bytes(checkpoint: Checkpoint, weight_bytes: int) -> int | None:
    """Their size once loaded, at so many bytes for each unquantised one, if the config tells it."""
    settings = checkpoint.settings
    if checkpoint.quantisation and checkpoint.quantisation.stays_small:
        return None
    outline = _outline(checkpoint)
    needed: int = outline.num_parameters() * weight_bytes
    if settings.quantising_key:
        count = sum(weight.numel() for weight in weights_to_quantise(outline, settings).values())
        needed -= count * weight_bytes - (count // 2 if settings.load_4bit else count)
    return needed


def _require_room(checkpoint: Checkpoint, room: int, weight_bytes: int) -> None:
    """Refuses a model that cannot fit. If it were loaded, the system could end the process with no error to catch."""
    needed = weights_bytes(checkpoint, weight_bytes)
    if needed is not None and needed > room:
        state = " once they are dequantised" if checkpoint.quantisation else ""
        cause = f"its weights take {in_bytes(needed)}{state}, and there is room for {in_bytes(room)}"
        raise InputError(too_large(checkpoint, cause))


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
    if settings.quantising_key:
        options["quantization_config"] = quantising_config(settings)
    elif checkpoint.quantisation and checkpoint.quantisation.dequantising_config:
        options["quantization_config"] = checkpoint.quantisation.dequantising_config
    elif checkpoint.quantisation and settings.sha256 is not None and settings.device == "cpu":
        options["disable_mmap"] = True  # `_leave_file` cannot reach what a quantiser's layers hold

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
    layers = {name for name, _ in model.named_modules() if name}
    unread = sorted(key for key in report["unexpected_keys"] if key.rpartition(".weight_scale")[0] in layers)
    if unread:
        raise InputError(
            f"{settings.name} is quantised in a way that transformers cannot read: it would leave out scales such as "
            f"{unread[0]}. Name its unquantised model, or serve it and use model=server."
        )
    return model


def _first_pass(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """Some quantisers fetch their kernels or unpack their weights only now, so no size is final before this."""
    settings = checkpoint.settings
    ids = torch.zeros(1, 2, dtype=torch.long, device=execution_device(model))
    try:
        with torch.no_grad():
            used = model.get_input_embeddings()(ids).dtype
            model(input_ids=ids, use_cache=False, **{"decoder_input_ids": ids} if checkpoint.is_encoder_decoder else {})
    except Exception as error:  # each library fails in its own way
        if is_out_of_memory(error):
            raise InputError(too_large(checkpoint, "memory ran out on its first tokens")) from error
        subject = f"{settings.name} ({type(model).__name__})"
        if key := settings.quantising_key:
            raise InputError(f"{key} cannot run on {subject}: {first_line(error)}\nDrop it.") from error
        raise InputError(
            f"{subject} is quantised, and cannot run on {settings.device} in {settings.dtype}: {first_line(error)}\n"
            "Try another model.dtype, or its unquantised model with model.load_4bit=true."
        ) from error
    if used != getattr(torch, settings.dtype):
        kept = str(used).removeprefix("torch.")
        raise InputError(
            f"{settings.name}'s quantiser keeps it in {kept}, not {settings.dtype}. Use model.dtype={kept}."
        )


def _with_random_weights(checkpoint: Checkpoint, dtype: torch.dtype, options: dict[str, Any]) -> PreTrainedModel:
    """Loads a checkpoint that lacks every weight, so that transformers places and initialises them all."""
    outline = _outline(checkpoint)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would list them all as missing
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            given = _random_matrices(outline, checkpoint, dtype) if checkpoint.settings.quantising_key else {}
            model: PreTrainedModel = type(outline).from_pretrained(
                None, config=outline.config, state_dict=given, dtype=dtype, **options
            )
    finally:
        logging.set_verbosity(verbosity)
    return model


def _random_matrices(outline: PreTrainedModel, checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """transformers quantises only what it loads. Each random matrix repeats one row, and takes no memory till then."""
    return {
        name: (torch.randn(weight.shape[1], dtype=dtype) / weight.shape[1]).expand_as(weight)
        for name, weight in weights_to_quantise(outline, checkpoint.settings).items()
    }


def _outline(checkpoint: Checkpoint) -> Any:
    """Builds the model's modules without their weights."""
    with torch.device("meta"):
        return checkpoint.model_class.from_config(
            copy.deepcopy(checkpoint.whole_config), trust_remote_code=checkpoint.settings.trust_remote_code
        )


def _leave_file(model: PreTrainedModel) -> None:
    """Copies into memory the weights that are still mapped from the checkpoint's file."""
    for parameter in model.parameters():
        if parameter.is_cpu and type(parameter) is torch.nn.Parameter:
            parameter.data = parameter.data.clone()
