"""A server as a provider. It takes one run at a time, so that each run's times are its own."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from harness.errors import OUTPUT_LOST, InputError
from harness.prompts.templates.template import PLAIN_TEMPLATES, Template
from harness.providers.served.client import Ended, RequestPool, ServerClient, require_openai
from harness.providers.served.dialogue import ResponsePieces, ServedRules, overflow_warning, served_measures
from harness.providers.served.facts import ServerFacts, check_server
from harness.providers.served.faults import PromptTooLongError, RefusedFieldError, ServerError, UnusableServerError
from harness.providers.served.requests import Endpoint, ServerRequest, Session
from harness.reasoning import ResponseParts
from harness.records import Message, Prompt, ServerReport, TurnRecord
from harness.runner.cells import Cell
from harness.runner.driver import Driver, TurnRequest, sampling_for
from harness.runner.folder_constraints import FolderConstraints
from harness.runner.observer import Observer
from harness.runner.plan import Plan, PlannedRun
from harness.runner.provider import Provider, resolve_for_text
from harness.runner.recorder import RunRecorder, Setup, Worker
from harness.schema import replaced
from harness.settings import ModelSettings, RunSpec
from harness.store.manifest import installed_version
from harness.wording import counted

_AUTO_REQUESTS = 8
# After so many faults with no answer between them, it is unlikely that the prompts are to blame.
_MOST_FAULTS_IN_A_ROW = 5
_RESUME_ADVICE = "\nThe finished turns are kept, and `resume` goes on from them."

# One conversation. It yields each turn with its request, and is sent what came of that.
_Script = Generator[tuple[TurnRequest, ServerRequest], Ended, None]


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
            endpoint = Endpoint.of(model)
            with ServerClient.of(endpoint, self.observer.note) as client:
                check_server(client, endpoint, self.observer.note, _names_at(model, plan))

    def run(self, recorders: Sequence[RunRecorder], plan: Plan, worker: Worker, activity: str) -> None:
        for recorder in recorders:
            model = recorder.run.spec.model
            self.observer.working_on(activity)
            try:
                if model in self._unusable:
                    raise self._unusable[model]
                _ServedRun(recorder, self.observer).run(_names_at(model, plan))
            except OUTPUT_LOST:
                raise
            except Exception as error:
                if isinstance(error, UnusableServerError):
                    self._unusable[model] = error
                can_resume = isinstance(error, ServerError) and not isinstance(error, RefusedFieldError)
                recorder.fail(error, _RESUME_ADVICE if can_resume else "")

    def end_plan(self) -> None:
        self._unusable.clear()


class ServedDriver(Driver):
    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template) -> None:
        super().__init__(spec, prompts, template)
        self.rules = ServedRules(spec, template)
        self._rehearse()

    def hardware(self) -> dict[str, Any]:
        return {"server_url": self.spec.model.url}

    def first_prompt(self) -> tuple[str, int | None]:
        turn = self.conversations.requests(0)[0]
        prompt = turn.prompt
        return self.rules_for(prompt).request(
            prompt.system, prompt.history, turn.message, turn.key, Session()
        ).text, None

    def rules_for(self, prompt: Prompt) -> ServedRules:
        if prompt.ends_at_newline:
            raise InputError(
                f"The prompt {prompt.id} is answered up to a newline token, as LongBench asks, and a server cannot "
                "be told that. Leave its subset out, or use a local model."
            )
        spec = replaced(self.spec, sampling=sampling_for(self.spec.sampling, prompt))
        return ServedRules(spec, PLAIN_TEMPLATES["raw"] if prompt.is_untemplated else self.template)

    def _rehearse(self) -> None:
        """Makes one request of each kind and sends none, so that what cannot be sent is refused before the first."""
        kinds_seen = set()
        for index in range(0, self.conversation_count, self.spec.sampling.samples):
            for number, turn in enumerate(self.conversations.requests(index)):
                prompt = turn.prompt
                has_history = bool(number or prompt.history)
                has_prefix = bool(turn.message.answer_prefix)
                kind = (prompt.is_untemplated, prompt.ends_at_newline, prompt.max_new_tokens, has_prefix, has_history)
                if kind not in kinds_seen:
                    kinds_seen.add(kind)
                    history = [(Message("Hello"), "Hello")] if has_history else []
                    self.rules_for(prompt).request(prompt.system, history, turn.message, turn.key, Session())


class _ServedRun:
    """Keeps a run's requests open. A fault ends only its own conversation, and is raised once the rest have ended."""

    def __init__(self, recorder: RunRecorder, observer: Observer) -> None:
        assert isinstance(recorder.run.driver, ServedDriver)
        self._recorder = recorder
        self._observer = observer
        self._driver = recorder.run.driver
        self._spec = recorder.run.spec
        self._pieces = ResponsePieces()
        on_chunk = (lambda chunk: self._print(self._pieces.add(chunk))) if self._spec.runner.stream else None
        self._pool = RequestPool[_Script](self._driver.rules.endpoint, recorder.note, on_chunk)
        self._faults: list[ServerError] = []
        self._faults_in_a_row = 0
        self._gives_up = False
        self._has_met_long_prompt = False  # the server's words are quoted only for the first

    def run(self, swept_names: set[str]) -> None:
        with self._pool.client as client:
            facts = check_server(client, self._driver.rules.endpoint, self._recorder.note, swept_names)
            for warning in self._driver.rules.warnings():
                self._recorder.note(warning)
            limit = self._limit(facts)
            journalled = self._recorder.begin(self._setup(facts), limit)
            session = Session(facts.context)
            conversations = range(self._driver.conversation_count)
            waiting = (self._converse(index, journalled.get(index, ()), session) for index in conversations)
            self._fill(waiting, limit)
            while self._pool.open_requests:
                script, ended = self._pool.next_ended()
                self._print("\n")
                self._advance(script, ended)
                self._fill(waiting, limit)
        if self._faults:
            fault = next((fault for fault in self._faults if isinstance(fault, UnusableServerError)), self._faults[0])
            if len(self._faults) > 1 and not isinstance(fault, RefusedFieldError):  # which ends in the keys to type
                raise type(fault)(f"{fault} In all, {counted(len(self._faults), 'request')} failed.") from fault
            raise fault

    def _limit(self, facts: ServerFacts) -> int:
        runner = self._spec.runner
        if isinstance(runner.batch_size, int):
            return runner.batch_size
        # A request beyond the server's slots would wait, and that would count as its time to first token.
        return 1 if runner.stream else max(1, min(_AUTO_REQUESTS, facts.slots or _AUTO_REQUESTS))

    def _setup(self, facts: ServerFacts) -> Setup:
        if self._recorder.had_turns:
            self._require_same_model(self._recorder.manifest.versions.get("server_weights"), facts.weights)
        versions = {"openai": installed_version("openai"), "server": facts.version, "server_weights": facts.weights}
        return Setup(backend=str(self._spec.model.server), versions=versions)

    def _require_same_model(self, before: str | None, now: str | None) -> None:
        if None not in (before, now) and before != now:
            raise UnusableServerError(
                f"This run began on {before}, and {self._spec.model.url} now answers with {now}. One run cannot hold "
                "two models' answers, so serve the first again, or name a new out."
            )

    def _fill(self, waiting: Iterator[_Script], limit: int) -> None:
        while self._pool.open_requests < limit and not self._gives_up:
            script = next(waiting, None)
            if script is None:
                return
            self._advance(script, None)

    def _advance(self, script: _Script, ended: Ended | None) -> None:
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
            self._observer.prompted(f"Prompt {turn.prompt.id}, turn {turn.turn}", request.text, 0)
        self._print(turn.message.whole, is_prompt=True)
        self._pieces = ResponsePieces()
        self._pool.submit(script, request)

    def _converse(self, index: int, journalled: Sequence[TurnRecord], session: Session) -> _Script:
        """Runs one conversation. Journalled turns are taken from their text, and the rest are asked."""
        turns = self._driver.conversations.requests(index)
        first = turns[0].prompt
        history = list(first.history)
        has_overflowed = False
        for turn, record in itertools.zip_longest(turns, journalled):
            if record is None:
                rules = self._driver.rules_for(turn.prompt)
                if has_overflowed:
                    record = _overflow_record(turn, rules)
                else:
                    ended = yield turn, rules.request(first.system, history, turn.message, turn.key, session)
                    record = self._record_of(turn, rules, ended, session)
                self._save(record)
            elif turn is None or (record.key, record.prompt) != (turn.key, turn.message.whole):
                raise InputError(
                    f"The journal's turn {record.turn} of prompt {record.prompt_id} does not follow from the turns "
                    "before it, so it was edited. Run it into a new folder."
                )
            has_overflowed |= record.finish_reason == "overflow"
            history.append((turn.message, record.answer_prefix + record.response))

    def _record_of(self, turn: TurnRequest, rules: ServedRules, ended: Ended, session: Session) -> TurnRecord:
        """Raises the request's fault, unless it is that the prompt is too long."""
        note = self._recorder.note
        reply = ended.outcome
        if isinstance(reply, PromptTooLongError):
            if not self._has_met_long_prompt:
                note(f"Warning: {turn.key} is recorded as overflow, as are any others like it. {reply}")
            self._has_met_long_prompt = True
            return _overflow_record(turn, rules)
        if isinstance(reply, Exception):
            raise reply
        answer = rules.answer(turn.message, reply, session.context)
        for surprise in rules.surprises(reply):
            note(surprise)
        if answer.finish_reason == "overflow":
            note(overflow_warning(session.context))
        measures = served_measures(reply, ended.share_s, ended.at_once)
        report = ServerReport(reply.model, reply.fingerprint, reply.prompt_tokens, reply.completion_tokens)
        return turn.text_record(
            rules.spec.sampling, answer.response, answer.finish_reason, measures, answer.parts, report
        )

    def _save(self, record: TurnRecord) -> None:
        assert record.served is not None
        self._require_same_model(self._recorder.manifest.served_model, record.served.model)
        self._recorder.record(record)
        self._faults_in_a_row = 0
        self._observer.advanced(1)

    def _print(self, text: str, is_prompt: bool = False) -> None:
        if self._spec.runner.stream:
            self._observer.streamed(text, is_prompt)


def _overflow_record(turn: TurnRequest, rules: ServedRules) -> TurnRecord:
    report = ServerReport(model=None, fingerprint=None, context_tokens=None, response_tokens=0)
    return turn.text_record(rules.spec.sampling, "", "overflow", parts=ResponseParts(None, "", 0), report=report)


def _names_at(model: ModelSettings, plan: Plan) -> set[str]:
    return {run.spec.model.name for run in plan.runs if run.spec.model.url == model.url}
