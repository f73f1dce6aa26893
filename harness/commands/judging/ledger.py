"""Knows which of a plan's prompts have their verdict, and journals each new one as it comes."""

import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.analysis.judged import judged_text
from harness.commands.judging.protocol import (
    RULES_VERSION,
    Fault,
    Judge,
    JudgePrompt,
    JudgeReply,
    Match,
    RunPlan,
    is_quoted,
    preference_in,
    rating_in,
)
from harness.commands.judging.settings import JudgeSettings
from harness.errors import RunError
from harness.files.secrets import without_secrets
from harness.files.text import text_sha256
from harness.records import TurnKey
from harness.store.manifest import now
from harness.store.saved_run import SavedRun
from harness.store.scores import (
    WIN,
    Game,
    Judging,
    Judgment,
    VerdictRecord,
    append_verdict,
    prepare_verdicts,
    read_verdicts,
)
from harness.wording import Note, counted

_REPLAYED = 3
# In characters. The rounding of another batch often changes a reply further on, and other weights change its start.
_OPENING = 80


@dataclass(frozen=True)
class Origin:
    """Where new verdicts come from, and which saved ones came from there too."""

    address_sha256: str | None = None
    weights_sha256: str | None = None
    series: str | None = None  # that new verdicts join
    own_series: frozenset[str | None] = frozenset({None})
    served_model: str | None = None  # as those verdicts name it


class Ledger:
    """A prompt is asked once, however many runs or samples gave the answer in it."""

    def __init__(
        self,
        plans: Sequence[RunPlan],
        runs: Sequence[SavedRun],
        settings: JudgeSettings,
        judge: Judge,
        recognise: Callable[[Judge, Sequence[VerdictRecord]], Origin],
    ) -> None:
        """Looks for verdicts in all the `runs`. Each run of the `plans` gets a copy of those that it needs."""
        self._plans = plans
        self._settings = settings
        self._is_pinned = judge.is_pinned
        self._identity = json.dumps([judge.identity, settings.label])
        self._places: dict[JudgePrompt, dict[Path, TurnKey]] = defaultdict(dict)
        for plan in plans:
            for match in plan.matches:
                for prompt in match.prompts:
                    self._places[prompt].setdefault(plan.run.path, match.case.turn.key)
        journals = {run.path: read_verdicts(run.path) for run in runs}
        saved = (record for journal in journals.values() for record in journal)
        named = [
            record for record in saved if record.request == self._request(JudgePrompt(record.system, record.prompt))
        ]
        self.origin = Origin() if judge.is_pinned else recognise(judge, named)
        self._served_model = self.origin.served_model
        self._journals = {
            path: {record.request: record for record in journal if record.series in self.origin.own_series}
            for path, journal in journals.items()
        }
        known = {request: record for journal in self._journals.values() for request, record in journal.items()}
        requests = {prompt: self._request(prompt) for prompt in self._places}
        self.verdicts = {prompt: known[request] for prompt, request in requests.items() if request in known}
        self.faults: dict[JudgePrompt, str] = {}

    @property
    def missing(self) -> list[JudgePrompt]:
        return [prompt for prompt in self._places if prompt not in self.verdicts]

    def open(self) -> None:
        """Makes the journals ready to be written. Call it under their locks."""
        for path in {path for places in self._places.values() for path in places}:
            prepare_verdicts(path)
        for prompt, record in self.verdicts.items():
            self._journal(prompt, record)

    def keep(self, prompt: JudgePrompt, outcome: JudgeReply | Fault) -> None:
        """Records a reply or a fault. A fault is not journalled, so that the next command asks again."""
        if isinstance(outcome, Fault):
            self.faults[prompt] = outcome.message
            return
        self._served_model = self._served_model or outcome.served_model
        if outcome.served_model not in (None, self._served_model):
            raise RunError(
                f"The judge began as {self._served_model}, and now answers as {outcome.served_model}. "
                "One column cannot hold two judges' scores, so name one model by judge.name."
            )
        first_key = next(iter(self._places[prompt].values()))
        record = VerdictRecord(
            self._request(prompt),
            self._settings.name,
            *first_key,
            system=prompt.system,
            prompt=prompt.user,
            explanation=outcome.text,
            is_cut=outcome.is_cut,
            served_model=outcome.served_model,
            time=now(),
            fingerprint=outcome.fingerprint,
            address_sha256=self.origin.address_sha256,
            weights_sha256=self.origin.weights_sha256,
            series=self.origin.series,
        )
        self._journal(prompt, record)
        self.verdicts[prompt] = record

    def protocol(self, prompts_sha256: str) -> str:
        """Hashes all that must be equal for two runs' scores to share a column."""
        parts: list[object] = [self._identity, prompts_sha256, self._settings.scale, RULES_VERSION]
        if not self._is_pinned:
            parts += [self.origin.weights_sha256 or self.origin.address_sha256, self._served_model]
        return text_sha256(json.dumps(parts))

    def judgings(self, prompts_sha256: str) -> dict[SavedRun, Judging]:
        """Reads the scores out of the replies, once every prompt has its verdict or its fault."""
        protocol = self.protocol(prompts_sha256)
        empty = Judging(self._settings.name, self._settings.is_pairwise, protocol=protocol, series=self.origin.series)
        judgings = {}
        baseline_turns: dict[SavedRun, dict[TurnKey, None]] = defaultdict(dict)
        for plan in self._plans:
            judgments = tuple(map(self._judgment, plan.matches))
            prompts = [prompt for match in plan.matches for prompt in match.prompts if prompt in self.verdicts]
            models = dict.fromkeys(filter(None, (self.verdicts[prompt].served_model for prompt in prompts)))
            judgings[plan.run] = replace(
                empty, judgments=judgments, left_out=dict(plan.left_out), served_models=tuple(models)
            )
            for match, judgment in zip(plan.matches, judgments, strict=True):
                if match.opponent is not None and judgment.score is not None:
                    baseline_turns[match.opponent.run][match.opponent.turn.key] = None
        for baseline in filter(None, (plan.baseline for plan in self._plans)):
            judgings[baseline] = replace(empty, baseline_turns=tuple(baseline_turns[baseline]))
        return judgings

    def _judgment(self, match: Match) -> Judgment:
        key = match.case.turn.key
        games = tuple(map(self._game, match.prompts))
        if match.opponent is None:
            return Judgment(key, games)
        first, second = games
        if second.score is not None:  # there, assistant A was the opponent
            second = replace(second, score=WIN - second.score)
        return Judgment(key, (first, second), match.opponent.run.saved_id, len(judged_text(match.opponent.turn)))

    def _game(self, prompt: JudgePrompt) -> Game:
        if prompt not in self.verdicts:
            return Game(None, fault=self.faults[prompt])
        record = self.verdicts[prompt]
        reply = record.explanation
        score = preference_in(reply) if self._settings.is_pairwise else self._rating(reply)
        is_repeated = score is not None and is_quoted(reply, prompt, self._settings.is_pairwise)
        return Game(None if is_repeated else score, reply, is_cut=record.is_cut, is_quoted=is_repeated)

    def _rating(self, reply: str) -> float | None:
        rating = rating_in(reply)
        low, high = self._settings.scale
        return rating if rating is not None and low <= rating <= high else None

    def _request(self, prompt: JudgePrompt) -> str:
        stored = map(without_secrets, (prompt.system, prompt.user))  # so that a record gives its own hash again
        return text_sha256(json.dumps([self._identity, *stored]))

    def _journal(self, prompt: JudgePrompt, record: VerdictRecord) -> None:
        for path, key in self._places[prompt].items():
            if record.request not in self._journals[path]:
                self._journals[path][record.request] = replace(record, **key._asdict())
                append_verdict(path, self._journals[path][record.request])


