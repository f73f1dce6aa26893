"""CUDA graphs of the decode step, which spare the host from issuing each of its operations."""

import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harness.cache.paged.decode import DecodePlan
from harness.cache.paged.pool import KVPool


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor
    versions: tuple[int, ...]  # of the pools whose addresses it holds


class DecodeGraphs:
    """One graph for each shape of step. A graph is dropped when its pool moves or is freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # which need not be the current one
        self._stream = torch.cuda.Stream(device)
        self.capture_s = 0.0
        self.replays = 0
        self._by_pool: WeakKeyDictionary[KVPool, dict[Hashable, _Graph]] = WeakKeyDictionary()

    def run(self, step: Callable[[], Tensor], tokens: Tensor, plans: Sequence[DecodePlan]) -> Tensor:
        """Replays the step's graph, or captures one.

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
        output = step()
        torch.cuda.synchronize(self._device)
        started = time.perf_counter()
        graph = torch.cuda.CUDAGraph()
        memory = next((other.graph.pool() for other in graphs.values()), None)
        with torch.cuda.device(self._device), torch.cuda.graph(graph, pool=memory, stream=self._stream):
            graphs_output = step()
        graphs[shape] = _Graph(graph, inputs, graphs_output, versions)
        self.capture_s += time.perf_counter() - started
        return output

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> Tensor:
        for fixed, fresh in zip(graph.inputs, inputs, strict=True):
            fixed.copy_(fresh)
        with torch.cuda.device(self._device):
            graph.graph.replay()
        self.replays += 1
        return graph.output.clone()  # the graphs share their working memory
