"""Takes the runs of `task=speed` through their trials in turns, so that a change in the machine's load falls on all."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from harness.device.free_memory import free_bytes, is_out_of_memory, release
from harness.drivers.base import RunHooks
from harness.drivers.speed import SpeedDriver
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.errors import OUTPUT_LOST
from harness.runner.batch_size import row_bytes
from harness.runner.engine_setup import engine_setup
from harness.runner.observer import Observer
from harness.runner.recorder import RunRecorder
from harness.runner.scheduler import Scheduler
from harness.runner.warmup import warm_up
from harness.tasks.speed import CONTEXT, LENGTH, MEMORY, MISFIT, REPEAT
from harness.user_code import exit_as_failure


@dataclass(eq=False)
class _Arm:
    """One of the runs that take turns."""

    recorder: RunRecorder
    driver: SpeedDriver
    has_begun: bool = False
    done: set[int] = field(default_factory=set)  # the trials that an earlier process journalled
    too_large: set[int] = field(default_factory=set)  # the lengths at which memory has run out


class _TrialProgress:
    """Counts a trial's rows as one turn."""

    def __init__(self, observer: Observer, rows: int) -> None:
        self._observer = observer
        self._rows = rows

    def advanced(self, turns: float) -> None:
        self._observer.advanced(turns / self._rows)

    def streamed(self, text: str, is_prompt: bool = False) -> None:
        self._observer.streamed(text, is_prompt)


class InterleavedRunner:
    def __init__(self, models: ModelSlot, observer: Observer) -> None:
        self._id = uuid.uuid4().hex
        self._models = models
        self._observer = observer

    def run(self, recorders: Sequence[RunRecorder]) -> None:
        """A run that fails is recorded with its cause, and the others go on."""
        arms = []
        for recorder in recorders:
            assert isinstance(recorder.run.driver, SpeedDriver)
            arms.append(_Arm(recorder, recorder.run.driver))
        for arm, number in _in_turns(arms):
            if arm.recorder.is_open and number not in arm.done:
                try:
                    with exit_as_failure():
                        self._take_turn(arm, number, arms)
                except OUTPUT_LOST:
                    raise
                except Exception as error:
                    arm.recorder.fail(error)

    def _take_turn(self, arm: _Arm, number: int, arms: Sequence[_Arm]) -> None:
        run = arm.recorder.run
        model = self._models.get(run.checkpoint)
        peers = [peer for peer in arms if peer.recorder.run.settings.model == run.settings.model]
        warm_up(model, [(peer.recorder.run, peer.driver.rows) for peer in peers])
        if not arm.has_begun:
            _begin(arm, model, self._id)
        if number in arm.done:
            return

        trial = arm.driver.trials[number].meta
        self._observer.working_on(f"Repeat {trial[REPEAT] + 1}: {run.settings.cache.name}, {trial[LENGTH]:,} tokens")
        if arm.driver.overflows(number):
            self._record_misfit(arm, number, CONTEXT)
        elif trial[LENGTH] in arm.too_large or not self._try(arm, number, model):
            release()
            arm.too_large.add(trial[LENGTH])
            self._record_misfit(arm, number, MEMORY)

    def _try(self, arm: _Arm, number: int, model: LoadedModel) -> bool:
        """Runs a trial, and tells whether it fitted in memory."""
        run = arm.recorder.run
        rows = arm.driver.rows
        needed = rows * row_bytes(model, run, arm.driver.stream_length(number))
        if model.device.type == "cpu" and needed > free_bytes(model.device):
            return False  # the system would end the process, with no error to catch
        strategy = run.settings.cache
        hooks = RunHooks(
            partial(model.backend(strategy).new_cache, strategy.retention()),
            arm.recorder.record,
            arm.recorder.note,
            show_prompt=self._observer.prompted if run.settings.runner.verbose else None,
            draws=arm.recorder.manifest.draws,
        )
        engine = model.engine(strategy, run.settings.runner.chunk_size)
        try:
            Scheduler(engine, [arm.driver.rows_of(number, hooks)], _TrialProgress(self._observer, rows)).run(rows)
        except (MemoryError, OSError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _record_misfit(self, arm: _Arm, number: int, limit: str) -> None:
        arm.recorder.record(arm.driver.misfit(number, limit))
        self._observer.advanced(1)


def _begin(arm: _Arm, model: LoadedModel, interleaving: str) -> None:
    journalled = arm.recorder.begin(engine_setup(model, arm.recorder.run), arm.driver.rows, interleaving)
    arm.has_begun = True
    arm.done = set(journalled)
    arm.too_large = {turn.meta[LENGTH] for (turn,) in journalled.values() if turn.meta.get(MISFIT) == MEMORY}


def _in_turns(arms: Sequence[_Arm]) -> Iterator[tuple[_Arm, int]]:
    """Yields each arm with the number of its next trial.

    Within a repeat, a model's arms take each length one after another, since only one model is loaded at a time.
    Every second repeat goes backwards.
    """
    models = list(dict.fromkeys(arm.recorder.run.settings.model for arm in arms))
    by_repeat = defaultdict(list)
    for index, arm in enumerate(arms):
        model = models.index(arm.recorder.run.settings.model)
        for number, trial in enumerate(arm.driver.trials):
            by_repeat[trial.meta[REPEAT]].append((model, trial.meta[LENGTH], index, number))
    for repeat, trials in sorted(by_repeat.items()):
        for _, _, index, number in sorted(trials, reverse=repeat % 2 == 1):
            yield arms[index], number
