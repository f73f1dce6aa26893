"""Spreads a sweep over the workers of one of Hydra's launchers.

A worker is one more process on the sweep's folder. It plans for itself, so `auto` is resolved where the runs happen,
and does its share of the conversations, and then any others that nobody has claimed.
"""

import itertools
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from harness.analysis.baselines import Pair, unforced
from harness.commands.verification.checks import check_runs
from harness.commands.verification.reuse import doubted_runs, require_repeatable, with_plans
from harness.commands.verification.verdicts import RunCheck
from harness.commands.visible_gpus import with_visible_gpus
from harness.config import hydra_bridge
from harness.config.interpolation import escape_interpolation
from harness.config.launchers import Plugins
from harness.devices import release, take_share, usable_cores
from harness.engine.loaded_model import ModelSlot
from harness.errors import InputError, RunError, WorkerLostError, first_line, writing
from harness.providers.local.sides import SavedSides
from harness.providers.local.teacher_forcing import TeacherForcingPass, waiting_pairs
from harness.providers.local.timing_plan import Allowance
from harness.python_gc import claim_process
from harness.runner.cells import Cell
from harness.runner.claiming import SweepRunner, add_runs
from harness.runner.observer import Listener, Observer, Silence
from harness.runner.pairs import turns_to_compare
from harness.runner.plan import Plan, PlannedRun, batch_groups
from harness.runner.planner import Planner
from harness.runner.plugin_code import PackedSettings
from harness.runner.provider import Providers
from harness.runner.recorder import Worker
from harness.store.comparisons import turns_in_conversations
from harness.store.layout import LAUNCHER_LOGS, worker_lock
from harness.store.saved_run import list_runs
from harness.store.watching import FolderWatcher
from harness.wording import counted

T = TypeVar("T")
_PackedCells = Sequence[tuple[Cell, PackedSettings]]

_POLL_S = 1.0
_MOST_FRUITLESS_LAUNCHES = 3
_UNSET_PARALLELISM = 256  # submitit's default


def run_on_workers(out: Path, cells: Sequence[Cell], plan: Plan, plugins: Plugins, observer: Observer) -> list[str]:
    """Each cell's run_id."""
    left = plan.unfinished()
    count = worker_count(list(left), plugins)
    observer.note(f"Starting {counted(count, 'worker')} through {plugins.launcher}.")
    observer.planned(sum(left.values()), turns_to_compare(plan))

    def is_done() -> bool:
        return not Plan(plan.by_cell, {run.run_id: run for run in list_runs(out)}).unfinished()

    by_worker = _until_done(_run_cells, out, cells, count, plugins, observer, is_done)
    return by_worker[0] if by_worker else [run.run_id for run in plan.by_cell]


def check_on_worker(out: Path, cells: Sequence[Cell], plugins: Plugins) -> list[RunCheck]:
    return _launch(partial(_check, out.absolute(), _packed(cells)), 1, out, plugins)[0]


def forcing_workers(plan: Plan, pairs: Sequence[Pair], plugins: Plugins) -> int:
    """How many workers these pairs can keep busy."""
    local = [run for run in plan.runs if run.spec.model.capabilities.has_logits and not run.driver.takes_turns]
    conversations = sum(len(unforced(pair)) for pair in pairs)
    return max(1, min(conversations, _most_workers(local, plugins)))


def force_on_workers(
    out: Path,
    cells: Sequence[Cell],
    pairs: Sequence[Pair],
    allowance: Allowance,
    count: int,
    plugins: Plugins,
    observer: Observer,
) -> None:
    observer.planned(0, sum(turns_in_conversations(pair.baseline, unforced(pair)) for pair in pairs))
    work = partial(_force, [pair.run.run_id for pair in pairs], allowance)
    for note in itertools.chain(*_until_done(work, out, cells, count, plugins, observer)):
        observer.note(note)


def replay_on_worker(out: Path, cells: Sequence[Cell], adds_turns: bool, plugins: Plugins) -> None:
    _launch(partial(_replay, out.absolute(), _packed(cells), adds_turns), 1, out, plugins)


def _packed(cells: Sequence[Cell]) -> _PackedCells:
    packed = [PackedSettings.of(cell.settings, cell.code) for cell in cells]
    return [(replace(cell, settings=sent.settings), sent) for cell, sent in zip(cells, packed, strict=True)]


def _unpacked(cells: _PackedCells) -> list[Cell]:
    return [replace(cell, settings=sent.unpacked()) for cell, sent in cells]


def worker_count(runs: Sequence[PlannedRun], plugins: Plugins) -> int:
    if any(run.driver.takes_turns for run in runs):
        return 1  # its runs take turns on one device, with nothing beside them
    return min(sum(len(run.driver.parts) for run in runs), _most_workers(runs, plugins))


