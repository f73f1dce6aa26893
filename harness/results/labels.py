"""What tells a sweep's runs apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.settings import SAMPLING_ONLY

Manifest = Mapping[str, Any]

# The `cache` and `template` columns already say these.
_UNLISTED_KEYS = ("cache._target_", "cache.name", "template.kind")


def varying_keys(runs: Sequence[Manifest]) -> list[str]:
    settings = [run["settings"] for run in runs]
    keys = dict.fromkeys(key for values in settings for key in values if key not in _UNLISTED_KEYS)
    return [key for key in keys if any(values.get(key) != settings[0].get(key) for values in settings)]


def run_labels(runs: Sequence[Manifest]) -> list[str]:
    """A short name for each run: its cache, and the settings that set it apart from others with that cache."""
    labels: dict[str, str] = {}
    caches = {run["cache"] for run in runs}
    for cache in caches:
        peers = [run for run in runs if run["cache"] == cache]
        keys = _telling_keys(peers)
        templates_vary = len({run["template"] for run in peers}) > 1
        for run in peers:
            words = [f"template={run['template']}"] * templates_vary + _words(run, keys)
            labels[run["run_id"]] = " ".join([cache] * (len(caches) > 1 or not words) + words)
    return [labels[run["run_id"]] for run in runs]


def _telling_keys(runs: Sequence[Manifest]) -> list[str]:
    keys = varying_keys(runs)
    implied = {"template.name", *(key for key in keys if key.endswith(".sha256"))}
    if "model.name" in keys:
        implied.add("model.revision")
    # A key that only the greedy runs lack says no more than their temperature.
    implied.update(key for key in SAMPLING_ONLY if len({run["settings"].get(key) for run in runs} - {None}) == 1)
    return [key for key in keys if key not in implied]


def _words(run: Manifest, keys: Sequence[str]) -> list[str]:
    words = []
    for key in keys:
        if (value := run["settings"].get(key)) is not None:
            shown = str(value).rstrip("/").rpartition("/")[2] if key.endswith((".name", ".path")) else value
            words.append(f"{'model' if key == 'model.name' else key.rpartition('.')[2]}={shown}")
    return words
