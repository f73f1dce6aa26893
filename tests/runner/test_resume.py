"""Going on in a folder that holds runs."""

import contextlib
import json
import shutil
import time

import pandas as pd
import pytest

import harness
from harness import InputError
from harness.engine.models import checkpoint
from harness.store.claims import Claim
from tests.driving import edit_journal, run_folder, tokens_by_turn, write_prompts
from tests.internals import recorder
from tests.models import save, tiny_model
from tests.runner.test_batching import SMALL

pytestmark = pytest.mark.usefixtures("no_table_files")

COUNTS = ["finish_reason", "response", "context_tokens", "prefill_tokens", "cache_bytes", "evicted_tokens"]
STOPS = ",".join(f"'{first}{second}'" for first in "aeio" for second in " stnr")


@pytest.mark.parametrize(
    "overrides",
    [
        "cache=full",
        "cache=sink cache.budget=20 sampling.repetition_penalty=1.5",
        "cache=window cache.budget=20 template.history=render",
        "cache=recompute cache.budget=20",
        "cache=rkv cache.budget=20 cache.interval=1",
        "runner.on_overflow=truncate",
        "runner.on_overflow=stop",
    ],
)
def test_a_continuous_conversation_goes_on_with_the_same_tokens_and_counts(run, tmp_path, overrides):
    """Pitfall: output depends on a resume. The journal is cut inside a line, as a kill leaves it."""
    folder = save(tmp_path / "m", tiny_model(max_position_embeddings=150 if "overflow" in overrides else 1024))
    common = (f"model.name={folder}", "prompts.conversation=continuous", "prompts.limit=3", *overrides.split())
    common += ("sampling=nucleus", "sampling.max_new_tokens=3", f"sampling.stop=[{STOPS}]")
    unbroken = run(*common)
    assert "stop" in set(unbroken.turns["finish_reason"][:5])
    assert unbroken.turns["finish_reason"][:5].nunique() > 1
    for kept in (1, 3, 5):
        out = shutil.copytree(unbroken.path, tmp_path / f"cut{kept}")
        (journal,) = out.glob("runs/*/journal.jsonl")
        lines = journal.read_bytes().splitlines(keepends=True)
        journal.write_bytes(b"".join(lines[:kept]) + lines[kept][:40] + b"\0\xff")
        resumed = run(*common, f"out={out}")
        assert journal.read_bytes().startswith(b"".join(lines[:kept]))
        assert tokens_by_turn(resumed) == tokens_by_turn(unbroken)
        assert resumed.turns[COUNTS].equals(unbroken.turns[COUNTS])
        assert resumed.tokens["nll"].tolist() == pytest.approx(unbroken.tokens["nll"].tolist(), abs=2e-4)


def test_scoring_goes_on_with_the_texts_that_are_left(run, tmp_path, stop_after, fed):
    common = ("task=score", "prompts.limit=2", "runner.batch_size=1", f"out={tmp_path / 'o'}")
    with stop_after(3):
        run(*common)
    results = run(*common)
    assert len(tokens_by_turn(results)) == 4
    assert sum(map(sum, fed)) == len(results.tokens)


def test_an_added_value_runs_only_its_cells_and_a_finished_sweep_loads_nothing(run, loads):
    first = run(*SMALL)
    journals = {path: path.read_bytes() for path in first.path.glob("runs/*/journal.jsonl")}
    grown = run(*SMALL, "seed=3,0,1,2", f"out={first.path}")
    assert grown.summary["seed"].tolist() == [0, 1, 2, 3]
    assert {path: path.read_bytes() for path in journals} == journals
    assert tokens_by_turn(run(*SMALL, "seed=range(4)", f"out={first.path}")) == tokens_by_turn(grown)
    assert len(loads) == 2


def test_another_batch_size_is_a_new_run_beside_the_old(run):
    first = run(*SMALL, "seed=0", "runner.batch_size=1")
    for sizes in ("3", "1,3"):
        grown = run(*SMALL, "seed=0", f"runner.batch_size={sizes}", f"out={first.path}")
        assert grown.summary["runner.batch_size"].tolist() == [1, 3]
        assert grown.turns.groupby("run_id", sort=False)["batch_size"].max().tolist() == [1, 3]


def test_the_dtype_of_the_first_start_holds_and_a_new_environment_is_reported(run, tmp_path, stop_after, monkeypatch):
    with stop_after(2):
        run(*SMALL, f"out={tmp_path / 'o'}")
    versions = recorder.versions() | {"torch": "99"}
    monkeypatch.setattr(recorder, "versions", lambda spec: versions)
    monkeypatch.setattr(checkpoint, "choose_dtype", lambda asked, *_: "bfloat16" if asked == "auto" else asked)
    results = run(*SMALL, "seed=range(4)", f"out={tmp_path / 'o'}")
    assert results.summary[["dtype", "status"]].to_numpy().tolist() == [["float32", "done"]] * 4
    assert any("they differ in torch" in caveat for caveat in results.caveats)


