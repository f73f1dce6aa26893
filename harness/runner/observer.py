"""What the runner tells whoever is watching."""

from typing import Protocol


class Progress(Protocol):
    """The part of an observer that a batch reports to."""

    def advanced(self, turns: float) -> None: ...

    def streamed(self, text: str, is_prompt: bool = False) -> None:
        """Takes text for `runner.stream=true`."""


class Observer(Progress, Protocol):
    def note(self, message: str) -> None: ...

    def working_on(self, activity: str) -> None: ...

    def planned(self, turns: int, compared: int = 0) -> None:
        """Takes how many turns are left to answer, and how many to compare with a baseline's."""

    def compared(self, turns: int) -> None: ...

    def prompted(self, place: str, text: str, kept_tokens: int) -> None:
        """Takes a prompt as the model sees it, for `runner.verbose=true`."""


class Silence:
    """An observer for work that nobody watches."""

    def note(self, message: str) -> None: ...

    def working_on(self, activity: str) -> None: ...

    def planned(self, turns: int, compared: int = 0) -> None: ...

    def compared(self, turns: int) -> None: ...

    def advanced(self, turns: float) -> None: ...

    def streamed(self, text: str, is_prompt: bool = False) -> None: ...

    def prompted(self, place: str, text: str, kept_tokens: int) -> None: ...


class Listener(Silence):
    """Keeps the notes, for a process that has no terminal."""

    def __init__(self) -> None:
        self.notes: list[str] = []

    def note(self, message: str) -> None:
        self.notes.append(message)
