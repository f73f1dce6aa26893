"""Any figure of a sweep by any of its keys or fields. Plots and pivoted tables are both drawn from this.

Only seeds are pooled: a swept key that was not asked for gets a column too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.analysis.intervals import Estimate
from harness.analysis.labels import (
    as_typed,
    held_fixed,
    setting_labels,
    short_key,
    short_value,
    telling_keys,
    value_of,
)
from harness.analysis.measures import Measure, find_measure
from harness.analysis.results import Results, unfinished_note
from harness.analysis.run_metrics import unanswered_note
from harness.analysis.run_state import evicted_nothing, measured_ratios
from harness.analysis.timing import speed_runs
from harness.cache.strategies.base import ONCE_A_PROMPT
from harness.errors import InputError
from harness.metrics.benchmarks import BY_TASK
from harness.metrics.requested import ACCURACY
from harness.records import LABEL_COLUMNS
from harness.settings.keys import BEAMS_ONLY, SAMPLING_ONLY, is_seed
from harness.store.saved_run import SavedRun
from harness.wording import counted, listed, suggest

SETTING = "setting"
_NO_VALUE = "none"
# Papers draw these along the horizontal axis, in this order of choice.
COMPRESSION_AXES = ("cache.ratio", "cache.budget")
_USUAL_AXES = (*COMPRESSION_AXES, "sampling.temperature")

_THRESHOLD = "cache.threshold"

Place = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Dimension:
    name: str
    # Each run's value, by run_id. A run to which the key does not apply has none. A turn's field has no mapping.
    by_run: Mapping[str, Any] | None = None
    # The values that were set. They differ from those above where a run is placed by the share that it removed.
    as_set: Mapping[str, Any] | None = None

    @property
    def is_of_turns(self) -> bool:
        return self.by_run is None

    @property
    def heading(self) -> str:
        return short_key(self.name)

    @property
    def is_moot_where_missing(self) -> bool:
        """A greedy run is the same at each top_p, whereas a cache that lacks a key is at none of its values."""
        return self.name in (*SAMPLING_ONLY, *BEAMS_ONLY)

    @property
    def run_values(self) -> set[Any]:
        return set((self.by_run or {}).values())

    def of_run(self, run_id: str) -> Any:
        return (self.by_run or {}).get(run_id)

    def set_in(self, run_id: str) -> Any:
        return self.of_run(run_id) if self.as_set is None else self.as_set.get(run_id)

    def show(self, value: object) -> str:
        key = "model.name" if self.name == "model" else self.name
        return short_value(key, value, self.run_values)

    def words(self, value: object) -> str:
        """`top_p=0.9`, or the value alone where it is a name that speaks for itself."""
        if self.name in ("cache", "category", SETTING):
            return self.show(value)
        return f"{self.heading}={self.show(value)}"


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


def swept_dimensions(results: Results, with_seeds: bool = False) -> list[Dimension]:
    """What sets the runs apart, as their labels name it."""
    by_cache = defaultdict(list)
    for run in results.runs:
        by_cache[run.manifest.method].append(run.spec)
    keys = dict.fromkeys(key for specs in by_cache.values() for key in telling_keys(specs))
    names = ["cache", *(key for key in keys if not is_seed(key)), "template"]
    if _THRESHOLD in names and "cache.ratio" not in names:
        names.insert(1, "cache.ratio")
    if with_seeds:
        names += [key for key in keys if is_seed(key)][:1]
    dimensions = (_of_runs(results, name) for name in names)
    return [dimension for dimension in dimensions if len(set(map(dimension.of_run, results.labels))) > 1]


def usual_axis(dimensions: Sequence[Dimension]) -> Dimension | None:
    """Picks the numeric key that is best drawn along the horizontal axis."""
    varying = [dimension for dimension in dimensions if len(dimension.run_values) > 1]
    numeric = {dimension.name: dimension for dimension in varying if are_numbers(dimension.run_values)}
    for name in _USUAL_AXES:
        if name in numeric:
            return numeric[name]
    return max(numeric.values(), key=lambda dimension: len(dimension.run_values), default=None)


def methods(results: Results, axis: Dimension) -> Dimension:
    """Each run's cache, with the keys of it that make another line along the axis. One that is zipped makes none."""
    swept = (one for one in swept_dimensions(results) if one.name.startswith("cache.") and one.name != axis.name)
    keys = [_as_for_answers(results, one) if one.name == "cache.schedule" else one for one in swept]
    by_cache = defaultdict(list)
    for run in results.runs:
        by_cache[run.manifest.method].append(run.run_id)
    names = {}
    for cache, run_ids in by_cache.items():
        telling = [one for one in keys if _parts_lines(results, one, axis, run_ids)]
        for run_id in run_ids:
            words = [one.words(one.of_run(run_id)) for one in telling if one.of_run(run_id) not in (None, _NO_VALUE)]
            names[run_id] = " ".join([cache, *words])
    return Dimension("cache", names)


