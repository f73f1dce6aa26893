"""How the time of a whole folder's upkeep grows with the folder."""

import contextlib
import io
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import harness
from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import Setting
from harness.cli import main

# With a tiny model, the harness's own work is most of the time.
_MODEL = Path(__file__).parents[1] / "tests" / "formats" / "1" / "model"
_RUNS, _TURNS_A_RUN = 500, 200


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
