"""MT-Bench's protocol: which answers are judged and against which, what a judge is sent, and how its reply is read."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from harness.analysis.baselines import Baseline, Pair, find_pairs, is_baseline, require_pairs, unclear_pairs
from harness.analysis.judged import judged_text
from harness.analysis.results import Results
from harness.analysis.run_state import is_finished, state_of
from harness.errors import InputError
from harness.reasoning import split_at_tags
from harness.records import Prompt, TurnKey, TurnRecord
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN
from harness.wording import Note, listed

# Raise it when a reply or a case would get another score, so that no column holds scores by two rules.
RULES_VERSION = 2

_RATINGS = (re.compile(r"\[\[(\d+\.?\d*)\]\]"), re.compile(r"\[(\d+\.?\d*)\]"))
# For assistant A. FastChat looks for them in this order, wherever they stand.
_PREFERENCES = {"[[A]]": WIN, "[[B]]": LOSS, "[[C]]": TIE}
_MARKS = tuple(re.compile(re.escape(mark)) for mark in _PREFERENCES)
_ANY_MARK = re.compile(r"\[\[[^\]]+\]\]")
_QUOTED_CHARACTERS = 20  # before the verdict
_SENTENCE_END = re.compile(r"\n|[.!?]\s")
_BEFORE_A_FORM = r"""(?:["'`\u201c\u2018]|:\s+)"""

_UNANSWERED = "a prompt overflowed the context or an answer failed"
_TOO_DEEP = "MT-Bench's prompts show two turns at most. A judge.rubric can show more"
_UNMATCHED = "the baseline was not asked the same question"


@dataclass(frozen=True)
class Exchange:
    question: str
    answer: str


@dataclass(frozen=True)
class Case:
    """An answer to judge, with the conversation that led to it."""

    run: SavedRun
    turns: tuple[TurnRecord, ...]  # of its prompt and sample, up to the one that is judged
    recorded: tuple[Exchange, ...]  # that the prompt file put before them. Worked examples are left out
    system: str

    @property
    def turn(self) -> TurnRecord:
        return self.turns[-1]

    @property
    def category(self) -> str:
        return (self.turn.category or "").lower()

    @property
    def exchanges(self) -> list[Exchange]:
        return [*self.recorded, *(Exchange(turn.prompt, judged_text(turn)) for turn in self.turns)]

    @property
    def questions(self) -> list[str]:
        return [exchange.question for exchange in self.exchanges]


@dataclass(frozen=True)
class JudgePrompt:
    system: str
    user: str


class Prompter(Protocol):
    """Writes the judge's prompts: MT-Bench's, or a user's rubric."""

    sha256: str  # of its templates
    most_turns: int | None  # of a conversation that it can show

    def prompt(self, sides: Sequence[Case]) -> JudgePrompt:
        """Takes one answer, or those of assistants A and B."""

    def remarks(self) -> list[str]:
        """Says what the user should know about the prompts that were written, or refuses them."""


@dataclass(frozen=True)
class JudgeReply:
    text: str
    is_cut: bool  # by a limit on its length
    served_model: str | None = None
    fingerprint: str | None = None


@dataclass(frozen=True)
class Fault:
    """No reply came for one prompt. The others may still get theirs."""

    message: str


# Is called once for each prompt, as soon as its outcome is known.
Keep = Callable[[JudgePrompt, JudgeReply | Fault], None]


class Judge(Protocol):
    """A server or a local model."""

    identity: str  # all that we choose of it and of its requests, besides the prompt
    is_pinned: bool  # the identity holds a hash of its weights, so that no other model can have it
    address_sha256: str | None

    def weights_sha256(self) -> str | None:
        """Asks a server which weights it serves. None stands for a judge that does not tell."""

    def ask(self, prompts: Sequence[JudgePrompt], at_once: int, keep: Keep) -> None:
        """Hands each prompt's outcome to `keep`. It raises RunError if the remaining prompts would fail too."""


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
        for case in _cases_of(run).values():
            _add(plan, prompter, case, None)
        plans.append(plan)
    return _with_matches(plans)


def plan_pairwise(results: Results, baseline: Baseline, prompter: Prompter, note: Note) -> list[RunPlan]:
    plans = []
    for pair in _pairs(results, baseline, note):
        plan = RunPlan(pair.run, pair.baseline)
        opponents = _cases_of(pair.baseline)
        samples = pair.baseline.spec.sampling.samples
        for key, case in _cases_of(pair.run).items():
            # A baseline with fewer samples has them used in turn.
            opponent = opponents.get(TurnKey(key.prompt_id, key.turn, key.sample_index % samples))
            if opponent is None or opponent.questions != case.questions:
                plan.left_out[_UNMATCHED] += 1
            else:
                _add(plan, prompter, case, opponent)
        plans.append(plan)
    return _with_matches(plans)


def rating_in(reply: str) -> float | None:
    """Finds the first [[number]], or else the first [number]."""
    found = _first_match(reply, _RATINGS)
    return None if found is None else float(found[1])


def preference_in(reply: str) -> float | None:
    """Finds assistant A's WIN, LOSS or TIE."""
    found = _first_match(reply, _MARKS)
    return None if found is None else _PREFERENCES[found[0]]


def is_quoted(reply: str, prompt: JudgePrompt, is_pairwise: bool) -> bool:
    """Tells whether the verdict only repeats the prompt, such as its example of a rating or an index in some code."""
    found = _first_match(reply, _MARKS if is_pairwise else _RATINGS)
    if found is None:
        return False
    answer, (start, end) = found.string, found.span()
    shown = f"{prompt.system}\n{prompt.user}"
    following = _ANY_MARK.search(answer, end)
    if following and answer[start : following.end()] in shown:
        return True  # it lists the choices
    if start < _QUOTED_CHARACTERS or answer[start - _QUOTED_CHARACTERS : end] not in shown:
        return False
    # A judge that ends in the form which it was given means it, even where its rating is that of the example.
    sentence = _SENTENCE_END.split(answer[:end])[-1].lstrip(" *")
    is_form = re.search(_BEFORE_A_FORM + re.escape(sentence), shown) and not answer[end:].strip(" \n.*")
    return not is_form


def _first_match(reply: str, patterns: Sequence[re.Pattern[str]]) -> re.Match[str] | None:
    """Searches a reply without its reasoning, since a judge may only be trying a verdict out there."""
    _, answer = split_at_tags(reply)
    return next(filter(None, (pattern.search(answer) for pattern in patterns)), None)


def _cases_of(run: SavedRun) -> dict[TurnKey, Case]:
    saved = run.prompts()
    if saved is None:  # a recorded history is only there, and an answer would be judged without it
        raise InputError(f"{run.path} lacks the copy of its prompts. Judge it inside its sweep's folder.")
    prompts = {prompt.id: prompt for prompt in saved}
    system = run.spec.template.system
    conversations: dict[tuple[str, int], list[TurnRecord]] = defaultdict(list)
    cases = {}
    for turn in run.turns:
        prompt = prompts.get(turn.prompt_id, Prompt(turn.prompt_id, ()))
        recorded = tuple(Exchange(asked.whole, answer) for asked, answer in prompt.history[prompt.shots :])
        turns = conversations[turn.prompt_id, turn.sample_index]
        turns.append(turn)
        shown_system = prompt.system if system is None else system
        cases[turn.key] = Case(run, tuple(turns), recorded, shown_system or "")
    return cases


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
