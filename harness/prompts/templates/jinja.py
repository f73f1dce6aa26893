"""Jinja chat templates, a tokenizer's or a user's, rendered in transformers' sandbox."""

import datetime
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from types import FrameType
from typing import TYPE_CHECKING, Any

import jinja2
import jinja2.meta
import jinja2.nodes

from harness.errors import InputError, first_line
from harness.prompts.templates.reach import reach_of
from harness.prompts.templates.template import USUAL_EDGE_TURNS, History, Reach, Template, as_messages
from harness.reasoning import REASONING_FIELDS
from harness.records import Message
from harness.settings import TemplateSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


_COMPILED_TEMPLATE = "<template>"  # the file name of its frames
_MOST_STEPS = 5_000_000
# Some templates look through all the messages for each one.
_STEPS_FOR_TWO_MESSAGES = 20

# Names that apply_chat_template would take for its own arguments, or that the harness sets.
_RESERVED = frozenset(
    {"messages", "conversation", "chat_template", "tokenize", "add_generation_prompt", "strftime_now"}
)
_SPECIAL_TOKENS = frozenset({"eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"})


def jinja_template(source: str, settings: TemplateSettings, tokenizer: "PreTrainedTokenizerBase | None") -> Template:
    """`tokenizer` is None for a model on a server."""
    origin = settings.path or "The tokenizer's template"
    reserved = _RESERVED & settings.kwargs.keys()
    if reserved:
        raise InputError(f"template.kwargs.{min(reserved)} is set by the harness and cannot be changed.")
    program = source if settings.date is None else _fixed_clock(settings.date) + source

    def render(system: str | None, history: History, message: Message) -> str:
        return apply(as_messages(system, history, message))

    def render_finished(message: Message, answer: str, reasoning: str | None) -> str:
        apart = dict.fromkeys(REASONING_FIELDS, reasoning) if reasoning else {}
        return apply([{"role": "user", "content": message.whole}, {"role": "assistant", "content": answer, **apart}])

    def apply(messages: list[dict[str, str]]) -> str:
        try:
            with limited_steps(len(messages)):
                return _rendered(program, messages, tokenizer, settings.kwargs)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"{origin}, line {error.lineno}: {error.message}") from error
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"{origin} failed: {first_line(error)}") from error

    if tokenizer is None or settings.kwargs:
        render(None, [], Message("Hello"))  # names the line of a syntax error
        variables = jinja2.meta.find_undeclared_variables(_parsed(source))
        # The server puts the first token before a text by itself.
        lacking = variables & _SPECIAL_TOKENS - settings.kwargs.keys()
        if lacking and tokenizer is None:
            raise InputError(
                f"{origin} prints {min(lacking)}, which only the model's tokenizer knows. "
                f"Give its text by template.kwargs.{min(lacking)}, or use template=auto."
            )
        unread = settings.kwargs.keys() - variables
        if unread:
            raise InputError(f"{origin} never reads template.kwargs.{min(unread)}, so it would have no effect.")
    edge_turns, reach = _edge_turns_and_reach(source, _largest_number([USUAL_EDGE_TURNS, settings.kwargs]))
    return Template(
        settings.kind,
        render,
        owns_special_tokens=settings.kind == "tokenizer",
        source=source,
        render_finished=render_finished,
        edge_turns=edge_turns,
        reach=reach,
    )


def prints_date(source: str) -> bool:
    return "strftime_now" in source


@contextmanager
def limited_steps(messages: int) -> Iterator[None]:
    """Stops a template that would run for ever. Jinja's sandbox bounds each `range`, and not loops inside loops.

    It counts the lines that this thread runs in templates, which unlike a clock gives one result on any machine.
    """
    most = _MOST_STEPS + _STEPS_FOR_TWO_MESSAGES * messages**2
    steps = 0

    def count(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal steps
        if frame.f_code.co_filename != _COMPILED_TEMPLATE:
            return None
        steps += 1
        if steps > most:
            raise RuntimeError(f"it took over {most:,} steps, which is the limit. Look for a loop that does not end.")
        return count

    earlier = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(earlier)


def _rendered(
    program: str, messages: list[dict[str, str]], tokenizer: "PreTrainedTokenizerBase | None", variables: dict[str, Any]
) -> str:
    options = {"chat_template": program, "add_generation_prompt": messages[-1]["role"] == "user", **variables}
    if tokenizer is not None:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    from transformers.utils.chat_template_utils import render_jinja_template

    texts: Any = render_jinja_template([messages], **options)[0]
    return str(texts[0])


def _fixed_clock(date: str) -> str:
    """A macro that hides `strftime_now`, since transformers lets no function into a template."""
    midnight = datetime.datetime.fromisoformat(date)
    fields = {f"%{code}": midnight.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTxXyYzZ"}
    fields |= {"%-d": str(midnight.day), "%-m": str(midnight.month)}
    filters = "".join(f" | replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}"


def _parsed(source: str) -> jinja2.nodes.Template:
    plain = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", source)  # a tag of transformers' own
    return jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]).parse(plain)


@lru_cache(maxsize=32)  # each run of a sweep asks
def _edge_turns_and_reach(source: str, largest_number: int) -> tuple[int, Reach | None]:
    """Any number that a template has may be a count of turns, as in `messages[-20:]`."""
    reach = None
    with suppress(jinja2.TemplateSyntaxError, RecursionError, ValueError):  # rendering reports these
        template = _parsed(source)
        constants = [constant.value for constant in template.find_all(jinja2.nodes.Const)]
        largest_number = _largest_number([largest_number, constants])
        reach = reach_of(template, largest_number)
    return max(largest_number, reach.neighbours if reach else 0), reach


def _largest_number(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return max(map(_largest_number, value), default=0)
    return abs(value) if isinstance(value, int) else 0
