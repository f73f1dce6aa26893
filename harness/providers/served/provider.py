"""A server as a provider. It takes one run at a time, so that each run's times are its own."""

from collections.abc import Iterator, Sequence
from functools import partial

from harness.errors import OUTPUT_LOST
from harness.providers.served.client import Ended, RequestPool, require_openai
from harness.providers.served.dialogue import ResponsePieces, shown_request
from harness.providers.served.driver import ServedDriver, ServedHooks, ServedScript
from harness.providers.served.facts import ServerFacts, client_for, endpoint_of, mismatches, read_facts
from harness.providers.served.faults import RefusedFieldError, ServerError, UnusableServerError
from harness.providers.served.replies import Chunk
from harness.providers.served.requests import ServerRequest, Session
from harness.records import TurnRecord
from harness.runner.cells import Cell
from harness.runner.driver import Driver
from harness.runner.folder_constraints import FolderConstraints
from harness.runner.observer import Observer
from harness.runner.plan import Plan, PlannedRun
from harness.runner.provider import Provider, resolve_for_text
from harness.runner.recorder import RunRecorder, Setup, Worker
from harness.settings import ModelSettings
from harness.store.manifest import installed_version
from harness.wording import counted

_AUTO_REQUESTS = 8
# After so many faults with no answer between them, it is unlikely that the prompts are to blame.
_MOST_FAULTS_IN_A_ROW = 5
_RESUME_ADVICE = "\nThe finished turns are kept, and `resume` goes on from them."


class ServerProvider(Provider):
    def __init__(self, observer: Observer, runs_here: bool) -> None:
        super().__init__(observer, runs_here)
        require_openai()
        self._unusable: dict[ModelSettings, UnusableServerError] = {}  # so that each run does not wait for it anew

    def plan(self, cell: Cell, folder: FolderConstraints) -> Driver:
        spec, template = resolve_for_text(cell.settings, self.observer.note, cell.template_source)
        driver = ServedDriver(spec, cell.prompts, template)
        for warning in driver.rules.warnings():
            self.observer.note(warning)
        return driver

    def check(self, runs: Sequence[PlannedRun], plan: Plan) -> None:
        for model in dict.fromkeys(run.spec.model for run in runs):
            self.observer.working_on(f"Asking {model.url}")
            endpoint = endpoint_of(model)
            with client_for(model, self.observer.note) as client:
                for warning in mismatches(read_facts(client, endpoint), endpoint, _names_at(model, plan)):
                    self.observer.note(warning)

    def run(self, recorders: Sequence[RunRecorder], plan: Plan, worker: Worker, activity: str) -> None:
        for recorder in recorders:
            model = recorder.run.spec.model
            self.observer.working_on(activity)
            try:
                if model in self._unusable:
                    raise self._unusable[model]
                pool = RequestPool(partial(client_for, model), sends_chunks=recorder.run.spec.runner.stream)
                with pool.client:
                    _ServedRun(recorder, pool, self.observer).run(_names_at(model, plan))
            except OUTPUT_LOST:
                raise
            except Exception as error:
                if isinstance(error, UnusableServerError):
                    self._unusable[model] = error
                can_resume = isinstance(error, ServerError) and not isinstance(error, RefusedFieldError)
                recorder.fail(error, _RESUME_ADVICE if can_resume else "")

    def end_plan(self) -> None:
        self._unusable.clear()


def _names_at(model: ModelSettings, plan: Plan) -> set[str]:
    return {run.spec.model.name for run in plan.runs if run.spec.model.url == model.url}


