"""Beam search by the rules of transformers' generate(), as a job of the step loop, so that it runs on every cache."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.cache.kv_cache import Cache
from harness.devices import upload
from harness.engine.backends.base import Feed
from harness.engine.detokenizer import ResponseText
from harness.engine.jobs import Generation, Output
from harness.engine.sampling import ChooseTokens, Sampler, constrain, guard, gumbel_noise, warp


@dataclass(eq=False)
class Beam:
    stream: list[int]
    nlls: list[float | None]  # of its answer's tokens
    score: float  # the sum of their log-probabilities, after the sampling settings
    cache: Cache  # its parent's, until it is fed
    sampler: Sampler
    text: ResponseText
    ended: bool = False


@dataclass(frozen=True)
class Extension:
    """A way to go on from one of the beams."""

    beam: int
    token_id: int
    score: float
    log_probability: float  # of the token, before any setting


@dataclass(frozen=True)
class Choices:
    """Every way to extend one search's beams by a token. The tensors are [beams, vocabulary], on the device."""

    scores: Tensor
    drawn: Tensor  # the same with the random draws added, where there are any
    log_probabilities: Tensor
    is_finite: Sequence[bool]  # for each beam's logits
    best: Sequence[Extension]  # those with the highest `drawn`


class BeamSearch(Generation):
    """Its own stream holds only the tokens that are final: those that every answer still in the running shares."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._beams: list[Beam] = []
        self._best: Beam | None = None  # of the answers that have ended
        self._best_scores: list[float] = []  # of the best `num_beams` of those
        self._bytes: list[int] = []  # held at each place of the answer
        self._allocated_bytes = 0  # at its last place

    def bytes_at(self, position: int) -> int:
        return self._bytes[position - self.context_tokens]

    @property
    def peak_bytes(self) -> int:
        return max(self._bytes, default=super().peak_bytes)

    @property
    def allocated_bytes(self) -> int:
        return self._allocated_bytes or super().allocated_bytes

    @property
    def cache_follows_stream(self) -> bool:
        return not self._beams

    def next_feeds(self, chunk_size: int) -> list[Feed]:
        if not self._beams:
            return super().next_feeds(chunk_size)
        taken = {self._best.cache} if self._best else set()
        for beam in self._beams:
            if beam.cache in taken:
                beam.cache = beam.cache.fork()
            taken.add(beam.cache)
            beam.cache.rewindable_from = self.context_tokens + beam.text.settled_tokens
        return [Feed(beam.cache, beam.stream, len(beam.stream), num_logits=1) for beam in self._beams]

    @classmethod
    def take_logits(cls, jobs: Sequence[Any], logits: Sequence[Tensor], choose: ChooseTokens) -> list[list[Output]]:
        """Ranks together the searches that have equally many beams and candidates."""
        alike: dict[tuple[int, int], dict[BeamSearch, list[Tensor]]] = defaultdict(dict)
        unread = iter(logits)
        for job in jobs:
            job._beams = job._beams or [Beam(list(job.stream), [], 0.0, job.cache, job._sampler, job._text.fork())]
            # There are enough for `num_beams` to go on, even if each beam's end tokens lead.
            candidates = max(2, 1 + len(job._end_ids)) * job._sampler.settings.num_beams
            alike[len(job._beams), candidates][job] = [next(unread) for _ in job._beams]
        outputs: dict[BeamSearch, list[Output]] = {}
        for (_, candidates), searches in alike.items():
            rows = torch.cat([row for of_search in searches.values() for row in of_search]).float()
            ranked = _rank([job._beams for job in searches], rows, candidates)
            outputs |= {job: job._advance(choices) for job, choices in zip(searches, ranked, strict=True)}
        return [outputs[job] for job in jobs]

    def _advance(self, choices: Choices) -> list[Output]:
        caches = [beam.cache for beam in self._in_the_running()]
        self._bytes.append(sum(cache.bytes_at(cache.length) for cache in caches))
        self._allocated_bytes = sum(cache.allocated_bytes for cache in caches)
        self.positions_with_logits += 1
        self.guarded_tokens += not all(choices.is_finite)

        width = self._sampler.settings.num_beams
        candidates = self._candidates(choices)
        for beam in candidates[:width]:
            if beam.ended:
                self._best_scores = sorted([*self._best_scores, self._normalised_score(beam)], reverse=True)[:width]
                if self._best is None or self._beats(beam, self._best):
                    self._best = beam
        going_on = [beam for beam in candidates if not beam.ended][:width]
        if not going_on and self._best is None:
            self.accept(None)
            return []
        self._beams = going_on if going_on and self._may_improve(going_on[0]) else []
        return self._settle()

    def _in_the_running(self) -> list[Beam]:
        return self._beams if self._best is None else [*self._beams, self._best]

    def _candidates(self, choices: Choices) -> list[Beam]:
        """The beams that could go on, the best first."""
        return sorted((self._extended(choices, extension) for extension in choices.best), key=lambda beam: -beam.score)

    def _extended(self, choices: Choices, extension: Extension) -> Beam:
        parent = self._beams[extension.beam]
        token_id = extension.token_id
        stream = [*parent.stream, token_id]
        text = parent.text.fork()
        if token_id not in self._end_ids:
            text.push(token_id)
        return Beam(
            stream,
            [*parent.nlls, -extension.log_probability if choices.is_finite[extension.beam] else None],
            extension.score,
            parent.cache,
            parent.sampler.after(token_id),
            text,
            ended=token_id in self._end_ids or text.stopped or len(stream) >= self.limit.length,
        )

    def _length_factor(self, beam: Beam) -> float:
        return float(len(beam.nlls) ** self._sampler.settings.length_penalty)

    def _normalised_score(self, beam: Beam) -> float:
        return beam.score / self._length_factor(beam)

    def _beats(self, beam: Beam, best: Beam) -> bool:
        return self._normalised_score(beam) > self._normalised_score(best)

    def _may_improve(self, leader: Beam) -> bool:
        settings = self._sampler.settings
        if len(self._best_scores) < settings.num_beams:
            return True
        if settings.early_stopping == "never" and settings.length_penalty > 0:
            longest = self.limit.length - self.context_tokens
            return bool(leader.score / longest**settings.length_penalty > self._best_scores[-1])
        return settings.early_stopping is not True and self._normalised_score(leader) > self._best_scores[-1]

    def _settle(self) -> list[Output]:
        """Accepts the tokens that all answers in the running now share."""
        first, *others = self._in_the_running()
        self.cache = first.cache
        outputs = []
        for position in range(len(self.stream), len(first.stream)):
            token_id = first.stream[position]
            if any(other.stream[position] != token_id for other in others):
                break
            text = self.accept(token_id)
            outputs.append(Output(position, token_id, first.nlls[position - self.context_tokens], text))
        return outputs


def _rank(searches: Sequence[Sequence[Beam]], logits: Tensor, candidates: int) -> list[Choices]:
    """Ranks the ways to go on, from the logits [searches * beams, vocabulary], with one wait for the device."""
    beams = [beam for search in searches for beam in search]
    vocabulary = logits.shape[1]
    samplers = [beam.sampler for beam in beams]
    log_probabilities = guard(logits).log_softmax(dim=1)
    so_far = upload(np.array([[beam.score] for beam in beams], np.float32), logits.device)
    scores = warp(samplers, constrain(samplers, log_probabilities)) + so_far
    scores = scores.masked_fill_(scores.isnan(), -math.inf).view(len(searches), -1)
    # The largest of these sums are a sample without replacement.
    drawn = scores + gumbel_noise([search[0].sampler for search in searches], scores.shape[1], logits.device)
    best = drawn.topk(min(candidates, drawn.shape[1]), dim=1).indices
    columns = (
        best // vocabulary,
        best % vocabulary,
        scores.gather(1, best),
        log_probabilities.view_as(scores).gather(1, best),
    )
    extensions = torch.stack([column.float() for column in columns], dim=2).flatten(1)
    downloaded = torch.cat([extensions, logits.isfinite().all(dim=1).view(len(searches), -1)], dim=1).cpu().numpy()
    found, is_finite = np.split(downloaded, [extensions.shape[1]], axis=1)
    by_search = (tensor.view(len(searches), -1, vocabulary).unbind() for tensor in (scores, drawn, log_probabilities))
    choices = []
    for number, (search_scores, search_drawn, search_logs) in enumerate(zip(*by_search, strict=True)):
        finite_beams = is_finite[number].astype(bool).tolist()
        leading = _extensions(found[number].reshape(-1, len(columns)).tolist())
        choices.append(Choices(search_scores, search_drawn, search_logs, finite_beams, leading))
    return choices


def _extensions(rows: Sequence[Sequence[float]]) -> list[Extension]:
    return [
        Extension(int(beam), int(token_id), score, log_probability)
        for beam, token_id, score, log_probability in rows
        if score > -math.inf
    ]
