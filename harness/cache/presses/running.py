"""Calls a press's `score` as kvpress's hook would, and keeps what the press does from reaching anything else."""

import copy
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.cache.constants import SAFE_SHARE
from harness.cache.held import HeldPrompt, describe
from harness.cache.module_view import lent_model, shallow_copy
from harness.cache.presses.building import build_press, is_kind_of
from harness.cache.presses.needs import Needs
from harness.devices import is_out_of_memory
from harness.errors import InputError
from harness.files.user_code import cause_of

# Far above rounding in 16 bits, and far below what a wrong rotation or a missing norm does.
_QUERY_TOLERANCE = 0.05


class RunningPress:
    """A press that is set up for one model."""

    def __init__(self, press: Any, needs: Needs, seed: int, is_periodic: bool, model: Any) -> None:
        self._name = type(press).__name__
        self.needs = needs
        self._seed = seed
        self._is_periodic = is_periodic
        self._rotary = _rotary_embedding(model)
        # Each press has its own, since it may leave what it has worked out on the attention modules.
        own_model = lent_model(model)
        self._own_modules = {module: own_model.get_submodule(name) for name, module in model.named_modules()}
        hooks = _count_hooks(own_model)
        with self._blamed("post_init_from_model"), seeded(model.device, seed), torch.inference_mode():
            press.post_init_from_model(own_model)
            if _count_hooks(own_model) > hooks:
                raise InputError("it leaves hooks on the model, and the harness calls only its `score`.")
        self._as_set_up = press
        self._weights = {id(weights): weights for weights in _weights_in(press, set())}
        self.begin_compression()

    @torch.inference_mode()
    def begin_compression(self) -> None:
        """What a press notes on itself lasts through the layers of one compression, and reaches no other."""
        with self._blamed("being copied"):
            self._press = copy.deepcopy(self._as_set_up, dict(self._weights))

    def layer_budget(self, prompt: HeldPrompt, ratio: float) -> int:
        with self._blamed("get_layer_budget"):
            self._press.compression_ratio = ratio
            budget: int = self._press.get_layer_budget(self._module(prompt), prompt.tokens)
        return budget

    def score(self, prompt: HeldPrompt, ratio: float) -> Tensor:
        """Scores heads that hold equally many tokens, as [heads, tokens]."""
        dtype = prompt._spec.states.dtype
        keys, values = (_private(states, dtype) for states in (prompt.keys, prompt.values))
        module = self._module(prompt)
        if self._rotary is not None and not hasattr(module, "rotary_emb"):
            vars(module)["rotary_emb"] = _for_layer(self._rotary, module)
        hidden_states = self._hidden_states(prompt) if self.needs.hidden_states else None
        kwargs = {} if hidden_states is None else _hook_arguments(module, hidden_states, prompt.tokens)
        self._require_fit(prompt, module, kwargs)
        if self.needs.counts_positions and not self._is_periodic:  # there, it stays as in kvpress's DecodingPress
            vars(module)["rotary_emb"] = _from_position(module.rotary_emb, prompt.tokens - len(prompt.hidden_states))
        attentions = prompt.attention().flatten(0, 1)[None].to(dtype) if self.needs.attentions else None

        place = f"layer {prompt.layer}, which holds {keys.shape[2]:,} tokens"
        if hidden_states is not None and hidden_states.shape[1] < keys.shape[2]:
            place += f" and has hidden states for the last {hidden_states.shape[1]:,}"
        with self._blamed(place), seeded(keys.device, self._seed, prompt.layer, prompt.tokens):
            self._press.compression_ratio = ratio
            scores = self._press.score(module, hidden_states, keys, values, attentions, kwargs)
        shape = (1, *prompt.positions.shape)
        if not isinstance(scores, Tensor) or scores.shape != shape:
            raise InputError(
                f"{self._name}.score gave {describe(scores)} in {place}. "
                f"It must give a tensor of [batch, key-value heads, tokens], here {list(shape)}."
            )
        if scores.isnan().any():
            raise InputError(f"{self._name}.score gave NaN in {place}.")
        return scores[0].to(keys.device)

    def _module(self, prompt: HeldPrompt) -> Any:
        return shallow_copy(self._own_modules[prompt._spec.module])

    def _hidden_states(self, prompt: HeldPrompt) -> Tensor:
        states = prompt.hidden_states
        if not self.needs.counts_positions:  # a sliding layer has let go of the first tokens' keys
            states = states[-prompt.positions.shape[1] :]
        return _private(states, states.dtype)

    def _require_fit(self, prompt: HeldPrompt, module: Any, kwargs: Mapping[str, Any]) -> None:
        """Refuses where the press's scores would be wrong without any error."""
        if self.needs.attentions and prompt._spec.window < prompt.tokens:
            raise InputError(
                f"{self._name} reads the attention weights, and layer {prompt.layer} keeps only the last "
                f"{prompt._spec.window:,} of the {prompt.tokens:,} keys that they were for. Use cache=h2o."
            )
        if self.needs.is_prefill_only:
            read = prompt.queries.shape[2] if self.needs.attentions else len(prompt.hidden_states)
            if read < prompt.positions.shape[1]:
                raise InputError(
                    f"{self._name} only supports prefill, and this cache also holds an earlier turn. "
                    "Give it prompts of one turn."
                )
        if self.needs.rebuilds_queries and not _rebuilds_last_query(prompt, module, kwargs):
            raise InputError(
                f"{self._name} computes queries and keys as Llama does, and layer {prompt.layer} "
                f"({type(module).__name__}) projects, normalises or rotates them in another way. "
                "cache=snapkv, tova and expected_attention read the model's own queries."
            )

    @contextmanager
    def _blamed(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):  # a smaller batch may fit
                raise
            lacks_weights = "'NoneType'" in str(error) and not self.needs.attentions
            hint = "\nIf it reads `attentions`, add cache.attentions=true." if lacks_weights else ""
            raise InputError(f"{self._name} failed in {place}: {cause_of(error)}{hint}") from error


