"""Hands the paged cache's tensors to the attention kernels, as arrays."""

from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.cache.paged.attention import AttentionKernel
from harness.cache.paged.decode import DecodePlan
from harness.cache.paged.eviction import NEVER
from harness.cache.paged.layers import LayerSpec
from harness.cache.paged.pool import KEY_SCALE_PAGES, KEY_SCALES, KEYS, PAGE, POSITIONS, VALUE_SCALES, VALUES
from harness.cache.paged.visibility import Visibility
from harness.cache.strategies.base import LAST_ATTENTION, TOTAL_ATTENTION
from harness.cpu_kernels.decode_attention import Layer, Step, attend_tokens
from harness.cpu_kernels.linear import Floats, empty
from harness.cpu_kernels.openmp import threads
from harness.cpu_kernels.prefill_attention import attend_prompt

_NO_FLOATS = np.empty((0, 0), np.float32)
_NO_CODES = (*[np.empty((0, 0), np.uint8)] * 2, *[np.empty((0, 0), np.int16)] * 2)
_NO_SHIFT = (_NO_FLOATS, _NO_FLOATS, np.empty(0, np.int64))


class NativeAttention(AttentionKernel):
    name = "native"

    def __init__(self) -> None:
        # A plan is made ready once for all its layers, and is forgotten with its pass.
        self._ready: WeakKeyDictionary[DecodePlan, NativeDecode] = WeakKeyDictionary()

    def decode(self, plan: DecodePlan, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = empty(*queries.shape[:3], values.shape[2])
        if plan not in self._ready:
            self._ready[plan] = NativeDecode(plan)
        self._ready[plan].attend(layer, (_array(queries), _array(keys), _array(values), out))
        return torch.from_numpy(out)

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        rotated = _array(queries)
        out = empty(*queries.shape[:4], values.shape[3])
        shown = rotated if visible.shown_queries is None else _array(visible.shown_queries)
        sinks = 0 if visible.shown_queries is None else visible.sinks
        expiry = torch.full_like(visible.positions, NEVER) if visible.expiry is None else visible.expiry
        places = (_array(visible.query_positions), _array(visible.positions), _array(expiry))
        attend_prompt((rotated, shown, out), _array(keys), _array(values), places, sinks, float(spec.scale), threads())
        return torch.from_numpy(out)


class NativeDecode:
    """A plan as the kernel takes it."""

    def __init__(self, plan: DecodePlan) -> None:
        pool = plan.pool
        self._pool = pool
        rows = len(plan.positions)
        addresses = plan.addresses
        metadata = {name: tensor.numpy().reshape(len(tensor), -1) for name, tensor in pool.slots.metadata.items()}
        statistics = metadata if plan.is_observed else {}
        step = Step(
            table=addresses.table.numpy(),
            held=plan.held,  # type: ignore[arg-type]
            write_slots=_array(plan.write_slots),
            query_positions=plan.positions.numpy().ravel(),
            last_positions=plan.last_positions.numpy().ravel(),
            positions=metadata[POSITIONS],
            total_attention=statistics.get(TOTAL_ATTENTION, _NO_FLOATS),
            last_attention=statistics.get(LAST_ATTENTION, _NO_FLOATS),
            key_scale_pages=metadata.get(KEY_SCALE_PAGES, metadata[POSITIONS][:0]),
            open_pages=np.empty((0, 0, 0), np.int32) if addresses.open_pages is None else addresses.open_pages.numpy(),
            open_from=np.empty(0, np.int32) if addresses.open_from is None else addresses.open_from.numpy().ravel(),
            page_size=PAGE,
            sinks=plan.sinks,
            bits=pool.bits or 0,
        )
        self._step = tuple(step)
        self._tensors = [pool.exact.states[KEYS], pool.exact.states[VALUES]]  # in the order of a `Layer`
        if pool.bits:
            codes = pool.slots.states
            self._tensors += [codes[KEYS], codes[VALUES], pool.scales.states[KEY_SCALES], codes[VALUE_SCALES]]
        self._shifts: dict[object, tuple[NDArray[Any], ...]] = {
            rotary: (shift.cos.numpy().reshape(rows, -1), shift.sin.numpy().reshape(rows, -1), rotary.partner)
            for rotary, shift in plan.shifts.items()
        }

    def attend(self, layer: int, states: tuple[Floats, Floats, Floats, Floats]) -> None:
        """Attends for one layer. `states` are as for `attend_tokens`."""
        spec = self._pool.layers.specs[layer]
        stored = Layer(layer, float(spec.scale), spec.window, *self._stored(layer), *self._shift(layer))
        attend_tokens(self._step, tuple(stored), states, threads())

    def all_layers(self) -> tuple[tuple[Any, ...], NDArray[np.int64]]:
        """Gives the `attention` and the cache's addresses for `decode_layers`. The layers must share their rotation."""
        layers = self._pool.layers
        stored = self._stored(0)
        addresses = np.zeros((len(layers), len(stored)), np.int64)
        for column, tensors in enumerate(self._tensors):
            addresses[:, column] = [tensor.data_ptr() for tensor in tensors]
        scales = np.array([spec.scale for spec in layers.specs], np.float64)
        return (self._step, scales, layers.windows, stored, self._shift(0)), addresses

    def _stored(self, layer: int) -> tuple[Any, ...]:
        arrays = [_by_slot(tensors[layer]) for tensors in self._tensors]
        if not self._pool.bits:
            return (*arrays, *_NO_CODES)
        return (*arrays[:4], *(scales.view(np.int16) for scales in arrays[4:]))

    def _shift(self, layer: int) -> tuple[Any, ...]:
        return self._shifts.get(self._pool.layers.specs[layer].rotary, _NO_SHIFT)


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().numpy()


def _by_slot(pages: Tensor) -> NDArray[Any]:
    """Views pages [pages, page_size, ...] as a matrix with a row for each slot."""
    array = pages.numpy()
    return array.reshape(array.shape[0] * array.shape[1], -1)
