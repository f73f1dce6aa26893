"""Makes sure that today's code still gives a saved run's turns, before the run is reused, extended or compared.

A run of our own code needs no more than its hashes while they hold. A plug-in can read what no hash covers, so some of
its saved work is always replayed. A changed hash makes the replay wider, and only a changed result refuses the run.
"""

import itertools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.analysis.run_state import has_evicted
from harness.commands.verification.differences import TurnPairs, compare_turns
from harness.commands.verification.figures import loss_findings, size_flaws
from harness.commands.verification.verdicts import Flaw, tolerance_of
from harness.config.compose import Arguments, compose_rerun
from harness.errors import OUTPUT_LOST, InputError
from harness.files.user_code import cause_of, exit_as_failure, present_hashes
from harness.records import TurnRecord
from harness.runner.cells import CellReader
from harness.runner.observer import Observer, Silence
from harness.runner.plan import Plan, PlannedRun
from harness.runner.planner import Planner
from harness.runner.plugin_code import sources_of
from harness.runner.provider import Providers
from harness.store.comparisons import drop_timings
from harness.store.derived import read_replayed, write_replayed
from harness.store.manifest import Sources, environment_changes, harness_sha256, versions
from harness.store.migration import why_not_extendable
from harness.store.saved_run import SavedRun
from harness.wording import listed

if TYPE_CHECKING:
    from harness.engine.loaded_model import ModelSlot

_MOST_CONVERSATIONS = 8
# A conversation is replayed until it has given so many tokens in which the code acted.
_ENOUGH_TOKENS = 64
# Near ties swap a few of the tokens that a cache holds, and another method swaps more than this share.
_MOST_SWAPPED = 0.1

SavedAndPlanned = tuple[SavedRun, PlannedRun]


def in_doubt(saved: SavedRun) -> bool:
    """Tells whether hashes alone cannot vouch for a run. It needs no model."""
    if not (saved.capabilities.has_cache and saved.turn_count):
        return False
    if saved.spec.plugins:
        return True
    made_by = saved.manifest.sources and saved.manifest.sources.harness
    replayed = read_replayed(saved)
    states = ((made_by, saved.manifest.versions), (replayed.get("harness"), replayed.get("versions")))
    return not any(
        code == harness_sha256() and isinstance(known, dict) and versions(saved.spec).items() <= known.items()
        for code, known in states
    )


def doubted_runs(plan: Plan, adds_turns: bool) -> list[SavedRun]:
    """Those of the plan's own runs that are in doubt, or of the whole folder if new turns will join its old ones."""
    planned_ids = {run.run_id for run in plan.runs}
    return [saved for saved in plan.saved.values() if (adds_turns or saved.run_id in planned_ids) and in_doubt(saved)]


def require_extendable(plan: Plan) -> None:
    """Refuses to add to runs that are known to differ from today's, although they cannot be replayed."""
    for saved in plan.saved.values():
        reason = why_not_extendable(saved.spec.model.server, has_sources=saved.manifest.sources is not None)
        if reason and saved.turn_count:
            raise _refusal(saved, reason)


def with_plans(doubted: Iterable[SavedRun], plan: Plan) -> Iterator[SavedAndPlanned]:
    """Plans the runs that the command does not name, as far as they run only code that it does name."""
    planned = {run.run_id: run for run in plan.runs}
    folders = {run.spec.model.sha256: run.spec.model.name for run in plan.runs if run.spec.model.sha256}
    for saved in doubted:
        if saved.run_id in planned:
            yield saved, planned[saved.run_id]
        elif _runs_only_code_of(saved, plan.runs):
            folder = folders.get(str(saved.manifest.model_sha256))
            yield from planned_again([saved], {"model.name": folder} if folder else {})


def planned_again(trusted: Iterable[SavedRun], changes: Mapping[str, Any]) -> Iterator[SavedAndPlanned]:
    """Plans saved runs from their own files, and imports their code. One that cannot run here is passed over."""
    planner = Planner(Providers(Silence()))
    for saved in trusted:
        try:
            sweep = compose_rerun([saved.config_file.absolute()], Arguments(values=changes, trust_code=True))
            (run,) = planner.plan(CellReader(sweep).cells(), []).runs
        except InputError:
            continue
        yield saved, run


def require_repeatable(
    runs: Iterable[SavedAndPlanned], models: "ModelSlot", observer: Observer, adds_turns: bool
) -> None:
    """Refuses the first run that today's code does not repeat."""
    # These need torch.
    from harness.commands.verification.replay import replay_opening
    from harness.providers.local.driver import engine_driver

    for saved, run in sorted(runs, key=lambda pair: str(pair[1].spec.model)):  # so that each model loads once
        now = _present_sources(saved, run)
        state = now.model_dump() | {"versions": versions(saved.spec)}
        changes = [] if read_replayed(saved) == state else _changes(saved, now)
        if not saved.task.evaluated_turns(saved.turns):  # so only its times can have changed
            _require_same_timed_code(saved, now, adds_turns, observer)
            continue
        model = models.get(engine_driver(run).checkpoint)
        observer.working_on("Replaying saved turns")
        before = saved.manifest.sources
        # An edit may act only late in a conversation, or only on the time that a step takes.
        is_edited = bool(changes and before and before.changes_of_method(now))
        openings = _openings(saved, sys.maxsize if is_edited else _ENOUGH_TOKENS)
        flaw = _first_flaw(saved, openings, partial(replay_opening, run, model, saved), is_suspect=bool(changes))
        if flaw:
            cause = listed(changes) if changes else "its code reads something that has changed, or is random"
            raise _refusal(saved, f"Replaying it gives other results, since {cause}.\n{flaw}")
        if is_edited:
            drop_timings(saved)
            observer.note(
                f"Warning: {listed(changes)}. The saved answers still hold, and their times are those of the "
                "earlier code. Speed ratios are measured again."
            )
        if changes:
            write_replayed(saved, state)


