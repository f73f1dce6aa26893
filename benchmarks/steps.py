"""Benchmarks of single steps: each cache's beside the sink's, and prefill and batches beside llama.cpp."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import BUDGET, SINKS, SMALL, Setting, has_llama_cpp
from harness.cache import GROUP, H2O, TOVA, Sink, SnapKV

_ROWS = 16
_PROMPT_TOKENS = 2048
_BATCH_CONTEXT = 128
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
        yield from (Result(work, name, "ms", sink, own, "at most 1.3") for name, own in figures.items())


def prompt(setting: Setting) -> Iterator[Result]:
    _, ids = setting.text_of(_PROMPT_TOKENS)
    with Worker("ours") as ours:
        own = partial(ours.call, "prefill", SMALL, ids)
        for peer, figures in _beside_llama_cpp(setting, own, (1, ids, 1), 0):
            yield Result(f"A prompt of {_PROMPT_TOKENS:,} tokens", peer, "s", *figures, target="1.1")


def batch(setting: Setting) -> Iterator[Result]:
    _, ids = setting.text_of(_BATCH_CONTEXT)
    with Worker("ours") as ours:
        own = partial(ours.call, "first_step", SMALL, _ROWS, ids, _NEW_TOKENS)
        for peer, figures in _beside_llama_cpp(setting, own, (_ROWS, ids, _NEW_TOKENS), 1):
            yield Result(f"A step at batch {_ROWS}, after {_BATCH_CONTEXT}", peer, "ms", *figures, target="1")


def _beside_llama_cpp(
    setting: Setting, own: Callable[[], float], work: tuple[object, ...], which: int
) -> Iterator[tuple[str, tuple[list[float], list[float]]]]:
    """With its best 16-bit setting for that work. `which` picks the time to the first token, or that of a step."""
    if not has_llama_cpp():
        return
    with Worker("peers.llama") as llama:

        def theirs(*options: object) -> float:
            return float(llama.call("batch", *options, setting.threads, *work)[which])

        contenders = {
            f"llama.cpp, {file.stem}{', flash attention' if flash else ''}": partial(theirs, file, flash)
            for file, flash in itertools.product(llama.call("convert", SMALL, setting.scratch), (False, True))
        }
        trials = interleaved({"ours": own, **contenders}, 2)
        best = min(contenders, key=lambda name: min(trials[name]))
        figures = interleaved({"ours": own, best: contenders[best]}, setting.rounds)
    yield best, (figures["ours"], figures[best])
