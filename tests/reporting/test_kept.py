"""`kept` as a command, and on the page."""

import html
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import harness
from harness.analysis.featured import featured_turns
from harness.commands import kept as command
from harness.providers.local import kept as finding
from harness.store.kept import Kept, save_kept
from tests.driving import journal, run_folder, write_prompts

pytestmark = pytest.mark.usefixtures("no_charts")

FILLER = "The ferry left the harbour at dawn. " * 12
CACHES = ("cache=full,sink,h2o", "cache.budget=32")


@pytest.fixture
def sweep(run, tmp_path, monkeypatch):
    """A prompt that states its answer early on, beside some markup and a control character."""
    monkeypatch.setattr(command, "_LEAST_S", 600)
    asked = f"{FILLER}The code <b>is\x1b[2J 4711. {FILLER}What is it?"
    prompts = write_prompts(
        tmp_path / "p.jsonl", {"id": "code", "turns": ["Hi", asked], "reference": ["Hello", "4711"]}
    )
    keys = (f"prompts.path={prompts}", "sampling.max_new_tokens=4", "sampling.min_new_tokens=4")
    return lambda *overrides: run(*keys, *overrides)


def page_of(results):
    return (results.path / "report.html").read_text("utf-8")


def test_python_takes_the_only_run_that_evicted_and_the_first_featured_turn(sweep):
    results = sweep("cache=full,sink", "cache.budget=32")
    prompt_id, turn, _ = featured_turns(results)[0]
    table = harness.kept(results.path)
    assert list(table) == ["position", "text", "kept_share"]
    assert table.equals(harness.kept(results.path, results.summary["run_id"][1], prompt_id, turn))
    assert len(harness.kept(results.path, "sink", "code")) == len(journal(results, 1)[-1]["context"])


def test_what_cannot_be_shown_is_named(sweep, cli):
    out = sweep(*CACHES).path
    for options, cause in [
        ({}, r"2 fit. Name one by run_id: \w+ \(sink\) and \w+ \(h2o\)"),
        ({"run_id": "snk"}, r"No run has the id, label or cache snk. The runs are \w+ \(full\)"),
        ({"run_id": "sink", "prompt_id": 7}, "no prompt with the id 7 among 1 prompt such as code"),
        ({"run_id": "sink", "prompt_id": "code", "turn": 2}, "Prompt code has no turn 2.* the last is 1"),
        ({"run_id": "sink", "sample": 1}, "No prompt has a sample 1"),
        ({"run_id": "sink", "turn": "1"}, "turn takes a whole number"),
        ({"run_id": "sink", "overrides": ["cache.budget=8"]}, "takes only model.name and model.device"),
    ]:
        with pytest.raises(harness.InputError, match=cause):
            harness.kept(out, **options)
    formats = Path(__file__).parents[1] / "formats" / "3"
    for words, cause in [
        ([formats / "served"], "ran on a server"),
        ([formats / "speed"], "random tokens"),
        ([out, "--turn", "last"], "--turn takes a turn's number"),
        ([out, "out=x"], "takes no out"),
    ]:
        status, _, errors = cli("kept", *words)
        assert status == 2
        assert cause in errors


def test_the_terminal_needs_no_colour(sweep, cli):
    out = sweep(*CACHES).path
    status, text, _ = cli("kept", out, "--id", "code")
    assert status == 0
    assert re.findall(r"^(\w+): ", text, re.MULTILINE) == ["sink", "h2o"]
    assert re.search(r'The reference "4711" at position \d+ was held by no head', " ".join(text.split()))
    assert re.search(r"\[\.\.\. \d+ tokens, held by no head \.\.\.\]", text)
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80

    lines = cli("kept", out, "--id", "code", "--run-id", "sink", "--all")[1].splitlines()
    shown = [(line[10:], lines[number + 1][10:]) for number, line in enumerate(lines) if re.match(r" +\d+ ", line)]
    table = harness.kept(out, "sink", "code")
    held = "".join(letter for line, bars in shown for letter, bar in zip(line, bars, strict=True) if bar == "█")
    assert held == "".join(table["text"][table["kept_share"] == 1]).replace("\n", "\\n")
    assert "is\\x1b[2J 4711" in "".join(line for line, _ in shown)


