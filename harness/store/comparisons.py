"""What a run has stored of its comparison with a baseline: its cache's predictions, and the timed steps."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PositiveInt, TypeAdapter, model_validator

from harness.errors import writing
from harness.files.text import text_sha256
from harness.files.writing import append, write_json
from harness.records import Predictions, TurnRecord
from harness.store.contexts import MissingContextError
from harness.store.layout import TEACHER_FORCED, TIMINGS, run_lock
from harness.store.migration import migrate_lap
from harness.store.parsing import DAMAGE, read_stored
from harness.store.saved_run import SavedRun, once_a_run

# Begins a hash that took long ids by their own hash, and so needs none of them read.
_UNREAD = "v3_"
_ALL_IDS = attrgetter("added_ids")


@dataclass(frozen=True)
class Floor:
    """The mean KL between two passes of the baseline that differ only in their rounding."""

    kl: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    tokens: PositiveInt

    @classmethod
    def of(cls, by_token: Sequence[float]) -> Self | None:
        finite = list(filter(math.isfinite, by_token))
        return cls(math.fsum(finite) / len(finite), len(finite)) if finite else None


@dataclass(frozen=True)
class PredictedConversation:
    """What a run's cache predicted for a baseline's tokens. It is a line in a file beside the journal."""

    turns: Sequence[Predictions]  # one for each of the baseline's
    evicted: bool  # by either cache
    floor: Floor | None


@dataclass(frozen=True)
class _Line:
    stream_sha256: str
    turns: list[Predictions]
    evicted: bool
    floor: Floor | None = None


_LINE = TypeAdapter(_Line)
PREDICTED_TURN = b'"agrees"'  # stands once in a line for each of its turns


def conversation_sha256(baseline: SavedRun, turns: Sequence[TurnRecord]) -> str:
    """Hashes a conversation's run and tokens, so that no line is taken for another baseline's."""
    if not any(turn.added.is_long for turn in turns):
        return _hash_of(baseline, turns, _ALL_IDS)
    return _UNREAD + _hash_of(baseline, turns, attrgetter("added.sha256"))


def _hash_of(baseline: SavedRun, turns: Sequence[TurnRecord], added: Callable[[TurnRecord], Any]) -> str:
    ids = [[turn.conversation, turn.kept_tokens, added(turn), turn.response_ids] for turn in turns]
    return text_sha256(json.dumps([baseline.saved_id, ids]))


@once_a_run
def _earlier_hashes(baseline: SavedRun) -> dict[str, str]:
    """The hash that each long conversation had before format 3, by today's. This reads their ids."""
    earlier = {}
    for sha256, turns in conversations_of(baseline).items():
        if sha256.startswith(_UNREAD):
            with suppress(MissingContextError):
                earlier[sha256] = _hash_of(baseline, turns, _ALL_IDS)
    return earlier


def with_present_hashes(
    stored: dict[str, PredictedConversation], baselines: Iterable[SavedRun]
) -> dict[str, PredictedConversation]:
    """Moves the baselines' conversations that were stored before format 3 to the hashes that they have now."""
    baselines = list(baselines)
    unknown = {sha256 for sha256 in stored if not sha256.startswith(_UNREAD)}.difference(
        *map(conversations_of, baselines)
    )
    moved: dict[str, str] = {}
    for baseline in baselines:
        if unknown - moved.keys():
            moved |= {earlier: sha256 for sha256, earlier in _earlier_hashes(baseline).items()}
    return {moved.get(sha256, sha256): conversation for sha256, conversation in stored.items()}


@once_a_run
def conversations_of(baseline: SavedRun) -> dict[str, list[TurnRecord]]:
    """Each conversation under its hash."""
    groups = (list(group) for _, group in itertools.groupby(baseline.turns, key=lambda turn: turn.conversation))
    return {conversation_sha256(baseline, turns): turns for turns in groups}


def turns_in_conversations(baseline: SavedRun, hashes: Iterable[str]) -> int:
    return sum(len(conversations_of(baseline)[sha256]) for sha256 in hashes)


