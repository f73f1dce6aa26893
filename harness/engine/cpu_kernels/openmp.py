"""Runs a kernel on torch's own OpenMP threads.

numba's parallel loops need the system's OpenMP, which comes with a compiler. Without it they fall back on a second
pool of threads, which made decoding four times slower.
"""

import ctypes
import sys
from typing import Any

import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from harness.engine.cpu_kernels.vectors import call_named

_INT = ir.IntType(32)


def _link() -> bool:
    """Finds the OpenMP that torch has loaded for the whole process."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    if sys.platform != "linux" or not all(hasattr(ctypes.CDLL(None), name) for name in names):
        return False
    for name in names:
        binding.add_symbol(name, ctypes.cast(getattr(ctypes.CDLL(None), name), ctypes.c_void_p).value)
    return True


HAS_TEAM = _link()
threads = torch.get_num_threads


def _together(typing: Any, work: Any, count: Any, arguments: Any) -> Any:
    call = work.get_call_type(typing, (types.intp, types.intp, *arguments), {})
    compiled = work.dispatcher.overloads[call.args]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [values[2], _INT(0)]))

        entry = ir.Function(
            builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), builder.module.get_unique_name("team")
        )
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        place = [
            inner.sext(call_named(inner, f"omp_get_{name}", _INT), cgutils.intp_t)
            for name in ("thread_num", "num_threads")
        ]
        given = cgutils.unpack_tuple(
            inner, inner.load(cgutils.gep_inbounds(inner, entry.args[0], 0, 0)), len(arguments)
        )
        status, _ = context.call_internal_no_propagate(inner, compiled.fndesc, call, [*place, *given])
        with inner.if_then(status.is_error, likely=False):
            inner.store(_INT(1), cgutils.gep_inbounds(inner, entry.args[0], 0, 1))
        inner.ret_void()

        pointers = (builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (entry, shared))
        call_named(builder, "GOMP_parallel", ir.VoidType(), *pointers, builder.trunc(values[1], _INT), _INT(0))
        failed = builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))
        with builder.if_then(builder.trunc(failed, ir.IntType(1)), likely=False):
            context.call_conv.return_user_exc(builder, MemoryError)  # a kernel raises nothing else

    return types.void(work, types.intp, arguments), generate


# `together(work, threads, arguments)` calls `work(part, parts, *arguments)` on each thread, and waits for them all.
together = intrinsic(_together)
