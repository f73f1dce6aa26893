"""Pitfall: a rerun differs, because something has changed since."""

import datetime
import shutil
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
from huggingface_hub import constants

import harness
from harness import InputError
from harness.config import hydra_bridge
from harness.prompts.templates import selection
from tests.driving import journal, manifest, run_folder, tokens_by_turn, write_prompts
from tests.models import VOCABULARY, byte_tokenizer, save, tiny_model

pytestmark = pytest.mark.usefixtures("elsewhere")

QUICK = ("prompts.limit=2", "sampling.max_new_tokens=4")


def test_neither_presets_nor_files_nor_the_working_folder_matter(run, tmp_path, monkeypatch):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    write_prompts(tmp_path / "p.jsonl", {"id": "007", "turns": ["Hi", "More"], "level": [1]}, ["Bye"])
    files = ("prompts.path=p.jsonl", "template=jinja", "template.path=t.jinja")
    saved = run(*QUICK, *files, "cache=full,sink", "cache.budget=8", "sampling=nucleus")
    expected, levels = tokens_by_turn(saved), saved.turns["meta.level"]
    moved = saved.path.rename(tmp_path / "moved")
    (tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    (tmp_path / "p.jsonl").unlink()
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with monkeypatch.context() as patch:
        patch.setattr(hydra_bridge, "CONFIGS", tmp_path / "no_configs")
        again = harness.rerun(moved)
    assert (tokens_by_turn(again), again.turns["meta.level"].equals(levels)) == (expected, True)

    presets = shutil.copytree(hydra_bridge.CONFIGS, tmp_path / "configs")
    (presets / "sampling" / "greedy.yaml").write_text("repetition_penalty: 5")
    monkeypatch.setattr(hydra_bridge, "CONFIGS", presets)
    one = harness.run(config=moved / "runs" / saved.summary["run_id"][1] / "config.yaml")
    assert tokens_by_turn(one).items() < expected.items()


def test_a_config_on_its_own_refuses_files_that_have_changed(run, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    write_prompts(tmp_path / "p.jsonl", ["Hi"])
    model = save(tmp_path / "m")
    saved = run(*QUICK, f"model.name={model}", "prompts.path=p.jsonl", "template=jinja", "template.path=t.jinja")
    config = shutil.copy(run_folder(saved) / "config.yaml", tmp_path / "copy.yaml")
    (model / "trainer_state.json").write_text("{}")
    assert tokens_by_turn(harness.run(config=config)) == tokens_by_turn(saved)

    write_prompts(tmp_path / "p.jsonl", ["Bye"])
    save(model, tiny_model(initializer_range=0.2))
    (tmp_path / "t.jinja").write_text("{{ messages[-1].content }}?")
    accepted = []
    for group in ("prompts", "model", "template"):
        with pytest.raises(InputError, match=f"(?s)has changed.*{group}.sha256=null"):
            harness.run(accepted, config=config)
        accepted.append(f"{group}.sha256=null")
    assert byte_tokenizer().decode(journal(harness.run(accepted, config=config))[0]["context"]) == "<s>Bye?"


def test_a_model_folder_is_known_by_its_content(run, tmp_path, capsys):
    saved = run(*QUICK, f"model.name={save(tmp_path / 'm')}")
    (tmp_path / "m").rename(tmp_path / "moved")
    with pytest.raises(InputError, match="There is no folder"):
        harness.rerun(saved.path)
    assert tokens_by_turn(harness.rerun(saved.path, ["model.name=moved"])) == tokens_by_turn(saved)
    assert "not the saved model" not in capsys.readouterr().err
    harness.rerun(saved.path, [f"model.name={save(tmp_path / 'other', tiny_model(initializer_range=0.2))}"])
    assert "not the saved model" in capsys.readouterr().err


def test_the_hub_s_main_branch_may_move(run, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--owner--tiny"
    (repository / "refs").mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(commit, model):
        save(repository / "snapshots" / commit, model)
        (repository / "refs" / "main").write_text(commit)

    common = (*QUICK, "model.name=owner/tiny", "sampling=nucleus")
    publish("a" * 40, tiny_model())
    saved = run(*common)
    publish("b" * 40, tiny_model(initializer_range=0.2))
    assert list(tokens_by_turn(run(*common)).values()) != list(tokens_by_turn(saved).values())
    assert tokens_by_turn(harness.rerun(saved.path)) == tokens_by_turn(saved)
    assert manifest(run(*common, "seed=0,1", f"out={saved.path}"), 1)["model_commit"] == "a" * 40
    assert manifest(harness.rerun(saved.path, ["model.revision=main"]))["model_commit"] == "b" * 40


def test_the_date_that_a_template_prints_stays(run, tmp_path, monkeypatch):
    def on(day):
        today = SimpleNamespace(today=lambda: datetime.date(2020, 1, day))
        monkeypatch.setattr(selection, "datetime", SimpleNamespace(date=today))

    dated = byte_tokenizer("{{ strftime_now('%d %b') }} {{ messages[-1].content }}")
    common = ("prompts.message=Hi", "sampling=nucleus", "sampling.max_new_tokens=1")
    common += (f"model.name={save(tmp_path / 'm', tokenizer=dated)}",)
    on(1)
    saved = run(*common)
    on(2)
    later = [(harness.rerun(saved.path), 0), (run(*common, "seed=0,1", f"out={saved.path}"), 1), (run(*common), 0)]
    assert [dated.decode(journal(*pair)[0]["context"]) for pair in later] == ["01 Jan Hi", "01 Jan Hi", "02 Jan Hi"]
    assert manifest(harness.rerun(saved.path, ["template=raw"]))["settings"].get("template.date") is None
    with pytest.raises(InputError, match="prints no date"):
        run(*QUICK, "template.date=2020-01-01")


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("sampling.temperature=0.5", {"sampling.temperature": 0.5}),
        ("cache.budget=32", {"cache.budget": 32}),
        ("prompts.limit=1", {"prompts.limit": 1}),
        ("prompts.limit=3", {"prompts.limit": 3}),
        ("template=vicuna", {"template.kind": "fastchat", "template.name": "vicuna_v1.1"}),
        ("cache=window", {"cache._target_": "harness.cache.Window", "cache.name": "window", "cache.sinks": None}),
    ],
)
def test_an_override_changes_only_what_it_names(run, override, changed):
    first = (*QUICK, "cache=sink", "cache.budget=16", "sampling=nucleus", "sampling.top_k=9", "seed=5")
    saved = run(*first)
    again = harness.rerun(saved.path, [override])
    before, after = manifest(saved)["settings"], manifest(again)["settings"]
    assert {key: after.get(key) for key in before | after if before.get(key) != after.get(key)} == changed
    assert tokens_by_turn(again) == tokens_by_turn(run(*first, override))


def test_a_rerun_selects_from_its_copy_and_never_passes_it_off_as_the_whole_file(run, tmp_path):
    records = [{"id": name, "category": name[0], "turns": ["Hi"]} for name in ("a1", "a2", "b1", "b2")]
    path = write_prompts(tmp_path / "p.jsonl", *records)
    whole = run(f"prompts.path={path}", "sampling.max_new_tokens=1")
    part = run(f"prompts.path={path}", "sampling.max_new_tokens=1", "prompts.categories=[a,b]", "prompts.limit=2")
    path.unlink()
    assert harness.rerun(whole.path, ["prompts.categories=b"]).turns["prompt_id"].tolist() == ["b1", "b2"]
    assert harness.rerun(part.path).turns["prompt_id"].tolist() == ["a1", "a2"]
    for override in ("prompts.limit=3", "prompts.categories=b"):
        with pytest.raises(InputError, match="There is no file"):
            harness.rerun(part.path, [override])
    (copy,) = whole.path.glob("prompts/*")
    copy.write_text(copy.read_text().replace("Hi", "Ho"))
    with pytest.raises(InputError, match="has been changed"):
        harness.rerun(whole.path)


def test_what_would_have_no_effect_on_a_rerun_is_refused(run):
    saved = run(*QUICK)
    refusals = {
        "cache.budget=3": "applies to no run",
        "experiment=sink_vs_full": "no effect",
        f"out={saved.path}": "resume",
    }
    for override, message in refusals.items():
        with pytest.raises(InputError, match=message):
            harness.rerun(saved.path, [override])


def test_a_saved_strategy_from_outside_is_imported_only_on_the_user_s_word(run, cli, tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(
        "from harness.cache import Retention, Strategy\n"
        "class Halved(Strategy):\n"
        "    whole: int = 64\n"
        "    def retention(self): return Retention(self.whole // 2)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    saved = run(*QUICK, "cache._target_=theirs.Halved,harness.cache.Full", "cache.whole=20")
    assert saved.turns.groupby("cache")["cache_tokens"].max()["halved"] == 10
    del sys.modules["theirs"]
    for command in (("rerun", saved.path), ("resume", saved.path), ("--config", run_folder(saved) / "config.yaml")):
        status, _, err = cli(*command)
        assert (status, "--trust-code" in err, "theirs" in sys.modules) == (2, True, False)
    assert cli("rerun", saved.path, "--trust-code", "--verify")[0] == 0
    del sys.modules["theirs"]


def test_saved_trust_in_a_model_s_code_needs_the_user_s_word_again(run):
    saved = run(*QUICK, "model.trust_remote_code=true")
    with pytest.raises(InputError, match="--trust-code"):
        harness.rerun(saved.path)
    assert tokens_by_turn(harness.rerun(saved.path, ["model.trust_remote_code=true"])) == tokens_by_turn(saved)


def test_a_run_taken_out_of_its_sweep_reruns_from_the_original_prompts(run, tmp_path):
    saved = run(*QUICK)
    alone = shutil.copytree(run_folder(saved), tmp_path / "a" / "b" / "alone")
    assert harness.verify(alone).verdict == "identical"
    with pytest.raises(InputError, match="taken out of its sweep"):
        harness.resume(alone)


def test_ids_repeated_prompts_columns_and_empty_answers_survive_sharing_a_resume_and_a_rerun(run, tmp_path, stop_after):
    """Pitfall: results lost or mislabelled."""
    ids = ["007", "NA", "1e5"]
    path = write_prompts(tmp_path / "p.jsonl", *({"id": name, "turns": ["Same", "Same"], "own": name} for name in ids))
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(VOCABULARY))
    sweep = (
        f"model.name={save(tmp_path / 'm', model)}",
        f"prompts.path={path}",
        "sampling=nucleus",
        "seed=0,1",
        "out=o",
    )
    with stop_after(3):
        run(*sweep)
    for results in (run(*sweep), harness.rerun("o")):
        turns = pd.read_parquet(results.path / "turns.parquet")
        assert turns["prompt_id"].tolist() == turns["meta.own"].tolist() == [name for name in ids for _ in "12"] * 2
        assert (turns["response"].tolist(), set(turns["finish_reason"])) == ([""] * 12, {"eos"})
