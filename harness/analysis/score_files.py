"""Reads scores from a file: the judgments of FastChat's judge, or a table with a column for each score."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.analysis.columns import ENDS, SUMMARY_COLUMNS, TURN_COLUMNS
from harness.analysis.judged import judged_text, metric_name, scores_of
from harness.errors import InputError
from harness.files.data_files import FILE_TYPES, DataFile, Record, file_type_of, folded, is_blank
from harness.files.readers import read_records
from harness.metrics.requested import BUILT_IN_NAMES
from harness.records import LABEL_COLUMNS, TurnKey
from harness.store.migration import RESERVED_NAMES
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN, Game, Judging, Judgment, Scores, add_scores, read_scores
from harness.wording import Note, counted, listed

_SIDES = ("model_1", "model_2")

_SHAPE = "A scores file has run_id, prompt_id and a column of numbers, or is the output of FastChat's judge."
_TABLE_NAMES = {column.name for column in (*TURN_COLUMNS, *SUMMARY_COLUMNS)} | {"extracted_answer"}
_TABLE_NAMES |= {name + end for name in BUILT_IN_NAMES for end in ENDS}
_NO_RATING = -1  # FastChat's, where the judge gave none


def add_outside_scores(path: Path, runs: Sequence[SavedRun], note: Note) -> None:
    """Nothing is stored unless the whole file can be read. A turn's new score replaces its old one."""
    score_file = _ScoreFile(path, runs, note)
    file_type = file_type_of(path)
    if file_type in (None, "text"):
        raise InputError(f"{path}: scores come as {listed([name for name in FILE_TYPES if name != 'text'], 'or')}.")
    score_file.take(read_records(DataFile(path, file_type, ("prompt_id", "question_id"), note)))
    turn_counts: Counter[str] = Counter()
    for run in runs:
        earlier = read_scores(run.path)
        source = {"file": path.name}
        scores = {}
        for name, values in score_file.found[run.path].items():
            before = earlier.get(name, Scores(source))
            # turns.csv repeats a judge's scores, and must not cost them their explanations.
            is_repeated = before.judging is not None and values.items() <= before.values.items()
            scores[name] = before if is_repeated else Scores(source, {**before.values, **values})
            turn_counts[name] += len(values)
        for name, judging in score_file.judgings(run).items():
            scores[name] = scores_of(_joined(judging, earlier.get(name), run), source)
            turn_counts[name] += len(judging.values)
        if scores:
            add_scores(run.path, scores)
    for name, count in turn_counts.items():
        note(f"{path}: {name} is added to {count:,} of {sum(len(run.turns) for run in runs):,} turns.")


