"""How a sweep is divided among workers, and what they do when one is missing."""

import random
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest

import harness
from harness import RunError
from harness.cache import Full
from harness.cache.strategies.keydiff import KeyDiff
from harness.commands import workers
from harness.commands.sweeps import preview
from harness.errors import WorkerLostError
from harness.providers.local import teacher_forcing
from harness.runner.cells import CellReader
from harness.runner.recorder import RunRecorder, Worker
from harness.runner.shares import divide, groups_of
from harness.store.claims import Claim
from harness.store.folders import claim_folder
from tests.conftest import UNADORNED
from tests.driving import manifest, tokens_by_turn
from tests.internals import Arguments, compose_sweep

pytestmark = pytest.mark.usefixtures("no_table_files", "no_page")

SAMPLED = ("sampling=nucleus", "prompts.limit=6", "sampling.max_new_tokens=3")


class Run:
    def __init__(self, model, prompts, cache=None):
        self.spec = SimpleNamespace(model=model, cache=cache or Full())
        self.driver = SimpleNamespace(parts=range(prompts), conversation_count=prompts, turn_count=prompts)


def pieces_of(share):
    return [(group, part) for group, parts in share.items() for part in parts]


def work_as(worker, overrides):
    sweep = compose_sweep(Arguments(overrides))
    workers._run_cells(claim_folder(sweep.out), CellReader(sweep).cells(), worker)


@pytest.fixture
def sweep(tiny_folder, tmp_path):
    return [f"model.name={tiny_folder}", "model.device=cpu", f"out={tmp_path / 'o'}", *UNADORNED, *SAMPLED]


@pytest.fixture
def one_by_one(monkeypatch):
    """A launcher whose workers take turns in this process. It loses those in `lost`, and counts its launches."""
    launcher = SimpleNamespace(lost=[], launches=0)

    def launch(config, task, count, folder):
        launcher.launches += 1
        lost = launcher.lost.pop(0) if launcher.lost else ()
        returned = []
        for number in sorted(set(range(count)) - set(lost)):
            launcher.working = (launcher.launches, number)
            returned.append(task(number))
        if lost:
            raise WorkerLostError("it was killed")
        return returned

    monkeypatch.setattr(workers.hydra_bridge, "launch", launch)
    monkeypatch.setattr(workers, "take_share", lambda *_: None)
    return launcher


def test_every_part_is_in_one_share_and_the_shares_are_about_equal():
    draws = random.Random(0)
    for _ in range(200):
        prompts, count = draws.choice([1, 3, 80, 700]), draws.randint(1, 9)
        sizes = [
            (model, draws.randint(1, 4)) for model in range(draws.randint(1, 3)) for _ in range(draws.randint(1, 4))
        ]
        groups = [tuple(Run(model, prompts) for _ in range(runs)) for model, runs in sizes]
        shares = list(map(pieces_of, divide(groups, count)))
        pieces = [piece for share in shares for piece in share]
        assert len(pieces) == len(set(pieces)) == len(groups) * prompts
        assert sum(map(bool, shares)) == min(count, len(pieces))
        turns = [sum(len(group) for group, _ in share) for share in shares]
        assert max(turns) - min(turns) <= 8


@pytest.mark.parametrize(("prompts", "cache"), [(6400, Full()), (80, KeyDiff(ratio=0.5, schedule="after_prompt"))])
def test_a_worker_has_the_same_prompts_of_a_large_or_shared_sweep_s_runs(prompts, cache):
    baseline, methods = (Run("7B", prompts),), tuple(Run("7B", prompts, cache) for _ in range(12))
    for share in divide([baseline, methods], 8):
        assert (list(share), share[baseline], len(share[methods])) == ([baseline, methods], share[methods], prompts / 8)


def test_small_runs_stay_whole():
    small = [(Run("7B", 80),) for _ in range(8)]
    assert divide(small, 8) == [{group: list(range(80))} for group in small]


@pytest.mark.parametrize(
    ("overrides", "sizes"),
    [
        (["runner.batch_size=4"], [[4], [2]]),
        ([], [[1, 1, 1], [1, 1, 1]]),
        (["prompts.limit=1", "seed=0,1"], [[1], [1]]),
    ],
)
def test_a_batch_size_that_was_asked_for_stays_whole_and_one_prompt_s_runs_are_parted(sweep, overrides, sizes):
    shares = divide(groups_of(preview(compose_sweep(Arguments([*sweep, *overrides]))).runs, 2), 2)
    assert [[len(group[0].driver.parts[part]) for group, part in pieces_of(share)] for share in shares] == sizes


