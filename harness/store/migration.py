"""Brings what an earlier release stored up to today's format. It does so in memory, and rewrites no file.

Format 1 has a turn's tokens as a list of objects. Format 2 has them as columns. Format 3 has references in place of
long prompts and their ids. A run that was resumed may have journal lines of each.

The first runs with a user's code recorded only the hash of a strategy's class, and their ids hold no code.

A saved run is read as having each key that came after it, at its default. So that its id stays, a key at its default
is no part of any id, except for the keys that ids have always held.
"""

import dataclasses
from collections.abc import Collection, Mapping
from statistics import fmean
from typing import Any, Literal

from harness.cache import STRATEGIES
from harness.cache.constants import GROUP
from harness.cache.strategies.base import ONCE_A_PROMPT
from harness.files.user_code import is_library
from harness.records import Token, TurnRecord
from harness.settings.keys import CLASSES, DEFAULTS, SAMPLING_ONLY, section_defaults
from harness.tasks.registry import TASKS

FORMAT_VERSION = 3

# Run ids hold these keys even at their default. Never change this list.
_FIRST_KEYS = {
    "model": "name revision sha256 dtype device server url api_key_env timeout_s retries fields",
    "template": "kind name path sha256 system kwargs date history",
    "sampling": "from_checkpoint temperature top_k top_p min_p repetition_penalty processors max_new_tokens "
    "min_new_tokens max_length stop length_penalty early_stopping samples",
    "cache": "name budget sinks positions recent window pooling seed epsilon instruction",
    "prompts": "name url sha256 path message input categories limit conversation",
    "task": "kind distances trials max_tokens lengths repeats",
    "runner": "batch_size chunk_size stream on_overflow",
}
FIRST_KEYS = frozenset(
    {f"{group}.{name}" for group, names in _FIRST_KEYS.items() for name in names.split()}
    | {"seed", "out", "metrics", "objective"}
)
# A variant's id hashes these keys in this order. Any other key that changes only speed follows them, sorted by name.
FIRST_VARIANT_KEYS = (
    "runner.batch_size",
    "runner.chunk_size",
    "model.device",
    "cache.name",
    "model.name",
    "model.adapters",
    "model.attention",
    "model.num_gpus",
    "model.max_gpu_memory",
    "model.cpu_offloading",
    "model.max_cpu_memory",
    "model.kernels",
    "model.trust_remote_code",
)
# The later keys that no strategy or task owns, and the two that every run is read as having.
LATER_DEFAULTS = {
    key: default
    for key, default in DEFAULTS.items()
    if key not in FIRST_KEYS and (key.partition(".")[0] not in CLASSES or key in ("cache.bits", "task.score_from"))
} | {"model.cuda_graphs": False}  # its first default

# The first release's columns and built-in metrics. Never change this list. A user's metric may not have one of these
# names. It may have any other, since a folder may be older than a column, and it then takes that column's place.
RESERVED_NAMES = frozenset(
    """accuracy attention batch_size cache cache_bytes cache_tokens category chrf compute_path contains context_tokens
    conversation correct decode_tokens_per_s device diversity dropped_turns dtype error evicted_tokens exact_match
    final_number finish_reason guarded_tokens kl latency_s latency_s_p50 latency_s_p95 length mean_logprob mean_nll
    model nll overflow_turns past_context peak_memory_bytes perplexity prefill_tokens prompt prompt_id reference
    repetition response response_ids response_tokens run run_id sample_index scored_tokens seed shared_batch
    shared_prefill_tokens status temperature template tokens truncated ttft_s ttft_s_p50 ttft_s_p95 turn turns
    weights_bytes""".split()  # noqa: SIM905
)

# A journal has always had these fields of a turn, so an empty one was empty. Never change this list.
_FIRST_OPTIONAL_FIELDS = frozenset(
    {"category", "references"}
    | {
        f"measures.{name}"
        for name in ("prefill_tokens", "cache_tokens", "cache_bytes", "evicted_tokens", "guarded_tokens")
    }
)

_TOKEN_FIELDS = tuple(field.name for field in dataclasses.fields(Token))


