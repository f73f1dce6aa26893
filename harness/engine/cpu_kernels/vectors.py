"""The innermost loops, written as vector instructions, which numba would not find by itself."""

import math
import platform
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
# The floats in a register, and the rows of a tile that leave all of its sums in registers.
_TILES = {"+avx512f": (16, 4), "+avx": (8, 2)}
LANES, ROWS = next((tile for feature, tile in _TILES.items() if feature in _FEATURES), (4, 4))
READS_FLOAT16 = "+f16c" in _FEATURES or platform.machine() == "aarch64"
LINE = 32  # the 16-bit weights in a line of the processor's cache
BROADCAST_ROWS = 8 if LANES == 16 else 4  # the rows of a tile of outer products that is three vectors wide
_FLOAT = ir.FloatType()
_INT = ir.IntType(32)
_INDEX = ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, LANES)
ROUNDER = 1.5 * 2**23  # added to a small number, it leaves the nearest integer in the lowest bits
LN2_HIGH = 355 / 512  # its product with a small integer is exact
LN2_LOW = math.log(2) - LN2_HIGH
LOG2_E = math.log2(math.e)


def dots(rows: int, tokens: int) -> Any:
    """Builds a kernel that computes a tile of dot products.

    It sets `out[token + t, column + r]` to the product of `weights[row + r]` and `inputs[token + t]`. The arrays are
    contiguous. It prefetches the weights that lie `ahead` rows on.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, row, inputs, token, out, column, ahead = arguments
        kinds = signature.args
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
                for start, token_totals in zip(right, totals, strict=True):
                    values = _load(builder, builder.gep(start, [at]), types.float32, lanes)
                    for weight, total in zip(loaded, token_totals, strict=True):
                        _multiply_add(builder, total, weight, values)
            return [[builder.load(total) for total in token_totals] for token_totals in totals]

        results = ir.VectorType(_FLOAT, rows)
        starts = _row_starts(context, builder, kinds[4], out, token, tokens)
        places = [builder.bitcast(builder.gep(start, [column]), results.as_pointer()) for start in starts]
        for place, totals in zip(places, accumulate(_INDEX(0), whole, LANES), strict=True):
            builder.store(_sums(builder, totals), place, align=1)
        with builder.if_then(builder.icmp_signed("<", whole, width), likely=False):
            for place, totals in zip(places, accumulate(whole, width, 1), strict=True):
                rest = ir.Constant(results, None)
                for index, total in enumerate(totals):
                    rest = builder.insert_element(rest, builder.extract_element(total, _INT(0)), _INT(index))
                builder.store(builder.fadd(builder.load(place, align=1), rest), place, align=1)

    def tile(typing: Any, weights: Any, row: Any, inputs: Any, token: Any, out: Any, column: Any, ahead: Any) -> Any:
        return types.void(weights, types.intp, inputs, types.intp, out, types.intp, types.intp), generate

    return intrinsic(tile)


def spread_dots(rows: int, bytes_ahead: int) -> Any:
    """Builds a kernel for one token, which reads rows that lie `apart`, since a core fetches several streams faster.

    It sets `out[0, row + r * apart]` to the very sum that `dots` gives, where the width is a multiple of `LINE`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        weights, row, apart, inputs, out = arguments
        kind, _, _, inputs_kind, out_kind = signature.args
        numbers = [builder.add(row, builder.mul(apart, _INDEX(index))) for index in range(rows)]
        starts = [_row_starts(context, builder, kind, weights, number, 1)[0] for number in numbers]
        width = builder.extract_value(context.make_array(kind)(context, builder, weights).shape, 1)
        totals = [cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for _ in starts]
        with cgutils.for_range_slice(builder, _INDEX(0), width, _INDEX(LINE)) as (line, _):
            places = [builder.add(line, _INDEX(offset)) for offset in range(0, LINE, LANES)]
            values = [
                _load(builder, _data(context, builder, inputs_kind, inputs, at), types.float32, LANES) for at in places
            ]
            for start, total in zip(starts, totals, strict=True):
                for offset in range(0, LINE, 512 // kind.dtype.bitwidth):
                    ahead = _INDEX(offset + 8 * bytes_ahead // kind.dtype.bitwidth)
                    _prefetch(builder, builder.gep(start, [builder.add(line, ahead)]))
                for at, vector in zip(places, values, strict=True):
                    _multiply_add(builder, total, _load(builder, builder.gep(start, [at]), kind.dtype, LANES), vector)
        sums = _sums(builder, [builder.load(total) for total in totals])
        for index, number in enumerate(numbers):
            builder.store(builder.extract_element(sums, _INT(index)), _data(context, builder, out_kind, out, number))

    def tile(typing: Any, weights: Any, row: Any, apart: Any, inputs: Any, out: Any) -> Any:
        return types.void(weights, types.intp, types.intp, inputs, out), generate

    return intrinsic(tile)


def outer_products(rows: int, vectors: int, adds: bool) -> Any:
    """Builds a kernel that sets a tile of `out` to `left @ right` over `depth` terms, or `adds` that to it.

    Each matrix is a contiguous float32 array, then the offset of its corner, then the step between its rows. `left`
    also has the step between its columns, and `right` the distance at which it prefetches.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def matrix(index: int) -> list[Any]:
            array, *numbers = cgutils.unpack_tuple(builder, arguments[index])
            kinds = signature.args[index]
            offset, *steps = (context.cast(builder, *pair, types.intp) for pair in zip(numbers, kinds[1:], strict=True))
            return [_data(context, builder, kinds[0], array, offset), *steps]

        def at(start: Any, row: Any, step: Any, column: int = 0) -> Any:
            return builder.gep(start, [builder.add(builder.mul(row, step), _INDEX(column))])

        left, left_step, term_step = matrix(0)
        right, right_step, ahead = matrix(1)
        out, out_step = matrix(2)
        columns = range(0, vectors * LANES, LANES)
        places = [[at(out, _INDEX(row), out_step, column) for column in columns] for row in range(rows)]
        zero = ir.Constant(_VECTOR, None)
        starts = [
            [_load(builder, place, types.float32, LANES) if adds else zero for place in tile_row] for tile_row in places
        ]
        totals = [[cgutils.alloca_once_value(builder, start) for start in tile_row] for tile_row in starts]
        with cgutils.for_range(builder, arguments[3]) as loop:
            addresses = [at(right, loop.index, right_step, column) for column in columns]
            loaded = [_load(builder, address, types.float32, LANES) for address in addresses]
            for address in addresses if rows < BROADCAST_ROWS else ():  # a taller tile is not bound by the memory
                _prefetch(builder, builder.gep(address, [ahead]))
            for row, tile_row in enumerate(totals):
                address = at(at(left, _INDEX(row), left_step), loop.index, term_step)
                factor = _broadcast(builder, address, types.float32, LANES)
                for vector, total in zip(loaded, tile_row, strict=True):
                    _multiply_add(builder, total, factor, vector)
        for row_places, tile_row in zip(places, totals, strict=True):
            for place, total in zip(row_places, tile_row, strict=True):
                _store(builder, builder.load(total), place)

    def tile(typing: Any, left: Any, right: Any, out: Any, depth: Any) -> Any:
        return types.void(left, right, out, types.intp), generate

    return intrinsic(tile)


def running_softmax(vectors: int) -> Any:
    """Builds a kernel that turns the first `count` rows of `scores` into weights, with a query in each lane.

    `running` holds each lane's highest score and its sum of weights. That sum and the rows of `mixed` are scaled down
    where the highest score rises. All three arrays are so many vectors wide.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        scores, count, running, mixed = arguments
        kinds = signature.args

        def places(kind: Any, array: Any, row: Any) -> list[Any]:
            start = _row_starts(context, builder, kind, array, row, 1)[0]
            return [builder.gep(start, [_INDEX(index * LANES)]) for index in range(vectors)]

        def load(place: Any) -> Any:
            return _load(builder, place, types.float32, LANES)

        highest_places, sum_places = (places(kinds[2], running, _INDEX(row)) for row in range(2))
        before = list(map(load, highest_places))
        so_far = [cgutils.alloca_once_value(builder, vector) for vector in before]
        with cgutils.for_range(builder, count) as loop:
            for place, best in zip(places(kinds[0], scores, loop.index), so_far, strict=True):
                score = load(place)
                old = builder.load(best)
                builder.store(builder.select(builder.fcmp_ordered(">", score, old), score, old), best)
        highest = [builder.load(best) for best in so_far]
        scales = [_exp(builder, builder.fsub(old, new)) for old, new in zip(before, highest, strict=True)]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for _ in range(vectors)]
        with cgutils.for_range(builder, count) as loop:
            for place, top, total in zip(places(kinds[0], scores, loop.index), highest, sums, strict=True):
                weight = _exp(builder, builder.fsub(load(place), top))
                _store(builder, weight, place)
                builder.store(builder.fadd(builder.load(total), weight), total)
        for index, scale in enumerate(scales):
            _multiply_add(builder, sums[index], load(sum_places[index]), scale)
            _store(builder, builder.load(sums[index]), sum_places[index])
            _store(builder, highest[index], highest_places[index])
        channels = builder.extract_value(context.make_array(kinds[3])(context, builder, mixed).shape, 0)
        with cgutils.for_range(builder, channels) as loop:
            for place, scale in zip(places(kinds[3], mixed, loop.index), scales, strict=True):
                _store(builder, builder.fmul(load(place), scale), place)

    def block(typing: Any, scores: Any, count: Any, running: Any, mixed: Any) -> Any:
        return types.void(scores, types.intp, running, mixed), generate

    return intrinsic(block)


def unpack_codes(by_channel: bool) -> Any:
    """Builds a kernel that sets a row of `out` to `lowest + step * code`, from a row of `codes` and a row of `scales`.

    Each array is followed by its row's number. The scales are the lowest values and then the steps, in float16: one for
    each channel if `by_channel`, and otherwise one for each group. Narrower codes than `out` have 4 or 2 bits.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        matrices = list(zip(signature.args[::2], arguments[::2], arguments[1::2], strict=True))
        codes, lowest, out = (_row_starts(context, builder, *matrix, 1)[0] for matrix in matrices)
        shapes = (context.make_array(kind)(context, builder, array).shape for kind, array, _ in matrices)
        width, scale_count, dim = (builder.extract_value(shape, 1) for shape in shapes)
        apart = builder.lshr(scale_count, _INDEX(1))
        # A head with several groups of values has 32 channels in each.
        group_bits = builder.select(builder.icmp_signed("==", apart, _INDEX(1)), _INDEX(31), _INDEX(5))

        def write(numbers: Any, channel: Any) -> None:
            lanes = numbers.type.count
            read = _load if by_channel else _broadcast
            scale = builder.gep(lowest, [channel if by_channel else builder.lshr(channel, group_bits)])
            low, step = (read(builder, address, types.int16, lanes) for address in (scale, builder.gep(scale, [apart])))
            values = call_named(
                builder, f"llvm.fmuladd.v{lanes}f32", low.type, builder.sitofp(numbers, low.type), step, low
            )
            _store(builder, values, builder.gep(out, [channel]))

        def unpack(lanes: int) -> None:
            bits = ir.VectorType(_INT, lanes)
            packed = ir.VectorType(ir.IntType(8), lanes)
            with cgutils.for_range_slice(builder, _INDEX(0), width, _INDEX(lanes)) as (at, _):
                address = builder.bitcast(builder.gep(codes, [at]), packed.as_pointer())
                numbers = builder.zext(builder.load(address, align=1), bits)
                for size in (8, 4, 2):
                    with builder.if_then(builder.icmp_signed("==", builder.mul(width, _INDEX(8 // size)), dim)):
                        for part in range(8 // size):
                            shifted = builder.lshr(numbers, ir.Constant(bits, [part * size] * lanes))
                            channel = builder.add(at, builder.mul(width, _INDEX(part)))
                            write(builder.and_(shifted, ir.Constant(bits, [2**size - 1] * lanes)), channel)

        is_whole = builder.icmp_signed("==", builder.and_(width, _INDEX(LANES - 1)), _INDEX(0))
        with builder.if_else(is_whole, likely=True) as (by_vector, singly):
            with by_vector:
                unpack(LANES)
            with singly:
                unpack(1)

    def row(typing: Any, codes: Any, slot: Any, scales: Any, scale_row: Any, out: Any, out_row: Any) -> Any:
        return types.void(codes, types.intp, scales, types.intp, out, types.intp), generate

    return intrinsic(row)


def call_named(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _load(builder: Any, address: Any, dtype: Any, lanes: int) -> Any:
    """Loads a vector as float32. numba has no 16-bit floats, so uint16 stands for bfloat16, and int16 for float16."""
    half = ir.HalfType() if READS_FLOAT16 else ir.IntType(16)
    stored = {types.float32: _FLOAT, types.uint16: ir.IntType(16), types.int16: half}[dtype]
    values = builder.load(builder.bitcast(address, ir.VectorType(stored, lanes).as_pointer()), align=1)
    floats = ir.VectorType(_FLOAT, lanes)
    bits = ir.VectorType(_INT, lanes)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(values, bits), ir.Constant(bits, [16] * lanes)), floats)
    if dtype == types.float32:
        return values
    if READS_FLOAT16:
        return builder.fpext(values, floats)
    # For finite numbers: the sign and the digits move to their places, and a product corrects the exponent.
    moved = builder.shl(builder.sext(values, bits), ir.Constant(bits, [13] * lanes))
    moved = builder.and_(moved, ir.Constant(bits, [~0x70000000] * lanes))
    return builder.fmul(builder.bitcast(moved, floats), ir.Constant(floats, [2.0**112] * lanes))


def _store(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)


def _broadcast(builder: Any, address: Any, dtype: Any, lanes: int) -> Any:
    value = _load(builder, address, dtype, 1)
    return _pick(builder, value, value, [0] * lanes)


def _data(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _prefetch(builder: Any, address: Any) -> None:
    """Prefetches into L2, since L1 makes decoding a third slower. An address past an array is harmless."""
    address = builder.bitcast(address, cgutils.voidptr_t)
    call_named(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT(0), _INT(2), _INT(1))


def _multiply_add(builder: Any, total: Any, left: Any, right: Any) -> None:
    name = f"llvm.fmuladd.v{left.type.count}f32"
    builder.store(call_named(builder, name, left.type, left, right, builder.load(total)), total)


def _pick(builder: Any, left: Any, right: Any, indices: Sequence[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(_INT, len(indices)), list(indices)))


def _sums(builder: Any, vectors: list[Any]) -> Any:
    """Sums several vectors into a lane each, by folding them in half, several in one register."""
    width = LANES
    while width > 1:
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        total = vectors[0].type.count * min(2, len(vectors))
        width = width // 2
        low = [index for index in range(total) if index // width % 2 == 0]
        high = [index + width for index in low]
        vectors = [builder.fadd(_pick(builder, *pair, low), _pick(builder, *pair, high)) for pair in pairs]
    return vectors[0]


def _row_starts(context: Any, builder: Any, kind: Any, array: Any, first: Any, count: int) -> list[Any]:
    matrix = context.make_array(kind)(context, builder, array)
    width = builder.extract_value(matrix.shape, 1)
    return [builder.gep(matrix.data, [builder.mul(builder.add(first, _INDEX(row)), width)]) for row in range(count)]


def _exp(builder: Any, x: Any) -> Any:
    """`linear.exp` for a vector that is at most 0. Below -70 it is 0, since subnormal weights are slow."""
    bits = ir.VectorType(_INT, LANES)

    def every(number: float, kind: Any = _VECTOR) -> Any:
        return ir.Constant(kind, [number] * LANES)

    def fused(left: Any, right: Any, more: Any) -> Any:
        return call_named(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, left, right, more)

    rounded = fused(x, every(LOG2_E), every(ROUNDER))
    power = builder.fsub(rounded, every(ROUNDER))
    rest = fused(power, every(-LN2_LOW), fused(power, every(-LN2_HIGH), x))
    series = every(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = fused(series, rest, every(1 / math.factorial(order)))
    exponent = builder.shl(builder.add(builder.bitcast(rounded, bits), every(127, bits)), every(23, bits))
    result = builder.fmul(series, builder.bitcast(exponent, _VECTOR))
    return builder.select(builder.fcmp_ordered("<", x, every(-70.0)), every(0.0), result)


def _bitcast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(target))

    return intrinsic(lambda typing, value: (target(source), generate))


float_from_bits = _bitcast(types.int32, types.float32)
bits_of_float = _bitcast(types.float32, types.int32)