def _as_for_answers(results: Results, schedules: Dimension) -> Dimension:
    """`task=speed` asks no question, so both ways to compress a prompt once are the same there."""
    once = [run.run_id for run in results.runs if run.spec.schedule in ONCE_A_PROMPT]
    timed, others = _timed_and_others(results, once)
    of_answers = min(map(schedules.of_run, others), default="after_prompt")
    return Dimension(schedules.name, {**(schedules.by_run or {}), **dict.fromkeys(timed, of_answers)})


def keys_along(results: Results, key: str) -> list[str]:
    """The key, and any number that is zipped with it."""
    axis = _of_runs(results, key)
    numbers = (one for one in swept_dimensions(results) if one.name != key and are_numbers(one.run_values))
    return [key, *(one.name for one in numbers if not _parts_lines(results, one, axis, list(results.labels)))]


def _parts_lines(results: Results, key: Dimension, axis: Dimension, run_ids: Sequence[str]) -> bool:
    """A name, such as a schedule, parts the runs even where each has budgets of its own."""
    having = [run_id for run_id in run_ids if key.of_run(run_id) is not None]
    values = set(map(key.of_run, having))
    if len(values) < 2 or not are_numbers(values):
        return len(values) > 1
    # Each task has panels of its own, and may have zipped the key in its own way.
    by_task = _timed_and_others(results, having)
    is_constant = all(len(set(map(key.of_run, part))) < 2 for part in by_task)
    return is_constant or not all(_decides([axis], key, part) for part in by_task)


def unlike_between_tasks(results: Results, shown: Sequence[Dimension]) -> list[str]:
    """What the runs of `task=speed` have otherwise than the other runs in their place, of the model and the cache."""

    def values_by_place(key: Dimension, run_ids: Sequence[str]) -> dict[Place, set[Any]]:
        found = defaultdict(set)
        for run_id in run_ids:
            found[tuple(one.of_run(run_id) for one in shown)].add(key.of_run(run_id))
        return found

    unlike = []
    for key in swept_dimensions(results):
        if key.name.startswith("model.") or (key.name.startswith("cache.") and are_numbers(key.run_values)):
            timed, others = (values_by_place(key, part) for part in _timed_and_others(results, list(results.labels)))
            if any(timed[place] != others[place] for place in timed.keys() & others.keys()):
                unlike.append(key.name)
    return unlike


def _timed_and_others(results: Results, run_ids: Sequence[str]) -> tuple[list[str], list[str]]:
    timed = {run.run_id for run in speed_runs(results.runs)}
    return [one for one in run_ids if one in timed], [one for one in run_ids if one not in timed]


def are_numbers(values: Iterable[object]) -> bool:
    return all(pd.api.types.is_number(value) and not pd.api.types.is_bool(value) for value in values)


def in_order(values: Iterable[Any]) -> list[Any]:
    """The values that are present, once each: numbers by size, and then names as they first appear."""
    present = list(dict.fromkeys(value for value in values if value is not None))
    numbers = sorted(value for value in present if are_numbers([value]))
    return numbers + [value for value in present if not are_numbers([value])]


def break_down(results: Results, name: str, by: Sequence[str | Dimension]) -> Breakdown:
    """Estimates the metric or column `name` for each combination of the keys and fields in `by`."""
    finished = results.finished
    if not finished.runs:
        raise InputError(f"No run of {results.path} has finished. Finish them by the command `resume`.")
    asked = [key if isinstance(key, Dimension) else _find_dimension(finished, key) for key in by]
    names = [dimension.name for dimension in asked]
    repeated = next((key for key in names if [*names, name].count(key) > 1), None)
    if repeated:
        raise InputError(f"{repeated} is named twice. Give each axis, line or panel a name of its own.")
    fields = [dimension.name for dimension in asked if dimension.is_of_turns]
    measure = find_measure(finished, name, fields)
    rows = measure.rows.dropna(subset="value")
    if rows.empty:
        raise InputError(f"No finished run has a value of {name}.")
    valued = len(rows)
    rows = rows.drop(_not_shared(measure.rows, finished, fields))
    if rows.empty:
        raise InputError(f"These settings have no turn with {name} in common, so their figures do not compare.")
    run_ids = list(rows["run_id"].unique())
    added, companions = _not_shown(finished, asked, run_ids)
    hides_lengths = len(finished.speed) > 0 and "context_tokens" not in names and "context_tokens" in rows
    if hides_lengths and rows["context_tokens"].nunique() > 1:
        added.append(Dimension("context_tokens"))
    dimensions = [*asked, *added]
    groups = list(_groups(measure, rows, dimensions))
    notes = [*companions, *_notes(results, measure, rows, groups, dimensions)]
    # A swept key whose other values did not finish is on no axis, and must still be told.
    shown = [run.manifest for run in finished.runs if run.run_id in run_ids]
    fixed = held_fixed(shown, [*shown, *(run.manifest for run in results.unfinished_runs)])
    if fixed:
        notes.append(f"These runs all have {listed(fixed)}.")
    if len(rows) < valued or (measure.is_of_comparison and finished.standings.leaves_out_turns):
        notes.append(f"The figures cover only the turns that have {measure.name} under every setting.")
    return Breakdown(measure, asked, added, groups, notes)


