"""Reads RULER (arXiv 2404.06654) or LongBench (arXiv 2308.14508) from the hub, a file or a folder of files.

RULER comes as its generator writes it, or as kvpress's copy on the hub.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveInt, TypeAdapter, ValidationError

from harness.errors import InputError, error_prefix
from harness.files.data_files import DataFile, Record, file_type_of
from harness.files.readers import read_records
from harness.files.text import read_text, text_sha256
from harness.metrics.benchmarks import BENCHMARK, LONGBENCH_SETS, require_longbench_libraries
from harness.prompts.downloads import download, read_split
from harness.prompts.field_values import FormatString
from harness.records import Message, Prompt
from harness.settings import PromptSettings
from harness.wording import Note, counted, suggest

TASK = "task"

# LongBench's protocol.
_EVEN_LENGTHS = "_e"  # ends the names of LongBench-E's sets, which have the prompts and scores of the others
_CONFIG = "https://raw.githubusercontent.com/THUDM/LongBench/2e00731f8d0bff23dc4325161044d0ed8af94c1e/LongBench/config"
_FORMATS = ("dataset2prompt.json", "56d22ad4f382169c2b8a11ff4c982a4a1bea096c8152b0f0b85b64686b157c30")
_LIMITS = ("dataset2maxlen.json", "72966b3c0933e214591637fb085798c5e687ebff4ddaab5d99bbc31120532022")
_UNTEMPLATED = ("trec", "triviaqa", "samsum", "lsht", "lcc", "repobench-p")
_CLASSIFYING = ("trec", "lsht")
_LONGBENCH_FIELDS = ("context", "input", "question", "answer_prefix", "answers", "max_new_tokens")

_RULER_TASK = re.compile(
    r"(?<![a-z])(?:niah_(?:single_\d|multikey_\d|multivalue|multiquery)|vt|cwe|fwe|qa_\d)(?![a-z\d])"
)
_RULER_FIELDS = ("input", "outputs", "context", "question", "answer_prefix", "answer", "max_new_tokens")

_RULER_LENGTH = "4096"  # that of kvpress's leaderboard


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


class _Part(NamedTuple):
    """A file, or a subset of the hub's copy."""

    origin: str
    records: Sequence[Record]
    sha256: str
    task: str | None  # as its name tells


class _Fields:
    """A record that must be laid out as its benchmark's are."""

    def __init__(self, fields: Mapping[str, Any], benchmark: str, place: str) -> None:
        self.place = place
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


_ByTask = dict[str, list[_Fields]]


def read_benchmark(settings: PromptSettings, note: Note) -> tuple[tuple[Prompt, ...], str, dict[str, str | None]]:
    """The prompts come with the hash of all that was read, and with the keys that pin a copy on the hub."""
    # On the hub, a subset of RULER is a length or a task.
    is_length = settings.benchmark == "ruler" and (settings.subset or "").isdigit()
    if is_length and settings.path:
        raise InputError("prompts.subset picks a length only on the hub. Give that length's folder as prompts.path.")
    wanted = None if is_length else settings.subset
    longbench = None
    if settings.benchmark == "longbench":
        if wanted:
            _require_set(wanted)
        longbench = _LongBench(settings.protocol_dir, note)
    parts, pinned = (_from_files(settings, note), {}) if settings.path else _from_hub(settings, is_length, note)
    by_task = _by_task(parts, str(settings.benchmark), wanted)
    if not by_task:
        raise InputError(f"{settings.path or settings.dataset} holds no prompts.")
    by_task = _selected(by_task, wanted, note)
    prompts = _interleaved_prompts(by_task, longbench.prompt if longbench else _ruler_prompt)
    note(f"prompts={settings.benchmark}: {counted(len(prompts), 'prompt')} in {counted(len(by_task), 'task')}.")
    sha256 = text_sha256(" ".join([part.sha256 for part in parts] + [longbench.sha256 if longbench else ""]))
    return prompts, sha256, pinned


