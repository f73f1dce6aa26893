"""The prompts that a run's settings select.

A file goes one way: `files.readers` makes records of it, `layout` finds the part that each field plays, and `building`
makes a prompt of each record. `prompt_file` calls the last two, and writes the notes.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.errors import InputError
from harness.files.data_files import BINARY_TYPES, FILE_TYPES, TABLE_TYPES, DataFile, file_type_of, folded
from harness.files.readers import other_type, read_records
from harness.files.secrets import first_secret
from harness.files.tables import MissingColumnError
from harness.files.text import EncodingError, pinned_sha256, read_bytes, text_sha256
from harness.metrics.marks.commitments import final_answer
from harness.prompts.benchmarks import read_benchmark
from harness.prompts.downloads import named_set, read_split
from harness.prompts.field_values import FormatString, by_folded_name
from harness.prompts.layout import HOW_TO_NAME, prompt_names
from harness.prompts.memory import memory_prompts
from harness.prompts.needles import needle_prompts
from harness.prompts.prompt_file import read_prompts
from harness.records import MESSAGE_ID, Message, Prompt
from harness.settings import PromptSettings
from harness.settings.keys import DEFAULTS, FIELD_KEYS
from harness.tasks.haystack import NOT_RULER
from harness.wording import Note, counted, listed, suggest, with_brackets

_OF_FILES = ("prompts.file_type", "prompts.encoding", "prompts.sheet", "prompts.header")
_HOW_TO_DECODE = (
    "Or name its encoding. Windows saves Western European text as prompts.encoding=cp1252, "
    "Central European as cp1250, Cyrillic as cp1251 and Turkish as cp1254."
)


@dataclass(frozen=True)
class Source:
    """All the prompts of a file or set."""

    prompts: tuple[Prompt, ...]
    sha256: str | None
    pinned: Mapping[str, str | None] = field(default_factory=dict)  # the keys of `prompts` that reading has settled
    notes: tuple[str, ...] = ()


def read_source(settings: PromptSettings, scoring: bool) -> Source:
    notes = list[str]()
    source = _read(settings, scoring, notes.append)
    prompts = source.prompts
    if settings.shots and settings.shots_path is None and settings.shots_split is None:
        prompts = _with_own_examples(prompts, settings.shots, notes.append)
    elif settings.shots:
        prompts = _with_other_examples(source, settings, scoring, notes.append)
    return replace(source, prompts=prompts, notes=tuple(dict.fromkeys(notes)))


def select_prompts(prompts: Sequence[Prompt], settings: PromptSettings) -> tuple[Prompt, ...]:
    if settings.categories:
        present = {prompt.category for prompt in prompts if prompt.category is not None}
        for category in settings.categories:
            if category not in present:
                hint = suggest(category, present) if present else "These prompts have no categories."
                raise InputError(f"No prompt has the category {category}. {hint}")
        prompts = [prompt for prompt in prompts if prompt.category in settings.categories]
    if settings.sample is not None:
        # By a hash, so that a larger sample holds a smaller one, on any version of Python.
        ids = (prompt.id for prompt in prompts)
        drawn = set(heapq.nsmallest(settings.sample, ids, lambda name: text_sha256(f"{settings.sample_seed} {name}")))
        prompts = [prompt for prompt in prompts if prompt.id in drawn]
    prompts = prompts[: settings.limit]
    found = first_secret((f"The prompt {prompt.id}", repr(prompt)) for prompt in prompts)
    if found:  # blanking its text would leave it in the tokens
        raise InputError(
            f"{found}, and would be saved with the results.\nTake it out. If it is no secret, unset the variable."
        )
    if settings.format is None:
        return tuple(prompts)
    format_string = FormatString(settings.format)
    return tuple(_with_context_end(prompt, format_string) for prompt in prompts)


def _read(settings: PromptSettings, scoring: bool, note: Note) -> Source:
    if settings.message is not None:
        if not settings.message.strip():
            raise InputError("prompts.message is empty.")
        source = Source((Prompt(MESSAGE_ID, (Message(settings.message, settings.input),)),), None)
    elif settings.benchmark is not None:
        source = _read_benchmark(settings, scoring, note)
    elif settings.dataset is not None:
        source = _read_dataset(settings, scoring, note)
    else:
        source = _read_file(settings, scoring, note)
    prefix = settings.answer_prefix
    if prefix is None:
        return source
    prompts = (
        replace(prompt, turns=tuple(replace(turn, answer_prefix=prefix) for turn in prompt.turns))
        for prompt in source.prompts
    )
    return replace(source, prompts=tuple(prompts))


def _read_benchmark(settings: PromptSettings, scoring: bool, note: Note) -> Source:
    subject = f"prompts={settings.benchmark}"
    if scoring:
        raise InputError(f"{subject} asks questions, and holds no text to score. Use task=generate.")
    _require_defaults(settings, [*FIELD_KEYS, *_OF_FILES], f"{subject}, which has a layout of its own")
    if settings.benchmark == "needles":
        note(NOT_RULER)
        return Source(needle_prompts(settings), None)
    if settings.benchmark == "memory":
        return Source(memory_prompts(settings), None)
    prompts, sha256, pinned = read_benchmark(settings, note)
    pinned_sha256(sha256, settings.sha256, "prompts.sha256", settings.path or str(settings.dataset))
    return Source(prompts, sha256, pinned)


def _read_dataset(settings: PromptSettings, scoring: bool, note: Note) -> Source:
    _require_defaults(settings, _OF_FILES, "a data set")
    split = read_split(settings, note)
    sha256 = pinned_sha256(split.sha256, settings.sha256, "prompts.sha256", split.location)
    name = with_brackets(split.location, ", ".join(filter(None, [settings.subset, split.name])))
    return Source(read_prompts(split.records, Path(name), False, settings, scoring, note), sha256, split.pinned)


def _read_file(settings: PromptSettings, scoring: bool, note: Note) -> Source:
    path = named_set(settings) if settings.path is None else Path(settings.path).expanduser()
    file_type = _file_type(path, settings, scoring)
    names = prompt_names(settings, of_lines=file_type == "text")
    file = DataFile(path, file_type, names, note, settings.encoding, settings.sheet, settings.header)
    try:
        found_sha256 = file.sha256
    except EncodingError as error:
        raise InputError(f"{error}\n{_HOW_TO_DECODE}") from None
    downloaded = settings.path is None and settings.url is not None  # and so checked already, byte for byte
    sha256 = settings.sha256 if downloaded else pinned_sha256(found_sha256, settings.sha256, "prompts.sha256", path)
    if file_type == "text" and scoring:
        if not file.text.strip():
            raise InputError(f"{path} holds no text to score.")
        name = settings.name if downloaded and settings.name else Path(path.name.removesuffix(".gz")).stem
        return Source((Prompt(name, (Message(file.text),)),), sha256)
    if file_type == "text" and settings.file_type == "auto":
        if downloaded:
            raise InputError(f"{settings.name} is a text, and holds no prompts. Use task=score.")
        if other := other_type(file):
            raise InputError(
                f"{path}, line 1 looks like {other.upper()}. Add prompts.file_type={other}, "
                "or prompts.file_type=text for a prompt on each line."
            )
    try:
        records = read_records(file)
    except MissingColumnError as error:
        raise InputError(f"{error}\n{HOW_TO_NAME} If the table has no header, add prompts.header=false.") from None
    return Source(read_prompts(records, path, file_type in TABLE_TYPES, settings, scoring, note), sha256)


def _file_type(path: Path, settings: PromptSettings, scoring: bool) -> str:
    """Refuses the settings that a file of this type would leave without effect."""
    file_type = file_type_of(path) if settings.file_type == "auto" else settings.file_type
    if file_type is None and not scoring:
        read_bytes(path)  # a missing file is the likelier cause
        types = listed(list(FILE_TYPES), "or")
        raise InputError(f"The name of {path} does not tell its format. Save it as {types}, or set prompts.file_type.")
    file_type = file_type or "text"
    unused = []
    if file_type != "xlsx":
        unused.append("prompts.sheet")
    if file_type in BINARY_TYPES:
        unused.append("prompts.encoding")
    if file_type == "text":
        unused += [key for key in FIELD_KEYS if scoring or key != "prompts.format"]
    if file_type not in TABLE_TYPES:
        unused.append("prompts.header")
    _require_defaults(settings, unused, f"{path}, which is read as {file_type}")
    return file_type


def _require_defaults(settings: PromptSettings, keys: Sequence[str], subject: str) -> None:
    for key in keys:
        if getattr(settings, key.removeprefix("prompts.")) != DEFAULTS[key]:
            raise InputError(f"{key} does not apply to {subject}.")


def _with_context_end(prompt: Prompt, format_string: FormatString) -> Prompt:
    (message,) = prompt.turns
    end = format_string.context_end(message.text, by_folded_name(prompt.meta))
    return prompt if end is None else replace(prompt, turns=(replace(message, context_end=end, is_formatted=True),))


def _with_own_examples(prompts: Sequence[Prompt], shots: int, note: Note) -> tuple[Prompt, ...]:
    examples, others = prompts[:shots], prompts[shots:]
    shown = {question for example in examples for question in _questions(example)}
    asked = [prompt for prompt in others if _own_question(prompt) not in shown]
    if not asked:
        rest = ", and the rest repeat the examples" if others else ""
        raise InputError(
            f"prompts.shots={shots} is too many: the set holds {counted(len(prompts), 'prompt')}{rest}. "
            "Ask for fewer, or name a file of examples by prompts.shots_path."
        )
    remark = f"The first {counted(shots, 'prompt')} of the set serve as examples, and are not asked."
    if len(asked) < len(others):
        remark += f" Also left out: {counted(len(others) - len(asked), 'prompt')} with the same question as an example."
    note(remark)
    return _with_examples(asked, examples, "the set")


def _with_other_examples(source: Source, settings: PromptSettings, scoring: bool, note: Note) -> tuple[Prompt, ...]:
    # The examples are laid out like the prompts, and are read by the same keys.
    elsewhere = {"message": None, "sha256": None, "name": None, "url": None, "sheet": None, **source.pinned}
    if settings.shots_path is None:
        elsewhere["split"] = settings.shots_split
    else:
        elsewhere |= {"path": settings.shots_path, "dataset": None}

    def note_warning(text: str) -> None:
        if text.startswith("Warning"):
            note(text)

    examples = _read(settings.model_copy(update=elsewhere), scoring, note_warning).prompts
    origin = settings.shots_path or f"the split {settings.shots_split}"
    shots = settings.shots
    asked = set(map(_own_question, source.prompts))
    usable = tuple(example for example in examples if asked.isdisjoint(_questions(example)))[:shots]
    if len(usable) < shots:
        raise InputError(
            f"prompts.shots={shots} is too many: {origin} holds {counted(len(usable), 'prompt')} that the set does "
            "not ask. Ask for fewer, or name other examples by prompts.shots_path."
        )
    if usable != examples[:shots]:
        note(f"Some examples from {origin} would show the answer to a prompt, so the next take their place.")
    return _with_examples(source.prompts, usable, origin)


def _questions(prompt: Prompt) -> list[tuple[str, ...]]:
    """Each question comes with those before it, since a follow-up such as "Why?" means nothing alone."""
    messages = [*(asked for asked, _ in prompt.history), *prompt.turns]
    texts = [" ".join(message.whole.casefold().split()) for message in messages]
    return [tuple(texts[: number + 1]) for number in range(len(texts))]


def _own_question(prompt: Prompt) -> tuple[str, ...]:
    return _questions(prompt)[len(prompt.history)]


def _with_examples(prompts: Sequence[Prompt], examples: Sequence[Prompt], origin: str) -> tuple[Prompt, ...]:
    """Puts the examples before each prompt, as earlier turns of its conversation."""
    turns = tuple(turn for example in examples for turn in _worked_turns(example, origin))
    return tuple(replace(prompt, history=turns + prompt.history, shots=len(turns)) for prompt in prompts)


def _worked_turns(example: Prompt, origin: str) -> list[tuple[Message, str]]:
    if not example.references or not all(example.references):
        raise InputError(f"The example {example.id} of {origin} has no reference, and so no answer to show.")
    answers = [references[0] for references in example.references]
    # MATH keeps its working apart from the answer.
    solution = next((text for name, text in example.meta.items() if folded(name) == "solution"), None)
    if isinstance(solution, str) and final_answer(solution) != solution:
        answers[-1] = solution
    turns = [
        (Message(turn.text, turn.input), _with_prefix(turn.answer_prefix, answer))
        for turn, answer in zip(example.turns, answers, strict=True)
    ]
    return [*example.history, *turns]


def _with_prefix(prefix: str, answer: str) -> str:
    """Begins an example's answer as the model's will be begun."""
    if answer.startswith(prefix):
        return answer
    if prefix.endswith("\\boxed{"):
        return f"{prefix}{final_answer(answer)}}}"
    if prefix[-1].isspace() or prefix[-1] in "([{\"'$":
        return prefix + answer
    return f"{prefix} {answer}"
