"""A loaded model, and which caches it can serve."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from transformers import PreTrainedModel

from harness.cache import Recompute, Retention, Strategy
from harness.devices import is_out_of_memory, release
from harness.engine.backends.base import Backend, Feed
from harness.engine.backends.fast_paths import has_graphs, use_fast_paths
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.probe import choose_backend
from harness.engine.backends.recompute import RecomputeBackend
from harness.engine.backends.stock import EncoderDecoderBackend
from harness.engine.loop import Engine
from harness.engine.models.checkpoint import LOADING, Checkpoint, PositionScheme
from harness.engine.models.placement import bytes_by_place, devices_of
from harness.engine.models.weights import load_weights, too_large
from harness.engine.native import allows_native, native_linears, token_chooser
from harness.errors import InputError
from harness.settings import ModelSettings
from harness.settings.run import ChunkSize

_SAMPLE_TEXT = "The ferry left the harbour at dawn, and by noon the islands had sunk below the horizon."


class LoadedModel:
    def __init__(self, checkpoint: Checkpoint) -> None:
        with LOADING:
            self._load(checkpoint)

    def _load(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.settings
        self._name = settings.name
        linears = native_linears(checkpoint)
        model = load_weights(checkpoint, linears)
        self.module = model
        self._architecture = type(model).__name__
        self.devices = devices_of(settings)
        self.device = self.devices[0]
        self.placement = bytes_by_place(model)
        self.weights_bytes = sum(self.placement.values())
        sample_ids = checkpoint.tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False)
        self.sample_ids: list[int] = [token_id % checkpoint.vocabulary for token_id in sample_ids]
        try:
            self._backend = _backend_for(model, checkpoint, self.sample_ids)
            self.notes = list(use_fast_paths(self._backend, settings, self.sample_ids))
        except (MemoryError, OSError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            cause = "its weights fit, and then memory ran out on a few tokens"
            raise InputError(too_large(checkpoint, cause)) from error
        if settings.attention not in ("auto", self._backend.kernel):
            raise InputError(
                f"model.attention={settings.attention} cannot run on {self._name} ({self._architecture}), "
                f"which needs {self._backend.kernel}. Use model.attention=auto."
            )
        self.kernel = self._backend.kernel  # of attention
        sides = self._backend.parts or [self._backend]
        # If not, a prompt's scores are in memory.
        self.fuses_prompts = all(
            side.attention.fuses_prompts() if isinstance(side, PackedBackend) else side.kernel != "eager"
            for side in sides
        )
        self.compute_path = _compute_path(self._backend, has_native_linears=linears is not None)
        self._choose = token_chooser(settings)
        self.rehearsed: set[object] = set()  # the kinds of work that it is warm for

    @property
    def state_bytes(self) -> int:
        """What a cache holds for recurrent layers, however many tokens it has."""
        return self._backend.new_cache(Retention()).state_bytes

    @cached_property
    def token_bytes(self) -> int:
        """What one more token adds to a cache."""
        cache = self._backend.new_cache(Retention())
        ids = self.sample_ids[:2]
        cache.open_turn(len(ids))
        with torch.inference_mode():
            self._backend.forward([Feed(cache, ids, len(ids), 0)])
        return (cache.bytes_at(len(ids)) - cache.state_bytes) // len(ids)

    def engine(self, strategy: Strategy, chunk_size: ChunkSize, metered: bool = True) -> Engine:
        return Engine(self.backend(strategy), self.device, chunk_size, self._choose, metered)

    def backend(self, strategy: Strategy) -> Backend:
        backend = RecomputeBackend(self._backend) if isinstance(strategy, Recompute) else self._backend
        reason = backend.refusal(strategy.retention())
        if reason:
            raise InputError(
                f"{strategy.as_override()} cannot run on {self._name} ({self._architecture}): {reason}.\n"
                "Use cache=full, unquantised, or cache=recompute."
            )
        strategy._prepare(self.module)
        return backend


class ModelSlot:
    """Holds one model at a time: it stays loaded until another is asked for, and is freed before that loads."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._settings: ModelSettings | None = None
        self._held: LoadedModel | Exception | None = None

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.settings == self._settings and self._held is not None

    def get(self, checkpoint: Checkpoint) -> LoadedModel:
        if not self.holds(checkpoint):
            self._settings = checkpoint.settings
            self._held = None
            release()
            self._announce(f"Loading {checkpoint.settings.name}")
            try:
                self._held = LoadedModel(checkpoint)
            except Exception as error:  # kept, so that each of the model's runs does not try again
                self._held = error
        if isinstance(self._held, Exception):
            raise self._held
        assert self._held is not None
        return self._held


def _backend_for(model: PreTrainedModel, checkpoint: Checkpoint, sample_ids: list[int]) -> Backend:
    settings = checkpoint.settings
    context = PositionScheme.of(checkpoint.config).context
    backend: Backend
    if checkpoint.decoder_start_id is not None:
        backend = EncoderDecoderBackend(model, checkpoint.decoder_start_id, sample_ids)
    else:
        backend = choose_backend(model, sample_ids, context, settings.attention, allows_native(settings))
    for side in backend.parts or [backend]:
        if isinstance(side, PackedBackend):
            side.encode = partial(checkpoint.tokenizer.encode, add_special_tokens=False)
    return backend


def _compute_path(backend: Backend, has_native_linears: bool) -> str:
    if has_graphs(backend):
        return "cuda_graphs"
    if isinstance(backend, PackedBackend) and backend.is_fused:
        return "fused"
    return "mixed" if has_native_linears or backend.kernel == "native" else "torch"
