"""Which run is the baseline of which, by their manifests alone, and which turns a pair has in common."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from harness.analysis.labels import as_typed
from harness.cache import Full
from harness.errors import InputError
from harness.records import LABEL_COLUMNS, TurnKey
from harness.settings.keys import FOLLOWER_KEYS, FOLLOWERS_OF, NO_EFFECT_KEYS, SPEED_KEYS, VARIANT_KEYS, is_seed
from harness.store.comparisons import conversations_of, predictions_for
from harness.store.saved_run import SavedRun

# Keys, or the columns run_id, model, template and cache, with the values that a baseline has.
Baseline = Mapping[str, Any]

_IGNORED_KEYS = (*NO_EFFECT_KEYS, "task.score_from")

_FREE_KEYS = ("template.kwargs.", "model.fields.")  # a run has only those that the user gave it


@dataclass(frozen=True, eq=False)
class Pair:
    run: SavedRun
    baseline: SavedRun
    other_differences: tuple[str, ...]  # besides what was to be compared

    @property
    def has_failed(self) -> bool:
        return "failed" in (self.run.manifest.status, self.baseline.manifest.status)

    @property
    def has_logits(self) -> bool:
        return self.run.capabilities.has_logits and self.baseline.capabilities.has_logits

    @property
    def differs_in_cache(self) -> bool:
        return self.has_logits and any(key.startswith("cache.") for key in differing_keys(self.run, self.baseline))

    @cached_property
    def logits_can_differ(self) -> bool:
        """Whether the two can give other logits for the same tokens. Only then is teacher forcing of use."""
        keys = differing_keys(self.run, self.baseline) if self.has_logits else ()
        return any(key.startswith(("model.", "cache.")) and key != "cache.name" for key in keys)


def find_pairs(runs: Sequence[SavedRun], baseline: Baseline | None = None) -> list[Pair]:
    """Pairs each run with its baseline.

    By default that is the unquantised `full` whose other settings give the same tokens. Where the user named the
    baselines, a run that two of them fit equally well is left out.
    """
    return [best for best, rival in _nearest(runs, baseline) if rival is None or baseline is None]


def speed_baselines(runs: Sequence[SavedRun]) -> dict[SavedRun, SavedRun]:
    """The full cache of each run of `task=speed`. It has the same batch size, or the same memory to fill."""
    wanted = {"cache": "full"}
    timed = [run for run in runs if run.task.measures_speed]
    baselines = [run for run in timed if is_baseline(run, wanted)]
    pairs = (_pair(run, baseline, wanted) for run in timed if run not in baselines for baseline in baselines)
    return {pair.run: pair.baseline for pair in pairs if not pair.other_differences}


def unclear_pairs(runs: Sequence[SavedRun], baseline: Baseline) -> Iterator[tuple[str, str]]:
    """Yields each run that several baselines fit equally well, with a setting that would pick one."""
    for best, rival in _nearest(runs, baseline):
        if rival is not None:
            chosen = best.baseline
            keys = [key for key in _deciding(differing_keys(chosen, rival.baseline)) if key in chosen.spec.by_key]
            setting = f"{keys[0]}={as_typed(chosen.spec.by_key[keys[0]])}" if keys else f"run_id={chosen.run_id}"
            yield best.run.run_id, setting


def require_pairs(runs: Sequence[SavedRun], baseline: Baseline) -> None:
    named = " ".join(f"{key}={as_typed(value)}" for key, value in baseline.items())
    if all(run.task.why_not_compared for run in runs):
        raise InputError(runs[0].task.why_not_compared)
    if not any(is_baseline(run, baseline) for run in runs):
        key = next(iter(baseline))
        values = dict.fromkeys(as_typed(_value_of(run, key)) for run in runs)
        if named == "cache=full" and "full" in values:
            named += " with no cache.bits"
        raise InputError(
            f"No run has {named}. These runs have {key}={','.join(values)}. "
            "Name a baseline by --baseline KEY=VALUE, or add a folder that holds one."
        )
    if not find_pairs(runs, baseline):
        unclear = next(unclear_pairs(runs, baseline), None)
        if unclear is not None:
            _, setting = unclear
            raise InputError(f"Several baselines fit equally well. Pick one, as by adding --baseline {setting}")
        if all(is_baseline(run, baseline) for run in runs):
            raise InputError(
                f"Every run has {named}, which marks the baselines, so none is left to compare. "
                "Rank the settings by --metric NAME, or name other baselines by --baseline KEY=VALUE."
            )
        raise InputError(f"There is nothing to compare with {named}: no other run has the same task.")


def shared_turns(pair: Pair) -> dict[TurnKey, int]:
    """The index of each of the run's turns that the baseline ran too, on the same prompt."""
    baseline_turns = {turn.key: turn for turn in pair.baseline.turns if turn.has_output}
    shared = {}
    for index, turn in enumerate(pair.run.turns):
        key = turn.key
        base = baseline_turns.get(key)
        if base is not None and turn.has_output and pair.run.task.can_compare(turn, base):
            shared[key] = index
    return shared


def unforced(pair: Pair) -> set[str]:
    """The hashes of the baseline's conversations that have yet to be fed through the run's cache."""
    if not pair.logits_can_differ:
        return set()
    done = predictions_for(pair.run.path, pair.baseline)
    left = {sha256: turns for sha256, turns in conversations_of(pair.baseline).items() if sha256 not in done}
    shared = shared_turns(pair) if left else {}
    return {sha256 for sha256, turns in left.items() if any(turn.key in shared for turn in turns)}


