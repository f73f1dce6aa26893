"""A run's scores that its journal cannot give again: those of a user's metric, and those of a judge."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from harness.errors import InputError, writing
from harness.files.writing import append, cut_to_whole_lines, write_text
from harness.records import TurnKey
from harness.store.layout import SCORES, VERDICTS, scores_lock
from harness.store.manifest import SavedCode
from harness.store.parsing import DAMAGE, describe_damage, parse_object, read_stored

WIN = 1.0
TIE = 0.5
LOSS = 0.0


@dataclass(frozen=True)
class Game:
    """One reply of the judge."""

    score: float | None  # a rating, or this run's WIN, TIE or LOSS; None if the verdict failed
    explanation: str = ""
    fault: str | None = None  # why no reply came
    is_cut: bool = False  # by a limit on its length
    is_quoted: bool = False  # the words of its verdict are those of the prompt


@dataclass(frozen=True)
class Judgment:
    """One turn's rating, or its two games against an opponent: first as assistant A, then as B."""

    key: TurnKey
    games: tuple[Game, ...]
    opponent: str | None = None  # a run's id, or the name of a model from outside
    opponent_characters: int | None = None

    @property
    def score(self) -> float | None:
        """A win needs both games, and games that disagree are a tie. One failure drops the pair."""
        scores = {game.score for game in self.games}
        if None in scores:
            return None
        return scores.pop() if len(scores) == 1 else TIE


@dataclass(frozen=True)
class Judging:
    judge: str
    is_pairwise: bool
    judgments: tuple[Judgment, ...] = ()
    # In a baseline, the turns that others were judged against. It ties with itself on those.
    baseline_turns: tuple[TurnKey, ...] = ()
    left_out: dict[str, int] = field(default_factory=dict)  # turns that the judge was not asked about, by why
    protocol: str | None = None  # a hash of the judge and its prompts; None for a file's judgments
    served_models: tuple[str, ...] = ()  # as the judge's server named them in its replies
    series: str | None = None  # of its verdicts

    @property
    def values(self) -> dict[TurnKey, float]:
        """Each turn's score. A turn that was judged several times has their mean."""
        scores = defaultdict(list)
        for judgment in self.judgments:
            if judgment.score is not None:
                scores[judgment.key].append(judgment.score)
        return dict.fromkeys(self.baseline_turns, TIE) | {key: fmean(values) for key, values in scores.items()}

    @property
    def opponents(self) -> list[str]:
        return list(dict.fromkeys(judgment.opponent for judgment in self.judgments if judgment.opponent))


_HASHES = TypeAdapter(dict[str, str])
_JUDGING: TypeAdapter[Judging | None] = TypeAdapter(Judging | None)


@dataclass(frozen=True)
class Scores:
    source: Mapping[str, Any]  # a metric's _target_ and arguments, or the file that the scores came from
    values: Mapping[TurnKey, float] = field(default_factory=dict)  # empty for a built-in metric that was asked for
    turns: int | None = None  # how many the run had when a metric was computed
    # What a metric was computed from: its code, the whole journal, and the samples of each prompt's turn.
    code_sha256: str | None = None
    code_files: Mapping[str, str] = field(default_factory=dict)  # the hash of each copied source, by its path
    data_files: Mapping[str, str] = field(default_factory=dict)  # the same for the files that the code read
    why_no_source: str | None = None  # where its copy was refused
    journal_sha256: str | None = None
    answer_hashes: Sequence[str] = ()
    kind: Mapping[str, Any] | None = None  # the fields of the `Kind` that it declares
    failure: str | None = None  # where and why it raised, if it did on some turns
    judging: Judging | None = None  # the verdicts that a judge's scores follow from

    @property
    def saved_code(self) -> SavedCode | None:
        return SavedCode(sha256=str(self.code_sha256), files=dict(self.code_files)) if self.code_files else None

    def is_same_version(self, other: "Scores") -> bool:
        """Tells whether two runs' scores of a user's metric come from the same code, arguments and data."""
        has_same_data = all(other.data_files.get(path, sha256) == sha256 for path, sha256 in self.data_files.items())
        return (self.source, self.code_sha256) == (other.source, other.code_sha256) and has_same_data


