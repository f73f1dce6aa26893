"""Which settings make a run what it is."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from harness.config.keys import applicable
from harness.settings import Settings, dotted

# Greedy decoding reads none of these.
SAMPLING_ONLY = ("sampling.top_k", "sampling.top_p", "sampling.min_p", "seed")
# These change a run's speed or label, and its tokens by rounding at most.
_INCIDENTAL = ("runner.batch_size", "runner.chunk_size", "model.device", "cache.name")
# These change nothing, or only say where the prompts and template come from, whose content is hashed instead.
_IRRELEVANT = (
    "runner.stream",
    "model.trust_remote_code",
    "template.path",
    *(f"prompts.{leaf}" for leaf in ("name", "url", "sha256", "path", "message", "input", "limit", "categories")),
)


def effective_settings(settings: Settings) -> dict[str, Any]:
    """The dotted keys that apply to a run and take effect in it."""
    values = dotted(applicable(settings.as_tree()))
    greedy = settings.task.kind == "score" or settings.sampling.temperature == 0
    unread = ("out", "sampling.from_checkpoint", *(SAMPLING_ONLY if greedy else ()))
    return {key: value for key, value in values.items() if key not in unread}


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def token_identity(effective: Mapping[str, Any], prompts_sha256: str, template_source: str | None) -> str:
    """Equal for runs that must give the same tokens."""
    deciding = {key: value for key, value in effective.items() if key not in (*_INCIDENTAL, *_IRRELEVANT)}
    return _short_hash([deciding, prompts_sha256, template_source])


def incidentals(effective: Mapping[str, Any]) -> tuple[Any, ...]:
    return tuple(effective[key] for key in _INCIDENTAL)


def run_id(identity: str, own_incidentals: tuple[Any, ...], swept: bool) -> str:
    """A sweep over, say, the batch size is there to time each one, so its runs get ids of their own."""
    return _short_hash([identity, own_incidentals]) if swept else identity


def _short_hash(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True))[:12]
