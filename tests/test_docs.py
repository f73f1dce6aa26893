import re
import shlex
from pathlib import Path

import pytest

from harness.cli import main
from harness.config.keys import KNOWN

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = [line for page in PAGES for line in re.findall(r"^python run\.py (.+)$", page.read_text(), re.MULTILINE)]


def named_in(page):
    return set(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_documented_commands_run(command, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main([*shlex.split(command), f"model.name={tiny_folder}", f"out={tmp_path}"]) == 0
    assert (tmp_path / "summary.csv").is_file()


def test_every_key_is_documented():
    assert KNOWN - named_in("configuration.md") == set()


def test_every_column_is_documented(run):
    results = run("prompts.message=Hi", "sampling.max_new_tokens=1")
    assert {*results.turns, *results.tokens, *results.summary} - named_in("results.md") == set()
