"""Runs Llama and its kin through the native kernels, past transformers' modules. The probe checks it at each load."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache.store.decode import DecodePlan
from harness.cache.store.forward_pass import ForwardPass
from harness.engine.native.attention import NativeAttention, NativeDecode
from harness.engine.native.linears import NativeLinear
from harness.engine.positions import PositionScheme
from harness.kernels.decoder import Norm, after_attention, before_attention
from harness.kernels.linear import Floats, as_weights, empty, project
from harness.kernels.pointwise import normalise
from harness.kernels.team import threads
from harness.transfer import Integers

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_BLOCK, _BLOCKS_KEPT = 64, 128  # positions


def can_fuse(model: PreTrainedModel) -> bool:
    config = model.config
    is_native = isinstance(model.get_output_embeddings(), NativeLinear)
    return is_native and config.model_type in _FAMILIES and config.hidden_act == "silu"


def _norm(module: Any) -> Norm:
    if module is None:
        return np.empty(0, np.float32), 0.0
    return as_weights(module.weight), float(module.variance_epsilon)


class _Layer:
    def __init__(self, layer: Any) -> None:
        own, mlp = layer.self_attn, layer.mlp
        norms = (layer.input_layernorm, getattr(own, "q_norm", None), getattr(own, "k_norm", None))
        self.before = tuple(part.arrays for part in (own.q_proj, own.k_proj, own.v_proj)), tuple(map(_norm, norms))
        linears = tuple(part.arrays for part in (own.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        self.after = linears, _norm(layer.post_attention_layernorm)


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        self._body, self._head = model.model, model.lm_head.arrays
        self._layers: list[Any] = list(map(_Layer, self._body.layers))
        self._norm = _norm(self._body.norm)
        config, scheme = model.config, PositionScheme.of(model.config)
        self._context, self._rescales = scheme.context, scheme.rescales
        self._angles = lru_cache(maxsize=_BLOCKS_KEPT)(self._block_of_angles)
        self._kv_heads, self._dim = config.num_key_value_heads, self._body.layers[0].self_attn.head_dim
        self._group, self._inner = config.num_attention_heads // self._kv_heads, config.intermediate_size

    def _block_of_angles(self, block: int) -> Floats:
        """Cosines and sines [2, positions, dim], from the model's own module, which takes long for a single token."""
        start = block * _BLOCK
        # Some rotary embeddings change for a whole call once any of its positions passes the context.
        stop = min(start + _BLOCK, self._context) if self._rescales else start + _BLOCK
        return torch.cat(self._body.rotary_emb(torch.empty(0), torch.arange(start, stop)[None])).numpy()

    def logits(self, forward_pass: ForwardPass, tokens: Integers, wanted: Sequence[int]) -> Tensor:
        """`tokens` are the ids and the positions [2, tokens]."""
        count, workers, attend = tokens.shape[1], threads(), _Attention(forward_pass)
        embedded = self._body.embed_tokens(torch.from_numpy(tokens[0])).detach()
        angles = [self._angles(position // _BLOCK)[:, position % _BLOCK] for position in tokens[1].tolist()]
        cos, sin = np.stack(angles, axis=1)
        hidden, spare = embedded.numpy(), empty(*embedded.shape)
        inner = empty(count, self._inner), empty(count, self._inner)
        queries, out = (empty(count, self._kv_heads, self._group, self._dim) for _ in range(2))
        keys, values = (empty(count, self._kv_heads, self._dim) for _ in range(2))
        states: Any = tuple(part.reshape(count, -1) for part in (queries, keys, values))
        attended = out.reshape(count, -1)
        for number, layer in enumerate(self._layers):
            before_attention(layer.before[0], layer.before[1], hidden, cos, sin, spare, states, workers)
            attend(number, queries, keys, values, out)
            if layer is self._layers[-1] and len(wanted) < count:  # from here on, no token affects another
                hidden, attended, spare = hidden[list(wanted)], attended[list(wanted)], spare[: len(wanted)]
                inner = inner[0][: len(wanted)], inner[1][: len(wanted)]
            after_attention(layer.after[0], layer.after[1], hidden, attended, spare, inner, workers)

        logits = empty(len(wanted), len(self._head[0]))
        normalise(hidden, *self._norm, spare)
        project(self._head, spare, logits, workers)
        return torch.from_numpy(logits)


class _Attention:
    """A pass's attention on arrays. Where the kernel decodes, no tensor is made between one layer and the next."""

    def __init__(self, forward_pass: ForwardPass) -> None:
        self._pass = forward_pass
        plans = forward_pass.plans if isinstance(forward_pass.kernel, NativeAttention) else []
        self._decodes = {id(plan): NativeDecode(plan) for plan in plans if isinstance(plan, DecodePlan)}

    def __call__(self, layer: int, queries: Floats, keys: Floats, values: Floats, out: Floats) -> None:
        for tokens, plan, index in self._pass.parts(layer):
            if decode := self._decodes.get(id(plan)):
                decode.attend(index, (queries[tokens], keys[tokens], values[tokens], out[tokens]))
            else:
                states = (torch.from_numpy(part[tokens]) for part in (queries, keys, values))
                torch.from_numpy(out[tokens]).copy_(self._pass.attend_part(plan, index, *states))
