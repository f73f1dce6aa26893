"""A model with random weights, loaded as a user's is, which also runs on torch's path and as stock transformers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
from transformers import LlamaConfig, Qwen2Config

from benchmarks.gpu_check.plan import Shape
from harness.cache import Full
from harness.cache.kv_cache import Cache
from harness.engine.backends.attention_hook import IMPLEMENTATION
from harness.engine.backends.base import Backend
from harness.engine.backends.fast_paths import use_cuda_graphs
from harness.engine.backends.packed import PackedBackend
from harness.engine.backends.probe import choose_backend
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation, Limit
from harness.engine.loaded_model import LoadedModel
from harness.engine.loop import Engine
from harness.engine.models.checkpoint import open_checkpoint
from harness.engine.sampling import ChooseTokens, Sampler, choose_tokens
from harness.python_gc import freeze_imports
from harness.records import PromptSpan
from harness.settings import ModelSettings, SamplingSettings

_CHUNK = 512
_CONTEXT = 131_072


class RandomModel:
    def __init__(self, shape: Shape, dtype: str, device: str) -> None:
        freeze_imports()
        with tempfile.TemporaryDirectory() as folder:
            _config(shape).save_pretrained(folder)
            kernels = "triton" if device == "cpu" else "auto"
            keys: dict[str, Any] = {"dtype": dtype, "device": device, "kernels": kernels}
            checkpoint = open_checkpoint(ModelSettings(name=folder, random_weights=True, **keys))
            self.loaded = LoadedModel(checkpoint)
        self._tokenizer = checkpoint.tokenizer
        self.shape = shape
        self.device = self.loaded.device
        self.module: Any = self.loaded.module
        self.default = _packed(self.loaded.backend(Full()))

    @cached_property
    def by_torch(self) -> PackedBackend:
        """The back end of `model.kernels=torch`, on the same weights."""
        with self.as_stock():
            backend = _packed(choose_backend(self.module, self.loaded.sample_ids, _CONTEXT))
        backend.encode = self.default.encode
        if self.device.type == "cuda":
            use_cuda_graphs(backend, self.loaded.sample_ids)
        return backend

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        self.module.set_attn_implementation("sdpa")
        try:
            yield
        finally:
            self.module.set_attn_implementation(IMPLEMENTATION)

    def text(self, tokens: int, seed: int = 0) -> list[int]:
        return cast(list[int], np.random.default_rng(seed).integers(self.shape.vocabulary, size=tokens).tolist())

    def engine(self, backend: Backend, choose: ChooseTokens = choose_tokens) -> Engine:
        return Engine(backend, self.device, _CHUNK, choose, metered=False)

    def greedy_job(self, cache: Cache, stream: Sequence[int], tokens: int) -> Generation:
        """No token ends it early."""
        cache.prompts = cache.prompts or [PromptSpan(0, len(stream))]
        sampler = Sampler(SamplingSettings(), (), (), random_stream(0, "", 0, 0))
        limit = Limit(len(stream) + tokens, "length")
        return Generation(cache, stream, sampler, ResponseText(self._tokenizer, ()), frozenset(), limit)


load = cache(RandomModel)  # the steps of one process share their models


def _config(shape: Shape) -> Any:
    keys: dict[str, Any] = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.inner,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "vocab_size": shape.vocabulary,
        "initializer_range": shape.weight_std,
        "max_position_embeddings": _CONTEXT,
        "eos_token_id": None,  # so that generate() needs no min_new_tokens, which would slow it
    }
    if shape.window is None:
        return LlamaConfig(**keys)
    return Qwen2Config(**keys, use_sliding_window=True, sliding_window=shape.window, max_window_layers=shape.layers - 1)


def _packed(backend: Backend) -> PackedBackend:
    if not isinstance(backend, PackedBackend):
        raise RuntimeError(f"The model cannot use the paged cache: {backend.refusal(Full(bits=8).retention())}")
    return backend
