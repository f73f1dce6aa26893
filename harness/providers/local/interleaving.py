"""Runs the trials of task=speed. The runs take them in turns, so that a change in the machine's load falls on all."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial

from harness.analysis.labels import run_labels
from harness.devices import free_bytes, is_out_of_memory, release
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.loop import Finished
from harness.errors import OUTPUT_LOST
from harness.files.user_code import exit_as_failure
from harness.providers.local.cache_sizes import ModelShape
from harness.providers.local.driver import RunHooks
from harness.providers.local.group_runner import engine_setup, warm_up
from harness.providers.local.largest_batch import WAVE, RowPeaks, default_memory
from harness.providers.local.memory import USABLE_SHARE, Row
from harness.providers.local.scheduler import Scheduler
from harness.providers.local.speed import SpeedDriver
from harness.records import Measures, TurnRecord
from harness.runner.observer import Observer
from harness.runner.recorder import RunRecorder
from harness.settings import RunSpec
from harness.store.saved_run import SavedRun
from harness.tasks.speed import CACHE_MEMORY, CONTEXT, LENGTH, MEMORY, MISFIT, REPEAT, ROWS
from harness.wording import counted, in_bytes

_NOTABLY_LONG_S = 600


@dataclass(eq=False)
class _Arm:
    """One of the runs that take turns."""

    recorder: RunRecorder
    driver: SpeedDriver
    label: str
    has_begun: bool = False
    done: set[int] = field(default_factory=set)  # the trials that an earlier process journalled
    too_large: set[int] = field(default_factory=set)  # the lengths at which memory has run out
    # Under runner.batch_size=max. The last two are by length.
    memory: int | None = None
    rows: dict[int, int] = field(default_factory=dict)
    peaks: dict[int, RowPeaks] = field(default_factory=dict)

    @property
    def spec(self) -> RunSpec:
        return self.recorder.run.spec

    def row(self, number: int, model: LoadedModel) -> Row:
        peaks = self.peaks.get(self.driver.prompts[number].meta[LENGTH])
        shape = ModelShape.of(model, self.driver.checkpoint)
        return Row(shape, self.recorder.run, [self.driver.extents[number]], peaks.first if peaks else None)

    def record(self, turn: TurnRecord) -> None:
        if self.memory is not None:
            rows = {ROWS: self.rows[turn.meta[LENGTH]]} if turn.meta[LENGTH] in self.rows else {}
            turn = replace(turn, meta={**turn.meta, CACHE_MEMORY: self.memory, **rows})
        self.recorder.record(turn)

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """A run that fails is recorded with its cause, and the others go on."""
        try:
            with exit_as_failure():
                yield
        except OUTPUT_LOST:
            raise
        except Exception as error:
            self.recorder.fail(error)

    @contextmanager
    def noting_misfit(self, length: int) -> Iterator[None]:
        try:
            yield
        except (MemoryError, OSError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self.too_large.add(length)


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
    def __init__(self, models: ModelSlot, observer: Observer, saved: Mapping[str, SavedRun]) -> None:
        self._id = uuid.uuid4().hex
        self._models = models
        self._observer = observer
        self._saved = saved

    def run(self, recorders: Sequence[RunRecorder]) -> None:
        arms = []
        for recorder, label in zip(recorders, run_labels([recorder.manifest for recorder in recorders]), strict=True):
            assert isinstance(recorder.run.driver, SpeedDriver)
            arms.append(_Arm(recorder, recorder.run.driver, label))
        for arm, number in _in_turns(arms):
            if arm.recorder.is_open and number not in arm.done:
                with arm.failing_alone():
                    self._take_turn(arm, number, arms)

    def _take_turn(self, arm: _Arm, number: int, arms: Sequence[_Arm]) -> None:
        model = self._models.get(arm.driver.checkpoint)
        peers = [peer for peer in arms if peer.spec.model == arm.spec.model]
        warm_up(model, [(peer.recorder.run, peer.driver.given_rows) for peer in peers])
        if arm.driver.finds_rows and arm.memory is None:
            self._find_rows([peer for peer in peers if peer.driver.finds_rows and peer.recorder.is_open], model)
        if arm.recorder.is_open and not arm.has_begun:
            _begin(arm, model, self._id)
        if number in arm.done or not arm.recorder.is_open:
            return None

        trial = arm.driver.prompts[number].meta
        length = trial[LENGTH]
        rows = arm.rows.get(length, arm.driver.given_rows)
        self._observer.working_on(f"Repeat {trial[REPEAT] + 1}: {arm.recorder.manifest.method}, {length:,} tokens")
        if arm.driver.overflows(number):
            return self._record_misfit(arm, number, CONTEXT)
        if not rows:
            return self._record_misfit(arm, number, CACHE_MEMORY)
        if length not in arm.too_large:
            with arm.noting_misfit(length):
                return self._run_trial(arm, number, rows, model)
        release()
        if length in arm.rows:
            arm.recorder.note(
                f"Warning: at {length:,} tokens, the device cannot hold {counted(rows, 'row')} of {arm.label} and "
                "their steps. Lower runner.max_cache_memory, or runner.chunk_size."
            )
        return self._record_misfit(arm, number, MEMORY)

    def _run_trial(self, arm: _Arm, number: int, rows: int, model: LoadedModel) -> None:
        row = arm.row(number, model)
        _require_room(row.bytes_alone(rows, WAVE if arm.driver.finds_rows else None), model)
        if arm.driver.finds_rows:
            warm_up(model, [(arm.recorder.run, rows)])
        strategy = arm.spec.cache
        turns: list[TurnRecord] = []
        hooks = RunHooks(
            partial(model.backend(strategy).new_cache, strategy.retention()),
            turns.append,
            arm.recorder.note,
            show_prompt=self._observer.prompted if arm.spec.runner.verbose else None,
            draws=arm.recorder.manifest.draws,
        )
        engine = model.engine(strategy, arm.spec.runner.chunk_size)
        caches = rows + bool(strategy.retention().compressor)  # a compression fills one while it holds another
        with model.backend(strategy).reserving(strategy.retention(), caches, row.sizes.seen_tokens):
            Scheduler(engine, [arm.driver.rows_of(number, rows, hooks)], _TrialProgress(self._observer, rows)).run(rows)
        first = next(turn for turn in turns if turn.response_ids)
        if arm.memory is not None:
            total = sum(turn.measures.cache_bytes or 0 for turn in turns)
            first = replace(first, measures=replace(first.measures, cache_bytes=total // rows))
            if total > arm.memory:
                arm.recorder.note(
                    f"Warning: at {first.meta[LENGTH]:,} tokens, the caches of {arm.label} peaked at {total:,} bytes, "
                    f"which is more than the {arm.memory:,} that they were found to fit."
                )
        arm.record(first)

    def _record_misfit(self, arm: _Arm, number: int, limit: str) -> None:
        arm.record(arm.driver.misfit(number, limit))
        self._observer.advanced(1)

    def _find_rows(self, arms: Sequence[_Arm], model: LoadedModel) -> None:
        """Settles the rows of one model's runs before any is timed. A length that has a trial keeps its rows."""
        for arm in arms:
            with arm.failing_alone():
                saved = self._saved.get(arm.recorder.run.run_id)
                metas = [turn.meta for turn in saved.turns] if saved else []
                arm.rows = {meta[LENGTH]: meta[ROWS] for meta in metas if ROWS in meta}
                for length, number in _first_trials(arm.driver).items():
                    if length not in arm.rows:
                        self._observer.working_on(f"Sizing the batch: {arm.label}, {length:,} tokens")
                        with arm.noting_misfit(length):
                            is_uneven = arm.spec.threshold is not None
                            arm.peaks[length] = RowPeaks(partial(_feed_rows, arm, number, model), is_uneven)

        by_default = [arm for arm in arms if arm.spec.runner.max_cache_bytes is None]
        default = self._default_memory(by_default, model) if by_default else 0
        for arm in arms:
            arm.memory = arm.spec.runner.max_cache_bytes or self._recorded_memory([arm]) or default
            with arm.failing_alone():
                self._fit_rows(arm, arm.memory)
        if model.device.type == "cpu":
            self._warn_if_long(arms)

    def _fit_rows(self, arm: _Arm, memory: int) -> None:
        for length, peaks in arm.peaks.items() if arm.recorder.is_open else ():
            with arm.noting_misfit(length):
                arm.rows[length] = peaks.most_rows(memory)
            if arm.rows.get(length) == 0:
                arm.recorder.note(
                    f"Warning: at {length:,} tokens, no row of {arm.label} fits in {in_bytes(memory)}, since one takes "
                    f"{in_bytes(peaks.first)}. Raise runner.max_cache_memory."
                )

    def _recorded_memory(self, arms: Sequence[_Arm]) -> int | None:
        """What these runs had by default when they began, or else the runs that they repeat."""
        runs = [arm.recorder.run for arm in arms]
        return _default_of([*(self._saved.get(run.run_id) for run in runs), *(run.origin for run in runs)])

    def _default_memory(self, arms: Sequence[_Arm], model: LoadedModel) -> int:
        """Runs that join a folder get what its runs had, so that they compare."""
        settings = arms[0].spec.model
        same_model = (settings.name, settings.device)
        neighbours = (run for run in self._saved.values() if (run.spec.model.name, run.manifest.device) == same_model)
        recorded = self._recorded_memory(arms) or _default_of(neighbours)
        if recorded:
            self._observer.note(f"The caches get {in_bytes(recorded)}, as in the saved runs.")
            return recorded
        release()
        free = min(map(free_bytes, model.devices))
        trials = [
            (arm.row(number, model), arm.peaks[length].first)
            for arm in arms
            for length, number in _first_trials(arm.driver).items()
            if length in arm.peaks
        ]
        memory = default_memory(int(USABLE_SHARE[model.device.type] * free), trials)
        self._observer.note(
            f"The caches get {in_bytes(memory)} of the {in_bytes(free)} that are free, which leaves room for every "
            "run's steps. runner.max_cache_memory sets another size."
        )
        return memory

    def _warn_if_long(self, arms: Sequence[_Arm]) -> None:
        """A CPU's time grows with the rows, and its memory can hold a day's work."""
        seconds = sum(
            arm.rows.get(trial.meta[LENGTH], 0) * arm.peaks[trial.meta[LENGTH]].seconds_a_row
            for arm in arms
            for trial in arm.driver.prompts
            if trial.meta[LENGTH] in arm.peaks
        )
        if seconds > _NOTABLY_LONG_S:
            most = max(rows for arm in arms for rows in arm.rows.values())
            self._observer.note(
                f"Warning: with batches of up to {counted(most, 'row')}, these trials may take a CPU about "
                f"{timedelta(seconds=round(seconds))}. Lower runner.max_cache_memory or task.repeats."
            )


