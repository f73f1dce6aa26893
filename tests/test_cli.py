import contextlib
import io
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from rich.console import Console
from rich.text import Text

import harness
from harness.cli import main
from harness.views.headline import finding
from harness.views.terminal.progress import printable
from harness.views.terminal.tables import number_table
from tests.internals import Entry, GenerateDriver

RUN = Path(__file__).parents[1] / "run.py"


def test_bad_input_exits_with_two_before_torch_is_imported(tmp_path):
    command = [sys.executable, "-X", "importtime", RUN, "-m", "cache=full,sink", "cache.sinks=300"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    (message,) = [line for line in done.stderr.splitlines() if not line.startswith("import time:")]
    assert message.startswith("Error: cache.sinks=300 leaves no room")
    assert " omegaconf\n" in done.stderr
    assert " torch\n" not in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--help"], "cache: " + ", ".join(sorted(file.stem for file in RUN.parent.glob("configs/cache/*.yaml")))),
        (["--version"], "harness 0."),
        (["--hydra-help"], "--shell-completion"),
        (["--info", "defaults"], "cache/full"),
        (["-sc", "query=bash"], "cache=sink"),
    ],
)
def test_hydra_s_own_flags(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "python run.py cache=s")
    assert expected in subprocess.check_output([sys.executable, RUN, *arguments], text=True, cwd=tmp_path)


def test_cfg_prints_each_run_s_settings(cli):
    status, out, _ = cli("cache=full,sink", "--cfg", "job", "cache.budget=32", "-m", "-p", "cache")
    assert status == 0
    assert [tree.get("budget") for tree in yaml.safe_load_all(out)] == [None, 32]


def test_an_unknown_flag_gets_the_nearest(cli):
    assert cli("--multirn") == (2, "", "Error: There is no flag --multirn. Did you mean --multirun?\n")


def test_a_comparison_fits_one_screen_and_verbose_prints_the_rest(cli, tmp_path):
    given = ("experiment=sink_vs_full", "prompts.limit=3", "sampling.max_new_tokens=30", "runner.report=true")
    status, out, err = cli(*given)
    results = harness.load(tmp_path / "out")
    assert (status, "Run 3/3: sink" in err) == (0, True)
    assert len(out.splitlines()) <= 24
    assert " ".join(out.split()).startswith(finding(results).verdict)
    (header,) = (number for number, line in enumerate(out.splitlines()) if line.startswith("──"))
    rows = [line.split() for line in out.splitlines()[header + 1 :] if line.startswith(("full ", "window ", "sink "))]
    for row, words in zip(results.summary.itertuples(), rows[:3], strict=True):
        assert (words[0], float(words[1])) == (row.cache, pytest.approx(row.cache_bytes / 1e6, abs=1e-3))
    most_different = results.paired_turns.sort_values("kl").iloc[-1]
    assert f"(prompt {most_different['prompt_id']}" in out.partition("Most different")[2]
    assert out.endswith(f"Report: {tmp_path}/out/report.html\n")

    _, whole, _ = cli(*given, "--verbose")
    for row, line in zip(
        results.summary.itertuples(), whole.partition("\nSeconds are")[0].splitlines()[-3:], strict=True
    ):
        assert line.split()[:2] == [row.cache, str(row.response_tokens)]
        assert line.split()[-1] == str(row.evicted_tokens)
    assert (whole.count("╭"), "Against full" in whole) == (3, True)
    lines = (out + whole).splitlines()
    assert max(len(line) for line in lines if not line.startswith(("Results:", "Report:"))) <= 80


def test_streamed_text_is_the_recorded_text(cli, tmp_path):
    status, out, _ = cli("runner.stream=true", "prompts.limit=2", "sampling=nucleus", "sampling.max_new_tokens=30")
    turns = harness.load(tmp_path / "out").turns
    assert status == 0
    assert out.startswith("".join(f"\n> {row.prompt}\n{printable(row.response)}\n" for row in turns.itertuples()))


def test_a_terminal_that_lacks_a_character_gets_its_escape(cli):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    with contextlib.redirect_stdout(terminal):
        assert cli("prompts.message='漢'", "sampling.max_new_tokens=2")[0] == 0
    assert rb"\u6f22" in terminal.buffer.getvalue()


def test_a_failed_run_exits_with_one(cli, monkeypatch):
    monkeypatch.setattr(GenerateDriver, "converse", lambda *_: 1 / 0)
    status, out, err = cli()
    assert status == 1
    assert "full (failed)" in out
    assert "ZeroDivisionError" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sampling.temperature", "needs a value after it"),
        ("--prompts.message --dry-run", "needs a value after it"),
        ("--sampling.temprature 1", "Did you mean sampling.temperature"),
        ("--min-p 1", "Did you mean --sampling.min_p"),
        ("--verify", "goes with rerun"),
        ("--config", "expected one argument"),
        ("--config a.yaml --config b.yaml", "base_config"),
        ("rerun", "needs the folder"),
        ("rerun nowhere", "There is no folder nowhere"),
        ("rerun . --config a.yaml", "--config goes with runs, chat or templates"),
    ],
)
def test_misused_flags_are_named(cli, arguments, message):
    status, out, err = cli(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_a_dry_run_shows_the_plan_and_the_prompt_but_loads_and_writes_nothing(cli, loads, tmp_path):
    sweep = ("-m", "cache.budget=64,128", "cache=full,sink", "prompts.message=Hi", "sampling.max_new_tokens=1")
    status, out, _ = cli(*sweep, "--dry-run")
    assert (status, loads, (tmp_path / "out").exists()) == (0, [], False)
    assert "<s><|start|>user\nHi<|end|>\n<|start|>assistant\n" in out
    assert "4 cells, 3 runs, 1 model load, 3 turns to do" in out
    cli(*sweep)
    assert all(run_id in out for run_id in harness.load(tmp_path / "out").summary["run_id"])
    assert "6 cells, 4 runs, 1 model load, 1 turn to do" in cli(*sweep, "cache.budget=64,128,32", "--dry-run")[1]


@pytest.mark.usefixtures("unrendered_charts")
def test_ctrl_c_prints_a_command_that_goes_on(tiny_folder, tmp_path, monkeypatch, stop_after, capsys):
    monkeypatch.chdir(tmp_path)
    arguments = [f"model.name={tiny_folder}", "prompts.limit=2", "sampling.max_new_tokens=2", 'template.system="A, b"']
    with stop_after(1):
        assert main(arguments) == 130
    (out,) = (tmp_path / "outputs").iterdir()
    assert len(pd.read_parquet(out / "turns.parquet")) == 1
    words = shlex.split(capsys.readouterr().err.partition("To go on: ")[2])
    assert main(words[words.index(arguments[0]) :]) == 0
    assert len(pd.read_parquet(out / "turns.parquet")) == 4


def test_the_exit_status_is_that_of_this_command_s_runs(cli, stop_after):
    quick = ("prompts.limit=1", "sampling.max_new_tokens=2")
    with stop_after(1):
        cli(*quick)
    status, out, _ = cli(*quick, "cache=sink")
    assert (status, "full (stopped after" in out) == (0, True)


def test_times_that_are_a_shared_batch_s_are_not_printed(cli):
    status, out, err = cli("experiment=sampling_sweep", "sampling.max_new_tokens=2")
    assert (status, out.partition("\nMetrics")[0].count("temperature="), "tok/s" in out) == (0, 7, False)
    assert "7 runs shared batches" in err


@pytest.mark.parametrize(
    ("command", "own", "foreign"),
    [
        ("compare", "--baseline", "--verify"),
        ("rerun", "--verify", "--baseline"),
        ("resume", "--dry-run", "--verify"),
        ("report", "--scores", "--format"),
        ("export", "--format", "--scores"),
        ("chat", "--json", "--metric"),
        ("templates", "--config", "--json"),
    ],
)
def test_a_command_s_help_is_about_that_command(capsys, command, own, foreign):
    assert main([command, "--help"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith(f"usage: harness {command} ")
    assert (own in printed, foreign in printed, "sampling" in printed) == (True, False, False)


def test_wide_intervals_take_two_lines_before_a_label_is_broken(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    row = [Entry("0.0019", below="-0.00098 to +0.00099")] * 4
    Console().print(number_table(["run"], list("abcd"), [Text("load_8bit=True")], [row]))
    assert {"load_8bit=True", "-0.00098…", "+0.00099"} <= set(capsys.readouterr().out.split())


def test_progress_names_the_swept_setting(cli):
    swept = ("-m", "sampling.temperature=0.5,0.7", "prompts.message=Hi", "sampling.max_new_tokens=2")
    assert "Runs 1-2/2: temperature=0.5 and 1 more" in cli(*swept)[2]
    assert "Run 2/2: temperature=0.7" in cli(*swept, "seed=1", "runner.batch_size=1")[2]


def test_a_chat_s_status_shows_no_budget_under_a_ratio(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    status, _, printed = cli("chat", "cache=knorm", "cache.ratio=0.5", "sampling.max_new_tokens=2")
    assert status == 0
    assert re.search(r"cache peaked at \d+, ", printed)
