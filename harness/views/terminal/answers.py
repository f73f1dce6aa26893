"""Prints the turns of one prompt whole, with each run's answer."""

from collections import defaultdict
from collections.abc import Sequence

from harness.analysis.labels import turn_names
from harness.analysis.results import Results
from harness.errors import InputError
from harness.records import TurnKey
from harness.views.answers import Answer, RunAnswers, answers_by_run, turn_keys
from harness.views.terminal.tables import say
from harness.wording import counted, listed, with_brackets

_MOST_NAMED = 3


def print_prompt_turns(results: Results, prompt_id: str, turn: int | None) -> None:
    runs = answers_by_run(results)
    names = turn_names(run.run for run in runs)
    for number, key in enumerate(_asked_keys(turn_keys(runs), prompt_id, turn)):
        say(f"\n\n{names[key]}" if number else names[key], "bold reverse", wrap=False)
        # Runs may word a turn differently, and each answer must stand below its own question.
        by_question = defaultdict(list)
        for run in runs:
            answer = run.answer(key)
            if answer is not None:
                by_question[answer.turn.category, answer.turn.prompt_text, answer.turn.references].append((run, answer))
        for (category, prompt, references), answers in by_question.items():
            say(f"\n{with_brackets('Prompt', category or '')}", "bold cyan", wrap=False)
            say(prompt.read(), wrap=False)
            for reference in references:
                say(f"Reference: {reference}", "cyan", wrap=False)
            for run, answer in answers:
                _print_answer(run, answer)
        lacking = [run.label for run in runs if key not in run.rows]
        if lacking:
            say(f"\nThere is no such turn in {listed(lacking)}.", "yellow")


def _asked_keys(keys: Sequence[TurnKey], prompt_id: str, turn: int | None) -> list[TurnKey]:
    if not keys:
        raise InputError("These runs have no answers to show.")
    of_prompt = sorted(key for key in keys if key.prompt_id == prompt_id)
    if not of_prompt:
        ids = list(dict.fromkeys(key.prompt_id for key in keys))
        raise InputError(
            f"No run has a prompt with the id {prompt_id}. They have {counted(len(ids), 'prompt')}, "
            f"such as {listed(ids[:_MOST_NAMED])}, whose ids are in the column prompt_id of turns.csv."
        )
    asked = [key for key in of_prompt if turn in (None, key.turn)]
    if not asked:
        raise InputError(
            f"Prompt {prompt_id} has no turn {turn}. "
            f"--turn counts that prompt's own turns from 0, and its last is {of_prompt[-1].turn}."
        )
    return asked


def _print_answer(run: RunAnswers, answer: Answer) -> None:
    parts = answer.turn.parts
    say(f"\n{with_brackets(run.label, run.state or '')}", "bold", wrap=False)
    if parts.reasoning:
        say(f"Reasoning: {parts.reasoning}", "dim", wrap=False)
    say(parts.final_response, wrap=False)
    say(" · ".join(filter(None, (answer.mark, answer.facts))), "dim", wrap=False)
    for verdict in answer.verdicts:
        say(verdict.summary, "cyan", wrap=False)
        for game in verdict.games:
            say(" ".join(filter(None, game)), "dim", wrap=False)
