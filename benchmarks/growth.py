"""How the harness's own work grows with a conversation, and with a folder."""

import contextlib
import io
import json
import statistics
import time
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import harness
from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import Setting
from harness.cli import main
from harness.records import TurnRecord
from harness.runner import recorder
from harness.store.journal import append_turn

# With a tiny model, the harness's own work is most of the time.
_MODEL = Path(__file__).parents[1] / "tests" / "formats" / "1" / "model"
_RUNS = 500
_TURNS_A_RUN = 200
_TOKENS_A_TURN = 64
_EARLY_TURN = 200
_LATE_TURN = 2000
_TIMED_TURNS = 50
_TALK = {"model.name": str(_MODEL), "model.device": "cpu", "cache": "sink", "cache.budget": 64}
_TALK |= {"sampling.min_new_tokens": 4, "sampling.max_new_tokens": 4}
_MESSAGE = "Please go on."


def turn_cost(setting: Setting) -> Iterator[Result]:
    """A late turn of one conversation against an early one. Under a sink cache, the model's work is the same."""
    with Worker("growth") as worker:
        for name, function in (("a run", "turn_ends_in_run"), ("a chat", "turn_ends_in_chat")):
            rounds = [worker.call(function) for _ in range(setting.rounds)]
            early = [_turn_seconds(ends, _EARLY_TURN) for ends in rounds]
            late = [_turn_seconds(ends, _LATE_TURN) for ends in rounds]
            yield Result(f"Turn {_LATE_TURN:,} of {name}", f"turn {_EARLY_TURN}", "ms", late, early, "0.5")


def _turn_seconds(ends: list[float], turn: int) -> float:
    return statistics.median(end - start for start, end in pairwise(ends[turn - _TIMED_TURNS : turn]))


def turn_ends_in_run() -> list[float]:
    """A turn's own latency leaves out the work between steps, so the journal is watched."""
    ends = []

    def timed_append(run: Path, turn: TurnRecord) -> None:
        append_turn(run, turn)
        ends.append(time.perf_counter())

    with TemporaryDirectory() as folder, patch.object(recorder, "append_turn", timed_append):
        prompts = Path(folder) / "talk.jsonl"
        prompts.write_text(json.dumps({"turns": [_MESSAGE] * _LATE_TURN}))
        settings = _TALK | {"prompts.path": prompts, "out": f"{folder}/out", "runner.report": "false"}
        make([f"{key}={value}" for key, value in settings.items()])
    return ends


def turn_ends_in_chat() -> list[float]:
    ends = []
    with contextlib.redirect_stderr(io.StringIO()):
        session = harness.ChatModel(_TALK).session()
        for _ in range(_LATE_TURN):
            session.chat(_MESSAGE)
            ends.append(time.perf_counter())
    return ends


def growth(setting: Setting) -> Iterator[Result]:
    prompts = setting.scratch / "sums.json"
    prompts.write_text(json.dumps([{"prompt": f"{n} + {n}?", "reference": 2 * n} for n in range(_TURNS_A_RUN)]))
    with Worker("growth") as worker:
        worker.call("seconds", "Running", prompts, 4)
        for step in ("Planning", "Running", "Resuming", "Loading", "Reporting"):
            timed = partial(worker.call, "seconds", step, prompts)
            contenders = {"whole": partial(timed, _RUNS), "tenth": partial(timed, _RUNS // 10)}
            whole, tenth = interleaved(contenders, 1 if step == "Running" else setting.rounds).values()
            work = f"{step} {_RUNS} runs of {_RUNS * _TURNS_A_RUN:,} turns"
            yield Result(work, "ten times a tenth of them", "s", whole, [10 * part for part in tenth], "1")


def seconds(step: str, prompts: Path, runs: int) -> float:
    """Half of the runs have a sink cache, and each of those is compared with a full one."""
    out = prompts.with_name(f"growth{runs}")
    sweep = ["-m", f"model.name={_MODEL}", "model.device=cpu", f"prompts.path={prompts}", f"out={out}"]
    sweep += ["cache=full,sink", "cache.budget=16", f"sampling.top_k=range(2,{2 + runs // 2})"]
    sweep += ["sampling.temperature=1", "sampling.max_new_tokens=4", "runner.report=false"]
    command = {"Planning": [*sweep, "--dry-run"], "Reporting": ["report", str(out)]}.get(step, sweep)
    if step == "Resuming":
        journal = min(out.glob("runs/*/journal.jsonl"))
        journal.write_bytes(journal.read_bytes()[:-10])  # as a kill would leave its last turn
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
        if step == "Loading":
            results = harness.load(out)
            assert len(results.turns) == results.summary["turns"].sum() == runs * _TURNS_A_RUN
        else:
            assert main(command) == 0, errors.getvalue()
    return time.perf_counter() - started


def large_folders(setting: Setting) -> Iterator[Result]:
    """The memory of reporting a million tokens, and the time of loading many samples of each prompt."""
    prompts = setting.scratch / "questions.json"
    prompts.write_text(json.dumps(setting.turns))
    base = [f"model.name={_MODEL}", "model.device=cpu", f"prompts.path={prompts}", "sampling=nucleus"]
    base += [f"sampling.{key}={_TOKENS_A_TURN}" for key in ("min_new_tokens", "max_new_tokens")]
    base += ["runner.report=false", "runner.on_overflow=continue"]
    tokens = setting.scratch / "tokens"
    samples = setting.scratch / "samples"
    with Worker("growth") as worker:
        worker.call("make", [*base, "cache=full,sink", "cache.budget=32", "seed=range(50)", f"out={tokens}"])
        worker.call("make", [*base, "prompts.limit=16", "sampling.samples=256", f"out={samples}"])
        loading = {step: partial(worker.call, step, samples) for step in ("load_seconds", "parse_seconds")}
        ours, parsing = interleaved(loading, setting.rounds).values()
    yield Result("Loading 256 samples of 16 prompts", "parsing the journal by `json`", "s", ours, parsing, "0.1")

    peaks = {folder.name: partial(_peak_of_new_process, folder) for folder in (tokens, samples)}
    large, small = interleaved(peaks, setting.rounds).values()
    yield Result("Reporting a million tokens in 100 runs", "a quarter as many in one run", "MB", large, small)


def _peak_of_new_process(folder: Path) -> float:
    with Worker("growth") as worker:
        return float(worker.call("report_peak_bytes", folder))


def make(overrides: list[str]) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        assert set(harness.run(overrides).summary["status"]) == {"done"}


def load_seconds(out: Path) -> float:
    """As for a folder whose metrics have yet to be stored."""
    for stored in out.glob("runs/*/metrics.json"):
        stored.unlink()
    started = time.perf_counter()
    assert harness.load(out).summary["diversity"].notna().all()
    return time.perf_counter() - started


def parse_seconds(out: Path) -> float:
    started = time.perf_counter()
    assert [json.loads(line) for file in out.glob("runs/*/journal.jsonl") for line in file.read_bytes().splitlines()]
    return time.perf_counter() - started


def report_peak_bytes(out: Path) -> int:
    """Call it in a new process, on Linux."""
    harness.report(out)
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
