"""What there is to judge: each answer of a run, with the conversation that led to it."""

from collections import defaultdict
from dataclasses import dataclass

from harness.errors import InputError
from harness.records import Prompt, TurnKey, TurnRecord
from harness.results.judged.scores import judged_text
from harness.store.saved_run import SavedRun


@dataclass(frozen=True)
class Exchange:
    question: str
    answer: str


@dataclass(frozen=True)
class Case:
    run: SavedRun
    turns: tuple[TurnRecord, ...]  # of its prompt and sample, up to the one that is judged
    recorded: tuple[Exchange, ...]  # that the prompt file put before them. Worked examples are left out
    system: str

    @property
    def turn(self) -> TurnRecord:
        return self.turns[-1]

    @property
    def exchanges(self) -> list[Exchange]:
        return [*self.recorded, *(Exchange(turn.prompt, judged_text(turn)) for turn in self.turns)]

    @property
    def questions(self) -> list[str]:
        return [exchange.question for exchange in self.exchanges]


def cases_of(run: SavedRun) -> dict[TurnKey, Case]:
    prompts = _prompts_of(run)
    system = run.settings.get("template.system")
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


def _prompts_of(run: SavedRun) -> dict[str, Prompt]:
    prompts = run.prompts()
    if prompts is None:  # a recorded history is only there, and an answer would be judged without it
        raise InputError(f"{run.path} lacks the copy of its prompts. Judge it inside its sweep's folder.")
    return {prompt.id: prompt for prompt in prompts}
