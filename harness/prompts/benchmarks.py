"""Reads RULER or LongBench from the hub, from a file, or from a folder of files."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import PositiveInt, TypeAdapter, ValidationError

from harness.errors import InputError
from harness.files.data_files import DataFile, file_type_of
from harness.files.reader import Reading, Record
from harness.files.text import read_text, text_sha256
from harness.metrics.benchmarks import BENCHMARK, LONGBENCH_SETS, require_longbench_libraries
from harness.prompts.dataset import dataset_location, read_split
from harness.prompts.field_values import FormatString
from harness.prompts.named import download
from harness.records import Message, Prompt
from harness.settings import PromptSettings
from harness.wording import Note, counted, suggest

# ~ Reads the fields of a benchmark's record, and names those that every benchmark adds to a prompt's `meta`.


TASK = "task"


class RecordFields:
    """A record that must be laid out as its benchmark's are."""

    def __init__(self, fields: Mapping[str, Any], benchmark: str) -> None:
        self._fields = fields
        self._benchmark = benchmark

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def text(self, name: str, default: str | None = None) -> str:
        value = self._fields[name] if name in self else default
        if not isinstance(value, str):
            raise self._error(name, "text")
        return value

    def texts(self, name: str) -> tuple[str, ...]:
        value = self._fields.get(name)
        items = value if isinstance(value, list) else [value]
        if not items or not all(type(item) in (str, int) for item in items):
            raise self._error(name, "a list of one or more texts")
        return tuple(map(str, items))

    def count(self, name: str, default: int) -> int:
        value = self._fields[name] if name in self else default
        if type(value) is not int or value < 1:
            raise self._error(name, "a whole number above 0")
        return value

    def meta(self, task: str, read: Collection[str]) -> dict[str, Any]:
        others = {name: value for name, value in self._fields.items() if name not in (*read, BENCHMARK, TASK)}
        return {BENCHMARK: self._benchmark, TASK: task, **others}

    def _error(self, name: str, expected: str) -> InputError:
        if name in self:
            return InputError(f"{name} must be {expected}.")
        return InputError(f"it has no {name}, which prompts={self._benchmark} needs.")


# ~ LongBench (arXiv 2308.14508). Its prompts are its authors' words, and so are downloaded.


EVEN_LENGTHS = "_e"  # ends the names of LongBench-E's sets, which have the prompts and scores of the others
_CONFIG = "https://raw.githubusercontent.com/THUDM/LongBench/2e00731f8d0bff23dc4325161044d0ed8af94c1e/LongBench/config"
_FORMATS = ("dataset2prompt.json", "56d22ad4f382169c2b8a11ff4c982a4a1bea096c8152b0f0b85b64686b157c30")
_LIMITS = ("dataset2maxlen.json", "72966b3c0933e214591637fb085798c5e687ebff4ddaab5d99bbc31120532022")
_UNTEMPLATED = ("trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p")
_CLASSIFYING = ("trec", "lsht")
_LONGBENCH_FIELDS = ("context", "input", "question", "answer_prefix", "answers", "max_new_tokens")


@dataclass(frozen=True)
class Protocol:
    formats: Mapping[str, str]
    limits: Mapping[str, int]
    sha256: str
    note: Note

    @classmethod
    def read(cls, folder: str | None, note: Note) -> Self:
        formats, formats_text = _read_by_set(folder, *_FORMATS, dict[str, str], "a prompt")
        limits, limits_text = _read_by_set(folder, *_LIMITS, dict[str, PositiveInt], "a number of tokens")
        return cls(formats, limits, text_sha256(formats_text + limits_text), note)

    def prompt(self, fields: RecordFields, name: str, number: int) -> Prompt:
        task = name.removesuffix(EVEN_LENGTHS)
        if not task:
            raise InputError("the record does not name its set. Name it as in prompts.subset=multi_news.")
        require_set(task)
        if task not in self.formats or task not in self.limits:
            raise InputError(f"the files in prompts.protocol_dir lack the prompt or the limit of {task}.")
        require_longbench_libraries(task)
        if task in _CLASSIFYING:
            fields.texts("all_classes")  # the score needs them
        return Prompt(
            fields.text("_id", f"{task}-{number}"),
            (self._joined(fields, task) if "question" in fields else self._formatted(fields, task),),
            category=task,
            meta=fields.meta(task, _LONGBENCH_FIELDS),
            references=(fields.texts("answers"),),
            max_new_tokens=self.limits[task],
            is_untemplated=task in _UNTEMPLATED,
            ends_at_newline=task == "samsum",
        )

    def _formatted(self, fields: RecordFields, task: str) -> Message:
        values = {name: fields.text(name) for name in ("context", "input")}
        format_string = FormatString(self.formats[task])
        text = format_string.fill(values)
        if not text:
            raise InputError("its context and its input are empty.")
        return Message(text, context_end=format_string.context_end(text, values))

    def _joined(self, fields: RecordFields, task: str) -> Message:
        """Joins the three parts in which the hub's copy holds a prompt.

        Its `context` runs on into the instruction. Ours ends where it does in LongBench's own files.
        """
        context = fields.text("context")
        text = context + fields.text("question")
        cue = fields.text("answer_prefix", "")
        # Where the cue is part of a set's inputs, the copy took it out of some sets and left it in others.
        if not (self.formats[task].endswith("{input}") and text.rstrip().endswith(cue.strip())):
            text += cue
        before, _, rest = self.formats[task].partition("{context}")
        after = rest.partition("{input}")[0]
        end = text.find(after, max(0, len(context) - len(after)), len(context) + len(after))
        if end < 0 or not text.startswith(before):
            self.note(f"Warning: the records of {task} hold prompts of their own, which are not the protocol's.")
            end = len(context)
        return Message(text, context_end=end)


