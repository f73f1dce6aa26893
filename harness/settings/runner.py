"""The keys of the group `runner`."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from harness.schema import Key, Positive, Section
from harness.settings.model import unused_on_server

_OUTPUT = partial(Key, effect="output", added_later=True)


def _does_not_cut(tree: Mapping[str, Any]) -> str | None:
    mode = tree["runner"].get("on_overflow", "stop")
    is_longbench = tree.get("prompts", {}).get("benchmark") == "longbench"  # which cuts by default
    cuts = mode == "cut_middle" or (mode == "stop" and is_longbench)
    return None if cuts else "it goes with runner.on_overflow=cut_middle"


class RunnerSettings(Section):
    batch_size: Annotated[
        Positive | Literal["auto"], Key(effect="speed", not_in_chat="it answers one message at a time")
    ] = "auto"
    chunk_size: Annotated[
        Positive, Key(effect="speed", unused_when=unused_on_server("a server reads its prompts by itself"))
    ] = 256
    stream: Annotated[bool, Key(effect="nothing", not_in_chat="how you ask decides whether it streams")] = False
    verbose: Annotated[bool, _OUTPUT()] = False
    compare: Annotated[bool, _OUTPUT(not_in_chat="it makes no runs")] = True
    report: Annotated[bool, _OUTPUT(not_in_chat="it writes no folder")] = True
    on_overflow: Literal["stop", "truncate", "cut_middle", "continue"] = "stop"
    cut_to: Annotated[Positive | None, Key(added_later=True, unused_when=_does_not_cut)] = None

    @model_validator(mode="after")
    def _streams_one_answer(self) -> Self:
        if self.stream and self.batch_size not in ("auto", 1):
            raise ValueError("runner.stream=true prints one answer at a time; use runner.batch_size=1")
        return self
