"""What planning needs of a model, local or on a server, before any weights load or any request is sent."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from harness.records import DrawKind, Prompt
from harness.runner.turns import TaskDriver
from harness.settings import ModelSettings, ResolvedSettings, Settings
from harness.wording import Note


class OpenModel(Protocol):
    @property
    def dtype(self) -> str | None: ...

    @property
    def device(self) -> str: ...

    @property
    def trained_context(self) -> int | None: ...

    @property
    def draws(self) -> DrawKind: ...

    def hardware(self) -> dict[str, Any]: ...

    def resolve(
        self, asked: Settings, prompts: Sequence[Prompt], template_source: str | None, note: Note
    ) -> tuple[ResolvedSettings, TaskDriver]:
        """Fills in what the settings leave open, and refuses what this model cannot do."""

    def control_tokens(self) -> Iterator[str]:
        """Yields the texts that the model is known to read as control tokens."""

    def first_prompt(self, driver: TaskDriver) -> tuple[str, int | None]:
        """Gives a run's first prompt as the model is given it, and its tokens if they can be counted."""


def open_model(settings: ModelSettings, runs_here: bool) -> OpenModel:
    # Each is imported when it is needed, so that a server's runs load no torch.
    if settings.server is not None:
        from harness.providers.served.model import ServedModel

        return ServedModel(settings)
    from harness.providers.local.model import LocalModel

    return LocalModel(settings, runs_here)
