"""Turns on what makes a GPU's decode step fast, each after a check: the Triton kernel, and CUDA graphs."""

import importlib.util
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import torch
from torch import Tensor

from harness.cache import GROUP, H2O, Full, Retention, Sink
from harness.devices import is_out_of_memory
from harness.engine.backends.base import Backend, Feed
from harness.engine.backends.graphs import DecodeGraphs
from harness.engine.backends.longrope import LongRopeBackend
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.probe import MISFITS, is_close, misfit
from harness.errors import InputError, first_line
from harness.settings import ModelSettings

# The check's steps open a page, and close a quantised group.
_PROMPT_TOKENS = GROUP - 3
_STEPS = 8
# A replay runs the very kernels of the plain step, so it may differ far less than two ways of attending do.
_REPLAY_STRICTNESS = 10
_OLDEST_GPU = (8, 0)


def use_fast_paths(backend: Backend, settings: ModelSettings, sample_ids: Sequence[int]) -> Iterator[str]:
    """Turns on those that the settings ask for. One that cannot run is refused, or under `auto` yields a note."""
    on_gpu = settings.device.startswith("cuda")
    if settings.kernels == "triton" or (on_gpu and settings.kernels == settings.attention == "auto"):
        reason = use_triton(backend, interpreted=settings.kernels == "triton")
        if reason and settings.kernels == "triton":
            raise InputError(f"model.kernels=triton cannot run on {settings.name}: {reason}. Use model.kernels=auto.")
        if reason:
            yield f"Warning: {settings.name} decodes without the Triton kernel, which is slower: {reason}."
    reason = use_cuda_graphs(backend, sample_ids) if settings.cuda_graphs else None
    if reason and settings.cuda_graphs is True:
        raise InputError(f"model.cuda_graphs cannot run on {settings.name}: {reason}. Drop it.")
    if reason:
        yield f"Warning: {settings.name} decodes without CUDA graphs, so its speed may be that of Python: {reason}."


def has_graphs(backend: Backend) -> bool:
    return any(side.graphs for side in _sides(backend))


@torch.inference_mode()
def use_triton(backend: Backend, interpreted: bool = True) -> str | None:
    """Turns the kernel on if it equals torch's attention, or else returns the reason.

    `interpreted` allows Triton's interpreter, whose times mean nothing.
    """
    sides = _sides(backend)
    if not sides:
        return "it runs on its own attention and cache"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed (pip install triton)"
    layers = [layer for side in sides for layer in side.layers]
    try:
        from harness.engine.gpu_kernels import attention, check

        devices = {layer.states.device for layer in layers}
        if attention.IS_INTERPRETED and not interpreted:
            return "TRITON_INTERPRET is set"
        if not attention.IS_INTERPRETED and any(device.type != "cuda" for device in devices):
            return "it needs a CUDA GPU, or TRITON_INTERPRET=1 to run slowly on a CPU"
        if not attention.IS_INTERPRETED and min(map(torch.cuda.get_device_capability, devices)) < _OLDEST_GPU:
            return "it needs a GPU of compute capability 8.0 or later"
        if max(max(layer.states.key_dim, layer.states.value_dim) for layer in layers) > attention.WIDEST_HEAD:
            return f"its heads have more than {attention.WIDEST_HEAD} channels"
        kernel = attention.TritonAttention(sides[0].attention)
        fault = check.first_fault(kernel, layers)
    except Exception as error:  # Triton's compiler, the C compiler that it calls and the driver each have their own
        if is_out_of_memory(error):
            raise
        return f"Triton failed ({first_line(error)})"
    if fault:
        return fault
    for side in sides:
        side.attention = kernel
    for part in (backend, *sides):
        part.kernel = kernel.name
    return None


@torch.inference_mode()
def use_cuda_graphs(backend: Backend, sample_ids: Sequence[int]) -> str | None:
    """Turns them on if they give the plain step's logits under each kind of cache, or else returns the reason."""
    sides = _sides(backend)
    if not sides:
        return "it runs on its own attention and cache"
    if sides[0].state_bytes:
        return "the states of its recurrent layers move with each step"
    reason = _try_graphs(sides[0], sample_ids)
    if isinstance(backend, LongRopeBackend) and backend.frequencies.modules and not reason:
        with backend.frequencies.forced():
            reason = _try_graphs(sides[1], sample_ids)
    if reason:
        for side in sides:
            side.graphs = None
    return reason


def _sides(backend: Backend) -> list[PackedBackend]:
    return [side for side in backend.parts or [backend] if isinstance(side, PackedBackend)]


def _try_graphs(backend: PackedBackend, sample_ids: Sequence[int]) -> str | None:
    strategies = [Full(), Sink(budget=6, sinks=2), H2O(budget=6), Full(bits=8)]
    retentions = [strategy.retention() for strategy in strategies if not backend.refusal(strategy.retention())]
    ids = list(islice(cycle(sample_ids), _PROMPT_TOKENS + _STEPS))
    backend.graphs = DecodeGraphs(backend.layers[0].states.device)
    for retention in retentions:
        with backend.without_graphs():
            expected = _decoded(backend, retention, ids)
        try:
            replayed = _decoded(backend, retention, ids)
        except MISFITS as error:
            return f"its step cannot be captured ({misfit(error)})"
        if not is_close(replayed, expected, _REPLAY_STRICTNESS):
            return "a replayed step gives other logits than the plain one"
    return None


def _decoded(backend: Backend, retention: Retention, ids: list[int]) -> Tensor:
    """The logits of two conversations that are fed a prompt, and then a token at a time."""
    rows = [(backend.new_cache(retention), stream) for stream in (ids, ids[::-1])]
    steps = [backend.forward([Feed(*row, stop, 1) for row in rows]) for stop in range(_PROMPT_TOKENS, len(ids) + 1)]
    return torch.cat([logits for step in steps[1:] for logits in step])