@pytest.mark.parametrize("task", [(), ("task=score", "prompts.limit=3")])
def test_two_workers_give_one_worker_s_tokens(run, one_by_one, task):
    sweep = task or SAMPLED
    results, expected = run(*sweep, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"), run(*sweep)
    assert tokens_by_turn(results) == tokens_by_turn(expected)
    assert results.tokens["nll"].tolist() == pytest.approx(expected.tokens["nll"].tolist(), abs=1e-4)
    assert [attempt["worker"] for attempt in manifest(results)["attempts"]] == [0, 1]
    assert results.summary["status"].item() == "done"
    assert not list(results.path.glob("runs/*/.claim*"))


def test_a_claim_holds_as_long_as_its_process_and_half_a_line_is_no_obstacle(run, sweep, tmp_path):
    worker = partial(Worker, count=2, launch="one")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers.SweepRunner, "run", lambda self: None)
        work_as(worker(0), sweep)
    (path,) = (tmp_path / "o").glob("runs/*")
    claim = Claim(path)
    claim.hold([1, 4])
    work_as(worker(0), sweep)
    assert {turn.conversation for turn in harness.load(path).runs[0].turns} == {0, 2, 3, 5}
    assert harness.load(path).summary["status"].item() == "running"

    claim._lock.release()  # as a kill does, which leaves the files
    with (path / "journal.jsonl").open("a") as journal:
        journal.write('{"conversation": 4, "pro')
    work_as(worker(1), sweep)
    assert tokens_by_turn(harness.load(path)) == tokens_by_turn(run(*SAMPLED))
    assert (harness.load(path).summary["status"].item(), list(path.glob(".claim*"))) == ("done", [])


def test_the_workers_share_the_comparison_and_a_lost_one_s_part_is_taken_over(run, one_by_one, monkeypatch):
    caches = (*SAMPLED, "cache=full,sink", "cache.budget=16", "runner.compare=true")
    expected = run(*caches)
    forced, append = Counter(), teacher_forcing.append_predictions
    monkeypatch.setattr(
        teacher_forcing, "append_predictions", lambda *line: forced.update([one_by_one.working]) or append(*line)
    )
    one_by_one.lost = [[1], [], [0]]
    results = run(*caches, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert tokens_by_turn(results) == tokens_by_turn(expected)
    assert forced == {(3, 1): 3, (4, 0): 3}
    assert results.comparison["kl"].item() == pytest.approx(expected.comparison["kl"].item(), rel=1e-3)
    assert results.comparison["decode_speed_ratio"].notna().item()


def test_launches_that_get_nothing_done_are_given_up(run, one_by_one):
    one_by_one.lost = [[0, 1], [0, 1], [1], [0, 1], [0, 1], [0, 1], []]
    with pytest.raises(RunError, match="A worker of joblib failed: it was killed"):
        run(*SAMPLED, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert one_by_one.launches == 6


@pytest.mark.parametrize(("broken", "status"), [((0,), "done"), ((0, 1), "failed")])
def test_a_run_fails_only_if_no_worker_can_do_it(sweep, tmp_path, broken, status):
    for number in range(2):
        with pytest.MonkeyPatch.context() as patch:
            if number in broken:
                patch.setattr(RunRecorder, "begin", lambda *_: 1 / 0)
            work_as(Worker(number, count=2, on_machine=2, launch="one"), sweep)
    (saved,) = harness.load(tmp_path / "o").runs
    assert (saved.manifest.status, bool(saved.manifest.error)) == (status, status == "failed")


def test_parts_that_others_have_are_passed_over_at_one_look(sweep, tmp_path, monkeypatch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers.SweepRunner, "run", lambda self: None)
        work_as(Worker(), sweep)
    (path,) = (tmp_path / "o").glob("runs/*")
    claim, looks, of_others = Claim(path), [], Claim.of_others
    claim.hold(range(6))
    monkeypatch.setattr(Claim, "of_others", lambda self: looks.append(1) or of_others(self))
    work_as(Worker(0, count=1, launch="one"), sweep)
    assert len(looks) == 2  # one of them for company


def test_no_worker_is_launched_for_nothing_and_a_divided_run_s_times_are_no_whole_run_s(run, one_by_one, tmp_path):
    sweep = (*SAMPLED, "cache.budget=16", f"out={tmp_path / 'o'}")
    run(*sweep, "cache=window")
    one_by_one.lost = [[2]]  # once the other two have done all
    results = run(*sweep, "cache=sink", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    assert (one_by_one.launches, results.summary["status"].tolist()) == (1, ["done", "done"])
    assert any("held some batches to 3" in caveat for caveat in results.caveats)
