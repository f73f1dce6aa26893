"""A layer of Llama and its kin, as one call on each side of its attention, and a whole decode step as one call."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic

from harness.engine.cpu_kernels.attention import Int64s, attend_tokens
from harness.engine.cpu_kernels.jit import kernel
from harness.engine.cpu_kernels.linear import Floats, Linear, add, gate, normalise, project_part, rotate
from harness.engine.cpu_kernels.openmp import together

Norm = tuple[Floats, float]  # its weight and epsilon


@kernel()
def decode_layers(
    weights: Any,
    attention: Any,
    addresses: tuple[Int64s, Int64s],
    buffers: Any,
    logs: tuple[Floats, Floats],
    threads: int,
) -> None:
    """Takes a token of each row through all the layers. A call from Python for each would add a tenth to a step.

    `weights` and the cache's arrays in `attention` are the first layer's, and `addresses` have a row for each layer.
    The `logs` take each layer's queries and hidden states as [layers, numbers], unless they are empty.
    """
    step, scales, windows, stored, shift = attention
    hidden, cos, sin, spare, inner, by_head = buffers
    queries, keys, values, out = by_head
    rows = len(hidden)
    states = queries.reshape(rows, -1), keys.reshape(rows, -1), values.reshape(rows, -1)
    for layer in range(len(scales)):
        before, after = at_addresses(weights, addresses[0][layer])
        before_attention(before[0], before[1], hidden, cos, sin, spare, states, threads)
        _copy(queries.reshape(-1), logs[0][layer])
        _copy(spare.reshape(-1), logs[1][layer])
        attention_layer = (layer, scales[layer], windows[layer], *at_addresses(stored, addresses[1][layer]), *shift)
        attend_tokens(step, attention_layer, by_head, threads)
        after_attention(after[0], after[1], hidden, out.reshape(rows, -1), spare, inner, threads)


@kernel()
def _copy(source: Floats, target: Floats) -> None:
    for index in range(len(target)):
        target[index] = source[index]


@kernel()
def before_attention(
    linears: tuple[Linear, Linear, Linear],
    norms: tuple[Norm, Norm, Norm],
    hidden: Floats,
    cos: Floats,
    sin: Floats,
    spare: Floats,
    states: tuple[Floats, Floats, Floats],
    threads: int,
) -> None:
    """Sets the queries, keys and values in `states`. The norms are the layer's, then any of a query and a key head."""
    normalise(hidden, norms[0][0], norms[0][1], spare)
    together(_states, threads, (linears, spare, states))
    for index in range(2):
        weight, epsilon = norms[1 + index]
        if len(weight):
            heads = states[index].reshape(-1, len(weight))
            normalise(heads, weight, epsilon, heads)
        rotate(states[index], cos, sin)


@kernel()
def after_attention(
    linears: tuple[Linear, Linear, Linear, Linear],
    norm: Norm,
    hidden: Floats,
    attended: Floats,
    spare: Floats,
    inner: tuple[Floats, Floats],
    threads: int,
) -> None:
    """Adds the attention's and the feed-forward's parts to `hidden`. The linears are output, gate, up and down."""
    together(_added, threads, (linears[0], attended, spare, hidden))
    normalise(hidden, norm[0], norm[1], spare)
    together(_gated, threads, (linears, spare, inner))
    together(_added, threads, (linears[3], inner[1], spare, hidden))


@kernel()
def _states(part: int, parts: int, linears: tuple[Linear, ...], inputs: Floats, states: tuple[Floats, ...]) -> None:
    for index in range(3):
        project_part(part, parts, linears[index], inputs, states[index])


@kernel()
def _gated(part: int, parts: int, linears: tuple[Linear, ...], inputs: Floats, inner: tuple[Floats, ...]) -> None:
    project_part(part, parts, linears[1], inputs, inner[0])
    first, stop = project_part(part, parts, linears[2], inputs, inner[1])
    for token in range(len(inputs)):
        gate(inner[0][token, first:stop], inner[1][token, first:stop])


@kernel()
def _added(part: int, parts: int, linear: Linear, inputs: Floats, spare: Floats, hidden: Floats) -> None:
    first, stop = project_part(part, parts, linear, inputs, spare)
    for token in range(len(inputs)):
        add(hidden[token, first:stop], spare[token, first:stop])


def addresses_in(arrays: object) -> Iterator[int]:
    """Yields the addresses of the arrays in nested tuples, in order."""
    if isinstance(arrays, np.ndarray):
        yield arrays.ctypes.data
    elif isinstance(arrays, tuple):
        for part in arrays:
            yield from addresses_in(part)


def layout_of(arrays: object) -> object:
    """A value that is equal for nested tuples that differ only in their arrays' contents."""
    if isinstance(arrays, np.ndarray):
        return arrays.dtype, arrays.shape
    return tuple(map(layout_of, arrays)) if isinstance(arrays, tuple) else arrays


def _at_addresses(typing: Any, arrays: Any, addresses: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table = context.make_array(addresses)(context, builder, arguments[1]).data
        indices = itertools.count()

        def moved(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Array):
                array = context.make_array(kind)(context, builder, value)
                address = builder.load(builder.gep(table, [ir.IntType(64)(next(indices))]))
                array.data = builder.inttoptr(address, array.data.type)
                return array._getvalue()
            for index, part in enumerate(kind if isinstance(kind, types.BaseTuple) else ()):
                value = builder.insert_value(value, moved(part, builder.extract_value(value, index)), index)
            return value

        return impl_ret_borrowed(context, builder, arrays, moved(arrays, arguments[0]))

    return arrays(arrays, addresses), generate


# `at_addresses(arrays, addresses)` returns nested tuples like `arrays`, whose data lies at those `addresses_in`.
# It lets one call walk through all the layers, whose arrays differ only in where they lie.
at_addresses = intrinsic(_at_addresses)
