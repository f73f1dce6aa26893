"""Runs the GPU tests, and then times a 7B-shaped model with random weights beside generate(). It needs no network."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchmarks.random_model import FULL_SIZE, PEER, SMALL_SIZE, RandomModel, Size, Timing
from harness.devices import describe_hardware, unusable_gpus, usable_gpus
from harness.store.manifest import versions

_ROOT = Path(__file__).parents[1]
_TESTS = "tests/engine/test_gpu.py"
# The targets for the speed of `full` over that of generate().
_SPEED_UP_OF_ONE_ROW = 2.0
_SPEED_UP_OF_A_BATCH = 1.5


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="time a tiny model on the CPU, to try the command")
    parser.add_argument("--out", type=Path, default=Path("outputs/gpu-check.json"), help="the results file")
    flags = parser.parse_args(arguments)
    size = SMALL_SIZE if flags.small else FULL_SIZE
    if size.device == "cuda" and not usable_gpus():
        parser.error(unusable_gpus() or "this machine has no CUDA GPU. Add --small to try the command on the CPU.")

    started = time.perf_counter()
    results: dict[str, Any] = {"hardware": describe_hardware(size.device), "versions": versions(), "size": asdict(size)}
    try:
        results["tests"] = _run_tests()
        model = RandomModel(size)
        results["cuda_graphs"] = model.graphs_refusal or "checked"
        results["timings"] = []
        timings = []
        for timing in model.timings():
            timings.append(timing)
            results["timings"].append(asdict(timing))
            print(_described(timing), flush=True)
        results["targets"] = list(_targets(timings, size))
    finally:  # what was measured before a crash is what explains it
        results["seconds"] = round(time.perf_counter() - started)
        flags.out.parent.mkdir(parents=True, exist_ok=True)
        flags.out.write_text(json.dumps(results, indent=1) + "\n")
    for target in results["targets"]:
        verdict = "meets" if target["is_met"] else "MISSES"
        ratio = target["ratio"] or "not measured"
        print(f"{target['what']}: {ratio}, which {verdict} the target of {target['target']}")
    print(f"The results are in {flags.out}.")
    graphs_failed = size.device == "cuda" and model.graphs_refusal is not None
    return int(results["tests"]["status"] != 0 or graphs_failed)


def _run_tests() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "tests.xml"
        command = [sys.executable, "-m", "pytest", "--quiet", f"--junit-xml={report}", _TESTS]
        status = subprocess.run(command, cwd=_ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=False).returncode
        cases = list(ElementTree.parse(report).iter("testcase")) if report.is_file() else []
    return {"status": status, "outcomes": {case.get("name"): _outcome(case) for case in cases}}


def _outcome(case: ElementTree.Element) -> str:
    return "; ".join(f"{child.tag}: {child.get('message')}" for child in case) or "passed"


def _described(timing: Timing) -> str:
    case = f"{timing.contender}, batch {timing.rows}, {timing.context_tokens:,} tokens"
    if not timing.step_s:
        return f"{case}: memory ran out"
    least, middle, most = (1e3 * pick(timing.step_s) for pick in (min, statistics.median, max))
    return f"{case}: {middle:.1f} ms a step ({least:.1f} to {most:.1f})"


def _targets(timings: Sequence[Timing], size: Size) -> Iterator[dict[str, Any]]:
    """Yields each speed target with its ratio, which is the median of the rounds' ratios."""
    steps = {(timing.contender, timing.rows, timing.context_tokens): timing.step_s for timing in timings}
    for (contender, rows, tokens), our_s in steps.items():
        if contender.startswith("full"):
            peer = PEER
            target = _SPEED_UP_OF_ONE_ROW if rows == 1 else _SPEED_UP_OF_A_BATCH
        elif contender.startswith("sink") and tokens == max(size.contexts):
            peer = contender.replace("sink", "full")
            target = 1.0
        else:
            continue
        ratio = None  # where either side ran out of memory
        peer_s = steps[peer, rows, tokens]
        if our_s and peer_s:
            ratio = round(statistics.median(other / ours for ours, other in zip(our_s, peer_s, strict=True)), 3)
        what = f"{contender} against {peer}, batch {rows}, {tokens:,} tokens"
        yield {"what": what, "ratio": ratio, "target": target, "is_met": ratio is not None and ratio >= target}


if __name__ == "__main__":
    sys.exit(main())
