"""A sweep that was stopped, failed or was killed must not look whole."""

import os
import shlex
import signal

import pytest

import harness
from tests.driving import edit_journal, run_folder
from tests.internals import recorder

pytestmark = pytest.mark.usefixtures("unrendered_charts")

SHORT = ["prompts.path=examples/sums.csv", "prompts.limit=3", "sampling.max_new_tokens=2", "runner.batch_size=1"]


def test_a_stopped_sweep_opens_with_its_count_and_a_command_that_finishes_it(
    run, stop_after, cli, open_report, tmp_path
):
    out = tmp_path / "my sweep"
    sweep = ["sampling.temperature=0.25,0.7,1,1.5", "sampling.top_p=0.9,1", "metrics=examples.my_metrics.words"]
    with stop_after(8):
        run(*SHORT, *sweep, f"out='{out}'")
    page = open_report(harness.report(out).path)
    assert page.inner_text("body").startswith("2 of 8 runs finished.")
    stopped, waiting = page.locator("#unfinished li").all_inner_texts()
    assert stopped == "Stopped after 2 of 3 turns: temperature=0.7 top_p=0.9"
    assert (waiting.startswith("Not started"), waiting.count("temperature")) == (True, 5)
    assert (
        page.locator("#answers .run-name").nth(2).inner_text()
        == "temperature=0.7 top_p=0.9 (stopped after 2 of 3 turns)"
    )

    assert page.is_visible("#resume")
    assert cli(*shlex.split(page.inner_text("#resume"))[1:])[0] == 0
    harness.report(out)
    page.reload()
    assert (page.locator("#unfinished").count(), "8 of 8 runs finished" in page.inner_text("header")) == (0, True)


def test_a_failed_run_shows_its_cause_as_text(run, open_report, monkeypatch):
    record = recorder.RunRecorder.record

    def failing(self, turn):
        if self.run.spec.sampling.temperature == 1:
            raise ValueError("the <b>weights</b> melted")
        record(self, turn)

    monkeypatch.setattr(recorder.RunRecorder, "record", failing)
    results = run(*SHORT, "sampling.temperature=0.5,1")
    harness.report(results.path)
    page = open_report(results.path)
    assert page.inner_text("body").startswith("1 of 2 runs finished.")
    assert page.inner_text("#unfinished li").startswith(
        "Failed: temperature=1.0\nValueError: the <b>weights</b> melted"
    )


def test_a_run_whose_journal_lost_its_end_is_unfinished(run, open_report):
    results = run(*SHORT)
    edit_journal(run_folder(results), list.pop)
    harness.report(results.path)
    assert open_report(results.path).inner_text("body").startswith("0 of 1 run finished.")


def die_at_the_first_turn():
    recorder.append_turn = lambda run, turn: os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_leaves_no_older_page_or_figure(run, start, tiny_folder, open_report):
    out = run(*SHORT, "sampling.temperature=0.5", "runner.report=true").path
    (out / "figures" / "mine.png").touch()
    assert (out / "report.html").is_file() and len(list(out.glob("figures/*"))) > 1
    words = ["-m", f"model.name={tiny_folder}", "model.device=cpu", f"out={out}", *SHORT, "sampling.temperature=1,2"]
    assert start(*words, prepare=die_at_the_first_turn).wait()[0] == -signal.SIGKILL
    assert ((out / "report.html").exists(), list(out.glob("figures/*"))) == (False, [out / "figures" / "mine.png"])
    harness.report(out)
    assert open_report(out).inner_text("body").startswith("1 of 3 runs finished.")


def test_a_stopped_sweep_s_names_keep_a_key_whose_other_values_did_not_finish(run, stop_after, cli, tmp_path):
    out = tmp_path / "stopped"
    with stop_after(7):
        run(*SHORT, "sampling.temperature=0.25,0.7", "sampling.top_p=0.9,0.8", f"out={out}")
    names = {"temperature=0.25 top_p=0.9", "temperature=0.25 top_p=0.8"}
    assert set(harness.load(out).ranking["setting"]) == names
    harness.export(out, format="markdown", to=tmp_path / "paper")
    harness.export(out, format="markdown", rows="setting", metric="accuracy", to=tmp_path / "settings.md")
    harness.export(out, format="markdown", rows="top_p", metric="accuracy", to=tmp_path / "top_p.md")
    texts = [
        (tmp_path / name).read_text().replace("\\", "") for name in ("paper/ranking.md", "settings.md", "top_p.md")
    ]
    assert all(name in text for name in names for text in texts[:2])
    assert "These runs all have sampling.temperature=0.25." in texts[2]
    printed = cli("compare", out, "--metric", "accuracy")[1]
    assert "Differences are from temperature=0.25 top_p=" in " ".join(printed.split())