def test_colour_takes_the_place_of_the_bars_unless_it_is_turned_off(sweep, cli, monkeypatch):
    out = sweep("cache=sink", "cache.budget=32").path
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.delenv("NO_COLOR", raising=False)
    coloured = cli("kept", out, "--id", "code", "--all")[1]
    monkeypatch.setenv("NO_COLOR", "1")
    plain = cli("kept", out, "--id", "code", "--all")[1]
    assert ("48;5;" in coloured, "····" in coloured) == (True, False)
    assert ("48;5;" in plain, "····" in plain) == (False, True)


def test_a_long_context_of_many_shades_stays_short(sweep, cli):
    results = sweep("cache=sink", "cache.budget=32")
    texts = [" word"] * 50_000 + [" 4711"] + [" word"] * 49_999
    holders = np.random.default_rng(0).integers(0, 257, len(texts))
    for turn in results.runs[0].turns:
        save_kept(results.runs[0], turn, Kept(texts, holders, 256, has_windows=False))
    text = cli("kept", results.path, "--id", "code")[1]
    assert len(text.splitlines()) < 80
    assert " 4711" in text.partition("[...")[2]
    assert "held by 50% of heads on average" in text
    assert len(page_of(harness.report(results.path))) < 200_000
    assert sum(file.stat().st_size for file in (results.path / "kept").iterdir()) < 250_000


def test_a_sweep_stores_what_its_page_shows_and_a_report_needs_no_torch(sweep, loads):
    results = sweep(*CACHES, "runner.report=true")
    assert len(loads) == 1
    page = page_of(results)
    assert page.count('class="kept-bar"') == 2
    assert 'class="held0 stated"' in page
    assert "<b>is" not in page
    assert "To add what each cache kept" not in page
    program = (
        f"import sys, harness; harness.kept({str(results.path)!r}, 'h2o', 'code'); "
        "from harness.views.page.writing import write_page; "
        f"write_page(harness.load({str(results.path)!r}), []); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[2])
    assert page_of(results).count('class="kept-bar"') == 2


@pytest.mark.parametrize("loss", ["no time", "no report", "deleted", "damaged"])
def test_the_page_s_command_adds_what_it_lacks(sweep, cli, monkeypatch, loss):
    if loss == "no time":
        monkeypatch.setattr(command, "_LEAST_S", 0)
        monkeypatch.setattr(command, "_SHARE_OF_SWEEP", 0)
    results = sweep(*CACHES, f"runner.report={loss != 'no report'}")
    if loss == "deleted":
        shutil.rmtree(results.path / "kept")
    elif loss == "damaged":
        lines = run_folder(results, 2) / "kept.jsonl"
        lines.write_text(lines.read_text().replace('"heads": 4', '"heads": 0') + "\n{torn")
    page = page_of(harness.report(results.path))
    assert page.count('class="kept-bar"') == (loss in ("no time", "damaged"))  # sink's takes no time
    (commands,) = re.findall(r'class="kept-lacking.*?<pre>(.*?)</pre>', page, re.DOTALL)
    for line in html.unescape(commands).splitlines():
        words = shlex.split(line)
        assert cli(*words[words.index("kept" if "kept" in words else "report") :])[0] == 0
    assert page_of(results).count('class="kept-bar"') == 2


def test_compare_stores_it_too(sweep):
    results = harness.compare(sweep(*CACHES).path)
    assert page_of(results).count('class="kept-bar"') == 2


def test_a_failure_spares_the_sweep_and_its_page(sweep, monkeypatch, capsys):
    def fail(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr(finding, "_replay", fail)
    results = sweep(*CACHES, "runner.report=true")
    assert set(results.summary["status"]) == {"done"}
    assert "the page lacks some of what the caches kept" in capsys.readouterr().err
    assert page_of(results).count('class="kept-bar"') == 1
    with pytest.raises(harness.RunError, match="no room"):
        harness.kept(results.path, "h2o", "code")
