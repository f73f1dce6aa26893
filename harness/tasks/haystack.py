"""The filler that facts are hidden in, and how a needle's prompt is laid out before a tokenizer has sized it."""

import random
from dataclasses import replace

from harness.records import Prompt

# The fields of a generated prompt's `meta`.
LENGTH = "length"
DEPTH = "depth"
NEEDLES = "needles"  # each as its depth and its sentence

DISTANCE = "distance"
FACT = "fact"  # the message that states it
MOST_WRITTEN_TOKENS = 100_000_000  # of all prompts together, which are held in memory
NOT_RULER = "The needles are our own tasks, and their scores are not RULER's."

# The places whose codes are hidden.
PLACES = ("attic", "bakery", "cellar", "garage", "library", "museum", "office", "school", "station", "theatre")

PEOPLE = ("The farmer", "A young girl", "The old man", "My neighbour", "The teacher", "A small boy", "The doctor")
_FILLER = (
    ("walked", "waited", "sat", "worked", "stood", "played", "rested", "looked around"),
    ("near the river", "under a tree", "in the garden", "by the window", "on the hill", "at the market"),
    ("all morning.", "after lunch.", "in the rain.", "for a while.", "before dark.", "with a friend."),
)


def filler_sentence(draws: random.Random, person: str | None = None) -> str:
    return " ".join([person or draws.choice(PEOPLE), *map(draws.choice, _FILLER)])


def filler_of(prompt: Prompt) -> list[str]:
    """The sentences of an unsized prompt. Its context is an opening line, and then a line for each."""
    message = prompt.turns[0]
    return message.text[: message.context_end].split("\n")[1:]


def with_filler(prompt: Prompt, count: int) -> Prompt:
    """Keeps so many sentences, and puts the needles among them."""
    message = prompt.turns[0]
    sentences = filler_of(prompt)[:count]
    for depth, needle in sorted(prompt.meta[NEEDLES], key=lambda pair: pair[0])[::-1]:
        sentences.insert(round(depth * count), needle)
    opening = message.text.partition("\n")[0]
    context = f"{opening}\n\n{' '.join(sentences)}"
    sized = replace(message, text=context + message.text[message.context_end :], context_end=len(context))
    return replace(prompt, turns=(sized,))
