"""Keeps the environment's secrets out of results folders, which people share."""

import os
import re

from harness.errors import InputError

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|APIKEY|PAT|PASS|AUTH)$|SECRET|PASSWORD|PASSWD", re.IGNORECASE)
_SHORTEST_SECRET = 12  # a shorter value may be an ordinary word
_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def _secrets() -> dict[str, str]:
    named = {name: value.strip() for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    return {name: value for name, value in named.items() if len(value) >= _SHORTEST_SECRET}


def redacted(text: str) -> str:
    """Hides secrets in a library's message, which may quote a request."""
    for name, value in _secrets().items():
        text = text.replace(value, f"[{name}]")
    return _LOGIN.sub("[login]", text)


def require_no_secret(settings: dict[str, object]) -> None:
    """Refuses a setting that holds a secret. Redacting it is no way out: the saved config could not repeat the run."""
    for name, secret in _secrets().items():
        for key, value in settings.items():
            if secret in str(value) or repr(secret)[1:-1] in str(value):
                raise InputError(
                    f"{key} holds the value of the environment variable {name}, and would be saved with the results.\n"
                    "Have the code that needs it read the environment. If it is no secret, unset the variable."
                )
    if _LOGIN.search(str(settings.get("prompts.url"))):
        raise InputError("prompts.url holds a login, and would be saved with the results. Put it in ~/.netrc.")
