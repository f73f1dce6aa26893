"""Lets a downloaded model load at once where there is no network, or the hub is too busy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path

import httpx2
from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

_TRUSTED_FOR_S = 60


@contextmanager
def from_cache_if_offline(name: str, snapshot: Path) -> Iterator[None]:
    """Reads from the local cache if the hub does not serve this model now.

    Left alone, the hub's client retries each optional file that a model lacks, for minutes in all.
    """
    was_offline = constants.HF_HUB_OFFLINE
    if not was_offline:
        file_address = hf_hub_url(name, "config.json")
        status = _status(constants.ENDPOINT, file_address, time.monotonic() // _TRUSTED_FOR_S)
        # Weights that have yet to come are worth the client's waiting.
        has_weights = any(file.suffix in (".safetensors", ".bin") for file in snapshot.iterdir())
        constants.HF_HUB_OFFLINE = status is None or (_is_busy(status) and has_weights)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


def _is_busy(status: int) -> bool:
    return status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500


@lru_cache(16)
def _status(hub_address: str, file_address: str, period: float) -> int | None:
    """Gives the status of the hub's answer for a file, or None for no answer. Files have their own rate limit."""
    session = get_session()
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        session.head(hub_address, timeout=timeout, follow_redirects=False)
        answer = session.head(file_address, headers=build_hf_headers(), timeout=timeout, follow_redirects=False)
    except httpx2.TransportError:
        return None
    return answer.status_code
