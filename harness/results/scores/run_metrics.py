"""Each run's metrics: a value for each turn, and their mean with its interval."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from harness.metrics import BUILT_IN, Answer, Kind
from harness.metrics.builtin import SHARE
from harness.metrics.final_answer import are_numbers
from harness.metrics.requested import ACCURACY, OWN_NAMES
from harness.results import intervals
from harness.results.intervals import Estimate, Floats
from harness.results.scores.correctness import is_answered, is_correct
from harness.results.tables import Row, labelled_table
from harness.store.saved_run import SavedRun
from harness.store.scores import read_scores
from harness.verify.differences import key_of, place

_COLUMNS = {"metric": "str", "mean": "float64", "mean_low": "float64", "mean_high": "float64", "turns": "int64"}
ENDS = ("", "_low", "_high")
_DESCRIPTIVE = {name for name, metric in BUILT_IN.items() if not metric.needs_references}
_NOTABLY_CUT = 0.1


def answers_of(run: SavedRun) -> list[Answer | None]:
    """For each turn. One that overflowed or failed has no answer to judge."""
    samples = defaultdict(list)
    for turn in filter(is_answered, run.turns):
        samples[turn["prompt_id"], turn["turn"]].append(turn)
    copied = ("response", "references", "prompt", "prompt_id", "turn", "sample_index", "category", "meta")
    return [
        Answer(
            **{name: turn[name] for name in (*copied, "finish_reason", "response_ids")},
            nll=[token["nll"] for token in turn["tokens"]],
            other_samples=[one["response_ids"] for one in samples[turn["prompt_id"], turn["turn"]] if one is not turn],
        )
        if is_answered(turn)
        else None
        for turn in run.turns
    ]


class Measured:
    def __init__(self, run: SavedRun) -> None:
        self.run, self.stored = run, read_scores(run.path)

    @cached_property
    def values(self) -> dict[str, Floats]:
        """By name, for the metrics that some turn has. NaN stands for a turn that lacks one."""
        run = self.run
        columns: dict[str, Sequence[Any]] = {
            name: [scores.values.get(key_of(turn)) for turn in run.turns] for name, scores in self.stored.items()
        }
        columns[ACCURACY] = [is_correct(run, turn) for turn in run.turns]
        answers = answers_of(run) if run.task == "generate" else []
        for name, metric in BUILT_IN.items():
            columns[name] = [
                metric.measure(answer) if answer and (answer.references or not metric.needs_references) else None
                for answer in answers
            ]
        arrays = {name: np.array(column, dtype=float) for name, column in columns.items()}
        return {name: array for name, array in arrays.items() if not np.isnan(array).all()}

    @property
    def is_one_stream(self) -> bool:
        return self.run.settings.get("prompts.conversation") == "continuous"

    def scored(self, name: str) -> pd.DataFrame:
        """The turns that have this metric, as its `value`."""
        keys = {column: [turn[column] for turn in self.run.turns] for column in ("prompt_id", "turn", "prompt")}
        return pd.DataFrame(keys | {"value": self.values[name]}).dropna(subset="value")

    def mean(self, name: str, kind: Kind) -> Estimate:
        by_turn = self.scored(name).groupby(["prompt_id", "turn"], sort=False)["value"].mean()
        return estimate(by_turn.to_numpy(), units_of(by_turn.index, self.is_one_stream), self.bounded(name, kind))

    def bounded(self, name: str, kind: Kind) -> Kind:
        """With any limit that this run's settings put on the metric."""
        limit = self.run.settings.get("sampling.max_new_tokens") if name == "length" else None
        return kind if limit is None else replace(kind, high=limit)


def kinds_of(measured: Sequence[Measured]) -> dict[str, Kind]:
    """Every metric that some run has, with those that were asked for first."""
    present = dict.fromkeys(name for one in measured for name in one.values)
    names = dict.fromkeys((*(name for one in measured for name in one.stored), *OWN_NAMES))

    def kind(name: str) -> Kind:
        if name in BUILT_IN:
            return BUILT_IN[name].kind
        values = np.concatenate([one.values[name] for one in measured if name in one.values])
        stored = (value for one in measured if name in one.stored for value in one.stored[name].values.values())
        # Zeros alone may be a count.
        are_marks = name == ACCURACY or (values == 1).any() or isinstance(next(stored, None), bool)
        return SHARE if are_marks and np.isin(values[~np.isnan(values)], (0, 1)).all() else Kind()

    return {name: kind(name) for name in names if name in present}


