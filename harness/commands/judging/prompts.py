"""The judge's prompts: MT-Bench's, or a user's own rubric."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.commands.judging.protocol import Case, JudgePrompt, PromptTemplate
from harness.commands.judging.references import NEEDING_CATEGORIES, PROMPTS, References, category_of, locate, records_of
from harness.errors import InputError
from harness.files.text import MOST_SETTINGS_BYTES, read_text, text_sha256
from harness.wording import Note, counted

# ~ MT-Bench's eight prompts (arXiv 2306.05685): single or pairwise, with or without a reference, for either turn.


# By whether there are two answers, and whether there is a reference.
_NAMES = {
    (False, False): "single-v1",
    (False, True): "single-math-v1",
    (True, False): "pair-v2",
    (True, True): "pair-math-v1",
}
_SECOND_TURN = "-multi-turn"


class MtBench:
    most_turns: int | None = 2

    def __init__(self, file: str | None, references: References, note: Note) -> None:
        self._path = locate(PROMPTS, file)
        self._references = references
        self._records: dict[str, tuple[str, Mapping[str, Any]]] = {}
        self._without_reference: set[str] = set()
        for place, fields in records_of(self._path, ("name", "prompt_template"), note):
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
        template = PromptTemplate(fields["prompt_template"], place, values, judged)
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
        """Gives the references for the judge's prompt, or none if a turn lacks one.

        The second turn's prompt shows both references. A recorded answer stands as its own.
        """
        references = [*(exchange.answer for exchange in case.recorded), *self._references.of(case)]
        if None not in references:
            return [text for text in references if text is not None]
        if category_of(case) in NEEDING_CATEGORIES:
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


# ~ A user's own prompt for the judge.


class Rubric:
    most_turns: int | None = None

    def __init__(self, path: Path, is_pairwise: bool, references: References) -> None:
        self._path = path
        self._references = references
        self._endings = ("_a", "_b") if is_pairwise else ("",)
        answers = [f"answer{ending}" for ending in self._endings]
        self._histories = [f"history{ending}" for ending in self._endings]
        text = read_text(path, MOST_SETTINGS_BYTES).strip()
        known = ["question", "reference", "category", "system", *answers, *self._histories]
        self._template = PromptTemplate(text, str(path), known, answers)
        if "[[" not in text and "bracket" not in text:
            form = "[[A]], [[B]] or [[C]] for a tie" if is_pairwise else "a rating in double brackets, such as [[5]]"
            raise InputError(f"{path} does not tell the judge how to give its verdict. Ask for {form}.")
        self.sha256 = text_sha256(text)
        self._has_reference: dict[tuple[str, int], bool] = {}
        self._has_later_turns = False

    @property
    def shows_references(self) -> bool:
        return "reference" in self._template.fields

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
