"""Checks a server's address, and the name of the variable that holds its key. Neither message repeats a secret."""

import ipaddress
import re
from urllib.parse import urlsplit

from harness.errors import InputError

_EXAMPLE = "http://localhost:8000/v1"


def checked_url(url: object, group: str = "model") -> str:
    """Gives the address without a last slash. `group` is that of the keys, for the messages."""
    key = f"{group}.url"
    if not isinstance(url, str) or not url:
        raise InputError(f"{key} needs the server's address, such as {key}={_EXAMPLE}. There is no default.")
    if re.search(r"[@?#]", url):
        raise InputError(
            f"{key} holds a login or a query, which would be saved with the results. "
            f"Put the key in an environment variable, and name that variable by {group}.api_key_env."
        )
    if not _is_web_address(url):
        raise InputError(f"{key}={url} is not an address. Write it as in {key}={_EXAMPLE}")
    address = url.rstrip("/")
    if not urlsplit(address).path.endswith("/v1"):
        nearest = address.rpartition("/v1/")[0] or address
        raise InputError(f"{key}={url} must end in /v1. Did you mean {nearest}/v1?")
    return address


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable() and " " not in url


def require_variable_name(name: object, group: str = "model") -> None:
    if name is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
        raise InputError(
            f"{group}.api_key_env takes the name of an environment variable, such as OPENAI_API_KEY, "
            "and never the key itself."
        )


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
