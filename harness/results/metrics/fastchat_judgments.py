"""Turns the rows of FastChat's judgment files into judgments, and joins them with those that a run has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from harness.errors import InputError
from harness.store.judgments import LOSS, TIE, WIN, Game, Judging, Judgment
from harness.store.saved_run import SavedRun
from harness.store.user_scores import Scores

SIDES = ("model_1", "model_2")


def judge_of(row: Mapping[str, Any]) -> str:
    """Gives the judge's name. FastChat writes the judge with the name of its prompt, as in ["gpt-4", "pair-v2"]."""
    judge = row.get("judge")
    return str((judge[0] if isinstance(judge, list) and judge else judge) or "")


def games_of(row: Mapping[str, Any], side: str) -> tuple[Game, ...]:
    """Gives a pairwise row's games as one side saw them, with the one in which it was assistant A first."""
    scores = dict.fromkeys(SIDES, LOSS) | {side: WIN, "tie": TIE, "error": None}
    games = []
    for game in ("g1", "g2"):
        winner = str(row[f"{game}_winner"]).strip().lower()
        if winner not in scores:
            raise InputError(f"{game}_winner is {row[f'{game}_winner']!r}, and must be model_1, model_2, tie or error.")
        games.append(Game(scores[winner], explanation_of(row, f"{game}_judgment")))
    return tuple(games if side == SIDES[0] else reversed(games))


def explanation_of(row: Mapping[str, Any], field: str) -> str:
    return str(row.get(field) or "").encode(errors="replace").decode()  # JSON can hold half of a character


def baseline_among(matches: Sequence[tuple[str, str]]) -> str | None:
    """Finds the model that several others were all set against, as in FastChat's mode `pairwise-baseline`."""
    seconds = {second for _, second in matches}
    return seconds.pop() if len(seconds) == 1 and len({first for first, _ in matches}) > 1 else None


def joined(added: Judging, earlier: Scores | None, run: SavedRun) -> Judging:
    """Keeps the earlier judgments of the turns that the file does not score, unless they are against others."""
    if earlier is None:
        return added
    before = earlier.judging
    if before is None:  # an earlier release stored the ratings alone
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
