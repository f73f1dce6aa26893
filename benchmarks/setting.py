"""What all of the benchmarks are given."""

import importlib.util
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BUDGET = 256
SINKS = 4


def has_llama_cpp() -> bool:
    if importlib.util.find_spec("llama_cpp") is None:
        print("llama.cpp is left out. `pip install -e '.[bench]'` builds it.", file=sys.stderr)
        return False
    return True


def llama_cpp_name(file: Path, flash: bool) -> str:
    name = f"llama.cpp, {file.stem}"
    return f"{name}, flash attention" if flash else name


@dataclass(frozen=True)
class Setting:
    questions: list[list[str]]  # MT-Bench's, each with its turns
    rounds: int  # of the slow benchmarks
    threads: int
    scratch: Path

    @property
    def quick_rounds(self) -> int:
        return 3 * self.rounds

    @property
    def turns(self) -> list[str]:
        return [turn for question in self.questions for turn in question]

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(SMALL)

    def text_of(self, tokens: int) -> tuple[str, list[int]]:
        """Gives the text and the ids of so many tokens of the questions, which repeat if need be."""
        ids = self._tokenizer.encode("\n".join(self.turns), verbose=False)
        ids = (ids * (tokens // len(ids) + 1))[:tokens]
        return self._tokenizer.decode(ids), ids
