"""Drives `task=speed`. Every run is fed the same random tokens, and decodes the same ones.

The runs take their trials in turns, so that a change in the machine's load falls on all.
"""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from harness.devices import free_bytes, is_out_of_memory, release
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import ForcedGeneration
from harness.engine.loaded_model import LoadedModel, ModelSlot
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.sampling import Sampler
from harness.errors import OUTPUT_LOST, InputError
from harness.files.user_code import exit_as_failure
from harness.prompts.templates.template import Template
from harness.providers.local.cache_sizes import Extent, ModelShape
from harness.providers.local.dialogue import require_usable_sampling
from harness.providers.local.driver import EngineDriver, Request, RunHooks, Script
from harness.providers.local.group_runner import engine_setup, warm_up
from harness.providers.local.memory import Row
from harness.providers.local.scheduler import Scheduler
from harness.records import UNMEASURED, FinishReason, Measures, Prompt, PromptSpan, TokenColumns, TurnRecord
from harness.runner.observer import Observer
from harness.runner.recorder import RunRecorder
from harness.settings import RunSpec, SamplingSettings
from harness.tasks.speed import CONTEXT, LENGTH, MEMORY, MISFIT, REPEAT

# These would change the number of rows or of tokens.
_REFUSED_SAMPLING = ("num_beams", "samples", "stop", "max_length")
_NOT_MEASURED = replace(
    UNMEASURED,
    prefill_tokens=0,
    shared_prefill_tokens=0,
    cache_tokens=0,
    cache_bytes=0,
    evicted_tokens=0,
    guarded_tokens=0,
)


class SpeedDriver(EngineDriver):
    """A trial's rows take every step together, so its first row is journalled for all of them."""

    takes_turns = True

    def __init__(self, spec: RunSpec, prompts: Sequence[Prompt], template: Template, checkpoint: Checkpoint) -> None:
        super().__init__(spec, prompts, template, checkpoint)
        self.rows = 1 if spec.runner.batch_size == "auto" else spec.runner.batch_size
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary = min(len(checkpoint.tokenizer), checkpoint.config.vocab_size)
        self._new_tokens = _new_tokens(spec.sampling)
        require_usable_sampling(spec.sampling, checkpoint)

    @cached_property
    def parts(self) -> Sequence[Sequence[int]]:
        return [range(self.conversation_count)]

    def first_context(self) -> list[int]:
        return self._stream(0, 0)[: -self._new_tokens]

    @cached_property
    def extents(self) -> list[list[Extent]]:
        lengths = (int(prompt.meta[LENGTH]) for prompt in self.prompts)
        return [[Extent(PromptSpan(0, length), length, length + self._new_tokens, 0)] for length in lengths]

    def stream_length(self, number: int) -> int:
        return int(self.prompts[number].meta[LENGTH]) + self._new_tokens

    def overflows(self, number: int) -> bool:
        return self.stream_length(number) > self.context and self.spec.runner.on_overflow == "stop"

    def rows_of(self, number: int, hooks: RunHooks) -> list[Script]:
        return [self._row(number, row, hooks) for row in range(self.rows)]

    def converse(self, index: int, hooks: RunHooks) -> Script:
        return self._row(index, 0, hooks)

    def misfit(self, number: int, limit: str) -> TurnRecord:
        """Describes a trial that did not fit in the context or in memory."""
        return self._record(number, [], "overflow", _NOT_MEASURED, TokenColumns.of([]), {MISFIT: limit})

    def _stream(self, number: int, row: int) -> list[int]:
        length = self.stream_length(number)
        draws = np.random.default_rng([self.spec.seed, length, row])
        ids: list[int] = draws.integers(self._vocabulary, size=length).tolist()
        return ids

    def _row(self, number: int, row: int, hooks: RunHooks) -> Script:
        trial = self.prompts[number]
        stream = self._stream(number, row)
        context = stream[: -self._new_tokens]
        if hooks.show_prompt and not row:
            hooks.show_prompt(f"Trial {trial.id}", str(self._tokenizer.decode(context)), 0)
        cache = hooks.new_cache()
        cache.prompts = [PromptSpan(0, len(context))]
        random = random_stream(self.spec.seed, trial.id, 0, row, hooks.draws)
        sampler = Sampler(self.spec.sampling.for_category(None), (), context, random)
        job = ForcedGeneration(cache, stream, len(context), sampler, ResponseText(self._tokenizer, ()))
        finished = yield Request(job, trial.turns[0].text, self._new_tokens)
        if not row:
            tokens = TokenColumns.of(finished.tokens)
            hooks.record(self._record(number, stream, "length", finished.measures, tokens, {}))

    def _record(
        self,
        number: int,
        stream: list[int],
        reason: FinishReason,
        measures: Measures,
        tokens: TokenColumns,
        meta: dict[str, str],
    ) -> TurnRecord:
        trial = self.prompts[number]
        return TurnRecord(
            conversation=number,
            prompt_id=trial.id,
            turn=0,
            sample_index=0,
            category=None,
            prompt=trial.turns[0].text,
            response="",
            response_ids=stream[-self._new_tokens :],
            finish_reason=reason,
            kept_tokens=0,
            added_ids=stream[: -self._new_tokens],
            dropped_turns=0,
            past_context=len(stream) > self.context,
            shared_batch=False,
            measures=measures,
            tokens=tokens,
            meta={**trial.meta, **meta},
        )