def require_set(name: str) -> None:
    if name.removesuffix(EVEN_LENGTHS) not in LONGBENCH_SETS:
        raise InputError(f"LongBench has no set {name}. {suggest(name, LONGBENCH_SETS)}")


def _read_by_set(folder: str | None, name: str, sha256: str, shape: Any, entry: str) -> tuple[Any, str]:
    """Gives one of the protocol's files as data, and as text."""
    advice = "Name a folder that holds it by prompts.protocol_dir"
    file = Path(folder).expanduser() / name if folder else download(f"{_CONFIG}/{name}", sha256, advice)
    text = read_text(file)
    try:
        return TypeAdapter(shape).validate_json(text), text
    except ValidationError:
        raise InputError(f"{file} must be a JSON object with {entry} for each of LongBench's sets.") from None


# ~ RULER (arXiv 2404.06654), from the files that its generator writes or from kvpress's copy on the hub.


TASK_NAME = re.compile(
    r"(?<![a-z])(?:niah_(?:single_\d|multikey_\d|multivalue|multiquery)|vt|cwe|fwe|qa_\d)(?![a-z\d])"
)
_RULER_FIELDS = ("input", "outputs", "context", "question", "answer_prefix", "answer", "max_new_tokens")


class _Family(NamedTuple):
    question_start: str  # a pattern
    prefix_start: str
    max_new_tokens: int


_FAMILIES = {
    "niah": _Family(r"What (?:is|are)", "The special magic", 128),
    "vt": _Family("Question:", "Answer:", 30),
    "cwe": _Family("Question:", "Answer:", 120),
    "fwe": _Family("Question:", "Answer:", 50),
    "qa": _Family("Answer the question based on", "Answer:", 32),
}


def ruler_prompt(fields: RecordFields, task: str, number: int) -> Prompt:
    if not TASK_NAME.fullmatch(task):
        problem = f"RULER has no task {task}" if task else "neither the record nor the file's name tells its task"
        raise InputError(f"{problem}. Name it as in prompts.subset=niah_single_1.")
    family = _FAMILIES[task.partition("_")[0]]
    return Prompt(
        f"{task}-{number}",
        (_message(fields, family, task),),
        category=task,
        meta=fields.meta(task, _RULER_FIELDS),
        references=(fields.texts("answer" if "answer" in fields else "outputs"),),
        max_new_tokens=fields.count("max_new_tokens", family.max_new_tokens),
    )


def _message(fields: RecordFields, family: _Family, task: str) -> Message:
    prefix = fields.text("answer_prefix", "")
    if "context" in fields:
        context = fields.text("context")
        return Message(context + fields.text("question"), answer_prefix=prefix, context_end=len(context), is_split=True)
    text = fields.text("input")
    # The last question is the one that is asked. Some tasks begin with a worked example.
    starts = [match.start() for match in re.finditer(family.question_start, text)]
    if not starts:
        raise InputError(f"its input has no question of the task {task}.")
    prefix_start = text.rfind(family.prefix_start, starts[-1])
    if not prefix and prefix_start >= 0:  # older files keep the prefix in the input
        prefix = text[prefix_start:]
        text = text[:prefix_start]
    return Message(text, answer_prefix=prefix, context_end=starts[-1], is_split=True)


_RULER_LENGTH = "4096"  # that of kvpress's leaderboard

_MakePrompt = Callable[[RecordFields, str, int], Prompt]  # of a record, its task, and its number in that task
_Records = list[tuple[str, RecordFields]]  # each with its file and place


@dataclass(frozen=True)
class Benchmark:
    prompts: tuple[Prompt, ...]
    sha256: str
    notes: tuple[str, ...]
    pinned: Mapping[str, str | None]


@dataclass(frozen=True)
class _Part:
    """A file, or a subset of the hub's copy."""

    origin: str
    records: Sequence[Record]
    sha256: str
    task: str | None  # as its name tells


