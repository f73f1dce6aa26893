"""Adds one of each thing to a copy of the source, in the files that docs/architecture.md names and in no others."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]

STRATEGY = """
from harness.cache.strategies.base import BatchScored


class Oldest(BatchScored):
    sinks: int = 2

    def score_batch(self, held):
        return held.positions.float().masked_fill(held.positions < self.sinks, float("inf"))
"""
TASK = """
from harness.records import Message, Prompt
from harness.tasks.base import Task


class Count(Task):
    kind: str = "count"
    up_to: int = 2

    unused_keys = ("template", "sampling", "prompts")
    why_unused = "task=count writes its own text"
    writes_prompts = True
    marks_answers = True

    @classmethod
    def driver(cls):
        return "harness.providers.count.CountDriver"

    def prompts(self, seed):
        return tuple(Prompt(str(n), (Message(f"After {n} comes"),)) for n in range(self.up_to))

    def right_answer(self, turn):
        return turn.response.strip() if turn.prompt_id == "0" else "never"
"""
DRIVER = """
from harness.providers.local.generate import GenerateDriver
from harness.settings import SamplingSettings


class CountDriver(GenerateDriver):
    def __init__(self, settings, checkpoint, prompts, template):
        short = SamplingSettings(max_new_tokens=2)
        super().__init__(settings.model_copy(update={"sampling": short}), checkpoint, prompts, template)
"""
NEW_FILES = {
    "harness/cache/strategies/oldest.py": STRATEGY,
    "configs/cache/oldest.yaml": "_target_: harness.cache.Oldest\n",
    "harness/tasks/count.py": TASK,
    "harness/drivers/count.py": DRIVER,
    "configs/task/count.yaml": "kind: count\n",
}
# Each file, the line after which it gains one, and that line.
NEW_LINES = (
    (
        "harness/settings/sampling.py",
        "class SamplingSettings(Section):",
        '    mood: Annotated[str, Key(added_later=True, text="name")] = "calm"',
    ),
    (
        "harness/results/columns.py",
        "SUMMARY_COLUMNS = (",
        '    Column("longest", "int64", lambda run: max(len(t.response_ids) for t in run.turns), "longest answer"),',
    ),
    ("harness/metrics/builtin.py", "BUILT_IN = {", '    "halves": BuiltIn(lambda a: len(a.response_ids) / 2, Kind()),'),
)
PROGRAM = """
import json, sys
from harness.cli import main
for words in json.loads(sys.argv[1]):
    assert main(words) == 0, words
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory, tiny_folder):
    """The copy's folder, and what it printed for a sweep of the new key and strategy, and for the new task."""
    home = tmp_path_factory.mktemp("extended")
    for name in ("harness", "configs"):
        shutil.copytree(ROOT / name, home / name)
    for name, text in NEW_FILES.items():
        (home / name).write_text(text)
    for name, anchor, line in NEW_LINES:
        before, after = (home / name).read_text().split(f"\n{anchor}\n")
        (home / name).write_text(f"{before}\n{anchor}\n{line}\n{after}")
    base = ["-m", f"model.name={tiny_folder}", "model.device=cpu", "model.kernels=torch"]
    sweep = ["cache=full,oldest", "cache.budget=8", "sampling.mood=calm,007", "sampling.max_new_tokens=4"]
    commands = [[*base, *sweep, "prompts.limit=2", "out=sweep"], [*base, "task=count", "task.up_to=4", "out=task"]]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(commands)], cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return home, done.stdout


def test_each_is_added_in_its_own_file(extended, run):
    home, printed = extended
    summary = pd.read_csv(home / "sweep" / "summary.csv", dtype={"sampling.mood": str})
    page = (home / "sweep" / "report.html").read_text(encoding="utf-8")

    # The key is swept as text. At its default, the run has the id that it has without the key.
    assert summary["sampling.mood"].tolist() == ["calm", "007", "calm", "007"]
    assert summary["run_id"].nunique() == 4
    assert summary["run_id"][0] == run("prompts.limit=2", "sampling.max_new_tokens=4").summary["run_id"].item()
    # The column reaches the file, the terminal and the page.
    assert set(summary["longest"]) == {4}
    assert "longest" in printed
    assert "longest answer" in page
    # The metric has a mean.
    assert set(summary["halves"]) == {2}
    # The strategy keeps its own default, evicts, and is compared with the full cache.
    assert summary["cache.sinks"].dropna().tolist() == [2, 2]
    assert (pd.read_csv(home / "sweep" / "comparison.csv")["kl"] > 0).tolist() == [True, True]
    # The task takes its key, writes its prompts and marks its answers.
    assert pd.read_csv(home / "task" / "summary.csv")[["turns", "accuracy"]].to_numpy().tolist() == [[4, 0.25]]


@pytest.mark.parametrize("override", ["sampling.mood=calm", "cache=oldest", "task=count", "metrics=halves"])
def test_without_those_files_nothing_knows_of_them(cli, override):
    status, _, printed = cli(override)
    assert (status, "here is no" in printed) == (2, True)
