"""Cuts the filler of the prompts that the harness writes, so that they have their lengths under a model's template."""

import itertools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from harness.errors import InputError
from harness.prompts.templates.template import History
from harness.providers.local.dialogue import TurnRules
from harness.records import Prompt
from harness.tasks.haystack import DISTANCE, FACT, LENGTH, filler_of, with_filler


def sized(prompts: Sequence[Prompt], rules: TurnRules) -> Sequence[Prompt]:
    settings = rules.spec.prompts
    if settings.benchmark == "needles":
        return [_with_haystack(prompt, rules) for prompt in prompts]
    if settings.benchmark == "memory":
        are_separate = settings.conversation == "separate"
        return [_with_distance(prompt, rules, are_separate or prompt is prompts[0]) for prompt in prompts]
    return prompts


def _with_haystack(prompt: Prompt, rules: TurnRules) -> Prompt:
    """Keeps as much filler as lets the template, the prompt and the longest answer fit in the prompt's length."""
    tokenizer = rules.checkpoint.tokenizer
    length = prompt.meta[LENGTH]
    answer = rules.for_prompt(prompt).spec.sampling.max_new_tokens or 0

    def length_with(sentences: int) -> int:
        return len(rules.new_conversation().ask(with_filler(prompt, sentences).turns[0]).ids) + answer

    fixed = length_with(0)
    if fixed > length:
        raise InputError(
            f"prompts.lengths has {length}, but the prompt {prompt.id} takes {fixed} tokens with no filler, "
            f"{answer} of them for its answer. Give a greater length, or a lower sampling.max_new_tokens."
        )
    totals = list(itertools.accumulate(_sentence_tokens(sentence, tokenizer) for sentence in filler_of(prompt)))
    if fixed + totals[-1] < length:
        raise InputError(f"This tokenizer joins so many words that the prompt {prompt.id} cannot reach its length.")
    sentences = bisect_right(totals, length - fixed)
    while length_with(sentences) > length:  # the first sentence follows no space, and may take a token more
        sentences -= 1
    return with_filler(prompt, sentences)


def _with_distance(prompt: Prompt, rules: TurnRules, opens_conversation: bool) -> Prompt:
    """Puts the fact's first token at its distance from the answer, to within a word."""
    place = [asked.text for asked, _ in prompt.history].index(prompt.meta[FACT])
    tokenizer = rules.checkpoint.tokenizer

    def tokens(history: History) -> int:
        """Counts from the first message's first token to the answer."""
        conversation = rules.new_conversation(history)
        span = conversation.span_of(conversation.ask(prompt.turns[0]))
        return span.stop - span.head_tokens

    distance = prompt.meta[DISTANCE]
    history = _cut(prompt.history[place:], distance, tokens, tokenizer, prompt.id)
    if tokens(history) > distance:
        raise InputError(
            f"prompts.distances has {distance}, but under this template and tokenizer the prompt {prompt.id} takes "
            f"at least {tokens(history)} tokens from its fact to the answer. Give a greater distance."
        )
    if opens_conversation:
        length = prompt.meta[LENGTH]
        opening = _cut(prompt.history[:place], length, lambda turns: tokens([*turns, *history]), tokenizer, prompt.id)
        history = [*opening, *history]
    return replace(prompt, history=tuple(history))


def _cut(
    turns: History, room: int, tokens: Callable[[History], int], tokenizer: PreTrainedTokenizerBase, prompt_id: str
) -> History:
    """Keeps as many turns as fit with one sentence in each answer, and then shares out as many more sentences as fit.

    The first turn always stays. It gets sentences last, since its answer may be to the fact.
    """
    shortest = [(asked, answer.partition("\n")[0]) for asked, answer in turns]
    if tokens(shortest) > room:
        turns = turns[: 1 + bisect_right(range(2, len(turns)), room, key=lambda count: tokens(shortest[:count]))]
    sentences = [answer.split("\n") for _, answer in turns]
    places = [(turn, rank) for turn, texts in enumerate(sentences) for rank in range(1, len(texts))]
    places.sort(key=lambda place: (place[0] == 0, place[1]))
    spare = [(turn, sentences[turn][rank]) for turn, rank in places]

    def with_spare(count: int, words: int = 0) -> History:
        """After so many whole sentences come some words of the next."""
        answers = [texts[:1] for texts in sentences]
        for turn, text in spare[:count]:
            answers[turn].append(text)
        if words:
            turn, text = spare[count]
            answers[turn].append(" ".join(text.split()[:words]) + ".")
        return [(asked, " ".join(answer)) for (asked, _), answer in zip(turns, answers, strict=True)]

    totals = itertools.accumulate(_sentence_tokens(text, tokenizer) for _, text in spare)
    count = bisect_right(list(totals), room - tokens(with_spare(0)))
    if count == len(spare):
        raise InputError(f"This tokenizer joins so many words that the prompt {prompt_id} cannot reach its length.")
    while count and tokens(with_spare(count)) > room:
        count -= 1
    _, following = spare[count]
    words = range(1, len(following.split()))
    return with_spare(count, bisect_right(words, room, key=lambda kept: tokens(with_spare(count, kept))))


@lru_cache(maxsize=2**14)
def _sentence_tokens(sentence: str, tokenizer: PreTrainedTokenizerBase) -> int:
    """Counts a sentence's tokens as they are after another sentence."""
    before, after = (tokenizer.encode(text, add_special_tokens=False) for text in ("So.", f"So. {sentence}"))
    return len(after) - len(before)
