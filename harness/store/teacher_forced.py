"""What a run's cache predicted as it followed a baseline's tokens. Each conversation is a line beside its journal."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from harness.errors import writing
from harness.files.text import text_sha256
from harness.records import Followed
from harness.store.layout import FOLLOWED, run_lock
from harness.store.saved_run import SavedRun, Turn


@dataclass(frozen=True)
class FollowedConversation:
    turns: Sequence[Followed]  # one for each of the baseline's
    evicted: bool  # by either side


def conversations_of(baseline: SavedRun) -> dict[str, list[Turn]]:
    """By a hash of the baseline and its tokens, so that a line is never taken for those of another."""
    found = {}
    for _, group in itertools.groupby(baseline.turns, key=lambda turn: turn["conversation"]):
        turns = list(group)
        ids = [[turn[name] for name in ("conversation", "kept_tokens", "added_ids", "response_ids")] for turn in turns]
        found[text_sha256(json.dumps([baseline.saved_id, ids]))] = turns
    return found


def read_followed(run: Path) -> dict[str, FollowedConversation]:
    """A line that is torn or damaged is left out, and so made again."""
    found = {}
    for line in (run / FOLLOWED).read_bytes().split(b"\n") if (run / FOLLOWED).is_file() else ():
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            turns = [Followed(**turn) for turn in record["turns"]]
            found[record["stream_sha256"]] = FollowedConversation(turns, record["evicted"])
    return found


def append_followed(run: Path, stream_sha256: str, conversation: FollowedConversation) -> None:
    line = json.dumps({"stream_sha256": stream_sha256, **asdict(conversation)})
    with writing(run / FOLLOWED), run_lock(run), (run / FOLLOWED).open("a") as file:
        file.write(f"\n{line}")  # the newline ends a line that a kill left torn
