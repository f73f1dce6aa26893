"""Puts the kernels in the place of torch's operations: the linear layers, attention, and all of Llama's decoder.

The probe checks the decoder at each load.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.cache.constants import HIDDEN_STATES, LAST_ATTENTION, NEVER, QUERIES, TOTAL_ATTENTION
from harness.cache.layers import LayerSpec
from harness.cache.paged.attention import AttentionKernel, Visibility
from harness.cache.paged.batch import DecodePlan
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.pool import KEY_SCALE_PAGES, KEY_SCALES, KEYS, PAGE, POSITIONS, VALUE_SCALES, VALUES
from harness.devices import Integers
from harness.engine.cpu_kernels.attention import Layer, Step, attend_prompt, attend_tokens
from harness.engine.cpu_kernels.fused_layers import (
    Norm,
    addresses_in,
    after_attention,
    before_attention,
    decode_layers,
    layout_of,
)
from harness.engine.cpu_kernels.linear import Floats, Linear, as_weights, empty, normalise, project
from harness.engine.cpu_kernels.openmp import threads
from harness.engine.cpu_kernels.vectors import READS_FLOAT16
from harness.engine.models.checkpoint import Checkpoint, PositionScheme
from harness.engine.models.sources import find_file
from harness.errors import InputError

_NO_FLOATS = np.empty((0, 0), np.float32)
_NO_CODES = (*[np.empty((0, 0), np.uint8)] * 2, *[np.empty((0, 0), np.int16)] * 2)
_NO_SHIFT = (_NO_FLOATS, _NO_FLOATS, np.empty(0, np.int64))

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16 if READS_FLOAT16 else torch.float32}

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_BLOCK = 64  # positions whose rotary angles are computed together
_BLOCKS_KEPT = 128


class NativeLinear(nn.Linear):
    """Computes in float32 from 16-bit weights, which halves the memory that is read."""

    widens_weights = True

    @property
    def arrays(self) -> Linear:
        return as_weights(self.weight), np.empty(0, np.float32) if self.bias is None else as_weights(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        rows = input.detach().reshape(-1, self.in_features).float().contiguous().numpy()
        out = empty(len(rows), self.out_features)
        project(self.arrays, rows, out, threads())
        return torch.from_numpy(out).view(*input.shape[:-1], self.out_features)


class _WideningEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


def stored_dtype(checkpoint: Checkpoint) -> torch.dtype:
    """The 16-bit type that all the weights have, or else float32. It goes by the files: a config may be wrong."""
    settings = checkpoint.settings
    if settings.random_weights:
        claimed = checkpoint.whole_config.dtype
        return next((dtype for dtype in _NARROW.values() if dtype == claimed), torch.float32)
    files = [find_file(settings.name, "model.safetensors", settings.revision)]
    index = None if files[0] else find_file(settings.name, "model.safetensors.index.json", settings.revision)
    if index:
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        files = [find_file(settings.name, shard, settings.revision) for shard in sorted(shards)]
    kinds = set[str]()
    for file in files:
        if file is None:
            return torch.float32
        with safe_open(file, "pt") as opened:
            names = (name for name in opened.keys() if name.endswith((".weight", ".bias")))  # noqa: SIM118
            kinds.update(opened.get_slice(name).get_dtype() for name in names)
    kinds -= {"BOOL", "U8"}  # older checkpoints store their causal mask as a bias
    return _NARROW.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32


def use_native_linears(model: PreTrainedModel) -> None:
    """Replaces the model's linear layers. It then computes in float32, whatever dtype it was loaded in."""
    replacements: dict[type, type] = {nn.Linear: NativeLinear, nn.Embedding: _WideningEmbedding}
    for module in model.modules():
        is_replaced = type(module) in replacements
        module.__class__ = replacements.get(type(module), type(module))
        for name, parameter in module.named_parameters(recurse=False):
            if not (is_replaced and name == "weight"):
                parameter.data = parameter.data.float()
    for dtype in {module.weight.dtype for module in model.modules() if isinstance(module, NativeLinear)}:
        _require_right_products(dtype)