def built_with_seed(settings: Mapping[str, Any], ratio: float, seed: int) -> Any:
    with seeded(torch.device("cpu"), seed):
        return build_press(settings, ratio)


def with_ties_as_in_topk(scores: Tensor, kept: int) -> Tensor:
    """Lowers each score that `topk` leaves out by the least step, so that of equal scores kvpress's choice stays."""
    best = scores[None].topk(kept, dim=-1).indices[0]
    return _lowered(scores).scatter_(1, best, scores.float().gather(1, best))


def with_ties_as_in_adakv(scores: Tensor, kept: int) -> Tensor:
    """The same for `AdaKVPress`, which protects a share of each head and then removes the layer's lowest scores."""
    safe = scores[None].topk(max(1, int(kept * SAFE_SHARE)), dim=-1).indices[0]
    rivals = scores.scatter(1, safe, torch.finfo(scores.dtype).max).view(1, -1)
    removed = (-rivals).topk(scores.numel() - len(scores) * kept, dim=1).indices[0]
    return scores.float().flatten().scatter(0, removed, _lowered(scores).flatten()[removed]).view_as(scores)


def _lowered(scores: Tensor) -> Tensor:
    return scores.float().nextafter(torch.full_like(scores, -math.inf, dtype=torch.float32))


@contextmanager
def seeded(device: torch.device, *numbers: int) -> Iterator[None]:
    """Inside it, the global generators depend only on these numbers. They are then put back as they were."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    with ExitStack() as restore:
        for generator in generators:
            restore.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        if device.type == "mps":
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        yield


def _private(states: Tensor, dtype: torch.dtype) -> Tensor:
    """A batch of one, which the press may change in place."""
    return states[None].to(dtype, memory_format=torch.contiguous_format, copy=True)


def _rotary_embedding(model: Any) -> nn.Module | None:
    found: nn.Module | None = getattr(model.get_decoder(), "rotary_emb", None)
    return found


def _for_layer(rotary: nn.Module, module: Any) -> Callable[..., Any]:
    """In models such as Gemma 3, each type of layer has frequencies of its own."""
    if "layer_type" in inspect.signature(type(rotary).forward).parameters:
        return partial(rotary, layer_type=module.config.layer_types[module.layer_idx])
    return rotary


def _from_position(rotary: Callable[..., Any], start: int) -> Callable[..., Any]:
    """For a press that counts positions from its first hidden state, which in a later turn is not the stream's."""
    return lambda states, position_ids: rotary(states, position_ids + start)


def _hook_arguments(module: Any, hidden_states: Tensor, stop: int) -> dict[str, Any]:
    """What transformers passes to an attention module, except its cache."""
    device = hidden_states.device
    positions = torch.arange(stop - hidden_states.shape[1], stop, device=device)
    arguments: dict[str, Any] = {
        "hidden_states": hidden_states,
        "attention_mask": None,
        "position_ids": positions[None].clone(),
        "cache_position": positions,
        "use_cache": True,
    }
    if hasattr(module, "rotary_emb"):
        angles = module.rotary_emb(hidden_states, positions[None])
        is_pair = isinstance(angles, tuple)  # Llama 4 has one complex tensor
        arguments["position_embeddings"] = tuple(part.to(device) for part in angles) if is_pair else angles.to(device)
    return arguments


def _rebuilds_last_query(prompt: HeldPrompt, module: Any, kwargs: Mapping[str, Any]) -> bool:
    """Tells whether kvpress's way gives the query that the model itself computed."""
    from kvpress.utils import get_prerope_query_states
    from transformers.models.llama.modeling_llama import rotate_half

    expected = prompt.queries[:, :, -1].flatten(0, 1).float()
    try:
        query = get_prerope_query_states(module, kwargs["hidden_states"][:, -1:])[0, :, 0].float()
        cos, sin = (angles[0, -1] for angles in kwargs["position_embeddings"])
        difference = query * cos + rotate_half(query) * sin - expected
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return bool(difference.norm() <= _QUERY_TOLERANCE * expected.norm())


def _weights_in(value: object, seen: set[int]) -> Iterator[object]:
    """Yields the modules and parameters that a press holds. Its copies share them."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, nn.Module | nn.Parameter):
        yield value
    elif is_kind_of(type(value), ("BasePress",)):
        yield from _weights_in(vars(value), seen)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _weights_in(item, seen)


def _count_hooks(model: nn.Module) -> int:
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())