class _ScoreFile:
    def __init__(self, path: Path, runs: Sequence[SavedRun], note: Note) -> None:
        self._path = path
        self._note = note
        self._runs = {run.run_id: run for run in runs}
        self._ambiguous_ids = {run.saved_id for run in runs if run.saved_id != run.run_id}
        self._turns = {run.path: {turn.key: turn for turn in run.turns} for run in runs}
        self._left_out: dict[str, int] = defaultdict(int)  # rows, by why
        self._other_runs: dict[str, None] = {}
        # By run and metric: the scores of a table's columns, and the judgments of FastChat's rows.
        self.found: dict[Path, dict[str, dict[TurnKey, float]]] = defaultdict(lambda: defaultdict(dict))
        self._judgments: dict[Path, dict[str, list[Judgment]]] = defaultdict(lambda: defaultdict(list))
        self._judges: dict[str, str] = {}
        self._matches: dict[str, list[tuple[str, str]]] = defaultdict(list)

    def judgings(self, run: SavedRun) -> dict[str, Judging]:
        found = {}
        for name, judgments in self._judgments[run.path].items():
            found[name] = Judging(self._judges[name], name in self._matches, tuple(judgments))
            # A rate against the others would not compare with theirs against it.
            if name in self._matches and _baseline_among(self._matches[name]) == run.saved_id:
                found[name] = Judging(self._judges[name], True, baseline_turns=tuple(found[name].values))
        return found

    def take(self, records: Sequence[Record]) -> None:
        rows = [Record(where, {folded(name): value for name, value in fields.items()}) for where, fields in records]
        columns = self._score_columns(rows)
        for where, row in rows:
            try:
                if "run_id" in row:
                    self._take_row(row, columns)
                elif _SIDES[0] in row:
                    self._take_pair(row)
                else:
                    self._take_judgment(row)
            except InputError as error:
                raise InputError(f"{self._path}, {where}: {error}") from None
        other_runs = ", ".join(list(self._other_runs)[:3])
        is_judged = any(judging.values for run in self._runs.values() for judging in self.judgings(run).values())
        if not (self.found or is_judged):
            hint = f"It is about {other_runs}, and these runs are {', '.join(list(self._runs)[:3])}."
            raise InputError(f"{self._path} holds no score for these runs. {hint if other_runs else _SHAPE}")
        repeats = self._repeats()
        if repeats:
            self._left_out["judged a turn again. As in FastChat, its verdicts are averaged"] = repeats
        for why, count in self._left_out.items():
            self._note(f"Warning: {self._path}: {counted(count, 'row')} {why.format(other_runs)}.")

    def _score_columns(self, rows: Sequence[Record]) -> list[tuple[str, str]]:
        """Each metric's name, with its column of scores.

        The columns of our tables are passed over, so that turns.csv with one more column can be read.
        """
        rows = [row for row in rows if "run_id" in row.fields]
        columns = dict.fromkeys(name for row in rows for name in row.fields)
        stored = [read_scores(run.path) for run in self._runs.values()]
        computed = {folded(name) for scores in stored for name in scores if "_target_" in scores[name].source}
        taken = RESERVED_NAMES | computed
        passed = {*TurnKey._fields, *LABEL_COLUMNS, "category"}
        passed.update(key for run in self._runs.values() for key in run.spec.by_key)
        if "response_ids" in columns:
            passed |= taken | (_TABLE_NAMES if "final_response" in columns else set())
        names: dict[str, str] = {}
        for column in columns:
            if column in passed or column.startswith("meta."):
                continue
            if re.fullmatch(r"column_\d+|unnamed:_\d+", column):
                self._note(f"{self._path}: a column has no heading, and is left out.")
            elif not any(_number(row.fields.get(column)) is not None for row in rows):
                self._note(f"{self._path}: the column {column} holds no numbers, and is left out.")
            else:
                name = re.sub(r"\W+", "_", column)
                if name in taken or name.endswith(ENDS[1:]):
                    name += "_score"
                if names.setdefault(name, column) != column:
                    raise InputError(f"{self._path}: the columns {names[name]} and {column} would both be {name}.")
        # A new one is what the user came for, and so goes first.
        return sorted(names.items(), key=lambda pair: any(pair[0] in scores for scores in stored))

    def _take_row(self, row: dict[str, Any], columns: Sequence[tuple[str, str]]) -> None:
        run = self._run(str(row["run_id"]).strip())
        if run is None:
            return
        if "prompt_id" not in row:
            raise InputError(f"there is no prompt_id. {_SHAPE}")
        key = self._key(run, row["prompt_id"], _index(row, "turn"), _index(row, "sample_index"))
        second_keys = {"turn": TurnKey(key.prompt_id, 1, 0), "sample_index": TurnKey(key.prompt_id, 0, 1)}
        for part, second in second_keys.items():
            if part not in row and second in self._turns[run.path]:
                raise InputError(f"there is no {part}, and the prompt {key.prompt_id} has several. Add that column.")
        for name, column in columns:
            if is_blank(row.get(column)):
                continue
            value = _number(row[column])
            if value is None:
                raise InputError(f"{column} is {row[column]!r}. Write a number such as 7.5, or leave it empty.")
            if not math.isnan(value):
                if key in self.found[run.path][name]:
                    raise InputError(f"{key} is scored twice.")
                self.found[run.path][name][key] = value

    def _take_judgment(self, row: dict[str, Any]) -> None:
        _require_fields(row, "question_id", "model", "score")
        run = self._run(str(row["model"]))
        if run is None:
            return
        key = self._judged_key(run, row)
        score = _number(row["score"])
        if score is None:
            raise InputError(f"the score {row['score']!r} is no number.")
        if score == _NO_RATING or math.isnan(score):
            self._left_out["had no rating, and count for nothing"] += 1
            score = None
        self._add(run, row, Judgment(key, (Game(score, _explanation_of(row, "judgment")),)))

    def _take_pair(self, row: dict[str, Any]) -> None:
        _require_fields(row, "question_id", *_SIDES, "g1_winner", "g2_winner")
        names = [str(row[side]) for side in _SIDES]
        runs = [self._find_run(name) for name in names]
        if not any(runs):
            self._run(names[0])
            return
        ids = [run.saved_id if run else name for run, name in zip(runs, names, strict=True)]
        if ids[0] == ids[1]:
            raise InputError(f"{names[0]} is set against itself.")
        self._matches[metric_name(_judge_of(row), is_pairwise=True)].append((ids[0], ids[1]))
        for side, run, other, opponent in zip(_SIDES, runs, runs[::-1], ids[::-1], strict=True):
            if run is not None:
                turn = self._turns[other.path][self._judged_key(other, row)] if other else None
                characters = len(judged_text(turn)) if turn else None
                self._add(run, row, Judgment(self._judged_key(run, row), _games_of(row, side), opponent, characters))

    def _judged_key(self, run: SavedRun, row: dict[str, Any]) -> TurnKey:
        """Finds the turn that a judgment is about. FastChat counts turns from 1, and judges the first sample."""
        question = row["question_id"]
        if isinstance(question, float) and question.is_integer():  # as pandas may write it
            question = int(question)
        return self._key(run, question, _index(row, "turn", first=1), 0)

    def _add(self, run: SavedRun, row: dict[str, Any], judgment: Judgment) -> None:
        name = metric_name(_judge_of(row), is_pairwise=judgment.opponent is not None)
        self._judges[name] = _judge_of(row)
        self._judgments[run.path][name].append(judgment)

    def _repeats(self) -> int:
        """Counts the verdicts that are not the first on their turn. Both sides of a pair hold the same ones."""
        counts: Counter[object] = Counter()
        for run in self._runs.values():
            counts |= Counter(
                (name, judgment.key, frozenset((run.saved_id, judgment.opponent)))
                for name, judgments in self._judgments[run.path].items()
                for judgment in judgments
                if judgment.score is not None
            )
        return counts.total() - len(counts)

    def _find_run(self, name: str) -> SavedRun | None:
        """Finds a run by its id, or by the model id of its export, which ends in that."""
        run_id = name.rpartition("-")[2]
        if run_id in self._ambiguous_ids:
            raise InputError(f"two of these folders hold the run {run_id}. Add the scores to one folder at a time.")
        return self._runs.get(run_id)

    def _run(self, name: str) -> SavedRun | None:
        """Finds a row's run, and counts the row as left out if it has none."""
        run = self._find_run(name)
        if run is None:
            self._left_out["were about other runs or models, such as {}"] += 1
            self._other_runs[name] = None
        return run

    def _key(self, run: SavedRun, prompt_id: object, turn: int, sample: int) -> TurnKey:
        # turns.csv puts an apostrophe before an id that looks like a formula.
        for key in (TurnKey(name, turn, sample) for name in (str(prompt_id), str(prompt_id).removeprefix("'"))):
            if key in self._turns[run.path]:
                return key
        raise InputError(f"the run has no {key}. In the tables, turns and samples count from 0.")


