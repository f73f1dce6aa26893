"""The columns of the turns table and of the summary. The files, the terminal and the page all go by these lists."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from harness.analysis import number_formats as formats
from harness.analysis.number_formats import Show
from harness.analysis.run_state import removed_share
from harness.analysis.timing import disturbed_share
from harness.records import TurnRecord
from harness.store.saved_run import SavedRun

Row = dict[str, Any]
# An estimate has three columns: its name with each of these endings.
ENDS = ("", "_low", "_high")


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str  # pandas' name for it
    # Computes it from a turn or a run. Without one, it is read from a row, and is empty where that lacks it.
    value: Callable[[Any], Any] | None = None
    heading: str | None = None  # with one, people are shown the column
    show: Show = formats.significant
    in_terminal: bool = True  # False leaves it to the page, so that the terminal's table fits 80 columns
    hides_zeros: bool = False  # it is not shown if it is 0 for every run
    is_per_batch: bool = False  # it is empty for a run that shared batches, which has only the batch's figure

    @property
    def is_number(self) -> bool:
        return self.dtype not in ("str", "bool")

    def values(self, sources: Iterable[Any]) -> Iterator[Any]:
        read = self.value or methodcaller("get", self.name)
        if not self.is_per_batch:
            return map(read, sources)
        return (None if _has_shared_batches(source) else read(source) for source in sources)


def _has_shared_batches(source: TurnRecord | SavedRun) -> bool:
    return source.shared_batch if isinstance(source, TurnRecord) else source.shared_batches


def estimate_columns(name: str, heading: str | None = None, show: Show = formats.significant) -> list[Column]:
    """A column, and the two that hold its 95% interval."""
    return [Column(name, "float64", None, heading, show), *(Column(name + end, "float64") for end in ENDS[1:])]


def _of_turn(name: str, dtype: str) -> Column:
    return Column(name, dtype, attrgetter(name))


def _measure(name: str, dtype: str, is_per_batch: bool = False) -> Column:
    return Column(name, dtype, attrgetter(f"measures.{name}"), is_per_batch=is_per_batch)


def _references(turn: TurnRecord) -> str | None:
    if len(turn.references) > 1:
        return json.dumps(turn.references, ensure_ascii=False)
    return next(iter(turn.references), None)


TURN_KEY_COLUMNS = (_of_turn("prompt_id", "str"), _of_turn("turn", "int64"), _of_turn("sample_index", "int64"))
# These name a turn in a table that is made from rows.
TURN_ROW_COLUMNS = (*(Column(key.name, key.dtype) for key in TURN_KEY_COLUMNS), Column("category", "str"))
TURN_COLUMNS = (
    *TURN_KEY_COLUMNS,
    _of_turn("conversation", "int64"),
    _of_turn("category", "str"),
    Column("prompt", "str", attrgetter("prompt_text.brief")),
    _of_turn("response", "str"),
    Column("reasoning", "str", attrgetter("parts.reasoning")),
    Column("final_response", "str", attrgetter("parts.final_response")),
    Column("reference", "str", _references),
    _of_turn("temperature", "float64"),
    _of_turn("response_ids", "object"),
    _of_turn("finish_reason", "str"),
    Column("context_tokens", "int64", attrgetter("context_length")),
    _measure("prefill_tokens", "int64"),
    _measure("shared_prefill_tokens", "int64"),
    Column("response_tokens", "int64", attrgetter("response_length")),
    Column("reasoning_tokens", "Int64", attrgetter("parts.reasoning_tokens")),
    _measure("ttft_s", "float64", is_per_batch=True),
    _measure("latency_s", "float64", is_per_batch=True),
    _measure("decode_tokens_per_s", "float64", is_per_batch=True),
    _measure("batch_size", "float64"),
    _of_turn("shared_batch", "bool"),
    _of_turn("past_context", "bool"),
    _of_turn("dropped_turns", "int64"),
    _of_turn("cut_tokens", "int64"),
    _measure("cache_tokens", "int64"),
    _measure("cache_bytes", "int64"),
    _measure("allocated_cache_bytes", "Int64"),
    _measure("compressed_cache_bytes", "Int64"),
    _measure("removed_share", "float64"),
    _measure("compression_s", "float64"),
    _measure("answer_compression_s", "float64"),
    _measure("evicted_tokens", "int64"),
    _measure("peak_memory_bytes", "Int64", is_per_batch=True),
    _measure("guarded_tokens", "int64"),
)


def _of_manifest(name: str, dtype: str = "str") -> Column:
    return Column(name, dtype, attrgetter(f"manifest.{name}"))


def _measures(run: SavedRun, name: str) -> list[Any]:
    return [value for value in map(attrgetter(f"measures.{name}"), run.turns) if value is not None]


def _largest(name: str) -> Callable[[SavedRun], int | None]:
    return lambda run: max(_measures(run, name), default=None)


def _percentile(name: str, percent: int) -> Callable[[SavedRun], float]:
    return lambda run: float(np.percentile(_measures(run, name) or [math.nan], percent))


def _overflow_turns(run: SavedRun) -> int:
    return sum(turn.finish_reason == "overflow" for turn in run.turns)


def _total(counts: list[int | None]) -> int | None:
    """None if any count is unknown."""
    return None if None in counts else sum(filter(None, counts))


def _response_tokens(run: SavedRun) -> int | None:
    return _total([turn.response_length for turn in run.turns])


def _reasoning_tokens(run: SavedRun) -> int | None:
    return _total([turn.parts.reasoning_tokens for turn in run.turns])


def _scored_tokens(run: SavedRun) -> int:
    return sum(len(run.task.scored_losses(turn)) for turn in run.turns)


def _decode_speed(run: SavedRun) -> float | None:
    if not run.capabilities.has_tokenizer:
        return _streamed_speed(run)
    steps = list(map(run.task.decode_seconds, run.turns))
    if not any(steps):
        return None
    return sum(map(len, steps)) / sum(map(sum, steps))


def _streamed_speed(run: SavedRun) -> float | None:
    """From the rates of a server's turns, each weighted by its time."""
    timed = [turn.measures for turn in run.turns if turn.measures.decode_tokens_per_s]
    seconds = [(measures.latency_s or 0) - (measures.ttft_s or 0) for measures in timed]
    rates = [measures.decode_tokens_per_s or 0 for measures in timed]
    return float(np.average(rates, weights=seconds)) if sum(seconds) else None