class _ServedRun:
    """Keeps a run's requests open. A fault ends only its own conversation, and is raised once the rest have ended."""

    def __init__(self, recorder: RunRecorder, pool: RequestPool, observer: Observer) -> None:
        self._recorder = recorder
        self._spec = recorder.run.spec
        self._pool = pool
        self._observer = observer
        self._open: dict[ServerRequest, ServedScript] = {}
        self._pieces = ResponsePieces()
        self._faults: list[ServerError] = []
        self._faults_in_a_row = 0
        self._gives_up = False

    def run(self, swept_names: set[str]) -> None:
        recorder = self._recorder
        driver = recorder.run.driver
        assert isinstance(driver, ServedDriver)
        facts = read_facts(self._pool.client, driver.rules.endpoint)
        for warning in (*mismatches(facts, driver.rules.endpoint, swept_names), *driver.rules.warnings()):
            recorder.note(warning)
        limit = self._limit(facts)
        journalled = recorder.begin(self._setup(facts), limit)
        waiting = driver.scripts(ServedHooks(self._record, recorder.note, journalled, Session(facts.context)))
        self._fill(waiting, limit)
        while self._open:
            event = self._pool.next_event()
            if isinstance(event, Ended):
                self._print("\n")
                self._advance(self._open.pop(event.request), event)
                self._fill(waiting, limit)
            elif isinstance(event, Chunk):
                self._print(self._pieces.add(event))
            else:
                recorder.note(event)
        if self._faults:
            fault = next((fault for fault in self._faults if isinstance(fault, UnusableServerError)), self._faults[0])
            if len(self._faults) > 1 and not isinstance(fault, RefusedFieldError):  # which ends in the keys to type
                raise type(fault)(f"{fault} In all, {counted(len(self._faults), 'request')} failed.") from fault
            raise fault

    def _limit(self, facts: ServerFacts) -> int:
        runner = self._spec.runner
        if runner.batch_size != "auto":
            return runner.batch_size
        # A request beyond the server's slots would wait, and that would count as its time to first token.
        return 1 if runner.stream else max(1, min(_AUTO_REQUESTS, facts.slots or _AUTO_REQUESTS))

    def _setup(self, facts: ServerFacts) -> Setup:
        manifest = self._recorder.manifest
        before = manifest.versions.get("server_weights")
        if self._recorder.had_turns and None not in (before, facts.weights) and before != facts.weights:
            raise _model_changed(self._spec.model, before, facts.weights)
        versions = {"openai": installed_version("openai"), "server": facts.version, "server_weights": facts.weights}
        return Setup(backend=str(self._spec.model.server), versions=versions)

    def _fill(self, waiting: Iterator[ServedScript], limit: int) -> None:
        while len(self._open) < limit and not self._gives_up:
            script = next(waiting, None)
            if script is None:
                return
            self._advance(script, None)

    def _advance(self, script: ServedScript, ended: Ended | None) -> None:
        try:
            turn, request = next(script) if ended is None else script.send(ended)
        except StopIteration:
            return
        except ServerError as fault:
            self._faults.append(fault)
            self._faults_in_a_row += 1
            self._gives_up |= isinstance(fault, UnusableServerError) or self._faults_in_a_row >= _MOST_FAULTS_IN_A_ROW
            return
        if self._gives_up:
            return
        if self._spec.runner.verbose:
            self._observer.prompted(f"Prompt {turn.prompt.id}, turn {turn.turn}", shown_request(request), 0)
        self._print(turn.message.whole, is_prompt=True)
        self._pieces = ResponsePieces()
        self._open[request] = script
        self._pool.submit(request)

    def _record(self, turn: TurnRecord) -> None:
        assert turn.served is not None
        before = self._recorder.manifest.served_model
        if None not in (before, turn.served.model) and before != turn.served.model:
            raise _model_changed(self._spec.model, before, turn.served.model)
        self._recorder.record(turn)
        self._faults_in_a_row = 0
        self._observer.advanced(1)

    def _print(self, text: str, is_prompt: bool = False) -> None:
        if self._spec.runner.stream:
            self._observer.streamed(text, is_prompt)


def _model_changed(model: ModelSettings, before: str | None, now: str | None) -> ServerError:
    return UnusableServerError(
        f"This run began on {before}, and {model.url} now answers with {now}. One run cannot hold two models' "
        "answers, so serve the first again, or name a new out."
    )