def _judge_of(row: Mapping[str, Any]) -> str:
    """FastChat writes the judge with the name of its prompt, as in ["gpt-4", "pair-v2"]."""
    judge = row.get("judge")
    return str((judge[0] if isinstance(judge, list) and judge else judge) or "")


def _games_of(row: Mapping[str, Any], side: str) -> tuple[Game, ...]:
    """A pairwise row's games as one side saw them, with the one in which it was assistant A first."""
    scores = dict.fromkeys(_SIDES, LOSS) | {side: WIN, "tie": TIE, "error": None}
    games = []
    for game in ("g1", "g2"):
        winner = str(row[f"{game}_winner"]).strip().lower()
        if winner not in scores:
            raise InputError(f"{game}_winner is {row[f'{game}_winner']!r}, and must be model_1, model_2, tie or error.")
        games.append(Game(scores[winner], _explanation_of(row, f"{game}_judgment")))
    return tuple(games if side == _SIDES[0] else reversed(games))


def _explanation_of(row: Mapping[str, Any], field: str) -> str:
    return str(row.get(field) or "").encode(errors="replace").decode()  # JSON can hold half of a character


def _baseline_among(matches: Sequence[tuple[str, str]]) -> str | None:
    """Finds the model that several others were all set against, as in FastChat's mode `pairwise-baseline`."""
    seconds = {second for _, second in matches}
    return seconds.pop() if len(seconds) == 1 and len({first for first, _ in matches}) > 1 else None


def _joined(added: Judging, earlier: Scores | None, run: SavedRun) -> Judging:
    """Keeps the earlier judgments of the turns that the file does not score, unless they are against others."""
    if earlier is None:
        return added
    before = earlier.judging
    if before is None:  # they came from a column of numbers
        ratings = (Judgment(key, (Game(value),)) for key, value in earlier.values.items())
        before = Judging(added.judge, is_pairwise=False, judgments=tuple(ratings))
    if (before.is_pairwise, set(before.opponents)) != (added.is_pairwise, set(added.opponents)):
        return added
    scored = added.values.keys()
    kept = [judgment for judgment in before.judgments if judgment.key not in scored]
    kept_keys = {judgment.key for judgment in kept}
    new = [judgment for judgment in added.judgments if judgment.key not in kept_keys]
    places = {turn.key: place for place, turn in enumerate(run.turns)}
    judgments = sorted((*kept, *new), key=lambda judgment: places.get(judgment.key, len(places)))
    baseline_turns = dict.fromkeys((*before.baseline_turns, *added.baseline_turns))
    return replace(added, judgments=tuple(judgments), baseline_turns=tuple(baseline_turns))


def _require_fields(row: Mapping[str, Any], *names: str) -> None:
    if not row.keys() >= set(names):
        raise InputError(f"its fields are {', '.join(row)}. {_SHAPE}")


def _index(row: dict[str, Any], name: str, first: int = 0) -> int:
    number = _number(row.get(name, first))
    if number is None or not number.is_integer():
        raise InputError(f"{name} is {row[name]!r}, and must be a whole number.")
    return int(number) - first


def _number(value: Any) -> float | None:
    """None for what is no number, and NaN where a program wrote that for a missing value."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
        return None if math.isinf(number) else number
    return None
