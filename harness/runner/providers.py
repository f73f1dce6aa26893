"""The runner's part of the seam between the engine and a server: whatever takes a run's turns to their records."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Protocol

from harness.runner.observer import Observer
from harness.runner.planner import Plan, PlannedRun
from harness.runner.recorder import RunRecorder, Worker
from harness.settings import ModelSettings

if TYPE_CHECKING:
    from harness.providers.local.provider import EngineProvider


class Provider(Protocol):
    def check(self, plan: Plan) -> None:
        """Refuses, before anything is written, the bad input that only the weights or the server can show."""

    def run(self, recorders: Sequence[RunRecorder], plan: Plan, worker: Worker, activity: str) -> None:
        """Fills the journals of a group of the plan's runs. A run that fails is recorded with its cause."""

    def end_plan(self) -> None:
        """Forgets what held only for the last plan."""


class Providers:
    """Imports each provider when a model first needs it, so that a server's runs load no torch."""

    def __init__(self, observer: Observer, models: Iterable[ModelSettings] = ()) -> None:
        """The providers of the `models` are imported at once."""
        self._observer = observer
        for model in models:
            self.of(model)

    def of(self, model: ModelSettings) -> Provider:
        return self.engine if model.server is None else self._server

    def used_by(self, runs: Iterable[PlannedRun]) -> list[Provider]:
        return list(dict.fromkeys(self.of(run.settings.model) for run in runs))

    @cached_property
    def engine(self) -> "EngineProvider":
        from harness.providers.local.provider import EngineProvider

        return EngineProvider(self._observer)

    @cached_property
    def _server(self) -> Provider:
        from harness.providers.served.provider import ServerProvider

        return ServerProvider(self._observer)
