"""Hydra's launchers and its Optuna sweeper."""

import os
import shutil
import subprocess
import sys
import time
import weakref
from functools import partial

import pytest
import torch
import yaml

import harness
from harness import InputError, RunError
from harness.commands import workers as workers_module
from harness.commands.sweeps import preview
from harness.commands.visible_gpus import with_visible_gpus
from harness.devices import release, take_share
from tests.driving import manifest, pretend_gpus, tokens_by_turn
from tests.internals import Arguments, Catalogue, LoadedModel, compose_sweep
from tests.runner.test_batching import SMALL, SWEEP
from tests.test_cli import RUN

pytestmark = pytest.mark.usefixtures("no_table_files")

SEARCH = (
    *("hydra/sweeper=optuna", "sampling.temperature=interval(0.1,2)", "objective=mean_nll"),
    *("hydra.sweeper.n_trials=4", "prompts.limit=1", "sampling.max_new_tokens=4"),
)


def test_joblib_resumes_in_the_same_folder_with_the_same_tokens(run, tmp_path, stop_after, loads):
    expected, out = tokens_by_turn(run(*SWEEP)), tmp_path / "${o}"
    with stop_after(40):
        run(*SWEEP, f"out='{tmp_path}/\\${{o}}'")
    results = run(*SWEEP, f"out='{tmp_path}/\\${{o}}'", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert (results.path, tokens_by_turn(results), len(loads)) == (out, expected, 2)
    attempts = [attempt for number in range(18) for attempt in manifest(results, number)["attempts"]]
    assert {attempt["worker"] for attempt in attempts if attempt["launch"]} == {0, 1}
    attempt = attempts[-1]
    assert attempt["workers_on_machine"] == 2
    assert attempt["hardware"]["threads"] <= max(1, os.cpu_count() // 2)
    assert any("Workers shared a machine" in caveat for caveat in results.caveats)


def test_a_worker_s_failed_run_is_reported(cli, tiny_folder, tmp_path):
    broken = shutil.copytree(tiny_folder, tmp_path / "broken")
    (broken / "model.safetensors").write_text("torn")
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    status, _, err = cli("-m", *SMALL, "seed=0", f"model.name={broken},{tiny_folder}", *launcher)
    assert (status, "cannot be loaded" in err) == (1, True)
    assert harness.load(tmp_path / "out").summary["status"].tolist() == ["failed", "done"]


def test_each_worker_takes_a_gpu_in_turn(monkeypatch):
    taken = []
    pretend_gpus(monkeypatch, 2)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    for worker in range(3):
        take_share(worker, 3)
    assert taken == [0, 1, 0]


def test_a_login_node_needs_no_gpu_to_plan(cli):
    assert cli(*SMALL, "-m", "model.device=cuda:7", "hydra/launcher=submitit_slurm", "--dry-run")[0] == 0


@pytest.mark.slurm
def test_slurm_resumes_in_the_same_folder_with_the_same_tokens(run, tiny_folder, tmp_path, stop_after):
    with stop_after(40):
        run(*SWEEP, f"out={tmp_path / 'o'}")
    sweep = ["-m", *SWEEP, f"model.name={tiny_folder}", "model.device=cpu", f"out={tmp_path / 'o'}"]
    cluster = RUN.parent / "scripts" / "with_slurm.sh"
    subprocess.run([cluster, sys.executable, RUN, *sweep, "hydra/launcher=submitit_slurm"], check=True, timeout=300)
    assert tokens_by_turn(harness.load(tmp_path / "o")) == tokens_by_turn(run(*SWEEP))
    assert len(list((tmp_path / "o").glob("launcher/.submitit/*/*_result.pkl"))) == 2


@pytest.mark.slurm
def test_slurm_s_jobs_share_a_sweep_and_its_comparison(run, tiny_folder, tmp_path):
    caches = ("cache=full,sink", "cache.budget=16", "sampling=nucleus", "prompts.limit=8", "runner.compare=true")
    sweep = ["-m", *caches, f"model.name={tiny_folder}", "model.device=cpu", f"out={tmp_path / 'o'}"]
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.array_parallelism=2"]
    subprocess.run([RUN.parent / "scripts" / "with_slurm.sh", sys.executable, RUN, *sweep, *launcher], check=True)
    results, expected = harness.load(tmp_path / "o"), run(*caches)
    assert tokens_by_turn(results) == tokens_by_turn(expected)
    assert results.comparison["kl"].item() == pytest.approx(expected.comparison["kl"].item(), rel=1e-3)
    assert len(list((tmp_path / "o").glob("launcher/.submitit/*/*_result.pkl"))) == 4


@pytest.mark.parametrize(("direction", "best"), [("minimize", min), ("maximize", max)])
def test_optuna_finds_the_best_of_its_trials_with_one_load(cli, loads, tmp_path, direction, best):
    status, out, _ = cli(*SEARCH, f"hydra.sweeper.direction={direction}")
    results = harness.load(tmp_path / "out")
    assert (status, len(results.summary), len(loads)) == (0, 4, 1)
    losses = results.tokens.groupby("sampling.temperature")["nll"].mean()
    found = yaml.safe_load((tmp_path / "out" / "optimization_results.yaml").read_text())
    assert losses[found["best_params"]["sampling.temperature"]] == pytest.approx(best(losses))
    assert f"Best: sampling.temperature={found['best_params']['sampling.temperature']}" in out


def test_a_search_resumes(run, tmp_path, stop_after):
    with stop_after(5):
        run(*SEARCH, f"out={tmp_path / 'o'}")
    assert tokens_by_turn(run(*SEARCH, f"out={tmp_path / 'o'}")) == tokens_by_turn(run(*SEARCH))


def test_a_search_over_options_with_two_objectives_and_a_storage(cli, tmp_path):
    space = ("cache=glob([full,sink])", "cache.budget=range(8,32,8)", "objective=[mean_nll,cache_bytes]")
    sweeper = ("direction=[minimize,minimize]", f"storage=sqlite:///{tmp_path}/study.db", "sampler.seed=1")
    status, out, _ = cli(*SEARCH, *space, *(f"hydra.sweeper.{setting}" for setting in sweeper))
    summary = harness.load(tmp_path / "out").summary
    assert (status, set(summary["cache"])) == (0, {"full", "sink"})
    for column in ("mean_nll", "cache_bytes"):
        assert f"(run {summary.sort_values([column, 'mean_nll'])['run_id'].iloc[0]})" in out


def test_a_trial_with_no_value_stops_the_search(run):
    with pytest.raises(RunError, match="has no value for decode_tokens_per_s"):
        run(*SEARCH, "objective=decode_tokens_per_s", "sampling.max_new_tokens=1", "runner.batch_size=1")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("objective=turns",), "belongs to hydra/sweeper=optuna"),
        (("hydra/launcher=jobilb",), "Did you mean joblib"),
        (("hydra.launcher.n_jobs=2",), "n_jobs"),
        (("hydra/launcher=joblib", "runner.stream=true"), "cannot print"),
        ((*SEARCH, "objective=null"), "needs a column"),
        ((*SEARCH, "objective=mean_nl"), "Did you mean mean_nll"),
        ((*SEARCH, "objective=latency_s_p50"), "measured alone"),
        ((*SEARCH, "objective=[mean_nll,turns]"), "needs a direction"),
        ((*SEARCH, "objective=scored_tokens"), "belongs to task=score"),
        ((*SEARCH, "hydra.sweeper.n_jobs=-1"), "at least 1"),
        ((*SEARCH, "sampling.temperature=1"), "a range"),
        ((*SEARCH, "sampling.top_p=interval(0.5,2)"), "at most 1"),
    ],
)
def test_what_a_launcher_or_search_cannot_do_is_refused_first(run, loads, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)
    assert not loads


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setattr(Catalogue, "options", lambda self, group: ["basic"])
    with pytest.raises(InputError, match=r"pip install '.\[slurm\]'"):
        run("hydra/launcher=submitit_slurm")