def migrate(kind: Literal["manifest", "turn"], stored: dict[str, Any]) -> dict[str, Any]:
    """Updates a parsed manifest or journal line in place, and returns it."""
    if kind == "manifest":
        _fill_later_keys(stored["settings"])
        stored["draws"] = stored.get("draws") or "host"
        stored["format_version"] = FORMAT_VERSION
    elif isinstance(stored["tokens"], list):
        stored["tokens"] = {name: [token[name] for token in stored["tokens"]] for name in _TOKEN_FIELDS}
        stored["measures"].setdefault("shared_prefill_tokens", 0)
        stored.setdefault("shared_batch", False)
    return stored


def migrate_lap(stored: dict[str, Any]) -> dict[str, Any]:
    """Restores the usual weight of a step that was made to close a quantised group, as one in a short lap was."""
    closing = stored.get("closing_steps")
    if not closing or len(closing) == len(stored["run_s"]):
        return stored
    share = 1 - (1 - 1 / GROUP) ** stored["rows"]  # of the steps in which some row closes a group
    for side in ("run_s", "baseline_s"):
        usual = fmean(seconds for step, seconds in enumerate(stored[side]) if step not in closing)
        closed = fmean(stored[side][step] for step in closing)
        stored[side] = [(1 - share) * usual + share * closed] * len(stored[side])
    return stored


def removed_share_of(turn: TurnRecord, schedule: str | None) -> float | None:
    """A journal once had only the count of evicted tokens. That tells the share where a prompt was compressed once."""
    if turn.measures.removed_share is not None:
        return turn.measures.removed_share
    if schedule not in ONCE_A_PROMPT or turn.span is None or not turn.has_output:
        return None
    return (turn.measures.evicted_tokens or 0) / turn.span.compressed_at(schedule)


def is_recorded(field: str, value: object) -> bool:
    """Tells whether a saved turn's field holds a figure. A later field is read as empty where a journal lacks it."""
    return field in _FIRST_OPTIONAL_FIELDS or value not in (None, ())


def has_recorded_parts(turn: TurnRecord, by_this_release: bool) -> bool:
    """Tells whether a saved turn's reasoning was parted from its answer by today's rule.

    Turns without a span were parted by another. Later releases may have missed a tag, or dropped a first space.
    """
    return bool(turn.span or turn.served) and (by_this_release or turn.parts.final_response != turn.response)


def why_other_bytes(bits: int | None, turns: Collection[TurnRecord]) -> str | None:
    """The reason why these saved turns' caches may have taken more bytes than they would today."""
    if bits and not any(turn.measures.allocated_cache_bytes for turn in turns):
        return "a quantised cache's bytes, since an earlier release stored equally many scales for each head"
    return None


def why_not_extendable(server: str | None, has_sources: bool) -> str | None:
    """The reason why no turns may be added beside a saved run's, where no replay could show it."""
    if server == "ollama" and not has_sources:
        return "An earlier release let Ollama cut its prompts and add sampling settings of its own."
    return None


def unhashed_plugins(plugins: Mapping[str, str], hashed: Collection[str]) -> set[str]:
    """The keys of the plug-ins whose code a run did not record."""
    return {key for key, target in plugins.items() if key not in hashed and not is_library(target)}


def later_defaults(by_key: Mapping[str, Any]) -> dict[str, Any]:
    """The default of each key that a run like this one once lacked. A user's strategy has no such keys of its own."""
    defaults = dict(LATER_DEFAULTS)
    for group, section in (
        ("cache", STRATEGIES.get(by_key.get("cache._target_", ""))),
        ("task", TASKS.get(by_key["task.kind"])),
    ):
        if section is not None:
            defaults |= {key: value for key, value in section_defaults(group, section).items() if key not in FIRST_KEYS}
    return defaults


def _fill_later_keys(settings: dict[str, Any]) -> None:
    groups = {key.partition(".")[0] for key in settings}
    if settings.get("model.server") is not None:
        groups.remove("model")  # its later keys are those of a local model
    unread = SAMPLING_ONLY if settings.get("sampling.temperature") == 0 else ()
    if settings.get("cache.schedule") != "periodic":
        unread += ("cache.interval",)
    if settings.get("cache.threshold") is not None:
        unread += ("cache.ratio", "cache.allocation")
    for key, default in later_defaults(settings).items():
        if (key.partition(".")[0] in groups or "." not in key) and key not in unread:
            settings.setdefault(key, default)


def is_saved_response(saved: str, text: str) -> bool:
    """A response was once saved without its first space."""
    return saved in (text, text.removeprefix(" "))
