"""rerun --verify."""

import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch

import harness
from harness import InputError
from tests.driving import edit_journal, journal, manifest, run_folder, tokens_by_turn
from tests.internals import Sampler
from tests.models import VOCABULARY, save, tiny_model

pytestmark = pytest.mark.usefixtures("unrendered_charts", "elsewhere", "no_page")

SWEEP = ("sampling.temperature=0,1", "sampling.top_p=0.9", "prompts.limit=2", "sampling.max_new_tokens=6")


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    return harness.run([*SWEEP, f"model.name={tiny_folder}", f"out={tmp_path_factory.mktemp('saved')}"])


@pytest.fixture
def moved(original, tmp_path):
    return harness.load(shutil.copytree(original.path, tmp_path / "moved"))


@pytest.mark.usefixtures("with_page")
def test_a_moved_folder_is_identical_whole_and_for_one_run(moved, cli, tmp_path):
    before = {path: path.read_bytes() for path in moved.path.rglob("*") if path.is_file()}
    for number, (path, turns) in enumerate(((moved.path, 8), (run_folder(moved, 1), 4))):
        status, out, _ = cli("rerun", path, "--verify", f"out=again{number}")
        assert (status, out.splitlines()[-1], f"in {turns} turns" in out) == (0, "Verdict: identical", True)
    assert json.loads((tmp_path / "again0" / "verification.json").read_text())["verdict"] == "identical"
    assert {path: path.read_bytes() for path in moved.path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(("run", "token_id"), [(0, 7), (1, 7), (1, 10**9), (0, -1)])
def test_one_altered_token_is_different_and_is_shown(moved, cli, run, token_id):
    turn = journal(moved, run)[1]

    def alter(turns):
        (second,) = (line for line in turns if (line["prompt_id"], line["turn"]) == (turn["prompt_id"], 1))
        second["response_ids"][3] = second["tokens"]["token_id"][3] = token_id

    edit_journal(run_folder(moved, run), alter)
    status, out, _ = cli("rerun", moved.path, "--verify")
    assert (status, out.splitlines()[-1], out.count(": identical")) == (1, "Verdict: different", 1)
    assert f"prompt {turn['prompt_id']}, turn 1, token 3 of the response (position {len(turn['context']) + 3})" in out
    assert f"stored {token_id} " in out
    assert f"now {turn['response_ids'][3]} " in out


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda turns: turns[0]["tokens"]["token_id"].__setitem__(2, 7), "token 2: journal.jsonl holds 7"),
        (lambda turns: turns[0]["added_ids"].__setitem__(2, 7), "token 2 of the context"),
        (lambda turns: turns[0]["response_ids"].pop(), "stored the end"),
        (lambda turns: turns[0]["response_ids"].append(7), "now the end"),
        (lambda turns: turns[0].update(response="Better"), "the response text was 'Better'"),
        (lambda turns: turns[0]["tokens"]["nll"].__setitem__(2, 0.001), "the loss was 0.001"),
        (lambda turns: turns[0]["measures"].update(cache_bytes=1), "as cache_bytes, and the journal 1"),
        (lambda turns: turns.pop(), "missing from the saved run"),
        (lambda turns: turns.append(turns[0]), "in the saved journal twice"),
    ],
)
def test_any_other_edit_of_the_journal_is_different(moved, alter, message):
    edit_journal(run_folder(moved), alter)
    (check,) = harness.verify(run_folder(moved)).runs
    assert check.verdict == "different"
    assert message in check.first_difference


