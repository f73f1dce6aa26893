"""Holds the default path to stock transformers, its kernel to torch's path, and its graphs to plain steps."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks.gpu_check.plan import Shape, Size
from benchmarks.gpu_check.random_model import RandomModel, load
from benchmarks.gpu_check.worker import Report
from harness.cache import GROUP, H2O, RKV, STRATEGIES, Full, Recompute, Retention, Sink, SnapKV, Strategy
from harness.cache.strategies.kvpress import KVPress
from harness.devices import release
from harness.engine.backends.base import Feed
from harness.engine.backends.graphs import DecodeGraphs
from harness.engine.backends.packed import PackedBackend
from harness.engine.sampling import Choice, Sampler, choose_tokens
from harness.records import PromptSpan

# Each error is the largest of any head or token, as a share of the expected vector's length.
_ATTENTION_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.05}
_LOGITS_TOLERANCE = {"float32": 1e-3, "bfloat16": 0.2}  # rounding builds up over 32 layers
_PADDED_ROWS = 9  # the fewest that a graph pads
_UNEVEN = "uneven heads"


def against_stock(report: Report, size: Size, shape: Shape, dtype: str) -> None:
    """Generates in a batch of unequal rows. Stock transformers then reads each row's tokens, alone and in one pass."""
    model = load(shape, dtype, size.device)
    _has_kernel(report, model)
    lengths = size.prompt_tokens
    rows = _PADDED_ROWS if _has_graphs(report, model) else len(lengths)
    prompts = [model.text(lengths[row % len(lengths)] + row, seed=row) for row in range(rows)]
    streams, logits = _generate(model, prompts, size.proof_steps)
    with model.as_stock(), torch.inference_mode():
        passes = (torch.tensor([stream[:-1]], device=model.device) for stream in streams)
        stock = torch.cat([model.module(ids, logits_to_keep=size.proof_steps).logits[0].float() for ids in passes])
    tolerance = _LOGITS_TOLERANCE[dtype]
    report("logits", _verdict({"logits": _error(logits, stock)}, tolerance))
    tokens = torch.tensor([token for stream in streams for token in stream[-size.proof_steps :]], device=model.device)
    # Rounding may decide a near tie, so a token is judged by how far its logit is below stock's best.
    gaps = (stock.amax(dim=1) - stock.gather(1, tokens[:, None])[:, 0]) / stock.std(dim=1)
    counts = {"tokens": len(tokens), "equal": int((gaps == 0).sum())}
    report("tokens", _verdict({"gap": float(gaps.max())}, 3 * tolerance) | counts)


def kernel_against_torch(report: Report, size: Size, dtype: str) -> None:
    model = load(size.proved, dtype, size.device)
    if not _has_kernel(report, model):
        return

    def compare(name: str, retention: Retention) -> dict[str, Any]:
        fed = size
        if retention.renumbers and retention.bits:
            # Each path rounds a moved key in its own way, which may tip a code. So no group of such keys may close.
            whole_groups = tuple(tokens + -tokens % GROUP for tokens in size.prompt_tokens)
            fed = replace(size, prompt_tokens=whole_groups, proof_steps=min(size.proof_steps, GROUP))
        with model.by_torch.without_graphs(), model.default.without_graphs():
            expected, actual = (_trace(model, side, retention, fed, name) for side in (model.by_torch, model.default))
        del expected["logits"]  # which the tap cuts off from attention
        return _compared(actual, expected, dtype)

    _for_each_cache(report, size, compare)


def graphs_against_plain_steps(report: Report, size: Size, dtype: str) -> None:
    model = load(size.proved, dtype, size.device)
    backend = model.default
    if not _has_graphs(report, model):
        return
    graphs = cast(DecodeGraphs, backend.graphs)

    def compare(name: str, retention: Retention) -> dict[str, Any]:
        with backend.without_graphs():
            expected = _trace(model, backend, retention, size, name)
        before = graphs.replays
        case = _compared(_trace(model, backend, retention, size, name), expected, dtype)
        if graphs.replays == before:
            case.update(status="failed", note="no step was replayed")
        return case | {"replays": graphs.replays - before}

    _for_each_cache(report, size, compare)


def _has_kernel(report: Report, model: RandomModel) -> bool:
    is_on = model.default.kernel == "triton"
    report("kernel at load", {"status": "passed"} if is_on else _refusal(model))
    return is_on


def _has_graphs(report: Report, model: RandomModel) -> bool:
    is_on = model.default.graphs is not None
    lacking = _refusal(model) if model.device.type == "cuda" else {"status": "skipped", "note": "they need a CUDA GPU"}
    report("graphs at load", {"status": "passed"} if is_on else lacking)
    return is_on


def _refusal(model: RandomModel) -> dict[str, Any]:
    return {"status": "failed", "note": " ".join(model.loaded.notes)}


def _for_each_cache(report: Report, size: Size, compare: Callable[[str, Retention], dict[str, Any]]) -> None:
    caches = _caches(size.budget)
    for name in caches:
        report(name, {"status": "left out"})
    for name, strategy in caches.items():
        report(name, compare(name, strategy.retention()))