def _require_right_products(dtype: torch.dtype) -> None:
    """Holds the kernel to torch's product. The other checks at load have these layers on both sides."""
    random = torch.Generator().manual_seed(0)
    for count, width in ((11, 45), (2, 45), (1, 64)):
        weights = torch.randn(37, width, dtype=torch.float32, generator=random).to(dtype)
        tokens = torch.randn(count, width, dtype=torch.float32, generator=random)
        out = empty(len(tokens), len(weights))
        project((as_weights(weights), empty(0)), tokens.numpy(), out, threads())
        if not np.allclose(out, tokens.double() @ weights.double().T, atol=1e-4):
            raise InputError("The native kernels give wrong products on this machine. Add model.kernels=torch.")


class NativeAttention(AttentionKernel):
    name = "native"

    def __init__(self) -> None:
        # A plan is made ready once for all its layers, and is forgotten with its pass.
        self._ready: WeakKeyDictionary[DecodePlan, NativeDecode] = WeakKeyDictionary()

    def decode(self, plan: DecodePlan, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = empty(*queries.shape[:3], values.shape[2])
        if plan not in self._ready:
            self._ready[plan] = NativeDecode(plan)
        self._ready[plan].attend(layer, (_array(queries), _array(keys), _array(values), out))
        return torch.from_numpy(out)

    def prefill(self, spec: LayerSpec, queries: Tensor, keys: Tensor, values: Tensor, visible: Visibility) -> Tensor:
        rotated = _array(queries)
        out = empty(*queries.shape[:4], values.shape[3])
        shown = rotated if visible.shown_queries is None else _array(visible.shown_queries)
        sinks = 0 if visible.shown_queries is None else visible.sinks
        expiry = torch.full_like(visible.positions, NEVER) if visible.expiry is None else visible.expiry
        places = (_array(visible.query_positions), _array(visible.positions), _array(expiry))
        attend_prompt((rotated, shown, out), _array(keys), _array(values), places, sinks, float(spec.scale), threads())
        return torch.from_numpy(out)


class NativeDecode:
    """A plan as the kernel takes it."""

    def __init__(self, plan: DecodePlan) -> None:
        pool = plan.pool
        self._pool = pool
        rows = len(plan.positions)
        addresses = plan.addresses
        assert addresses.lines is not None
        metadata = {name: tensor.numpy().reshape(len(tensor), -1) for name, tensor in pool.slots.metadata.items()}
        statistics = metadata if plan.is_observed else {}
        step = Step(
            table=addresses.table.numpy()[..., : max(addresses.widths)].take(addresses.lines.numpy(), axis=1),
            held=plan.held.numpy(),
            write_slots=_array(plan.write_slots),
            query_positions=plan.positions.numpy().ravel(),
            last_positions=plan.last_positions.numpy().ravel(),
            positions=metadata[POSITIONS],
            total_attention=statistics.get(TOTAL_ATTENTION, _NO_FLOATS),
            last_attention=statistics.get(LAST_ATTENTION, _NO_FLOATS),
            key_scale_pages=metadata.get(KEY_SCALE_PAGES, metadata[POSITIONS][:0]),
            open_pages=np.empty((0, 0, 0), np.int32) if addresses.open_pages is None else addresses.open_pages.numpy(),
            open_from=np.empty(0, np.int32) if addresses.open_from is None else addresses.open_from.numpy().ravel(),
            page_size=PAGE,
            sinks=plan.sinks,
            bits=pool.bits or 0,
        )
        self._step = tuple(step)
        self._tensors = [pool.exact.states[KEYS], pool.exact.states[VALUES]]  # in the order of a `Layer`
        if pool.bits:
            codes = pool.slots.states
            self._tensors += [codes[KEYS], codes[VALUES], pool.scales.states[KEY_SCALES], codes[VALUE_SCALES]]
        self._shifts: dict[object, tuple[NDArray[Any], ...]] = {
            rotary: (shift.cos.numpy().reshape(rows, -1), shift.sin.numpy().reshape(rows, -1), rotary.partner)
            for rotary, shift in plan.shifts.items()
        }

    def attend(self, layer: int, states: tuple[Floats, Floats, Floats, Floats]) -> None:
        """`states` are as for `attend_tokens`."""
        spec = self._pool.layers.specs[layer]
        stored = Layer(layer, float(spec.scale), spec.window, *self._stored(layer), *self._shift(layer))
        attend_tokens(self._step, tuple(stored), states, threads())

    def all_layers(self) -> tuple[tuple[Any, ...], NDArray[np.int64]]:
        """The `attention` and the cache's addresses for `decode_layers`. The layers must share their rotation."""
        layers = self._pool.layers
        stored = self._stored(0)
        addresses = np.zeros((len(layers), len(stored)), np.int64)
        for column, tensors in enumerate(self._tensors):
            addresses[:, column] = [tensor.data_ptr() for tensor in tensors]
        scales = np.array([spec.scale for spec in layers.specs], np.float64)
        return (self._step, scales, layers.windows, stored, self._shift(0)), addresses

    def _stored(self, layer: int) -> tuple[Any, ...]:
        arrays = [_by_slot(tensors[layer]) for tensors in self._tensors]
        if not self._pool.bits:
            return (*arrays, *_NO_CODES)
        return (*arrays[:4], *(scales.view(np.int16) for scales in arrays[4:]))

    def _shift(self, layer: int) -> tuple[Any, ...]:
        return self._shifts.get(self._pool.layers.specs[layer].rotary, _NO_SHIFT)


def _array(tensor: Tensor) -> NDArray[Any]:
    return tensor.contiguous().numpy()


def _by_slot(pages: Tensor) -> NDArray[Any]:
    """Views pages [pages, page_size, ...] as a matrix with a row for each slot."""
    array = pages.numpy()
    return array.reshape(array.shape[0] * array.shape[1], -1)


class _Buffers(NamedTuple):
    hidden: Floats
    cos: Floats
    sin: Floats
    spare: Floats
    inner: tuple[Floats, Floats]
    by_head: tuple[Floats, Floats, Floats, Floats]  # the queries, keys, values and attention's result


def can_fuse(model: PreTrainedModel) -> bool:
    config = model.config
    is_native = isinstance(model.get_output_embeddings(), NativeLinear)
    has_one_table_of_angles = PositionScheme.of(config).switch is None
    return is_native and has_one_table_of_angles and config.model_type in _FAMILIES and config.hidden_act == "silu"


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        self._body = model.model
        self._head = model.lm_head.arrays
        self._weights = list(map(_weights, self._body.layers))
        self._addresses = np.array([list(addresses_in(weights)) for weights in self._weights], np.int64)
        self._is_uniform = len(set(map(layout_of, self._weights))) == 1
        self._norm = _norm(self._body.norm)
        config = model.config
        scheme = PositionScheme.of(config)
        self._context = scheme.context
        self._rescales = scheme.rescales
        self._angles = lru_cache(maxsize=_BLOCKS_KEPT)(self._block_of_angles)
        self._kv_heads = config.num_key_value_heads
        self._dim = self._body.layers[0].self_attn.head_dim
        self._group = config.num_attention_heads // self._kv_heads
        self._inner = config.intermediate_size

    def _block_of_angles(self, block: int) -> Floats:
        """Cosines and sines [2, positions, dim] from the model's own module, which is slow for one token."""
        start = block * _BLOCK
        # Some rotary embeddings change for a whole call once any of its positions passes the context.
        stop = min(start + _BLOCK, self._context) if self._rescales else start + _BLOCK
        in_float32 = torch.empty(0, dtype=torch.float32)
        return torch.cat(self._body.rotary_emb(in_float32, torch.arange(start, stop)[None])).numpy()

    def logits(self, forward_pass: ForwardPass, tokens: Integers, wanted: Sequence[int]) -> Tensor:
        """`tokens` are the ids and the positions [2, tokens]."""
        count = tokens.shape[1]
        hidden = self._body.embed_tokens(torch.from_numpy(tokens[0])).detach().numpy()
        angles = [self._angles(position // _BLOCK)[:, position % _BLOCK] for position in tokens[1].tolist()]
        cos, sin = np.stack(angles, axis=1)
        queries, out = empty(2, count, self._kv_heads, self._group, self._dim)
        keys, values = empty(2, count, self._kv_heads, self._dim)
        gates, gated = empty(2, count, self._inner)
        buffers = _Buffers(hidden, cos, sin, empty(*hidden.shape), (gates, gated), (queries, keys, values, out))
        plan = self._whole_step(forward_pass)
        if plan:
            self._decode_layers(plan, buffers, dict(forward_pass.logged))
            hidden = hidden[list(wanted)]
        else:
            hidden = self._layer_by_layer(forward_pass, buffers, list(wanted))
        normalised = buffers.spare[: len(wanted)]
        logits = empty(len(wanted), len(self._head[0]))
        normalise(hidden, *self._norm, normalised)
        project(self._head, normalised, logits, threads())
        return torch.from_numpy(logits)

    def _whole_step(self, forward_pass: ForwardPass) -> DecodePlan | None:
        """The pass's plan, if one call of a kernel can carry it out."""
        plan, *others = forward_pass.plans
        if others or not isinstance(plan, DecodePlan) or forward_pass.sums_moments:
            return None
        are_layers_alike = self._is_uniform and plan.pool.layers.rotates_alike
        return plan if are_layers_alike and isinstance(forward_pass.kernel, NativeAttention) else None

    def _decode_layers(self, plan: DecodePlan, buffers: _Buffers, logged: Mapping[str, dict[int, Tensor]]) -> None:
        attention, addresses = NativeDecode(plan).all_layers()
        sources = {QUERIES: buffers.by_head[0], HIDDEN_STATES: buffers.spare}
        logs = {kind: empty(len(self._weights), source.size * (kind in logged)) for kind, source in sources.items()}
        places = (self._addresses, addresses)
        decode_layers(
            self._weights[0], attention, places, tuple(buffers), (logs[QUERIES], logs[HIDDEN_STATES]), threads()
        )
        for kind, by_layer in logged.items():
            by_layer.update(enumerate(torch.from_numpy(logs[kind]).view(-1, *sources[kind].shape)))

    def _layer_by_layer(self, forward_pass: ForwardPass, buffers: _Buffers, wanted: list[int]) -> Floats:
        """Returns the hidden states of the wanted tokens."""
        hidden, cos, sin, spare, inner, by_head = buffers
        *states, attended = (part.reshape(len(hidden), -1) for part in by_head)
        queries, keys, values, out, normalised = map(torch.from_numpy, (*by_head, spare))
        for number, (before, after) in enumerate(self._weights):
            before_attention(before[0], before[1], hidden, cos, sin, spare, cast(Any, tuple(states)), threads())
            forward_pass.log(HIDDEN_STATES, number, normalised)
            out.copy_(forward_pass.attend(number, queries, keys, values))
            if number == len(self._weights) - 1:  # from here on, no token affects another
                hidden = hidden[wanted]
                attended = attended[wanted]
                spare = spare[: len(wanted)]
                inner = inner[0][: len(wanted)], inner[1][: len(wanted)]
            after_attention(after[0], after[1], hidden, attended, spare, inner, threads())
        return hidden


def _norm(module: Any) -> Norm:
    if module is None:
        return np.empty(0, np.float32), 0.0
    return as_weights(module.weight), float(module.variance_epsilon)


def _weights(layer: Any) -> tuple[Any, Any]:
    """The linear layers and the norms before a layer's attention, and those after it."""
    attention = layer.self_attn
    mlp = layer.mlp
    norms = (layer.input_layernorm, getattr(attention, "q_norm", None), getattr(attention, "k_norm", None))
    before = (
        tuple(part.arrays for part in (attention.q_proj, attention.k_proj, attention.v_proj)),
        tuple(map(_norm, norms)),
    )
    linears = tuple(part.arrays for part in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj))
    return before, (linears, _norm(layer.post_attention_layernorm))