@pytest.mark.parametrize(
    ("name", "alter", "message"),
    [
        ("turns", lambda t: t.assign(response_ids=[[*i[:2], 7, *i[3:]] for i in t.response_ids]), "token 2: turns"),
        ("turns", lambda t: t.assign(response="Better"), "holds 'Better' as response"),
        ("turns", lambda t: t.iloc[1:], "turns.parquet lacks this row"),
        ("turns", lambda t: pd.concat([t, t.iloc[:1]]), "a row that the journal lacks"),
        ("tokens", lambda t: t.assign(token_id=t.token_id.mask(t.index == 2, 7)), "holds 7 as token_id"),
        ("tokens", lambda t: t.iloc[1:], "tokens.parquet lacks this row"),
    ],
)
def test_an_edit_of_a_table_is_different(moved, name, alter, message):
    file = moved.path / f"{name}.parquet"
    alter(pd.read_parquet(file)).to_parquet(file)
    assert message in harness.verify(run_folder(moved)).runs[0].first_difference


def test_tables_from_before_a_kill_are_no_difference(run, tmp_path, stop_after):
    with stop_after(3):
        run(*SWEEP, "out=saved")
    stale = {file: file.read_bytes() for file in (tmp_path / "saved").glob("[ts]*")}
    run(*SWEEP, "out=saved")
    for file, content in stale.items():
        file.write_bytes(content)
    assert (len(stale), harness.verify("saved").verdict) == (4, "identical")


def test_a_label_that_is_not_what_ran_is_different(moved):
    file = run_folder(moved, 1) / "manifest.json"
    file.write_text(file.read_text().replace('"sampling.temperature": 1.0', '"sampling.temperature": 1.4'))
    assert "and 1.4 in its manifest.json" in harness.verify(moved.path).runs[1].first_difference


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / "journal.jsonl").unlink(), "journal.jsonl cannot be read"),
        (lambda run: (run / "manifest.json").unlink(), "manifest.json cannot be read"),
        (shutil.rmtree, "and runs/ does not"),
        (lambda run: shutil.copytree(run, f"{run}.bak"), "are the same run"),
        (lambda run: (run / "template.jinja").write_text("{{ messages }}"), "template.jinja has been changed"),
        (
            lambda run: edit_journal(run, lambda turns: turns[0]["response_ids"].append("7")),
            "its response_ids is not valid",
        ),
    ],
)
def test_a_folder_that_has_lost_or_gained_a_part_never_passes(moved, damage, message):
    damage(run_folder(moved, 1))
    with pytest.raises(InputError, match=message):
        harness.verify(moved.path)


@pytest.mark.parametrize(("nudge", "verdict"), [(1e-4, "equal up to near ties"), (0.2, "different")])
def test_a_flipped_choice_passes_only_as_a_near_tie(run, cli, tmp_path, nudge, verdict):
    """Every token gets a twin whose logit is a hair lower in one model and higher in the other."""
    half = VOCABULARY // 2
    for name, sign in (("before", -1), ("after", 1)):
        model = tiny_model()
        model.lm_head.weight.data[half:] = model.lm_head.weight.data[:half] * (1 + sign * nudge)
        save(tmp_path / name, model)
    saved = run("model.name=before", "prompts.limit=2", "sampling.max_new_tokens=5", "cache=sink", "cache.budget=16")
    status, out, _ = cli("rerun", saved.path, "model.name=after", "--verify", "out=again")
    assert (status, out.splitlines()[-1]) == (int(verdict == "different"), f"Verdict: {verdict}")
    assert "token 0 of the response" in out
    assert "model.sha256 was" in out
    (check,) = json.loads((tmp_path / "again" / "verification.json").read_text())["runs"]
    assert check["near_ties"] == (0 if status else len(saved.tokens))


def test_a_rerun_that_goes_wrong_by_itself_is_no_near_tie(moved, monkeypatch):
    """Feeding the stored tokens finds nothing amiss, so the rerun's own token has to be judged too."""

    def faulty(self, choice, logits, row):
        return replace(choice, token_id=(choice.token_id + 1) % VOCABULARY)

    monkeypatch.setattr(Sampler, "review", faulty)  # ReplaySampler overrides it
    assert [check.verdict for check in harness.verify(moved.path).runs] == ["different"] * 2