def values_of(dimension: Dimension, rows: pd.DataFrame) -> list[Any]:
    if dimension.is_of_turns:
        return [_NO_VALUE if pd.isna(value) else value for value in rows[dimension.name].tolist()]
    return list(map(dimension.of_run, rows["run_id"].tolist()))


def place_of(group: Group, dimensions: Sequence[Dimension]) -> Place:
    return tuple(group.place[dimension.name] for dimension in dimensions)


def places_in_order(groups: Sequence[Group], dimensions: Sequence[Dimension]) -> list[Place]:
    """Each combination of the dimensions' values, once. One to which a key does not apply comes first."""
    orders = [[None, *in_order(group.place[dimension.name] for group in groups)] for dimension in dimensions]
    places = {place_of(group, dimensions) for group in groups}
    return sorted(places, key=lambda place: [order.index(value) for order, value in zip(orders, place, strict=True)])


def facets_of(groups: Sequence[Group], dimensions: Sequence[Dimension]) -> dict[str, list[Group]]:
    """Each panel's groups, by its title. A run to which a key does not apply is in the panel of each value."""
    places = places_in_order(groups, dimensions)
    panels = [place for place in places if not any(other != place and _fits(place, other) for other in places)]
    return {
        _words_of(panel, dimensions): [group for group in groups if _fits(place_of(group, dimensions), panel)]
        for panel in panels
    }


def has_needles(runs: Iterable[SavedRun]) -> bool:
    return any(run.spec.prompts.benchmark == "needles" for run in runs)


def benchmark_metrics(results: Results) -> Sequence[str]:
    """The score of each benchmark that some finished run was on."""
    finished = results.finished
    names = [*BY_TASK, ACCURACY] if has_needles(finished.runs) else BY_TASK
    return [name for name in names if name in finished.metric_kinds and name not in finished.run_metrics[0].replaced]


def tasks_table(results: Results) -> pd.DataFrame:
    """A row for each setting and each of a benchmark's tasks."""
    tables = []
    for name in benchmark_metrics(results):
        table = break_down(results, name, ["setting", "category"]).table
        renamed = {"category": "task", name: "mean", f"{name}_low": "mean_low", f"{name}_high": "mean_high"}
        table = table.rename(columns=renamed)
        table.insert(2, "metric", name)
        tables.append(table)
    return pd.concat(tables) if tables else pd.DataFrame()


def _find_dimension(results: Results, name: str) -> Dimension:
    """Takes a dotted key, the last part of a swept one, or a column of the turns."""
    keys = dict.fromkeys(key for run in results.runs for key in run.spec.by_key)
    if name == SETTING:
        return Dimension(name, setting_labels(results.runs, results.unfinished_runs))
    if _THRESHOLD in keys:
        keys["cache.ratio"] = None
    if name in LABEL_COLUMNS or name in keys:
        return _of_runs(results, name)
    ending = [key for key in keys if key.endswith(f".{name}")]
    swept = [key for key in ending if key in results.summary]
    if name in results.brief_turns and not swept:
        if results.brief_turns[name].dtype == object:
            raise InputError(f"{name} holds lists, so turns cannot be grouped by it.")
        return Dimension(name)
    if f"meta.{name}" in results.brief_turns and not swept:
        return Dimension(f"meta.{name}")
    meant = swept or ending
    if len(meant) > 1:
        raise InputError(f"{name} could be {listed(meant, 'or')}. Give the whole key.")
    if not meant:
        raise InputError(f"These runs have no key or column {name}. {suggest(name, [*keys, *results.brief_turns])}")
    return _of_runs(results, meant[0])


