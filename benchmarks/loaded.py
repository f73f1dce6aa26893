"""Benchmarks of a model that is already loaded."""

from collections.abc import Iterator
from functools import partial

from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import BUDGET, LARGER, SINKS, SMALL, Setting, has_llama_cpp, llama_cpp_name

_CONTEXT = 128
_NEW_TOKENS = 64


def decode(setting: Setting, name: str = SMALL) -> Iterator[Result]:
    text, ids = setting.text_of(_CONTEXT)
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
            peer = llama_cpp_name(file, flash)
            contenders[peer] = partial(llama.call, "decode", file, flash, setting.threads, ids, _NEW_TOKENS)
            targets[peer] = "1.1"
        interleaved(contenders, 1)
        figures = interleaved(contenders, setting.quick_rounds)
    our_figures = figures.pop("ours")
    for peer, peer_figures in figures.items():
        yield Result(work, peer, "ms", our_figures, peer_figures, targets.get(peer, ""))


def decode_larger(setting: Setting) -> Iterator[Result]:
    return decode(setting, LARGER)


def conversation(setting: Setting) -> Iterator[Result]:
    arguments = ("converse", SMALL, setting.turns[:20], 32)
    with Worker("ours") as ours, Worker("peers.stock") as stock:
        contenders = {"ours": partial(ours.call, *arguments, BUDGET), "stock": partial(stock.call, *arguments)}
        our_s, stock_s = interleaved(contenders, setting.rounds, slow=["stock"]).values()
    yield Result("20 turns through a sink cache", "`generate()` on the whole history", "s", our_s, stock_s, "5")


def scoring(setting: Setting) -> Iterator[Result]:
    _, ids = setting.text_of(2000)
    arguments = ("score", SMALL, ids, BUDGET, SINKS)
    with Worker("ours") as ours, Worker("peers.stock") as stock:
        contenders = {"ours": partial(ours.call, *arguments), "stock": partial(stock.call, *arguments)}
        contenders["masked"] = partial(stock.call, "score_at_once", *arguments[1:])
        for side in (ours, stock):  # a warm-up, long enough to evict
            side.call("score", SMALL, ids[:48], 16, SINKS)
        our_s, singly_s, at_once_s = interleaved(contenders, setting.rounds, slow=["stock"]).values()
    yield Result("Scoring 2,000 tokens", "a forward pass for each token", "s", our_s, singly_s, "20")
    yield Result("Scoring 2,000 tokens", "one masked pass, with no renumbering", "s", our_s, at_once_s)


def long_stream(setting: Setting) -> Iterator[Result]:
    with Worker("ours") as ours:
        contenders = {
            str(start): partial(ours.call, "decode_after", SMALL, BUDGET, setting.text_of(start)[0], 32)
            for start in (20_000, 1_000)
        }
        late, early = interleaved(contenders, setting.quick_rounds).values()
    yield Result("A token from 20,000 on", "ourselves from 1,000 on", "ms", late, early, "0.9 to 1.1")