def test_what_changed_in_the_environment_is_shown(moved, cli):
    file = run_folder(moved, 1) / "manifest.json"
    file.write_text(file.read_text().replace(f'"torch": "{torch.__version__}"', '"torch": "1.0"'))
    status, out, err = cli("rerun", run_folder(moved, 1), "seed=1", "--verify")
    assert status == 1
    assert "seed was 0, now 1" in out
    assert "torch was 1.0, now" in out
    assert "torch was 1.0, now" in err


def test_scores_are_verified_by_their_losses(run):
    saved = run("task=score", "prompts.limit=1", "cache=sink", "cache.budget=8")
    verdicts = [
        harness.verify(saved.path, change).verdict for change in ([], ["runner.chunk_size=3"], ["cache.budget=9"])
    ]
    assert verdicts == ["identical", "equal up to near ties", "different"]


def test_turns_that_only_one_side_has_are_counted_and_never_pass_for_checked(run, moved, tmp_path, stop_after):
    (check,) = harness.verify(run_folder(moved), ["prompts.limit=1"]).runs
    assert (check.verdict, check.turns, check.unchecked_turns) == ("identical", 2, 2)
    assert harness.verify(run_folder(moved), ["prompts.message=Hi"]).verdict == "different"
    with stop_after(1):
        run(*SWEEP, "out=partial")
    assert [(check.turns, check.unchecked_turns) for check in harness.verify("partial").runs] == [(1, 3), (0, 4)]
    with pytest.raises(InputError, match="nothing to verify"):
        harness.verify(run_folder(harness.load("partial"), 1))


def test_a_folder_is_never_verified_against_a_copy_of_itself(original, moved, stop_after):
    with pytest.raises(InputError, match="generates afresh"):
        harness.verify(original.path, [f"out={moved.path}"])
    with stop_after(3):
        harness.verify(original.path, ["out=again"])
    assert harness.verify(original.path, ["out=again"]).verdict == "identical"
    with pytest.raises(InputError, match="generates afresh"):
        harness.verify(original.path, ["out=again"])


@pytest.mark.usefixtures("with_page")
def test_a_run_keeps_its_kind_of_draws_when_it_is_resumed_or_repeated_elsewhere(run, tmp_path, monkeypatch, stop_after):
    sweep = ("sampling=nucleus", "prompts.limit=2", "sampling.max_new_tokens=6", "runner.batch_size=1")
    on_cpu = run(*sweep)
    with monkeypatch.context() as patch:
        patch.setattr("harness.providers.local.driver.default_draws", lambda device: "device")
        on_gpu = run(*sweep)
        with stop_after(1):
            run(*sweep, f"out={tmp_path / 'broken'}")
        assert harness.verify(on_cpu.path).verdict == "identical"
    assert [manifest(results)["draws"] for results in (on_cpu, on_gpu)] == ["host", "device"]
    assert tokens_by_turn(on_cpu) != tokens_by_turn(on_gpu) == tokens_by_turn(harness.resume(tmp_path / "broken"))
    assert harness.verify(on_gpu.path).verdict == "identical"
    assert any(
        "random draws" in caveat for caveat in harness.report(on_cpu.path, on_gpu.path, out=tmp_path / "both").caveats
    )


@pytest.mark.parametrize(("shifted", "verdict"), [(1, "equal up to near ties"), (6, "different")])
def test_losses_that_differ_are_not_identical_under_a_wide_tolerance(run, shifted, verdict):
    saved = run("model.dtype=bfloat16", "prompts.limit=1", "sampling.max_new_tokens=6", "sampling.min_new_tokens=6")
    for table in saved.path.glob("[!.]*.*"):
        table.unlink()
    (run_folder(saved) / "metrics.json").unlink()

    def shift(turns):
        for turn in turns:
            turn["tokens"]["nll"][:shifted] = [nll + 0.9 for nll in turn["tokens"]["nll"][:shifted]]

    edit_journal(run_folder(saved), shift)
    assert harness.verify(saved.path).verdict == verdict