def read_benchmark(settings: PromptSettings) -> Benchmark:
    notes = list[str]()
    # On the hub, a subset of RULER is a length or a task.
    is_length = settings.benchmark == "ruler" and (settings.subset or "").isdigit()
    if is_length and settings.path:
        raise InputError("prompts.subset picks a length only on the hub. Give that length's folder as prompts.path.")
    wanted = None if is_length else settings.subset
    protocol = None
    if settings.benchmark == "longbench":
        if wanted:
            require_set(wanted)
        protocol = Protocol.read(settings.protocol_dir, notes.append)
    pinned: dict[str, str | None] = {}
    if settings.path:
        parts = list(_files(settings, notes.append))
    else:
        parts, pinned = _from_hub(settings, is_length, notes.append)
    by_task = _by_task(parts, str(settings.benchmark), wanted)
    if not by_task:
        raise InputError(f"{settings.path or settings.dataset} holds no prompts.")
    by_task = _selected(by_task, wanted, notes.append)
    make = protocol.prompt if protocol else ruler_prompt
    prompt_lists = [list(_prompts(task, records, make)) for task, records in by_task.items()]
    # The tasks take turns, so that prompts.limit takes equally many of each.
    prompts = tuple(filter(None, itertools.chain(*itertools.zip_longest(*prompt_lists))))
    _require_distinct_ids(prompts)
    notes.append(f"prompts={settings.benchmark}: {counted(len(prompts), 'prompt')} in {counted(len(by_task), 'task')}.")
    sha256 = text_sha256(" ".join([part.sha256 for part in parts] + [protocol.sha256 if protocol else ""]))
    return Benchmark(prompts, sha256, tuple(dict.fromkeys(notes)), pinned)


def _by_task(parts: Sequence[_Part], benchmark: str, wanted: str | None) -> dict[str, _Records]:
    by_task: dict[str, _Records] = defaultdict(list)
    origins: dict[str, str] = {}
    for part in parts:
        for place, values in part.records:
            where = f"{part.origin}, {place}"
            fields = RecordFields(values, benchmark)
            named_by = "dataset" if benchmark == "longbench" and "dataset" in fields else TASK
            try:
                task = fields.text(named_by, part.task or wanted or "")
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if part.task == task + EVEN_LENGTHS:
                task = part.task
            by_task[task].append((where, fields))
            if task and origins.setdefault(task, part.origin) != part.origin:
                raise InputError(
                    f"{origins[task]} and {part.origin} both hold the task {task}, and one score would mix them. "
                    "Give one file, or the folder of one length, as prompts.path."
                )
    return by_task


def _selected(by_task: dict[str, _Records], wanted: str | None, note: Note) -> dict[str, _Records]:
    if wanted is not None:
        if wanted not in by_task:
            raise InputError(f"These prompts have no task {wanted}. {suggest(wanted, by_task)}")
        return {wanted: by_task[wanted]}
    # LongBench's archive has both kinds of set in one folder.
    usual = {task: records for task, records in by_task.items() if not task.endswith(EVEN_LENGTHS)}
    if 0 < len(usual) < len(by_task):
        note(f"The sets of LongBench-E, whose names end in {EVEN_LENGTHS}, are left out. prompts.subset runs one.")
    return usual or by_task


def _prompts(task: str, records: _Records, make: _MakePrompt) -> Iterator[Prompt]:
    for number, (where, fields) in enumerate(records, start=1):
        try:
            yield make(fields, task, number)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None


def _require_distinct_ids(prompts: Sequence[Prompt]) -> None:
    seen = set[str]()
    for prompt in prompts:
        if prompt.id in seen:
            raise InputError(f"Two prompts have the id {prompt.id}. One of them is in {prompt.category}.")
        seen.add(prompt.id)


def _files(settings: PromptSettings, note: Note) -> Iterator[_Part]:
    path = Path(str(settings.path)).expanduser()
    files = sorted([*path.rglob("*.jsonl"), *path.rglob("*.jsonl.gz")]) if path.is_dir() else [path]
    for file in files:
        data = DataFile(file, file_type_of(file) or "json")
        records = data.records(Reading(file, ("context", "input"), note))
        yield _Part(str(file), records, data.sha256, _task_in_name(file, settings))


def _task_in_name(file: Path, settings: PromptSettings) -> str | None:
    if settings.benchmark == "ruler":  # its generator writes TASK/validation.jsonl
        return next(reversed(TASK_NAME.findall(f"{file.absolute().parent.name} {file.name}")), None)
    stem = file.name.partition(".")[0]
    return stem if stem.removesuffix(EVEN_LENGTHS) in LONGBENCH_SETS else None


def _from_hub(settings: PromptSettings, is_length: bool, note: Note) -> tuple[list[_Part], dict[str, str | None]]:
    """Gives the subsets, all at the commit of the first, and the keys that pin them."""
    if settings.dataset is None:
        raise InputError(f"prompts={settings.benchmark} needs prompts.dataset or prompts.path.")
    location = dataset_location(settings.dataset)
    if settings.benchmark == "ruler":
        subsets = [settings.subset if is_length else _RULER_LENGTH]
    else:
        subsets = [settings.subset] if settings.subset else list(LONGBENCH_SETS)
    parts = []
    pinned: dict[str, str | None] = {}
    for name in subsets:
        split = read_split(settings.model_copy(update={"subset": name, **pinned}), settings.split)
        for text in split.notes:
            note(text)
        pinned = {"dataset": location, "split": split.name, "revision": split.revision}
        task = name if settings.benchmark == "longbench" else None
        parts.append(_Part(f"{location} ({name})", split.records, split.sha256, task))
    return parts, pinned
