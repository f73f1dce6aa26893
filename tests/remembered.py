"""Lets runs that feed a real model the same text skip the matrix products that an earlier one has done.

A result is reused only for the same weights and the very same bytes of input, so no number changes. All that has to do
with a cache, attention included, runs every time.
"""

import numpy as np
import torch
import xxhash

from harness.engine.cpu_kernels import decoder

_FEWEST_TOKENS = 32  # shorter passes seldom come again


def _digest(*arrays):
    return tuple((array.shape, xxhash.xxh3_128_digest(np.ascontiguousarray(array))) for array in arrays)


def remember_products(monkeypatch):
    """Until `monkeypatch` is undone. No weight may be changed in that time."""
    results = {}

    def fill(outputs, compute, weights, *inputs):
        if len(inputs[0]) < _FEWEST_TOKENS:
            return compute()
        key = weights.ctypes.data, _digest(*inputs)
        if key in results:
            for output, known in zip(outputs, results[key][1], strict=True):
                output[:] = known
        else:
            compute()
            results[key] = weights, [output.copy() for output in outputs]  # held, so that their address stays theirs
        return None

    def before_attention(*given, kernel=decoder.before_attention):
        linears, _, hidden, cos, sin, normalised, states, _ = given
        fill([normalised, *states], lambda: kernel(*given), linears[0][0], hidden, cos, sin)

    def after_attention(*given, kernel=decoder.after_attention):
        linears, _, hidden, attended, *_ = given
        fill([hidden], lambda: kernel(*given), linears[0][0], hidden, attended)

    def remembering(forward):
        def remembered(module, states):
            if states.shape[:-1].numel() < _FEWEST_TOKENS:
                return forward(module, states)
            key = module, _digest(states.numpy())
            if key not in results:
                results[key] = forward(module, states)
            return results[key].clone()

        return remembered

    monkeypatch.setattr(decoder, "before_attention", before_attention)
    monkeypatch.setattr(decoder, "after_attention", after_attention)
    monkeypatch.setattr(torch.nn.Linear, "forward", remembering(torch.nn.Linear.forward))
