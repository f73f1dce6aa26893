"""The innermost loops, written as vector instructions, which numba would not find by itself."""

import platform
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# The floats in a register, and the rows of a tile that leave all of its sums in registers.
LANES, ROWS = (16, 4) if "+avx512f" in _FEATURES else (8, 2) if "+avx" in _FEATURES else (4, 4)
READS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() == "aarch64"
_SLOTS_AHEAD = 32
_FLOAT, _INT, _INDEX = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _load(builder: Any, address: Any, dtype: Any, lanes: int) -> Any:
    """As float32. numba has no 16-bit floats, so uint16 stands for bfloat16, and int16 for float16."""
    stored = {types.float32: _FLOAT, types.uint16: ir.IntType(16), types.int16: ir.HalfType()}[dtype]
    values = builder.load(builder.bitcast(address, ir.VectorType(stored, lanes).as_pointer()), align=1)
    floats, bits = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INT, lanes)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(values, bits), ir.Constant(bits, [16] * lanes)), floats)
    return builder.fpext(values, floats) if dtype == types.int16 else values


def _prefetch(builder: Any, address: Any) -> None:
    """Into the second cache; into the first, decoding was a third slower. An address past an array is harmless."""
    address = builder.bitcast(address, cgutils.voidptr_t)
    call_named(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> None:
    name = f"llvm.fmuladd.v{left.type.count}f32"
    builder.store(call_named(builder, name, left.type, left, right, builder.load(total)), total)


def _pick(builder: Any, left: Any, right: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(indices)), list(indices)))


def _sums(builder: Any, vectors: list[Any]) -> Any:
    """A lane for each vector's sum. Each is folded in half until one float is left, several in one register."""
    width = LANES
    while width > 1:
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        total, width = vectors[0].type.count * min(2, len(vectors)), width // 2
        low = [index for index in range(total) if index // width % 2 == 0]
        high = [index + width for index in low]
        vectors = [builder.fadd(_pick(builder, *pair, low), _pick(builder, *pair, high)) for pair in pairs]
    return vectors[0]


def _row_starts(context: Any, builder: Any, kind: Any, array: Any, first: Any, count: int) -> list[Any]:
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    return [builder.gep(matrix.data, [builder.mul(builder.add(first, _INDEX(row)), width)]) for row in range(count)]


def dots(rows: int, tokens: int) -> Any:
    """A kernel that sets `out[token + t, row + r]` to the product of `weights[row + r]` and `inputs[token + t]`.

    The arrays are contiguous. It asks the memory for the weights that lie `ahead` rows on.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (weights, row, inputs, token, out, ahead), kinds = arguments, signature.args
        left = _row_starts(context, builder, kinds[0], weights, row, rows)
        later = _row_starts(context, builder, kinds[0], weights, builder.add(row, ahead), 1)[0]
        right = _row_starts(context, builder, kinds[2], inputs, token, tokens)
        width = builder.extract_value(context.make_array(kinds[0])(context, builder, weights).shape, 1)
        whole = builder.and_(width, _INDEX(-LANES))

        def accumulate(start: Any, stop: Any, lanes: int) -> list[list[Any]]:
            zero = ir.Constant(ir.VectorType(_FLOAT, lanes), None)
            totals = [[cgutils.alloca_once_value(builder, zero) for _ in left] for _ in right]
            with cgutils.for_range_slice(builder, start, stop, _INDEX(lanes)) as (at, _):
                for line in range(0, rows * lanes, 512 // kinds[0].dtype.bitwidth) if lanes > 1 else ():
                    _prefetch(builder, builder.gep(later, [builder.add(builder.mul(at, _INDEX(rows)), _INDEX(line))]))
                loaded = [_load(builder, builder.gep(start, [at]), kinds[0].dtype, lanes) for start in left]
                for start, own in zip(right, totals, strict=True):
                    values = _load(builder, builder.gep(start, [at]), types.float32, lanes)
                    for weight, total in zip(loaded, own, strict=True):
                        _multiply_add(builder, total, weight, values)
            return [[builder.load(total) for total in own] for own in totals]

        results = ir.VectorType(_FLOAT, rows)
        starts = _row_starts(context, builder, kinds[4], out, token, tokens)
        places = [builder.bitcast(builder.gep(start, [row]), results.as_pointer()) for start in starts]
        for place, totals in zip(places, accumulate(_INDEX(0), whole, LANES), strict=True):
            builder.store(_sums(builder, totals), place, align=1)
        with builder.if_then(builder.icmp_signed("<", whole, width), likely=False):
            for place, totals in zip(places, accumulate(whole, width, 1), strict=True):
                rest = ir.Constant(results, None)
                for index, total in enumerate(totals):
                    rest = builder.insert_element(rest, builder.extract_element(total, _INT(0)), _INT(index))
                builder.store(builder.fadd(builder.load(place, align=1), rest), place, align=1)

    def tile(typing: Any, weights: Any, row: Any, inputs: Any, token: Any, out: Any, ahead: Any) -> Any:
        return types.void(weights, types.intp, inputs, types.intp, out, types.intp), generate

    return intrinsic(tile)


def weighted_sums(vectors: int) -> Any:
    """A kernel that sets so many vectors of `out[head]`, from `column` on, to `weights[head] @ values`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        (weights, head, values, column, out), kinds = arguments, signature.args
        own = _row_starts(context, builder, kinds[0], weights, head, 1)[0]
        count = builder.extract_value(context.make_array(kinds[2])(context, builder, values).shape, 0)
        offsets = [builder.add(column, _INDEX(index * LANES)) for index in range(vectors)]
        totals = [cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for _ in offsets]
        with cgutils.for_range(builder, count) as loop:
            weight = _load(builder, builder.gep(own, [loop.index]), types.float32, 1)
            weight = _pick(builder, weight, weight, [0] * LANES)
            start = _row_starts(context, builder, kinds[2], values, loop.index, 1)[0]
            later = _row_starts(context, builder, kinds[2], values, builder.add(loop.index, _INDEX(_SLOTS_AHEAD)), 1)[0]
            for offset, total in zip(offsets, totals, strict=True):
                _prefetch(builder, builder.gep(later, [offset]))
                _multiply_add(
                    builder, total, weight, _load(builder, builder.gep(start, [offset]), types.float32, LANES)
                )
        start = _row_starts(context, builder, kinds[4], out, head, 1)[0]
        for offset, total in zip(offsets, totals, strict=True):
            builder.store(
                builder.load(total), builder.bitcast(builder.gep(start, [offset]), _VECTOR.as_pointer()), align=1
            )

    def strip(typing: Any, weights: Any, head: Any, values: Any, column: Any, out: Any) -> Any:
        return types.void(weights, types.intp, values, types.intp, out), generate

    return intrinsic(strip)


def _conversion(source: Any, target: Any, convert: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return convert(builder, arguments[0], context.get_value_type(target))

    return intrinsic(lambda typing, value: (target(source), generate))


float_from_bits = _conversion(types.int32, types.float32, ir.IRBuilder.bitcast)
bits_of_float = _conversion(types.float32, types.int32, ir.IRBuilder.bitcast)
floats_at = _conversion(types.int64, types.CPointer(types.float32), ir.IRBuilder.inttoptr)
