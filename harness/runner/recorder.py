"""Keeps one run's journal and status up to date, in the process that holds the run's lock."""

import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.cache.registry import source_sha256
from harness.contention import ContentionMeter
from harness.files.secrets import redacted
from harness.files.text import text_sha256
from harness.files.user_code import cause_of
from harness.records import DrawKind, TurnRecord
from harness.runner.observer import Observer
from harness.runner.plan import PlannedRun, keys_outside_id
from harness.runner.plugin_code import data_files_of, objects_of, sources_of
from harness.settings.validation import applicable
from harness.store.journal import append_turn, drop_torn_line, journal_sha256, keep_only, read_journal
from harness.store.manifest import Attempt, Manifest, RerunOf, SavedCode, Status, now, versions, write_manifest
from harness.store.saved_run import SavedRun, write_config


@dataclass(frozen=True)
class Worker:
    """A process's place among those that one launch started."""

    number: int = 0
    count: int = 1
    on_machine: int = 1
    launch: str | None = None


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
    def __init__(self, run: PlannedRun, saved: SavedRun, observer: Observer, worker: Worker) -> None:
        self.run = run
        self.manifest = saved.manifest
        self.is_open = True
        self._saved = saved
        self._path = saved.path
        self._observer = observer
        self._worker = worker
        self._turn_count = 0
        self._setup: Setup | None = None  # from the start of this process's attempt
        self._meter: ContentionMeter | None = None
        self._unanswered_prompt: str | None = None  # the first for which no token could be chosen
        self._has_tokens = False
        self._has_finite_logits = False

    @property
    def had_turns(self) -> bool:
        return self._saved.turn_count > 0

    def begin(self, setup: Setup, batch_limit: int, interleaving: str | None = None) -> dict[int, list[TurnRecord]]:
        """Marks the run as running, and gives its journalled turns by conversation."""
        self._turn_count = 0
        self.manifest.served_model = None
        journalled = defaultdict(list)
        for turn in self._mended_journal():
            journalled[turn.conversation].append(turn)
            self._count(turn)

        manifest = self.manifest
        notes = list(setup.notes)
        if self._turn_count and "triton" in {manifest.attention} ^ {setup.attention}:
            notes.append(
                f"Warning: the first turns of {manifest.run_id} attended by {manifest.attention}, and the rest do by "
                f"{setup.attention}, so its times mix the two. Name a new out to time it."
            )
        manifest.backend = setup.backend
        manifest.attention = setup.attention
        manifest.compute_path = setup.compute_path
        manifest.weights_bytes = setup.weights_bytes
        manifest.placement = setup.placement
        manifest.batch_limit = batch_limit
        manifest.status = "running"
        manifest.error = manifest.traceback = manifest.ended = None
        if self._setup is None and self._turn_count < self.run.driver.turn_count:
            self._add_attempt(setup, interleaving)
        write_manifest(self._path, manifest)
        for note in notes:
            self.note(note)
        self._end_if_whole()
        return journalled

    def record(self, turn: TurnRecord) -> None:
        self._record_data_files()
        append_turn(self._path, turn)
        self._count(turn)
        self._end_if_whole()

    def note(self, message: str) -> None:
        if message not in self.manifest.notes:
            self.manifest.notes.append(message)
            write_manifest(self._path, self.manifest)
        self._observer.note(message)

    def fail(self, error: Exception, advice: str = "") -> None:
        self.manifest.error = cause_of(error) + advice
        self.manifest.traceback = redacted("".join(traceback.format_exception(error)))
        self.manifest.failed_in_launch = self._worker.launch
        self._end("failed")
        self._observer.note(failure_note(self.manifest))

    def close(self) -> None:
        if self.is_open and self.manifest.status == "running":
            self._end("interrupted")

    def _record_data_files(self) -> None:
        """Saves them before the turn that they shaped, so that a kill cannot lose them."""
        sources = self.manifest.sources
        read = data_files_of(self.run.spec)
        if sources is not None and not read.keys() <= sources.data_files.keys():
            sources.data_files = read | sources.data_files
            write_manifest(self._path, self.manifest)

    def _mended_journal(self) -> list[TurnRecord]:
        drop_torn_line(self._path)
        journal = read_journal(self._path)
        turns = self.run.driver.resumable(journal.turns)
        if journal.doubled or len(turns) < len(journal.turns):
            keep_only(self._path, {turn.key for turn in turns})
        return turns

    def _count(self, turn: TurnRecord) -> None:
        self._turn_count += 1
        self._has_tokens |= len(turn.tokens) > 0
        self._has_finite_logits |= not all(map(math.isnan, turn.tokens.nll))
        self._has_finite_logits |= len(turn.tokens) > (turn.measures.guarded_tokens or 0)  # given tokens have no loss
        if turn.served is not None and self.manifest.served_model is None:
            self.manifest.served_model = turn.served.model
            self.manifest.server_fingerprint = turn.served.fingerprint
        if turn.finish_reason == "error" and self._unanswered_prompt is None:
            self._unanswered_prompt = turn.prompt_id

    def _add_attempt(self, setup: Setup, interleaving: str | None) -> None:
        self._setup = setup
        self._meter = ContentionMeter() if setup.runs_in_process else None
        manifest = self.manifest
        model = self.run.spec.model
        attempt = Attempt(
            first_turn=self._turn_count,
            started=now(),
            versions={**versions(), **setup.versions},
            hardware=self.run.driver.hardware(),
            device=self.run.driver.device,
            launch=self._worker.launch,
            workers_on_machine=self._worker.on_machine,
            interleaving=interleaving,
            foreign_gpu_bytes=setup.foreign_gpu_bytes(),
        )
        manifest.attempts = [earlier for earlier in manifest.attempts if earlier.first_turn < self._turn_count]
        manifest.attempts.append(attempt)
        if self._turn_count:
            return  # a run that has turns goes on as it began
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

    def _end_if_whole(self) -> None:
        if self._turn_count < self.run.driver.turn_count:
            return
        if self._unanswered_prompt is not None:
            self.fail(FloatingPointError(f"the logits for prompt {self._unanswered_prompt} were NaN or infinite"))
        elif self._has_tokens and not self._has_finite_logits:
            advice = "\nCheck the weights, or try a wider model.dtype."
            self.fail(FloatingPointError("the logits of every token held NaN or infinity"), advice)
        else:
            self._end("done")

    def _end(self, status: Status) -> None:
        self.manifest.status = status
        self.manifest.ended = now()
        self._forget_state()
        if self._meter is not None and self._setup is not None:
            self._record_contention(self._meter, self._setup, asks_gpus=status == "done")
        write_manifest(self._path, self.manifest)
        self.is_open = False

    def _forget_state(self) -> None:
        """An object that the run itself has changed is no input of its code. It may be a list of its calls."""
        sources = self.manifest.sources
        if sources is not None and self._setup is not None and not self.manifest.attempts[-1].first_turn:
            sources.objects = dict(sources.objects.items() & objects_of(self.run.spec).items())

    def _record_contention(self, meter: ContentionMeter, setup: Setup, asks_gpus: bool) -> None:
        """Notes how much other programs disturbed the attempt. A failure may leave a GPU unfit to be asked."""
        attempt = self.manifest.attempts[-1]
        contention = meter.read()
        if contention is not None:
            attempt.watched_s = contention.seconds
            attempt.disturbed_s = contention.lost_s
        if asks_gpus:
            attempt.foreign_gpu_bytes = max(attempt.foreign_gpu_bytes, setup.foreign_gpu_bytes())


