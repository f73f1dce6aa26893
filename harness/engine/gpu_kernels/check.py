"""Holds the kernel to torch's attention on made-up keys, over several pages and splits and under each kind of cache.

A model's logits would hide a broken kernel in the rounding of 16 bits. On a GPU this also compiles every variant of
the programs, so that no timed step does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.cache import H2O, TOVA, Retention, Sink
from harness.cache.constants import UNBOUNDED
from harness.cache.layers import LayerGroup, LayerSpec
from harness.cache.paged.attention import AttentionKernel, EagerAttention, Visibility
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import PAGE, KVPool
from harness.engine.gpu_kernels.attention import Tiling, TritonAttention

# A query's error as a share of its output. A right kernel stays below a quarter of these.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_HEADS = 2
_SHORT_ROW = PAGE + 5
_FED_AT_ONCE = 1024
_Rows = Sequence[tuple[Retention, int]]  # each with its length


class _StoringOnly(EagerAttention):
    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        return queries


def first_fault(kernel: TritonAttention, layers: Sequence[LayerSpec]) -> str | None:
    """Describes the first case in which the kernel differs from torch, if there is one."""
    for case, error, tolerance in errors(kernel, layers):
        if not error <= tolerance:
            return f"it differs from torch's attention by {error:.2g} of the result, under {case}"
    return None


def errors(kernel: TritonAttention, layers: Sequence[LayerSpec]) -> Iterator[tuple[str, float, float]]:
    """Yields each case's name, the kernel's error and the error that is allowed."""
    for spec in dict.fromkeys(_small_layer(layer, kernel.tiling) for layer in layers):
        for case, rows in _cases(spec, kernel.tiling):
            yield case, _error(kernel, spec, rows), TOLERANCE[spec.states.dtype]


def _budget(tiling: Tiling) -> int:
    """It ends inside a page of the second split."""
    return tiling.split + 13


def _small_layer(spec: LayerSpec, tiling: Tiling) -> LayerSpec:
    """It runs the same programs, with a cap that the scores reach, and a window that ends among the sinks."""
    sinks = torch.linspace(0, 4, _HEADS * spec.group, dtype=torch.float32, device=spec.states.device)
    return replace(
        spec,
        states=replace(spec.states, heads=_HEADS),
        scale=spec.states.key_dim**-0.5,
        softcap=spec.softcap and 2.0,
        window=_budget(tiling) - 2 if spec.window < UNBOUNDED else UNBOUNDED,
        learned_sinks=None if spec.learned_sinks is None else sinks.view(_HEADS, -1),
    )


def _cases(spec: LayerSpec, tiling: Tiling) -> Iterator[tuple[str, _Rows]]:
    def ragged(retention: Retention, **changes: Any) -> _Rows:
        return [(replace(retention, **changes), length) for length in (budget + PAGE + 9, _SHORT_ROW)]

    budget = _budget(tiling)
    sink = replace(Sink(budget=budget, sinks=4).retention(), renumbers=spec.rotary is not None)
    h2o = H2O(budget=budget, schedule="every_token").retention()
    yield "cache=full", [(Retention(), tiling.split * tiling.joined + 7), (Retention(), _SHORT_ROW)]
    yield "cache=tova", ragged(TOVA(budget=budget, schedule="every_token").retention(), renumbers=False)
    for bits in (None, 8, 4, 2):
        if bits and (spec.states.key_dim * bits % 8 or spec.states.value_dim * bits % 8):
            continue
        in_bits = f" cache.bits={bits}" if bits else ""
        long_row, _ = ragged(sink, bits=bits)
        yield f"cache=sink{in_bits}", [long_row, (replace(sink, bits=bits, budget=PAGE // 2), _SHORT_ROW)]
        yield f"cache=h2o{in_bits}", ragged(h2o, bits=bits, renumbers=False, head_budgets=((budget, PAGE - 3),))


def _error(kernel: AttentionKernel, spec: LayerSpec, rows: _Rows) -> float:
    """Takes a step on either kernel, and compares the outputs and the statistics."""
    first, _ = rows[0]
    pool = KVPool(LayerGroup((0,), (spec,)), first.bits, first.statistics)
    caches = [PagedCache([pool], retention) for retention, _ in rows]
    for cache, (_, length) in zip(caches, rows, strict=True):
        while cache.length < length:
            stop = min(length, cache.length + _FED_AT_ONCE)
            _attend(ForwardPass({cache: stop}, _StoringOnly()), spec, seed=length + cache.length)
    ours, expected = (_step(each, spec, caches) for each in (kernel, EagerAttention()))
    shares = [(own - other).norm(dim=-1) / other.norm(dim=-1) for own, other in zip(ours, expected, strict=True)]
    return float(torch.cat([share.flatten() for share in shares]).max())


def _step(kernel: AttentionKernel, spec: LayerSpec, caches: Sequence[PagedCache]) -> list[Tensor]:
    forks = [cache.fork() for cache in caches]
    results = [_attend(ForwardPass({fork: fork.length + 1 for fork in forks}, kernel), spec, seed=0).float()]
    for fork in forks:
        (group,) = fork.groups
        statistics = group.pool.slots.read_metadata(group.pool.statistics, group.slots.ids)
        results += statistics.values()
    return results


def _attend(forward_pass: ForwardPass, spec: LayerSpec, seed: int) -> Tensor:
    states = spec.states
    random = torch.Generator().manual_seed(seed)
    shapes = ((spec.group, states.key_dim), (states.key_dim,), (states.value_dim,))
    drawn = (
        torch.randn(forward_pass.tokens, _HEADS, *shape, dtype=torch.float32, generator=random) for shape in shapes
    )
    return forward_pass.attend(0, *(tensor.to(states.device, states.dtype) for tensor in drawn))
