"""Compares the runs that share a prefill with their baseline in the middle of their batch.

The prefill and each run's compressed cache are still at hand there, so only the question and the baseline's answer are
fed. Whatever is passed over here, such as a conversation that the baseline has yet to answer, is compared afterwards.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import torch

from harness.analysis.baselines import Pair
from harness.cache import UNBOUNDED
from harness.cache.kv_cache import Cache
from harness.cache.retention import Retention
from harness.engine.jobs import Job, Prefill
from harness.engine.loaded_model import LoadedModel
from harness.engine.teacher_forcing import ForcedConversation, Side, teacher_force
from harness.errors import InputError
from harness.providers.local.driver import Script, engine_driver
from harness.providers.local.forced_turns import extents_of, floor_tokens, forced_turns, take_predictions
from harness.records import TurnRecord
from harness.runner.observer import Observer
from harness.runner.plan import PlannedRun
from harness.store.comparisons import append_predictions, conversation_sha256, read_predictions
from harness.store.journal import JournalReader
from harness.store.saved_run import SavedRun


class _Baseline:
    """A baseline's answers so far. Other workers may still be adding to them."""

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        self._reader = JournalReader(run.path)
        self._turns: dict[int, list[TurnRecord]] = defaultdict(list)

    def conversation(self, number: int, turn_count: int) -> list[TurnRecord] | None:
        if len(self._turns[number]) < turn_count:
            with suppress(InputError):  # the later pass names any damage
                for turn in self._reader.new_turns():
                    self._turns[turn.conversation].append(turn)
        return self._turns[number] if len(self._turns[number]) == turn_count else None


@dataclass(eq=False)
class _Compared:
    """A run that is compared here."""

    run: PlannedRun
    saved: SavedRun
    baseline: _Baseline
    stored: set[str]  # the hashes of the conversations that it has predicted


@dataclass(eq=False)
class _Conversation:
    """One of a baseline's conversations, with the runs that are ready to be fed it."""

    turns: Sequence[TurnRecord]
    sha256: str
    coming: int = 0  # runs that are not ready yet
    ready: dict[_Compared, Cache] = field(default_factory=dict)
    prefills: list[Prefill] = field(default_factory=list)


class InBatchComparison:
    def __init__(
        self, model: LoadedModel, runs: Sequence[PlannedRun], pairs: Iterable[Pair], observer: Observer
    ) -> None:
        """`runs` share the batch. A run that is alone in one has times and a peak of its own, which must not change."""
        self._model = model
        self._observer = observer
        by_id = {run.run_id: run for run in runs if len(runs) > 1}
        baselines: dict[SavedRun, _Baseline] = {}
        self._compared: dict[PlannedRun, _Compared] = {}
        for pair in pairs:
            run = by_id.get(pair.run.run_id)
            if run is not None and _prefill_serves(run, pair):
                baseline = baselines.setdefault(pair.baseline, _Baseline(pair.baseline))
                self._compared[run] = _Compared(run, pair.run, baseline, set(read_predictions(pair.run.path)))
        self.has_failed = False
        self._waiting: dict[Script, tuple[_Compared, _Conversation]] = {}
        self._running: dict[Job, tuple[_Compared, _Conversation, Prefill]] = {}

    def expect(self, scripts: Iterable[tuple[PlannedRun, int, Script]]) -> None:
        """Takes the conversations that open with one prompt, each with its run and its number."""
        conversations: dict[str, _Conversation] = {}
        for run, number, script in scripts:
            compared = self._compared.get(run)
            turns = compared and compared.baseline.conversation(number, run.driver.turns_in(number))
            if compared and turns and _is_mostly_first_prompt(turns):
                sha256 = conversation_sha256(compared.baseline.run, turns)
                if sha256 not in compared.stored:
                    conversation = conversations.setdefault(sha256, _Conversation(turns, sha256))
                    conversation.coming += 1
                    self._waiting[script] = (compared, conversation)

    def started(self, script: Script, job: Job) -> None:
        if script not in self._waiting:
            return
        compared, conversation = self._waiting.pop(script)
        if job.prefix is None or job.stream != conversation.turns[0].added_ids:
            conversation.coming -= 1
        else:
            job.cache.keeps_compressed = True
            self._running[job] = (compared, conversation, job.prefix)

    @torch.inference_mode()
    def stepped(self, job: Job) -> None:
        """Waits for all the runs of a conversation, unless one ends first and its cache would be held for nothing."""
        if job not in self._running:
            return
        compared, conversation, prefill = self._running[job]
        if job.cache.as_compressed or (job.cache.keeps_compressed and job.finish_reason):
            conversation.coming -= 1
            conversation.ready[compared] = job.cache.as_compressed or self._fork(prefill, compared.run)
            conversation.prefills.append(prefill)
            job.cache.as_compressed = None
            job.cache.keeps_compressed = False
        if conversation.ready and (job.finish_reason or not conversation.coming):
            try:
                self._force(conversation)
            except BaseException:
                self.has_failed = True
                raise
        if not (job.cache.keeps_compressed or compared in conversation.ready):
            del self._running[job]

    def _fork(self, prefill: Prefill, run: PlannedRun, retention: Retention | None = None) -> Cache:
        cache = self._model.backend(run.spec.cache).new_cache(retention or run.spec.cache.retention())
        cache.copy_from(prefill.cache)
        return cache

    def _force(self, conversation: _Conversation) -> None:
        runs = list(conversation.ready)
        first = runs[0].run
        shortest = min(conversation.prefills, key=lambda prefill: prefill.cache.length)
        caches = [self._fork(shortest, first, Retention()), *conversation.ready.values()]
        conversation.ready = {}
        conversation.prefills = []

        context = engine_driver(first).context
        reach = UNBOUNDED if first.spec.runner.on_overflow == "continue" else context
        extents = extents_of(conversation.turns, first.spec.task, 1, reach, {})
        forced = ForcedConversation(
            partial(forced_turns, conversation.turns, extents),
            partial(self._observer.compared, len(runs)),
            floor_tokens(first.spec.model.dtype, is_first=not all(compared.stored for compared in runs)),
            caches,
        )
        backend = self._model.backend(first.spec.cache)
        sides = [Side(backend, cache.retention, self._model.module) for cache in caches]
        for ended in teacher_force(sides, [forced], context, rows=1):
            for compared, predicted in zip(runs, take_predictions(ended), strict=True):
                append_predictions(compared.saved.path, conversation.sha256, predicted)
                compared.stored.add(conversation.sha256)


def _prefill_serves(run: PlannedRun, pair: Pair) -> bool:
    """Tells whether the run's prefill is also what its baseline's cache would hold."""
    retention = run.spec.cache.retention()
    is_same_model = pair.run.spec.model == pair.baseline.spec.model
    return retention.shares_prefill and not retention.bits and is_same_model and run.spec.sampling.num_beams == 1


def _is_mostly_first_prompt(turns: Sequence[TurnRecord]) -> bool:
    """Otherwise little is saved here, and the later pass is faster, since it feeds many conversations at once."""
    return 2 * turns[0].context_tokens >= sum(turn.new_tokens for turn in turns)