def _default_of(runs: Iterable[SavedRun | None]) -> int | None:
    """The first memory that any of these runs was given for want of runner.max_cache_memory."""
    by_default = (run for run in runs if run and run.task.measures_speed and not run.spec.runner.max_cache_memory)
    return next(
        (turn.meta[CACHE_MEMORY] for run in by_default for turn in run.turns if CACHE_MEMORY in turn.meta), None
    )


def _first_trials(driver: SpeedDriver) -> dict[int, int]:
    """The number of the first trial at each length that fits the context. Its repeats have the same tokens."""
    trials = enumerate(trial.meta for trial in driver.prompts)
    return {meta[LENGTH]: number for number, meta in trials if not (meta[REPEAT] or driver.overflows(number))}


def _feed_rows(arm: _Arm, number: int, model: LoadedModel, rows: range) -> list[Measures]:
    _require_room(arm.row(number, model).bytes_alone(len(rows)), model)
    strategy = arm.spec.cache
    engine = model.engine(strategy, arm.spec.runner.chunk_size, metered=False)
    jobs = [arm.driver.probe(number, row, model.backend(strategy).new_cache(strategy.retention())) for row in rows]
    for job in jobs:
        engine.submit(job)
    measures = {event.job: event.measures for event in engine.events() if isinstance(event, Finished)}
    return [measures[job] for job in jobs]


