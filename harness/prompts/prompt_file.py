"""Turns a file's records into prompts, and tells the user how they were read and what was left out."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError, error_prefix
from harness.files.data_files import Record, folded
from harness.metrics.marks.choices import shown_choices
from harness.metrics.marks.commitments import final_answer
from harness.prompts.building import PromptBuilder
from harness.prompts.field_values import Values, by_folded_name, parsed_cell
from harness.prompts.layout import NONE, Layout, find_layout, prompt_names
from harness.prompts.nesting import QUESTIONS, flatten
from harness.records import Prompt
from harness.settings import PromptSettings
from harness.wording import Note, counted, listed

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

_MOST_PROBLEMS_LISTED = 5
_MOST_FIELDS_LISTED = 8
_BENCHMARK_FIELDS = {"LongBench": {"context", "dataset", "all_classes"}, "RULER": {"input", "outputs", "length"}}


def read_prompts(
    records: list[Record], path: Path, is_table: bool, settings: PromptSettings, scoring: bool, note: Note
) -> tuple[Prompt, ...]:
    if not records:
        raise InputError(f"{path} holds no prompts.")
    records = flatten(records, prompt_names(settings), settings, lambda warning: note(f"Warning: {path}: {warning}"))
    if not records:
        raise InputError(f"{path} holds no questions.")
    fields = dict.fromkeys(name for record in records for name in record.fields)
    values = [by_folded_name(record.fields) for record in records]
    warnings = list[str]()
    with error_prefix(f"{path}: "):
        layout = find_layout(fields, values, settings, scoring, warnings.append)
    builder = PromptBuilder(layout, settings, is_table)
    prompts, places = _valid_prompts(records, values, builder, path, settings.skip_invalid, note)
    if settings.recorded == "history" and not any(prompt.history for prompt in prompts):
        raise InputError(f"prompts.recorded=history would have no effect: {path} records no earlier answers.")
    if settings.recorded == "prefix" and not any(prompt.turns[-1].answer_prefix for prompt in prompts):
        raise InputError(f"prompts.recorded=prefix would have no effect: no record of {path} ends with an answer.")

    unused = _unused_fields(prompts, layout.used)
    if settings.path is not None or settings.dataset is not None:
        answered = builder.answered and not scoring and settings.reference_field != NONE
        note(f"{path}: {_description(prompts, layout, answered)}{_unused_remark(unused)}")
    if settings.recorded == "references" and not scoring:
        for advice in _recorded_advice(builder):
            note(f"{path}: {advice}")
    warnings += _category_warnings(prompts, places)
    warnings += _field_warnings(fields, unused, scoring)
    if layout.reference and not any(prompt.references for prompt in prompts):
        key = "prompts.split" if settings.dataset else "prompts.reference_field"
        warnings.append(f"no record has a reference in {layout.reference}, so no answer is marked. Try another {key}.")
    warnings += _record_warnings(builder, layout)
    if scoring and (builder.answered or any(prompt.system for prompt in prompts)):
        warnings.append("task=score reads only the user's messages.")
    for warning in warnings:
        note(f"Warning: {path}: {warning}")
    return tuple(prompts)


def _valid_prompts(
    records: list[Record], values: list[Values], builder: PromptBuilder, path: Path, skip_invalid: bool, note: Note
) -> tuple[list[Prompt], dict[str, str]]:
    """The result also has the place in the file of each id."""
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
            problems.append(f"{path}, {place}: {error}")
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
        if not skip_invalid:
            raise InputError(f"{lines}\nprompts.skip_invalid=true runs the other {len(prompts):,}.")
        note(f"Warning: {len(problems):,} of {len(records):,} records are left out.\n{lines}")
    return prompts, places


def _description(prompts: Sequence[Prompt], layout: Layout, answered: bool) -> str:
    count = len(prompts)
    referenced = sum(bool(prompt.references) for prompt in prompts)
    source = f"`{layout.prompt}`" if isinstance(layout.prompt, str) else "prompts.format"
    if layout.input:
        source += f" and `{layout.input}`"
    places_context = layout.context and isinstance(layout.prompt, str)
    if places_context:
        source = f"`{layout.context}` and {source}"
    if layout.is_shuffled:
        source += f" with `{layout.choices[0]}` shuffled among the wrong answers"
    elif layout.choices:
        first, *others = layout.choices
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


def _unused_remark(unused: Iterable[str]) -> str:
    names = [f"`{name}`" for name in unused]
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


def _category_warnings(prompts: Sequence[Prompt], places: dict[str, str]) -> Iterator[str]:
    """Warns of categories that differ only in spelling, since a filter would miss the other one."""
    firsts = {prompt.category: prompt.id for prompt in reversed(prompts) if prompt.category}
    seen: dict[str, str] = {}
    for category, prompt_id in firsts.items():
        other = seen.setdefault(re.sub(r"[.,;:]+$", "", folded(category)), category)
        if other != category:
            yield f"the categories {category} ({places[prompt_id]}) and {other} ({places[firsts[other]]}) count as two."


def _field_warnings(fields: Iterable[str], unused: Mapping[str, bool], scoring: bool) -> Iterator[str]:
    for name, may_be_needed in unused.items():
        if may_be_needed:
            yield f"the field {name} does not reach the model. prompts.format can add it as {{{name}}}."
    for benchmark, telling_fields in _BENCHMARK_FIELDS.items():
        if telling_fields.issubset(fields) and not scoring:
            yield f"it looks like a file of {benchmark}. For its prompts and scores, add prompts={benchmark.lower()}."


def _record_warnings(builder: PromptBuilder, layout: Layout) -> Iterator[str]:
    if builder.merges_annotators:
        yield (
            "its spans run several annotators' answers together. Each distinct span is needed, so accuracy is too low "
            "where they disagree. DROP's own file keeps them apart, as does prompts.dataset=EleutherAI/drop."
        )
    if builder.unread:
        yield f"of each message, {', '.join(sorted(builder.unread))} is left out."
    if layout.id and builder.numbered:
        yield f"{builder.numbered:,} of the records have no {layout.id}, and go by their number in the file."
    if builder.without_choices:
        count = builder.without_choices
        yield f"{count:,} of the records are asked without choices, since they have under 2 or over 26."


def _unused_fields(prompts: Sequence[Prompt], used: frozenset[str]) -> dict[str, bool]:
    """Finds the text fields that reach neither the model nor the references, and whether the question may need each."""
    found = {}
    sample = prompts[:: max(1, len(prompts) // _MOST_READ)]
    for name in dict.fromkeys(name for prompt in prompts for name in prompt.meta):
        if folded(name) in used or name.startswith("body."):
            continue
        if folded(name) in _CONTEXT_NAMES:
            if any(prompt.meta.get(name) not in (None, "") for prompt in prompts):
                found[name] = True
            continue
        having = [prompt for prompt in sample if name in prompt.meta]
        if not having:  # the field is rare
            having = [next(prompt for prompt in prompts if name in prompt.meta)]
        with_texts = [(prompt, list(_texts(parsed_cell(prompt.meta[name])))) for prompt in having]
        votes = [_is_like_question(name, texts, prompt) for prompt, texts in with_texts if texts]
        if votes:
            found[name] = 2 * sum(votes) >= len(votes)
    return found if sum(found.values()) <= _MOST_PARTS else {name: folded(name) in _CONTEXT_NAMES for name in found}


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
