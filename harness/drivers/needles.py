"""Sizes a needle's haystack by the model's tokenizer."""

import itertools
from bisect import bisect_right
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from harness.drivers.dialogue import TurnRules
from harness.errors import InputError
from harness.haystack import LENGTH, filler_of, with_filler
from harness.records import Prompt


def sized(prompt: Prompt, rules: TurnRules, tokenizer: PreTrainedTokenizerBase) -> Prompt:
    """Keeps as much filler as lets the template, the prompt and the longest answer fit in the prompt's length."""
    length = prompt.meta[LENGTH]
    answer = rules.for_prompt(prompt).settings.sampling.max_new_tokens or 0

    def length_with(sentences: int) -> int:
        return len(rules.new_conversation().ask(with_filler(prompt, sentences).turns[0]).ids) + answer

    fixed = length_with(0)
    if fixed > length:
        raise InputError(
            f"prompts.lengths has {length}, but the prompt {prompt.id} takes {fixed} tokens with no filler, "
            f"{answer} of them for its answer. Give a greater length, or a lower sampling.max_new_tokens."
        )
    totals = list(itertools.accumulate(_tokens(sentence, tokenizer) for sentence in filler_of(prompt)))
    if fixed + totals[-1] < length:
        raise InputError(f"This tokenizer joins so many words that the prompt {prompt.id} cannot reach its length.")
    sentences = bisect_right(totals, length - fixed)
    while length_with(sentences) > length:  # the first sentence follows no space, and may take a token more
        sentences -= 1
    return with_filler(prompt, sentences)


@lru_cache(maxsize=2**14)
def _tokens(sentence: str, tokenizer: PreTrainedTokenizerBase) -> int:
    """Counts a sentence's tokens as they are after another sentence."""
    before, after = (tokenizer.encode(text, add_special_tokens=False) for text in ("So.", f"So. {sentence}"))
    return len(after) - len(before)
