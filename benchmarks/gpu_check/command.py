"""Takes the steps in turn until the deadline, and saves what is known after each case. It imports no torch."""

import argparse
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import gpu_check
from benchmarks.gpu_check import plan
from benchmarks.gpu_check.targets import describe_target, targets
from benchmarks.gpu_check.worker import StepError, Worker
from harness.errors import WriteError
from harness.files.writing import write_json

_MINUTES = 7.5  # with the pack's unpacking, it stays within 8
_STEP_SHARE = 0.4  # of the whole time, so that a step that hangs leaves some for the others


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=gpu_check.__doc__)
    parser.add_argument("--small", action="store_true", help="use tiny models, a CPU and Triton's interpreter")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.json"), help="the results file")
    parser.add_argument("--minutes", type=float, default=_MINUTES, help="the deadline (default: %(default)s)")
    parser.add_argument("--only", nargs="+", metavar="WORD", help="take only the steps with such a word in their names")
    flags = parser.parse_args(arguments)
    size = plan.SMALL if flags.small else plan.FULL
    steps = plan.steps(size)
    for word in flags.only or ():
        if not any(word in step.name for step in steps):
            parser.error(f"--only {word} names no step. They are: {'; '.join(step.name for step in steps)}.")
    if not 0 < flags.minutes <= 24 * 60:
        parser.error(f"--minutes {flags.minutes:g} is no deadline. Give up to a day, such as --minutes 20.")
    # Triton reads its variable when it is imported, which torch and transformers may do.
    os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET=str(int(flags.small)))
    if flags.small:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker is stopped too
    try:
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        return check(size, steps, flags.out, 60 * flags.minutes, flags.only)
    except (WriteError, OSError) as error:
        parser.error(f"{error}\nName another file by --out.")
    except KeyboardInterrupt:
        print(f"Stopped. The results so far are in {flags.out}.")
        return 130


def check(size: plan.Size, steps: Sequence[plan.Step], out: Path, seconds: float, only: Sequence[str] | None) -> int:
    """Returns 1 if a step failed or was left out. The first step always runs, and no other does unless it ends well."""
    started = time.monotonic()
    chosen = [step for step in steps if step is steps[0] or not only or any(word in step.name for word in only)]
    entries: dict[str, dict[str, Any]] = {
        step.name: {"status": "left out", "reason": "the check ended first", "cases": {}}
        if step in chosen
        else {"status": "skipped", "reason": "--only does not name it", "cases": {}}
        for step in steps
    }

    def save() -> None:
        elapsed = round(time.monotonic() - started)
        write_json(
            out, {"device": size.device, "seconds": elapsed, "targets": targets(size, entries), "steps": entries}
        )

    save()
    worker = Worker()
    try:
        for step in chosen:
            left = started + seconds - time.monotonic()
            if left <= 0:
                break
            entry = entries[step.name]
            _take(step, size, worker, left if step.runs_alone else min(left, _STEP_SHARE * seconds), entry, save)
            save()
            print(_described(step.name, entry), flush=True)
            if step is steps[0] and entry["status"] in ("failed", "left out"):
                break
    finally:
        worker.stop()

    for target in targets(size, entries):
        if target["figure"] is not None:
            print(describe_target(target))
    if size.device == "cpu":
        print("The targets are for an H100. These times are those of Triton's interpreter, and say nothing of a GPU.")
    unmet = {
        status: [name for name in entries if entries[name]["status"] == status] for status in ("failed", "left out")
    }
    if unmet["failed"]:
        print(f"FAILED: {'; '.join(unmet['failed'])}.")
    if unmet["left out"] and entries[steps[0].name]["status"] != "failed":
        print(f"Left out for lack of time: {'; '.join(unmet['left out'])}. Raise --minutes, or choose by --only.")
    print(f"The results are in {out}.")
    return int(any(unmet.values()))


def _take(
    step: plan.Step, size: plan.Size, worker: Worker, seconds: float, entry: dict[str, Any], save: Callable[[], None]
) -> None:
    started = time.monotonic()
    if step.runs_alone:
        worker.stop()

    def report(name: str, case: dict[str, Any]) -> None:
        entry["cases"][name] = case
        if case["status"] == "failed":
            entry["status"] = "failed"
        save()

    try:
        worker.run(step.function, (size, *step.arguments), seconds, report)
    except TimeoutError:
        entry["reason"] = f"it was stopped after {seconds:.0f} s"
    except StepError as error:
        entry.update(status="failed", reason=str(error))
    else:
        del entry["reason"]
        found = {case["status"] for case in entry["cases"].values()}
        entry["status"] = next((one for one in ("failed", "left out", "passed", "measured") if one in found), "skipped")
    entry["seconds"] = round(time.monotonic() - started, 1)


def _described(name: str, entry: dict[str, Any]) -> str:
    cases = entry["cases"]
    counts = Counter(case["status"] for case in cases.values())
    tally = "".join(f", {count} {status}" for status, count in counts.items())
    lines = [f"{name}: {entry['status']} ({entry['seconds']:.0f} s{tally})", entry.get("reason")]
    lines += [f"{title}: {case['status']}, {case['note']}" for title, case in cases.items() if "note" in case]
    return "\n  ".join(filter(None, lines))
