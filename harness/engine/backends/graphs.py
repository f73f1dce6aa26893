"""CUDA graphs of the decode step, which spare the host from issuing each of its operations."""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harness.cache.paged.batch import DecodePlan
from harness.cache.paged.pool import KVPool
from harness.python_gc import collector_paused


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor
    versions: Hashable  # of the pools whose addresses it holds


class DecodeGraphs:
    """There is a graph for each shape of step. It is dropped when its pool moves or is freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # which need not be the current one
        self._stream = torch.cuda.Stream(device)
        self.capture_s = 0.0
        self.captures = 0
        self.replays = 0
        self._by_pool: WeakKeyDictionary[KVPool, dict[Hashable, _Graph]] = WeakKeyDictionary()

    def run(self, step: Callable[[], Tensor], tokens: Tensor, plans: Sequence[DecodePlan]) -> Tensor:
        """Replays the step's graph, or captures one. The next call may overwrite the result.

        `step` may depend only on `tokens`, on the plans' tensors and shapes, and on the pools.
        """
        inputs = [tokens, *(tensor for plan in plans for tensor in plan.tensors())]
        versions = tuple(plan.pool.version for plan in plans)
        shape = tuple(plan.shape for plan in plans)
        known = self._by_pool.get(plans[0].pool, {})
        if shape in known and known[shape].versions == versions:
            return self._replay(known[shape], inputs)
        current = {key: graph for key, graph in known.items() if graph.versions == versions}
        # A capture computes nothing, and needs the step to have run once.
        with _refusing_waits():
            output = step()
        torch.cuda.synchronize(self._device)
        started = time.perf_counter()
        roomy = (other.output[: len(output)] for other in current.values() if len(other.output) >= len(output))
        result = next(roomy, output)  # the graphs of a pool share the place of their result
        self._by_pool[plans[0].pool] = current | {shape: _Graph(self._capture(step, result), inputs, result, versions)}
        self.capture_s += time.perf_counter() - started
        self.captures += 1
        return output

    def _capture(self, step: Callable[[], Tensor], result: Tensor) -> torch.cuda.CUDAGraph:
        # All graphs share their working memory. cuBLAS's workspace lies in it, and must outlive any one of them.
        sibling = next((other.graph for graphs in self._by_pool.values() for other in graphs.values()), None)
        memory = sibling.pool() if sibling else None
        graph = torch.cuda.CUDAGraph()
        with (
            collector_paused(),  # a collection could free another graph, which would break this capture
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),  # a capture that fails does not leave its stream
            torch.cuda.graph(graph, pool=memory, stream=self._stream, capture_error_mode="thread_local"),
        ):
            result.copy_(step())
        return graph

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> Tensor:
        for fixed, fresh in zip(graph.inputs, inputs, strict=True):
            fixed.copy_(fresh)
        with torch.cuda.device(self._device):
            graph.graph.replay()
        self.replays += 1
        return graph.output


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A wait for the device would break a capture, which can leave CUDA unusable. Here it only raises an error."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
