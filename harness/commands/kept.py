"""`kept`: what a cache held of a turn's context. A sweep and `compare` store that for the page's featured turns.

What needs torch is imported where it is used, since a stored turn is read without it.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from harness.analysis.kept import (
    AskedTurn,
    asked_key,
    asked_runs,
    only_run,
    turn_of,
)
from harness.analysis.results import Results
from harness.analysis.run_state import has_evicted
from harness.commands.listing import require_results
from harness.commands.verification.verdicts import tolerance_of
from harness.errors import OUTPUT_LOST, InputError, RunError, WriteError
from harness.files.user_code import cause_of
from harness.records import TurnRecord
from harness.runner.observer import Observer
from harness.store.kept import Kept, read_kept, save_kept
from harness.store.saved_run import SavedRun
from harness.views.kept import DOUBT
from harness.views.page.kept import evicting_turns
from harness.views.page.turns import PageTurns
from harness.views.terminal.kept import print_kept
from harness.views.terminal.progress import TerminalObserver

if TYPE_CHECKING:
    from harness.engine.loaded_model import ModelSlot
    from harness.providers.local.sides import SavedSides

_ACTIVITY = "Finding what the caches kept"
# The featured turns may take this share of a sweep's time, and at least so many seconds.
_SHARE_OF_SWEEP = 0.02
_LEAST_S = 5.0
_LOADING_S = 60.0  # with less than this, only a model that is loaded already is used


def kept_table(
    path: Path, run_name: str | None, asked: AskedTurn, trust_code: bool, changes: Mapping[str, Any]
) -> pd.DataFrame:
    results = _open([path])
    run = only_run(results, run_name)
    turn = turn_of(run, asked_key(results, [run], asked))
    assert turn is not None
    with TerminalObserver() as observer:
        (kept,) = _stored_or_found([(run, turn)], trust_code, changes, observer)
        if kept.is_doubtful:
            observer.note(f"Warning: {DOUBT}")
    return pd.DataFrame({"position": range(len(kept.texts)), "text": kept.texts, "kept_share": kept.shares})


def show_kept(
    paths: Sequence[Path],
    run_name: str | None,
    asked: AskedTurn,
    trust_code: bool,
    changes: Mapping[str, Any],
    is_whole: bool,
) -> None:
    results = _open(paths)
    runs = asked_runs(results, run_name)
    key = asked_key(results, runs, asked)
    turns = [(run, turn) for run in runs if (turn := turn_of(run, key)) is not None]
    with TerminalObserver() as observer:
        found = list(_stored_or_found(turns, trust_code, changes, observer))
    by_run = {run: (turn, kept) for (run, turn), kept in zip(turns, found, strict=True)}
    print_kept(results, key, {run: by_run.get(run) for run in runs}, is_whole)


def _open(paths: Sequence[Path]) -> Results:
    for path in paths:
        require_results(path, "kept")
    return Results(*paths)


def _stored_or_found(
    turns: Sequence[tuple[SavedRun, TurnRecord]], trust_code: bool, changes: Mapping[str, Any], observer: Observer
) -> Iterator[Kept]:
    stored = [read_kept(run, turn) for run, turn in turns]
    if None not in stored:
        yield from filter(None, stored)
        return
    observer.working_on(_ACTIVITY)
    from harness.engine.loaded_model import ModelSlot
    from harness.providers.local.kept import find_kept
    from harness.providers.local.sides import SavedSides

    sides = SavedSides((), trust_code, changes)
    models = ModelSlot(observer.working_on)
    for (run, turn), kept in zip(turns, stored, strict=True):
        if kept is None:
            try:
                kept = find_kept(sides.of_run(run), turn, models, tolerance_of(run))
            except (InputError, *OUTPUT_LOST):
                raise
            except Exception as error:  # a user's strategy, or a device without room
                raise RunError(f"The replay of {run.path} failed. {cause_of(error)}") from error
            with suppress(WriteError):  # a folder that cannot be written is replayed again the next time
                save_kept(run, turn, kept)
        yield kept


def store_featured(
    results: Results,
    sides: "SavedSides",
    models: "ModelSlot",
    observer: Observer,
    sweep_s: float,
    may_load: bool = True,
) -> None:
    """Stores what the page shows, as far as a small share of the sweep's time allows. It never fails."""
    if not any(map(has_evicted, results.answering_runs)):
        return
    from harness.providers.local.kept import find_kept, needs_weights

    allowed_s = max(_LEAST_S, _SHARE_OF_SWEEP * sweep_s)
    deadline = time.monotonic() + allowed_s
    observer.working_on(_ACTIVITY)
    try:
        wanted = []
        for run, turn in evicting_turns(PageTurns(results).featured()):
            with suppress(InputError):  # an earlier command's run, whose model is gone or whose code is not trusted
                if read_kept(run, turn) is None:
                    wanted.append((sides.of_run(run), turn))
        # The cheap ones come first, and each model's together.
        wanted.sort(
            key=lambda one: (needs_weights(*one), not models.holds(one[0].checkpoint), str(one[0].checkpoint.settings))
        )
        for side, turn in wanted:
            if needs_weights(side, turn):
                loading_s = 0 if models.holds(side.checkpoint) else _LOADING_S
                if (loading_s and not may_load) or time.monotonic() + loading_s > deadline:
                    return
            save_kept(side.run, turn, find_kept(side, turn, models, tolerance_of(side.run), deadline))
    except TimeoutError:
        pass  # the page has the command that adds the rest
    except Exception as error:
        observer.note(f"Warning: the page lacks some of what the caches kept. {cause_of(error)}")
