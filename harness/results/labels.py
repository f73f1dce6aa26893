"""What tells a sweep's runs apart."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from harness.settings.keys import BEAMS_ONLY, FOLLOWS, SAMPLING_ONLY

Manifest = Mapping[str, Any]

# The `cache` and `template` columns already say these.
_UNLISTED_KEYS: tuple[str, ...] = ("cache._target_", "cache.name", "template.kind")
# These say what to print and write, and change no run.
_UNLISTED_KEYS += ("runner.verbose", "runner.compare", "runner.report")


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
            words = [f"template={run['template']}"] * templates_vary + _words(run, keys, peers)
            labels[run["run_id"]] = " ".join([cache] * (len(caches) > 1 or not words) + words)
    uses = Counter(labels.values())
    return [labels[run["run_id"]] + f" ({run['run_id']})" * (uses[labels[run["run_id"]]] > 1) for run in runs]


def _telling_keys(runs: Sequence[Manifest]) -> list[str]:
    keys = varying_keys(runs)
    implied = {"template.name", *(key for key in keys if key.endswith(".sha256"))}
    implied.update(follower for key in keys if key != "seed" for follower in FOLLOWS.get(key, ()))
    if "task.kind" in keys:  # it says which keys a run has
        held = {key: {str(run["settings"][key]) for run in runs if key in run["settings"]} for key in keys}
        implied.update(key for key, values in held.items() if len(values) == 1)
    # A key that only some runs read says no more than their temperature or number of beams.
    implied.update(
        key for key in (*SAMPLING_ONLY, *BEAMS_ONLY) if len({run["settings"].get(key) for run in runs} - {None}) == 1
    )
    return [key for key in keys if key not in implied]


def _words(run: Manifest, keys: Sequence[str], peers: Sequence[Manifest]) -> list[str]:
    words = []
    for key in keys:
        if (value := run["settings"].get(key)) is not None:
            if key == "model.adapters":
                others = {path for peer in peers for path in peer["settings"][key]}
                value = "+".join(_shortened(path, others) for path in value) or "none"
            elif key.endswith((".name", ".path")):
                value = _shortened(value, {peer["settings"].get(key) or "" for peer in peers})
            words.append(f"{'model' if key == 'model.name' else key.rpartition('.')[2]}={value}".replace("\n", "\\n"))
    return list(dict.fromkeys(words))  # cache.seed follows seed, unless it is swept too


def _shortened(path: str, others: Collection[str]) -> str:
    """As few of its last parts as tell it from the others: many folders are called `checkpoint-500`."""
    parts = path.rstrip("/").split("/")
    rivals = [other.rstrip("/").split("/") for other in others if other != path]
    counts = (count for count in range(1, len(parts)) if all(rival[-count:] != parts[-count:] for rival in rivals))
    return "/".join(parts[-next(counts, len(parts)) :])
