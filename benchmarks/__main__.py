"""Prints the benchmarks as a Markdown table. Each figure is a median, with the least and the most in brackets."""

import argparse
import os
import tempfile
from importlib import metadata
from pathlib import Path

from benchmarks import compression, fair_timing, growth, loaded, processes, served, steps
from benchmarks.contest import HEADINGS
from benchmarks.setting import Setting
from harness.config.compose import Arguments, compose_sweep
from harness.devices import describe_hardware, usable_cores
from harness.errors import InputError
from harness.prompts import read_source

_BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        loaded.decode,
        loaded.decode_larger,
        steps.caches,
        steps.periodic,
        compression.allocations,
        compression.shared_prefill,
        steps.prompt,
        steps.batch,
        processes.sweep,
        processes.batched_sweep,
        processes.shared_batches,
        processes.comparison_cost,
        loaded.conversation,
        loaded.scoring,
        loaded.long_stream,
        processes.memory,
        processes.clock,
        processes.speed_task,
        fair_timing.paired_timing,
        fair_timing.timing_cost,
        processes.start,
        served.requests_at_once,
        growth.turn_cost,
        growth.growth,
        growth.large_folders,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_BENCHMARKS, default=list(_BENCHMARKS))
    parser.add_argument(
        "--rounds", type=int, default=5, help="of the slow benchmarks; the quick get three times as many"
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--mt-bench", help="its question file, in place of downloading it")
    flags = parser.parse_args()

    os.environ["OMP_NUM_THREADS"] = str(flags.threads)  # for every contender's process
    source = {"prompts.path": flags.mt_bench} if flags.mt_bench else {"prompts": "mt_bench"}
    try:
        prompts = read_source(compose_sweep(Arguments(values=source)).cells[0].prompts, scoring=False).prompts
    except InputError as error:
        parser.error(f"{str(error).splitlines()[0]} Give a copy of MT-Bench's questions by --mt-bench FILE.")
    questions = [[turn.text for turn in prompt.turns] for prompt in prompts]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "numba"))
    print(f"{describe_hardware('cpu')['cpu']}, {flags.threads} threads; {versions}\n")
    print(f"| {' | '.join(HEADINGS)} |\n{'|---' * len(HEADINGS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in flags.only:
            for result in _BENCHMARKS[name](Setting(questions, flags.rounds, flags.threads, Path(scratch))):
                print(f"| {' | '.join(result.row())} |", flush=True)


if __name__ == "__main__":
    main()