def _require_room(needed_bytes: float, model: LoadedModel) -> None:
    """On a CPU, the system would end the process, with no error to catch."""
    if model.device.type == "cpu" and needed_bytes > free_bytes(model.device):
        raise MemoryError


def _begin(arm: _Arm, model: LoadedModel, interleaving: str) -> None:
    largest = max([arm.driver.given_rows, *arm.rows.values()])
    journalled = arm.recorder.begin(engine_setup(model, arm.recorder.run), largest, interleaving)
    arm.has_begun = True
    arm.done = set(journalled)
    arm.too_large |= {turn.meta[LENGTH] for (turn,) in journalled.values() if turn.meta.get(MISFIT) == MEMORY}


def _in_turns(arms: Sequence[_Arm]) -> Iterator[tuple[_Arm, int]]:
    """Yields each arm with the number of its next trial.

    Within a repeat, a model's arms take each length one after another, since only one model is loaded at a time.
    Every second repeat goes backwards.
    """
    models = list(dict.fromkeys(arm.spec.model for arm in arms))
    by_repeat = defaultdict(list)
    for index, arm in enumerate(arms):
        model = models.index(arm.spec.model)
        for number, trial in enumerate(arm.driver.prompts):
            by_repeat[trial.meta[REPEAT]].append((model, trial.meta[LENGTH], index, number))
    for repeat, trials in sorted(by_repeat.items()):
        for _, _, index, number in sorted(trials, reverse=repeat % 2 == 1):
            yield arms[index], number