def presumed_origin(judge: Judge, saved: Sequence[VerdictRecord]) -> Origin:
    """Sends nothing, and takes the judge for the last one that answered at its address."""
    there = [record for record in saved if record.address_sha256 == judge.address_sha256]
    return Origin(own_series=frozenset(list(_by_series(there))[:1]))


def find_origin(judge: Judge, saved: Sequence[VerdictRecord], note: Note) -> Origin:
    """Decides which `saved` verdicts came from the judge that answers now. Any server can take a model's name."""
    weights = judge.weights_sha256()
    there = (
        record
        for record in saved
        if record.weights_sha256 == weights and (weights or record.address_sha256 == judge.address_sha256)
    )
    recognised = {series: records for series, records in _by_series(there).items() if _answers_alike(judge, records)}
    if recognised:
        series, records = next(iter(recognised.items()))
        return Origin(judge.address_sha256, weights, series, frozenset(recognised), records[0].served_model)
    if saved:
        verdicts = counted(len({record.request for record in saved}), "saved verdict")
        note(f"Not using {verdicts} of {saved[0].judge}, since another model may answer to that name now.")
    series = uuid.uuid4().hex
    return Origin(judge.address_sha256, weights, series, frozenset({series}))


def _by_series(records: Iterable[VerdictRecord]) -> dict[str, list[VerdictRecord]]:
    """Groups the records, with the latest first."""
    by_series = defaultdict(list)
    for record in sorted(records, key=lambda record: record.time)[::-1]:
        if record.series is not None:
            by_series[record.series].append(record)
    return by_series


def _answers_alike(judge: Judge, records: Sequence[VerdictRecord]) -> bool:
    """Sends a few saved requests again: short ones, whose replies differ from one another where they can."""
    by_prompt = {JudgePrompt(record.system, record.prompt): record for record in records}
    prompts = sorted(by_prompt, key=lambda prompt: (len(prompt.user), prompt.user))
    by_opening = {by_prompt[prompt].explanation[:_OPENING]: prompt for prompt in reversed(prompts)}
    varied = set(by_opening.values())
    replies = _replies(judge, sorted(prompts, key=lambda prompt: prompt not in varied)[:_REPLAYED])
    # A hosted model has several fingerprints at a time.
    known = {(record.served_model, record.fingerprint) for record in records}
    if any((reply.served_model, reply.fingerprint) not in known for reply in replies.values()):
        return False
    openings = {prompt: reply.text[:_OPENING] for prompt, reply in replies.items()}
    changed = [prompt for prompt in replies if openings[prompt] != by_prompt[prompt].explanation[:_OPENING]]
    if 2 * len(changed) < len(replies):
        return True
    # A server that does not repeat itself says nothing by differing from the past.
    steady = sum(reply.text[:_OPENING] == openings[prompt] for prompt, reply in _replies(judge, changed).items())
    return 2 * steady < len(replies)


def _replies(judge: Judge, prompts: Sequence[JudgePrompt]) -> dict[JudgePrompt, JudgeReply]:
    outcomes: dict[JudgePrompt, JudgeReply | Fault] = {}
    judge.ask(prompts, 1, outcomes.__setitem__)
    replies = {prompt: outcome for prompt, outcome in outcomes.items() if isinstance(outcome, JudgeReply)}
    if not replies:
        fault = next(outcome for outcome in outcomes.values() if isinstance(outcome, Fault))
        raise RunError(f"The judge no longer answers the prompts of its saved verdicts. {fault.message}")
    return replies
