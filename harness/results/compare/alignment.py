"""Lines a run up with its baseline, turn by turn and token by token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from harness.records import Followed, first_difference
from harness.results.compare.baselines import Pair
from harness.results.scores.correctness import is_correct
from harness.store.saved_run import SavedRun, Turn
from harness.store.teacher_forced import FollowedConversation, conversations_of, read_followed
from harness.verify.differences import key_of

TOKEN_COLUMNS = ("row", "position", "kl", "top1_agreement", "nll", "baseline_nll", "past_context")


@dataclass(frozen=True)
class Paired:
    pair: Pair[SavedRun]
    turns: pd.DataFrame  # a row for each turn that both ran, in the baseline's order
    tokens: pd.DataFrame  # `row` is the turn's; `kl` is empty past the context, and all four where nothing was fed
    unfollowed: int  # turns whose tokens have yet to be fed through both
    evicted: bool  # by either side, in the tokens that are compared

    @property
    def within(self) -> pd.DataFrame:
        """The tokens inside the trained context."""
        return self.tokens[~self.tokens["past_context"]]

    def sizes_within(self) -> tuple[int, int]:
        """The run's and the baseline's largest cache over the span that KL covers."""
        if not self.tokens["past_context"].any():
            return int(self.turns["cache_bytes"].max()), int(self.turns["baseline_cache_bytes"].max())
        last = self.within["position"].max()
        run, baseline = (
            max(
                (token["cache_bytes"] for turn in side.turns for token in turn["tokens"] if token["position"] <= last),
                default=0,
            )
            for side in (self.pair.run, self.pair.baseline)
        )
        return run, baseline


def shared_turns(pair: Pair[SavedRun]) -> dict[tuple[str, int, int], Turn]:
    """The run's turns that the baseline has too: both ran them, on the same prompt."""
    theirs = {key_of(turn): turn for turn in pair.baseline.turns if turn["tokens"]}

    def is_shared(turn: Turn) -> bool:
        if not turn["tokens"] or (base := theirs.get(key_of(turn))) is None:
            return False
        return bool(_common_positions(turn, base) if pair.run.task == "score" else turn["prompt"] == base["prompt"])

    return {key_of(turn): turn for turn in pair.run.turns if is_shared(turn)}


def unfollowed(pair: Pair[SavedRun]) -> set[str]:
    """The hashes of the baseline's conversations that the run has yet to follow."""
    if not pair.predicts_otherwise:
        return set()
    shared, conversations = shared_turns(pair).keys(), conversations_of(pair.baseline).items()
    wanted = {sha256 for sha256, turns in conversations if shared & map(key_of, turns)}
    return wanted - read_followed(pair.run.path).keys()


def line_up(pair: Pair[SavedRun]) -> Paired:
    own = shared_turns(pair)
    followed: Mapping[str, FollowedConversation] = read_followed(pair.run.path) if pair.predicts_otherwise else {}
    rows, tokens, waiting, evicted = list[dict[str, Any]](), [np.empty((0, len(TOKEN_COLUMNS)))], 0, False
    for sha256, turns in conversations_of(pair.baseline).items():
        conversation = followed.get(sha256)
        for number, base in enumerate(turns):
            if base["tokens"] and (turn := own.get(key_of(base))):
                fed = conversation.turns[number] if conversation else None
                waiting += fed is None and pair.predicts_otherwise
                evicted |= bool(conversation and conversation.evicted)
                tokens.append(_token_rows(len(rows), turn, base, fed, pair.run.task == "score"))
                if fed is None or len(fed.nll) < len(tokens[-1]):  # some figures are from the runs themselves
                    evicted |= any(side["measures"]["evicted_tokens"] for side in (turn, base))
                rows.append(_turn_row(pair, turn, base, counts_alike=bool(fed) or _same_model(pair)))
    by_token = pd.DataFrame(np.concatenate(tokens), columns=TOKEN_COLUMNS)
    by_token = by_token.astype({"row": "int64", "position": "int64", "past_context": "bool"})
    return Paired(pair, pd.DataFrame(rows), by_token, waiting, evicted)


def _same_model(pair: Pair[SavedRun]) -> bool:
    return bool(pair.run.manifest["model"] == pair.baseline.manifest["model"])


def _common_positions(turn: Turn, base: Turn) -> range:
    """Of a scored text, as far as both read the same tokens."""
    parting = first_difference(turn["added_ids"], base["added_ids"])
    first = max(side["tokens"][0]["position"] for side in (turn, base))
    return range(first, len(base["added_ids"]) if parting is None else parting)


def _token_rows(row: int, turn: Turn, base: Turn, fed: Followed | None, scoring: bool) -> np.ndarray:
    first = base["tokens"][0]["position"]
    count = len(fed.nll) if fed else len(base["tokens"])
    positions = _common_positions(turn, base) if scoring else range(first, first + count)
    table = np.full((len(TOKEN_COLUMNS), len(positions)), math.nan)
    columns = dict(zip(TOKEN_COLUMNS, table, strict=True))  # views
    columns["row"][:], columns["position"][:], columns["past_context"][:] = row, positions, False
    if fed is None:
        return table.T
    if scoring:  # past the context nothing was fed, since both journals have the losses
        for name, side in (("nll", turn), ("baseline_nll", base)):
            start = positions.start - side["tokens"][0]["position"]
            columns[name][:] = [token["nll"] for token in side["tokens"][start : start + len(positions)]]
    measured: dict[str, Sequence[float]] = {"kl": fed.kl, "top1_agreement": fed.agrees}
    for name, values in (measured | {"nll": fed.nll, "baseline_nll": fed.baseline_nll}).items():
        columns[name][: len(values)] = values[: len(positions)]
    columns["past_context"][len(fed.kl) :] = True
    return table.T


def _turn_row(pair: Pair[SavedRun], turn: Turn, base: Turn, counts_alike: bool) -> dict[str, Any]:
    """`counts_alike` is whether the two are known to share a vocabulary."""
    answered = pair.run.task != "score" and not {turn["finish_reason"], base["finish_reason"]} & {"overflow", "error"}
    same = turn["response"] == base["response"]
    parting = first_difference(turn["response_ids"], base["response_ids"])
    marks = [is_correct(pair.run, turn), is_correct(pair.baseline, base)]
    row = {name: turn[name] for name in ("prompt_id", "turn", "sample_index", "category")} | {
        "same_response": float(same) if answered else math.nan,
        "first_divergence": parting if answered and counts_alike and not same else None,
        "correct": marks[0],
        "baseline_correct": marks[1],
        "accuracy_delta": math.nan if None in marks else float(bool(marks[0])) - bool(marks[1]),
    }
    for prefix, side in (("", turn), ("baseline_", base)):
        steps = [token["step_s"] for token in side["tokens"][1:]] if pair.run.task != "score" else []
        row |= {f"{prefix}decoded": len(steps), f"{prefix}decode_s": sum(steps)}
        row[f"{prefix}cache_bytes"] = side["measures"]["cache_bytes"]
    return row
