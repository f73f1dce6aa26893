"""Decides which answers are judged, and writes the prompt of each game."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.analysis.baselines import Baseline, Pair, find_pairs, is_baseline, require_pairs, unclear_pairs
from harness.analysis.results import Results
from harness.analysis.run_state import is_finished, state_of
from harness.commands.judging.protocol import Case, JudgePrompt, Prompter, cases_of
from harness.errors import InputError
from harness.records import TurnKey
from harness.store.saved_run import SavedRun
from harness.wording import Note, listed

_UNANSWERED = "an answer overflowed the context or failed"
_TOO_DEEP = "MT-Bench's prompts show two turns at most. A judge.rubric can show more"
_UNMATCHED = "the baseline was not asked the same question"


@dataclass(frozen=True)
class Match:
    case: Case
    opponent: Case | None
    prompts: tuple[JudgePrompt, ...]  # in a pair, with the case as assistant A and then as B


@dataclass
class RunPlan:
    run: SavedRun
    baseline: SavedRun | None = None
    matches: list[Match] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)  # turns, by why


def plan_single(results: Results, prompter: Prompter, note: Note) -> list[RunPlan]:
    plans = []
    for run in _judgeable(results, note):
        plan = RunPlan(run)
        for case in cases_of(run).values():
            _add(plan, prompter, case, None)
        plans.append(plan)
    return _with_matches(plans)


def plan_pairwise(results: Results, baseline: Baseline, prompter: Prompter, note: Note) -> list[RunPlan]:
    plans = []
    for pair in _pairs(results, baseline, note):
        plan = RunPlan(pair.run, pair.baseline)
        opponents = cases_of(pair.baseline)
        samples = pair.baseline.spec.sampling.samples
        for key, case in cases_of(pair.run).items():
            # A baseline with fewer samples has them used in turn.
            opponent = opponents.get(TurnKey(key.prompt_id, key.turn, key.sample_index % samples))
            if opponent is None or opponent.questions != case.questions:
                plan.left_out[_UNMATCHED] += 1
            else:
                _add(plan, prompter, case, opponent)
        plans.append(plan)
    return _with_matches(plans)


def _add(plan: RunPlan, prompter: Prompter, case: Case, opponent: Case | None) -> None:
    sides = [case] if opponent is None else [case, opponent]
    if not all(side.turn.is_answered for side in sides):
        plan.left_out[_UNANSWERED] += 1
    elif prompter.most_turns is not None and len(case.exchanges) > prompter.most_turns:
        plan.left_out[_TOO_DEEP] += 1
    else:
        orders = [sides] if opponent is None else [sides, sides[::-1]]
        plan.matches.append(Match(case, opponent, tuple(map(prompter.prompt, orders))))


def _with_matches(plans: list[RunPlan]) -> list[RunPlan]:
    if not any(plan.matches for plan in plans):
        reasons = dict.fromkeys(why for plan in plans for why in plan.left_out)
        raise InputError(f"No turn can be judged, since {listed(list(reasons) or ['the runs have none'], 'or')}.")
    return plans


def _judgeable(results: Results, note: Note) -> Sequence[SavedRun]:
    answering = results.answering_runs
    if not answering:
        raise InputError("A judge reads the answers of task=generate, and none of these runs is of that task.")
    finished = list(filter(is_finished, answering))
    if not finished:
        raise InputError(f"No run of {results.path} has finished. Finish them by the command `resume`.")
    for run in results.runs:
        if run not in finished:
            why = state_of(run) if run in answering else f"task={run.task.kind}"
            note(f"Warning: {results.labels[run.run_id]} is not judged ({why}).")
    return finished


def _pairs(results: Results, baseline: Baseline, note: Note) -> list[Pair]:
    runs = _judgeable(results, note)
    labels = results.labels
    if all(is_baseline(run, baseline) for run in runs):
        raise InputError(
            "judge.mode=pairwise sets runs against a baseline, and every run here counts as one. "
            "Pick it by --baseline KEY=VALUE, as in --baseline sampling.temperature=0, or add another folder."
        )
    # An unfinished baseline is looked for too, or its runs would be set against some other one.
    candidates = results.answering_runs
    require_pairs(candidates, baseline)
    for run_id, setting in unclear_pairs(candidates, baseline):
        note(f"Warning: {labels[run_id]} is not judged, since several baselines fit it. Add --baseline {setting}")
    pairs = [pair for pair in find_pairs(candidates, baseline) if pair.run in runs]
    for pair in pairs:
        label = labels[pair.run.run_id]
        if pair.baseline not in runs:
            note(f"Warning: {label} is not judged, since its baseline has not finished.")
        elif pair.other_differences:
            note(f"Warning: {label} also differs from its baseline in {listed(pair.other_differences)}.")
    pairs = [pair for pair in pairs if pair.baseline in runs]
    if not pairs:
        raise InputError("No run and its baseline have both finished. Finish them by the command `resume`.")
    return pairs
