"""The commands on the page are run, and must give the same runs."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import harness
from harness.cli import main
from tests.driving import tokens_by_turn
from tests.internals import Arguments

pytestmark = pytest.mark.usefixtures("unrendered_charts")

SHORT = ["prompts.limit=2", "sampling.max_new_tokens=3"]
PROCESSOR = ["sampling.processors.a._target_=transformers.TopKLogitsWarper", "sampling.processors.a.top_k=3"]
AWKWARD = 'It\'s "5", ${HOME} \\ $(x), 😀\nnull\\'


@pytest.mark.parametrize(
    "settings",
    [
        ["sampling.temperature=0,0.5", "top_p=0.9", r"sampling.stop=['\n','1','a,b']", *PROCESSOR],
        {
            "template": "vicuna",
            "system_prompt": AWKWARD,
            "prompts": {"message": "null"},
            "sampling.stop": ("\n", "1"),
        },
    ],
)
def test_the_command_of_a_python_program_makes_the_same_runs(tiny_folder, open_report, tmp_path, settings):
    common = {"model.name": tiny_folder, "model.device": "cpu", "max_new_tokens": 2, "out": tmp_path / "first"}
    given = common | settings if isinstance(settings, dict) else [*(f"{k}={v}" for k, v in common.items()), *settings]
    saved = harness.run(given)
    command = open_report(saved.path).inner_text("#command")
    assert "first" not in command
    assert main([*shlex.split(command)[1:], f"out={tmp_path / 'again'}", "runner.report=false"]) == 0
    assert list(harness.load(tmp_path / "again").summary["run_id"]) == list(saved.summary["run_id"])


def test_a_folder_of_several_commands_shows_each_as_it_was_typed(cli, open_report, tmp_path):
    (tmp_path / "mine.yaml").write_text("sampling.temperature: 0.5\n")
    cli("-m", *SHORT, "sampling.temperature=0,1", "runner.report=false")
    cli("--config", tmp_path / "mine.yaml", *SHORT, "--top-k", "5", "runner.report=true")
    first, second = open_report(tmp_path / "out").inner_text("#command").splitlines()
    assert " sampling.temperature=0,1 " in first
    assert all(words in second for words in ("mine.yaml", "--top-k=5", "out=outputs/repeated"))


def test_a_recorded_command_holds_no_launcher_and_no_storage():
    typed = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "seed=range(0,9)"]
    private = ["hydra/launcher=joblib", "+hydra.launcher.setup=[a]", "hydra.sweeper.storage='db?password=b'", "out=c"]
    assert Arguments([*typed, *private], multirun=False).as_words() == tuple(typed)


def test_the_command_never_writes_into_the_folder_that_a_config_file_names(cli, open_report, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"out: {tmp_path / 'paper'}\n")
    cli("--config", tmp_path / "mine.yaml", *SHORT, "runner.report=true")
    page = open_report(tmp_path / "out")
    assert page.inner_text("#command").endswith(" out=outputs/repeated")
    assert f"It needs {tmp_path / 'mine.yaml'}." in page.inner_text("#repeating")


def run_lines(text, *more):
    """A quoted value may hold a line's end, as in a shell."""
    for command in re.split(r"\n(?=harness )", text):
        assert main([*shlex.split(command)[1:], *more]) == 0


def test_both_commands_repeat_a_sweep_with_plug_ins_and_added_metrics(run, open_report, tmp_path, monkeypatch):
    (tmp_path / "page_plugin.py").write_text("from harness.cache import Sink\n\nclass Mine(Sink):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    saved = run(*SHORT, "cache._target_=page_plugin.Mine", "cache.budget=8,16", "runner.compare=false")
    added = [{"_target_": "examples.my_metrics.Mentions", "name": "says_e", "word": "e"}, "examples.my_metrics.words"]
    saved = harness.report(saved.path, metrics=added)
    page = open_report(saved.path)
    assert "the code of page_plugin.Mine" in page.inner_text("#repeating")

    run_lines(page.inner_text("#rerun"), f"out={tmp_path / 'with'}", "runner.report=false")
    tokens = tokens_by_turn(saved)
    shutil.rmtree(saved.path)
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.chdir(tmp_path)
    run_lines(page.inner_text("#command"))
    for again in map(harness.load, (tmp_path / "with", tmp_path / "outputs" / "repeated")):
        assert (tokens_by_turn(again), again.main_metric) == (tokens, "says_e")
        assert again.turns[["says_e", "words"]].equals(saved.turns[["says_e", "words"]])


def test_what_no_command_can_repeat_is_said(run, open_report):
    results = harness.report(run(*SHORT).path, metrics={"size": lambda answer: len(answer.response)})
    text = open_report(results.path).inner_text("#repeating")
    assert ("No command adds size" in text, "metrics=" in text, "--trust-code" in text) == (True, False, False)


def test_runs_that_recorded_no_command_are_offered_only_their_rerun(open_report, tmp_path):
    saved = shutil.copytree(Path(__file__).parents[1] / "formats" / "1" / "results", tmp_path / "saved")
    page = open_report(harness.report(saved).path)
    assert (page.locator("#command").count(), f"rerun {saved}" in page.inner_text("#rerun")) == (0, True)


def test_a_page_s_commands_find_its_folder_from_any_directory(run, open_report, tmp_path, monkeypatch):
    folder = run(*SHORT, "prompts.path=examples/sums.csv").path
    monkeypatch.chdir(folder.parent)
    harness.report(folder.name)
    page = open_report(folder)
    assert "Run it in the directory where it first ran" in page.inner_text("#repeating")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert page.inner_text("#rerun").startswith("harness rerun ")
    run_lines(page.inner_text("#rerun"), "out=again", "runner.report=false")
    assert tokens_by_turn(harness.load("again")) == tokens_by_turn(harness.load(folder))
