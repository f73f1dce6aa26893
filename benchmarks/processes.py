"""Benchmarks of whole processes, from the command line."""

import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

import harness
from benchmarks.contest import Result, interleaved
from benchmarks.setting import SMALL, Setting

_RUN = str(Path(__file__).parents[1] / "run.py")
_SCRIPT = str(Path(__file__).with_name("peers") / "sweep_script.py")
_NEW_TOKENS = 64
_CELLS = {"temperature": "0.4,0.7,1.0,1.3", "top_p": "0.9,0.95"}
_ONE_CELL = {"temperature": "0.7", "top_p": "0.9"}
_CONTEXT_TOKENS = 640
_METHODS = (
    "cache=full,sink,snapkv,keydiff,expected_attention,tova",
    "cache.ratio=0.25,0.5,0.75",
    "cache.schedule=before_question",
    "sampling.max_new_tokens=12",
)


class Ended(NamedTuple):
    seconds: float
    peak_bytes: int
    output: list[tuple[float, bytes]]  # each piece with the time at which it came


def _peak_bytes(pid: int) -> int:
    """Polls a process's memory until it ends, since the harness resets the peak that the system keeps."""
    peak = 0
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while True:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.002)
    return peak


def _python(arguments: Sequence[str], status: int = 0, watches_memory: bool = False, with_notes: bool = False) -> Ended:
    with tempfile.TemporaryFile() as errors, ThreadPoolExecutor(1) as watcher:
        started = time.perf_counter()
        notes = subprocess.STDOUT if with_notes else errors.fileno()
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=notes) as process:
            assert process.stdout is not None
            peak = watcher.submit(_peak_bytes, process.pid) if watches_memory else None
            pieces = iter(partial(os.read, process.stdout.fileno(), 1 << 16), b"")
            output = [(time.perf_counter() - started, piece) for piece in pieces]
        seconds = time.perf_counter() - started
        errors.seek(0)
        assert process.returncode == status, errors.read().decode()
    return Ended(seconds, peak.result() if peak else 0, output)


class _Sweep:
    def __init__(self, setting: Setting, prompts: int, cells: dict[str, str], seeds: int = 1) -> None:
        self._scratch = setting.scratch
        self._cells = cells
        self._prompts = setting.scratch / f"{prompts}.json"
        self._prompts.write_text(json.dumps([question[0] for question in setting.questions[:prompts]]))
        self._seeds = seeds
        self._tokens = seeds * prompts * _NEW_TOKENS * math.prod(len(values.split(",")) for values in cells.values())

    def arguments(self) -> list[str]:
        lengths = (f"sampling.{end}_new_tokens={_NEW_TOKENS}" for end in ("min", "max"))
        cells = (f"sampling.{key}={values}" for key, values in self._cells.items())
        return [
            _RUN,
            "-m",
            f"model.name={SMALL}",
            "model.device=cpu",
            f"prompts.path={self._prompts}",
            f"seed=range({self._seeds})",
            *lengths,
            *cells,
        ]

    def ours(self, *overrides: str, watches_memory: bool = False) -> Ended:
        self.out = tempfile.mkdtemp(dir=self._scratch)
        ended = _python([*self.arguments(), f"out={self.out}", *overrides], watches_memory=watches_memory)
        assert harness.load(self.out).turns["response_tokens"].sum() == self._tokens
        return ended

    def script(self, batch_size: int, watches_memory: bool = False) -> Ended:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        values = {"model": SMALL, "prompts": self._prompts, "tokens": _NEW_TOKENS, "batch_size": batch_size}
        values |= {"out": folder / "answers", "hydra.sweep.dir": folder, **self._cells}
        ended = _python(
            [_SCRIPT, "-m", *(f"{key}={value}" for key, value in values.items())], watches_memory=watches_memory
        )
        assert sum(json.loads(line)["tokens"] for line in (folder / "answers").read_text().splitlines()) == self._tokens
        return ended


def sweep(setting: Setting) -> Iterator[Result]:
    return _against_script(setting, 1, "a Hydra script, each prompt", "15")


def batched_sweep(setting: Setting) -> Iterator[Result]:
    return _against_script(setting, 16, "that script, padded batches of 16", "5")


def _against_script(setting: Setting, batch_size: int, peer: str, target: str) -> Iterator[Result]:
    one_seed = _Sweep(setting, 16, _CELLS)
    eight_seeds = _Sweep(setting, 16, _ONE_CELL, seeds=8)
    _Sweep(setting, 1, _ONE_CELL).ours()  # the first run on a machine compiles the kernels
    contenders = {
        "A sweep of 8 cells, each with its own seed": lambda: eight_seeds.ours().seconds,
        "peer": lambda: one_seed.script(batch_size).seconds,
        # Cells with one seed share their random draws. The peer's work is the same for both.
        "8 cells that share a seed": lambda: one_seed.ours().seconds,
    }
    figures = interleaved(contenders, setting.rounds, slow=["peer"])
    peer_s = figures.pop("peer")
    return (Result(work, peer, "s", our_s, peer_s, target) for work, our_s in figures.items())


