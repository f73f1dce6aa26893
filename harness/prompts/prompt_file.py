"""All the prompts of a file, with what the user should hear of how it was read."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from harness.errors import InputError
from harness.files.reader import Reading, Record, folded
from harness.metrics.marks.choices import shown_choices
from harness.metrics.marks.commitments import final_answer
from harness.prompts.building import PromptBuilder, by_folded_name
from harness.prompts.choices import Values
from harness.prompts.field_mapping import find_layout
from harness.prompts.field_values import parsed_cell
from harness.prompts.layout import NONE, Layout
from harness.prompts.nesting import QUESTIONS, flattened
from harness.records import Prompt
from harness.settings import PromptSettings
from harness.wording import counted, listed

# ~ Finds the text fields that reach neither the model nor the references, and which of them the question may need.


_MOST_READ = 200  # records
_MOST_PARTS = 4  # of a question; more fields of prose than these are annotations, such as GPQA's reviews
# A prompt is seldom whole without these, whatever they hold.
_CONTEXT_NAMES = ("context", "passage", "input", "choices", "options", "history", "system", "system_prompt")
# These are prose too, and must not reach the model.
_OF_THE_ANSWER = re.compile(r"answer|solution|explanation|rationale|response|output|completion|chosen|rejected")
_POINTS_ELSEWHERE = re.compile(
    r"\b(?:this|these|above|below|following|the (?:passage|text|table|story))\b", re.IGNORECASE
)
_LONGEST_POINTER = 200  # characters; a longer prompt holds what it points at


@dataclass(frozen=True)
class UnusedField:
    name: str
    is_like_question: bool


def unused_fields(prompts: Sequence[Prompt], used: frozenset[str]) -> list[UnusedField]:
    found = []
    read = prompts[:: max(1, len(prompts) // _MOST_READ)]
    for name in dict.fromkeys(name for prompt in prompts for name in prompt.meta):
        if folded(name) in used or name.startswith("body."):
            continue
        having = [prompt for prompt in read if name in prompt.meta]
        if not having:  # the field is rare
            having = [next(prompt for prompt in prompts if name in prompt.meta)]
        with_texts = [(prompt, list(_texts(parsed_cell(prompt.meta[name])))) for prompt in having]
        filled = [(prompt, texts) for prompt, texts in with_texts if texts]
        if folded(name) in _CONTEXT_NAMES:
            if any(prompt.meta.get(name) not in (None, "") for prompt in prompts):
                found.append(UnusedField(name, True))
        elif filled:
            alike = sum(_is_like_question(name, texts, prompt) for prompt, texts in filled)
            found.append(UnusedField(name, 2 * alike >= len(filled)))
    if sum(field.is_like_question for field in found) <= _MOST_PARTS:
        return found
    return [UnusedField(field.name, folded(field.name) in _CONTEXT_NAMES) for field in found]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str) and re.search(r"[^\W\d]", value):
        yield value.strip()


def _is_like_question(name: str, texts: Sequence[str], prompt: Prompt) -> bool:
    asked = prompt.turns[-1].whole
    if all(text in asked for text in texts):
        return False
    references = prompt.references[-1] if prompt.references else ()
    wants_a_letter = any(re.fullmatch(r"\(?[A-J]\)?", reference) for reference in references)
    if wants_a_letter and not shown_choices(asked):
        return True  # the choices must be somewhere
    if _OF_THE_ANSWER.search(folded(name)) or any(final_answer(text) != text for text in texts):
        return False
    if len(texts) > 1 and any(reference in texts or re.fullmatch(r"\d", reference) for reference in references):
        return True  # choices under another name
    is_pointed_at = len(asked) < _LONGEST_POINTER and _POINTS_ELSEWHERE.search(asked)
    return any(_is_prose(text) or (is_pointed_at and len(text.split()) > 3) for text in texts)


def _is_prose(text: str) -> bool:
    if len(re.findall("[\u3040-\u9fff]", text[:200])) >= 8:
        return True
    words = text.split()[:100]
    are_words = 2 * sum(word.strip(".,;:!?\"'()").isalpha() for word in words) > len(words)
    return are_words and (len(words) >= 12 or (len(words) >= 3 and text[-1] in ".?!\"'"))


_MOST_PROBLEMS_LISTED = 5
_MOST_FIELDS_LISTED = 8
_BENCHMARK_FIELDS = {"LongBench": {"context", "dataset", "all_classes"}, "RULER": {"input", "outputs", "length"}}


def read_prompts(
    records: list[Record], reading: Reading, settings: PromptSettings, scoring: bool, is_table: bool
) -> tuple[Prompt, ...]:
    if not records:
        raise InputError(f"{reading.path} holds no prompts.")
    records = flattened(records, reading, settings)
    if not records:
        raise InputError(f"{reading.path} holds no questions.")
    fields = dict.fromkeys(chain.from_iterable(record.fields for record in records))
    values = [by_folded_name(record.fields) for record in records]
    warnings = list[str]()
    try:
        layout = find_layout(list(fields), values, settings, scoring, warnings.append)
    except InputError as error:
        raise InputError(f"{reading.path}: {error}") from None

    builder = PromptBuilder(layout, settings, is_table)
    prompts, places = _valid_prompts(records, values, builder, reading, settings)
    if settings.recorded == "history" and not any(prompt.history for prompt in prompts):
        raise InputError(f"prompts.recorded=history would have no effect: {reading.path} records no earlier answers.")
    if settings.recorded == "prefix" and not any(prompt.turns[-1].answer_prefix for prompt in prompts):
        raise InputError(
            f"prompts.recorded=prefix would have no effect: no record of {reading.path} ends with an answer."
        )
    unused = list(unused_fields(prompts, layout.used))
    if settings.path is not None or settings.dataset is not None:
        answered = builder.answered and not scoring and settings.reference_field != NONE
        reading.note(f"{reading.path}: {_described(prompts, layout, answered)}{_passed_over(unused)}")
    if settings.recorded == "references" and not scoring:
        for advice in _recorded_advice(builder):
            reading.note(f"{reading.path}: {advice}")
    warnings += _category_warnings(prompts, places)
    warnings += [
        f"the field {field.name} does not reach the model. prompts.format can add it as {{{field.name}}}."
        for field in unused
        if field.is_like_question
    ]
    for benchmark, telling_fields in _BENCHMARK_FIELDS.items():
        if telling_fields <= fields.keys() and not scoring:
            warnings.append(
                f"it looks like a file of {benchmark}. For its prompts and scores, add prompts={benchmark.lower()}."
            )
    if layout.reference and not any(prompt.references for prompt in prompts):
        key = "prompts.split" if settings.dataset else "prompts.reference_field"
        warnings.append(f"no record has a reference in {layout.reference}, so no answer is marked. Try another {key}.")
    if builder.merges_annotators:
        warnings.append(
            "its spans run several annotators' answers together. Each distinct span is needed, so accuracy is too low "
            "where they disagree. DROP's own file keeps them apart, as does prompts.dataset=EleutherAI/drop."
        )
    if builder.unread:
        warnings.append(f"of each message, {', '.join(sorted(builder.unread))} is left out.")
    if layout.id and builder.numbered:
        warnings.append(f"{builder.numbered:,} of the records have no {layout.id}, and go by their number in the file.")
    if builder.without_choices:
        warnings.append(
            f"{builder.without_choices:,} of the records are asked without choices, since they have under 2 or over 26."
        )
    if scoring and (builder.answered or any(prompt.system for prompt in prompts)):
        warnings.append("task=score reads only the user's messages.")
    for warning in warnings:
        reading.note(f"Warning: {reading.path}: {warning}")
    return tuple(prompts)


def _passed_over(unused: Sequence[UnusedField]) -> str:
    names = [f"`{field.name}`" for field in unused]
    if len(names) > _MOST_FIELDS_LISTED + 1:
        names[_MOST_FIELDS_LISTED:] = [f"{len(names) - _MOST_FIELDS_LISTED} more fields"]
    return f" The text in {listed(names)} reaches neither the model nor the references." if names else ""


def _recorded_advice(builder: PromptBuilder) -> Iterator[str]:
    if builder.ends_unanswered:
        yield (
            "the model answers every message of the user's, and the recorded answers are only references. "
            "If they are worked examples, add prompts.recorded=history."
        )
    if builder.ends_unfinished:
        yield "a last answer seems to stop short. To have the model continue it, add prompts.recorded=prefix."


def _valid_prompts(
    records: Sequence[Record],
    values: Sequence[Values],
    builder: PromptBuilder,
    reading: Reading,
    settings: PromptSettings,
) -> tuple[list[Prompt], dict[str, str]]:
    """Gives the valid prompts, and the place in the file of each id."""
    prompts = list[Prompt]()
    places = dict[str, str]()
    problems = list[str]()
    for number, (place, fields) in enumerate(records, start=1):
        try:
            prompt = builder.build(fields, values[number - 1], number)
            if prompt.id in places:
                raise InputError(
                    f"the id {prompt.id} is also on {places[prompt.id]}. prompts.id_field=none numbers them."
                )
        except InputError as error:
            problems.append(f"{reading.path}, {place}: {error}")
        else:
            prompts.append(prompt)
            places[prompt.id] = place
    if problems:
        more = len(problems) - _MOST_PROBLEMS_LISTED
        lines = "\n".join(problems[:_MOST_PROBLEMS_LISTED])
        if more > 0:
            lines += f"\nAnd {more:,} more."
        if not prompts:
            raise InputError(lines)
        if not settings.skip_invalid:
            raise InputError(f"{lines}\nprompts.skip_invalid=true runs the other {len(prompts):,}.")
        reading.note(f"Warning: {len(problems):,} of {len(records):,} records are left out.\n{lines}")
    return prompts, places


def _described(prompts: Sequence[Prompt], layout: Layout, answered: bool) -> str:
    count = len(prompts)
    referenced = sum(bool(prompt.references) for prompt in prompts)
    source = f"`{layout.prompt}`" if isinstance(layout.prompt, str) else "prompts.format"
    if layout.input:
        source += f" and `{layout.input}`"
    places_context = layout.context and isinstance(layout.prompt, str)
    if places_context:
        source = f"`{layout.context}` and {source}"
    if layout.right_and_wrong:
        source += f" with `{layout.right_and_wrong.right}` shuffled among the wrong answers"
    if layout.choices:
        first, *others = layout.choices.names
        source += f" with the choices in `{first}` to `{others[-1]}`" if others else f" with the choices in `{first}`"
    parts = [f"{counted(count, 'prompt')} from {source}"]
    parts.append(f"ids from `{layout.id}`" if layout.id else "numbered from 1")
    if layout.reference or answered:
        recorded = "their answers" if layout.prompt == QUESTIONS else "the assistant's messages"
        origin = f"`{layout.reference}`" if layout.reference else recorded
        share = f" for {referenced:,}" if referenced < count else ""
        parts.append(f"references from {origin}{share}")
    for what, having in (
        ("several right answers", sum(any(answers[1:] for answers in prompt.references) for prompt in prompts)),
        ("a system message", sum(prompt.system is not None for prompt in prompts)),
        ("an answer prefix", sum(bool(prompt.turns[-1].answer_prefix) for prompt in prompts)),
        ("a fixed history", sum(bool(prompt.history) for prompt in prompts)),
        ("no context", sum(map(_lacks_context, prompts)) if places_context else 0),
        ("no category", sum(prompt.category is None for prompt in prompts) if layout.category else 0),
    ):
        if having:
            parts.append(f"{having:,} with {what}")
    return f"{', '.join(parts)}."


def _lacks_context(prompt: Prompt) -> bool:
    first = prompt.history[0][0] if prompt.history else prompt.turns[0]
    return first.context_end is None and prompt.turns[0].context_end is None


def _category_warnings(prompts: Sequence[Prompt], places: dict[str, str]) -> Iterator[str]:
    """Warns of categories that differ only in spelling, since a filter would miss the other one."""
    firsts = {prompt.category: prompt.id for prompt in reversed(prompts) if prompt.category}
    seen: dict[str, str] = {}
    for category, prompt_id in firsts.items():
        other = seen.setdefault(re.sub(r"[.,;:]+$", "", folded(category)), category)
        if other != category:
            yield f"the categories {category} ({places[prompt_id]}) and {other} ({places[firsts[other]]}) count as two."
