"""A search by Hydra's Optuna sweeper. Each batch of its trials runs as a small sweep in the same folder."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

import pandas as pd
import yaml
from omegaconf import DictConfig, open_dict

from harness.analysis.results import Results
from harness.analysis.turn_metrics import apply_metrics
from harness.commands.executor import Executor
from harness.config import hydra_bridge
from harness.config.compose import Sweep
from harness.config.interpolation import escape_interpolation
from harness.errors import InputError, RunError, first_line
from harness.metrics import BUILT_IN
from harness.metrics.requested import BUILT_IN_NAMES, RequestedMetric, is_sample_metric, load_metrics, metric_entries
from harness.runner.cells import Cell, CellReader
from harness.runner.observer import Observer
from harness.store.layout import SEARCH_RESULTS, run_path
from harness.store.saved_run import open_run


@dataclass(frozen=True)
class Trial:
    overrides: Sequence[str]
    run_id: str
    values: dict[str, float]


class Searcher:
    def __init__(
        self,
        sweep: Sweep,
        reader: CellReader,
        executor: Executor,
        observer: Observer,
        metrics: Sequence[RequestedMetric],
    ) -> None:
        assert sweep.search is not None
        self._objective = sweep.cells[0].objective
        built_in = dict.fromkeys((*BUILT_IN_NAMES, *filter(is_sample_metric, self._objective)))
        asked = {metric.name: metric for metric in (*load_metrics(metric_entries(list(built_in))), *metrics)}
        # The objective comes first, and so is what the report ranks by.
        names = dict.fromkeys((*self._objective, *(metric.name for metric in metrics)))
        self._metrics = [asked[name] for name in names if name in asked]
        self._sweep = sweep
        self._search = sweep.search
        self._reader = reader
        self._executor = executor
        self._observer = observer
        self._trials: list[Trial] = []
        self.run_ids: list[str] = []  # of every trial that ran, failed or not

    def run(self) -> list[Trial]:
        """The best trial; with several objectives, each that no other beats in all of them."""
        import optuna

        out = self._executor.open_folder()
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(logging.WARNING)
        try:
            hydra_bridge.search(self._config(), self._search.space, self._evaluate, escape_interpolation(str(out)))
        except (InputError, RunError, BrokenPipeError):
            raise
        except Exception as error:
            raise (RunError if self.run_ids else InputError)(f"The search failed: {first_line(error)}") from error
        finally:
            optuna.logging.set_verbosity(verbosity)
        found = yaml.safe_load((out / SEARCH_RESULTS).read_text(encoding="utf-8"))
        if "solutions" in found:
            best_values = [solution["values"] for solution in found["solutions"]]
        else:
            best_values = [[found["best_value"]]]
        best = {trial.run_id: trial for trial in self._trials if list(trial.values.values()) in best_values}
        return list(best.values())

    def _config(self) -> DictConfig:
        config = copy.deepcopy(self._sweep.plugins.config)
        sweeper = config.hydra.sweeper
        if isinstance(sweeper.direction, Enum):  # Optuna's own default, which no source has set
            (name,) = self._objective
            sweeper.direction = "maximize" if self._is_higher_better(name) else "minimize"
            end = "highest" if sweeper.direction == "maximize" else "lowest"
            self._observer.note(f"The search seeks the {end} {name}. hydra.sweeper.direction sets that.")
        # Seeded, a search that is started again asks for the same trials and finds them done.
        # A study in a storage goes on by itself, and a fixed seed would make it repeat its first trials.
        if sweeper.storage is None and sweeper.sampler.get("seed", 0) is None:
            with open_dict(config):
                sweeper.sampler.seed = 0
        return config

    def _is_higher_better(self, name: str) -> bool:
        """Goes by the order in which the report ranks."""
        metric = next((metric for metric in self._metrics if metric.name == name), None)
        if metric is None:
            return name.endswith("_per_s")
        kind = BUILT_IN[name].kind if metric.measure is None and name in BUILT_IN else metric.kind
        return kind is None or not kind.lowest_first

    def _evaluate(self, batch: Sequence[Sequence[str]]) -> list[object]:
        outcomes: list[object] = [None] * len(batch)
        cells: dict[int, Cell] = {}
        for index, overrides in enumerate(batch):
            try:
                cells[index] = self._reader.cell(self._search.cell_at(overrides), self._sweep.files[0])
            except InputError as error:
                outcomes[index] = RunError(f"The trial {' '.join(overrides)} cannot run: {error}")
        valid = list(cells.values())
        if valid:
            plan = self._executor.run(valid, self._executor.plan(valid))
            for index, run in zip(cells, plan.by_cell, strict=True):
                outcomes[index] = self._outcome(batch[index], run.run_id)
        return outcomes

    def _outcome(self, overrides: Sequence[str], run_id: str) -> object:
        self.run_ids.append(run_id)
        run = run_path(self._executor.open_folder(), run_id)
        apply_metrics(self._metrics, [open_run(run)])
        row = Results(run).summary.iloc[0]
        values = {name: math.nan if pd.isna(row.get(name)) else float(row[name]) for name in self._objective}
        name = f"The trial {' '.join(overrides)}"
        if row["status"] != "done":
            return RunError(f"{name} failed: {row['error']}")
        if row["overflow_turns"] and "overflow_turns" not in values:
            return RunError(f"{name} overflowed the context, so its figures do not compare with the others'.")
        empty = [column for column, value in values.items() if math.isnan(value)]
        if empty:
            return RunError(f"{name} has no value for {empty[0]}.")
        self._trials.append(Trial(overrides, run_id, values))
        self._observer.note(f"Trial {len(self.run_ids)}: {describe(self._trials[-1])}")
        return list(values.values()) if len(values) > 1 else values[self._objective[0]]


def describe(trial: Trial) -> str:
    values = ", ".join(f"{name} {value:.6g}" for name, value in trial.values.items())
    return f"{' '.join(trial.overrides)} gives {values} (run {trial.run_id})"