def failure_note(manifest: Manifest) -> str:
    return f"Error: run {manifest.run_id} (cache={manifest.cache}) failed. {manifest.error}"


def initial_manifest(run: PlannedRun, index: int) -> Manifest:
    model = run.spec.model
    template = run.driver.template
    rerun_of = None
    if run.origin is not None:
        rerun_of = RerunOf(run_id=run.origin.run_id, journal_sha256=journal_sha256(run.origin.path))
    return Manifest(
        run_id=run.run_id,
        index=index,
        model=model.name,
        model_commit=model.revision,
        model_sha256=model.sha256,
        template=template.name,
        cache=str(run.spec.cache.name),
        dtype=run.driver.dtype,
        device=run.driver.device,
        draws=draws_for(run),
        trained_context=run.driver.trained_context,
        planned_turns=run.driver.turn_count,
        prompts_sha256=run.prompts_sha256,
        template_sha256=template.source and text_sha256(template.source),
        strategy_sha256=source_sha256(run.spec.cache),
        code={key: SavedCode.of(code) for key, code in run.code.items()},
        settings=run.spec,
        command_words=run.command,
        keys_outside_id=keys_outside_id(run.spec.cache),
        resolved_from=dict(run.resolved_from),
        rerun_of=rerun_of,
        versions=versions(),
        hardware=run.driver.hardware(),
    )


def draws_for(run: PlannedRun) -> DrawKind:
    """Picks where a run draws its random numbers. A rerun draws them as its saved run did, on any device."""
    origin = run.origin
    if (
        origin is not None
        and origin.manifest.started is not None
        and origin.capabilities == run.spec.model.capabilities
    ):
        return origin.manifest.draws
    return run.driver.draws


def saved_config(run: PlannedRun) -> dict[str, Any]:
    config = applicable(run.spec.as_tree()) | {"out": None}
    del config["objective"]
    if not config["metrics"]:
        del config["metrics"]
    return config
