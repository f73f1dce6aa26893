"""One run's status and journal, in the hands of the process that holds its lock."""

import traceback
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from harness.device.hardware import describe_hardware
from harness.engine.draws import DrawKind, default_draws
from harness.errors import cause_of
from harness.planning.first_manifest import now, saved_config
from harness.planning.planner import Plan, PlannedRun
from harness.records import TurnRecord
from harness.runner.observer import Observer
from harness.settings.secrets import redacted
from harness.store.saved_run import RunFolder, Turn, draws_of, journal_lines, read_turns
from harness.store.versions import versions
from harness.store.writer import RunWriter


def _turns_left(run: PlannedRun, saved: RunFolder | None) -> int:
    return run.task.turn_count - (len(journal_lines(saved.path)) if saved else 0)


def is_finished(run: PlannedRun, saved: RunFolder | None) -> bool:
    """The journal is counted too, since a power cut can take its end and leave the status."""
    return saved is not None and saved.manifest["status"] == "done" and _turns_left(run, saved) <= 0


def unfinished(plan: Plan) -> dict[PlannedRun, int]:
    """The runs that have yet to finish, each with the turns that it has left."""
    saved = {run: plan.saved.get(run.run_id) for run in plan.runs}
    return {run: _turns_left(run, folder) for run, folder in saved.items() if not is_finished(run, folder)}


class Ledger:
    def __init__(self, run: PlannedRun, writer: RunWriter, observer: Observer, worker: Mapping[str, Any]) -> None:
        """`worker` describes this process among those of its launch."""
        self.run, self._writer, self._observer, self._worker = run, writer, observer, worker
        self._turns = 0
        self._unanswered: str | None = None  # the first prompt for which no token could be chosen
        self._was_finite: set[bool] = set()  # of the logits, over its tokens
        self._begun = False
        self.is_open = True

    @property
    def draws(self) -> DrawKind:
        return draws_of(self._writer.manifest)

    def begin(self, **facts: Any) -> dict[int, list[Turn]]:
        """Marks the run as running, and gives its journalled turns by conversation."""
        self._writer.drop_torn_line()
        turns = read_turns(self._writer.path)
        self._turns = len(turns)
        self._unanswered = next((turn["prompt_id"] for turn in turns if turn["finish_reason"] == "error"), None)
        self._was_finite = {token["nll"] is not None for turn in turns for token in turn["tokens"]}
        if not turns:
            # A rerun draws as its saved run did, on any device, and a run that has turns goes on as it began.
            origin = self.run.origin
            repeats = origin is not None and origin.manifest["started"] is not None
            facts["draws"] = (
                draws_of(origin.manifest) if origin and repeats else default_draws(self.run.settings.model.device)
            )
        if not self._begun and self._turns < self.run.task.turn_count:
            self._begun = True
            facts |= self._new_attempt()
        self._writer.update_manifest(status="running", error=None, traceback=None, ended=None, **facts)
        self._end_if_whole()
        journalled = defaultdict(list)
        for turn in turns:
            journalled[turn["conversation"]].append(turn)
        return journalled

    def _new_attempt(self) -> dict[str, Any]:
        manifest, device = self._writer.manifest, self.run.settings.model.device
        here = {"started": now(), "versions": versions(), "hardware": describe_hardware(device), "device": device}
        fruitful = [attempt for attempt in manifest.get("attempts", ()) if attempt["first_turn"] < self._turns]
        attempts = [*fruitful, {"first_turn": self._turns, **here, **self._worker}]
        facts = {"attempts": attempts} | ({} if self._turns else here)
        # The process that added the run may have had another device for `auto`.
        if not self._turns and device != manifest["device"]:
            self._writer.replace_config(saved_config(self.run))
            facts |= {"settings": self.run.effective, "model": self.run.settings.model.name}
        return facts

    def record(self, turn: TurnRecord) -> None:
        self._writer.append(turn)
        self._turns += 1
        self._was_finite |= {token.nll is not None for token in turn.tokens}
        if turn.finish_reason == "error":
            self._unanswered = self._unanswered or turn.prompt_id
        self._end_if_whole()

    def note(self, message: str) -> None:
        if message not in self._writer.manifest["notes"]:
            self._writer.update_manifest(notes=[*self._writer.manifest["notes"], message])
        self._observer.note(message)

    def fail(self, error: Exception, advice: str = "") -> None:
        cause = redacted(cause_of(error)) + advice
        trace = redacted("".join(traceback.format_exception(error)))
        self._end("failed", error=cause, traceback=trace, failed_in_launch=self._worker.get("launch"))
        self._observer.note(failure_note(self._writer.manifest))

    def close(self) -> None:
        if self.is_open and self._writer.manifest["status"] == "running":
            self._end("interrupted")

    def _end_if_whole(self) -> None:
        if self._turns < self.run.task.turn_count:
            return
        if self._unanswered is not None:
            self.fail(FloatingPointError(f"the logits for prompt {self._unanswered} were NaN or infinite"))
        elif self._was_finite == {False}:
            advice = "\nCheck the weights, or try a wider model.dtype."
            self.fail(FloatingPointError("the logits of every token held NaN or infinity"), advice)
        else:
            self._end("done")

    def _end(self, status: str, **facts: Any) -> None:
        self._writer.update_manifest(status=status, ended=now(), **facts)
        self.is_open = False


def failure_note(manifest: Mapping[str, Any]) -> str:
    return f"Error: run {manifest['run_id']} (cache={manifest['cache']}) failed. {manifest['error']}"