def read_predictions(run: Path) -> dict[str, PredictedConversation]:
    """The stored conversations by their hash.

    A line that is torn or damaged is left out, and so is made again.
    """
    found = {}
    if (run / TEACHER_FORCED).is_file():
        for line in read_stored(run / TEACHER_FORCED).split(b"\n"):
            with suppress(*DAMAGE):
                stored = _LINE.validate_json(line, strict=True)
                # The parser reads a number that is too large as an infinity, which is stored as a word.
                has_overflow = any(map(_has_infinity, stored.turns)) and b"Infinity" not in line
                if stored.turns and all(map(_is_whole, stored.turns)) and not has_overflow:
                    found[stored.stream_sha256] = PredictedConversation(stored.turns, stored.evicted, stored.floor)
    return found


def count_predicted_turns(run: Path) -> int:
    """Counts the turns without parsing them, whichever baseline they are of."""
    return read_stored(run / TEACHER_FORCED).count(PREDICTED_TURN) if (run / TEACHER_FORCED).is_file() else 0


def _has_infinity(turn: Predictions) -> bool:
    return math.isinf(sum(turn.kl) + sum(turn.nll) + sum(turn.baseline_nll))


def _is_whole(turn: Predictions) -> bool:
    return len(turn.kl) == len(turn.agrees) <= len(turn.nll) == len(turn.baseline_nll)


def predictions_for(run: Path, baseline: SavedRun) -> dict[str, PredictedConversation]:
    """A line that does not fit its turns is damaged too."""
    conversations = conversations_of(baseline)
    stored = with_present_hashes(read_predictions(run), [baseline])
    return {sha256: stored[sha256] for sha256, turns in conversations.items() if _fits(stored.get(sha256), turns)}


def _fits(predicted: PredictedConversation | None, turns: Sequence[TurnRecord]) -> bool:
    if predicted is None or len(predicted.turns) != len(turns):
        return False
    # There are fewer where the run's context ends first.
    pairs = zip(predicted.turns, turns, strict=True)
    return all(len(forced.nll) <= len(turn.response_ids or turn.added) for forced, turn in pairs)


def append_predictions(run: Path, stream_sha256: str, conversation: PredictedConversation) -> None:
    line = json.dumps({"stream_sha256": stream_sha256, **vars(conversation)}, default=vars)
    with writing(run / TEACHER_FORCED), run_lock(run):
        append(run / TEACHER_FORCED, f"\n{line}".encode())  # the newline ends a line that a kill left torn


_Seconds = Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)]


class Lap(BaseModel):
    """Consecutive steps of one batch. The two lists are paired."""

    rows: PositiveInt
    context_tokens: float  # the mean over the rows, as the lap began
    run_s: _Seconds
    baseline_s: _Seconds
    is_disturbed: bool = False  # in some step, another program took a core each time that it was tried

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return migrate_lap(stored)

    @model_validator(mode="after")
    def _is_paired(self) -> Self:
        if len(self.run_s) != len(self.baseline_s):
            raise ValueError("the two runs have different numbers of steps")
        return self


class Timing(BaseModel):
    """The steps that were timed in turns with one baseline's."""

    laps: list[Lap]
    device: str
    hardware: dict[str, Any]


_BY_BASELINE = TypeAdapter(dict[str, Timing])


def read_timing(run: SavedRun, baseline: SavedRun) -> Timing | None:
    stored = _read(run.path)
    timing = stored.get(_key(baseline)) if stored else None
    if timing is None and not all(key.startswith(_UNREAD) for key in stored):
        earlier = _earlier_hashes(baseline)
        return stored.get(text_sha256(" ".join(earlier.get(sha256, sha256) for sha256 in conversations_of(baseline))))
    return timing


def save_timing(run: SavedRun, baseline: SavedRun, timing: Timing) -> None:
    with writing(run.path / TIMINGS), run_lock(run.path):
        write_json(run.path / TIMINGS, _BY_BASELINE.dump_python(_read(run.path) | {_key(baseline): timing}))


def drop_timings(run: SavedRun) -> None:
    with writing(run.path / TIMINGS), run_lock(run.path):
        (run.path / TIMINGS).unlink(missing_ok=True)


def _key(baseline: SavedRun) -> str:
    """Hashes the baseline's id and tokens, so that a timing lapses when its baseline goes on."""
    hashes = " ".join(conversations_of(baseline))
    return (_UNREAD if _UNREAD in hashes else "") + text_sha256(hashes)


def _read(run: Path) -> dict[str, Timing]:
    """Reads a run's timings. A damaged file counts as empty, and so its timings are made again."""
    if not (run / TIMINGS).is_file():
        return {}
    try:
        return _BY_BASELINE.validate_json(read_stored(run / TIMINGS))
    except DAMAGE:
        return {}