def _runs_only_code_of(saved: SavedRun, planned: Sequence[PlannedRun]) -> bool:
    hashes = {run.spec.plugins[key]: code.sha256 for run in planned for key, code in run.code.items()}
    for key, target in saved.spec.plugins.items():
        if target not in hashes or saved.manifest.code_hashes.get(key, hashes[target]) != hashes[target]:
            return False
    code_of = attrgetter("name", "revision", "sha256", "trust_remote_code")
    model = saved.spec.model
    return not model.trust_remote_code or any(code_of(run.spec.model) == code_of(model) for run in planned)


def _present_sources(saved: SavedRun, run: PlannedRun) -> Sources:
    before = saved.manifest.sources
    now = sources_of(run.spec)
    now.data_files = present_hashes(before.data_files if before else ())
    now.objects = {name: sha256 for name, sha256 in now.objects.items() if before and name in before.objects}
    return now


def _changes(saved: SavedRun, now: Sources) -> list[str]:
    before = saved.manifest.sources
    known = {name: version for name, version in saved.manifest.versions.items() if name in versions(saved.spec)}
    code = before.changes_in(now) if before else ["another release of the harness made it"]
    return [*code, *environment_changes(known, versions(saved.spec))]


def _require_same_timed_code(saved: SavedRun, now: Sources, adds_turns: bool, observer: Observer) -> None:
    """No replay can show that times still hold, so the hashes decide."""
    before = saved.manifest.sources
    changes = before.changes_in(now) if before else []
    if before and changes and (adds_turns or before.changes_of_method(now)):
        raise _refusal(saved, f"Its times are those of other code, since {listed(changes)}.")
    if changes:
        observer.note("The folder's times were taken before the harness's code changed. A new out times today's.")


def _refusal(saved: SavedRun, why: str) -> InputError:
    return InputError(
        f"The run in {saved.path} (cache={saved.manifest.cache}) cannot stand for today's code. {why}\n"
        f"Name a new out, or undo the change. The saved results still open by: report {saved.path.parent.parent}"
    )


def _first_flaw(
    saved: SavedRun,
    openings: Sequence[Sequence[TurnRecord]],
    replay: Callable[[Sequence[TurnRecord]], TurnPairs],
    is_suspect: bool,
) -> str | None:
    """Where a hash has changed, any flaw counts. Elsewhere most must have one, since a near tie can spoil a few."""
    flaws = []
    for turns in openings:
        flaw = _flaw(turns, replay, tolerance_of(saved))
        if flaw:
            flaws.append(flaw)
        if flaws and (is_suspect or 2 * len(flaws) > len(openings)):
            return flaws[0]
        if not (flaws or is_suspect):
            break
    return None


def _openings(saved: SavedRun, enough_tokens: int) -> list[list[TurnRecord]]:
    """Picks the beginnings of conversations in which the code acted most, and of those the shortest."""
    evicts = has_evicted(saved)

    def acted(turn: TurnRecord) -> int:
        return min(len(turn.tokens), turn.measures.evicted_tokens or 0) if evicts else len(turn.tokens)

    found = []
    for _, group in itertools.groupby(saved.turns, key=lambda turn: turn.conversation):
        turns = list(group)
        totals = np.minimum(np.cumsum(list(map(acted, turns))), enough_tokens)
        opening = turns[: int(totals.argmax()) + 1]
        if totals[-1]:
            found.append((-totals[-1], opening[-1].context_tokens, opening))
    return [opening for *_, opening in sorted(found, key=lambda item: item[:2])[:_MOST_CONVERSATIONS]]


def _flaw(
    turns: Sequence[TurnRecord], replay: Callable[[Sequence[TurnRecord]], TurnPairs], tolerance: float
) -> str | None:
    try:
        with exit_as_failure():
            replayed = replay(turns)
    except OUTPUT_LOST:
        raise
    except Exception as error:  # a user's code
        return f"{turns[0].key}: {cause_of(error)}"
    # After a line that the journal has lost, the turns no longer meet their own records.
    pairs = list(itertools.takewhile(lambda pair: pair[0].key == pair[1].key, replayed))
    for stored, fresh in pairs:
        difference = compare_turns(stored, fresh)
        if difference:
            return f"{stored.key}: the {difference.part} differs."
        if _swapped_share(stored.held, fresh.held) > _MOST_SWAPPED:
            return f"{stored.key}: the cache holds other tokens."
    findings = (*size_flaws(pairs), *loss_findings(pairs, tolerance, unnoticed=tolerance))
    return next((finding.where for finding in findings if isinstance(finding, Flaw)), None)


def _swapped_share(*sides: Collection[tuple[int, int, float]]) -> float:
    if not all(sides):
        return 0.0
    before, now = (np.concatenate([np.full(stop - start, share) for start, stop, share in held]) for held in sides)
    return float(np.abs(before - now).sum() / (before + now).sum()) if len(before) == len(now) else 1.0
