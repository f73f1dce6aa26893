"""What can go wrong between the harness and a server, and what the user is told of it."""

import datetime
import email.utils
import json
import re
from collections.abc import Mapping
from typing import Any

from harness.errors import RunError
from harness.settings.model import RESERVED_FIELDS

_LONGEST_QUOTE = 400
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max_model_len|maximum (model|allowed) length|(prompt|input) is too long",
    re.IGNORECASE,
)
# What OpenAI's reasoning models use in place of the fields that they refuse.
_OF_REASONING_MODELS = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}


class ServerError(RunError):
    """A request got no whole reply. The message never holds the key."""


class UnusableServerError(ServerError):
    """The server cannot be reached, or takes no request from us, so the next request would fail too."""


class RefusedFieldError(UnusableServerError):
    """The server refuses a field that every request holds, so only other settings can pass."""


class BusyError(UnusableServerError):
    """The request may succeed later. A caller sees this only once the retries are spent."""

    def __init__(self, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.wait_s = wait_s  # that the server asked for


class PromptTooLongError(ServerError):
    """This prompt does not fit the server's context. Others may."""


class FilteredError(ServerError):
    """The server's content filter refuses this prompt, and always will."""


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def says_too_long(body: str) -> bool:
    return bool(_TOO_LONG.search(body))


def says_filtered(body: str) -> bool:
    return bool(re.search(r'"code":\s*"(content_filter|content_policy_violation)"', body))


def says_no_credit(body: str) -> bool:
    return "insufficient_quota" in body


def refused_field(body: str, request: Mapping[str, Any]) -> str | None:
    """Finds the field of a request that an error names. One that holds the prompt differs in the next request."""
    options = request.get("options")
    names = {*request, *(options if isinstance(options, Mapping) else ())} - {"model", "messages", "prompt"}
    words = [*re.findall(r'"param":\s*"(\w+)', body), *re.findall(r"\w+", server_words(body))]
    return next((word for word in words if word in names), None)


def field_advice(field: str, body: str, request: Mapping[str, Any], group: str) -> str:
    """Says what to type. A reasoning model names one field at a time, so all that it would refuse are named at once."""
    if field in RESERVED_FIELDS:
        return "Every request holds that field, so no more are sent."
    if field not in (*_OF_REASONING_MODELS, "max_tokens") or not re.search(r"unsupported|not support", body, re.I):
        return f"Change the setting that gives {field}, or leave that field out by {group}.fields.{field}=null."
    sent = {name: value for name, value in _OF_REASONING_MODELS.items() if name in request}
    # A run's tables show its sampling, so that must be what the model really does.
    keys = [f"sampling.{name}={value}" for name, value in sent.items() if group == "model" and request[name] != value]
    keys += [f"{group}.fields.{name}=null" for name in sent]
    if "max_tokens" in request:
        limit = request.get("max_completion_tokens", request["max_tokens"])
        keys += [f"{group}.fields.max_tokens=null", f"{group}.fields.max_completion_tokens={limit}"]
    return f"A reasoning model samples in its own way. For one, add: {' '.join(keys)}"


def is_html(body: str) -> bool:
    return body.lstrip("\ufeff \t\r\n").startswith("<")


def server_words(body: str) -> str:
    """The message in an error's body, on one short line that cannot steer a terminal."""
    if is_html(body):
        return "a page of HTML"
    try:
        found = json.loads(body)
    except ValueError:
        found = body
    for field in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(field):
            found = found[field]
    line = "".join(filter(str.isprintable, " ".join(str(found).split())))
    return line[:_LONGEST_QUOTE].rstrip(".") or "no message"


def asked_wait_s(headers: Mapping[str, str]) -> float | None:
    """Reads Retry-After, which holds either seconds or a date."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    try:
        date = email.utils.parsedate_to_datetime(value)
    except ValueError:
        return None
    wait = date.replace(tzinfo=date.tzinfo or datetime.UTC) - datetime.datetime.now(datetime.UTC)
    return max(0.0, wait.total_seconds())
