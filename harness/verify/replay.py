"""Feeds a saved conversation's tokens through the model, to tell near ties from real differences."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from harness.drivers.base import Workbench
from harness.drivers.dialogue import Choosers
from harness.drivers.generate import GenerateTask
from harness.engine.loaded_model import LoadedModel
from harness.planning.planner import PlannedRun
from harness.records import TurnRecord
from harness.runner.observer import Silence
from harness.runner.scheduler import Batch
from harness.store.saved_run import SavedRun, Turn, draws_of
from harness.verify.differences import Difference, compare_turns, key_of
from harness.verify.near_ties import BeamReferee, Referee, Ruling


@dataclass
class Replay:
    """One conversation, from the turn at which the rerun left it."""

    parting: Difference
    stored: list[Turn]
    tolerance: float
    referees: list[Referee | BeamReferee] = field(default_factory=list)
    replayed: list[Turn] = field(default_factory=list)

    def new_referee(self, *arguments: Any) -> Referee:
        number, rival = len(self.referees), None
        index, fresh_ids = self.parting.index, self.parting.fresh["response_ids"]
        if number == 0 and index is not None and index < len(fresh_ids):
            rival = (index, fresh_ids[index])
        referee = Referee(*arguments, stored=self._next_ids(), rival=rival, tolerance=self.tolerance)  # type: ignore[misc]
        self.referees.append(referee)
        return referee

    def new_beam_referee(self, *arguments: Any) -> BeamReferee:
        referee = BeamReferee(*arguments, stored=self._next_ids(), tolerance=self.tolerance)
        self.referees.append(referee)
        return referee

    def _next_ids(self) -> list[int]:
        number = len(self.referees)
        return list(self.stored[number]["response_ids"]) if number < len(self.stored) else []

    def record(self, turn: TurnRecord) -> None:
        self.replayed.append(dataclasses.asdict(turn))

    @property
    def ties(self) -> list[Ruling]:
        return [ruling for referee in self.referees for ruling in referee.rulings if ruling.gap <= self.tolerance]

    def failure(self) -> tuple[Difference, Ruling | None] | None:
        """The first place that no near tie explains."""
        for stored, replayed, referee in zip(self.stored, self.replayed, self.referees, strict=False):
            if difference := compare_turns(stored, replayed):
                refused = [ruling for ruling in referee.rulings if ruling.gap > self.tolerance]
                at_parting = stored is self.parting.stored and difference.index in (None, self.parting.index)
                ruling = refused[0] if refused and difference.part == "response" else None
                return self.parting if at_parting else difference, ruling
        # Replayed in full, and yet the rerun stopped short of it or went on past it.
        shorter = min(len(self.parting.stored["response_ids"]), len(self.parting.fresh["response_ids"]))
        return (self.parting, None) if self.parting.index == shorter else None


def replay(
    run: PlannedRun,
    model: LoadedModel,
    stored: SavedRun,
    fresh: SavedRun,
    partings: Sequence[Difference],
    tolerance: float,
) -> list[Replay]:
    assert isinstance(run.task, GenerateTask)
    backend, by_key = model.backend(run.settings.cache), {key_of(turn): turn for turn in stored.turns}
    new_cache = partial(backend.new_cache, run.settings.cache.retention())
    replays, cohorts = [], []
    for parting in partings:
        index = parting.fresh["conversation"]
        turns = [turn for turn in fresh.turns if turn["conversation"] == index]
        agreed = turns.index(parting.fresh)
        rest = [by_key[key_of(turn)] for turn in turns[agreed:] if key_of(turn) in by_key]
        replays.append(own := Replay(parting, rest, tolerance))
        referees = Choosers(own.new_referee, own.new_beam_referee)
        bench = Workbench(
            new_cache,
            own.record,
            Silence().note,
            {index: turns[:agreed]},
            choosers=referees,
            draws=draws_of(fresh.manifest),
        )
        cohorts.append([run.task.converse(index, bench)])
    engine = model.engine(run.settings.cache, run.settings.runner.chunk_size)
    Batch(engine, cohorts, Silence()).run(fresh.manifest["batch_limit"])
    return replays
