"""The prompts that a run's settings select."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.errors import InputError
from harness.files.data_files import FILE_TYPES, DataFile, file_type_of, other_type
from harness.files.reader import Reading, folded
from harness.files.secrets import first_secret
from harness.files.tables import MissingColumnError
from harness.files.text import EncodingError, pinned_sha256, read_bytes, text_sha256
from harness.metrics.marks.commitments import final_answer
from harness.prompts.benchmarks import read_benchmark
from harness.prompts.building import by_folded_name
from harness.prompts.dataset import dataset_location, read_split
from harness.prompts.field_mapping import prompt_names
from harness.prompts.field_values import FormatString
from harness.prompts.layout import HOW_TO_NAME
from harness.prompts.named import named_set
from harness.prompts.needles import needle_prompts
from harness.prompts.prompt_file import read_prompts
from harness.records import MESSAGE_ID, Message, Prompt
from harness.settings import PromptSettings
from harness.settings.keys import DEFAULTS, FIELD_KEYS
from harness.tasks.haystack import NOT_RULER
from harness.wording import counted, listed, suggest, with_brackets

# ~ Worked examples before each prompt, and the start of its answer.


def with_answer_prefix(prompts: Sequence[Prompt], prefix: str) -> tuple[Prompt, ...]:
    return tuple(
        replace(prompt, turns=tuple(replace(turn, answer_prefix=prefix) for turn in prompt.turns)) for prompt in prompts
    )


def not_answered_by(examples: Sequence[Prompt], prompts: Sequence[Prompt]) -> list[Prompt]:
    """Leaves out the prompts whose answer one of the examples shows."""
    shown = {question for example in examples for question in _answered(example)}
    return [prompt for prompt in prompts if _asked(prompt) not in shown]


def not_answering(prompts: Sequence[Prompt], examples: Sequence[Prompt]) -> list[Prompt]:
    """Leaves out the examples that show the answer to one of the prompts."""
    asked = set(map(_asked, prompts))
    return [example for example in examples if asked.isdisjoint(_answered(example))]


def _answered(prompt: Prompt) -> list[tuple[str, ...]]:
    """Gives each question after those before it, since a follow-up such as "Why?" means nothing alone."""
    messages = [*(asked for asked, _ in prompt.history), *prompt.turns]
    texts = [" ".join(message.whole.casefold().split()) for message in messages]
    return [tuple(texts[: number + 1]) for number in range(len(texts))]


def _asked(prompt: Prompt) -> tuple[str, ...]:
    return _answered(prompt)[len(prompt.history)]


def with_examples(prompts: Sequence[Prompt], examples: Sequence[Prompt], origin: str) -> tuple[Prompt, ...]:
    """Puts the examples before each prompt, as earlier turns of its conversation."""
    turns = tuple(turn for example in examples for turn in _worked(example, origin))
    return tuple(replace(prompt, history=turns + prompt.history, shots=len(turns)) for prompt in prompts)


def _worked(example: Prompt, origin: str) -> list[tuple[Message, str]]:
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
    notes: tuple[str, ...] = ()
    pinned: Mapping[str, str | None] = field(default_factory=dict)  # the keys of `prompts` that reading has settled


def read_source(settings: PromptSettings, scoring: bool) -> Source:
    source = _read(settings, scoring)
    if not settings.shots:
        return source
    if settings.shots_path is None and settings.shots_split is None:
        return _with_own_examples(source, settings.shots)
    return _with_other_examples(source, settings, scoring)


def _with_own_examples(source: Source, shots: int) -> Source:
    examples, others = source.prompts[:shots], source.prompts[shots:]
    asked = not_answered_by(examples, others)
    if not asked:
        rest = ", and the rest repeat the examples" if others else ""
        raise InputError(
            f"prompts.shots={shots} is too many: the set holds {counted(len(source.prompts), 'prompt')}{rest}. "
            "Ask for fewer, or name a file of examples by prompts.shots_path."
        )
    note = f"The first {counted(shots, 'prompt')} of the set serve as examples, and are not asked."
    if len(asked) < len(others):
        note += f" Also left out: {counted(len(others) - len(asked), 'prompt')} with the same question as an example."
    return replace(source, prompts=with_examples(asked, examples, "the set"), notes=(*source.notes, note))


def _with_other_examples(source: Source, settings: PromptSettings, scoring: bool) -> Source:
    # The examples are laid out like the prompts, and are read by the same keys.
    elsewhere = {"message": None, "sha256": None, "name": None, "url": None, "sheet": None, **source.pinned}
    if settings.shots_path is None:
        elsewhere["split"] = settings.shots_split
    else:
        elsewhere |= {"path": settings.shots_path, "dataset": None}
    examples = _read(settings.model_copy(update=elsewhere), scoring)
    origin = settings.shots_path or f"the split {settings.shots_split}"
    notes = [*source.notes, *(note for note in examples.notes if note.startswith("Warning"))]
    shots = settings.shots
    usable = not_answering(source.prompts, examples.prompts)[:shots]
    if len(usable) < shots:
        raise InputError(
            f"prompts.shots={shots} is too many: {origin} holds {counted(len(usable), 'prompt')} that the set does "
            "not ask. Ask for fewer, or name other examples by prompts.shots_path."
        )
    if usable != list(examples.prompts[:shots]):
        notes.append(f"Some examples from {origin} would show the answer to a prompt, so the next take their place.")
    return replace(source, prompts=with_examples(source.prompts, usable, origin), notes=tuple(notes))


def _read(settings: PromptSettings, scoring: bool) -> Source:
    if settings.message is not None:
        if not settings.message.strip():
            raise InputError("prompts.message is empty.")
        source = Source((Prompt(MESSAGE_ID, (Message(settings.message, settings.input),)),), None)
    elif settings.benchmark is not None:
        if scoring:
            raise InputError(
                f"prompts={settings.benchmark} asks questions, and holds no text to score. Use task=generate."
            )
        source = _read_benchmark(settings)
    elif settings.dataset is not None:
        source = _read_dataset(settings, scoring)
    else:
        source = _read_file(settings, scoring)
    if settings.answer_prefix is None:
        return source
    return replace(source, prompts=with_answer_prefix(source.prompts, settings.answer_prefix))


def _read_benchmark(settings: PromptSettings) -> Source:
    unused = [*FIELD_KEYS, *_OF_FILES]
    _require_defaults(settings, unused, f"prompts={settings.benchmark}, which has a layout of its own")
    if settings.benchmark == "needles":
        return Source(needle_prompts(settings), None, (NOT_RULER,))
    found = read_benchmark(settings)
    location = settings.path or str(settings.dataset)
    sha256 = pinned_sha256(found.sha256, settings.sha256, "prompts.sha256", location)
    return Source(found.prompts, sha256, found.notes, found.pinned)


def _read_dataset(settings: PromptSettings, scoring: bool) -> Source:
    location = dataset_location(str(settings.dataset))
    _require_defaults(settings, _OF_FILES, "a data set")
    split = read_split(settings, settings.split)
    sha256 = pinned_sha256(split.sha256, settings.sha256, "prompts.sha256", location)
    notes = list(split.notes)
    name = with_brackets(location, ", ".join(filter(None, [settings.subset, split.name])))
    reading = Reading(Path(name), prompt_names(settings), notes.append)
    prompts = read_prompts(split.records, reading, settings, scoring, is_table=False)
    return Source(prompts, sha256, tuple(notes), {"dataset": location, "split": split.name, "revision": split.revision})


def _read_file(settings: PromptSettings, scoring: bool) -> Source:
    path = named_set(settings) if settings.path is None else Path(settings.path).expanduser()
    file_type = _file_type(path, settings, scoring)
    notes = list[str]()
    try:
        file = DataFile(path, file_type, settings.encoding)
    except EncodingError as error:
        raise InputError(f"{error}\n{_HOW_TO_DECODE}") from None
    downloaded = settings.path is None and settings.url is not None  # and so checked already, byte for byte
    sha256 = settings.sha256 if downloaded else pinned_sha256(file.sha256, settings.sha256, "prompts.sha256", path)
    reading = Reading(path, prompt_names(settings, file_type == "text"), notes.append, settings.sheet, settings.header)
    if file_type == "text":
        text = str(file.content)
        if scoring:
            if not text.strip():
                raise InputError(f"{path} holds no text to score.")
            name = settings.name if downloaded and settings.name else Path(path.name.removesuffix(".gz")).stem
            return Source((Prompt(name, (Message(text),)),), sha256, tuple(notes))
        if downloaded and settings.file_type == "auto":
            raise InputError(f"{settings.name} is a text, and holds no prompts. Use task=score.")
        other = other_type(text, reading) if settings.file_type == "auto" else None
        if other:
            raise InputError(
                f"{path}, line 1 looks like {other.upper()}. Add prompts.file_type={other}, "
                "or prompts.file_type=text for a prompt on each line."
            )
    try:
        records = file.records(reading)
    except MissingColumnError as error:
        raise InputError(f"{error}\n{HOW_TO_NAME} If the table has no header, add prompts.header=false.") from None
    return Source(read_prompts(records, reading, settings, scoring, file.is_table), sha256, tuple(notes))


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
    if FILE_TYPES[file_type].is_binary:
        unused.append("prompts.encoding")
    if file_type == "text":
        unused += [key for key in FIELD_KEYS if scoring or key != "prompts.format"]
    if not FILE_TYPES[file_type].is_table:
        unused.append("prompts.header")
    _require_defaults(settings, unused, f"{path}, which is read as {file_type}")
    return file_type


def _require_defaults(settings: PromptSettings, keys: Sequence[str], subject: str) -> None:
    for key in keys:
        if getattr(settings, key.removeprefix("prompts.")) != DEFAULTS[key]:
            raise InputError(f"{key} does not apply to {subject}.")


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


def _with_context_end(prompt: Prompt, format_string: FormatString) -> Prompt:
    (message,) = prompt.turns
    end = format_string.context_end(message.text, by_folded_name(prompt.meta))
    return prompt if end is None else replace(prompt, turns=(replace(message, context_end=end, is_formatted=True),))
