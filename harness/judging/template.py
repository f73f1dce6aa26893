"""A judge's prompt with places for questions and answers."""

import string
from collections.abc import Collection, Mapping

from harness.errors import InputError
from harness.wording import suggest

_BRACES = "Write a field as {name}, and a brace of your own as {{ or }}."


class PromptTemplate:
    """Unlike str.format, it reaches no attribute of a value. Values go in as they are, braces and all."""

    def __init__(self, text: str, place: str, known: Collection[str], needed: Collection[str]) -> None:
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"{place} cannot be read: {error}. {_BRACES}") from None
        for _, name, spec, conversion in parts:
            if name is not None and (spec or conversion or not name.isidentifier()):
                raise InputError(f"{place} holds braces that name no field. {_BRACES}")
            if name is not None and name not in known:
                raise InputError(f"{place} has {{{name}}}, which is no field here. {suggest(name, known)}")
        self._parts = [(literal, name) for literal, name, _, _ in parts]
        self.fields = {name for _, name in self._parts if name}
        lacking = next((name for name in needed if name not in self.fields), None)
        if lacking:
            raise InputError(f"{place} has no {{{lacking}}}, so the judge would not see that answer. {_BRACES}")

    def fill(self, values: Mapping[str, str]) -> str:
        return "".join(literal + (values[name] if name else "") for literal, name in self._parts)
