"""Benchmarks of single steps: each cache's beside the sink's, and prefill and batches beside llama.cpp."""

import itertools
from collections.abc import Iterator
from functools import partial

from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import BUDGET, SINKS, SMALL, Setting, has_llama_cpp, llama_cpp_name
from harness.cache import GROUP, H2O, RKV, TOVA, KeyDiff, Sink, SnapKV

_ROWS = 16
_PROMPT_TOKENS = 2048
_BATCH_CONTEXT = 128
_INTERVAL = 128
# After the first come as many steps as a quantised group has tokens, so that each row closes one.
_NEW_TOKENS = GROUP + 1
_CACHES = {
    "`sink`": Sink(budget=BUDGET, sinks=SINKS),
    "`h2o`": H2O(budget=BUDGET),
    "`tova`": TOVA(budget=BUDGET),
    "`snapkv`": SnapKV(budget=BUDGET),
    "4-bit `sink`": Sink(budget=BUDGET, sinks=SINKS, bits=4),
}


def caches(setting: Setting) -> Iterator[Result]:
    _, ids = setting.text_of(BUDGET + GROUP)
    for rows in (1, _ROWS):
        with Worker("ours") as ours:
            step = partial(ours.call, "step", SMALL)
            contenders = {name: partial(step, cache, rows, ids, _NEW_TOKENS) for name, cache in _CACHES.items()}
            interleaved(contenders, 1)
            figures = interleaved(contenders, setting.quick_rounds)
        sink = figures.pop("`sink`")
        work = f"A step of `sink` at batch {rows}, budget {BUDGET}"
        for name, seconds in figures.items():
            yield Result(work, name, "ms", sink, seconds, "at most 1.3")


def periodic(setting: Setting) -> Iterator[Result]:
    """The sink holds what the periodic caches hold on average: their budget, and half an interval."""
    for budget in (BUDGET, 4 * BUDGET):
        _, ids = setting.text_of(budget + _INTERVAL)
        sink = Sink(budget=budget + _INTERVAL // 2, sinks=SINKS)
        methods = {
            "periodic `keydiff`": KeyDiff(budget=budget, schedule="periodic", interval=_INTERVAL),
            "`rkv`": RKV(budget=budget, interval=_INTERVAL),
        }
        with Worker("ours") as ours:
            one_round = partial(ours.call, "steps_in_turn", SMALL, [sink, *methods.values()], _ROWS, ids, _INTERVAL)
            sink_s, *others = zip(*(one_round() for _ in range(setting.rounds)), strict=True)
        work = f"A step of `sink` at batch {_ROWS}, budget {sink.budget:,}"
        for name, seconds in zip(methods, others, strict=True):
            peer = f"{name}, budget {budget:,}, interval {_INTERVAL}"
            yield Result(work, peer, "ms", sink_s, seconds, "at most 1.15")


def prompt(setting: Setting) -> Iterator[Result]:
    if not has_llama_cpp():
        return
    _, ids = setting.text_of(_PROMPT_TOKENS)
    peer, our_s, peer_s = _beside_llama_cpp(setting, "prefill", ids)
    yield Result(f"A prompt of {_PROMPT_TOKENS:,} tokens", peer, "s", our_s, peer_s, "1.1")


def batch(setting: Setting) -> Iterator[Result]:
    if not has_llama_cpp():
        return
    _, ids = setting.text_of(_BATCH_CONTEXT)
    peer, our_s, peer_s = _beside_llama_cpp(setting, "batch_step", _ROWS, ids, _NEW_TOKENS)
    yield Result(f"A step at batch {_ROWS}, after {_BATCH_CONTEXT}", peer, "ms", our_s, peer_s, "1")


def _beside_llama_cpp(setting: Setting, function: str, *work: object) -> tuple[str, list[float], list[float]]:
    """Calls the function of that name on both sides. It gives llama.cpp's best setting, our seconds and its seconds."""
    with Worker("ours") as ours, Worker("peers.llama") as llama:
        our_call = partial(ours.call, function, SMALL, *work)
        peers = {
            llama_cpp_name(file, flash): partial(llama.call, function, file, flash, setting.threads, *work)
            for file, flash in itertools.product(llama.call("convert", SMALL, setting.scratch), (False, True))
        }
        trials = interleaved({"ours": our_call, **peers}, 2)
        best = min(peers, key=lambda name: min(trials[name]))
        figures = interleaved({"ours": our_call, best: peers[best]}, setting.rounds)
    return best, figures["ours"], figures[best]
