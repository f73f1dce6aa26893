"""What a study of a paper's size costs to report and to keep, at its full size and at a tenth. It needs Linux.

`python -m benchmarks.large_study` prints a Markdown table. It takes 3 GB of the temporary folder.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import made_up_study
from benchmarks.contest import Worker
from harness.store import layout
from harness.store.saved_run import read_runs
from harness.store.sizes import folder_bytes

_HEADINGS = ("Prompts", "Prompt file", "Folder", "Ratio", "Estimate", "Page", "`report`", "Its peak", "Again")
_RUN_PY = Path(__file__).parents[1] / "run.py"


def measure(folder: Path, prompts: int, tokens: int) -> list[str]:
    with Worker("made_up_study") as worker:  # a child's peak begins at its parent's memory
        file, out = worker.call("build", folder, prompts, tokens)
    seconds, peak = _report(out)
    again, _ = _report(out)
    with Worker("large_study") as worker:
        estimate = worker.call("estimated_bytes", out)
    given, taken = _disk_bytes(file), _disk_bytes(out)
    sizes = [_megabytes(given), _megabytes(taken), f"{taken / given:.2f}", _megabytes(estimate)]
    page = f"{_disk_bytes(out / layout.REPORT) / 1e6:.1f} MB"
    return [f"{prompts:,}", *sizes, page, f"{seconds:.0f} s", _megabytes(peak), f"{again:.0f} s"]


def estimated_bytes(out: Path) -> int:
    runs = read_runs(out)
    turns = [turn for run in runs for turn in run.turns]
    return folder_bytes(
        prompts=len(runs[0].turns),
        characters=sum(len(turn.prompt_text) for turn in runs[0].turns),
        tokens=sum(len(turn.added) for turn in runs[0].turns),
        runs=len(runs),
        turns=len(turns),
        answer_tokens=sum(len(turn.tokens) for turn in turns),
        compared_runs=len(runs) - 1,
    )


def _report(out: Path) -> tuple[float, int]:
    """The seconds and the peak resident memory of the whole command."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, _RUN_PY, "report", out], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def _disk_bytes(path: Path) -> int:
    return sum(512 * file.stat().st_blocks for file in (path, *path.rglob("*")))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.large_study", description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[made_up_study.PROMPTS // 10, made_up_study.PROMPTS])
    parser.add_argument("--tokens", type=int, default=made_up_study.TOKENS)
    flags = parser.parse_args()
    print(f"| {' | '.join(_HEADINGS)} |\n{'|---' * len(_HEADINGS)}|")
    for count in flags.prompts:
        with TemporaryDirectory() as scratch:
            print(f"| {' | '.join(measure(Path(scratch), count, flags.tokens))} |", flush=True)
