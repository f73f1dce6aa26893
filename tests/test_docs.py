import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import harness
from harness.cli import main
from harness.commands.parsing import ANALYSES, LOOKUPS, SAVED_COMMANDS
from harness.settings.keys import KNOWN_KEYS
from tests.config.test_sweep import cells

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_in(page):
    lines = re.findall(r"^python run\.py (.+)$", page.read_text(), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def named_in(page):
    return set(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))


def figures_of(*tables):
    """Their columns, with the two bounds of an interval under the name of its figure."""
    return {re.sub("_(low|high)$", "", name) for table in tables for name in table}


@pytest.mark.parametrize("page", [page for page in PAGES if commands_in(page)], ids=lambda page: page.name)
def test_a_page_s_commands_run_in_order(page, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for command in commands_in(page):
        model = [] if command[0] in (*SAVED_COMMANDS, *ANALYSES, *LOOKUPS) else [f"model.name={tiny_folder}"]
        # The launchers have tests of their own, and one of them needs a cluster.
        plan_only = ["--dry-run"] if any(word.startswith("hydra/launcher") for word in command) else []
        undrawn = ["runner.report=false"] if model and command[0] not in ("chat", "templates") else []
        assert main([*command, *model, *plan_only, *undrawn]) == 0, command
    makes_runs = any(command[0] not in ("chat", "templates") for command in commands_in(page))
    assert any(tmp_path.glob("outputs/*/summary.csv")) == makes_runs


def test_the_documented_chat_program_runs(tiny_folder, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "chat.md").read_text(), re.DOTALL)
    exec(program.replace("ChatModel({", f"ChatModel({{'model.name': {str(tiny_folder)!r}, "), {})
    assert "('What is my name?', " in capsys.readouterr().out


def test_the_documented_config_file_composes(tmp_path):
    (example,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / "configuration.md").read_text(), re.DOTALL)
    (tmp_path / "mine.yaml").write_text(example)
    (tmp_path / "common.yaml").write_text("cache.sinks: 2")
    found = [(cell.seed, cell.cache.budget, cell.cache.sinks) for cell in cells(config=tmp_path / "mine.yaml")]
    assert found == [(seed, 128, 2) for seed in range(3)]


def test_every_key_is_documented():
    assert KNOWN_KEYS - named_in("configuration.md") == set()


def test_every_column_is_documented(run):
    results = run("prompts.message=Hi", "sampling.max_new_tokens=1")
    summarised = figures_of(results.summary, results.metrics, results.ranking)
    assert {*results.turns, *results.tokens, *summarised} - named_in("results.md") - named_in("metrics.md") == set()
    compared = figures_of(results.comparison, results.paired_turns, results.recall, results.decision)
    assert compared - named_in("comparison.md") - named_in("results.md") == set()
    assert figures_of(results.speed) - named_in("speed.md") - named_in("results.md") == set()


def test_kept_s_columns_are_documented(run):
    table = harness.kept(run("prompts.message=Hi", "sampling.max_new_tokens=1").path)
    assert set(table) <= named_in("kept.md")
