"""Lets one kernel call walk through all of a model's layers, whose arrays differ only in where they lie."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic


def addresses_in(arrays: object) -> Iterator[int]:
    """Gives the addresses of the arrays in nested tuples, in order."""
    if isinstance(arrays, np.ndarray):
        yield arrays.ctypes.data
    elif isinstance(arrays, tuple):
        for part in arrays:
            yield from addresses_in(part)


def layout_of(arrays: object) -> object:
    """Gives a value that is equal for nested tuples that differ only in their arrays' contents."""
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


# `at_addresses(arrays, addresses)` gives nested tuples like `arrays`, whose data lies at those `addresses_in`.
at_addresses = intrinsic(_at_addresses)
