import sys
import weakref

import pytest
from transformers import LogitsProcessor

import harness
from harness.engine import loaded_model as model
from tests.internals import PackedBackend, recorder
from tests.models import save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

QUICK = ("prompts.limit=2", "sampling.max_new_tokens=4")


def test_a_sweep_loads_each_model_once_and_frees_it_before_the_next(run, tiny_folder, tmp_path, monkeypatch):
    loaded, load_weights = [], model.load_weights

    def counting(*arguments):
        assert not any(reference() for reference in loaded)
        weights = load_weights(*arguments)
        loaded.append(weakref.ref(weights))
        return weights

    monkeypatch.setattr(model, "load_weights", counting)
    results = run(*QUICK, "cache=full,sink", "cache.budget=16,32", f"model.name={tiny_folder},{save(tmp_path / 'm')}")
    assert len(loaded) == 2
    assert results.summary["status"].tolist() == ["done"] * 6


@pytest.mark.parametrize("overrides", [("task=score", "prompts.limit=2"), QUICK, (*QUICK, "template.history=render")])
def test_no_finished_cache_is_alive_during_a_later_step(run, monkeypatch, overrides):
    """It would count towards that step's peak memory."""
    caches, alive, forward = weakref.WeakSet(), [], PackedBackend.forward

    def watching(self, feeds):
        caches.update(feed.cache for feed in feeds)
        alive.append(len(caches) - len(feeds))
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", watching)
    run(*overrides, "cache=full,sink", "runner.batch_size=1")
    assert set(alive) == {0}


def test_run_id_follows_what_decides_the_tokens(run, tmp_path):
    def run_id(*overrides):
        return run("prompts.message=Hi", "sampling.max_new_tokens=2", *overrides).summary["run_id"].item()

    same = [(), ("runner.batch_size=7",), ("seed=3",), ("template=tokenizer",), ("model.dtype=float32",)]
    assert len({run_id(*overrides) for overrides in same}) == 1
    different = [(), ("prompts.message=Ho",), ("cache=sink",), ("sampling=nucleus",), ("sampling=nucleus", "seed=1")]
    assert len({run_id(*overrides) for overrides in different}) == len(different)


def test_a_comparison_in_which_nothing_was_evicted_says_so(run, capsys):
    results = run(*QUICK, "cache=full,sink", "cache.budget=16,512", "runner.batch_size=1", "runner.compare=true")
    (caveat,) = results.caveats
    assert caveat.startswith("sink budget=512: nothing was evicted")
    assert caveat in capsys.readouterr().err


def test_a_run_that_fails_spares_the_rest(run, monkeypatch):
    append = recorder.append_turn

    def failing(run, record):
        if record.measures.evicted_tokens:
            raise RuntimeError("out of luck")
        append(run, record)

    monkeypatch.setattr(recorder, "append_turn", failing)
    summary = run(*QUICK, "cache=sink,full", "cache.budget=16").summary
    assert summary[["status", "turns"]].to_numpy().tolist() == [["failed", 0], ["done", 4]]
    assert summary["error"].iloc[0] == "RuntimeError: out of luck"


@pytest.mark.parametrize("cause", [KeyboardInterrupt, BrokenPipeError])
@pytest.mark.usefixtures("with_table_files")
def test_an_interrupt_leaves_the_finished_turns_in_the_tables(run, tmp_path, monkeypatch, cause):
    append = recorder.append_turn

    def interrupted(run, record):
        append(run, record)
        raise cause

    monkeypatch.setattr(recorder, "append_turn", interrupted)
    with pytest.raises(cause):
        run(*QUICK, "cache=full,sink")
    summary = harness.load(tmp_path / "out0").summary
    assert summary[["status", "turns"]].to_numpy().tolist() == [["interrupted", 1], ["pending", 0]]
    assert (tmp_path / "out0" / "turns.parquet").is_file()


@pytest.mark.parametrize("step", [1, -1])
def test_a_cache_that_one_model_cannot_serve_fails_alone(run, tiny_folder, tmp_path, step):
    folders = [str(tiny_folder), str(save(tmp_path / "mamba", tiny_model("mamba")))][::step]
    summary = run(*QUICK, f"model.name={','.join(folders)}", "cache=full,sink", "cache.positions=original").summary
    failed = summary[summary["status"] != "done"]
    assert failed[["model", "cache"]].to_numpy().tolist() == [[str(tmp_path / "mamba"), "sink"]]


def test_a_budget_beyond_the_model_s_own_window_evicts_nothing(run, tmp_path):
    mistral = f"model.name={save(tmp_path / 'm', tiny_model('mistral'))}"
    results = run(*QUICK, mistral, "cache=full,window", "cache.budget=32,6", "prompts.conversation=continuous")
    assert results.summary["evicted_tokens"].tolist() == [0, 0, 3]
    assert results.turns.groupby("run_id", sort=False)["cache_tokens"].max().tolist() == [9, 9, 6]
    assert results.caveats[0].startswith("window budget=32: nothing was evicted")


def test_figures_that_are_only_approximate_say_so(run):
    scoring = ("task=score", "prompts.limit=1", "cache=full,sink", "cache.budget=8", "runner.compare=true")
    assert run(*scoring, "runner.batch_size=1").caveats == []
    rounding, memory = run(*scoring, "model.dtype=bfloat16").caveats
    assert "In 16 bits" in rounding
    assert "peak memory varies" in memory


class Exits(LogitsProcessor):
    def __init__(self, is_on):
        self.is_on = is_on

    def __call__(self, input_ids, scores):
        return sys.exit(0) if self.is_on else scores


@pytest.mark.parametrize("task", ["prompts.limit=1", "task=speed task.lengths=[16] task.repeats=1"])
def test_a_user_s_code_that_exits_fails_only_its_own_run(run, monkeypatch, task):
    """The warm-up meets it first. With `monkeypatch`, the model is loaded afresh and so is not yet warm."""
    processor = [f"+sampling.processors.exits._target_={__name__}.Exits", "+sampling.processors.exits.is_on=false,true"]
    summary = run(*task.split(), "sampling.max_new_tokens=3", *processor).summary
    assert summary["status"].tolist() == ["done", "failed"]
    assert "called sys.exit(0)" in summary["error"].iloc[1]
