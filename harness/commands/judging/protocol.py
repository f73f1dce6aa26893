"""What a judge is asked about, what it is sent, and how its reply is read."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from harness.analysis.judged import judged_text
from harness.errors import InputError
from harness.reasoning import split_at_tags
from harness.records import Prompt, TurnKey, TurnRecord
from harness.store.saved_run import SavedRun
from harness.store.scores import LOSS, TIE, WIN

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


def cases_of(run: SavedRun) -> dict[TurnKey, Case]:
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
