"""Builds the turns, tokens and summary tables from saved runs."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from harness.records import LABEL_COLUMNS
from harness.results.intervals import wilson
from harness.results.labels import varying_keys
from harness.results.scores.correctness import is_correct
from harness.store.saved_run import SavedRun

Row = dict[str, Any]

_TURN_KEY = {"prompt_id": "str", "turn": "int64", "sample_index": "int64"}
_TURN_COLUMNS = _TURN_KEY | {
    "conversation": "int64",
    "category": "str",
    "prompt": "str",
    "response": "str",
    "reference": "str",
    "temperature": "float64",
    "response_ids": "object",
    "finish_reason": "str",
    "context_tokens": "int64",
    "prefill_tokens": "int64",
    "shared_prefill_tokens": "int64",
    "response_tokens": "int64",
    "ttft_s": "float64",
    "latency_s": "float64",
    "decode_tokens_per_s": "float64",
    "batch_size": "float64",
    "shared_batch": "bool",
    "past_context": "bool",
    "dropped_turns": "int64",
    "cache_tokens": "int64",
    "cache_bytes": "int64",
    "allocated_cache_bytes": "Int64",
    "evicted_tokens": "int64",
    "peak_memory_bytes": "Int64",
    "guarded_tokens": "int64",
    "correct": "boolean",
}
_TOKEN_COLUMNS = _TURN_KEY | {
    "position": "int64",
    "token_id": "int64",
    "nll": "float64",
    "step_s": "float64",
    "cache_bytes": "int64",
}
_SUMMARY_COLUMNS = {
    "status": "str",
    "dtype": "str",
    "device": "str",
    "attention": "str",
    "compute_path": "str",
    "weights_bytes": "Int64",
    "turns": "int64",
    "overflow_turns": "int64",
    "response_tokens": "int64",
    "scored_tokens": "int64",
    "ttft_s_p50": "float64",
    "ttft_s_p95": "float64",
    "latency_s_p50": "float64",
    "latency_s_p95": "float64",
    "decode_tokens_per_s": "float64",
    "shared_batch": "bool",
    "cache_bytes": "Int64",
    "allocated_cache_bytes": "Int64",
    "peak_memory_bytes": "Int64",
    "evicted_tokens": "int64",
    "guarded_tokens": "int64",
    "mean_nll": "float64",
    "perplexity": "float64",
    "error": "str",
}
_RECALL_COLUMNS = {"distance": "int64", "trials": "int64"} | {
    f"accuracy{end}": "float64" for end in ("", "_low", "_high")
}
FIXED_COLUMNS = frozenset({*LABEL_COLUMNS, *_TURN_COLUMNS, *_SUMMARY_COLUMNS, "seed"})
NUMERIC_SUMMARY = tuple(name for name, kind in _SUMMARY_COLUMNS.items() if kind not in ("str", "bool"))
# A run that shared batches has only the batch's figures for these.
TIMED = ("ttft_s_p50", "latency_s_p50", "decode_tokens_per_s", "peak_memory_bytes")
# A journal may leave these out.
_MEASURE_DEFAULTS = {"shared_prefill_tokens": 0, "allocated_cache_bytes": None}


def turns_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    table = labelled_table(
        runs,
        [[_turn_row(turn) | {"correct": is_correct(run, turn)} for turn in run.turns] for run in runs],
        _TURN_COLUMNS,
    )
    metas = [turn["meta"] for run in runs for turn in run.turns]
    names = dict.fromkeys(name for meta in metas for name in meta)
    return table.assign(**{f"meta.{name}": _free_column([meta.get(name) for meta in metas]) for name in names})


def tokens_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    """By column, since there may be millions of rows."""
    turns = [turn for run in runs for turn in run.turns]
    lengths = [len(turn["tokens"]) for turn in turns]
    columns = {
        name: pd.Series([turn[name] for turn in turns], dtype=kind).repeat(lengths).reset_index(drop=True)
        if name in _TURN_KEY
        else pd.Series([token[name] for turn in turns for token in turn["tokens"]], dtype=kind)
        for name, kind in _TOKEN_COLUMNS.items()
    }
    return _labels(runs, [sum(len(turn["tokens"]) for turn in run.turns) for run in runs]).assign(**columns)


def summary_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    return labelled_table(runs, [[_summary_row(run)] for run in runs], _SUMMARY_COLUMNS)


def recall_table(runs: Sequence[SavedRun]) -> pd.DataFrame:
    return labelled_table(runs, [list(_recall_rows(run)) for run in runs], _RECALL_COLUMNS)


def _recall_rows(run: SavedRun) -> Iterator[Row]:
    marks = defaultdict(list)
    for turn in run.turns:
        if run.task == "recall" and (mark := is_correct(run, turn)) is not None:
            marks[turn["meta"]["distance"]].append(mark)
    for distance, own in sorted(marks.items()):
        yield dict(zip(_RECALL_COLUMNS, (distance, len(own), *wilson(sum(own) / len(own), len(own))), strict=True))


def labelled_table(
    runs: Sequence[SavedRun], rows_by_run: Sequence[Sequence[Row]], columns: Mapping[str, str]
) -> pd.DataFrame:
    """Each run's rows, behind the columns that tell the runs apart."""
    labels, rows = _labels(runs, list(map(len, rows_by_run))), [row for own in rows_by_run for row in own]
    return labels.assign(**{name: pd.Series([row[name] for row in rows], dtype=kind) for name, kind in columns.items()})


