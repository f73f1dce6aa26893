"""Drives `task=speed`. Every run is fed the same random tokens, and decodes the same ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from harness.cache.kv_cache import Cache
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import ForcedGeneration
from harness.engine.models.checkpoint import Checkpoint
from harness.engine.sampling import Sampler
from harness.errors import InputError
from harness.prompts.templates.template import Template
from harness.providers.local.cache_sizes import Extent
from harness.providers.local.dialogue import require_usable_sampling
from harness.providers.local.driver import EngineDriver, Request, RunHooks, Script
from harness.providers.local.largest_batch import WAVE, RowInWaves
from harness.records import UNMEASURED, DrawKind, FinishReason, Measures, Prompt, PromptSpan, TokenColumns, TurnRecord
from harness.settings import RunSpec, SamplingSettings
from harness.tasks.speed import INTERVAL, LENGTH, MISFIT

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
        self.finds_rows = spec.runner.batch_size == "max"
        self.given_rows = spec.runner.batch_size if isinstance(spec.runner.batch_size, int) else 1
        self._interval = spec.cache.retention().interval
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary = min(len(checkpoint.tokenizer), checkpoint.config.vocab_size)
        self._new_tokens = _new_tokens(spec.sampling, self._interval)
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

    def rows_of(self, number: int, rows: int, hooks: RunHooks) -> list[Script]:
        """Each records a turn, and only the first has its tokens."""
        waves: list[RowInWaves] | None = [] if self.finds_rows and rows > WAVE else None
        return [self._row(number, row, hooks, waves) for row in range(rows)]

    def converse(self, index: int, hooks: RunHooks) -> Script:
        return self._row(index, 0, hooks)

    def probe(self, number: int, row: int, cache: Cache) -> ForcedGeneration:
        """Takes a cache through the sizes that it has in a trial, in chunks and so in far fewer steps."""
        stream = self._stream(number, row)
        return self._job(number, row, cache, stream, len(stream) - 1, self.draws)

    def misfit(self, number: int, limit: str) -> TurnRecord:
        """Describes a trial that did not fit in the context or in memory."""
        return self._record(number, [], "overflow", _NOT_MEASURED, TokenColumns.of([]), {MISFIT: limit})

    def _stream(self, number: int, row: int) -> list[int]:
        length = self.stream_length(number)
        draws = np.random.default_rng([self.spec.seed, length, row])
        ids: list[int] = draws.integers(self._vocabulary, size=length).tolist()
        return ids

    def _row(self, number: int, row: int, hooks: RunHooks, waves: list[RowInWaves] | None = None) -> Script:
        trial = self.prompts[number]
        stream = self._stream(number, row)
        context = stream[: -self._new_tokens]
        if hooks.show_prompt and not row:
            hooks.show_prompt(f"Trial {trial.id}", str(self._tokenizer.decode(context)), 0)
        job = self._job(number, row, hooks.new_cache(), stream, len(context), hooks.draws, waves)
        finished = yield Request(job, trial.turns[0].text, self._new_tokens)
        if waves:
            waves.clear()  # the rows end together, and would otherwise keep one another's caches
        tokens = TokenColumns.of([] if row else finished.tokens)
        meta = {INTERVAL: self._interval} if self._interval else {}
        hooks.record(self._record(number, [] if row else stream, "length", finished.measures, tokens, meta))

    def _job(
        self,
        number: int,
        row: int,
        cache: Cache,
        stream: list[int],
        read_tokens: int,
        draws: DrawKind,
        waves: list[RowInWaves] | None = None,
    ) -> ForcedGeneration:
        """It reads so many of the stream's tokens in chunks, and decodes the rest."""
        context = stream[: -self._new_tokens]
        cache.prompts = [PromptSpan(0, len(context))]
        random = random_stream(self.spec.seed, self.prompts[number].id, 0, row, draws)
        sampler = Sampler(self.spec.sampling.for_category(None), (), context, random)
        arguments = (cache, stream, read_tokens, sampler, ResponseText(self._tokenizer, ()))
        if waves is None or not cache.takes_chunks:
            return ForcedGeneration(*arguments)
        job = RowInWaves(*arguments)
        job.join(waves)
        return job

    def _record(
        self,
        number: int,
        stream: list[int],
        reason: FinishReason,
        measures: Measures,
        tokens: TokenColumns,
        meta: Mapping[str, str | int],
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


def _new_tokens(sampling: SamplingSettings, interval: int) -> int:
    for key in _REFUSED_SAMPLING:
        if getattr(sampling, key) != SamplingSettings.model_fields[key].default:
            raise InputError(
                f"sampling.{key} does not apply under task=speed, which decodes sampling.max_new_tokens tokens in "
                "each of runner.batch_size rows. Drop it."
            )
    if sampling.max_new_tokens is None or sampling.max_new_tokens < 2:
        raise InputError("task=speed needs sampling.max_new_tokens of at least 2, to time a token after the first.")
    if sampling.max_new_tokens < interval + 2:
        raise InputError(
            f"With sampling.max_new_tokens={sampling.max_new_tokens}, task=speed would time none of the compressions "
            f"that come every {interval} tokens. Raise it to at least {interval + 2}, or lower cache.interval."
        )
    return sampling.max_new_tokens
