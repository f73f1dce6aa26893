"""Sets the disk that a plan still needs beside what is free, before anything is written."""

import os
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import psutil

from harness.config.compose import Sweep
from harness.content import Text
from harness.errors import InputError
from harness.records import Message
from harness.runner.plan import Plan, PlannedRun
from harness.store.layout import DEFAULT_FOLDER, JOURNAL
from harness.store.sizes import LEAST_PACKED_COPIES, folder_bytes, least_turn_bytes
from harness.wording import Note, in_bytes

# They may store far less than is written, so nothing is certain there.
_COMPRESSING = ("zfs", "btrfs", "bcachefs")
_SAMPLED_TEXTS = 32
_SAMPLED_CHARACTERS = 100_000
# A server's answer is kept as text, with no figures for each token.
_TEXT_ONLY = 1 / 8
# Of what the prompts take. The rest is in the tables, which are written anew.
_STORED_ONCE = 2 / 3

# With no counts, it gives what the report takes.
_nothing = partial(folder_bytes, prompts=0, characters=0, tokens=0, runs=0, turns=0, answer_tokens=0, compared_runs=0)


@dataclass(frozen=True)
class DiskNeed:
    place: Path
    least: int  # whatever the answers are
    most: int  # if each is as long as it may be
    free: int | None  # None where the file system does not tell

    @classmethod
    def of(cls, plan: Plan, sweep: Sweep) -> Self:
        place = Path(sweep.out or DEFAULT_FOLDER).expanduser()
        left = plan.unfinished()
        least = most = 0.0
        for sha256 in dict.fromkeys(run.prompts_sha256 for run in left):
            runs = {run: turns for run, turns in left.items() if run.prompts_sha256 == sha256}
            earlier = [run for run in plan.saved.values() if run.manifest.prompts_sha256 == sha256]
            stored = max((run.turn_count / (run.manifest.planned_turns or 1) for run in earlier), default=0)
            least += _least(runs, are_prompts_new=not earlier)
            most += _most(runs, min(1, stored), is_compared=len(plan.runs) + len(plan.saved) > 1)
        if sweep.search is not None and left:  # the plan holds the corners of its space, and not its trials
            least, most = 0, most * sweep.plugins.config.hydra.sweeper.n_trials / len(left)
        if left:
            # The tables of the saved turns are written again, beside the old ones. They are smaller than the journals.
            most += _nothing() + sum((run.path / JOURNAL).stat().st_size for run in plan.saved.values())
        return cls(place, int(least), int(max(least, most)), _free_bytes(place))

    def check(self, note: Note) -> None:
        """Refuses a sweep that cannot fit, and warns of one that may not."""
        if self.free is None or self.most <= self.free:
            return
        room = f"{self.place} has {in_bytes(self.free)} free"
        choices = "Free some space, name another disk by out=DIR, or take fewer runs or prompts (prompts.limit)."
        if self.least > self.free and not _may_compress(self.place):
            needed = f"at least {in_bytes(self.least)} of disk and up to about {in_bytes(self.most)}"
            raise InputError(f"This sweep needs {needed}, but {room}.\n{choices}")
        note(
            f"Warning: this sweep may take up to about {in_bytes(self.most)} of disk, and {room}. "
            "If the disk fills, it stops, and `resume` goes on once there is room."
        )


def _messages(run: PlannedRun) -> list[Message]:
    return [message for prompt in run.driver.prompts for message in prompt.turns]


def _most(left: dict[PlannedRun, int], stored_share: float, is_compared: bool) -> float:
    """For runs with the same prompts, each with the turns that it has left."""
    messages = set(_messages(next(iter(left))))
    texts = partial(_nothing, prompts=len(messages), characters=sum(len(message.whole) for message in messages))
    ids = {}  # they are stored once for each way of encoding the prompts
    total = 0.0
    for run, turns in left.items():
        tokens, answers = run.driver.most_tokens()
        answers = answers if run.spec.model.capabilities.has_logits else int(answers * _TEXT_ONLY)
        once = texts(tokens=tokens)
        ids[run.spec.model.name, repr(run.spec.template), tokens] = once - texts()
        of_run = {"turns": turns, "answer_tokens": answers * turns // run.driver.turn_count}
        total += texts(tokens=tokens, runs=1, compared_runs=is_compared, **of_run) - once
    return total + (1 - _STORED_ONCE * stored_share) * (texts() - _nothing() + sum(ids.values()))


def _least(left: dict[PlannedRun, int], are_prompts_new: bool) -> float:
    first = next(iter(left))
    messages = _messages(first)
    has_whole_prompts = not first.spec.task.scores_text  # of a scored text, only the start is journalled
    # The turns that are left may be those with the shortest prompts.
    least = sorted(least_turn_bytes(has_whole_prompts * len(message.whole)) for message in messages)
    total = 0.0
    for run, turns in left.items():
        samples = run.driver.turn_count // len(messages)
        total += samples * sum(least[: turns // samples])
    return total + LEAST_PACKED_COPIES * _packed_bytes(messages) if are_prompts_new and has_whole_prompts else total


def _packed_bytes(messages: Sequence[Message]) -> int:
    """The distinct long texts once they are compressed, which shrinks a repeated filler a hundredfold."""
    distinct = {hash(message.whole[: message.context_end]): message for message in messages}
    lengths = {message: message.context_end or len(message.whole) for message in distinct.values()}
    long = [message for message, length in lengths.items() if length > Text.most_inline]
    step = max(1, len(long) / _SAMPLED_TEXTS)
    sampled = [long[int(number * step)] for number in range(min(len(long), _SAMPLED_TEXTS))]
    parts = [message.whole[: min(lengths[message], _SAMPLED_CHARACTERS)] for message in sampled]
    packed = sum(len(zlib.compress(Text.encode(part))) for part in parts)
    return packed * sum(lengths[message] for message in long) // max(1, sum(map(len, parts)))


def _existing(place: Path) -> Path:
    place = Path(os.path.realpath(place))
    return next(path for path in (place, *place.parents) if os.access(path, os.F_OK))


def _free_bytes(place: Path) -> int | None:
    try:
        usage = shutil.disk_usage(_existing(place))
    except OSError:
        return None
    return usage.free if usage.total else None  # some mounts of object stores say that they have no size


def _may_compress(place: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if _existing(place).is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(mounts, key=lambda mount: len(mount.mountpoint)).fstype in _COMPRESSING