def _throughput(run: SavedRun) -> float | None:
    if not (run.task.has_column("throughput_tokens_per_s") and run.step_seconds):
        return None
    tokens = _response_tokens(run)
    return None if tokens is None else tokens / run.step_seconds


def _guarded_tokens(run: SavedRun) -> int | None:
    return sum(_measures(run, "guarded_tokens")) if run.capabilities.has_logits else None


def _evicted_tokens(run: SavedRun) -> int | None:
    if not run.capabilities.has_cache:
        return None
    by_conversation: dict[int, int] = defaultdict(int)
    for turn in run.turns:
        by_conversation[turn.conversation] = max(by_conversation[turn.conversation], turn.measures.evicted_tokens or 0)
    return sum(by_conversation.values())


def compression_seconds(run: SavedRun) -> float | None:
    """The mean over the turns whose prompt was compressed."""
    seconds = _measures(run, "compression_s")
    return float(np.mean(seconds)) if seconds else None


def _mean_nll(run: SavedRun) -> float:
    """NaN if any loss was not finite, since a mean over the others would flatter the run."""
    losses = run.token_column("nll")
    return float(losses.mean()) if len(losses) else math.nan


def _perplexity(run: SavedRun) -> float | None:
    return float(np.exp(_mean_nll(run))) if run.task.has_column("perplexity") else None


_count = partial(Column, dtype="int64", show=formats.count, hides_zeros=True)
_seconds = partial(Column, dtype="float64", show=formats.seconds, is_per_batch=True)
_bytes = partial(Column, dtype="Int64", show=formats.megabytes)

SUMMARY_COLUMNS = (
    _of_manifest("status"),
    _of_manifest("dtype"),
    _of_manifest("device"),
    _of_manifest("attention"),
    _of_manifest("compute_path"),
    _of_manifest("weights_bytes", "Int64"),
    _count("turns", value=lambda run: len(run.turns), heading="turns", hides_zeros=False, in_terminal=False),
    _count("overflow_turns", value=_overflow_turns, heading="overflows", in_terminal=False),
    _count("response_tokens", value=_response_tokens, heading="new tokens"),
    _count("reasoning_tokens", dtype="Int64", value=_reasoning_tokens, heading="reasoning tokens"),
    _count("scored_tokens", value=_scored_tokens, heading="scored tokens"),
    _seconds("ttft_s_p50", value=_percentile("ttft_s", 50), heading="first token, s"),
    _seconds("ttft_s_p95", value=_percentile("ttft_s", 95)),
    _seconds("latency_s_p50", value=_percentile("latency_s", 50), heading="turn, s"),
    _seconds("latency_s_p95", value=_percentile("latency_s", 95)),
    Column("decode_tokens_per_s", "float64", _decode_speed, "decode, tok/s", formats.rate, is_per_batch=True),
    Column("throughput_tokens_per_s", "float64", _throughput, "throughput, tok/s", formats.rate, is_per_batch=True),
    Column("disturbed_share", "float64", disturbed_share),
    Column("shared_batch", "bool", attrgetter("shared_batches")),
    _bytes("cache_bytes", value=_largest("cache_bytes"), heading="cache, MB"),
    _bytes("compressed_cache_bytes", value=_largest("compressed_cache_bytes"), heading="compressed, MB"),
    _bytes("allocated_cache_bytes", value=_largest("allocated_cache_bytes")),
    _bytes("peak_memory_bytes", value=_largest("peak_memory_bytes"), heading="peak, MB", is_per_batch=True),
    Column("removed_share", "float64", removed_share, "removed", formats.percent, in_terminal=False, hides_zeros=True),
    Column("compression_s", "float64", compression_seconds, show=formats.seconds),
    _count("evicted_tokens", value=_evicted_tokens, heading="evicted tokens"),
    _count("guarded_tokens", value=_guarded_tokens),
    Column("mean_nll", "float64", _mean_nll, "mean NLL", "{:.3f}".format),
    Column("perplexity", "float64", _perplexity, "perplexity", "{:,.3f}".format),
    _of_manifest("error"),
)
PER_BATCH = {column.name for column in (*TURN_COLUMNS, *SUMMARY_COLUMNS) if column.is_per_batch}

# The summary's figures that a server does not tell.
ENGINE_COLUMNS = frozenset(
    {"mean_nll", "perplexity", "evicted_tokens", "guarded_tokens", "removed_share", "compression_s"}
    | {column.name for column in SUMMARY_COLUMNS if column.name.endswith("_bytes")}
)
