"""What a sweep varied, as it would be typed."""

from collections.abc import Sequence

from harness.results.labels import as_typed, varying_keys
from harness.settings.keys import FOLLOWERS_OF
from harness.store.manifest import Manifest

_LONGEST_VALUE = 40  # characters; a system prompt may run to pages


def swept_values(runs: Sequence[Manifest]) -> dict[str, list[str]]:
    """Gives the values of each key that has several. A key that only follows from another is left out."""
    keys = ["cache", "template", *varying_keys([run.settings for run in runs])]
    choices = {key: _values(runs, key) for key in keys if not key.endswith("sha256") and key != "template.name"}
    swept = {key: values for key, values in choices.items() if len(values) > 1}
    followers = {follower for key in swept for follower in FOLLOWERS_OF.get(key, ())}
    return {key: [_shortened(key, text) for text in texts] for key, texts in swept.items() if key not in followers}


def held_fixed(part: Sequence[Manifest], whole: Sequence[Manifest]) -> list[str]:
    """Gives `KEY=VALUE` for each swept key that has one value in all the runs of a part of the sweep."""
    fixed = []
    for key in swept_values(whole):
        first, *others = (_values([run], key) for run in part)
        if first and all(values == first for values in others):
            fixed.append(f"{key}={_shortened(key, first[0])}")
    return fixed


def _values(runs: Sequence[Manifest], key: str) -> list[str]:
    if key in ("cache", "template"):
        return list(dict.fromkeys(getattr(run, key) for run in runs))
    return list(dict.fromkeys(as_typed(run.settings[key]) for run in runs if key in run.settings))


def _shortened(key: str, text: str) -> str:
    line = " ".join(text.split())
    if len(line) <= _LONGEST_VALUE:
        return line
    # Paths differ at their ends.
    return f"…{line[-_LONGEST_VALUE:]}" if key.endswith((".name", "path")) else f"{line[:_LONGEST_VALUE]}…"