def shared_batches(setting: Setting) -> Iterator[Result]:
    def seconds(batch_size: object) -> float:
        sweep = ["experiment=sampling_sweep", "sampling.max_new_tokens=24", f"runner.batch_size={batch_size}"]
        return _python([_RUN, *sweep, "model.device=cpu", f"out={tempfile.mkdtemp(dir=setting.scratch)}"]).seconds

    contenders = {f"`runner.batch_size={size}`": partial(seconds, size) for size in ("auto", 4, 1)}
    figures = interleaved(contenders, setting.rounds)
    shared = figures.pop("`runner.batch_size=auto`")
    return (Result("7 runs of 8 turns in shared batches", peer, "s", shared, apart) for peer, apart in figures.items())


def comparison_cost(setting: Setting) -> Iterator[Result]:
    text, _ = setting.text_of(4 * _CONTEXT_TOKENS)
    length = len(text) // 4
    records = [{"context": text[start * length :][:length], "question": "What is asked first?"} for start in range(4)]
    prompts = setting.scratch / "contexts.json"
    prompts.write_text(json.dumps(records))

    def seconds(is_whole: bool) -> float:
        out = tempfile.mkdtemp(dir=setting.scratch)
        extras = (f"runner.{key}={is_whole}" for key in ("compare", "report"))
        ended = _python([_RUN, "-m", *_METHODS, "model.device=cpu", f"prompts.path={prompts}", *extras, f"out={out}"])
        figures = harness.load(out).comparison[["kl", "decode_speed_ratio"]]
        assert figures.notna().sum().tolist() == [15 * is_whole] * 2
        return ended.seconds

    contenders = {"whole": partial(seconds, True), "bare": partial(seconds, False)}
    whole, bare = interleaved(contenders, setting.rounds).values()
    yield Result("16 caches on 4 contexts, compared and reported", "their answers alone", "s", whole, bare, "0.5")


def memory(setting: Setting) -> Iterator[Result]:
    small = _Sweep(setting, 1, _ONE_CELL)
    small.ours()
    contenders = {
        "ours": lambda: small.ours("runner.batch_size=1", watches_memory=True).peak_bytes,
        "script": lambda: small.script(1, watches_memory=True).peak_bytes,
    }
    our_bytes, script_bytes = interleaved(contenders, setting.rounds).values()
    yield Result("Peak memory at batch 1", "that script", "MB", our_bytes, script_bytes, "1")


def clock(setting: Setting) -> Iterator[Result]:
    """The outside clock runs from the first character of a streamed answer to its last."""
    small = _Sweep(setting, 1, _ONE_CELL)
    recorded = []
    outside = []
    for _ in range(setting.rounds):
        output = small.ours("runner.stream=true", "runner.report=false").output
        (turn,) = harness.load(small.out).turns.to_dict("records")
        answer = turn["response"].encode()
        times = [moment for moment, piece in output for _ in piece]
        start = b"".join(piece for _, piece in output).index(answer)
        outside.append((times[start + len(answer) - 1] - times[start]) / (_NEW_TOKENS - 1))
        recorded.append(1 / turn["decode_tokens_per_s"])
    yield Result("A token, as recorded", "a clock outside the process", "ms", recorded, outside, "0.95 to 1.05")


def speed_task(setting: Setting) -> Iterator[Result]:
    """The outside clock runs from the printing of a trial's name to the next progress line."""
    out = tempfile.mkdtemp(dir=setting.scratch)
    command = [_RUN, "experiment=speed", "model.device=cpu", "runner.verbose=true", f"out={out}"]
    output = _python(command, with_notes=True).output
    marks = [(moment, name) for moment, piece in output for name in re.findall(rb"Trial (\d+-\d+)|Repeat \d", piece)]
    by_trial = defaultdict(list)
    for (started, name), (ended, _) in itertools.pairwise(marks):
        if name:
            by_trial[name.decode()].append(ended - started)

    turns = harness.load(out).turns
    figures: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for name, outside in by_trial.items():
        trials = turns[turns["prompt_id"] == name].to_dict("records")
        if trials[0]["meta.repeat"] % 2:
            trials.reverse()
        for trial, seconds in zip(trials, outside, strict=False):  # nothing marks the end of the last
            work = f"A trial of `{trial['cache']}` at {trial['context_tokens']:,} tokens, as recorded"
            figures[work].append((trial["latency_s"], seconds))
    for work, pairs in figures.items():
        recorded, clocked = zip(*pairs, strict=True)
        yield Result(work, "a clock outside the process", "s", recorded, clocked, "0.95 to 1.05")


def start(setting: Setting) -> Iterator[Result]:
    small = _Sweep(setting, 1, _ONE_CELL)
    plan = [*_Sweep(setting, 16, _CELLS).arguments(), "--dry-run"]
    small.ours()
    contenders = {
        "peer": lambda: _python(["-c", "import torch; from transformers import LlamaForCausalLM"]).seconds,
        "`--help`": lambda: _python([_RUN, "--help"]).seconds,
        "A config error": lambda: _python([_RUN, "sampling.temperature=-1"], status=2).seconds,
        "`--dry-run`, to its plan": lambda: _python(plan).output[0][0],
        "`--dry-run`, to its first prompt and run ids": lambda: _python(plan).seconds,
        "`harness.load` and its summary": lambda: (
            _python(["-c", f"import harness; harness.load({small.out!r}).summary"]).seconds
        ),
    }
    figures = interleaved(contenders, setting.rounds)
    import_s = figures.pop("peer")
    for work, our_s in figures.items():
        yield Result(work, "importing torch and a model class", "s", our_s, import_s, "2")