def _of_runs(results: Results, name: str) -> Dimension:
    if name in LABEL_COLUMNS:
        field = "method" if name == "cache" else name
        return Dimension(name, {run.run_id: getattr(run.manifest, field) for run in results.runs})
    having = [run for run in results.runs if name in run.spec.by_key]
    if name in (*_USUAL_AXES, _THRESHOLD, *SAMPLING_ONLY, *BEAMS_ONLY):  # there, an empty value is not read
        having = [run for run in having if run.spec.by_key[name] is not None]
    asked = {run.run_id: _hashable(value_of(run.spec.by_key, name)) for run in having}
    if name != "cache.ratio":
        return Dimension(name, asked)
    thresholds = {run.run_id: run.spec.threshold for run in results.runs}
    removed = measured_ratios(results.runs)
    in_its_place = {run_id: (_THRESHOLD, thresholds[run_id]) for run_id in removed.keys() - asked.keys()}
    return Dimension(name, asked | removed, asked | in_its_place)


def _hashable(value: object) -> object:
    if value is None:
        return _NO_VALUE
    return as_typed(value) if isinstance(value, bool | list | dict) else value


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
        # A key that is zipped with the budget follows it only in the caches that have that key.
        having = [run_id for run_id in run_ids if other.of_run(run_id) is not None]
        leaders = [
            known for among in (run_ids, having) for known in [*shown, *added] if _decides([known], other, among)
        ]
        leader = next(iter(leaders), None)
        if leader is None or not _decides([*shown, *added], other, run_ids):
            added.append(other)
        elif _changes_along(leader, other, run_ids):
            sentences.append(f"{other.name} changes together with {leader.name}.")
    setting = _find_dimension(results, SETTING)
    if not _decides([*shown, *added], setting, run_ids):
        added.append(setting)
    return added, sentences


def _decides(leaders: Sequence[Dimension], other: Dimension, run_ids: Sequence[str]) -> bool:
    values = defaultdict(set)
    for run_id in run_ids:
        values[tuple(leader.set_in(run_id) for leader in leaders)].add(other.set_in(run_id))
    return all(len(found) == 1 for found in values.values())


def _changes_along(leader: Dimension, other: Dimension, run_ids: Sequence[str]) -> bool:
    """Whether a reader could miss the change. A full cache plainly has no budget, nor a greedy run a top_p."""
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


def _notes(
    results: Results, measure: Measure, rows: pd.DataFrame, groups: Sequence[Group], dimensions: Sequence[Dimension]
) -> Iterator[str]:
    finished = results.finished
    run_ids = set(rows["run_id"])
    if any(len(group.run_ids) > 1 for group in groups):
        yield "Runs that differ only in their seed are pooled."
    if any(one.as_set not in (None, one.by_run) for one in dimensions):
        which = "removed another share than its cache.ratio"
        if any(run.spec.threshold is not None for run in finished.runs):
            which += f", or has a {_THRESHOLD},"
        yield f"A run that {which} stands at the share that it removed."
        if any(len(set(map(one.set_in, group.run_ids))) > 1 for one in dimensions for group in groups):
            yield "A method's runs that removed the same share are pooled."
    idle = [finished.labels[run.run_id] for run in finished.runs if run.run_id in run_ids and evicted_nothing(run)]
    if idle:
        yield f"Nothing was evicted in {_named_or_counted(idle)}."
    yield from filter(None, (unanswered_note(measure.name, finished.run_metrics), unfinished_note(results)))
    yield from filter(None, [finished.standings.rounding_note(measure.name)])
    baselines = {pair.baseline.run_id for pair in finished.pairs}
    covered = run_ids | baselines
    lacking = [label for run_id, label in finished.labels.items() if run_id not in covered]
    if lacking:
        yield f"There is no {measure.name} for {_named_or_counted(lacking)}."
    if "turn" in rows and rows.drop_duplicates(["run_id", "prompt_id", "turn"])["run_id"].value_counts().nunique() > 1:
        yield f"The runs do not all have {measure.name} for the same number of turns."


def _named_or_counted(labels: Sequence[str]) -> str:
    return listed(labels) if len(labels) < 4 else counted(len(labels), "run")


def _words_of(place: Place, dimensions: Sequence[Dimension]) -> str:
    pairs = zip(dimensions, place, strict=True)
    return " ".join(dimension.words(value) for dimension, value in pairs if value is not None)


def _fits(place: Place, panel: Place) -> bool:
    return all(value is None or value == wanted for value, wanted in zip(place, panel, strict=True))