def _new_tokens(sampling: SamplingSettings) -> int:
    for key in _REFUSED_SAMPLING:
        if getattr(sampling, key) != SamplingSettings.model_fields[key].default:
            raise InputError(
                f"sampling.{key} does not apply under task=speed, which decodes sampling.max_new_tokens tokens in "
                "each of runner.batch_size rows. Drop it."
            )
    if sampling.max_new_tokens is None or sampling.max_new_tokens < 2:
        raise InputError("task=speed needs sampling.max_new_tokens of at least 2, to time a token after the first.")
    return sampling.max_new_tokens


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
        model = self._models.get(arm.driver.checkpoint)
        peers = [peer for peer in arms if peer.recorder.run.spec.model == run.spec.model]
        warm_up(model, [(peer.recorder.run, peer.driver.rows) for peer in peers])
        if not arm.has_begun:
            _begin(arm, model, self._id)
        if number in arm.done:
            return

        trial = arm.driver.prompts[number].meta
        self._observer.working_on(f"Repeat {trial[REPEAT] + 1}: {run.spec.cache.name}, {trial[LENGTH]:,} tokens")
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
        shape = ModelShape.of(model, arm.driver.checkpoint)
        needed = Row(shape, run, [arm.driver.extents[number]]).bytes_alone(rows)
        if model.device.type == "cpu" and needed > free_bytes(model.device):
            return False  # the system would end the process, with no error to catch
        strategy = run.spec.cache
        hooks = RunHooks(
            partial(model.backend(strategy).new_cache, strategy.retention()),
            arm.recorder.record,
            arm.recorder.note,
            show_prompt=self._observer.prompted if run.spec.runner.verbose else None,
            draws=arm.recorder.manifest.draws,
        )
        engine = model.engine(strategy, run.spec.runner.chunk_size)
        try:
            with model.backend(strategy).reserving(strategy.retention(), rows, arm.driver.stream_length(number)):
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
    models = list(dict.fromkeys(arm.recorder.run.spec.model for arm in arms))
    by_repeat = defaultdict(list)
    for index, arm in enumerate(arms):
        model = models.index(arm.recorder.run.spec.model)
        for number, trial in enumerate(arm.driver.prompts):
            by_repeat[trial.meta[REPEAT]].append((model, trial.meta[LENGTH], index, number))
    for repeat, trials in sorted(by_repeat.items()):
        for _, _, index, number in sorted(trials, reverse=repeat % 2 == 1):
            yield arms[index], number
