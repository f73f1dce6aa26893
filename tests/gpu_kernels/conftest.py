"""Triton's interpreter, made quicker and stricter: it refuses an address outside the tensors of its launch."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

interpreter = pytest.importorskip("triton.runtime.interpreter")

from harness.engine.gpu_kernels import attention  # noqa: E402


class Traffic:
    """What launches have read and written. An address counts once in a launch, since a GPU's caches serve the rest."""

    def __init__(self):
        self.bytes = 0
        self.is_counting = False
        self._extents = np.empty((2, 0), np.uint64)
        self._touched = {}

    def launch(self, launch, program, grid, arguments):
        tensors = [value for name in program.arg_names if isinstance(value := arguments[name], torch.Tensor)]
        assert all(tensor.is_contiguous() for tensor in tensors)
        self._extents = np.array([(own.data_ptr(), own.data_ptr() + own.nbytes) for own in tensors], np.uint64).T
        self._touched = {}
        launch(program, grid, arguments)
        self.bytes += sum(size * len(np.unique(np.concatenate(parts))) for (_, size), parts in self._touched.items())

    def access(self, kind, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            starts, stops = self._extents
            assert ((starts <= addresses.min()) & (addresses.max() < stops)).any(), f"a {kind} is out of bounds"
        if self.is_counting:
            self._touched.setdefault((kind, pointers.get_element_ty().primitive_bitwidth // 8), []).append(addresses)


def spare_repeated_work(monkeypatch):
    language, own = interpreter.tl.core, interpreter.interpreter_builder
    numpy_type, describe_block, blocks = cache(interpreter._get_np_dtype), language.block_type.__init__, {}

    def describe_once(self, element, shape):
        key = element.name, type(shape), *map(language._unwrap_if_constexpr, shape)
        if key not in blocks:
            describe_block(self, element, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key], element_ty=element)

    monkeypatch.setattr(language.block_type, "__init__", describe_once)
    monkeypatch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else numpy_type(kind.scalar),
    )
    # Unless it debugs, it works out whether an integer overflows and then drops the answer.
    monkeypatch.setattr(own, "options", replace(own.options, sanitize_overflow=own.options.debug))


@pytest.fixture
def interpreted(monkeypatch):
    if not attention.IS_INTERPRETED:
        pytest.skip("needs TRITON_INTERPRET=1")
    spare_repeated_work(monkeypatch)
    traffic = Traffic()
    builder = interpreter.InterpreterBuilder
    load, store, launch, patch = (
        builder.create_masked_load,
        builder.create_masked_store,
        attention.launch,
        interpreter._patch_lang,
    )
    patched = set()

    def watched_load(self, pointers, mask, *others):
        traffic.access("load", pointers, mask)
        return load(self, pointers, mask, *others)

    def watched_store(self, pointers, value, mask, *others):
        traffic.access("store", pointers, mask)
        return store(self, pointers, value, mask, *others)

    def patch_once(function):
        """The interpreter patches all of the language again for each call inside a program."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)
        return None

    def watched_launch(*given):
        patched.clear()
        traffic.launch(launch, *given)

    monkeypatch.setattr(builder, "create_masked_load", watched_load)
    monkeypatch.setattr(builder, "create_masked_store", watched_store)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(attention, "launch", watched_launch)
    return traffic