def differing_keys(one: SavedRun, other: SavedRun) -> list[str]:
    """A key that only one run reads, as `top_p` beside a greedy run, is left out: it follows from another."""
    keys = [key for key in one.spec.by_key if key in other.spec.by_key or key.startswith(_FREE_KEYS)]
    keys += [key for key in other.spec.by_key if key.startswith(_FREE_KEYS) and key not in one.spec.by_key]
    ignored = set(_IGNORED_KEYS)
    if one.spec.model.sha256 and one.spec.model.sha256 == other.spec.model.sha256:
        ignored.add("model.name")  # a folder that was moved
    if one.spec.model.adapter_revisions == other.spec.model.adapter_revisions:
        ignored.add("model.adapters")
    found = [key for key in keys if key not in ignored and one.spec.by_key.get(key) != other.spec.by_key.get(key)]
    if one.capabilities != other.capabilities:
        found.append("model.server")
    if one.manifest.template_sha256 != other.manifest.template_sha256 and "template.kind" not in found:
        found.append("template.source")
    if one.manifest.prompts_sha256 != other.manifest.prompts_sha256:
        found.append("the prompts")
    return found


def is_baseline(run: SavedRun, wanted: Baseline) -> bool:
    def has(key: str, value: object) -> bool:
        if (key, value) == ("cache", "full"):
            return type(run.spec.cache) is Full
        if key == "template" and value == run.spec.template.kind:
            return True
        return _value_of(run, key) in (value, [value])

    quantised = "cache" in wanted and "cache.bits" not in wanted and run.spec.bits is not None
    return not quantised and all(has(key, value) for key, value in wanted.items())


def _pair(run: SavedRun, baseline: SavedRun, wanted: Baseline) -> Pair:
    keys = differing_keys(run, baseline)
    if "run_id" in wanted:  # one run against all others: their caches are what is compared
        keys = [key for key in keys if not key.startswith("cache.")]
    implied = {follower for key in keys for follower in FOLLOWERS_OF.get(key, ())}
    if "cache._target_" in keys:
        implied.add("cache.name")
    return Pair(run, baseline, tuple(key for key in keys if not _is_compared(key, wanted) and key not in implied))


def _is_compared(key: str, wanted: Baseline) -> bool:
    named = {"model.name" if name == "model" else name for name in wanted}
    if "seed" in named and is_seed(key):
        return True
    return key in named or key.partition(".")[0] in named or any(key in FOLLOWERS_OF.get(name, ()) for name in named)


def _buckets(runs: Sequence[SavedRun], wanted: Baseline) -> dict[SavedRun, str]:
    """Runs in different buckets differ in more than what is compared. This spares trying each against each."""
    excused = {*_IGNORED_KEYS, *VARIANT_KEYS, *FOLLOWER_KEYS}
    buckets: dict[SavedRun, str] = {}
    for kind in {run.task.kind for run in runs}:
        peers = [run for run in runs if run.task.kind == kind]
        common = set.intersection(*(set(run.spec.by_key) for run in peers)) - excused
        keys = [key for key in common if not (_is_compared(key, wanted) or key.startswith("cache."))]
        buckets |= {run: str([kind, *(run.spec.by_key[key] for key in keys)]) for run in peers}
    return buckets


def _deciding(keys: Sequence[str]) -> list[str]:
    """Keeps the keys that change tokens by more than rounding."""
    return [key for key in keys if key not in SPEED_KEYS]


def _value_of(run: SavedRun, key: str) -> Any:
    return getattr(run.manifest, key) if key in LABEL_COLUMNS else run.spec.by_key.get(key)


def _nearest(runs: Sequence[SavedRun], baseline: Baseline | None) -> Iterator[tuple[Pair, Pair | None]]:
    """Yields each run's nearest baseline, and any other that is as near and gives other tokens."""
    wanted = {"cache": "full"} if baseline is None else baseline
    runs = [run for run in runs if not run.task.why_not_compared]
    baselines = [run for run in runs if is_baseline(run, wanted)]
    buckets = _buckets(runs, wanted)
    by_bucket = defaultdict(list)
    for run in baselines:
        by_bucket[buckets[run]].append(run)
    for run in runs:
        if is_baseline(run, wanted):
            continue
        alike = (_pair(run, other, wanted) for other in by_bucket[buckets[run]])
        options = [pair for pair in alike if not _deciding(pair.other_differences)]
        if not options and baseline is not None:
            options = [_pair(run, other, wanted) for other in baselines if other.task.kind == run.task.kind]
        if options:
            best = min(options, key=_distance)
            least = _distance(best)
            equals = (pair for pair in options if _distance(pair) == least)
            rivals = (pair for pair in equals if _deciding(differing_keys(best.baseline, pair.baseline)))
            yield best, next(rivals, None)


def _distance(pair: Pair) -> tuple[int, ...]:
    """Counts unwanted differences that change tokens, then all unwanted ones, then all. The same folder wins ties."""
    others = pair.other_differences
    all_keys = differing_keys(pair.run, pair.baseline)
    is_elsewhere = pair.run.path.parent != pair.baseline.path.parent
    return len(_deciding(others)), len(others), len(all_keys), is_elsewhere
