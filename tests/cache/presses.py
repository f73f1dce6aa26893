"""Presses as users write them."""

import random
from dataclasses import dataclass, field

import numpy as np
import torch
from kvpress import KeyDiffPress, ScorerPress

calls = []


@dataclass
class Noting(KeyDiffPress):
    def post_init_from_model(self, model):
        self.model = model
        calls.append({"dtype": model.dtype})

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        given = {"module": module, "keys": keys, "values": values, "attentions": attentions}
        calls.append(kwargs | given | {"ratio": self.compression_ratio})
        return super().score(module, hidden_states, keys, values, attentions, kwargs)


@dataclass
class Unruly(ScorerPress):
    """It changes all that it can reach, draws from every generator, and carries a sum from layer to layer."""

    sums: list = field(default_factory=list)

    def post_init_from_model(self, model):
        self.scale = torch.ones(())
        for layer in model.model.layers:
            layer.self_attn.weight_of_keys = 10 * self.compression_ratio

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        self.sums.append(hidden_states.sum(-1)[:, None])
        self.scale *= 2
        scores = sum(self.sums) + module.weight_of_keys * keys.sum(-1) + self.scale * values.sum(-1)
        noise = torch.rand_like(scores) * (random.random() + np.random.random())
        for tensor in (hidden_states, keys, values, *kwargs["position_embeddings"]):
            tensor.zero_()
        module.scaling = 0.0
        return scores + noise


class Calibrated(ScorerPress):
    def post_init_from_model(self, model):
        cache = model(torch.arange(40)[None], use_cache=True).past_key_values
        self.means = [layer.keys.mean(2, keepdim=True) for layer in cache.layers]

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        return (keys * self.means[module.layer_idx]).sum(-1)


@dataclass
class Mixture(ScorerPress):
    presses: list[ScorerPress] = field(default_factory=list)
    weights: tuple[float, ...] = ()

    def score(self, *given):
        return sum(weight * press.score(*given) for press, weight in zip(self.presses, self.weights, strict=True))


@dataclass
class Faulty(ScorerPress):
    fault: str = "none"

    def post_init_from_model(self, model):
        if self.fault == "hook":
            model.model.layers[0].register_forward_pre_hook(lambda *_: 1 / 0)
        if self.fault == "setup":
            raise OSError("no weights for this model")

    def score(self, module, hidden_states, keys, values, attentions, kwargs):
        return {"shape": keys, "nan": keys[..., 0] * torch.nan}[self.fault]


class Compressing(KeyDiffPress):
    def compress(self, module, hidden_states, keys, values, attentions, kwargs):
        return keys, values


class Hooking(KeyDiffPress):
    def forward_hook(self, module, input, kwargs, output):
        return output


class Undecorated(KeyDiffPress):
    n_sink: int = 4