def test_a_search_keeps_text_as_text_and_never_ranks_an_overflow(run):
    assert set(run(*SEARCH, "cache.name=007,1e5").summary["cache"]) <= {"007", "1e5"}
    with pytest.raises(RunError, match="overflowed the context"):
        run(*SEARCH, f"prompts.message={'word ' * 1000}end")


def work_for(caller, ready):
    workers_module._in_caller_folder(".", caller, lambda seconds: ready.touch() or time.sleep(seconds), 600)


def test_a_worker_ends_with_the_process_that_launched_it(start, tmp_path):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as caller:
        worker = start(prepare=partial(work_for, caller.pid, tmp_path / "ready"))
        while worker.process.is_alive() and not (tmp_path / "ready").exists():
            time.sleep(0.01)
        assert worker.process.is_alive()
        caller.kill()
        worker.process.join(60)
        assert worker.process.exitcode == 1
        assert "Traceback" not in worker.wait()[1]


@pytest.mark.parametrize(("devices", "workers"), [("cuda", 4), ("cuda:1", 1), ("mps", 1), ("cpu", 6), ("cpu,cuda", 4)])
def test_joblib_starts_a_model_for_each_device_that_it_can_use(tiny_folder, monkeypatch, devices, workers):
    pretend_gpus(monkeypatch, 4)
    monkeypatch.setattr(workers_module, "usable_cores", lambda: 6)
    sweep = [*SMALL, f"model.name={tiny_folder}", f"model.device={devices}", "model.dtype=float32", "seed=range(8)"]
    # A plan for a cluster asks this machine for no device.
    runs = preview(compose_sweep(Arguments([*sweep, "hydra/launcher=submitit_slurm"]))).runs
    assert workers_module.worker_count(runs, compose_sweep(Arguments(["hydra/launcher=joblib"])).plugins) == workers


