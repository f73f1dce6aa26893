"""Adds one of each thing to a copy of the source, in the files that docs/architecture.md names and in no others."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import harness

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
    writes_prompts = True
    marks_answers = True

    def prompts(self, seed):
        return tuple(Prompt(str(n), (Message(f"After {n} comes"),), max_new_tokens=2) for n in range(self.up_to))

    def right_answer(self, turn):
        return turn.response.strip() if turn.prompt_id == "0" else "never"
"""
PROVIDER = """
from harness.runner.provider import Provider
from harness.runner.recorder import Setup


class Echo(Provider):
    applies = ("max_new_tokens",)

    def run(self, recorders, plan, worker, activity):
        for recorder in recorders:
            self.observer.working_on(activity)
            driver = recorder.run.driver
            1 / (driver.spec.sampling.max_new_tokens - 1)  # so that one run can fail
            journalled = recorder.begin(Setup(backend="echo"), batch_limit=1)
            for conversation in range(driver.conversation_count):
                done = len(journalled[conversation])
                for turn in driver.conversations.requests(conversation)[done:]:
                    recorder.record(turn.text_record(driver.spec.sampling, turn.message.whole, "eos"))
                    self.observer.advanced(1)
"""
FILTER = """
def _top_a(scores, share):
    probabilities = scores.softmax(dim=1)
    return scores, probabilities < share * probabilities.amax(dim=1, keepdim=True).square()

"""
NEW_FILES = {
    "harness/cache/strategies/oldest.py": STRATEGY,
    "configs/cache/oldest.yaml": "_target_: harness.cache.Oldest\n",
    "harness/tasks/count.py": TASK,
    "configs/task/count.yaml": "kind: count\n",
    "harness/providers/echo.py": PROVIDER,
}
# Each file, the beginning of one of its lines, and what is added before that line.
NEW_LINES = (
    ("harness/settings/providers.py", "    None: _ENGINE,", '    "echo": ProviderKind("harness.providers.echo.Echo"),'),
    ("harness/settings/sampling.py", "    top_n_sigma: Annotated", "    top_a: Annotated[float, _FILTER] = 0.0"),
    ("harness/engine/sampling.py", "def _top_n_sigma(", FILTER),
    ("harness/engine/sampling.py", "class Processors:", '_AFTER_MIN_P["top_a"] = _top_a'),
    (
        "harness/analysis/columns.py",
        '    _of_manifest("dtype")',
        '    Column("longest", "Int64", lambda r: max((len(t.response) for t in r.turns), default=None), "most text"),',
    ),
    ("harness/metrics/builtin.py", '    "f1":', '    "halves": BuiltIn(lambda a: len(a.response_ids) / 2, Kind()),'),
)
PROGRAM = """
import json, sys
from harness.cli import main
from processes import shorten_timings
shorten_timings()
for words in json.loads(sys.argv[1]):
    print("status", main(words))
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory, tiny_folder):
    """The copy's folder, and what its commands printed."""
    home = tmp_path_factory.mktemp("extended")
    for name in ("harness", "configs"):
        shutil.copytree(ROOT / name, home / name)
    shutil.copy(ROOT / "tests" / "processes.py", home)
    for name, text in NEW_FILES.items():
        (home / name).write_text(text)
    for name, anchor, line in NEW_LINES:
        before, after = (home / name).read_text().split(f"\n{anchor}", 1)
        (home / name).write_text(f"{before}\n{line}\n{anchor}{after}")
    local = ["-m", f"model.name={tiny_folder}", "model.device=cpu", "model.kernels=torch"]
    short = ["prompts.limit=2", "sampling.max_new_tokens=4"]
    plain = "runner.report=false"
    echo = ["model.server=echo", "model.name=parrot", "prompts.limit=2", plain]
    commands = [
        [*local, *short, "cache=full,oldest", "cache.budget=8", "out=cache"],
        [*local, *short, "sampling.temperature=0,5", "sampling.top_a=0,1e9", plain, "out=key"],
        [*local, "task=count", "task.up_to=4", plain, "out=task"],
        [*echo, "out=provider"],
        ["rerun", "provider", "--verify", "out=again"],
        ["-m", *echo, "sampling.max_new_tokens=1,2", "out=failing"],
        [*echo, "cache=sink"],
        [*echo, "sampling.stop=e"],
        [*local, "task=count", "prompts.limit=1"],
        ["model=server", "model.name=x", "model.url=http://127.0.0.1:1/v1", "temperature=1", "sampling.top_a=1"],
    ]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(commands)], cwd=home, capture_output=True, text=True
    )
    assert re.findall(r"^status (.)$", done.stdout, re.MULTILINE) == list("0000012222"), done.stderr
    return home, " ".join((done.stdout + done.stderr).split())


def test_a_sampling_key_acts_and_at_its_default_changes_no_id(extended, run):
    home, printed = extended
    turns = pd.read_csv(home / "key" / "turns.csv")
    greedy, sampled, cut_to_one = (rows for _, rows in turns.groupby("run_id", sort=False))
    assert cut_to_one["sampling.top_a"].tolist() == [1e9] * len(greedy)
    assert cut_to_one["response"].tolist() == greedy["response"].tolist() != sampled["response"].tolist()
    without = run("prompts.limit=2", "sampling.max_new_tokens=4", "sampling.temperature=5")
    assert set(sampled["run_id"]) == set(without.summary["run_id"])
    assert "sampling.top_a cannot be applied by model.server=openai" in printed


def test_a_column_and_a_metric_reach_the_file_the_terminal_and_the_page(extended):
    home, printed = extended
    summary = pd.read_csv(home / "cache" / "summary.csv")
    responses = pd.read_parquet(home / "cache" / "turns.parquet").groupby("run_id", sort=False)["response"]
    assert summary["longest"].tolist() == [max(map(len, texts)) for _, texts in responses]
    assert "most" in printed
    assert "most text" in (home / "cache" / "report.html").read_text(encoding="utf-8")
    assert set(summary["halves"]) == {2}


def test_a_strategy_keeps_its_own_default_and_is_compared_with_the_full_cache(extended):
    home, _ = extended
    assert pd.read_csv(home / "cache" / "summary.csv")["cache.sinks"].dropna().tolist() == [2]
    assert pd.read_csv(home / "cache" / "comparison.csv")["kl"].item() > 0


def test_a_task_takes_its_key_writes_its_prompts_and_marks_its_answers(extended):
    home, printed = extended
    assert "task=count does not read it" in printed
    assert pd.read_csv(home / "task" / "summary.csv")[["turns", "accuracy"]].to_numpy().tolist() == [[4, 0.25]]


def test_a_provider_answers_is_verified_and_refuses_what_it_cannot_do(extended):
    home, printed = extended
    turns = harness.load(home / "provider").turns  # by a harness that lacks the provider
    assert len(turns) >= 2
    assert turns["response"].tolist() == turns["prompt"].tolist()
    assert json.loads((home / "again" / "verification.json").read_text())["verdict"] == "identical"
    assert pd.read_csv(home / "failing" / "summary.csv")["status"].tolist() == ["failed", "done"]
    assert "cache=sink cannot run on a server" in printed
    assert "sampling.stop cannot be applied by model.server=echo" in printed


@pytest.mark.parametrize(
    "override", ["sampling.top_a=1", "cache=oldest", "task=count", "metrics=halves", "model.server=echo"]
)
def test_without_those_files_nothing_knows_of_them(cli, override):
    status, _, printed = cli(override)
    assert (status, "here is no" in printed or "not a choice" in printed) == (2, True)
