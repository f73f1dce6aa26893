"""Estimates how long conversations get. Their tokens are counted once for all runs, and in seconds at any size."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

from harness.cache.constants import UNBOUNDED
from harness.prompts.templates.template import MARKER
from harness.providers.local.cache_sizes import Extent
from harness.providers.local.dialogue import TurnRules
from harness.records import Message, Prompt, PromptSpan

# So many characters are tokenised in all, in equal shares. A text beyond its share is counted by even samples.
_CHARACTERS = 4_000_000
_LEAST_SHARE = 1024
_SAMPLE = 128
# For a sampled text. The longest estimate sizes a batch, so chance too errs on the long side.
_MARGIN = 1.1
_GOLDEN = (math.sqrt(5) - 1) / 2
_AT_ONCE = 64  # texts, since an encoding takes over 100 bytes for each character


class Tokens(NamedTuple):
    context: int  # 0 where the message has none
    rest: int


_known: WeakKeyDictionary[PreTrainedTokenizerBase, dict[Message, Tokens]] = WeakKeyDictionary()


class _Frame(NamedTuple):
    """The tokens that a template adds."""

    opening: int  # to the first turn
    between: int  # to each later one
    tail: int  # of those, after the message
    repeats: int  # how often it writes a message


def conversation_extents(groups: Sequence[Sequence[Prompt]], rules: TurnRules) -> list[list[Extent]]:
    """The turns of each group of prompts, with the longest answers."""
    messages = [message for group in groups for message in (_system(group), *_asked(group))]
    messages += [message for group in groups for prompt in group for message in _recorded(prompt)]
    tokens = message_tokens(rules.checkpoint.tokenizer, messages)
    frame = _frame_of(groups, rules)
    return [list(_turns(group, tokens, frame, rules)) for group in groups]


def _asked(group: Sequence[Prompt]) -> Iterator[Message]:
    return (message for prompt in group for message in prompt.turns)


def _system(group: Sequence[Prompt]) -> Message:
    return Message(group[0].system or "")


def _recorded(prompt: Prompt) -> Iterator[Message]:
    return (message for asked, answer in prompt.history for message in (asked, Message(answer)))


def _frame_of(groups: Sequence[Sequence[Prompt]], rules: TurnRules) -> _Frame:
    probe = Message("a", "a" if any(message.input for group in groups for message in _asked(group)) else None)
    system = "a" if any(group[0].system for group in groups) else None
    conversation = rules.new_conversation((), system)
    span = conversation.span_of(conversation.ask(probe))
    between = 0
    if any(group[0].history or len(group) > 1 or len(group[0].turns) > 1 for group in groups):
        second = rules.new_conversation([(probe, "a")], system).ask(probe)
        # A tail such as an empty think block is left out of earlier turns, and yet stays in the stream.
        between = len(second.ids) - span.stop + len(span.tail_ids)
    repeats = rules.template.render(None, [], Message(MARKER)).count(MARKER)
    return _Frame(span.stop, between, len(span.tail_ids), max(1, repeats))


def _turns(
    group: Sequence[Prompt], tokens: Mapping[Message, Tokens], frame: _Frame, rules: TurnRules
) -> Iterator[Extent]:
    spec = rules.spec
    overflow = spec.runner.on_overflow
    longest = UNBOUNDED
    if not rules.encoder.for_encoder:  # an encoder's input counts towards no limit of the answer
        longest = min(UNBOUNDED if overflow == "continue" else rules.longest, spec.sampling.max_length or UNBOUNDED)
    framing = frame.opening + frame.repeats * sum(tokens[_system(group)])
    length = 0
    for prompt in group:
        recorded = sum(sum(tokens[message]) for message in _recorded(prompt))
        framing += frame.between * len(prompt.history) + frame.repeats * recorded
        answer = prompt.max_new_tokens or spec.sampling.max_new_tokens or spec.sampling.max_length or rules.longest
        question_start = None  # a prompt's later turns ask about the context of its first
        for message in prompt.turns:
            context, rest = tokens[message]
            stop = length + framing + frame.repeats * (context + rest)
            if overflow == "cut_middle" and not (length or prompt.history):
                stop = min(stop, rules.longest_prompt())
            is_truncated = overflow == "truncate" and stop + answer > longest
            start = 0 if spec.template.history == "render" or rules.encoder.for_encoder or is_truncated else length
            stop = min(stop, longest)
            if context:
                question_start = max(start + 1, stop - rest - frame.tail)
            length = min(stop + answer, longest)
            yield Extent(PromptSpan(start, stop, None if is_truncated else question_start), stop, length, next_kept=0)
            framing = frame.between


def message_tokens(tokenizer: PreTrainedTokenizerBase, messages: Collection[Message]) -> Mapping[Message, Tokens]:
    known = _known.setdefault(tokenizer, {})
    new = [message for message in dict.fromkeys(messages) if message not in known]
    share = max(_LEAST_SHARE, _CHARACTERS // max(1, len(new)))
    for first in range(0, len(new), _AT_ONCE):
        batch = new[first : first + _AT_ONCE]
        texts = [text for message in batch for text in _parts(message)]
        # Each text is sampled at other places, so that a part which they all have cannot be missed in all.
        samples = [_sampled(text, share, (2 * first + number) * _GOLDEN % 1) for number, text in enumerate(texts)]
        encoded = tokenizer(samples, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]
        counts = [
            len(ids) if len(sample) == len(text) else math.ceil(_MARGIN * len(ids) * len(text) / len(sample))
            for text, sample, ids in zip(texts, samples, encoded, strict=True)
        ]
        known.update(zip(batch, map(Tokens, counts[::2], counts[1::2]), strict=True))
    return known


def _parts(message: Message) -> tuple[str, str]:
    end = message.context_end or 0
    return message.text[:end], message.whole[end:] + message.answer_prefix


def _sampled(text: str, characters: int, phase: float) -> str:
    if len(text) <= characters:
        return text
    count = characters // _SAMPLE
    starts = (int((number + phase) * (len(text) - _SAMPLE) / count) for number in range(count))
    return "".join(text[start : start + _SAMPLE] for start in starts)
