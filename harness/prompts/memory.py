"""`prompts=memory`: conversations in which the user states a fact, and asks for it after other turns.

Each recorded answer is written with more filler than it needs. The driver cuts them by the model's tokenizer.
"""

import itertools
import random

from harness.errors import InputError
from harness.metrics.benchmarks import BENCHMARK
from harness.records import Message, Prompt
from harness.settings.prompts import PromptSettings
from harness.tasks.haystack import DISTANCE, FACT, LENGTH, MOST_WRITTEN_TOKENS, PEOPLE, filler_sentence

_OWNERS = ("", "sister's ", "brother's ", "mother's ", "father's ", "cousin's ", "uncle's ", "aunt's ")
_THINGS = (
    *("locker code", "ticket number", "bike lock code", "room number", "parcel number", "alarm code"),
    *("library card number", "gate code", "order number", "suitcase code", "badge number", "safe code"),
    *("flight number", "garage code", "invoice number", "phone code", "raffle number", "mailbox code"),
    *("booking number", "cellar code", "permit number", "office code", "receipt number", "laptop code"),
    *("policy number", "shed code", "member number", "elevator code", "licence number", "voucher code"),
)
_SUBJECTS = [owner + thing for owner in _OWNERS for thing in _THINGS]
_ACKNOWLEDGEMENT = "Noted."
# Before the earliest fact. It is more than any usual number of sinks, which would otherwise hold that fact for ever.
_OPENING_TOKENS = 96
_EXCHANGE_TOKENS = 32  # about what the fact, its question and their template take
_TURN_TOKENS = 80
_SENTENCES = 24  # in a recorded answer before it is cut, which is enough for twice a turn's tokens
_ANSWER_TOKENS = 16


def memory_prompts(settings: PromptSettings) -> tuple[Prompt, ...]:
    distances = settings.distances
    if len(set(distances)) < len(distances):
        raise InputError("prompts.distances names a value twice. prompts.repeats gives more prompts for each.")
    count = settings.repeats * len(distances)
    length = max(distances) + _OPENING_TOKENS
    if count * length > MOST_WRITTEN_TOKENS:
        raise InputError(
            f"These conversations come to {count * length:,} tokens, and the limit is {MOST_WRITTEN_TOKENS:,}. "
            "Give fewer prompts.repeats, or fewer or shorter prompts.distances."
        )
    # No code comes twice in a conversation, so repeating a recent one is never right.
    codes = itertools.cycle(random.Random("memory").sample(range(1000, 10_000), 9000))
    cells = itertools.product(range(settings.repeats), distances)
    return tuple(
        _prompt(f"{distance}-{repeat}", distance, length, subject, str(code))
        for (repeat, distance), subject, code in zip(cells, itertools.cycle(_SUBJECTS), codes)
    )


def _prompt(prompt_id: str, distance: int, length: int, subject: str, code: str) -> Prompt:
    draws = random.Random(prompt_id)
    fact = f"My {subject} is {code}."
    before = _small_talk(draws, length - distance)
    between = _small_talk(draws, distance - _EXCHANGE_TOKENS)
    acknowledgement = f"{_ACKNOWLEDGEMENT}\n{_filler(draws)}"
    return Prompt(
        prompt_id,
        (Message(f"What is my {subject}?", answer_prefix=f"Your {subject} is"),),
        meta={BENCHMARK: "memory", DISTANCE: distance, LENGTH: length, FACT: fact},
        history=(*before, (Message(fact), acknowledgement), *between),
        references=((code,),),
        max_new_tokens=_ANSWER_TOKENS,
    )


def _small_talk(draws: random.Random, tokens: int) -> list[tuple[Message, str]]:
    people = draws.choices(PEOPLE, k=max(0, tokens // _TURN_TOKENS))
    return [(Message(f"Tell me a story about {person.lower()}."), _filler(draws, person)) for person in people]


def _filler(draws: random.Random, person: str | None = None) -> str:
    """A line for each sentence."""
    first = filler_sentence(draws, person)
    return "\n".join([first, *(filler_sentence(draws) for _ in range(_SENTENCES - 1))])
