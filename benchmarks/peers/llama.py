"""llama.cpp on the same weights in 16 bits, through llama-cpp-python."""

import itertools
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from scripts.gguf_file import write_gguf


def convert(name: str, folder: Path) -> list[Path]:
    """Writes a Llama checkpoint with a byte-level tokenizer as a GGUF file in each 16-bit type."""
    return [write_gguf(name, folder / f"{kind}.gguf", kind) for kind in ("F16", "BF16")]


@cache
def _load(file: Path, threads: int, flash: bool) -> Any:
    options: dict[str, Any] = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash}
    return llama_cpp.Llama(str(file), n_ctx=256, verbose=False, **options)


def _generate(model: Any, ids: Sequence[int], tokens: int) -> tuple[list[int], float]:
    model.reset()
    chosen: list[int] = []
    times = []
    for _ in range(tokens):
        model.eval(chosen[-1:] or ids)
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))
        chosen.append(int(logits.argmax()))
        times.append(time.perf_counter())
    return chosen, (times[-1] - times[0]) / (tokens - 1)


def fastest(files: Sequence[Path], threads: int, ids: Sequence[int], expected: Sequence[int]) -> tuple[Path, bool]:
    """Picks the file, and whether to use flash attention. Each must begin its answer with the `expected` tokens."""
    times: dict[tuple[Path, bool], list[float]] = {pair: [] for pair in itertools.product(files, (False, True))}
    for _, (file, flash) in itertools.product(range(5), times):
        chosen, seconds = _generate(_load(file, threads, flash), ids, 32)
        assert chosen[: len(expected)] == list(expected), f"{file.name} is not the same model"
        times[file, flash].append(seconds)
    return min(times, key=lambda pair: float(np.median(times[pair])))


def decode(file: Path, flash: bool, threads: int, ids: Sequence[int], tokens: int) -> float:
    return _generate(_load(file, threads, flash), ids, tokens)[1]


@cache
def _context(file: Path, threads: int, flash: bool, rows: int, tokens: int) -> tuple[Any, Any]:
    """The Python class holds a single sequence, so a batch goes through llama.cpp's own functions."""
    options = llama_cpp.llama_context_default_params()
    options.n_seq_max = rows
    options.n_ctx = options.n_batch = rows * tokens
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type = int(flash)
    context = llama_cpp.llama_init_from_model(_load(file, threads, flash).model, options)
    return context, llama_cpp.llama_batch_init(rows * tokens, 0, 1)


def prefill(file: Path, flash: bool, threads: int, ids: Sequence[int]) -> float:
    """Gives the seconds to the first token."""
    started, first_token = _answer_together(file, flash, threads, 1, ids, 1)
    return first_token - started


def batch_step(file: Path, flash: bool, threads: int, rows: int, ids: Sequence[int], tokens: int) -> float:
    """Gives the seconds for each step after the first token."""
    times = _answer_together(file, flash, threads, rows, ids, tokens)
    return (times[-1] - times[1]) / (tokens - 1)


def _answer_together(file: Path, flash: bool, threads: int, rows: int, ids: Sequence[int], tokens: int) -> list[float]:
    """Answers `rows` copies of a prompt greedily. It gives the time at the start, and after each token."""
    context, fed = _context(file, threads, flash, rows, len(ids) + tokens)
    vocabulary = _load(file, threads, flash).n_vocab()
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    streams = [list(ids) for _ in range(rows)]
    start = 0
    times = [time.perf_counter()]
    for stop in range(len(ids), len(ids) + tokens):
        fed.n_tokens = rows * (stop - start)
        for index, (row, position) in enumerate(itertools.product(range(rows), range(start, stop))):
            fed.token[index] = streams[row][position]
            fed.pos[index] = position
            fed.n_seq_id[index] = 1
            fed.seq_id[index][0] = row
            fed.logits[index] = position == stop - 1
        assert llama_cpp.llama_decode(context, fed) == 0
        for row, stream in enumerate(streams, start=1):
            logits = llama_cpp.llama_get_logits_ith(context, row * (stop - start) - 1)
            stream.append(int(np.ctypeslib.as_array(logits, (vocabulary,)).argmax()))
        start = stop
        times.append(time.perf_counter())
    return times
