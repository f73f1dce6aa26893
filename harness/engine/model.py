"""A loaded model, and which caches it can serve."""

from collections.abc import Callable
from functools import cached_property

import torch

from harness.cache import UNBOUNDED, Recompute, Retention, Strategy
from harness.engine.backend import Backend, Feed
from harness.engine.checkpoint import Checkpoint, load_weights
from harness.engine.memory import release
from harness.engine.positions import PositionScheme
from harness.engine.probe import choose_backend
from harness.engine.recompute import RecomputeBackend
from harness.errors import InputError
from harness.settings import ModelSettings, Settings

_SAMPLE_TEXT = "The ferry left the harbour at dawn, and by noon the islands had sunk below the horizon."


def check_positions(checkpoint: Checkpoint, settings: Settings) -> None:
    """Refuses what the config alone rules out, before any weights load."""
    scheme, name, cache = PositionScheme.of(checkpoint.config), checkpoint.settings.name, settings.cache
    if cache.retention().renumbers and not isinstance(cache, Recompute) and not scheme.rotary:
        raise InputError(
            f"cache={cache.name} with cache.positions=cache renumbers tokens, "
            f"and the positions of {name} are learned or fixed.\nUse cache.positions=original or cache=recompute."
        )
    if settings.runner.on_overflow == "continue" and scheme.context < UNBOUNDED:
        if scheme.rescales:
            limit = f"changes its rotary frequencies past {scheme.context} positions"
        elif not scheme.rotary:
            limit = f"has learned or fixed positions, {scheme.context} in all"
        else:
            return
        raise InputError(f"runner.on_overflow=continue cannot work: {name} {limit}. Use stop or truncate.")


class LoadedModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.settings.name
        model = load_weights(checkpoint.settings)
        self._architecture = type(model).__name__
        self.device = model.device
        self.weights_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.sample_ids: list[int] = checkpoint.tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False)
        self._backend = choose_backend(model, self.sample_ids, PositionScheme.of(checkpoint.config).context)
        self.rehearsed: set[object] = set()  # the kinds of work that it is warm for

    @cached_property
    def token_bytes(self) -> int:
        """What one more token adds to a cache."""
        cache, ids = self._backend.new_cache(Retention()), self.sample_ids[:2]
        with torch.inference_mode():
            self._backend.forward([Feed(cache, ids, len(ids), 0)])
        return cache.bytes_at(len(ids)) // len(ids)

    def backend(self, strategy: Strategy) -> Backend:
        backend = RecomputeBackend(self._backend) if isinstance(strategy, Recompute) else self._backend
        if reason := backend.refusal(strategy.retention()):
            raise InputError(
                f"cache={strategy.name} cannot run on {self._name} ({self._architecture}): {reason}.\n"
                "Use cache=full or cache=recompute."
            )
        return backend


class ModelSlot:
    """Holds one model at a time: it stays loaded until another is asked for, and is freed before that loads."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._settings: ModelSettings | None = None
        self._held: LoadedModel | Exception | None = None

    def get(self, checkpoint: Checkpoint) -> LoadedModel:
        if checkpoint.settings != self._settings or self._held is None:
            self._settings, self._held = checkpoint.settings, None
            release()
            self._announce(f"Loading {checkpoint.settings.name}")
            try:
                self._held = LoadedModel(checkpoint)
            except Exception as error:  # kept, so that each of the model's runs does not try again
                self._held = error
        if isinstance(self._held, Exception):
            raise self._held
        return self._held