def _from_files(settings: PromptSettings, note: Note) -> list[_Part]:
    given = Path(str(settings.path)).expanduser()
    paths = sorted([*given.rglob("*.jsonl"), *given.rglob("*.jsonl.gz")]) if given.is_dir() else [given]
    parts = []
    for path in paths:
        file = DataFile(path, file_type_of(path) or "json", ("context", "input"), note)
        parts.append(_Part(str(path), read_records(file), file.sha256, _task_in_name(path, settings)))
    return parts


def _task_in_name(file: Path, settings: PromptSettings) -> str | None:
    if settings.benchmark == "ruler":  # its generator writes TASK/validation.jsonl
        return next(reversed(_RULER_TASK.findall(f"{file.absolute().parent.name} {file.name}")), None)
    stem = file.name.partition(".")[0]
    return stem if stem.removesuffix(_EVEN_LENGTHS) in LONGBENCH_SETS else None


def _from_hub(settings: PromptSettings, is_length: bool, note: Note) -> tuple[list[_Part], dict[str, str | None]]:
    """All the subsets are read at the commit of the first."""
    if settings.dataset is None:
        raise InputError(f"prompts={settings.benchmark} needs prompts.dataset or prompts.path.")
    if settings.benchmark == "ruler":
        subsets = [settings.subset if is_length else _RULER_LENGTH]
    else:
        subsets = [settings.subset] if settings.subset else list(LONGBENCH_SETS)
    parts = []
    pinned: dict[str, str | None] = {}
    for name in subsets:
        split = read_split(settings.model_copy(update={"subset": name, **pinned, "split": settings.split}), note)
        pinned = split.pinned
        task = name if settings.benchmark == "longbench" else None
        parts.append(_Part(f"{split.location} ({name})", split.records, split.sha256, task))
    return parts, pinned


def _by_task(parts: Sequence[_Part], benchmark: str, wanted: str | None) -> _ByTask:
    by_task: _ByTask = defaultdict(list)
    origins: dict[str, str] = {}
    for part in parts:
        for place, values in part.records:
            fields = _Fields(values, benchmark, f"{part.origin}, {place}")
            named_by = "dataset" if benchmark == "longbench" and "dataset" in fields else TASK
            with error_prefix(f"{fields.place}: "):
                task = fields.text(named_by, part.task or wanted or "")
            if part.task == task + _EVEN_LENGTHS:
                task = part.task
            by_task[task].append(fields)
            if task and origins.setdefault(task, part.origin) != part.origin:
                raise InputError(
                    f"{origins[task]} and {part.origin} both hold the task {task}, and one score would mix them. "
                    "Give one file, or the folder of one length, as prompts.path."
                )
    return by_task


def _selected(by_task: _ByTask, wanted: str | None, note: Note) -> _ByTask:
    if wanted is not None:
        if wanted not in by_task:
            raise InputError(f"These prompts have no task {wanted}. {suggest(wanted, by_task)}")
        return {wanted: by_task[wanted]}
    # LongBench's archive has both kinds of set in one folder.
    usual = {task: records for task, records in by_task.items() if not task.endswith(_EVEN_LENGTHS)}
    if 0 < len(usual) < len(by_task):
        note(f"The sets of LongBench-E, whose names end in {_EVEN_LENGTHS}, are left out. prompts.subset runs one.")
    return usual or by_task


def _interleaved_prompts(by_task: _ByTask, make: Callable[[_Fields, str, int], Prompt]) -> tuple[Prompt, ...]:
    """The tasks take turns, so that prompts.limit takes equally many of each."""
    numbered = []
    for task, records in by_task.items():
        for number, fields in enumerate(records, start=1):
            with error_prefix(f"{fields.place}: "):
                numbered.append((number, make(fields, task, number)))
    by_id: dict[str, Prompt] = {}
    for _, prompt in sorted(numbered, key=lambda pair: pair[0]):
        if by_id.setdefault(prompt.id, prompt) is not prompt:
            raise InputError(f"Two prompts have the id {prompt.id}. One of them is in {prompt.category}.")
    return tuple(by_id.values())


