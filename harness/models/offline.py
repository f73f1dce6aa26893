"""Lets a downloaded model load at once where there is no network."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import httpx2
from huggingface_hub import constants, get_session

_TRUSTED_FOR_S = 60


@contextmanager
def from_cache_if_offline() -> Iterator[None]:
    """Reads from the local cache if the hub cannot be reached.

    Left alone, the hub's client retries each optional file that a model lacks, for minutes in all.
    """
    was_offline = constants.HF_HUB_OFFLINE
    if not was_offline:
        constants.HF_HUB_OFFLINE = not _answers(constants.ENDPOINT, time.monotonic() // _TRUSTED_FOR_S)
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = was_offline


@lru_cache(1)
def _answers(address: str, period: float) -> bool:
    try:
        get_session().head(address, timeout=constants.HF_HUB_ETAG_TIMEOUT, follow_redirects=False)
    except httpx2.TransportError:
        return False
    return True
