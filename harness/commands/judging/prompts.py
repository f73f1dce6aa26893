"""A judge's prompts, MT-Bench's or a user's own rubric, and the reference answers that they show."""

import json
import re
import string
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.commands.judging.protocol import Case, JudgePrompt
from harness.errors import InputError
from harness.files.data_files import DataFile, file_type_of, folded
from harness.files.readers import read_records
from harness.files.text import MOST_SETTINGS_BYTES, read_text, text_sha256
from harness.prompts.downloads import download
from harness.settings.sampling import MT_BENCH_TEMPERATURES
from harness.wording import Note, counted, suggest

# FastChat's prompts and reference answers are its authors' words, and so are downloaded.
_DATA = (
    "https://raw.githubusercontent.com/lm-sys/FastChat/0e6d3e4beaab66f4d3f93db72541a4abab8af28d/fastchat/llm_judge/data"
)
_PROMPTS_SHA256 = "fd283293406d024f44c174b094ef48031d0687a4682fd3a56b29b138f80281b6"
# By whether there are two answers, and whether there is a reference.
_NAMES = {
    (False, False): "single-v1",
    (False, True): "single-math-v1",
    (True, False): "pair-v2",
    (True, True): "pair-math-v1",
}
_SECOND_TURN = "-multi-turn"
_NEED_REFERENCES = ("math", "reasoning", "coding", "arena-hard-200")
_SHAPE = "A record has question_id, and either choices as in FastChat's answer files, or a reference."
_BRACES = "Write a field as {name}, and a brace of your own as {{ or }}."


@dataclass(frozen=True)
class _Benchmark:
    """One of FastChat's sets of questions, some of which GPT-4 answered."""

    references_url: str
    references_sha256: str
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
        return is_known or (is_whole_file and case.category in _NEED_REFERENCES)