def _labels(runs: Sequence[SavedRun], row_counts: Sequence[int]) -> pd.DataFrame:
    keys = varying_keys([run.manifest for run in runs])
    labels = pd.DataFrame(
        {name: pd.Series([run.manifest[name] for run in runs], dtype="str") for name in LABEL_COLUMNS}
        | {key: _free_column([run.manifest["settings"].get(key) for run in runs]) for key in keys}
    )
    return labels.loc[labels.index.repeat(list(row_counts))].reset_index(drop=True)


def _free_column(values: Sequence[Any]) -> "pd.Series[Any]":
    """A column of users' values: in their own type if they share a simple one, else each as JSON."""
    present = [value for value in values if value is not None]
    kinds = {type(value) for value in present}
    if kinds <= {str}:
        return pd.Series(values, dtype="str")
    if kinds == {bool}:
        return pd.Series(values, dtype="boolean")
    if kinds <= {int, float} and all(isinstance(value, float) or abs(value) <= 2**53 for value in present):
        return pd.Series(values, dtype="Int64" if kinds == {int} else "float64")
    return pd.Series(
        [None if value is None else json.dumps(value, ensure_ascii=False) for value in values], dtype="str"
    )


def _turn_row(turn: Row) -> Row:
    references = turn["references"]
    derived = {
        "context_tokens": turn["kept_tokens"] + len(turn["added_ids"]),
        "response_tokens": len(turn["response_ids"]),
        "reference": json.dumps(references, ensure_ascii=False) if references[1:] else next(iter(references), None),
    }
    row: Row = _MEASURE_DEFAULTS | turn | turn["measures"] | derived
    return row


def _summary_row(run: SavedRun) -> Row:
    turns = [_turn_row(turn) for turn in run.turns]

    def measured(name: str) -> list[Any]:
        return [turn[name] for turn in turns if turn[name] is not None]

    scoring = run.task == "score"
    losses = [token["nll"] for turn in turns for token in turn["tokens"]]
    # A mean over only the finite losses would flatter the run.
    mean_nll = np.mean(losses) if losses and None not in losses else None
    decode_steps = [token["step_s"] for turn in turns for token in turn["tokens"][1:]] if not scoring else []
    evicted: dict[int, int] = {}
    for turn in turns:
        evicted[turn["conversation"]] = max(evicted.get(turn["conversation"], 0), turn["evicted_tokens"])

    row = {name: run.manifest[name] for name in ("status", "dtype", "device", "weights_bytes", "error")}
    row |= {name: run.manifest.get(name) for name in ("attention", "compute_path")}
    for name in ("ttft_s", "latency_s"):
        row[f"{name}_p50"], row[f"{name}_p95"] = np.percentile(measured(name) or [math.nan], [50, 95])
    return row | {
        "turns": len(turns),
        "overflow_turns": measured("finish_reason").count("overflow"),
        "response_tokens": sum(measured("response_tokens")),
        "scored_tokens": len(losses) if scoring else 0,
        "shared_batch": any(measured("shared_batch")),
        "decode_tokens_per_s": len(decode_steps) / sum(decode_steps) if decode_steps else None,
        "cache_bytes": max(measured("cache_bytes"), default=None),
        "allocated_cache_bytes": max(measured("allocated_cache_bytes"), default=None),
        "peak_memory_bytes": max(measured("peak_memory_bytes"), default=None),
        "evicted_tokens": sum(evicted.values()),
        "guarded_tokens": sum(measured("guarded_tokens")),
        "mean_nll": mean_nll,
        "perplexity": np.exp(mean_nll) if scoring and mean_nll is not None else None,
    }
