"""Templates for a model on a server, whose tokenizer is out of reach."""

from functools import cache

from harness.records import Message
from harness.templates.template import History, Template, leading_tag


def as_messages(system: str | None, history: History, message: Message) -> list[dict[str, str]]:
    messages = [] if system is None else [{"role": "system", "content": system}]
    for asked, answer in history:
        messages += [{"role": "user", "content": asked.whole}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": message.whole}]


def _as_transcript(system: str | None, history: History, message: Message) -> str:
    return "\n".join(f"{said['role']}: {said['content']}" for said in as_messages(system, history, message))


# The server is sent messages, and renders them by itself.
SERVER_TEMPLATE = Template("server", _as_transcript)


@cache
def closing_tag(template: Template) -> str | None:
    """Gives a tag such as `</s>` that the template writes after an answer. The model may not end at it by itself.

    That of a last answer comes first, since gpt-oss closes an earlier one with the tag that also ends its reasoning.
    """
    tags = map(leading_tag, reversed(template.closings()))
    return next(filter(None, tags), None)
