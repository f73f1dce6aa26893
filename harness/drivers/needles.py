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
    answer = rules.for_prompt(prompt).settings.sampling.max_new_tokens or 0
    fixed = len(rules.new_conversation().ask(with_filler(prompt, 0).turns[0]).ids) + answer
    length = prompt.meta[LENGTH]
    if fixed > length:
        raise InputError(f"prompts.lengths has {length}, and the needles, their question and its answer take {fixed}.")
    totals = itertools.accumulate(_tokens(sentence, tokenizer) for sentence in filler_of(prompt))
    return with_filler(prompt, bisect_right(list(totals), length - fixed))


@lru_cache(maxsize=2**14)
def _tokens(sentence: str, tokenizer: PreTrainedTokenizerBase) -> int:
    """Counts a sentence's tokens as they are after another sentence."""
    before, after = (tokenizer.encode(text, add_special_tokens=False) for text in ("So.", f"So. {sentence}"))
    return len(after) - len(before)
