"""The runs of a sweep: their ids, what is left to do of them, and which of them go together.

A run's id is its `token_identity`. Where several runs in a folder share that, each gets its `variant_id`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.cache import Strategy
from harness.cache.retention import prefill_kind
from harness.files.text import text_sha256
from harness.files.user_code import is_user_code
from harness.files.user_sources import Code
from harness.records import Prompt
from harness.runner.driver import Driver
from harness.settings.keys import NO_EFFECT_KEYS, VARIANT_KEYS
from harness.settings.model import ModelSettings
from harness.settings.sampling import PROCESSORS
from harness.settings.spec import RunSpec
from harness.store.migration import FIRST_KEYS, FIRST_VARIANT_KEYS, LATER_DEFAULTS, later_defaults
from harness.store.saved_run import SavedRun

_VARIANT_ORDER = (*FIRST_VARIANT_KEYS, *sorted(set(VARIANT_KEYS) - set(FIRST_VARIANT_KEYS)))
# A process holds a file open for each run of a group, and 256 files is a common limit.
LARGEST_GROUP = 128


@dataclass(frozen=True, eq=False)
class PlannedRun:
    run_id: str
    spec: RunSpec
    resolved_from: Mapping[str, Any]  # what was asked for, where that differs
    prompts: Sequence[Prompt]
    prompts_sha256: str
    driver: Driver
    origin: SavedRun | None  # the saved run that it repeats
    code: Mapping[str, Code]  # of its plug-ins, by their keys
    command: tuple[str, ...] | None

    def is_finished(self, saved: SavedRun) -> bool:
        """The journal is counted too, since a power cut can take its end and leave the status."""
        return saved.is_done and saved.turn_count >= self.driver.turn_count

    def is_same_variant(self, saved: SavedRun, is_only_match: bool) -> bool:
        """Tells whether a saved run with the same tokens also has the same batch size, device and so on.

        `is_only_match` says that the folder holds no other run with those tokens.
        """
        moved = set()
        if self.origin is not None and self.origin.path.resolve() == saved.path.resolve() and is_only_match:
            moved.add("model.url")  # it is being resumed, and its server has another address now
        if self.spec.model.sha256 and not Path(saved.manifest.model).exists():
            moved.add("model.name")
        adapters = saved.spec.model.adapters
        if any(Path(name).is_absolute() and not Path(name).exists() for name in adapters):
            moved.add("model.adapters")
        return all(
            self.spec.by_key[key] == saved.spec.by_key.get(key)
            or self.resolved_from.get(key, self.spec.by_key[key]) == saved.asked(key)
            for key in VARIANT_KEYS
            if key in self.spec.by_key and key not in moved
        )


@dataclass(frozen=True)
class Plan:
    by_cell: Sequence[PlannedRun]
    saved: Mapping[str, SavedRun]  # what the folder holds already, by run_id

    @property
    def runs(self) -> list[PlannedRun]:
        return list(dict.fromkeys(self.by_cell))

    def unfinished(self) -> dict[PlannedRun, int]:
        """The runs that have yet to finish, each with the number of turns that it has left."""
        left = {}
        for run in self.runs:
            saved = self.saved.get(run.run_id)
            if saved is None or not run.is_finished(saved):
                left[run] = run.driver.turn_count - (saved.turn_count if saved else 0)
        return left


def batch_groups(runs: Sequence[PlannedRun], most: int = LARGEST_GROUP) -> list[list[PlannedRun]]:
    """Groups the runs that share batches, with each model's groups next to one another."""
    by_model: dict[ModelSettings, dict[str, list[PlannedRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_model[run.spec.model][_batch_key(run)].append(run)
    groups = []
    for by_key in by_model.values():
        # Those that share a prefill come last, so that they can be compared with answers that are known by then.
        for group in sorted(by_key.values(), key=lambda group: group[0].spec.cache.retention().shares_prefill):
            groups += _split_evenly(group, min(most, LARGEST_GROUP))
    return groups


def _batch_key(run: PlannedRun) -> str:
    """Runs share batches if they differ only in sampling and seed, and in caches that take over one prefill."""
    if not run.driver.shares_batches:
        return run.run_id
    kind = prefill_kind(run.spec.cache.retention())
    free = ("seed", "sampling", "cache") if kind else ("seed", "sampling")
    fixed = {key: value for key, value in run.spec.by_key.items() if key.partition(".")[0] not in free}
    identity = token_identity(fixed, run.prompts_sha256, run.driver.template.source)
    return f"{variant_id(identity, fixed)} {kind}"


def _split_evenly(runs: list[PlannedRun], most: int) -> list[list[PlannedRun]]:
    parts = math.ceil(len(runs) / most)
    size = math.ceil(len(runs) / parts)
    return [runs[start : start + size] for start in range(0, len(runs), size)]


def token_identity(
    by_key: Mapping[str, Any],
    prompts_sha256: str,
    template_source: str | None,
    code_hashes: Mapping[str, str] | None = None,
    inherited_keys: Collection[str] = (),
) -> str:
    """A hash that is equal for runs that must give the same tokens. It is a run's usual id."""
    left_out = {*VARIANT_KEYS, *NO_EFFECT_KEYS, *inherited_keys, "model.sha256"}
    deciding = {key: value for key, value in _hashed(by_key).items() if key not in left_out}
    deciding["model.name"] = by_key.get("model.sha256") or by_key["model.name"]
    processors = [key for key in by_key if key.startswith(PROCESSORS) and key.endswith("._target_")]
    if processors:  # their order matters, and the hash sorts its keys
        deciding[PROCESSORS] = processors
    if code_hashes:
        deciding["code"] = dict(code_hashes)
    return _short_hash([deciding, prompts_sha256, template_source])


def variant_id(identity: str, by_key: Mapping[str, Any]) -> str:
    """The id of a run among others with the same tokens, as in a sweep that times several batch sizes."""
    hashed = _hashed(by_key)
    # A later key is left out at its default, so its place does not identify it. It is hashed with its name.
    values = [hashed[key] if key in FIRST_KEYS else [key, hashed[key]] for key in _VARIANT_ORDER if key in hashed]
    return _short_hash([identity, values])


def keys_outside_id(strategy: Strategy) -> list[str]:
    """The later keys that a user's class inherits and leaves at their default. Only the class can tell which."""
    if not is_user_code(strategy.target()):
        return []
    inherited = (name for name in type(strategy).model_fields if strategy.has_built_in(name))
    unchanged = (
        f"cache.{name}" for name in inherited if getattr(strategy, name) == type(strategy).model_fields[name].default
    )
    return [key for key in unchanged if key not in FIRST_KEYS and key not in LATER_DEFAULTS]


def _hashed(by_key: Mapping[str, Any]) -> dict[str, Any]:
    defaults = later_defaults(by_key)
    return {key: value for key, value in by_key.items() if key not in defaults or value != defaults[key]}


def _short_hash(value: object) -> str:
    return text_sha256(json.dumps(value, sort_keys=True))[:12]