@pytest.mark.parametrize("changed", ["p.jsonl", "t.jinja"])
def test_a_file_that_changed_is_refused_and_resume_needs_no_file(run, tmp_path, stop_after, changed):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    path = write_prompts(tmp_path / "p.jsonl", ["Hello", "More"], ["Hello again"])
    common = (*SMALL, f"prompts.path={path}", "template=jinja", f"template.path={tmp_path / 't.jinja'}")
    with stop_after(2):
        run(*common, f"out={tmp_path / 'o'}")
    expected = tokens_by_turn(run(*common))
    file = tmp_path / changed
    file.write_text(file.read_text().replace("Hello", "Bye").replace("[{{", "({{"))
    for added in ((), ("prompts.limit=1", "cache=sink", f"prompts.path={tmp_path}/o/../p.jsonl")):
        with pytest.raises(InputError, match=f"{changed} has changed since"):
            run(*common, *added, f"out={tmp_path / 'o'}")
    file.unlink()
    assert tokens_by_turn(harness.resume(tmp_path / "o")) == expected


def test_a_journal_that_does_not_follow_is_never_continued(run, tmp_path, stop_after):
    common = ("prompts.limit=1", "sampling.max_new_tokens=3", f"out={tmp_path / 'o'}")
    with stop_after(1):
        run(*common)
    edit_journal(run_folder(harness.load(tmp_path / "o")), lambda turns: turns[0]["added_ids"].pop())
    summary = run(*common).summary
    assert (summary["turns"].item(), "does not follow" in summary["error"].item()) == (1, True)


@pytest.mark.usefixtures("with_table_files")
def test_two_processes_share_a_folder(run, start, tiny_folder, tmp_path):
    sweep = (*SMALL, f"model.name={tiny_folder}", "model.device=cpu", "seed=range(6)", "runner.batch_size=3")
    commands = [start("-m", *sweep, "runner.report=false", f"out={tmp_path / 'o'}") for _ in range(2)]
    assert [command.wait()[0] for command in commands] == [0, 0]
    assert tokens_by_turn(harness.load(tmp_path / "o")) == tokens_by_turn(run(*sweep))
    assert len(pd.read_parquet(tmp_path / "o" / "turns.parquet")) == 36


def test_a_run_that_another_process_holds_is_left_alone_and_then_taken_over(
    run, start, tiny_folder, tmp_path, stop_after
):
    sweep = (*SMALL, f"model.name={tiny_folder}", "model.device=cpu", f"out={tmp_path / 'o'}")
    with stop_after(1):
        run(*sweep)
    held, *others = (run_folder(harness.load(tmp_path / "o"), index) for index in range(3))
    claim = Claim(held)
    claim.hold(range(3))
    with contextlib.ExitStack() as stack:
        stack.callback(claim.release)
        before, process = (held / "journal.jsonl").read_bytes(), start("-m", *sweep, "runner.report=false").process
        while process.is_alive() and any(
            json.loads((o / "manifest.json").read_text())["status"] != "done" for o in others
        ):
            time.sleep(0.01)
        assert (process.is_alive(), (held / "journal.jsonl").read_bytes()) == (True, before)
    process.join()
    assert harness.load(tmp_path / "o").summary[["status", "turns"]].to_numpy().tolist() == [["done", 6]] * 3


def test_a_run_that_moves_to_another_device_says_so(run, tmp_path, stop_after):
    """The saved runs are made to look as if `auto` had found a GPU."""
    sweep = (*SMALL, "seed=0,1", "runner.batch_size=1", "model.device=auto", f"out={tmp_path / 'o'}")
    with stop_after(1):
        run(*sweep)
    device = harness.load(tmp_path / "o").summary["device"][0]
    for file in (tmp_path / "o").glob("runs/*/[cm]*"):
        file.write_text(file.read_text().replace(f'device": "{device}"', 'device": "cuda:9"'))
        file.write_text(file.read_text().replace(f"device: {device}", "device: cuda:9"))
    results = harness.resume(tmp_path / "o")
    assert results.summary[["device", "status"]].to_numpy().tolist() == [["cuda:9", "done"], [device, "done"]]
    assert f"device: {device}" in (run_folder(results, 1) / "config.yaml").read_text()
    assert f"seed=0: it ran on cuda:9 and then {device}" in results.caveats[0]


def test_resume_follows_a_moved_model_and_refuses_other_changes(run, tmp_path, stop_after):
    with stop_after(1):
        run(*SMALL, f"model.name={save(tmp_path / 'm')}", f"out={tmp_path / 'o'}")
    moved = f"model.name={(tmp_path / 'm').rename(tmp_path / 'moved')}"
    with pytest.raises(InputError, match="Use rerun"):
        harness.resume(tmp_path / "o", [moved, "sampling.max_new_tokens=3"])
    assert harness.resume(tmp_path / "o", [moved]).summary["status"].tolist() == ["done"] * 3


def test_a_model_that_failed_to_load_can_be_mended(cli, tiny_folder, tmp_path):
    broken = shutil.copytree(tiny_folder, tmp_path / "broken")
    (broken / "model.safetensors").write_text("torn")
    sweep = ("-m", *SMALL, "seed=0", f"model.name={tiny_folder},{broken}")
    assert cli(*sweep)[0] == 1
    save(broken)
    assert cli(*sweep)[0] == 0