def _ruler_prompt(fields: _Fields, task: str, number: int) -> Prompt:
    if not _RULER_TASK.fullmatch(task):
        problem = f"RULER has no task {task}" if task else "neither the record nor the file's name tells its task"
        raise InputError(f"{problem}. Name it as in prompts.subset=niah_single_1.")
    family = _FAMILIES[task.partition("_")[0]]
    return Prompt(
        f"{task}-{number}",
        (_ruler_message(fields, family, task),),
        category=task,
        meta=fields.meta(task, _RULER_FIELDS),
        references=(fields.texts("answer" if "answer" in fields else "outputs"),),
        max_new_tokens=fields.count("max_new_tokens", family.max_new_tokens),
    )


def _ruler_message(fields: _Fields, family: _Family, task: str) -> Message:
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


class _LongBench:
    """Its prompts are its authors' words, and so are downloaded."""

    def __init__(self, folder: str | None, note: Note) -> None:
        self._formats, formats_text = _read_by_set(folder, *_FORMATS, dict[str, str], "a prompt")
        self._limits, limits_text = _read_by_set(folder, *_LIMITS, dict[str, PositiveInt], "a number of tokens")
        self._note = note
        self.sha256 = text_sha256(formats_text + limits_text)

    def prompt(self, fields: _Fields, name: str, number: int) -> Prompt:
        task = name.removesuffix(_EVEN_LENGTHS)
        if not task:
            raise InputError("the record does not name its set. Name it as in prompts.subset=multi_news.")
        _require_set(task)
        if task not in self._formats or task not in self._limits:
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
            max_new_tokens=self._limits[task],
            is_untemplated=task in _UNTEMPLATED,
            ends_at_newline=task == "samsum",
        )

    def _formatted(self, fields: _Fields, task: str) -> Message:
        values = {name: fields.text(name) for name in ("context", "input")}
        format_string = FormatString(self._formats[task])
        text = format_string.fill(values)
        if not text:
            raise InputError("its context and its input are empty.")
        return Message(text, context_end=format_string.context_end(text, values))

    def _joined(self, fields: _Fields, task: str) -> Message:
        """Joins the three parts in which the hub's copy holds a prompt.

        Its `context` runs on into the instruction. Ours ends where it does in LongBench's own files.
        """
        context = fields.text("context")
        text = context + fields.text("question")
        cue = fields.text("answer_prefix", "")
        # Where the cue is part of a set's inputs, the copy took it out of some sets and left it in others.
        if not (self._formats[task].endswith("{input}") and text.rstrip().endswith(cue.strip())):
            text += cue
        before, _, rest = self._formats[task].partition("{context}")
        after = rest.partition("{input}")[0]
        end = text.find(after, max(0, len(context) - len(after)), len(context) + len(after))
        if end < 0 or not text.startswith(before):
            self._note(f"Warning: the records of {task} hold prompts of their own, which are not the protocol's.")
            end = len(context)
        return Message(text, context_end=end)


def _require_set(name: str) -> None:
    if name.removesuffix(_EVEN_LENGTHS) not in LONGBENCH_SETS:
        raise InputError(f"LongBench has no set {name}. {suggest(name, LONGBENCH_SETS)}")


def _read_by_set(folder: str | None, name: str, sha256: str, shape: Any, entry: str) -> tuple[Any, str]:
    """Reads one of the protocol's files as data, and as text."""
    advice = "Name a folder that holds it by prompts.protocol_dir"
    file = Path(folder).expanduser() / name if folder else download(f"{_CONFIG}/{name}", sha256, advice)
    text = read_text(file)
    try:
        return TypeAdapter(shape).validate_json(text), text
    except ValidationError:
        raise InputError(f"{file} must be a JSON object with {entry} for each of LongBench's sets.") from None
