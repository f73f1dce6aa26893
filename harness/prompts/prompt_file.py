"""All the prompts of a file, with what the user should hear of how it was read."""

import re
from collections.abc import Iterator, Sequence

from harness.errors import InputError
from harness.prompts.building import PromptBuilder
from harness.prompts.field_mapping import HOW_TO_NAME, NONE, Layout, find_layout, unused_context
from harness.readers import DataFile, Reading, Record, folded
from harness.readers.grid import MissingColumnError
from harness.records import Prompt
from harness.settings import PromptSettings
from harness.wording import counted

_MOST_PROBLEMS_LISTED = 5


def read_prompts(file: DataFile, reading: Reading, settings: PromptSettings, scoring: bool) -> tuple[Prompt, ...]:
    try:
        records = file.records(reading)
    except MissingColumnError as error:
        raise InputError(f"{error}\n{HOW_TO_NAME}") from None
    if not records:
        raise InputError(f"{reading.path} holds no prompts.")
    fields = dict.fromkeys(name for names in dict.fromkeys(tuple(one.fields) for one in records) for name in names)
    try:
        layout = find_layout(fields, settings, scoring)
    except InputError as error:
        raise InputError(f"{reading.path}: {error}") from None

    builder = PromptBuilder(layout, settings, file.is_table)
    prompts, places = _valid_prompts(records, builder, reading, settings)
    if settings.recorded == "history" and not any(prompt.history for prompt in prompts):
        raise InputError(f"prompts.recorded=history would have no effect: {reading.path} records no earlier answers.")
    if settings.path is not None:
        answered = builder.answered and not scoring and settings.reference_field != NONE
        reading.note(f"{reading.path}: {_described(prompts, layout, answered)}")
    warnings = list(_category_warnings(prompts, places))
    warnings += [
        f"the field {name} does not reach the model. prompts.format can add it as {{{name}}}."
        for name in unused_context(layout, fields)
    ]
    if builder.unread:
        warnings.append(f"of each message, {', '.join(sorted(builder.unread))} is left out.")
    if layout.id and builder.numbered:
        warnings.append(f"{builder.numbered:,} of the records have no {layout.id}, and go by their number in the file.")
    if scoring and (builder.answered or any(prompt.system for prompt in prompts)):
        warnings.append("task=score reads only the user's messages.")
    for warning in warnings:
        reading.note(f"Warning: {reading.path}: {warning}")
    return tuple(prompts)


def _valid_prompts(
    records: Sequence[Record], builder: PromptBuilder, reading: Reading, settings: PromptSettings
) -> tuple[list[Prompt], dict[str, str]]:
    """Gives the valid prompts, and the place in the file of each id."""
    prompts = list[Prompt]()
    places = dict[str, str]()
    problems = list[str]()
    for number, (place, fields) in enumerate(records, start=1):
        try:
            prompt = builder.build(fields, number)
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
        listed = "\n".join(problems[:_MOST_PROBLEMS_LISTED])
        if more > 0:
            listed += f"\nAnd {more:,} more."
        if not prompts:
            raise InputError(listed)
        if not settings.skip_invalid:
            raise InputError(f"{listed}\nprompts.skip_invalid=true runs the other {len(prompts):,}.")
        reading.note(f"Warning: {len(problems):,} of {len(records):,} records are left out.\n{listed}")
    return prompts, places


def _described(prompts: Sequence[Prompt], layout: Layout, answered: bool) -> str:
    count = len(prompts)
    referenced = sum(bool(prompt.references) for prompt in prompts)
    source = f"`{layout.prompt}`" if isinstance(layout.prompt, str) else "prompts.format"
    if layout.input:
        source += f" and `{layout.input}`"
    parts = [f"{counted(count, 'prompt')} from {source}"]
    parts.append(f"ids from `{layout.id}`" if layout.id else "numbered from 1")
    if layout.reference or answered:
        origin = f"`{layout.reference}`" if layout.reference else "the assistant's messages"
        parts.append(
            f"references from {origin} for {referenced:,}" if referenced < count else f"references from {origin}"
        )
    for what, having in (
        ("several right answers", sum(any(answers[1:] for answers in prompt.references) for prompt in prompts)),
        ("a system message", sum(prompt.system is not None for prompt in prompts)),
        ("a fixed history", sum(bool(prompt.history) for prompt in prompts)),
        ("no category", sum(prompt.category is None for prompt in prompts) if layout.category else 0),
    ):
        if having:
            parts.append(f"{having:,} with {what}")
    return f"{', '.join(parts)}."


def _category_warnings(prompts: Sequence[Prompt], places: dict[str, str]) -> Iterator[str]:
    """Warns of categories that differ only in spelling, since a filter would miss the other one."""
    firsts = {prompt.category: prompt.id for prompt in reversed(prompts) if prompt.category}
    seen: dict[str, str] = {}
    for category, prompt_id in firsts.items():
        other = seen.setdefault(re.sub(r"[.,;:]+$", "", folded(category)), category)
        if other != category:
            yield f"the categories {category} ({places[prompt_id]}) and {other} ({places[firsts[other]]}) count as two."
