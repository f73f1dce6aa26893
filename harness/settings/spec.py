"""`RunSpec`: the one description of a run. Planning makes it, the store saves it, and all that follows reads it."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import ConfigDict

from harness.cache import STRATEGIES, Retention, Strategy
from harness.files.user_code import needs_trust
from harness.schema import nested
from harness.settings.keys import GROUPS, LIST_KEYS, is_seed
from harness.settings.model import ResolvedModelSettings
from harness.settings.run import Settings
from harness.settings.targets import plugin_targets
from harness.settings.validation import effective_settings
from harness.tasks import find_task


class SavedStrategy(Strategy):
    """Holds the keys of a user's strategy in a saved run, since reading a run must import none of its code."""

    model_config = ConfigDict(extra="allow")

    def retention(self) -> Retention:
        raise NotImplementedError("a saved run's strategy has to be imported before it can run")

    @classmethod
    def target(cls) -> str:
        raise NotImplementedError("only the saved keys name a user's strategy; change a saved spec by from_keys")


class RunSpec(Settings):
    """A run's settings with everything resolved: its model's commit, device and dtype, its template and its sampling.

    A key that does not apply to the run has its default.
    """

    model: ResolvedModelSettings

    @classmethod
    def of(cls, asked: Settings, model: ResolvedModelSettings) -> Self:
        groups: dict[str, Any] = {name: getattr(asked, name) for name in Settings.model_fields} | {"model": model}
        return cls.model_construct(**groups)

    @classmethod
    def from_keys(cls, by_key: dict[str, Any]) -> Self:
        """Reads what was saved. It checks nothing, since a run must open even if today's rules would refuse it."""
        tree = nested({key: tuple(value) if key in LIST_KEYS else value for key, value in by_key.items()})
        tree["model"].setdefault("dtype", "auto")
        sections: dict[str, Any] = {name: cls.model_fields[name].annotation for name in GROUPS if name != "cache"}
        sections["task"] = find_task(tree["task"]["kind"])
        groups = {name: section.model_construct(**tree.get(name, {})) for name, section in sections.items()}
        cache = tree["cache"]
        built_in = STRATEGIES.get(cache.pop("_target_"))
        groups["cache"] = built_in.model_construct(**cache) if built_in else SavedStrategy.model_validate(cache)
        spec = cls.model_construct(**tree | groups)
        vars(spec)["by_key"] = by_key
        return spec

    @cached_property
    def by_key(self) -> dict[str, Any]:
        """The keys that take effect, as users type them. It is for hashing, saving, naming and comparing runs."""
        return effective_settings(self)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copied = super().model_copy(update=update, deep=deep)
        vars(copied).pop("by_key", None)
        return copied

    # Only some strategies have these keys. Each is None where the run's has not, or where another key takes its place.

    @property
    def budget(self) -> int | None:
        return self.by_key.get("cache.budget")

    @property
    def ratio(self) -> float | None:
        return self.by_key.get("cache.ratio")

    @property
    def threshold(self) -> float | None:
        """Beside a budget or a ratio, a key of this name is a user's own."""
        return self.by_key.get("cache.threshold") if self.budget is None and self.ratio is None else None

    @property
    def interval(self) -> int | None:
        return self.by_key.get("cache.interval") if self.schedule == "periodic" else None

    @property
    def bits(self) -> int | None:
        return self.by_key.get("cache.bits")

    @property
    def schedule(self) -> str | None:
        return self.by_key.get("cache.schedule")

    @property
    def seed_keys(self) -> tuple[str, ...]:
        """Runs that differ only in these are one setting."""
        return tuple(filter(is_seed, self.by_key))

    @property
    def reads_seed(self) -> bool:
        """Whether the sampler, the task or a strategy draws by the run's seed."""
        return any(self.by_key[key] == self.seed for key in self.seed_keys)

    @property
    def plugins(self) -> dict[str, str]:
        """The `_target_` of each class from outside the harness, in the cache or as a processor, by its key."""
        return plugin_targets(self.by_key)

    @property
    def needs_trust(self) -> bool:
        """Whether it runs code that only the user can vouch for."""
        return self.model.trust_remote_code or any(map(needs_trust, self.plugins.values()))
