"""What results can be grouped by: a setting of the run, or a field of the turn."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.analysis.labels import as_typed, setting_labels, short_key, short_value, telling_keys, value_of
from harness.analysis.removal import measured_ratios
from harness.analysis.results import Results
from harness.errors import InputError
from harness.records import LABEL_COLUMNS
from harness.settings.keys import BEAMS_ONLY, SAMPLING_ONLY, SEED_KEYS
from harness.wording import listed, suggest

SETTING = "setting"
NO_VALUE = "none"
# Papers draw these along the horizontal axis, in this order of choice.
_USUAL_AXES = ("cache.ratio", "cache.budget", "sampling.temperature")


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
        """Gives `top_p=0.9`, or the value alone where it is a name that speaks for itself."""
        if self.name in ("cache", "category", SETTING):
            return self.show(value)
        return f"{self.heading}={self.show(value)}"


def find_dimension(results: Results, name: str) -> Dimension:
    """Takes a dotted key, the last part of a swept one, or a column of the turns."""
    keys = dict.fromkeys(key for run in results.runs for key in run.spec.by_key)
    if name == SETTING:
        return Dimension(name, setting_labels(results.runs))
    if name in LABEL_COLUMNS or name in keys:
        return _of_runs(results, name)
    ending = [key for key in keys if key.endswith(f".{name}")]
    swept = [key for key in ending if key in results.summary]
    if name in results.turns and not swept:
        if results.turns[name].dtype == object:
            raise InputError(f"{name} holds lists, so turns cannot be grouped by it.")
        return Dimension(name)
    if f"meta.{name}" in results.turns and not swept:
        return Dimension(f"meta.{name}")
    meant = swept or ending
    if len(meant) > 1:
        raise InputError(f"{name} could be {listed(meant, 'or')}. Give the whole key.")
    if not meant:
        raise InputError(f"These runs have no key or column {name}. {suggest(name, [*keys, *results.turns])}")
    return _of_runs(results, meant[0])


def _of_runs(results: Results, name: str) -> Dimension:
    if name in LABEL_COLUMNS:
        return Dimension(name, {run.run_id: getattr(run.manifest, name) for run in results.runs})
    having = [run for run in results.runs if name in run.spec.by_key]
    if name in _USUAL_AXES or name in (*SAMPLING_ONLY, *BEAMS_ONLY):  # there, an empty value is one that is not read
        having = [run for run in having if run.spec.by_key[name] is not None]
    asked = {run.run_id: _hashable(value_of(run.spec.by_key, name)) for run in having}
    measured = measured_ratios(having) if name == "cache.ratio" else {}
    return Dimension(name, asked | measured, asked)


def _hashable(value: object) -> object:
    if value is None:
        return NO_VALUE
    return as_typed(value) if isinstance(value, bool | list | dict) else value


def swept_dimensions(results: Results, with_seeds: bool = False) -> list[Dimension]:
    """Gives what sets the runs apart, as their labels name it."""
    by_cache = defaultdict(list)
    for run in results.runs:
        by_cache[run.manifest.cache].append(run.spec.by_key)
    keys = dict.fromkeys(key for settings in by_cache.values() for key in telling_keys(settings))
    names = ["cache", *(key for key in keys if key not in SEED_KEYS), "template"]
    if with_seeds:
        names += [key for key in keys if key in SEED_KEYS][:1]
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


def are_numbers(values: Iterable[object]) -> bool:
    return all(pd.api.types.is_number(value) and not pd.api.types.is_bool(value) for value in values)


def in_order(values: Iterable[Any]) -> list[Any]:
    """Gives the values that are present, once each: numbers by size, and then names as they first appear."""
    present = list(dict.fromkeys(value for value in values if value is not None))
    numbers = sorted(value for value in present if are_numbers([value]))
    return numbers + [value for value in present if not are_numbers([value])]
