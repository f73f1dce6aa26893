"""Keeps one run's journal and status up to date, for one of the processes that work on it."""

import itertools
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.contention import ContentionMeter
from harness.errors import InputError, writing
from harness.files.secrets import redacted
from harness.files.user_code import cause_of
from harness.records import TurnRecord
from harness.runner.description import draws_for, saved_config
from harness.runner.ledger import Ledger
from harness.runner.observer import Observer
from harness.runner.plan import PlannedRun, keys_outside_id
from harness.runner.plugin_code import data_files_of, objects_of, sources_of
from harness.store.journal import append_turn
from harness.store.layout import run_lock
from harness.store.manifest import (
    Attempt,
    Manifest,
    Status,
    now,
    read_manifest,
    versions,
    write_manifest,
)
from harness.store.saved_run import SavedRun, write_config


@dataclass(frozen=True)
class Worker:
    """A process's place among those that one launch started."""

    number: int = 0
    count: int = 1
    on_machine: int = 1
    launch: str | None = None

    def has_seen_fail(self, manifest: Manifest) -> bool:
        """Whether the run has failed in this launch. That stays on record, unless another worker finishes it."""
        return self.launch is not None and manifest.status == "failed" and manifest.failed_in_launch == self.launch


@dataclass(frozen=True)
class Setup:
    """How a provider runs a run."""

    backend: str
    attention: str | None = None
    compute_path: str | None = None
    weights_bytes: int | None = None
    placement: dict[str, int] | None = None
    versions: Mapping[str, str | None] = field(default_factory=dict)  # beside those of this process
    foreign_gpu_bytes: Callable[[], int] = lambda: 0
    notes: Sequence[str] = ()
    runs_in_process: bool = False  # if not, the load on this process says nothing of the model's times