def _most_workers(runs: Sequence[PlannedRun], plugins: Plugins) -> int:
    if plugins.is_remote:
        asked = plugins.launcher_setting("array_parallelism")
        return len(batch_groups(runs)) if asked == _UNSET_PARALLELISM else int(asked)
    on_devices = [places for run in runs if (places := run.driver.gpu_places()) is not None]
    places = min(on_devices, default=usable_cores())
    gpus = plugins.launcher_setting("gpus_per_node")
    if on_devices and gpus:
        places = min(places, max(1, gpus // max(run.spec.model.num_gpus for run in runs)))
    asked = plugins.launcher_setting("n_jobs") or -1
    # joblib counts back from all: -1 is every place, -2 all but one.
    return max(1, int(asked if asked > 0 else places + 1 + asked))


def _until_done(
    work: Callable[[Path, Sequence[Cell], Worker], T],
    out: Path,
    cells: Sequence[Cell],
    count: int,
    plugins: Plugins,
    observer: Observer,
    is_done: Callable[[], bool] = lambda: False,
) -> list[T]:
    """Launches the workers, and does so again after one was killed, as long as they get anything done.

    Those that survive take over what they can. Under joblib none does, since it ends them all. It gives
    nothing if they have left no work.
    """
    fruitless = 0
    for number in itertools.count(2):
        launch = uuid.uuid4().hex[:8]
        task = partial(_work, work, out.absolute(), _packed(cells), count, plugins.is_remote, launch)
        with _watching(out, observer) as progress:
            try:
                returned = _launch(task, count, out, plugins)
            except WorkerLostError as error:
                returned = None
                lost = error
            _wait_for_workers(out, launch, count)
        if returned is not None:
            return returned
        if is_done():
            return []
        fruitless = 0 if progress.is_set() else fruitless + 1
        if fruitless == _MOST_FRUITLESS_LAUNCHES:
            break
        observer.note(f"Warning: a worker was lost, so launch {number} takes over what it left.")
    raise lost


def _wait_for_workers(out: Path, launch: str, count: int) -> None:
    for number in range(count):
        lock = worker_lock(out, launch, number)
        with writing(out):
            lock.acquire()
            lock.release()
            Path(lock.lock_file).unlink()


def _launch(work: Callable[[int], T], count: int, out: Path, plugins: Plugins) -> list[T]:
    logs = out.absolute() / LAUNCHER_LOGS
    task: Callable[[int], T] = partial(_in_caller_folder, Path.cwd(), None if plugins.is_remote else os.getpid(), work)
    if plugins.launcher == "submitit_local":
        task = with_visible_gpus(task, plugins.launcher_setting("gpus_per_node"))
    try:
        return hydra_bridge.launch(plugins.config, task, count, escape_interpolation(str(logs)))
    except InputError:
        raise
    except Exception as error:
        see = "" if plugins.launcher == "joblib" else f" Its logs are in {logs}"
        kind = WorkerLostError if isinstance(error, WorkerLostError) else RunError
        raise kind(f"A worker of {plugins.launcher} failed: {first_line(error)}{see}") from error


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


def _work(
    work: Callable[[Path, Sequence[Cell], Worker], T],
    out: Path,
    packed: _PackedCells,
    count: int,
    is_remote: bool,
    launch: str,
    number: int,
) -> T:
    """`work` must have let go of its model when it returns, so that the worker can hand its memory back."""
    cells = _unpacked(packed)
    worker = Worker(number, count, on_machine=1 if is_remote else count, launch=launch)
    with worker_lock(out, launch, number), _share(worker, max(cell.settings.model.num_gpus for cell in cells)):
        return work(out, cells, worker)


def _run_cells(out: Path, cells: Sequence[Cell], worker: Worker) -> list[str]:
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


def _force(
    run_ids: Collection[str], allowance: Allowance, out: Path, cells: Sequence[Cell], worker: Worker
) -> list[str]:
    """Gives its warnings. The first worker also times the pairs."""
    observer = Listener()
    saved = list_runs(out)
    plan = Planner(Providers(Silence())).plan(cells, saved)
    forcing = TeacherForcingPass(ModelSlot(observer.working_on), observer, SavedSides(plan.runs))
    pairs = [pair for pair in waiting_pairs(saved, run_ids) if pair.run.run_id in run_ids]
    forcing.run(pairs, None if worker.number else allowance, worker)
    return observer.notes


def _replay(out: Path, packed: _PackedCells, adds_turns: bool, number: int) -> None:
    plan = Planner(Providers(Silence())).plan(_unpacked(packed), list_runs(out))
    doubted = with_plans(doubted_runs(plan, adds_turns), plan)
    try:
        require_repeatable(doubted, ModelSlot(Silence().working_on), Silence(), adds_turns)
    finally:
        release()


@contextmanager
def _watching(out: Path, observer: Observer) -> Iterator[threading.Event]:
    """Reports the workers' progress from their files. It yields an event that is set if there was any."""
    folder = FolderWatcher(out)
    progress = threading.Event()
    stopped = threading.Event()

    def look() -> None:
        turns = folder.new_turns()
        compared = folder.new_compared_turns()
        observer.advanced(turns)
        observer.compared(compared)
        if turns or compared:
            progress.set()

    def watch() -> None:
        while not stopped.wait(_POLL_S):
            look()

    observer.working_on("Waiting for the workers")
    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        stopped.set()
        thread.join()
    look()
