"""Spreads a sweep over the workers of one of Hydra's launchers.

A worker is one more process on the sweep's folder. It plans for itself, so `auto` is resolved where the runs happen,
and takes whichever runs no other process holds.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from harness.commands.verification.checks import check_runs
from harness.commands.verification.reuse import doubted_runs, require_repeatable, with_plans
from harness.commands.verification.verdicts import RunCheck
from harness.commands.visible_gpus import with_visible_gpus
from harness.config import hydra_bridge
from harness.config.interpolation import escape_interpolation
from harness.config.launchers import Plugins
from harness.devices import release, take_share, usable_cores
from harness.engine.loaded_model import ModelSlot
from harness.errors import InputError, RunError, first_line
from harness.providers.local.teacher_forcing import SavedSides, TeacherForcingPass, waiting_pairs
from harness.python_gc import claim_process
from harness.runner.cells import Cell
from harness.runner.claiming import SweepRunner, add_runs
from harness.runner.observer import Observer, Silence
from harness.runner.plan import PlannedRun, batch_groups
from harness.runner.planner import Planner
from harness.runner.plugin_code import PackedSettings
from harness.runner.provider import Providers
from harness.runner.recorder import Worker
from harness.store.journal import JournalWatcher
from harness.store.layout import LAUNCHER_LOGS
from harness.store.saved_run import list_runs
from harness.wording import counted

T = TypeVar("T")
_PackedCells = Sequence[tuple[Cell, PackedSettings]]

_POLL_S = 1.0
_UNSET_PARALLELISM = 256  # submitit's default


def run_on_workers(
    out: Path, cells: Sequence[Cell], left: Mapping[PlannedRun, int], plugins: Plugins, observer: Observer
) -> list[str]:
    """Each cell's run_id."""
    count = _worker_count(list(left), plugins)
    observer.note(f"Starting {counted(count, 'worker')} through {plugins.launcher}.")
    observer.planned(sum(left.values()))
    work = partial(_work, out.absolute(), _packed(cells), count, plugins.is_remote, uuid.uuid4().hex[:8])
    with _watching(out, observer):
        return _launch(work, count, out, plugins)[0]


def check_on_worker(out: Path, cells: Sequence[Cell], plugins: Plugins) -> list[RunCheck]:
    return _launch(partial(_check, out.absolute(), _packed(cells)), 1, out, plugins)[0]


def force_on_worker(
    out: Path, cells: Sequence[Cell], run_ids: Collection[str], sweep_s: float, plugins: Plugins
) -> None:
    _launch(partial(_force, out.absolute(), _packed(cells), run_ids, sweep_s), 1, out, plugins)


def replay_on_worker(out: Path, cells: Sequence[Cell], adds_turns: bool, plugins: Plugins) -> None:
    _launch(partial(_replay, out.absolute(), _packed(cells), adds_turns), 1, out, plugins)


def _packed(cells: Sequence[Cell]) -> _PackedCells:
    packed = [PackedSettings.of(cell.settings, cell.code) for cell in cells]
    return [(replace(cell, settings=sent.settings), sent) for cell, sent in zip(cells, packed, strict=True)]


def _unpacked(cells: _PackedCells) -> list[Cell]:
    return [replace(cell, settings=sent.unpacked()) for cell, sent in cells]


