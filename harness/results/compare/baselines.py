"""Which run is the baseline of which. It reads only manifests."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from harness.cache import Full
from harness.errors import InputError
from harness.records import LABEL_COLUMNS
from harness.settings.keys import FOLLOWERS, FOLLOWS, INCIDENTAL, IRRELEVANT
from harness.store.saved_run import RunFolder

RunT = TypeVar("RunT", bound=RunFolder)
# Keys, or the columns run_id, model, template and cache, with the values that a baseline has.
Baseline = Mapping[str, Any]

_PROMPTS = "the prompts"


@dataclass(frozen=True, eq=False)
class Pair(Generic[RunT]):
    run: RunT
    baseline: RunT
    other_differences: tuple[str, ...]  # besides what was to be compared

    @property
    def has_failed(self) -> bool:
        return "failed" in (self.run.manifest["status"], self.baseline.manifest["status"])

    @cached_property
    def predicts_otherwise(self) -> bool:
        """Whether the two can give other logits for the same tokens."""
        keys = differing_keys(self.run, self.baseline)
        return any(key.startswith(("model.", "cache.")) and key != "cache.name" for key in keys)


def find_pairs(runs: Sequence[RunT], baseline: Baseline | None = None) -> list[Pair[RunT]]:
    """With no `baseline`, each other cache and the unquantised `full` whose other settings give the same tokens."""
    return [best for best, rival in _nearest(runs, baseline) if rival is None or baseline is None]


def unclear_pairs(runs: Sequence[RunFolder], baseline: Baseline) -> Iterator[tuple[str, str]]:
    """Each run that several baselines fit equally well, with a setting that would pick one."""
    for best, rival in _nearest(runs, baseline):
        if rival is not None:
            own, keys = best.baseline, _deciding(differing_keys(best.baseline, rival.baseline))
            key = next((key for key in keys if key in own.settings), "run_id")
            yield best.run.manifest["run_id"], f"{key}={as_typed(own.settings.get(key, own.manifest['run_id']))}"


def require_pairs(runs: Sequence[RunFolder], baseline: Baseline) -> None:
    named = " ".join(f"{key}={as_typed(value)}" for key, value in baseline.items())
    if not any(is_baseline(run, baseline) for run in runs):
        key = next(iter(baseline))
        values = dict.fromkeys(
            as_typed(run.manifest[key] if key in LABEL_COLUMNS else run.settings.get(key)) for run in runs
        )
        unquantised = " with no cache.bits" * (named == "cache=full" and "full" in values)
        raise InputError(
            f"No run has {named}{unquantised}. These runs have {key}={','.join(values)}. "
            "Name a baseline by --baseline KEY=VALUE, or add a folder that holds one."
        )
    if not find_pairs(runs, baseline):
        for _, setting in unclear_pairs(runs, baseline):
            raise InputError(f"Several baselines fit equally well. Pick one, as by adding --baseline {setting}")
        if all(is_baseline(run, baseline) for run in runs):
            raise InputError(
                f"Every run has {named}, which marks the baselines, so none is left to compare. "
                "Rank the settings by --metric NAME, or name other baselines by --baseline KEY=VALUE."
            )
        raise InputError(f"There is nothing to compare with {named}: no other run has the same task.")


def differing_keys(one: RunFolder, other: RunFolder) -> list[str]:
    """A key that only one run reads, as `top_p` beside a greedy run, follows from another that differs."""
    keys = [key for key in one.settings if key in other.settings or key.startswith("template.kwargs.")]
    keys += [key for key in other.settings if key.startswith("template.kwargs.") and key not in one.settings]
    ignored = {*IRRELEVANT, "task.score_from"}
    if one.settings.get("model.sha256") and one.settings["model.sha256"] == other.settings.get("model.sha256"):
        ignored.add("model.name")  # a folder that was moved
    if one.settings["model.adapter_revisions"] == other.settings["model.adapter_revisions"]:
        ignored.add("model.adapters")
    found = [key for key in keys if key not in ignored and one.settings.get(key) != other.settings.get(key)]
    if one.manifest.get("template_sha256") != other.manifest.get("template_sha256") and "template.kind" not in found:
        found.append("template.source")
    return found + [_PROMPTS] * (one.manifest["prompts_sha256"] != other.manifest["prompts_sha256"])


def is_baseline(run: RunFolder, wanted: Baseline) -> bool:
    def has(key: str, value: object) -> bool:
        if (key, value) == ("cache", "full"):
            return bool(run.settings["cache._target_"] == Full.target())
        if key == "template" and value == run.settings.get("template.kind"):
            return True
        own = run.manifest[key] if key in LABEL_COLUMNS else run.settings.get(key)
        return own in (value, [value])

    quantised = "cache" in wanted and "cache.bits" not in wanted and run.settings["cache.bits"] is not None
    return not quantised and all(has(key, value) for key, value in wanted.items())


def _pair(run: RunT, baseline: RunT, wanted: Baseline) -> Pair[RunT]:
    keys = differing_keys(run, baseline)
    if "run_id" in wanted:  # one run against all others: their caches are what is compared
        keys = [key for key in keys if not key.startswith("cache.")]
    implied = {follower for key in keys for follower in FOLLOWS.get(key, ())}
    if "cache._target_" in keys:
        implied.add("cache.name")
    return Pair(run, baseline, tuple(key for key in keys if not _is_compared(key, wanted) and key not in implied))


def _is_compared(key: str, wanted: Baseline) -> bool:
    named = {"model.name" if name == "model" else name for name in wanted}
    return key in named or key.partition(".")[0] in named or any(key in FOLLOWS.get(name, ()) for name in named)


def _kinds(runs: Sequence[RunFolder], wanted: Baseline) -> Callable[[RunFolder], str]:
    """Runs of two kinds differ in more than what is compared. It spares trying each run against each baseline."""
    excused = {*IRRELEVANT, *INCIDENTAL, "task.score_from", *FOLLOWERS}

    def kind_of(run: RunFolder) -> str:
        return str([run.task, *(run.settings[key] for key in keys[run.task])])

    keys: dict[str, list[str]] = {}
    for task in {run.task for run in runs}:
        common = set.intersection(*(set(run.settings) for run in runs if run.task == task)) - excused
        keys[task] = [key for key in common if not (_is_compared(key, wanted) or key.startswith("cache."))]
    return kind_of


def _deciding(keys: Sequence[str]) -> list[str]:
    """Those that change tokens by more than rounding."""
    return [
        key
        for key in keys
        if key not in INCIDENTAL or key in ("model.name", "model.adapters", "model.trust_remote_code")
    ]


def _nearest(runs: Sequence[RunT], baseline: Baseline | None) -> Iterator[tuple[Pair[RunT], Pair[RunT] | None]]:
    """For each run that has a baseline, the nearest, and any other that is as near and gives other tokens."""
    wanted = {"cache": "full"} if baseline is None else baseline
    baselines = [run for run in runs if is_baseline(run, wanted)]
    kind_of, by_kind = _kinds(runs, wanted), defaultdict(list)
    for run in baselines:
        by_kind[kind_of(run)].append(run)
    for run in (run for run in runs if not is_baseline(run, wanted)):
        alike = (_pair(run, other, wanted) for other in by_kind[kind_of(run)])
        options = [pair for pair in alike if not _deciding(pair.other_differences)]
        if not options and baseline is not None:
            options = [_pair(run, other, wanted) for other in baselines if other.task == run.task]
        if options:
            best = min(options, key=_distance)
            equals = (pair for pair in options if _distance(pair) == _distance(best))
            yield best, next((pair for pair in equals if _deciding(differing_keys(best.baseline, pair.baseline))), None)


def _distance(pair: Pair[RunT]) -> tuple[int, ...]:
    others, all_keys = pair.other_differences, differing_keys(pair.run, pair.baseline)
    return len(_deciding(others)), len(others), len(all_keys), pair.run.path.parent != pair.baseline.path.parent


def as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)
