"""Finds the reference answers that a judge is shown."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.commands.judging.protocol import Case
from harness.errors import InputError
from harness.files.data_files import DataFile, file_type_of, folded
from harness.files.readers import read_records
from harness.files.text import text_sha256
from harness.prompts.downloads import download
from harness.settings.sampling import MT_BENCH_TEMPERATURES
from harness.wording import Note, counted

# ~ FastChat's prompts and reference answers. They are its authors' words, and so are downloaded.


_DATA = (
    "https://raw.githubusercontent.com/lm-sys/FastChat/0e6d3e4beaab66f4d3f93db72541a4abab8af28d/fastchat/llm_judge/data"
)


@dataclass(frozen=True)
class Pinned:
    key: str  # that names a local file in its place
    url: str
    sha256: str


PROMPTS = Pinned(
    "judge.prompts",
    f"{_DATA}/judge_prompts.jsonl",
    "fd283293406d024f44c174b094ef48031d0687a4682fd3a56b29b138f80281b6",
)
MT_BENCH_REFERENCES = Pinned(
    "judge.references",
    f"{_DATA}/mt_bench/reference_answer/gpt-4.jsonl",
    "f957a5bc977badb66885ec970e6cd08527845780313f0995764260e5777b9b3f",
)
VICUNA_BENCH_REFERENCES = Pinned(
    "judge.references",
    f"{_DATA}/vicuna_bench/reference_answer/gpt-4.jsonl",
    "f7542dc25a5a869b32197486f5699a14eb5682ab3c7264518402399ec09ab470",
)


def locate(pinned: Pinned, local: str | None = None) -> Path:
    if local is not None:
        return Path(local).expanduser()
    return download(pinned.url, pinned.sha256, f"Give a copy by {pinned.key}=FILE")


def records_of(path: Path, names: tuple[str, ...], note: Note) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record's place and its fields. A table's header holds one of the `names`."""
    file_type = file_type_of(path)
    if file_type in (None, "text"):
        raise InputError(f"{path} must hold records, as JSON lines do. A prompt in plain text goes in judge.rubric.")
    for place, fields in read_records(DataFile(path, file_type, names, note)):
        yield f"{path}, {place}", {folded(name): value for name, value in fields.items()}


NEEDING_CATEGORIES = ("math", "reasoning", "coding", "arena-hard-200")
_SHAPE = "A record has question_id, and either choices as in FastChat's answer files, or a reference."


@dataclass(frozen=True)
class _Benchmark:
    """One of FastChat's sets of questions, some of which GPT-4 answered."""

    references: Pinned
    questions_sha256: str
    answered_ids: frozenset[str]
    # The first digits of the hash of "ID QUESTION", for each of those. They tell these questions, in a file of any
    # format, from others that have the same ids.
    answered_hashes: str

    def answers(self, case: Case) -> bool:
        first = case.turns[0]
        if first.prompt_id not in self.answered_ids:
            return False
        is_whole_file = case.run.spec.prompts.sha256 == self.questions_sha256
        is_known = text_sha256(f"{first.prompt_id} {first.prompt}")[:8] in self.answered_hashes.split()
        return is_known or (is_whole_file and category_of(case) in NEEDING_CATEGORIES)


_BENCHMARKS = (
    _Benchmark(
        MT_BENCH_REFERENCES,
        "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
        frozenset(map(str, range(101, 131))),
        "37e92a1b 70afee92 d88135c4 7c134a86 db8cd245 bac36a9c d9e4787e de282ec4 61211ba0 183b13b8 "
        "8e8ed318 4d43aabc 4015c920 3678a011 0120766e 1a0fe1e2 164bf3f2 b052cae5 9040d717 e07f8878 "
        "0d441d66 22aed1f3 6993905f 2b4aecc3 9f780175 0b164783 962a11da 62cd316e 55e9e2d1 49cfed45",
    ),
    _Benchmark(
        VICUNA_BENCH_REFERENCES,
        "c248c5c98ba45bb0c2aadae2f270e643bd32679c6c306a3b2a503ac4254cdaa5",
        frozenset(map(str, range(61, 71))),
        "d4a24204 c6fc89f7 c8bf4525 afb3d7b9 0bb23d59 ab62a4a8 254e57ce 75104640 8fc6aaa6 9800cfe7",
    ),
)