_BENCHMARKS = (
    _Benchmark(
        f"{_DATA}/mt_bench/reference_answer/gpt-4.jsonl",
        "f957a5bc977badb66885ec970e6cd08527845780313f0995764260e5777b9b3f",
        "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
        frozenset(map(str, range(101, 131))),
        "37e92a1b 70afee92 d88135c4 7c134a86 db8cd245 bac36a9c d9e4787e de282ec4 61211ba0 183b13b8 "
        "8e8ed318 4d43aabc 4015c920 3678a011 0120766e 1a0fe1e2 164bf3f2 b052cae5 9040d717 e07f8878 "
        "0d441d66 22aed1f3 6993905f 2b4aecc3 9f780175 0b164783 962a11da 62cd316e 55e9e2d1 49cfed45",
    ),
    _Benchmark(
        f"{_DATA}/vicuna_bench/reference_answer/gpt-4.jsonl",
        "f7542dc25a5a869b32197486f5699a14eb5682ab3c7264518402399ec09ab470",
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
        """A reference for each of the case's own turns. None stands where there is none to show."""
        category = case.category
        if category in MT_BENCH_TEMPERATURES and category not in _NEED_REFERENCES:
            return [None] * len(case.turns)  # as in FastChat, although some of these questions come with hints
        benchmark = next((benchmark for benchmark in _BENCHMARKS if benchmark.answers(case)), None)
        if self._file is None and benchmark is not None:
            if benchmark not in self._downloaded:
                path = download(
                    benchmark.references_url, benchmark.references_sha256, "Give a copy by judge.references=FILE"
                )
                self._downloaded[benchmark] = _read_answers(path, self._note)
            return _for_turns(case, self._downloaded[benchmark], benchmark.references_url)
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
        if case.category in _NEED_REFERENCES:
            return is_given or not case.turn.references or benchmark is not None
        # Many sets have a prompt 101, and MT-Bench's reference does not answer theirs.
        others = (other for other in _BENCHMARKS if other is not benchmark)
        return is_given and all(self._given.keys() != other.answered_ids for other in others)


class MtBench:
    """MT-Bench's eight prompts (arXiv 2306.05685): single or pairwise, with or without a reference, for either turn."""

    most_turns: int | None = 2

    def __init__(self, file: str | None, references: References, note: Note) -> None:
        if file is None:
            self._path = download(f"{_DATA}/judge_prompts.jsonl", _PROMPTS_SHA256, "Give a copy by judge.prompts=FILE")
        else:
            self._path = Path(file).expanduser()
        self._references = references
        self._records: dict[str, tuple[str, Mapping[str, Any]]] = {}
        self._without_reference: set[str] = set()
        for place, fields in _records_of(self._path, ("name", "prompt_template"), note):
            if not all(isinstance(fields.get(name), str) for name in ("name", "system_prompt", "prompt_template")):
                raise InputError(f"{place}: a judge's prompt has the texts name, system_prompt and prompt_template.")
            _, first = self._records.setdefault(fields["name"].strip(), (place, fields))
            if first != fields:
                raise InputError(f"{place}: there is another prompt {fields['name']} earlier in the file.")
        texts = [(name, row["system_prompt"], row["prompt_template"]) for name, (_, row) in self._records.items()]
        self.sha256 = text_sha256(json.dumps(sorted(texts)))

    def prompt(self, sides: Sequence[Case]) -> JudgePrompt:
        case = sides[0]
        is_pairwise = len(sides) > 1
        references = self._shown_references(case)
        endings = ["_1", "_2"] if len(case.exchanges) > 1 else [""]
        letters = ["_a", "_b"] if is_pairwise else [""]
        answers = {}
        for letter, side in zip(letters, sides, strict=True):
            for ending, exchange in zip(endings, side.exchanges, strict=True):
                answers[f"answer{letter}{ending}"] = exchange.answer
        values = answers | {f"question{ending}": text for ending, text in zip(endings, case.questions, strict=True)}
        values |= {f"ref_answer_{number}": text for number, text in enumerate(references, start=1)}

        name = _NAMES[is_pairwise, bool(references)]
        place, fields = self._record(name + _SECOND_TURN if len(endings) > 1 else name, is_pairwise)
        judged = [field for field in answers if field.endswith(endings[-1])]
        template = _PromptTemplate(fields["prompt_template"], place, values, judged)
        return JudgePrompt(fields["system_prompt"], template.fill(values))

    def remarks(self) -> list[str]:
        remarks = self._references.remarks()
        if self._without_reference:
            remarks.append(
                "Warning: MT-Bench judges math, reasoning and coding against a reference, and there is none for "
                f"{counted(len(self._without_reference), 'prompt')} of those categories. Give a file by "
                "judge.references, or they are judged like the others."
            )
        return remarks

    def _shown_references(self, case: Case) -> list[str]:
        """One for each turn, or none if a turn lacks one. A recorded answer stands as its own."""
        references = [*(exchange.answer for exchange in case.recorded), *self._references.of(case)]
        if None not in references:
            return [text for text in references if text is not None]
        if case.category in _NEED_REFERENCES:
            self._without_reference.add(case.turn.prompt_id)
        return []

    def _record(self, name: str, is_pairwise: bool) -> tuple[str, Mapping[str, Any]]:
        if name not in self._records:
            raise InputError(f"{self._path} has no prompt with the name {name}, which these answers need.")
        place, fields = self._records[name]
        wanted = "[[A]]" if is_pairwise else "[[rating]]"
        if fields.get("output_format", wanted) != wanted:
            raise InputError(f"{place}: the output_format is {fields['output_format']}, and only {wanted} is read.")
        return place, fields


class Rubric:
    """A user's own prompt for the judge."""

    most_turns: int | None = None

    def __init__(self, path: Path, is_pairwise: bool, references: References) -> None:
        self._path = path
        self._references = references
        self._endings = ("_a", "_b") if is_pairwise else ("",)
        answers = [f"answer{ending}" for ending in self._endings]
        self._histories = [f"history{ending}" for ending in self._endings]
        text = read_text(path, MOST_SETTINGS_BYTES).strip()
        known = ["question", "reference", "category", "system", *answers, *self._histories]
        self._template = _PromptTemplate(text, str(path), known, answers)
        if "[[" not in text and "bracket" not in text:
            form = "[[A]], [[B]] or [[C]] for a tie" if is_pairwise else "a rating in double brackets, such as [[5]]"
            raise InputError(f"{path} does not tell the judge how to give its verdict. Ask for {form}.")
        self.sha256 = text_sha256(text)
        self.shows_references = "reference" in self._template.fields
        self._has_reference: dict[tuple[str, int], bool] = {}
        self._has_later_turns = False

    def prompt(self, sides: Sequence[Case]) -> JudgePrompt:
        case = sides[0]
        values = {"question": case.turn.prompt, "category": case.turn.category or "", "system": case.system}
        if self.shows_references:
            values["reference"] = self._references.of(case)[-1] or ""
            self._has_reference[case.turn.prompt_id, case.turn.turn] = bool(values["reference"])
        for ending, side in zip(self._endings, sides, strict=True):
            *earlier, last = side.exchanges
            values[f"answer{ending}"] = last.answer
            values[f"history{ending}"] = "\n\n".join(
                f"User: {exchange.question}\n\nAssistant: {exchange.answer}" for exchange in earlier
            )
            self._has_later_turns |= bool(earlier)
        return JudgePrompt("", self._template.fill(values))

    def remarks(self) -> list[str]:
        remarks = self._references.remarks()
        lacking = list(self._has_reference.values()).count(False)
        if lacking and lacking == len(self._has_reference):
            raise InputError(f"{self._path} has {{reference}}, and these prompts have none. Give judge.references.")
        if lacking:
            remarks.append(f"Warning: {{reference}} is empty for {counted(lacking, 'turn')}.")
        if self._has_later_turns and not self._template.fields.issuperset(self._histories):
            remarks.append(
                f"Warning: {self._path} has no {{{self._histories[-1]}}}, so a later turn is judged without those "
                "before it."
            )
        return remarks


class _PromptTemplate:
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


def _records_of(path: Path, names: tuple[str, ...], note: Note) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record's place and its fields. A table's header holds one of the `names`."""
    file_type = file_type_of(path)
    if file_type in (None, "text"):
        raise InputError(f"{path} must hold records, as JSON lines do. A prompt in plain text goes in judge.rubric.")
    for place, fields in read_records(DataFile(path, file_type, names, note)):
        yield f"{path}, {place}", {folded(name): value for name, value in fields.items()}


def _for_turns(case: Case, answers: Mapping[str, list[str]], source: str) -> list[str | None]:
    turns = answers.get(case.turn.prompt_id, [])
    if len(turns) < len(case.turns):
        raise InputError(f"{source} has no reference for {case.turn.key}, which is judged with one.")
    return [*turns[: len(case.turns)]]


def _read_answers(path: Path, note: Note) -> dict[str, list[str]]:
    answers: dict[str, list[str]] = {}
    for place, fields in _records_of(path, ("question_id", "prompt_id", "id"), note):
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
