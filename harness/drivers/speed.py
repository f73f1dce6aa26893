"""Drives `task=speed`. Every run is fed the same random tokens, and decodes the same ones."""

from collections.abc import Iterator, Sequence

import numpy as np

from harness.drivers.base import Driver, Request, RunHooks, Script
from harness.drivers.dialogue import require_usable_sampling
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import ForcedGeneration
from harness.engine.sampling import Sampler
from harness.errors import InputError
from harness.models.checkpoint import Checkpoint
from harness.models.positions import PositionScheme
from harness.records import FinishReason, Measures, Prompt, PromptSpan, TokenColumns, TurnRecord
from harness.settings import ResolvedSettings, SamplingSettings
from harness.tasks.speed import LENGTH, MISFIT
from harness.templates.template import Template

# These would change the number of rows or of tokens.
_REFUSED_SAMPLING = ("num_beams", "samples", "stop", "max_length")
_NOT_MEASURED = Measures(
    prefill_tokens=0,
    shared_prefill_tokens=0,
    ttft_s=None,
    latency_s=None,
    decode_tokens_per_s=None,
    batch_size=None,
    cache_tokens=0,
    cache_bytes=0,
    evicted_tokens=0,
    peak_memory_bytes=None,
    guarded_tokens=0,
)


class SpeedDriver(Driver):
    """A trial's rows take every step together, so its first row is journalled for all of them."""

    def __init__(
        self, settings: ResolvedSettings, checkpoint: Checkpoint, prompts: Sequence[Prompt], template: Template
    ) -> None:
        self.template = template
        self.trials = prompts
        self.conversation_count = self.turn_count = len(prompts)
        self.rows = 1 if settings.runner.batch_size == "auto" else settings.runner.batch_size
        self._settings = settings
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary = min(len(checkpoint.tokenizer), checkpoint.config.vocab_size)
        self._context = PositionScheme.of(checkpoint.config).longest_stream(settings.cache.retention())
        self._new_tokens = _new_tokens(settings.sampling)
        require_usable_sampling(settings.sampling, checkpoint)

    def scripts(self, hooks: RunHooks) -> Iterator[list[Script]]:
        for number in range(len(self.trials)):
            yield [] if hooks.journalled.get(number) else self.rows_of(number, hooks)

    def first_context(self) -> list[int]:
        return self._stream(0, 0)[: -self._new_tokens]

    def common_prefix(self) -> list[int]:
        return []

    def longest_stream(self) -> int:
        return max(map(self.stream_length, range(len(self.trials))))

    def stream_length(self, number: int) -> int:
        return int(self.trials[number].meta[LENGTH]) + self._new_tokens

    def overflows(self, number: int) -> bool:
        return self.stream_length(number) > self._context and self._settings.runner.on_overflow == "stop"

    def rows_of(self, number: int, hooks: RunHooks) -> list[Script]:
        return [self._row(number, row, hooks) for row in range(self.rows)]

    def misfit(self, number: int, limit: str) -> TurnRecord:
        """Describes a trial that did not fit in the context or in memory."""
        return self._record(number, [], "overflow", _NOT_MEASURED, TokenColumns.of([]), {MISFIT: limit})

    def _stream(self, number: int, row: int) -> list[int]:
        length = self.stream_length(number)
        draws = np.random.default_rng([self._settings.seed, length, row])
        ids: list[int] = draws.integers(self._vocabulary, size=length).tolist()
        return ids

    def _row(self, number: int, row: int, hooks: RunHooks) -> Script:
        trial = self.trials[number]
        stream = self._stream(number, row)
        context = stream[: -self._new_tokens]
        if hooks.show_prompt and not row:
            hooks.show_prompt(f"Trial {trial.id}", str(self._tokenizer.decode(context)), 0)
        cache = hooks.new_cache()
        cache.prompts = [PromptSpan(0, len(context))]
        random = random_stream(self._settings.seed, trial.id, 0, row, hooks.draws)
        sampler = Sampler(self._settings.sampling.for_category(None), (), context, random)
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
        trial = self.trials[number]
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
            past_context=len(stream) > self._context,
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
