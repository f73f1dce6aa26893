"""Any figure of a sweep by any of its keys or fields. Plots and pivoted tables are both drawn from this."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.analysis.dimensions import NO_VALUE, SETTING, Dimension, find_dimension, in_order, swept_dimensions
from harness.analysis.intervals import Estimate
from harness.analysis.labels import setting_labels
from harness.analysis.measures import Measure, find_measure
from harness.analysis.removal import evicted_nothing
from harness.analysis.results import Results, unfinished_note
from harness.analysis.run_metrics import unanswered_note
from harness.errors import InputError
from harness.metrics.benchmarks import BY_TASK
from harness.metrics.requested import ACCURACY
from harness.store.saved_run import SavedRun
from harness.wording import counted, listed

# ~ Groups a sweep's figures. Only seeds are pooled: a swept key that was not asked for gets a column too.


@dataclass(frozen=True)
class Group:
    place: Mapping[str, Any]  # each dimension's value by its name; None where a key does not apply
    estimate: Estimate
    run_ids: tuple[str, ...]
    count: int  # of the turns or runs that it rests on


@dataclass(frozen=True)
class Breakdown:
    measure: Measure
    asked: Sequence[Dimension]
    added: Sequence[Dimension]  # without these, unlike runs would be averaged
    groups: Sequence[Group]
    notes: Sequence[str]

    @property
    def table(self) -> pd.DataFrame:
        rows = [
            {
                **group.place,
                **group.estimate.as_row(self.measure.name),
                "observations": group.count,
                "run_ids": " ".join(group.run_ids),
            }
            for group in self.groups
        ]
        table = pd.DataFrame(rows)
        return table.astype({name: "str" for name in table if table[name].dtype == object})

    @property
    def caption(self) -> str:
        return " ".join([f"The figures are {self.measure.method}.", *self.notes])


def break_down(results: Results, name: str, by: Sequence[str]) -> Breakdown:
    """Estimates the metric or column `name` for each combination of the keys and fields in `by`."""
    finished = results.finished
    if not finished.runs:
        raise InputError(f"No run of {results.path} has finished. Finish them by the command `resume`.")
    asked = [find_dimension(finished, key) for key in by]
    names = [dimension.name for dimension in asked]
    repeated = next((key for key in names if [*names, name].count(key) > 1), None)
    if repeated:
        raise InputError(f"{repeated} is named twice. Give each axis, line or panel a name of its own.")
    measure = find_measure(finished, name, asked)
    rows = measure.rows.dropna(subset="value")
    if rows.empty:
        raise InputError(f"No finished run has a value of {name}.")
    valued = len(rows)
    rows = rows.drop(_not_shared(measure.rows, finished, [one.name for one in asked if one.is_of_turns]))
    if rows.empty:
        raise InputError(f"These settings have no turn with {name} in common, so their figures do not compare.")
    run_ids = list(rows["run_id"].unique())
    added, companions = _not_shown(finished, asked, run_ids)
    hides_lengths = len(finished.speed) > 0 and "context_tokens" not in names and "context_tokens" in rows
    if hides_lengths and rows["context_tokens"].nunique() > 1:
        added.append(Dimension("context_tokens"))
    groups = list(_groups(measure, rows, [*asked, *added]))
    notes = [*companions, *_notes(results, measure, rows, groups, [*asked, *added])]
    if len(rows) < valued or (measure.is_of_comparison and finished.standings.leaves_out_turns):
        notes.append(f"The figures cover only the turns that have {measure.name} under every setting.")
    return Breakdown(measure, asked, added, groups, notes)


def _not_shared(rows: pd.DataFrame, results: Results, fields: Sequence[str]) -> "pd.Index[int]":
    """Finds the values of the turns that another setting was asked, and has no value for.

    A setting that has no value at all for a category or a length is absent there, and takes nothing from the others.
    """
    if "turn" not in rows or rows["value"].notna().all():
        return rows.index[:0]
    has_value = rows["value"].notna()
    setting = rows["run_id"].map(setting_labels(results.runs))
    place = [rows[field] for field in fields]
    question = [*place, rows["prompt_number"], rows["turn"]]
    is_present = has_value.groupby([setting, *place], dropna=False).transform("any")
    has_question = has_value.groupby([setting, *question], dropna=False).transform("any")
    is_lacked = (is_present & ~has_question).groupby(question, dropna=False).transform("any")
    return rows.index[has_value & is_lacked]


def _not_shown(
    results: Results, asked: Sequence[Dimension], run_ids: Sequence[str]
) -> tuple[list[Dimension], list[str]]:
    """Finds what else sets the runs apart. A key that only changes with a shown one gets a sentence instead."""
    shown = [dimension for dimension in asked if not dimension.is_of_turns]
    added: list[Dimension] = []
    sentences = []
    for other in swept_dimensions(results):
        if len(set(map(other.of_run, run_ids))) < 2 or other.name in {dimension.name for dimension in shown}:
            continue
        leader = next((known for known in [*shown, *added] if _decides([known], other, run_ids)), None)
        if leader is None:
            added.append(other)
        elif _changes_along(leader, other, run_ids):
            sentences.append(f"{other.name} changes together with {leader.name}.")
    setting = find_dimension(results, SETTING)
    if not _decides([*shown, *added], setting, run_ids):
        added.append(setting)
    return added, sentences


def _decides(leaders: Sequence[Dimension], other: Dimension, run_ids: Sequence[str]) -> bool:
    values = defaultdict(set)
    for run_id in run_ids:
        values[tuple(leader.set_in(run_id) for leader in leaders)].add(other.set_in(run_id))
    return all(len(found) == 1 for found in values.values())


def _changes_along(leader: Dimension, other: Dimension, run_ids: Sequence[str]) -> bool:
    """Tells whether a reader could miss the change. A full cache plainly has no budget, nor a greedy run a top_p."""
    if leader.name in (SETTING, "run_id") or (leader.name, other.name) == ("model", "model.name"):
        return False
    return len({other.of_run(run_id) for run_id in run_ids if leader.of_run(run_id) is not None} - {None}) > 1


def _groups(measure: Measure, rows: pd.DataFrame, dimensions: Sequence[Dimension]) -> Iterator[Group]:
    columns = [values_of(dimension, rows) for dimension in dimensions]
    members = defaultdict(list)
    for index, (_, *values) in enumerate(zip(rows.index, *columns, strict=True)):
        members[tuple(values)].append(index)
    for place, indices in members.items():
        group = rows.iloc[indices]
        named = {dimension.name: value for dimension, value in zip(dimensions, place, strict=True)}
        yield Group(named, measure.estimate(group), tuple(group["run_id"].unique()), len(group))


def values_of(dimension: Dimension, rows: pd.DataFrame) -> list[Any]:
    if dimension.is_of_turns:
        return [NO_VALUE if pd.isna(value) else value for value in rows[dimension.name].tolist()]
    return list(map(dimension.of_run, rows["run_id"].tolist()))


def _notes(
    results: Results, measure: Measure, rows: pd.DataFrame, groups: Sequence[Group], dimensions: Sequence[Dimension]
) -> Iterator[str]:
    finished = results.finished
    run_ids = set(rows["run_id"])
    if any(len(group.run_ids) > 1 for group in groups):
        yield "Runs that differ only in their seed are pooled."
    if any(one.as_set not in (None, one.by_run) for one in dimensions):
        yield "A run that removed another share than its cache.ratio stands at the share that it removed."
    idle = [finished.labels[run.run_id] for run in finished.runs if run.run_id in run_ids and evicted_nothing(run)]
    if idle:
        yield f"Nothing was evicted in {_named_or_counted(idle)}."
    yield from filter(None, (unanswered_note(measure.name, finished.measured), unfinished_note(results)))
    baselines = {pair.baseline.run_id for pair in finished.pairs}
    covered = run_ids | baselines
    lacking = [label for run_id, label in finished.labels.items() if run_id not in covered]
    if lacking:
        yield f"There is no {measure.name} for {_named_or_counted(lacking)}."
    if "turn" in rows and rows.groupby("run_id")[["prompt_id", "turn"]].apply(_question_count).nunique() > 1:
        yield f"The runs do not all have {measure.name} for the same number of turns."


def _named_or_counted(labels: Sequence[str]) -> str:
    return listed(labels) if len(labels) < 4 else counted(len(labels), "run")


def _question_count(rows: pd.DataFrame) -> int:
    return len(rows.drop_duplicates())


# ~ Shares a breakdown's groups out among panels, or among a table's rows.


Place = tuple[Any, ...]


def place_of(group: Group, dimensions: Sequence[Dimension]) -> Place:
    return tuple(group.place[dimension.name] for dimension in dimensions)


def places_in_order(groups: Sequence[Group], dimensions: Sequence[Dimension]) -> list[Place]:
    """Gives each combination of the dimensions' values once. One to which a key does not apply comes first."""
    orders = [[None, *in_order(group.place[dimension.name] for group in groups)] for dimension in dimensions]
    places = {place_of(group, dimensions) for group in groups}
    return sorted(places, key=lambda place: [order.index(value) for order, value in zip(orders, place, strict=True)])


