"""Feeds stored tokens in place of new choices, and checks that rounding could explain each one."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.engine.beams import Beam, BeamSearch, Choices, Extension
from harness.engine.draws import RandomStream
from harness.engine.sampling import Choice, Sampler, constrain, guard, gumbel_noise, warp
from harness.settings import SamplingSettings


@dataclass(frozen=True)
class Mismatch:
    """A step at which a saved token was not the sampler's choice."""

    chosen: int | None
    gap: float  # in logits, from being chosen; infinite for a token that the settings rule out


class ReplaySampler(Sampler):
    """A sampler that gives the `stored` tokens.

    It ends the response at the first that is more than `tolerance` from being chosen.
    """

    def __init__(
        self,
        settings: SamplingSettings,
        end_ids: Collection[int],
        context: Iterable[int],
        random: RandomStream,
        stored: Sequence[int],
        rival: tuple[int, int] | None,
        tolerance: float,
    ) -> None:
        """`rival` is the index and token at which a fresh run left `stored`. That token has to pass as well."""
        super().__init__(settings, end_ids, context, random)
        self._stored = stored
        self._rival = rival
        self._tolerance = tolerance
        self._same_draws = Sampler(SamplingSettings(temperature=self.temperature), (), (), copy.deepcopy(random))
        self.mismatches: list[Mismatch] = []

    def review(self, choice: Choice, logits: Tensor, row: int) -> Choice:
        index = self.chosen
        row_logits = logits[row].cpu()
        refusal = Choice(None, None, choice.is_finite)
        if index == len(self._stored):
            return refusal
        noise = gumbel_noise([self._same_draws], len(row_logits), row_logits.device)[0]
        token_id = self._stored[index]
        claims = {token_id}
        if self._rival is not None and self._rival[0] == index:
            claims.add(self._rival[1])
        doubtful = claims - {choice.token_id}
        if doubtful:
            constrained = self._constrained(row_logits)
            gap = max(self._gap(constrained, noise, claim) for claim in doubtful)
            self.mismatches.append(Mismatch(choice.token_id, gap))
            if gap > self._tolerance:
                return refusal
        nll = float(row_logits.logsumexp(0) - row_logits[token_id]) if choice.is_finite else None
        return Choice(token_id, nll, choice.is_finite)

    def _constrained(self, logits: Tensor) -> Tensor:
        if self.processors and self.processors.last_scores is not None:
            return guard(self.processors.last_scores.cpu())[0]
        return constrain([self], guard(logits[None]))[0]

    def _warped(self, logits: Tensor) -> Tensor:
        return warp([self], logits[None])[0]

    def _gap(self, logits: Tensor, noise: Tensor, token_id: int) -> float:
        if not 0 <= token_id < len(logits) or not any(self._is_kept(logits, token_id)):
            return math.inf
        drawn = logits + self.temperature * noise
        ahead = torch.where(self._warped(logits) > -math.inf, drawn - drawn[token_id], 0.0)
        for rival in ahead.argsort(descending=True)[: int((ahead > 0).sum())].tolist():
            if all(self._is_kept(logits, rival)):
                return float(ahead[rival])
        return 0.0

    def _is_kept(self, logits: Tensor, token_id: int) -> Iterator[bool]:
        """Tells whether the filters keep a token as it is, with its logit raised, and with its logit lowered.

        One at a filter's edge is kept or cut by rounding, however far ahead it draws.
        """
        raised = logits + self._tolerance * (logits <= logits[token_id])
        lowered = logits - self._tolerance * (logits < logits[token_id] - self._tolerance)
        lowered[token_id] -= self._tolerance
        return (bool(self._warped(variant)[token_id] > -math.inf) for variant in (logits, raised, lowered))


class ReplayBeamSearch(BeamSearch):
    """Searches afresh, and settles each near tie in favour of `stored`. If that is not enough, another answer wins."""

    def __init__(self, *arguments: Any, stored: Sequence[int], tolerance: float) -> None:
        super().__init__(*arguments)
        self._stored = [*self.stream, *stored]
        self._tolerance = tolerance
        self.mismatches: list[Mismatch] = []

    def _candidates(self, choices: Choices) -> list[Beam]:
        candidates = super()._candidates(choices)
        width = self._sampler.settings.num_beams
        parent = next((number for number, beam in enumerate(self._beams) if self._is_stored(beam)), None)
        position = self.context_tokens + self.positions_with_logits - 1
        if parent is None or position >= len(self._stored):
            return candidates
        token_id = self._stored[position]
        vocabulary = choices.scores.shape[1]
        if not 0 <= token_id < vocabulary:
            self.mismatches.append(Mismatch(None, math.inf))
            return candidates

        score = float(choices.scores[parent, token_id])
        log_probability = float(choices.log_probabilities[parent, token_id])
        saved = self._extended(choices, Extension(parent, token_id, score, log_probability))
        rivals = [beam for beam in candidates if not self._is_stored(beam)]
        gap = 0.0
        if len(rivals) == len(candidates):  # it was not drawn
            gap = float(choices.drawn.flatten().topk(max(len(rivals), 1)).values[-1] - choices.drawn[parent, token_id])
        # An answer that ends counts only among the best of all. One that goes on needs a place among those that do.
        places = [beam for beam in rivals if saved.ended or not beam.ended][:width]
        if len(places) == width:
            gap = max(gap, places[-1].score - saved.score)
        if not self._allows(gap):
            return candidates
        ahead = sum(beam.score > saved.score for beam in rivals)
        rivals.insert(min(ahead, rivals.index(places[-1])) if len(places) == width else ahead, saved)
        return rivals

    def _beats(self, beam: Beam, best: Beam) -> bool:
        for saved, other in ((beam, best), (best, beam)):
            if self._is_stored(saved):
                gap = (self._normalised_score(other) - self._normalised_score(saved)) * self._length_factor(saved)
                return self._allows(gap) == (saved is beam)
        return super()._beats(beam, best)

    def _is_stored(self, beam: Beam) -> bool:
        return beam.stream == self._stored[: len(beam.stream)]

    def _allows(self, gap: float) -> bool:
        if gap > 0:
            self.mismatches.append(Mismatch(None, gap))
        return gap <= self._tolerance