def test_a_worker_hands_its_model_s_memory_back(run, monkeypatch):
    models, held = weakref.WeakSet(), []
    monkeypatch.setattr(
        LoadedModel, "__init__", lambda self, source, load=LoadedModel.__init__: models.add(self) or load(self, source)
    )
    monkeypatch.setattr(workers_module, "release", lambda: release() or held.append(len(models)))
    run(*SMALL, "seed=0", "hydra/launcher=joblib", "hydra.launcher.n_jobs=1")
    assert held == [0]


class SeenOnArrival:
    """Work that gives the GPUs that were visible as it was unpickled, and whether torch had been imported by then."""

    def __reduce__(self):
        seen = "__import__('os').getenv('CUDA_VISIBLE_DEVICES'), 'torch' in __import__('sys').modules"
        return eval, (f"lambda number, seen=({seen}): seen",)


@pytest.mark.parametrize(("visible", "most", "expected"), [("2,3", 1, "2"), (None, 2, "0,1"), (None, None, None)])
def test_gpus_per_node_takes_the_first_of_the_caller_s_gpus(monkeypatch, visible, most, expected):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    work = with_visible_gpus(SeenOnArrival(), most)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert work(0)[0] == expected


def test_submitit_s_local_workers_see_their_caller_s_gpus_before_torch_loads(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(workers_module, "partial", lambda *arguments: SeenOnArrival())
    plugins = compose_sweep(Arguments(["hydra/launcher=submitit_local"])).plugins
    assert workers_module._launch(None, 1, tmp_path, plugins) == [("2,3", False)]


def test_submitit_local_gives_the_same_tokens(run):
    sweep = (*SMALL, "seed=0", "model.kernels=torch")
    assert tokens_by_turn(run(*sweep, "hydra/launcher=submitit_local")) == tokens_by_turn(run(*sweep))