def _caches(budget: int) -> dict[str, Strategy]:
    """Every strategy that keeps keys, and one of each way to keep them in 8, 4 and 2 bits."""
    ways: dict[str, Callable[..., Strategy]] = {
        "full": Full,
        "sink": partial(Sink, budget=budget),
        "h2o": partial(H2O, budget=budget),
        _UNEVEN: partial(SnapKV, budget=budget, allocation="global"),
    }
    kinds: list[Any] = [kind for kind in STRATEGIES.values() if kind not in (Full, Sink, H2O, Recompute, KVPress)]
    return {
        **{name: make() for name, make in ways.items()},
        **{f"{name}, {bits} bits": make(bits=bits) for name, make in ways.items() for bits in (8, 4, 2)},
        "rkv, compressing often": RKV(budget=budget, interval=2),
        **{kind.__name__.lower(): kind(budget=budget) for kind in kinds},
    }


def _generate(model: RandomModel, prompts: Sequence[list[int]], tokens: int) -> tuple[list[list[int]], Tensor]:
    """Returns each row's prompt and answer, and the logits [rows * tokens, vocabulary] of the answers."""
    seen: dict[int, list[Tensor]] = defaultdict(list)

    def choose(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice]:
        for sampler, row in zip(samplers, logits.clone(), strict=True):
            seen[id(sampler)].append(row)
        return choose_tokens(samplers, logits)

    engine = model.engine(model.default, choose)
    jobs = []
    for prompt in prompts:
        cache = model.default.new_cache(Retention())
        engine.catch_up(cache, prompt[:-1])  # so that all rows decode together, and `seen` has them in order
        jobs.append(model.greedy_job(cache, prompt, tokens))
        engine.submit(jobs[-1])
    for _ in range(tokens):
        engine.step()
    return [job.stream for job in jobs], torch.stack([row for rows in seen.values() for row in rows])


@torch.inference_mode()
def _trace(
    model: RandomModel, backend: PackedBackend, retention: Retention, size: Size, name: str
) -> dict[str, Tensor]:
    """Feeds rows of unequal length, and returns what their decode steps computed and what the caches then hold."""
    rows = []
    outputs = []
    logits = []
    with _attention_tapped(model, len(size.prompt_tokens)) as tapped:
        for seed, tokens in enumerate(size.prompt_tokens):
            cache = backend.new_cache(retention)
            cache.prompts = [PromptSpan(0, tokens)]
            text = model.text(tokens + size.proof_steps, seed)
            model.engine(backend).catch_up(cache, text[:tokens])
            rows.append((cache, text))
        for _ in range(size.proof_steps):
            logits += backend.forward([Feed(cache, text, cache.length + 1, 1) for cache, text in rows])
            outputs.append(tapped.clone())
    groups = [group for cache, _ in rows for group in cache.groups]
    if name.startswith(_UNEVEN) and not any(group.held.std(axis=1).any() for group in groups):
        raise RuntimeError(f"The case {name!r} left all heads equally many tokens, and so would prove nothing.")
    trace = {"attention": torch.stack(outputs).unflatten(-1, (model.shape.heads, -1)), "logits": torch.cat(logits)}
    for number, group in enumerate(groups):
        is_held = group.slot_positions() >= 0
        for statistic, values in group.pool.slots.read_metadata(group.pool.statistics, group.slots.ids).items():
            trace[f"{statistic} {number}"] = values * is_held
    return trace


@contextmanager
def _attention_tapped(model: RandomModel, rows: int) -> Iterator[Tensor]:
    """Copies each layer's attention into a buffer [layers, rows, hidden], as a graph can too, and passes zeros on.

    Two paths then meet the very same keys in every layer. Otherwise rounding could tip a quantised code or an eviction
    in the second layer, and hide a fault among large errors that are none.
    """
    release()  # a graph lives as long as its pool, and an earlier one would write to an earlier buffer
    shape = model.shape
    buffer = torch.zeros(shape.layers, rows, shape.hidden, device=model.device)

    def tap(layer: int, module: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (attention,) = inputs
        buffer[layer, : attention.shape[1]] = attention[0, :rows]
        return torch.zeros_like(attention)

    with ExitStack() as hooks:
        for number, layer in enumerate(model.module.model.layers):
            hooks.enter_context(layer.self_attn.o_proj.register_forward_pre_hook(partial(tap, number)))
        yield buffer


def _compared(actual: dict[str, Tensor], expected: dict[str, Tensor], dtype: str) -> dict[str, Any]:
    return _verdict({name: _error(actual[name], expected[name]) for name in expected}, _ATTENTION_TOLERANCE[dtype])


def _error(actual: Tensor, expected: Tensor) -> float:
    lengths = expected.float().norm(dim=-1).clamp(min=1e-20)
    return float(((actual.float() - expected.float()).norm(dim=-1) / lengths).max())


def _verdict(errors: dict[str, float], tolerance: float) -> dict[str, Any]:
    shown = {name: error if math.isfinite(error) else str(error) for name, error in errors.items()}  # JSON has no NaN
    case = {"status": "passed", "errors": shown, "tolerance": tolerance}
    for name, error in errors.items():
        if not error <= tolerance:
            return case | {"status": "failed", "note": f"the error of its {name} is {error:.2g}, above {tolerance:.2g}"}
    return case
