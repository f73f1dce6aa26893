"""`prompts=needles`: facts in a haystack, in our own words. The driver sizes each by the model's tokenizer."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from harness.errors import InputError
from harness.metrics.benchmarks import BENCHMARK
from harness.prompts.benchmarks import TASK
from harness.records import Message, Prompt
from harness.settings import PromptSettings
from harness.tasks.haystack import DEPTH, LENGTH, MOST_WRITTEN_TOKENS, NEEDLES, PLACES, filler_sentence
from harness.wording import suggest

_OPENING = "Read this text with care. A question about it follows."
_FACTS = 4  # in each task but the first
_FEWEST_SENTENCE_TOKENS = 8
_ANSWER_TOKENS = 10  # for each code or name


class _Puzzle(NamedTuple):
    facts: list[str]  # the first lies at the prompt's depth
    question: str
    answer_prefix: str
    answers: list[str]  # all of which must be given
    is_chain: bool = False  # so its facts keep their order


def _codes(draws: random.Random, count: int) -> list[str]:
    return list(map(str, draws.sample(range(1000, 10_000), count)))


def _keys(draws: random.Random, count: int) -> _Puzzle:
    places = draws.sample(PLACES, count)
    codes = _codes(draws, count)
    facts = [f"The secret code of the {place} is {code}." for place, code in zip(places, codes, strict=True)]
    return _Puzzle(
        facts, f"What is the secret code of the {places[0]}?", f"The secret code of the {places[0]} is", codes[:1]
    )


def _values(draws: random.Random) -> _Puzzle:
    place = draws.choice(PLACES)
    codes = _codes(draws, _FACTS)
    facts = [f"One secret code of the {place} is {code}." for code in codes]
    return _Puzzle(
        facts, f"What are all the secret codes of the {place}?", f"The four secret codes of the {place} are", codes
    )


def _variables(draws: random.Random) -> _Puzzle:
    # No two names share a letter, and no word has four consonants alone, so no name is found by chance.
    letters = draws.sample("BCDFGHJKLMNPQRSTVWXZ", 4 * _FACTS)
    names = ["".join(letters[start::_FACTS]) for start in range(_FACTS)]
    (code,) = _codes(draws, 1)
    facts = [f"Let {name} be {value}." for name, value in zip(names, [code, *names], strict=False)]
    question = f"Which names have the value {code}?"
    return _Puzzle(facts, question, f"The four names with the value {code} are", names, is_chain=True)


_TASKS: dict[str, Callable[[random.Random], _Puzzle]] = {
    "single": lambda draws: _keys(draws, 1),
    "multikey": lambda draws: _keys(draws, _FACTS),
    "multivalue": _values,
    "variables": _variables,
}


def needle_prompts(settings: PromptSettings) -> tuple[Prompt, ...]:
    if settings.subset not in (None, *_TASKS):
        raise InputError(f"prompts=needles has no subset {settings.subset}. {suggest(str(settings.subset), _TASKS)}")
    for key, values in (("lengths", settings.lengths), ("depths", [f"{depth:g}" for depth in settings.depths])):
        if len(set(values)) < len(values):
            raise InputError(f"prompts.{key} names a value twice. prompts.repeats gives more prompts for each.")
    tasks = [settings.subset] if settings.subset else list(_TASKS)
    tokens = settings.repeats * sum(settings.lengths) * len(settings.depths) * len(tasks)
    if tokens > MOST_WRITTEN_TOKENS:
        raise InputError(
            f"These needles come to {tokens:,} tokens, and the limit is {MOST_WRITTEN_TOKENS:,}. "
            "Give fewer prompts.lengths, prompts.depths or prompts.repeats, or one prompts.subset."
        )
    cells = itertools.product(range(settings.repeats), settings.lengths, map(float, settings.depths), tasks)
    return tuple(_prompt(task, length, depth, repeat) for repeat, length, depth, task in cells)


def _prompt(task: str, length: int, depth: float, repeat: int) -> Prompt:
    prompt_id = f"{task}-{length}-{depth:g}-{repeat}"
    draws = random.Random(prompt_id)
    puzzle = _TASKS[task](draws)
    earliest = depth if puzzle.is_chain else 0
    others = [max(earliest, round(draws.uniform(earliest, 1), 3)) for _ in puzzle.facts[1:]]
    needles = [list(pair) for pair in zip([depth, *sorted(others)], puzzle.facts, strict=True)]
    context = "\n".join([_OPENING, *(filler_sentence(draws) for _ in range(length // _FEWEST_SENTENCE_TOKENS + 1))])
    text = f"{context}\n\n{puzzle.question}"
    return Prompt(
        prompt_id,
        (Message(text, answer_prefix=puzzle.answer_prefix, context_end=len(context), is_split=True),),
        category=task,
        meta={BENCHMARK: "needles", TASK: task, LENGTH: length, DEPTH: depth, NEEDLES: needles},
        references=(tuple(puzzle.answers),),
        max_new_tokens=_ANSWER_TOKENS * len(puzzle.answers),
    )
