"""Scores, schedules and allocations as their papers tell them: a token at a time, in plain lists."""

import itertools
import math
from collections import defaultdict

import torch
from torch.nn.functional import cosine_similarity, normalize
from transformers.models.llama.modeling_llama import rotate_half

from tests.cache.naive import Entry, NaiveCache

UNSCORED = 4


class NaiveSchedules(NaiveCache):
    """For models without a sliding window. `prompts` are PromptSpans."""

    layer_by_layer = ()  # its layers compete for places

    def __init__(
        self, model, kind, prompts, schedule, allocation="uniform", ratio=None, interval=0, threshold=None, **options
    ):
        super().__init__(model, kind, prompts=prompts, **options)
        self.schedule, self.allocation, self.ratio = schedule, allocation, ratio
        self.interval, self.threshold, self.since = interval, threshold, 0
        self.limits = None  # by layer and head, while it decodes
        self.queries, self.unrotated = defaultdict(list), defaultdict(list)  # of this turn, by layer
        for number, layer in enumerate(self.model.model.layers):
            layer.self_attn.q_proj.register_forward_hook(
                lambda module, inputs, output, number=number: self.unrotated[number].append(output[0, 0])
            )
        self.model.model.embed_tokens.register_forward_hook(lambda *_: self.before_token())

    def before_token(self):
        for prompt, following in itertools.zip_longest(self.prompts, self.prompts[1:]):
            has_question = self.schedule == "before_question" and prompt.question_start
            answered = self.position - prompt.stop
            in_answer = answered > 0 and (following is None or self.position <= following.start)
            ends_interval = self.schedule == "periodic" and in_answer and answered % self.interval == 0
            if ends_interval or self.position == (prompt.question_start if has_question else prompt.stop):
                if self.schedule != "periodic" or self.is_above_budget():
                    self.compress()
                self.since = self.position
            if self.position == prompt.start:
                self.limits = None
                self.since = self.position
                self.queries.clear()
                self.unrotated.clear()
        for layer, heads in self.layers.items():
            if self.bits and self.position % 32 == 0:
                for head in heads:
                    self.quantise([entry for entry in head if entry.position >= self.position - 32])
            if self.limits:
                scores = [self.decoding_scores(layer, number) for number in range(len(heads))]
                for head, head_scores, limit in zip(heads, scores, self.limits[layer], strict=True):
                    if len(head) >= limit:
                        del head[head_scores.index(min(head_scores))]

    def is_above_budget(self):
        budget = self.budget or int(self.position * (1 - (self.ratio or 0)))
        return self.threshold is not None or max(map(len, self.held())) > budget

    def attend(self, module, query, key, value, mask, scaling, **_):
        self.scaling = scaling
        heads = self.layers.setdefault(module.layer_idx, [[] for _ in key[0]])
        groups = query[0, :, 0].chunk(len(heads))
        self.queries[module.layer_idx].append((self.position, groups))
        outputs = []
        for head, queries, new_key, new_value in zip(heads, groups, key[0], value[0], strict=True):
            head.append(Entry(self.position, new_key[-1], new_value[-1]))
            weights = self.weights(head, queries, self.position)
            outputs.append(weights @ torch.stack([entry.value for entry in head]))
            for entry, weight in zip(head, weights.mean(0).tolist(), strict=True):
                entry.total, entry.last = entry.total + weight, weight
        return torch.cat(outputs)[None, None], None

    def weights(self, head, queries, position):
        scores = queries @ torch.stack([entry.key for entry in head]).T * self.scaling
        return scores.masked_fill(torch.tensor([entry.position > position for entry in head]), -math.inf).softmax(-1)

    def decoding_scores(self, layer, number, budget=None):
        head = self.layers[layer][number]
        keys = torch.stack([entry.key for entry in head])
        if self.kind == "sink":
            return [math.inf if entry.position < self.options["sinks"] else entry.position for entry in head]
        if self.kind == "knorm":
            return (-keys.norm(dim=1)).tolist()
        if self.kind == "keydiff":
            return (-cosine_similarity(keys, normalize(keys).mean(0, keepdim=True))).tolist()
        if self.kind == "tova":
            return torch.tensor([[entry.last for entry in other] for other in self.layers[layer]]).mean(0).tolist()
        # H2O's recent half counts the coming token while it decodes.
        first_recent = self.position - max(1, budget // 2) if budget else self.position - len(head) // 2 + 1
        return [math.inf if entry.position >= first_recent else entry.total for entry in head]

    def prompt_scores(self, layer, number, budget):
        head = self.layers[layer][number]
        if self.kind == "snapkv":
            window, reach = self.options["window"], self.options["pooling"] // 2
            drawn = [self.weights(head, groups[number], at).mean(0) for at, groups in self.queries[layer][-window:]]
            votes = torch.stack(drawn).mean(0).tolist()[:-window]
            means = [sum(votes[max(0, n - reach) : n + reach + 1]) / (2 * reach + 1) for n in range(len(votes))]
            return means + [math.inf] * window
        if self.kind == "rkv":
            return self.rkv(layer, number)
        if self.kind == "expected_attention":
            return self.expected_attention(layer, number)
        scores = self.decoding_scores(layer, number, budget)
        return [*scores[:-1], math.inf] if self.kind == "tova" else scores

    def rkv(self, layer, number):
        window, reach, mix = self.options["window"], self.options["pooling"] // 2, self.options["mix"]
        keys = torch.stack([entry.key for entry in self.layers[layer][number]])
        older = sum(entry.position < self.position - window for entry in self.layers[layer][number])
        logits = [(groups[number] @ keys[:older].T).amax(0) for _, groups in self.queries[layer][-window:]]
        votes = (torch.stack(logits) * self.scaling).softmax(1).mean(0).tolist()
        importance = torch.tensor([max(votes[max(0, n - reach) : n + reach + 1]) for n in range(older)])
        cosines = (normalize(keys) @ normalize(keys).T).fill_diagonal_(0)
        for row in cosines:
            row[max((n for n, cosine in enumerate(row.tolist()) if cosine > 0.5), default=0)] = 0
        scores = mix * importance - (1 - mix) * cosines.mean(0).softmax(0)[:older]
        return scores.tolist() + [math.inf] * (len(keys) - older)

    def expected_attention(self, layer, number):
        heads = self.layers[layer]
        scored = [entry for entry in heads[number] if entry.position >= UNSCORED]
        keys = torch.stack([entry.key for entry in scored])
        dim = keys.shape[1]
        first = max(UNSCORED, self.since)
        asked = zip(self.queries[layer], self.unrotated[layer], strict=True)
        queries = torch.stack([query.view(len(heads), -1, dim)[number] for (at, _), query in asked if at >= first])
        cos, sin = self.model.model.rotary_emb(keys, torch.arange(self.position, self.position + 512)[None])
        attention = []
        for of_head in queries.unbind(1):
            turned = of_head * cos[0].mean(0) + rotate_half(of_head) * sin[0].mean(0)
            spread = (keys @ turned.T.cov(correction=0) * keys).sum(1)
            attention.append((keys @ turned.mean(0) / dim**0.5 + spread / (2 * dim)).softmax(0))
        scores = torch.stack(attention).mean(0) * torch.stack([entry.value for entry in scored]).norm(dim=1)
        return [math.inf] * (len(heads[number]) - len(scored)) + scores.tolist()

    def layer_budgets(self):
        tokens, layers = self.position, len(self.layers)
        mean = self.budget or tokens * (1 - (self.ratio or 0))
        fewest = self.options.get("window") or self.options.get("sinks", 0) + 1
        fewest = UNSCORED if self.kind == "expected_attention" else fewest
        if self.allocation != "pyramid" or mean >= tokens:
            return [max(1, int(mean))] * layers
        first = min(2 * mean - mean / 20, tokens - fewest)
        last = 2 * mean - first
        if not first >= last >= fewest:
            return [round(mean)] * layers
        return [round(first - layer * (first - last) / (layers - 1)) for layer in range(layers)]

    def compress(self):
        budgets = self.layer_budgets()
        if self.kind == "sink" and self.schedule == "while_decoding":
            budgets = [max(budget, self.options["sinks"] + 1) for budget in budgets]
        ranked = {}  # each head's scores and entries, the best first
        for layer, heads in self.layers.items():
            for number, head in enumerate(heads):
                scored = zip(self.prompt_scores(layer, number, budgets[layer]), head, strict=True)
                ranked[layer, number] = sorted(scored, key=lambda pair: -pair[0])
        counts = self.counts(ranked, budgets)
        for (layer, number), scored in ranked.items():
            kept = [entry for _, entry in scored[: counts[layer, number]]]
            self.layers[layer][number] = sorted(kept, key=lambda entry: entry.position)
        if self.schedule == "while_decoding":
            self.limits = [[budget] * len(self.layers[0]) for budget in budgets]
            if self.allocation in ("heads", "global"):
                spare = max(0, (budgets[0] * len(counts) - sum(counts.values())) // len(counts))
                self.limits = [[len(head) + spare for head in heads] for heads in self.layers.values()]

    def counts(self, ranked, budgets):
        if self.threshold is not None:
            return {place: sum(score >= self.threshold for score, _ in scored) for place, scored in ranked.items()}
        if self.allocation in ("uniform", "pyramid"):
            return {place: budgets[place[0]] for place in ranked}
        places, safe, rivals = budgets[0] * len(ranked), 1, [list(ranked)]
        if self.allocation == "heads":
            places, safe = places // len(self.layers), max(1, int(0.2 * budgets[0]))
            rivals = [[place for place in ranked if place[0] == layer] for layer in self.layers]
        elif self.ratio is not None:
            places = len(ranked) * self.position - int(len(ranked) * self.position * self.ratio)
        counts = {place: min(safe, len(scored)) for place, scored in ranked.items()}
        for heads in rivals:
            others = sorted((-score, place) for place in heads for score, _ in ranked[place][safe:])
            for _, place in others[: places - sum(counts[place] for place in heads)]:
                counts[place] += 1
        return counts
