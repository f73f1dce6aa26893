"""LongBench (arXiv 2308.14508). Its prompts are its authors' words, and so are downloaded."""

import importlib.util
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from harness.errors import InputError
from harness.files.text import read_text, text_sha256
from harness.metrics.benchmarks import BENCHMARK, LONGBENCH_SETS, longbench_libraries
from harness.prompts.format_string import FormatString
from harness.prompts.named import download
from harness.records import Message, Prompt
from harness.wording import suggest

_CONFIG = "https://raw.githubusercontent.com/THUDM/LongBench/2e00731f8d0bff23dc4325161044d0ed8af94c1e/LongBench/config"
_FILES = {
    "dataset2prompt.json": "56d22ad4f382169c2b8a11ff4c982a4a1bea096c8152b0f0b85b64686b157c30",
    "dataset2maxlen.json": "72966b3c0933e214591637fb085798c5e687ebff4ddaab5d99bbc31120532022",
}
_UNTEMPLATED = ("trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p")
_READ = ("context", "input", "question", "answer_prefix", "answers", "max_new_tokens")


@dataclass(frozen=True)
class Protocol:
    formats: Mapping[str, str]
    limits: Mapping[str, int]
    sha256: str

    @classmethod
    def read(cls, folder: str | None) -> Self:
        advice = "Name a folder that holds it by prompts.protocol_dir"
        files = [
            Path(folder).expanduser() / name if folder else download(f"{_CONFIG}/{name}", sha256, advice)
            for name, sha256 in _FILES.items()
        ]
        texts = list(map(read_text, files))
        try:
            formats, limits = (dict(json.loads(text)) for text in texts)
        except (TypeError, ValueError) as error:
            raise InputError(f"{files[0].parent} does not hold LongBench's two JSON objects: {error}.") from None
        return cls(formats, limits, text_sha256("".join(texts)))

    def prompt(self, fields: Mapping[str, Any], subset: str | None, number: int) -> Prompt:
        task = str(fields.get("dataset") or fields.get("task") or subset).removesuffix("_e")
        if task not in LONGBENCH_SETS or task not in self.formats or task not in self.limits:
            raise InputError(f"LongBench has no set {task}. {suggest(task, LONGBENCH_SETS)}")
        if not all(map(importlib.util.find_spec, longbench_libraries(task))):
            raise InputError(f"scoring {task} needs LongBench's libraries: pip install 'harness[longbench]'")
        return Prompt(
            str(fields.get("_id") or f"{task}-{number}"),
            (self._message(fields, self.formats[task]),),
            category=task,
            meta={BENCHMARK: "longbench", **{name: value for name, value in fields.items() if name not in _READ}},
            references=(tuple(map(str, fields["answers"])),),
            max_new_tokens=self.limits[task],
            is_untemplated=task in _UNTEMPLATED,
            ends_at_newline=task == "samsum",
        )

    def _message(self, fields: Mapping[str, Any], format_text: str) -> Message:
        context = fields["context"]
        if "input" not in fields:  # the hub's copy holds the prompt already, in three parts
            return Message(context + fields["question"] + (fields.get("answer_prefix") or ""), context_end=len(context))
        format_string = FormatString(format_text)
        text = format_string.fill(fields)
        return Message(text, context_end=format_string.context_end(text, fields))