class References:
    def __init__(self, file: str | None, note: Note) -> None:
        self._file = file
        self._note = note
        self._is_file_used = False
        self._ids_with_inline_reference: set[str] = set()
        self._given = {} if file is None else _read_answers(Path(file).expanduser(), note)
        self._downloaded: dict[_Benchmark, dict[str, list[str]]] = {}

    def of(self, case: Case) -> list[str | None]:
        """Gives a reference for each of the case's own turns. None stands where there is none to show."""
        category = category_of(case)
        if category in MT_BENCH_TEMPERATURES and category not in NEEDING_CATEGORIES:
            return [None] * len(case.turns)  # as in FastChat, although some of these questions come with hints
        benchmark = next((benchmark for benchmark in _BENCHMARKS if benchmark.answers(case)), None)
        if self._file is None and benchmark is not None:
            if benchmark not in self._downloaded:
                self._downloaded[benchmark] = _read_answers(locate(benchmark.references), self._note)
            return _for_turns(case, self._downloaded[benchmark], benchmark.references.url)
        if self._file is not None and self._uses_file(case, benchmark):
            self._is_file_used = True
            return _for_turns(case, self._given, self._file)
        if case.turn.references:
            self._ids_with_inline_reference.add(case.turn.prompt_id)
        return ["\nor\n".join(turn.references) or None for turn in case.turns]

    def remarks(self) -> list[str]:
        remarks = []
        if self._file is not None and not self._is_file_used:
            remarks.append(f"Warning: none of these prompts is judged with a reference from {self._file}.")
        if self._ids_with_inline_reference:
            prompts = counted(len(self._ids_with_inline_reference), "prompt")
            remarks.append(f"The judge is shown the prompt file's own references for {prompts}.")
        return remarks

    def _uses_file(self, case: Case, benchmark: _Benchmark | None) -> bool:
        """Tells whether the case takes its references from judge.references, and not from its prompt."""
        is_given = case.turn.prompt_id in self._given
        if category_of(case) in NEEDING_CATEGORIES:
            return is_given or not case.turn.references or benchmark is not None
        # Many sets have a prompt 101, and MT-Bench's reference does not answer theirs.
        others = (other for other in _BENCHMARKS if other is not benchmark)
        return is_given and all(self._given.keys() != other.answered_ids for other in others)


def category_of(case: Case) -> str:
    return (case.turn.category or "").lower()


def _for_turns(case: Case, answers: Mapping[str, list[str]], source: str) -> list[str | None]:
    turns = answers.get(case.turn.prompt_id, [])
    if len(turns) < len(case.turns):
        raise InputError(f"{source} has no reference for {case.turn.key}, which is judged with one.")
    return [*turns[: len(case.turns)]]


def _read_answers(path: Path, note: Note) -> dict[str, list[str]]:
    answers: dict[str, list[str]] = {}
    for place, fields in records_of(path, ("question_id", "prompt_id", "id"), note):
        prompt_id, turns = _read_reference(place, fields)
        if answers.setdefault(prompt_id, turns) != turns:
            raise InputError(f"{place}: question {prompt_id} has another reference earlier in the file.")
    if not answers:
        raise InputError(f"{path} holds no reference answers. {_SHAPE}")
    return answers


def _read_reference(place: str, fields: Mapping[str, Any]) -> tuple[str, list[str]]:
    prompt_id = next((fields[name] for name in ("question_id", "prompt_id", "id") if name in fields), None)
    try:
        turns = fields["choices"][0]["turns"] if "choices" in fields else fields["reference"]
    except (LookupError, TypeError):
        turns = None
    if prompt_id is None or turns is None:
        raise InputError(f"{place}: its fields are {', '.join(fields)}. {_SHAPE}")
    turns = turns if isinstance(turns, list) else [turns]
    texts = [json.dumps(turn) if isinstance(turn, int | float) else turn for turn in turns]
    if not all(isinstance(text, str) and text.strip() for text in texts):
        raise InputError(f"{place}: a reference is empty, or is no text.")
    # pandas and spreadsheets may write the id 81 as 81.0.
    return re.sub(r"^(\d+)\.0$", r"\1", str(prompt_id).strip()), texts
