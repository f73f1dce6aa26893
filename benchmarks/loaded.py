"""Benchmarks of a model that is already loaded."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import BUDGET, LARGER, SINKS, SMALL, Setting, has_llama_cpp

_CONTEXT = 128
_NEW_TOKENS = 64


def decode(setting: Setting, name: str = SMALL) -> Iterator[Result]:
    (text, ids) = setting.text_of(_CONTEXT)
    work = f"A token at batch 1, {name.split('-')[1]}"
    with Worker("ours") as ours, Worker("peers.stock") as stock, Worker("peers.llama") as llama:
        contenders = {
            "ours": partial(ours.call, "decode", name, text, _NEW_TOKENS),
            "`generate()`": partial(stock.call, "decode", name, ids, _NEW_TOKENS),
            "summing as many bytes as the weights": partial(ours.call, "read_weights", name, _NEW_TOKENS),
        }
        targets = {"`generate()`": "2.5"}
        if has_llama_cpp():
            files = llama.call("convert", name, setting.scratch)
            expected = stock.call("greedy", name, ids, 4)
            file, flash = llama.call("fastest", files, setting.threads, ids, expected)
            peer = f"llama.cpp, {file.stem}" + ", flash attention" * flash
            contenders[peer] = partial(llama.call, "decode", file, flash, setting.threads, ids, _NEW_TOKENS)
            targets[peer] = "0.6"
        interleaved(contenders, 1)
        figures = interleaved(contenders, setting.quick_rounds)
    own = figures.pop("ours")
    yield from (Result(work, peer, "ms", own, theirs, targets.get(peer, "")) for peer, theirs in figures.items())


def decode_larger(setting: Setting) -> Iterator[Result]:
    return decode(setting, LARGER)


def conversation(setting: Setting) -> Iterator[Result]:
    arguments = ("converse", SMALL, setting.turns[:20], 32)
    with Worker("ours") as ours, Worker("peers.stock") as stock:
        contenders = {"ours": partial(ours.call, *arguments, BUDGET), "stock": partial(stock.call, *arguments)}
        own, theirs = interleaved(contenders, setting.rounds, slow=["stock"]).values()
    yield Result("20 turns through a sink cache", "`generate()` on the whole history", "s", own, theirs, "5")


def scoring(setting: Setting) -> Iterator[Result]:
    _, ids = setting.text_of(2000)
    arguments = ("score", SMALL, ids, BUDGET, SINKS)
    with Worker("ours") as ours, Worker("peers.stock") as stock:
        contenders = {"ours": partial(ours.call, *arguments), "stock": partial(stock.call, *arguments)}
        contenders["masked"] = partial(stock.call, "score_at_once", *arguments[1:])
        for side in (ours, stock):  # a warm-up, long enough to evict
            side.call("score", SMALL, ids[:48], 16, SINKS)
        own, singly, at_once = interleaved(contenders, setting.rounds, slow=["stock"]).values()
    yield Result("Scoring 2,000 tokens", "a forward pass for each token", "s", own, singly, "20")
    yield Result("Scoring 2,000 tokens", "one masked pass, with no renumbering", "s", own, at_once)


def long_stream(setting: Setting) -> Iterator[Result]:
    with Worker("ours") as ours:
        contenders = {
            str(start): partial(ours.call, "decode_after", SMALL, BUDGET, setting.text_of(start)[0], 32)
            for start in (20_000, 1_000)
        }
        late, early = interleaved(contenders, setting.quick_rounds).values()
    yield Result("A token from 20,000 on", "ourselves from 1,000 on", "ms", late, early, "0.9 to 1.1")
