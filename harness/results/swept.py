"""What a sweep varied, as it would be typed."""

from collections.abc import Sequence

from harness.results.labels import as_typed, varying_keys
from harness.settings.keys import FOLLOWERS_OF
from harness.store.manifest import Manifest

_LONGEST_VALUE = 40  # characters; a system prompt may run to pages


def swept_values(runs: Sequence[Manifest]) -> dict[str, list[str]]:
    """Gives the values of each key that has several. A key that only follows from another is left out."""
    choices = {"cache": [run.cache for run in runs], "template": [run.template for run in runs]}
    for key in varying_keys([run.settings for run in runs]):
        if not key.endswith("sha256") and key != "template.name":
            choices[key] = [as_typed(run.settings[key]) for run in runs if key in run.settings]
    swept = {key: list(dict.fromkeys(values)) for key, values in choices.items() if len(set(values)) > 1}
    followers = {follower for key in swept for follower in FOLLOWERS_OF.get(key, ())}
    return {key: [_shortened(key, text) for text in texts] for key, texts in swept.items() if key not in followers}


def _shortened(key: str, text: str) -> str:
    line = " ".join(text.split())
    if len(line) <= _LONGEST_VALUE:
        return line
    # Paths differ at their ends.
    return f"…{line[-_LONGEST_VALUE:]}" if key.endswith((".name", "path")) else f"{line[:_LONGEST_VALUE]}…"
