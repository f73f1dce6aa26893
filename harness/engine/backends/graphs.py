"""CUDA graphs of the decode step, which spare the host from issuing each of its operations."""

import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from harness.cache.paged.batch import DecodePlan
from harness.cache.paged.device_table import PADDING_LINE
from harness.cache.paged.pool import KVPool
from harness.python_gc import collector_paused

Step = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]  # the logits, and then any others
    versions: Hashable  # of the pools whose addresses it holds
    pages: int  # that a layer may read, with which its working memory grows


class DecodeGraphs:
    """There is a graph for each shape of step. It is dropped when its pool moves or is freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # which need not be the current one
        self._stream = torch.cuda.Stream(device)
        self.capture_s = 0.0
        self.captures = 0
        self.replays = 0
        self._by_pool: WeakKeyDictionary[KVPool, dict[Hashable, _Graph]] = WeakKeyDictionary()

    def run(self, step: Step, tokens: Tensor, plans: Sequence[DecodePlan], variant: Hashable) -> Sequence[Tensor]:
        """Replays the step's graph, after capturing it if it is new. The next call may overwrite the result.

        `step` may depend only on `tokens`, on the plans' tensors and shapes, on the pools and on `variant`.
        """
        inputs = [tokens, *(tensor for plan in plans for tensor in plan.tensors())]
        shape = (variant, *(plan.shape for plan in plans))
        graph = self._by_pool.get(plans[0].pool, {}).get(shape)
        if graph is None or graph.versions != _versions(plans):
            del graph  # so that its memory can go before the next capture
            torch.cuda.synchronize(self._device)
            started = time.perf_counter()
            graph = self._add(step, inputs, plans, shape)
            torch.cuda.synchronize(self._device)
            self.capture_s += time.perf_counter() - started
            self.captures += 1
        self._replay(graph, inputs)
        self.replays += 1
        return graph.outputs

    def _add(self, step: Step, inputs: Sequence[Tensor], plans: Sequence[DecodePlan], shape: Hashable) -> _Graph:
        pages = max(len(plan.positions) * max(plan.addresses.widths) for plan in plans)
        # The graphs' memory never shrinks, and would keep each narrower step's blocks beside the widest's.
        if all(other.pages < pages for other in self._graphs()):
            self._by_pool.clear()
        versions = _versions(plans)
        known = self._by_pool.get(plans[0].pool, {})
        current = {key: other for key, other in known.items() if other.versions == versions}
        # The step must run once before its capture, and a graph's first replay is slow.
        with _on_the_padding_line(plans):
            with _refusing_waits():
                logits, *others = step()
            places = (other.outputs[0] for other in current.values())
            roomy = (place[: len(logits)] for place in places if len(place) >= len(logits))
            outputs = [next(roomy, logits), *others]  # the graphs of a pool share the place of their logits
            graph = _Graph(self._capture(step, outputs), inputs, outputs, versions, pages)
            self._replay(graph, inputs)
        self._by_pool[plans[0].pool] = current | {shape: graph}
        return graph

    def _graphs(self) -> list[_Graph]:
        return [graph for graphs in self._by_pool.values() for graph in graphs.values()]

    def _capture(self, step: Step, outputs: Sequence[Tensor]) -> torch.cuda.CUDAGraph:
        # All graphs share their working memory. cuBLAS's workspace lies in it, and must outlive any one of them.
        sibling = next((other.graph for other in self._graphs()), None)
        memory = sibling.pool() if sibling else None
        graph = torch.cuda.CUDAGraph()
        with (
            collector_paused(),  # a collection could free another graph, which would break this capture
            torch.cuda.device(self._device),
            torch.cuda.stream(self._stream),  # a capture that fails does not leave its stream
            torch.cuda.graph(graph, pool=memory, stream=self._stream, capture_error_mode="thread_local"),
        ):
            for output, result in zip(outputs, step(), strict=True):
                output.copy_(result)
        return graph

    def _replay(self, graph: _Graph, inputs: Sequence[Tensor]) -> None:
        for fixed, fresh in zip(graph.inputs, inputs, strict=True):
            fixed.copy_(fresh)
        with torch.cuda.device(self._device):
            graph.graph.replay()


def _versions(plans: Sequence[DecodePlan]) -> Hashable:
    return tuple(plan.pool.version for plan in plans)


@contextmanager
def _on_the_padding_line(plans: Sequence[DecodePlan]) -> Iterator[None]:
    """A step then adds to no token's statistics, and the real step writes over all else that it stores."""
    with ExitStack() as restore:
        for lines in (plan.addresses.lines for plan in plans if plan.addresses.lines is not None):
            restore.callback(lines.copy_, lines.clone())
            lines.fill_(PADDING_LINE)
        yield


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
