"""`runner.on_overflow=cut_middle`: shortens a message as LongBench does, to its first and last tokens."""

from dataclasses import replace

from harness.records import Message
from harness.templates.conversation import Conversation
from harness.templates.encoding import Encoder


def cut_middle(message: Message, conversation: Conversation, encoder: Encoder, longest: int) -> tuple[Message, int]:
    """Gives the message whose context is at most `longest` tokens, and the number of its tokens that were cut.

    Where the rest of the conversation leaves it no room, it stays whole, and overflows.
    """
    surplus = len(conversation.copy().ask(message).ids) - longest
    if surplus <= 0:
        return message, 0
    ids = encoder.plain(message.whole)
    half = (len(ids) - surplus) // 2
    while half > 0:
        shorter = _joined(message, encoder.as_text(ids[:half]), encoder.as_text(ids[-half:]))
        # Text that is decoded and encoded again may have a few tokens more.
        surplus = len(conversation.copy().ask(shorter).ids) - longest
        if surplus <= 0:
            return shorter, len(ids) - 2 * half
        half -= (surplus + 1) // 2
    return message, 0


def _joined(message: Message, start: str, end: str) -> Message:
    context_end = message.context_end
    if context_end is not None and context_end > len(start):
        context_end = len(start) + max(0, len(end) - (len(message.whole) - context_end))
    return replace(message, text=start + end, input=None, context_end=context_end)
