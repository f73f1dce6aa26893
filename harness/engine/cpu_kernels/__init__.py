"""Float32 arithmetic for a CPU, compiled by numba on first use. numba brings its own LLVM, so it needs no compiler.

A token's result never depends on which others are in its batch: every sum is taken in one fixed order.
"""