def _worker_count(runs: Sequence[PlannedRun], plugins: Plugins) -> int:
    if any(run.driver.takes_turns for run in runs):
        return 1  # its runs take turns on one device, with nothing beside them
    if plugins.is_remote:
        asked = plugins.launcher_setting("array_parallelism")
        return min(len(runs), len(batch_groups(runs)) if asked == _UNSET_PARALLELISM else asked)
    on_devices = [places for run in runs if (places := run.driver.gpu_places()) is not None]
    places = min(on_devices, default=usable_cores())
    gpus = plugins.launcher_setting("gpus_per_node")
    if on_devices and gpus:
        places = min(places, max(1, gpus // max(run.spec.model.num_gpus for run in runs)))
    asked = plugins.launcher_setting("n_jobs") or -1
    # joblib counts back from all: -1 is every place, -2 all but one.
    return max(1, min(len(runs), asked if asked > 0 else places + 1 + asked))


def _launch(work: Callable[[int], T], count: int, out: Path, plugins: Plugins) -> list[T]:
    logs = out.absolute() / LAUNCHER_LOGS
    task: Callable[[int], T] = partial(_in_caller_folder, Path.cwd(), None if plugins.is_remote else os.getpid(), work)
    if plugins.launcher == "submitit_local":
        task = with_visible_gpus(task, plugins.launcher_setting("gpus_per_node"))
    try:
        return hydra_bridge.launch(plugins.config, task, count, escape_interpolation(str(logs)))
    except InputError:
        raise
    except Exception as error:  # each launcher has its own errors for a worker that was refused or killed
        see = "" if plugins.launcher == "joblib" else f" Its logs are in {logs}"
        raise RunError(f"A worker of {plugins.launcher} failed: {first_line(error)}{see}") from error


def _in_caller_folder(folder: Path, caller: int | None, work: Callable[[int], T], number: int) -> T:
    """Runs a worker's part in the caller's folder.

    `caller` is the id of the launching process, if that is on this machine.
    """
    if caller != os.getpid():
        claim_process()
        if caller is not None:
            _end_with(caller)
    with chdir(folder):  # joblib reuses its processes, and the caller may have moved since they began
        return work(number)


@cache
def _end_with(caller: int) -> None:
    """Ends this worker when its caller dies. Otherwise it would go on unseen, and keep its memory."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(caller)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_S)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _work(out: Path, packed: _PackedCells, count: int, is_remote: bool, launch: str, number: int) -> list[str]:
    cells = _unpacked(packed)
    worker = Worker(number, count, on_machine=1 if is_remote else count, launch=launch)
    with _share(worker, max(cell.settings.model.num_gpus for cell in cells)):
        return _run_cells(out, cells, worker)


def _run_cells(out: Path, cells: Sequence[Cell], worker: Worker) -> list[str]:
    """The providers hold the model, so they must be gone before the worker hands its memory back."""
    providers = Providers(Silence())
    planner = Planner(providers)
    plan = add_runs(out, cells, planner.plan(cells, list_runs(out)), planner)
    SweepRunner(out, plan, providers, Silence(), worker).run()
    return [run.run_id for run in plan.by_cell]


@contextmanager
def _share(worker: Worker, gpus_each: int) -> Iterator[None]:
    """Confines a worker to its share of the machine, and then undoes that.

    joblib runs a single worker in the caller's own process.
    """
    threads = torch.get_num_threads()
    take_share(worker.number % worker.on_machine, worker.on_machine, gpus_each)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        release()  # joblib keeps its processes, and the comparison is about to load a model of its own


def _check(out: Path, packed: _PackedCells, number: int) -> list[RunCheck]:
    cells = _unpacked(packed)
    providers = Providers(Silence())
    plan = Planner(providers).plan(cells, list_runs(out))
    return check_runs(out, cells, plan, providers)


def _force(out: Path, packed: _PackedCells, run_ids: Collection[str], sweep_s: float, number: int) -> None:
    plan = Planner(Providers(Silence())).plan(_unpacked(packed), list_runs(out))
    forcing = TeacherForcingPass(ModelSlot(Silence().working_on), Silence(), SavedSides(plan.runs))
    forcing.run(waiting_pairs(list_runs(out), run_ids), sweep_s)


def _replay(out: Path, packed: _PackedCells, adds_turns: bool, number: int) -> None:
    plan = Planner(Providers(Silence())).plan(_unpacked(packed), list_runs(out))
    doubted = with_plans(doubted_runs(plan, adds_turns), plan)
    try:
        require_repeatable(doubted, ModelSlot(Silence().working_on), Silence(), adds_turns)
    finally:
        release()


@contextmanager
def _watching(out: Path, observer: Observer) -> Iterator[None]:
    """Reports the workers' progress from their journals."""
    journals = JournalWatcher(out)
    stopped = threading.Event()

    def watch() -> None:
        while not stopped.wait(_POLL_S):
            observer.advanced(journals.new_turns())

    observer.working_on("Waiting for the workers")
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