class RunRecorder:
    def __init__(
        self, run: PlannedRun, saved: SavedRun, observer: Observer, worker: Worker, parts: Sequence[int]
    ) -> None:
        """`parts` are the numbers of the driver's parts that this process may claim."""
        self.run = run
        self.manifest = saved.manifest  # as this process last saw it
        self.parts = parts
        self.is_open = True
        self.has_failed = False
        self.had_company = False  # another process was working on the run when this one came
        self._path = saved.path
        self._lock = run_lock(saved.path)
        self._ledger = Ledger(saved.path, run.driver)
        self._observer = observer
        self._worker = worker
        self._setup: Setup | None = None  # from the start of this process's attempt
        self._meter: ContentionMeter | None = None
        self._attempt: Attempt | None = None
        self._has_recorded = False
        self._is_editing = False
        self._unanswered_prompt: str | None = None  # the first for which no token could be chosen
        self._has_tokens = False
        self._has_finite_logits = False

    @property
    def had_turns(self) -> bool:
        return self._ledger.turn_count > 0

    def claim_first(self) -> bool:
        """Claims the first part that is free, and tells whether there was one. A lone process claims all at once."""
        lots = [self.run.driver.parts[part] for part in self.parts]
        if self._worker.launch is None:
            lots = [list(itertools.chain.from_iterable(lots))]
        self._ledger.read_ahead()
        with self._locked():
            try:
                self._read_anew()
            except InputError as error:
                self.fail(error)
                return False
            self.had_company = self._ledger.has_company
            if not self.had_company and self.manifest.status != "pending":
                self._forget_the_killed()
            self._end_if_whole()
            return self.is_open and any(map(self.claim, lots))

    def claim(self, conversations: Sequence[int]) -> list[int]:
        """Gives those of these conversations that are unfinished and this process's to answer."""
        ledger = self._ledger
        unfinished = [number for number in conversations if not ledger.is_finished(number)]
        if self.is_open and not all(number in ledger.claimed or number in ledger.taken for number in unfinished):
            with self._locked():
                self._read_on()
                ledger.claim(unfinished)
        return [number for number in unfinished if number in ledger.claimed]

    def begin(self, setup: Setup, batch_limit: int, interleaving: str | None = None) -> dict[int, list[TurnRecord]]:
        """Marks the run as running, and gives its journalled turns by conversation. `claim` brings them up to date."""
        notes = list(setup.notes)
        with self._editing() as manifest:
            if self._has_recorded:  # it begins again after an error
                self._read_anew()
            if self.had_turns and "triton" in {manifest.attention} ^ {setup.attention}:
                notes.append(
                    f"Warning: the first turns of {manifest.run_id} attended by {manifest.attention}, and the rest do "
                    f"by {setup.attention}, so its times mix the two. Name a new out to time it."
                )
            if self._setup is None:
                self._begin_attempt(setup, interleaving)
            manifest.backend = setup.backend
            manifest.attention = setup.attention
            manifest.compute_path = setup.compute_path
            manifest.weights_bytes = setup.weights_bytes
            manifest.placement = setup.placement
            manifest.batch_limit = batch_limit
            if not self._worker.has_seen_fail(manifest):
                manifest.status = "running"
                manifest.error = manifest.traceback = manifest.ended = None
            self._end_if_whole()
        for note in notes:
            self.note(note)
        return self._ledger.journalled

    def record(self, turn: TurnRecord) -> None:
        with self._locked():
            self._read_on()
            # These are saved before the turn that they describe, so that a kill cannot lose them.
            self._record_attempt()
            self._record_data_files()
            append_turn(self._path, turn)
            self._read_on()
            self._end_if_whole()

    def note(self, message: str) -> None:
        if message not in self.manifest.notes:
            with self._editing() as manifest:
                manifest.notes = list(dict.fromkeys([*manifest.notes, message]))
        self._observer.note(message)

    def fail(self, error: Exception, advice: str = "") -> None:
        with self._editing() as manifest:
            manifest.error = cause_of(error) + advice
            manifest.traceback = redacted("".join(traceback.format_exception(error)))
            manifest.failed_in_launch = self._worker.launch
            self._end("failed")
        self.has_failed = True
        self._observer.note(failure_note(manifest))

    def close(self) -> None:
        """Leaves the run. The last process to leave one that is still running marks it as interrupted."""
        with self._locked():
            self._ledger.release()
            if self.is_open and self._setup is not None:
                with self._editing() as manifest:
                    is_last = manifest.status == "running" and not self._ledger.has_company
                    self._end("interrupted" if is_last else None)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with writing(self._path):
            held = self._lock.acquire()
        with held:
            yield

    @contextmanager
    def _editing(self) -> Iterator[Manifest]:
        """Yields the manifest as it is on the disk, and saves it afterwards. Calls may be nested."""
        if self._is_editing:
            yield self.manifest
            return
        with self._locked():
            self.manifest = read_manifest(self._path)
            self._is_editing = True
            try:
                yield self.manifest
            finally:
                self._is_editing = False
            write_manifest(self._path, self.manifest)

    def _read_anew(self) -> None:
        for turn in self._ledger.read_anew():
            self._review(turn)

    def _read_on(self) -> None:
        for turn in self._ledger.read_on():
            self._review(turn)

    def _review(self, turn: TurnRecord) -> None:
        self._has_tokens |= len(turn.tokens) > 0
        self._has_finite_logits |= not all(map(math.isnan, turn.tokens.nll))
        self._has_finite_logits |= len(turn.tokens) > (turn.measures.guarded_tokens or 0)  # given tokens have no loss
        if turn.finish_reason == "error" and self._unanswered_prompt is None:
            self._unanswered_prompt = turn.prompt_id
        served = turn.served
        known = (self.manifest.served_model, self.manifest.server_fingerprint)
        if served is not None and known[0] is None and known != (served.model, served.fingerprint):
            with self._editing() as manifest:
                manifest.served_model = served.model
                manifest.server_fingerprint = served.fingerprint

    def _forget_the_killed(self) -> None:
        """Takes back what the manifest says of a process that is gone, or of turns that the journal has lost."""
        with self._editing() as manifest:
            turns = self._ledger.turn_count
            manifest.attempts = [attempt for attempt in manifest.attempts if attempt.first_turn < turns]
            if not turns:
                manifest.served_model = None
            if manifest.status == "running":
                manifest.status = "interrupted"

    def _begin_attempt(self, setup: Setup, interleaving: str | None) -> None:
        self._setup = setup
        self._meter = ContentionMeter() if setup.runs_in_process else None
        manifest = self.manifest
        model = self.run.spec.model
        attempt = self._attempt = Attempt(
            started=now(),
            versions={**versions(self.run.spec), **setup.versions},
            hardware=self.run.driver.hardware(),
            device=self.run.driver.device,
            launch=self._worker.launch,
            worker=self._worker.number,
            workers_on_machine=self._worker.on_machine,
            interleaving=interleaving,
            foreign_gpu_bytes=setup.foreign_gpu_bytes(),
        )
        self._read_on()
        if self.had_turns or manifest.status == "running":
            return  # the run goes on as it began

        # The process that added the run had another device for `auto`, or the server has moved since.
        if (attempt.device, model.url) != (manifest.device, manifest.spec.model.url):
            write_config(self._path, saved_config(self.run))
            manifest.spec = self.run.spec
            manifest.keys_outside_id = keys_outside_id(self.run.spec.cache)
            manifest.model = model.name
        manifest.started = attempt.started
        manifest.versions = attempt.versions
        manifest.hardware = attempt.hardware
        manifest.device = attempt.device
        manifest.draws = draws_for(self.run)
        manifest.sources = sources_of(self.run.spec)

    def _record_attempt(self) -> None:
        """Lists this process at its first turn. A worker that comes back to a run is listed already."""
        if self._has_recorded or self._attempt is None:
            return
        with self._editing() as manifest:
            if self._worker.launch is None or self._own_attempt() is None:
                self._attempt.first_turn = self._ledger.turn_count
                manifest.attempts.append(self._attempt)
        self._has_recorded = True

    def _own_attempt(self) -> Attempt | None:
        place = (self._worker.launch, self._worker.number)
        return next((one for one in reversed(self.manifest.attempts) if (one.launch, one.worker) == place), None)

    def _record_data_files(self) -> None:
        read = data_files_of(self.run.spec)
        if self.manifest.sources is not None and not read.keys() <= self.manifest.sources.data_files.keys():
            with self._editing() as manifest:
                assert manifest.sources is not None
                manifest.sources.data_files = read | manifest.sources.data_files

    def _end_if_whole(self) -> None:
        if self._ledger.turn_count < self.run.driver.turn_count:
            return
        if self._unanswered_prompt is not None:
            self.fail(FloatingPointError(f"the logits for prompt {self._unanswered_prompt} were NaN or infinite"))
        elif self._has_tokens and not self._has_finite_logits:
            advice = "\nCheck the weights, or try a wider model.dtype."
            self.fail(FloatingPointError("the logits of every token held NaN or infinity"), advice)
        else:
            with self._editing() as manifest:
                manifest.error = manifest.traceback = None
                self._end("done")

    def _end(self, status: Status | None) -> None:
        """Ends this process's attempt, while the manifest is being edited. With no `status`, the run's stays."""
        if status is not None:
            self.manifest.status = status
            self.manifest.ended = now()
        attempt = self._own_attempt() if self._has_recorded else None
        if self._setup is not None and not (attempt.first_turn if attempt else self.had_turns):
            self._forget_state()
        if attempt is not None and self._meter is not None and self._setup is not None:
            _add_contention(attempt, self._meter, self._setup, asks_gpus=status in (None, "done"))
        self.is_open = False

    def _forget_state(self) -> None:
        """An object that the run itself has changed is no input of its code. It may be a list of its calls."""
        sources = self.manifest.sources
        if sources is not None:
            sources.objects = dict(sources.objects.items() & objects_of(self.run.spec).items())


def _add_contention(attempt: Attempt, meter: ContentionMeter, setup: Setup, asks_gpus: bool) -> None:
    """Notes how much other programs disturbed the attempt. A failure may leave a GPU unfit to be asked."""
    contention = meter.read()
    if contention is not None:
        attempt.watched_s = (attempt.watched_s or 0) + contention.seconds
        attempt.disturbed_s = (attempt.disturbed_s or 0) + contention.lost_s
    if asks_gpus:
        attempt.foreign_gpu_bytes = max(attempt.foreign_gpu_bytes, setup.foreign_gpu_bytes())


def failure_note(manifest: Manifest) -> str:
    return f"Error: run {manifest.run_id} (cache={manifest.cache}) failed. {manifest.error}"
