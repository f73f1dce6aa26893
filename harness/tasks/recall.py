"""The trials of `task=recall`: a fact, filler that says nothing of it, and the fact's sentence begun again."""

import random

from harness.records import Message, Prompt
from harness.settings.sections import TaskSettings

# More than any usual number of sinks, which would otherwise hold the fact for ever.
_OPENING_WORDS = 32
_PLACES = ("attic", "bakery", "cellar", "garage", "library", "museum", "office", "school", "station", "theatre")
_FILLER = (
    ("The farmer", "A young girl", "The old man", "My neighbour", "The teacher", "A small boy", "The doctor"),
    ("walked", "waited", "sat", "worked", "stood", "played", "rested", "looked around"),
    ("near the river", "under a tree", "in the garden", "by the window", "on the hill", "at the market"),
    ("all morning.", "after lunch.", "in the rain.", "for a while.", "before dark.", "with a friend."),
)


def recall_prompts(task: TaskSettings, seed: int) -> tuple[Prompt, ...]:
    """Each has `text` up to the end of its fact and then more filler than it needs, and its question as `input`."""
    return tuple(_trial(seed, distance, trial) for distance in task.distances for trial in range(task.trials))


def _trial(seed: int, distance: int, trial: int) -> Prompt:
    draws = random.Random(f"{seed} {distance} {trial}")
    question, code = f"The secret code of the {draws.choice(_PLACES)} is", str(draws.randrange(1000, 10_000))
    text = f"{_filler(draws, _OPENING_WORDS)} {question} {code}. {_filler(draws, distance)}"
    return Prompt(f"{distance}-{trial}", (Message(text, question),), meta={"distance": distance, "code": code})


def _filler(draws: random.Random, fewest_words: int) -> str:
    words: list[str] = []
    while len(words) < fewest_words:
        words += " ".join(draws.choice(part) for part in _FILLER).split()
    return " ".join(words)
