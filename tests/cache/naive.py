"""Each strategy as its paper tells it: a token at a time, a head at a time, in plain lists."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache


@dataclass
class Entry:
    position: int
    key: torch.Tensor
    value: torch.Tensor
    total: float = 0.0
    last: float = 0.0
    votes: float = 0.0


def rounded(numbers, bits, dim):
    """To the nearest of 2**bits levels between the extremes along `dim`, with the scales in 16 bits."""
    lowest, highest = numbers.amin(dim, keepdim=True), numbers.amax(dim, keepdim=True)
    step, lowest = ((highest - lowest) / (2**bits - 1)).half().float(), lowest.half().float()
    return lowest + step * torch.where(step > 0, (numbers - lowest) / step, 0).round().clamp(0, 2**bits - 1)


class NaiveCache:
    # Only attention joins their tokens, so all of a layer's can take their turns before the next layer's.
    layer_by_layer = ("llama", "mistral", "gemma2")

    def __init__(self, model, kind, budget=None, bits=None, prompts=(), **options):
        self.model, self.kind, self.budget, self.bits = copy.deepcopy(model), kind, budget, bits
        self.prompts, self.options = prompts, options
        self.layers, self.most_seen = {}, 0
        self.is_layer_by_layer = model.config.model_type in self.layer_by_layer
        AttentionInterface.register(
            "naive", lambda module, *arguments, **named: module.naive(module, *arguments, **named)
        )
        AttentionMaskInterface.register("naive", lambda *arguments, **named: None)
        self.model.set_attn_implementation("naive")
        for layer in self.model.model.layers:
            if hasattr(layer, "self_attn"):
                layer.self_attn.naive = self.attend_each if self.is_layer_by_layer else self.attend

    @torch.inference_mode()
    def logits(self, ids):
        if self.is_layer_by_layer:
            return self.model(torch.tensor([ids]), use_cache=False).logits[0]
        rows = []
        # It serves recurrent layers, and tells Llama 4 the position. Attention takes only the newest key from it.
        stock = DynamicCache(config=self.model.config)
        for self.position, token_id in enumerate(ids):
            inputs = {"input_ids": torch.tensor([[token_id]]), "position_ids": torch.tensor([[self.position]])}
            rows.append(self.model(**inputs, cache=stock).logits[0, 0])
        return torch.stack(rows)

    def held(self):
        return [[entry.position for entry in head] for heads in self.layers.values() for head in heads]

    def attend_each(self, module, query, key, value, mask, **options):
        outputs = []
        for self.position, token in enumerate(zip(query.split(1, 2), key.split(1, 2), value.split(1, 2), strict=True)):
            outputs.append(self.attend(module, *token, mask, **options)[0])
        return torch.cat(outputs, 1), None

    def attend(self, module, query, key, value, mask, scaling, sliding_window=None, softcap=None, s_aux=None, **_):
        position, heads = self.position, self.layers.setdefault(module.layer_idx, [[] for _ in key[0]])
        if self.kind == "snapkv" and any(prompt.stop == position for prompt in self.prompts):
            heads[:] = map(self.compressed, heads, self.budgets(module.layer_idx, heads))
        if self.bits and position % 32 == 0:
            for head in heads:
                self.quantise([entry for entry in head if entry.position >= position - 32])
        window = reach = sliding_window or 10**9
        if getattr(module, "use_rope", False) and hasattr(module.config, "attention_chunk_size"):
            window = module.config.attention_chunk_size
            reach = position % window + 1
        self.evict(heads, module.layer_idx, window, reach)

        outputs = []
        sinks = torch.full((query.shape[1],), -torch.inf) if s_aux is None else s_aux
        for head, queries, head_sinks, new_key, new_value in zip(
            heads, query[0, :, 0].chunk(len(heads)), sinks.chunk(len(heads)), key[0], value[0], strict=True
        ):
            head.append(Entry(position, new_key[-1], new_value[-1]))
            self.most_seen = max(self.most_seen, len(head))
            scores = queries @ torch.stack([entry.key for entry in head]).T * scaling
            scores = (scores / softcap).tanh() * softcap if softcap else scores
            outside = torch.tensor([entry.position <= position - reach for entry in head])
            weights = torch.cat([scores.masked_fill(outside, -torch.inf), head_sinks[:, None]], 1).softmax(-1)[:, :-1]
            outputs.append(weights @ torch.stack([entry.value for entry in head]))
            votes = any(
                position in prompt[-self.options["window"] :] for prompt in self.prompts if self.kind == "snapkv"
            )
            for entry, weight in zip(head, weights.mean(0).tolist(), strict=True):
                entry.total, entry.last, entry.votes = entry.total + weight, weight, entry.votes + weight * votes
        return torch.cat(outputs)[None, None], None

    def budgets(self, layer, heads):
        return self.budget[layer] if isinstance(self.budget, tuple) else [self.budget] * len(heads)

    def evict(self, heads, layer, window, reach):
        budgets = [10**9] * len(heads) if self.kind in ("full", "snapkv") else self.budgets(layer, heads)
        window += self.options.get("sinks", 0)
        heads = [head for head, budget in zip(heads, budgets, strict=True) if len(head) >= min(window, budget)]
        if not heads:
            return
        draws = np.random.default_rng([self.options.get("seed", 0), layer, self.position])
        draws = draws.random((len(heads), len(heads[0])), np.float32)
        last = np.mean([[entry.last for entry in head] for head in heads], axis=0) if self.kind == "tova" else [0]
        for head, head_draws in zip(heads, draws, strict=True):
            if head[0].position <= self.position - reach and self.kind != "sink":
                del head[0]
            elif self.kind == "h2o":
                older = [entry.total for entry in head if entry.position <= self.position - self.options["recent"]]
                del head[np.argmin(older)]
            elif self.kind == "tova":
                del head[np.argmin(last)]
            elif self.kind == "random":
                del head[np.argmin(head_draws)]
            else:
                del head[self.options["sinks"]]

    def compressed(self, head, budget):
        window, reach = self.options["window"], self.options["pooling"] // 2
        if len(head) > budget:
            older = head[:-window]
            pooled = [max(e.votes for e in older[max(0, n - reach) : n + reach + 1]) for n in range(len(older))]
            best = sorted(range(len(older)), key=lambda n: -pooled[n])[: budget - window]
            head = [older[n] for n in sorted(best)] + head[-window:]
        for entry in head:
            entry.votes = 0.0
        return head

    def quantise(self, group):
        if group:
            keys = rounded(torch.stack([entry.key for entry in group]), self.bits, dim=0)
            for entry, key in zip(group, keys, strict=True):
                parts = entry.value.view(-1, min(32, len(entry.value)))
                entry.key, entry.value = key, rounded(parts, self.bits, dim=1).flatten()
