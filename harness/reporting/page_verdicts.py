"""The judges' verdicts and explanations that the page shows with each answer."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from harness.records import TurnKey
from harness.results.judged.scores import judged_runs
from harness.results.metrics.run_metrics import RunMetrics
from harness.store.judgments import LOSS, TIE, WIN, Game, Judgment

_OUTCOMES = {WIN: "won", TIE: "tied", LOSS: "lost"}


def verdict_data(metrics: RunMetrics, labels: Mapping[str, str]) -> dict[TurnKey, list[dict[str, Any]]]:
    """Gives each turn's verdicts as the page shows them. `labels` name the runs by their saved ids."""
    verdicts = defaultdict(list)
    for one in judged_runs([metrics]):
        for judgment in one.judging.judgments:
            summary = f"{one.name}: {_outcome(judgment, labels)}"
            games = [
                {"lead": _lead(game, side) if judgment.opponent else "", "text": _explanation(game)}
                for game, side in zip(judgment.games, "AB", strict=False)
            ]
            verdicts[judgment.key].append({"summary": summary, "games": games})
    return verdicts


def _outcome(judgment: Judgment, labels: Mapping[str, str]) -> str:
    score = judgment.score
    if judgment.opponent is None:
        return "no verdict" if score is None else f"{score:g}"
    outcome = "no verdict" if score is None else _OUTCOMES[score]
    words = f"{outcome} against {labels.get(judgment.opponent, judgment.opponent)}"
    is_swayed = score is not None and len({game.score for game in judgment.games}) > 1
    return f"{words}, since the order changed the verdict" if is_swayed else words


def _lead(game: Game, side: str) -> str:
    outcome = "got no verdict" if game.score is None else _OUTCOMES[game.score]
    return f"As assistant {side}, it {outcome}."


def _explanation(game: Game) -> str:
    if game.fault:
        return f"No reply came. {game.fault}"
    text = game.explanation or "There is no explanation."
    return f"{text}\n(A length limit cut this reply.)" if game.is_cut else text
