"""What a run's cache held as an answer began, stored so that the page needs no model. It may be deleted at any time.

A run has a line for each such turn. The lines refer to files that the sweep's runs share, as a journal's do.
"""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.content import Text, TokenIds
from harness.errors import InputError, writing
from harness.files.secrets import without_secrets
from harness.files.writing import append
from harness.records import TurnRecord
from harness.store.comparisons import conversation_sha256
from harness.store.contexts import Contexts
from harness.store.layout import KEPT, KEPT_TURNS, run_lock
from harness.store.parsing import DAMAGE, parse_line, read_stored
from harness.store.saved_run import SavedRun


@dataclass(frozen=True, eq=False)
class Kept:
    """Each token of a turn's context, and the key-value heads that held it."""

    texts: Sequence[str]  # a character that several tokens spell belongs to the last of them
    holders: NDArray[np.int64]
    heads: int  # in all layers, or 1 where they are all alike
    has_windows: bool  # some layers hold only a window of their own, under any cache
    is_doubtful: bool = False  # a replay found it, and gave other losses than the run

    @property
    def shares(self) -> NDArray[np.float64]:
        return self.holders / self.heads


def turns_up_to(run: SavedRun, turn: TurnRecord) -> list[TurnRecord]:
    """The turns whose tokens make up a turn's stream, with that turn last."""
    turns: list[TurnRecord] = []
    for earlier in run.turns:
        if earlier.conversation == turn.conversation:
            turns = turns if earlier.kept_tokens else []
            turns.append(earlier)
        if earlier is turn:
            break
    return turns


def read_kept(run: SavedRun, turn: TurnRecord) -> Kept | None:
    """What is damaged, or was stored for other tokens, counts as missing."""
    if not (run.path / KEPT_TURNS).is_file():
        return None
    sha256 = conversation_sha256(run, turns_up_to(run, turn))
    for line in reversed(read_stored(run.path / KEPT_TURNS).split(b"\n")):
        with suppress(InputError, *DAMAGE):
            stored = parse_line(line)
            if stored["stream_sha256"] == sha256:
                return _opened(stored, Contexts(run.path, KEPT))
    return None


def save_kept(run: SavedRun, turn: TurnRecord, kept: Kept) -> None:
    text = "".join(kept.texts)
    if without_secrets(text) != text:  # blanking would move the tokens' edges
        return
    files = Contexts(run.path, KEPT)
    line = {
        "stream_sha256": conversation_sha256(run, turns_up_to(run, turn)),
        "text": files.save(Text.of(text)),
        "characters": files.save(TokenIds.of(list(map(len, kept.texts)))),
        "holders": files.save(TokenIds.of(kept.holders.tolist())),
        "heads": kept.heads,
        "has_windows": kept.has_windows,
        "is_doubtful": kept.is_doubtful,
    }
    with writing(run.path / KEPT_TURNS), run_lock(run.path):
        append(run.path / KEPT_TURNS, f"\n{json.dumps(line)}".encode())  # the newline ends a line that a kill left torn


def _opened(stored: dict[str, Any], files: Contexts) -> Kept:
    text = files.open(Text, stored["text"]).read()
    edges = [0, *itertools.accumulate(files.open(TokenIds, stored["characters"]).read())]
    holders = np.array(files.open(TokenIds, stored["holders"]).read())
    heads = int(stored["heads"])
    if len(holders) != len(edges) - 1 or not 0 <= holders.min() <= max(1, holders.max()) <= heads:
        raise ValueError("its counts do not fit its tokens")
    if edges[-1] != len(text) or without_secrets(text) != text:
        raise ValueError("its text holds a secret, which could not be blanked once it is cut into tokens")
    texts = [text[start:stop] for start, stop in itertools.pairwise(edges)]
    return Kept(texts, holders, heads, bool(stored["has_windows"]), bool(stored["is_doubtful"]))