def _words_of(place: Place, dimensions: Sequence[Dimension]) -> str:
    pairs = zip(dimensions, place, strict=True)
    return " ".join(dimension.words(value) for dimension, value in pairs if value is not None)


def facets_of(groups: Sequence[Group], dimensions: Sequence[Dimension]) -> dict[str, list[Group]]:
    """Gives each panel's groups, by its title. A run to which a key does not apply is in the panel of each value."""
    places = places_in_order(groups, dimensions)
    panels = [place for place in places if not any(other != place and _fits(place, other) for other in places)]
    return {
        _words_of(panel, dimensions): [group for group in groups if _fits(place_of(group, dimensions), panel)]
        for panel in panels
    }


def _fits(place: Place, panel: Place) -> bool:
    return all(value is None or value == wanted for value, wanted in zip(place, panel, strict=True))


# ~ What the results of RULER, LongBench and the needles need besides those of any prompts.


def has_needles(runs: Iterable[SavedRun]) -> bool:
    return any(run.spec.prompts.benchmark == "needles" for run in runs)


def benchmark_metrics(results: Results) -> Sequence[str]:
    """Gives the score of each benchmark that some finished run was on."""
    finished = results.finished
    names = list(BY_TASK)
    if has_needles(finished.runs):
        names.append(ACCURACY)
    return [name for name in names if name in finished.metric_kinds and name not in finished.measured[0].replaced]


def tasks_table(results: Results) -> pd.DataFrame:
    """Gives a row for each setting and task."""
    tables = []
    for name in benchmark_metrics(results):
        table = break_down(results, name, ["setting", "category"]).table
        renamed = {"category": "task", name: "mean", f"{name}_low": "mean_low", f"{name}_high": "mean_high"}
        table = table.rename(columns=renamed)
        table.insert(2, "metric", name)
        tables.append(table)
    return pd.concat(tables) if tables else pd.DataFrame()