def units_of(turns: Any, is_one_stream: bool) -> np.ndarray:
    """What is resampled: a prompt with all its turns, or a block of one long conversation."""
    if is_one_stream:
        return intervals.blocks(len(turns))
    return np.asarray(pd.factorize(turns.droplevel("turn"))[0])


def estimate(values: Floats, units: np.ndarray, kind: Kind) -> Estimate:
    totals, counts = np.bincount(units, values), np.bincount(units)
    mean, unit_count = float(values.mean()), int(np.count_nonzero(counts))
    if not kind.is_share:
        found = intervals.mean_interval(totals, counts)
        if math.isclose(found.low, found.high):  # equal values tell nothing of how rare another is
            return Estimate(mean)
    elif mean in (0, 1) or (unit_count == len(values) and np.isin(values, (0, 1)).all()):
        found = intervals.wilson(mean, unit_count)
    else:
        found = intervals.share_interval(totals, counts)
    return Estimate(mean, *map(float, np.clip(found[1:], kind.low, kind.high)))


def metrics_table(measured: Sequence[Measured], kinds: dict[str, Kind]) -> pd.DataFrame:
    def rows(one: Measured) -> Iterator[Row]:
        for name in (name for name in kinds if name in one.values):
            turns = np.count_nonzero(~np.isnan(one.values[name]))
            yield dict(zip(_COLUMNS, (name, *one.mean(name, kinds[name]), turns), strict=True))

    return labelled_table([one.run for one in measured], [list(rows(one)) for one in measured], _COLUMNS)


def with_values(turns: pd.DataFrame, measured: Sequence[Measured], kinds: dict[str, Kind]) -> pd.DataFrame:
    """Accuracy is there already, as `correct`."""
    names = dict.fromkeys(name for name in (*BUILT_IN, *kinds) if name != ACCURACY)
    parts = {name: [one.values.get(name, np.full(len(one.run.turns), math.nan)) for one in measured] for name in names}
    return turns.assign(**{name: np.concatenate(arrays) for name, arrays in parts.items()})


def with_means(summary: pd.DataFrame, metrics: pd.DataFrame, kinds: dict[str, Kind]) -> pd.DataFrame:
    columns: dict[str, Any] = {}
    for name in dict.fromkeys((*OWN_NAMES, *kinds)):
        own = metrics[metrics["metric"] == name].set_index("run_id").reindex(summary["run_id"])
        columns |= {name + end: own[f"mean{end}"].to_numpy() for end in ENDS}
    return summary.join(pd.DataFrame(columns, index=summary.index))


def cut_answers(measured: Sequence[Measured]) -> str | None:
    """A sentence, where the length limit may have decided the scores."""
    judged = [one for one in measured if one.values.keys() - _DESCRIPTIVE and "truncated" in one.values]
    shares = [float(np.nanmean(one.values["truncated"])) for one in judged]
    if max(shares, default=0) <= _NOTABLY_CUT:
        return None
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    return f"The length limit cut {span} of each run's answers, and they are scored as they stand."


def metric_caveats(measured: Sequence[Measured]) -> Iterator[str]:
    if cut := cut_answers(measured):
        yield f"{cut} A higher sampling.max_new_tokens may change the scores."
    for one in (one for one in measured if "final_number" in one.values and ACCURACY not in one.values):
        referenced = [turn for turn in one.run.turns if turn["references"]]
        others = [turn for turn in referenced if not are_numbers([turn["references"]])]
        if 2 * len(others) < len(referenced):
            yield (
                f"There is no accuracy, since the reference of {place(others[0])} is no plain number "
                f"({others[0]['references'][0]!r:.40}). final_number covers the turns whose reference is one."
            )
            break
    for name in dict.fromkeys(name for one in measured for name in one.stored):
        sources = {str(one.stored[name].source) for one in measured if name in one.stored}
        if len(sources) > 1 and any("_target_" in one.stored[name].source for one in measured if name in one.stored):
            yield f"The metric {name} was computed in other ways for some runs. Add it to all of them by `report`."
        if any(name in one.stored and one.stored[name].turns not in (None, len(one.run.turns)) for one in measured):
            yield f"A run has gone on since {name} was computed, and its later turns lack it. Add it again by `report`."
        if not any(name in one.values for one in measured):
            yield f"The metric {name} has no value for any turn."
