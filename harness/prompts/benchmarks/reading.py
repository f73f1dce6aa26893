"""Reads RULER or LongBench from the hub, from a file, or from a folder of files."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.files.text import text_sha256
from harness.metrics.benchmarks import LONGBENCH_SETS
from harness.prompts.benchmarks.longbench import Protocol
from harness.prompts.benchmarks.ruler import TASK, ruler_prompt
from harness.prompts.dataset import dataset_location, read_split
from harness.readers import DataFile, Reading, Record, file_type_of
from harness.records import Prompt
from harness.settings import PromptSettings
from harness.wording import counted, suggest

_RULER_LENGTH = "4096"  # that of kvpress's leaderboard


@dataclass(frozen=True)
class Benchmark:
    prompts: tuple[Prompt, ...]
    sha256: str
    notes: tuple[str, ...]
    pinned: Mapping[str, str | None]


@dataclass(frozen=True)
class _Part:
    origin: str
    records: Sequence[Record]
    sha256: str
    task: str | None  # as its name tells


def read_benchmark(settings: PromptSettings) -> Benchmark:
    protocol = Protocol.read(settings.protocol_dir) if settings.benchmark == "longbench" else None
    # For RULER, a subset is a length or a task.
    wanted = None if (settings.subset or "").isdigit() and settings.path is None else settings.subset
    notes = list[str]()
    pinned: dict[str, str | None] = {}
    parts = list(_files(settings, notes) if settings.path else _from_hub(settings, pinned))

    by_task: dict[str, list[Prompt]] = defaultdict(list)
    numbers = Counter[str | None]()
    for part in parts:
        for place, fields in part.records:
            task = fields.get("task") or part.task or wanted
            numbers[task] += 1
            try:
                prompt = (protocol.prompt if protocol else ruler_prompt)(fields, task, numbers[task])
            except InputError as error:
                raise InputError(f"{part.origin}, {place}: {error}") from None
            except (KeyError, TypeError, ValueError) as error:
                cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else "a field is of another type"
                raise InputError(f"{part.origin}, {place}: {cause}, so it is not of {settings.benchmark}.") from None
            by_task[str(prompt.category)].append(prompt)
    if wanted is not None:
        task = wanted.removesuffix("_e")
        if task not in by_task:
            raise InputError(f"These prompts have no task {wanted}. {suggest(task, by_task)}")
        by_task = {task: by_task[task]}
    # The tasks take turns, so that prompts.limit takes equally many of each.
    prompts = tuple(filter(None, itertools.chain(*itertools.zip_longest(*by_task.values()))))
    if len({prompt.id for prompt in prompts}) < len(prompts) or not prompts:
        raise InputError(f"{settings.path or settings.dataset} holds no prompts, or holds one twice.")
    notes.append(f"{settings.benchmark}: {counted(len(prompts), 'prompt')} in {counted(len(by_task), 'task')}.")
    sha256 = text_sha256(" ".join([part.sha256 for part in parts] + [protocol.sha256 if protocol else ""]))
    return Benchmark(prompts, sha256, tuple(notes), pinned)


def _files(settings: PromptSettings, notes: list[str]) -> Iterator[_Part]:
    path = Path(str(settings.path)).expanduser()
    for file in sorted(path.rglob("*.jsonl")) if path.is_dir() else [path]:
        data = DataFile(file, file_type_of(file) or "json", notes.append)
        named = TASK.findall(f"{file.parent.name} {file.name}") if settings.benchmark == "ruler" else []
        records = data.records(Reading(file, ("context", "input"), notes.append))
        yield _Part(str(file), records, data.sha256, named[-1] if named else None)


def _from_hub(settings: PromptSettings, pinned: dict[str, str | None]) -> Iterator[_Part]:
    if settings.dataset is None:
        raise InputError(f"prompts={settings.benchmark} needs prompts.dataset or prompts.path.")
    location = dataset_location(settings.dataset)
    subset = settings.subset
    subsets: Sequence[str | None] = [subset] if subset else list(LONGBENCH_SETS)
    if settings.benchmark == "ruler":
        subsets = [subset if subset and subset.isdigit() else _RULER_LENGTH]
    for name in subsets:
        split = read_split(settings.model_copy(update={"subset": name, **pinned}), settings.split)
        pinned |= {"dataset": location, "split": split.name, "revision": split.revision}
        yield _Part(
            f"{location} ({name})", split.records, split.sha256, name if settings.benchmark == "longbench" else None
        )
