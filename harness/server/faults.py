"""What can go wrong between the harness and a server, and what the user is told of it."""

import datetime
import email.utils
import json
import re
from collections.abc import Mapping

from harness.errors import RunError

_LONGEST_QUOTE = 400
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|max_model_len|maximum (model|allowed) length|(prompt|input) is too long",
    re.IGNORECASE,
)


class ServerError(RunError):
    """A request got no whole reply. The message never holds the key."""


class UnusableServerError(ServerError):
    """The server cannot be reached, or takes no request from us, so the next request would fail too."""


class BusyError(UnusableServerError):
    """The request may succeed later. A caller sees this only once the retries are spent."""

    def __init__(self, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.wait_s = wait_s  # that the server asked for


class PromptTooLongError(ServerError):
    """This prompt does not fit the server's context. Others may."""


def is_transient(status: int) -> bool:
    return status in (408, 429) or status >= 500


def says_too_long(body: str) -> bool:
    return bool(_TOO_LONG.search(body))


def is_html(body: str) -> bool:
    return body.lstrip("\ufeff \t\r\n").startswith("<")


def server_words(body: str) -> str:
    """Gives the message in an error's body, on one short line that cannot steer a terminal."""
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
