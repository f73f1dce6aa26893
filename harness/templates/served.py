"""Templates for a model on a server, whose tokenizer is out of reach."""

import re
from contextlib import suppress
from functools import cache

from harness.errors import InputError
from harness.records import Message
from harness.templates.template import MARKER, History, Template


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
    """Gives a tag such as `</s>` that the template writes after an answer. The model may not end at it by itself."""
    hello = Message("Hello")
    with suppress(InputError):  # a template for single turns
        closing = template.render(None, [(hello, MARKER)], hello).partition(MARKER)[2]
        tag = re.match(r"\s*(<[^<>\s]+>)", closing)
        return tag[1] if tag else None
    return None
