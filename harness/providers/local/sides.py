"""Opens a saved run, or the two of a pair, so that they can be fed tokens again."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from harness.analysis.baselines import Pair
from harness.cache import UNBOUNDED, Strategy, find_strategy
from harness.devices import has_device
from harness.engine.models.checkpoint import Checkpoint, PositionScheme, open_checkpoint
from harness.errors import InputError
from harness.files.user_code import is_library, needs_trust, plain_target
from harness.providers.local.driver import engine_driver
from harness.runner.plan import PlannedRun
from harness.runner.plugin_code import require_saved_strategy, running_targets
from harness.schema import group_of
from harness.settings import ModelSettings, SamplingSettings
from harness.settings.keys import SPEED_KEYS
from harness.settings.sampling import PROCESSORS
from harness.settings.targets import retargeted
from harness.settings.validation import validated
from harness.store.saved_run import SavedRun


@dataclass(frozen=True, eq=False)
class Side:
    """A saved run, with its checkpoint and its cache strategy."""

    run: SavedRun
    checkpoint: Checkpoint
    strategy: Strategy
    sampling: SamplingSettings

    @property
    def context(self) -> int:
        return PositionScheme.of(self.checkpoint.config).longest_stream(self.strategy.retention())

    @property
    def longest_stream(self) -> int:
        """The length at which its run would stop."""
        return UNBOUNDED if self.run.spec.runner.on_overflow == "continue" else self.context

    def reads_like(self, other: "Side") -> bool:
        """Tells whether one can be fed the other's tokens."""

        def reading(checkpoint: Checkpoint) -> object:
            return checkpoint.is_encoder_decoder, checkpoint.config.vocab_size, checkpoint.tokenizer.get_vocab()

        return self.checkpoint is other.checkpoint or reading(self.checkpoint) == reading(other.checkpoint)


class SavedSides:
    def __init__(
        self, planned: Iterable[PlannedRun] = (), trust_code: bool = False, changes: Mapping[str, Any] | None = None
    ) -> None:
        """The code of the `planned` runs is trusted. `changes` replace saved keys, such as a model's path or device."""
        self._trust_code = trust_code
        self._changes = group_of(changes or {}, "model")
        self._checkpoints: dict[str, Checkpoint] = {}
        self._planned_code: dict[str, tuple[str, str]] = {}  # by a target as typed: its hash, and its running name
        for run in planned:
            if run.spec.model.capabilities.has_logits:
                self._checkpoints[run.spec.model.model_dump_json()] = engine_driver(run).checkpoint
                for key, target in running_targets(run.spec).items():
                    self._planned_code[plain_target(target)] = (run.code[key].sha256, target)
        self._sides: dict[tuple[SavedRun, str], Side] = {}

    def of(self, pair: Pair) -> tuple[Side, Side]:
        """The run's side and the baseline's.

        The baseline takes the run's device and kernels unless those are what is compared, so both take one path.
        """
        borrowed = {
            name: value
            for name, value in pair.run.spec.model
            if f"model.{name}" in SPEED_KEYS and f"model.{name}" in pair.other_differences
        }
        return self._side(pair.run, {}), self._side(pair.baseline, borrowed)

    def of_run(self, run: SavedRun) -> Side:
        return self._side(run, {})

    def lacks_device(self, device: str) -> bool:
        return not has_device(device) and "device" not in self._changes

    def _side(self, run: SavedRun, borrowed: Mapping[str, Any]) -> Side:
        model_values = {**dict(run.spec.model), **borrowed, **self._changes}
        key = (run, str(model_values))
        if key not in self._sides:
            self._sides[key] = self._open(run, model_values)
        return self._sides[key]

    def _open(self, run: SavedRun, model_values: dict[str, Any]) -> Side:
        if self.lacks_device(model_values["device"]):
            model_values["device"] = "auto"
        model = validated(ModelSettings, model_values, "model")
        model_key = model.model_dump_json()
        if model.trust_remote_code and model_key not in self._checkpoints:
            self._require_trust(run)
        targets = {key: self._runnable(run, key) for key in run.spec.plugins}
        if model_key not in self._checkpoints:
            self._checkpoints[model_key] = open_checkpoint(model)
        return Side(run, self._checkpoints[model_key], _strategy(run, targets), _sampling(run, targets))

    def _runnable(self, run: SavedRun, key: str) -> str:
        """The name under which a plug-in runs the code that the run had."""
        target = run.spec.plugins[key]
        if target in self._planned_code:
            sha256, running = self._planned_code[target]
            if run.manifest.code_hashes.get(key, sha256) == sha256:
                return running
        # The engine builds a library's class as a processor only if it is one. A strategy may build anything.
        if needs_trust(target) and not (is_library(target) and key.startswith(PROCESSORS)):
            self._require_trust(run)
        return run.runnable_target(key)

    def _require_trust(self, run: SavedRun) -> None:
        if not self._trust_code:
            raise InputError(f"{run.path} runs code from outside the harness. If you trust it, add --trust-code.")


def _strategy(run: SavedRun, targets: Mapping[str, str]) -> Strategy:
    found = find_strategy(targets.get("cache") or run.spec.by_key["cache._target_"])
    values = retargeted(run.spec.cache.model_dump(exclude_unset=True), "cache", targets.get)
    if "bits" not in found.model_fields:  # every saved run is read as having this key
        values.pop("bits", None)
    strategy = validated(found, values, "cache")
    if "cache" in targets:
        require_saved_strategy(run, strategy)
    return strategy


def _sampling(run: SavedRun, targets: Mapping[str, str]) -> SamplingSettings:
    processors = retargeted(run.spec.sampling.processors, "sampling.processors", targets.get)
    values = dict(run.spec.sampling) | {"processors": processors}
    return validated(SamplingSettings, values, "sampling").for_category(None)
