"""`runner.on_overflow=cut_middle`: shortens a message as LongBench does, to its first and last tokens."""

from dataclasses import replace

from harness.errors import InputError
from harness.records import Message
from harness.templates.conversation import Conversation
from harness.templates.encoding import Encoder

_MOST_SPLIT_TOKENS = 8  # a character has up to four bytes, and a token may hold parts of two characters


def cut_middle(message: Message, conversation: Conversation, encoder: Encoder, longest: int) -> tuple[Message, int]:
    """Gives the message whose context is at most `longest` tokens, and the number of its tokens that were cut.

    Where earlier turns leave it no room, it stays whole.
    """
    surplus = len(conversation.copy().ask(message).ids) - longest
    if surplus <= 0:
        return message, 0
    ids = encoder.plain(message.whole)
    half = (len(ids) - surplus) // 2
    while half > 0:
        start = _whole_characters(ids[:half], encoder, is_start=True)
        end = _whole_characters(ids[-half:], encoder, is_start=False)
        shorter = _joined(message, encoder.as_text(start), encoder.as_text(end))
        # Text that is decoded and encoded again may have a few tokens more.
        surplus = len(conversation.copy().ask(shorter).ids) - longest
        if surplus <= 0:
            return shorter, len(ids) - len(start) - len(end)
        half -= (surplus + 1) // 2
    if not conversation.has_history:
        raise InputError(
            f"runner.on_overflow=cut_middle must cut a prompt to {max(longest, 0)} tokens, which leaves nothing of "
            "its message. That length is the model's context less the answer's limit, or runner.cut_to if that is "
            "less. Lower sampling.max_new_tokens, or raise runner.cut_to."
        )
    return message, 0


def _whole_characters(ids: list[int], encoder: Encoder, is_start: bool) -> list[int]:
    """Drops the tokens of a character that the cut has split. SentencePiece would garble its neighbours too."""
    for dropped in range(min(_MOST_SPLIT_TOKENS + 1, len(ids))):
        kept = ids[: len(ids) - dropped] if is_start else ids[dropped:]
        text = encoder.as_text(kept)
        if (text[-1:] if is_start else text[:1]) != "\N{REPLACEMENT CHARACTER}":
            return kept
    return ids


def _joined(message: Message, start: str, end: str) -> Message:
    context_end = message.context_end
    if context_end is not None and context_end > len(start):
        context_end = len(start) + max(0, len(end) - (len(message.whole) - context_end))
    return replace(message, text=start + end, input=None, context_end=context_end)
