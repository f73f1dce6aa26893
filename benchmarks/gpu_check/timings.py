"""Times decode steps of the harness and of generate(), in turns.

A context is read once. Every row then starts from a copy of its own, so that a long batch costs no long prefill.
"""

import copy
import statistics
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.contest import interleaved
from benchmarks.gpu_check.plan import PERIODIC, STOCK, Contender, Size
from benchmarks.gpu_check.random_model import RandomModel, load
from benchmarks.gpu_check.worker import Report
from benchmarks.peers.stock import Clock
from harness.cache import H2O, RKV, Full, KeyDiff, Retention, Sink, Strategy
from harness.cache.paged.page_tables import PagedCache
from harness.cache.paged.pool import PAGE
from harness.devices import free_bytes, is_out_of_memory, release
from harness.engine.backends.packed import PackedBackend
from harness.records import PromptSpan


def decoding(report: Report, size: Size, rows: int, tokens: int, contenders: Sequence[Contender]) -> None:
    """All contenders get the same rows: the most, up to `rows`, that fit beside one another."""
    model = load(size.timed, "bfloat16", size.device)
    copies = len({_holder(contender) for contender in contenders if contender.cache in ("full", STOCK)})
    row_bytes = model.loaded.token_bytes * tokens * max(1, copies)
    release()
    for fitting in range(min(rows, free_bytes(model.device) // row_bytes), 0, -1):
        try:
            cases = _contest(model, size, fitting, tokens, contenders)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cases = {}
        release()  # here, since the error's frames hold the caches
        for name, case in cases.items():
            low, middle, high = (1e3 * pick(case["step_s"]) for pick in (min, statistics.median, max))
            note = f"{middle:.2f} ms a step ({low:.2f} to {high:.2f})"
            if "attention" in case:
                note += f", by {case['attention']} in {'graphs' if case['cuda_graphs'] else 'plain steps'}"
            note += f", at the {fitting} rows that fit" if fitting < rows else ""
            report(name, {"status": "measured", "note": note, "rows": fitting, **case})
        if cases:
            return
    report("all", {"status": "skipped", "note": "not even one row fits in memory"})


def periodic(report: Report, size: Size, rows: int, tokens: int) -> None:
    """A round is one interval, so that it holds one compression of each row."""
    contenders = tuple(map(Contender, ("sink", *PERIODIC)))
    decoding(report, replace(size, round_steps=size.interval), rows, tokens, contenders)


def _contest(model: RandomModel, size: Size, rows: int, tokens: int, contenders: Sequence[Contender]) -> dict[str, Any]:
    text = model.text(tokens)
    ours = [contender for contender in contenders if contender.cache != STOCK]
    # A batch takes turns with graphs and without, and one more of each to warm up.
    coming = 2 * (1 + size.rounds) * size.round_steps + 1
    room = tokens + coming + (size.budget + PAGE if Contender("sink") in ours else 0)  # the sink shares full's pool
    reserved = [_reserve(_backend(model, kernel), rows, room) for kernel in {contender.kernel for contender in ours}]
    batches = {
        (name, kernel): _Batch(model, _backend(model, kernel), _retention(name, size), text, rows, coming)
        for name, kernel in dict.fromkeys(map(_holder, ours))
    }
    calls = {one.name: partial(batches[_holder(one)].step_s, size.round_steps, one.graphs) for one in ours}
    if Contender(STOCK) in contenders:
        calls[STOCK] = partial(_stock_step_s, model, _stock_prefill(model, text[:-1]), text, rows, size.round_steps)
    interleaved(calls, 1)
    facts = {contender.name: batches[_holder(contender)].facts(contender.graphs) for contender in ours}
    figures = interleaved(calls, size.rounds)
    del reserved
    return {name: facts.get(name, {}) | {"step_s": step_s} for name, step_s in figures.items()}


@torch.inference_mode()
def _reserve(backend: PackedBackend, rows: int, tokens: int) -> PagedCache:
    """Sizes the full cache's pools, for as long as the result lives. `reserving` stops well short of a full card."""
    holder = backend.new_cache(Retention())
    for group in holder.groups:
        for pool, pages in group.pool.pages_needed(group.held_after(tokens)).items():
            pool.reserve((rows * pages).tolist())
    return holder


class _Batch:
    """Rows that go on decoding from round to round, as a user's do."""

    @torch.inference_mode()
    def __init__(
        self, model: RandomModel, backend: PackedBackend, retention: Retention, text: list[int], rows: int, coming: int
    ) -> None:
        self._backend = backend
        self._engine = model.engine(backend)
        first = backend.new_cache(retention)
        first.prompts = [PromptSpan(0, len(text))]
        started = self._engine.clock()
        self._engine.catch_up(first, text[:-1])
        self._prefill_s = self._engine.clock() - started
        caches = [first]
        # Rows that shared their pages would read less memory than real ones. All at once, they would need a spare row.
        for _ in range(rows - 1):
            caches.append(first.fork())
            PagedCache.unshare(caches[-1:], 0)
        for cache in caches:
            self._engine.submit(model.greedy_job(cache, text, coming))
        self._caches = caches
        # A step reads only a few rows of the embeddings.
        self._weights_bytes = model.loaded.weights_bytes - model.module.get_input_embeddings().weight.nbytes

    def facts(self, graphs: bool) -> dict[str, Any]:
        return {
            "attention": self._backend.kernel,
            "cuda_graphs": graphs and self._backend.graphs is not None,
            "prefill_s": self._prefill_s,  # of one row
            "step_bytes": self._weights_bytes + sum(cache.bytes_at(cache.length) for cache in self._caches),
        }

    def step_s(self, steps: int, graphs: bool) -> float:
        with nullcontext() if graphs else self._backend.without_graphs():
            started = self._engine.clock()
            for _ in range(steps):
                self._engine.step()  # which waits for its tokens
            return (self._engine.clock() - started) / steps


@torch.inference_mode()
def _stock_prefill(model: RandomModel, text: list[int]) -> Any:
    with model.as_stock():
        return model.module(torch.tensor([text], device=model.device), use_cache=True, logits_to_keep=1).cache


@torch.inference_mode()
def _stock_step_s(model: RandomModel, start: Any, text: list[int], rows: int, steps: int) -> float:
    cache = copy.deepcopy(start)
    cache.batch_repeat_interleave(rows)
    inputs = torch.tensor([text] * rows, device=model.device)
    clock = Clock()
    options = {"do_sample": False, "max_new_tokens": steps + 1, "pad_token_id": 0}
    with model.as_stock():
        model.module.generate(inputs, attention_mask=torch.ones_like(inputs), cache=cache, streamer=clock, **options)
    assert cache.get_seq_length() == len(text) + steps, "generate() should go on from the cache"
    return (clock.times[-1] - clock.times[1]) / steps


def _holder(contender: Contender) -> tuple[str, bool]:
    """Equal for the contenders that step the same rows."""
    return contender.cache, contender.kernel


def _backend(model: RandomModel, kernel: bool) -> PackedBackend:
    return model.default if kernel else model.by_torch


def _retention(name: str, size: Size) -> Retention:
    budget = size.budget
    strategies: dict[str, Strategy] = {
        "full": Full(),
        "sink": Sink(budget=budget),
        "h2o": H2O(budget=budget, schedule="while_decoding"),  # as it runs on prompts
        "4 bits": Full(bits=4),
        "periodic keydiff": KeyDiff(budget=budget, schedule="periodic", interval=size.round_steps),
        "rkv": RKV(budget=budget, interval=size.round_steps),
    }
    return strategies[name].retention()
