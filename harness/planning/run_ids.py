"""Which settings make a run what it is."""

import json
from collections.abc import Mapping
from typing import Any

from harness.files.text import text_sha256
from harness.settings.applicability import applicable
from harness.settings.keys import INCIDENTAL, IRRELEVANT, NEUTRAL
from harness.settings.sections import Settings, dotted


def effective_settings(settings: Settings) -> dict[str, Any]:
    """The dotted keys that apply to a run and take effect in it."""
    values = dotted(applicable(settings.as_tree()))
    unread = ("out", "objective", "metrics", "sampling.from_checkpoint", *settings.sampling.unread())
    plants_facts = settings.task.kind == "recall"
    return {key: value for key, value in values.items() if key not in unread or (key == "seed" and plants_facts)}


def token_identity(effective: Mapping[str, Any], prompts_sha256: str, template_source: str | None) -> str:
    """Equal for runs that must give the same tokens."""
    left_out = (*INCIDENTAL, *IRRELEVANT, "model.sha256")
    deciding = {key: value for key, value in effective.items() if key not in left_out and not _is_neutral(key, value)}
    deciding["model.name"] = effective.get("model.sha256") or effective["model.name"]
    return _short_hash([deciding, prompts_sha256, template_source])


def batch_identity(effective: Mapping[str, Any], prompts_sha256: str, template_source: str | None) -> str:
    """Equal for runs that differ only in sampling or seed."""
    rest = {key: value for key, value in effective.items() if key != "seed" and not key.startswith("sampling.")}
    return variant_id(token_identity(rest, prompts_sha256, template_source), effective)


def variant_id(identity: str, effective: Mapping[str, Any]) -> str:
    """A sweep over, say, the batch size is there to time each one, so its runs get ids of their own."""
    values = [(key, effective[key]) for key in INCIDENTAL if not _is_neutral(key, effective[key])]
    return _short_hash([identity, [[key, value] if key in NEUTRAL else value for key, value in values]])


def _is_neutral(key: str, value: object) -> bool:
    return key in NEUTRAL and value == NEUTRAL[key]


def _short_hash(value: object) -> str:
    return text_sha256(json.dumps(value, sort_keys=True))[:12]
