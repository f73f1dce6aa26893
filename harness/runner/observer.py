"""What the runner tells whoever is watching."""

from typing import Protocol


class Observer(Protocol):
    def note(self, message: str) -> None: ...

    def working_on(self, activity: str) -> None: ...

    def planned(self, turns: int) -> None:
        """How many turns the whole sweep has."""

    def advanced(self, turns: float) -> None: ...

    def streamed(self, text: str, is_prompt: bool = False) -> None:
        """Text for `runner.stream=true`."""


class Silence:
    """For work that nobody watches."""

    def note(self, message: str) -> None: ...

    def working_on(self, activity: str) -> None: ...

    def planned(self, turns: int) -> None: ...

    def advanced(self, turns: float) -> None: ...

    def streamed(self, text: str, is_prompt: bool = False) -> None: ...
