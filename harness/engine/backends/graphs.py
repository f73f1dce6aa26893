"""CUDA graphs of the decode step, which spare the host from issuing each of its operations."""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harness.cache.paged.batch import DecodePlan
from harness.cache.paged.pool import KVPool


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
        known = self._by_pool.get(plans[0].pool, {})
        graphs = {shape: graph for shape, graph in known.items() if graph.versions == versions}
        self._by_pool[plans[0].pool] = graphs
        shape = tuple(plan.shape for plan in plans)
        if shape in graphs:
            return self._replay(graphs[shape], inputs)
        # A capture computes nothing, and needs the step to have run once.
        with _refusing_waits():
            output = step()
        torch.cuda.synchronize(self._device)
        started = time.perf_counter()
        # The graphs share their working memory, and the place of their result.
        memory = next((other.graph.pool() for other in graphs.values()), None)
        roomy = (other.output[: len(output)] for other in graphs.values() if len(other.output) >= len(output))
        result = next(roomy, output)
        graphs[shape] = _Graph(self._capture(step, result, memory), inputs, result, versions)
        self.capture_s += time.perf_counter() - started
        self.captures += 1
        return output

    def _capture(self, step: Callable[[], Tensor], result: Tensor, memory: Any) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # The stream is entered here too, since a capture that fails does not leave it.
        with (
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),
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
