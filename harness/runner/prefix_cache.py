"""The prefix cache. It prefills the system prompt, each context and each prompt once for all that share them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.cache.kv_cache import Cache
from harness.engine.jobs import Job, Prefill

# Fewer tokens are not worth the step that feeds them apart.
_SHORTEST_PREFIX = 8


@dataclass
class SharedPrompt:
    """The prompt that several conversations open with. Its cache lives until the last of them has begun."""

    prefill: Prefill | None = None


class PrefixCache:
    def __init__(self, common_prefix: Sequence[int], new_cache: Callable[[], Cache]) -> None:
        self._new_cache = new_cache
        self._common = Prefill(new_cache(), common_prefix) if len(common_prefix) >= _SHORTEST_PREFIX else None
        self._context = SharedPrompt()  # the latest that has several questions

    def attach(self, job: Job, shared: SharedPrompt | None, shares_context: bool = False) -> None:
        """Makes a job with an empty cache wait for the longest prefix that it shares, and then fork that cache."""
        if job.cache.length or job.finish_reason:
            return
        # Each job feeds the prompt's last token itself, and so gets logits of its own.
        prompt = job.stream[: min(len(job.stream) - 1, job.cache.exact_until)]
        if self._common is not None and self._common.stream == prompt[: len(self._common.stream)]:
            job.prefix = self._common
        question_start = job.cache.prompts[0].question_start if job.cache.prompts else None
        # Runs that compress before the question share a context, and not what follows it.
        if question_start and (shares_context or (shared is not None and job.cache.retention.compressor)):
            self._wait_for(job, self._context, prompt[:question_start])
        if shared is not None:
            self._wait_for(job, shared, prompt)

    def _wait_for(self, job: Job, shared: SharedPrompt, tokens: list[int]) -> None:
        if len(tokens) <= (len(job.prefix.stream) if job.prefix else 0):
            return
        if shared.prefill is None or shared.prefill.stream != tokens:
            shared.prefill = Prefill(self._new_cache(), tokens)
            shared.prefill.prefix = job.prefix
        job.prefix = shared.prefill