def read_scores(run: Path) -> dict[str, Scores]:
    """The scores by name, the latest first."""
    if not (run / SCORES).is_file():
        return {}
    data = read_stored(run / SCORES)
    try:
        return {name: _parsed(stored) for name, stored in parse_object(data).items()}
    except DAMAGE as error:
        raise InputError(f"{run / SCORES} is damaged. Delete it, and add its scores again by `report`.") from error


def _parsed(stored: dict[str, Any]) -> Scores:
    stored["values"] = dict(map(_score, stored["values"]))
    stored["judging"] = _JUDGING.validate_python(stored.get("judging"))
    stored["data_files"] = _HASHES.validate_python(stored.get("data_files", {}))
    scores = Scores(**stored)
    _ = scores.saved_code  # it refuses a path that leaves the folder
    return scores


def _as_data(scores: Scores) -> dict[str, Any]:
    values = [[*key, value] for key, value in scores.values.items()]
    return vars(scores) | {"values": values, "judging": _JUDGING.dump_python(scores.judging)}


def _score(row: list[Any]) -> tuple[TurnKey, float]:
    prompt_id, turn, sample, value = row
    return TurnKey(prompt_id, turn, sample), value if isinstance(value, bool) else float(value)


def add_scores(run: Path, added: Mapping[str, Scores]) -> None:
    """Stores these scores ahead of the others, in place of any with the same name."""
    with writing(run / SCORES), scores_lock(run):
        earlier = read_scores(run)
        merged = dict(added) | {name: scores for name, scores in earlier.items() if name not in added}
        if list(merged.items()) == list(earlier.items()):
            return
        stored = {name: _as_data(scores) for name, scores in merged.items()}
        write_text(run / SCORES, json.dumps(stored, default=repr) + "\n")


@dataclass(frozen=True)
class VerdictRecord:
    """A line of a run's journal of verdicts: one reply of a judge, with the prompt that it answers."""

    request: str  # a hash of the judge's name or files, and of all that it was sent
    judge: str
    prompt_id: str
    turn: int
    sample_index: int
    system: str
    prompt: str
    explanation: str
    is_cut: bool  # by a limit on its length
    served_model: str | None
    time: str
    fingerprint: str | None = None  # the server's `system_fingerprint`
    # Hashes of the server's address, and of its host and the weights that it named.
    address_sha256: str | None = None
    weights_sha256: str | None = None
    series: str | None = None  # shared by the verdicts of one judge, where no hash pins its weights


_RECORD = TypeAdapter(VerdictRecord)


def read_verdicts(run: Path) -> list[VerdictRecord]:
    """What follows the last newline was cut short by a kill."""
    file = _verdicts_file(run)
    lines = read_stored(file).split(b"\n")[:-1] if file.exists() else []
    verdicts = []
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            record = _RECORD.validate_python(parse_object(line))
        except DAMAGE as error:
            damage = describe_damage(f"{file}, line {number}", error)
            raise InputError(f"{damage} Delete that line, and the judge is asked again.") from None
        verdicts.append(record)
    return verdicts


def prepare_verdicts(run: Path) -> None:
    """Drops a line that was cut short. A folder that cannot be written shows here, before a verdict is paid for."""
    cut_to_whole_lines(_verdicts_file(run))


def append_verdict(run: Path, record: VerdictRecord) -> None:
    append(run / VERDICTS, json.dumps(vars(record)).encode() + b"\n")


def _verdicts_file(run: Path) -> Path:
    if (run / VERDICTS).is_symlink():  # in someone else's folder, it could lead to any file of the user's
        raise InputError(f"{run / VERDICTS} is a link. Put a copy of its file in its place, or delete it.")
    return run / VERDICTS
