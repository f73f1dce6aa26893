"""The prefix cache. It prefills the system prompt once, and each prompt once for all its samples."""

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

    def attach(self, job: Job, shared: SharedPrompt | None) -> None:
        """Makes a job with an empty cache wait for the longest prefix that it shares, and then fork that cache."""
        if job.cache.length or job.finish_reason:
            return
        # Each job feeds the prompt's last token itself, and so gets logits of its own.
        prompt = job.stream[:-1]
        if self._common is not None and self._common.stream == prompt[: len(self._common.stream)]:
            job.prefix = self._common
        cached_tokens = len(job.prefix.stream) if job.prefix else 0
        if shared is not None and len(prompt) > cached_tokens:
            if shared.prefill is None or shared.prefill.stream != prompt:
                shared.prefill = Prefill(self._new_cache(), prompt)
                shared.prefill.prefix = job.prefix
            job.prefix = shared.prefill
