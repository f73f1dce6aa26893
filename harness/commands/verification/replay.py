"""Feeds a saved conversation's tokens through the model, to tell near ties from real differences."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from harness.commands.verification.differences import Difference, Rerun, TurnPairs, compare_turns
from harness.commands.verification.verdicts import Flaw, Rounding, tolerance_of
from harness.engine.beams import Beam, BeamSearch, Choices, Extension
from harness.engine.draws import RandomStream
from harness.engine.loaded_model import LoadedModel
from harness.engine.sampling import Choice, Sampler, constrain, guard, gumbel_noise, warp
from harness.providers.local.dialogue import Decoding
from harness.providers.local.driver import RunHooks, Script, engine_driver
from harness.providers.local.generate import GenerateDriver
from harness.providers.local.provider import model_slot
from harness.providers.local.scheduler import Scheduler
from harness.providers.local.score import ScoreDriver
from harness.records import DrawKind, TurnRecord
from harness.runner.observer import Silence
from harness.runner.plan import PlannedRun
from harness.runner.provider import Providers
from harness.settings import SamplingSettings
from harness.store.saved_run import SavedRun

_TOKENS_SHOWN = 10


@dataclass(frozen=True)
class Mismatch:
    """A step at which a saved token was not the sampler's choice."""

    chosen: int | None
    gap: float  # in logits, from being chosen; infinite for a token that the settings rule out


class ReplaySampler(Sampler):
    """Picks the `stored` tokens, and ends the response at the first that is over `tolerance` from being chosen."""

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


class _Replay:
    """Feeds one conversation's `stored` turns again, for as long as rounding explains their tokens."""

    def __init__(self, stored: Sequence[TurnRecord], tolerance: float, rival: tuple[int, int] | None = None) -> None:
        """`rival` is the index and token at which a rerun left the first turn."""
        self._stored = stored
        self._tolerance = tolerance
        self._rival = rival
        self._samplers: list[ReplaySampler | ReplayBeamSearch] = []  # one for each turn
        self.turns: list[TurnRecord] = []

    def script(
        self, run: PlannedRun, model: LoadedModel, draws: DrawKind, index: int, agreed: Sequence[TurnRecord] = ()
    ) -> Script:
        """The run's conversation number `index`, from the end of its `agreed` turns on."""
        assert isinstance(run.driver, GenerateDriver | ScoreDriver)
        new_cache = partial(model.backend(run.spec.cache).new_cache, run.spec.cache.retention())
        decoding = Decoding(self._new_sampler, self._new_beam_search)
        hooks = RunHooks(new_cache, self.turns.append, Silence().note, {index: agreed}, decoding=decoding, draws=draws)
        return run.driver.converse(index, hooks)

    @property
    def ties(self) -> list[Mismatch]:
        mismatches = (mismatch for sampler in self._samplers for mismatch in sampler.mismatches)
        return [mismatch for mismatch in mismatches if mismatch.gap <= self._tolerance]

    def failure(self, divergence: Difference) -> tuple[Difference, Mismatch | None] | None:
        """The first place, from the rerun's divergence on, that no near tie explains."""
        for stored, replayed, sampler in zip(self._stored, self.turns, self._samplers, strict=False):
            difference = compare_turns(stored, replayed)
            if difference:
                refused = [mismatch for mismatch in sampler.mismatches if mismatch.gap > self._tolerance]
                at_divergence = stored is divergence.stored and difference.index in (None, divergence.index)
                mismatch = refused[0] if refused and difference.part == "response" else None
                return divergence if at_divergence else difference, mismatch
        # Replayed in full, and yet the rerun stopped short of it or went on past it.
        shorter = min(len(divergence.stored.response_ids), len(divergence.fresh.response_ids))
        return (divergence, None) if divergence.index == shorter else None

    def _new_sampler(self, *arguments: Any) -> ReplaySampler:
        rival = None if self._samplers else self._rival
        sampler = ReplaySampler(*arguments, stored=self._next_ids(), rival=rival, tolerance=self._tolerance)  # type: ignore[misc]
        self._samplers.append(sampler)
        return sampler

    def _new_beam_search(self, *arguments: Any) -> ReplayBeamSearch:
        search = ReplayBeamSearch(*arguments, stored=self._next_ids(), tolerance=self._tolerance)
        self._samplers.append(search)
        return search

    def _next_ids(self) -> list[int]:
        number = len(self._samplers)
        return self._stored[number].response_ids if number < len(self._stored) else []


def token_findings(rerun: Rerun, providers: Providers) -> Iterator[Flaw | Rounding]:
    """Asks the model whether rounding explains the tokens at which a rerun diverges."""
    checkpoint = engine_driver(rerun.planned).checkpoint
    tokenizer = checkpoint.tokenizer
    stored, divergences = rerun.stored, rerun.divergences
    for divergence in divergences:
        # Rounding cannot reach a prompt, the text of equal tokens, or tokens that were given.
        if divergence.part != "response" or not stored.task.evaluated_turns(stored.turns):
            yield Flaw(_describe(divergence, None, tokenizer))
            return

    replays = _replay_divergences(rerun, model_slot(providers, rerun.planned.spec.model).get(checkpoint))
    gaps = [mismatch.gap for replay in replays for mismatch in replay.ties]
    first = _describe(divergences[0], next(iter(replays[0].ties), None), tokenizer)
    yield Rounding(first, max(gaps, default=0.0), near_ties=len(gaps))
    for replay, divergence in zip(replays, divergences, strict=True):
        failure = replay.failure(divergence)
        if failure:
            yield Flaw(_describe(*failure, tokenizer))


def replay_opening(run: PlannedRun, model: LoadedModel, saved: SavedRun, turns: Sequence[TurnRecord]) -> TurnPairs:
    """Feeds a conversation's first `turns` again, and pairs each with today's record of it."""
    replay = _Replay(turns, tolerance_of(saved))
    script = _first_turns(replay.script(run, model, saved.manifest.draws, turns[0].conversation), len(turns))
    Scheduler(model.engine(run.spec.cache, run.spec.runner.chunk_size, metered=False), [[script]], Silence()).run(1)
    return list(zip(turns, replay.turns, strict=False))


def _replay_divergences(rerun: Rerun, model: LoadedModel) -> list[_Replay]:
    run, fresh = rerun.planned, rerun.fresh
    by_key = {turn.key: turn for turn in rerun.stored.turns}
    replays = []
    scripts_by_prompt = []
    for divergence in rerun.divergences:
        conversation = divergence.fresh.conversation
        turns = [turn for turn in fresh.turns if turn.conversation == conversation]
        agreed = [turn.key for turn in turns].index(divergence.fresh.key)
        rest = [by_key[turn.key] for turn in turns[agreed:] if turn.key in by_key]
        index, fresh_ids = divergence.index, divergence.fresh.response_ids
        rival = (index, fresh_ids[index]) if index is not None and index < len(fresh_ids) else None
        replays.append(_Replay(rest, rerun.tolerance, rival))
        scripts_by_prompt.append([replays[-1].script(run, model, fresh.manifest.draws, conversation, turns[:agreed])])
    engine = model.engine(run.spec.cache, run.spec.runner.chunk_size)
    Scheduler(engine, scripts_by_prompt, Silence()).run(fresh.manifest.batch_limit or 1)
    return replays


def _first_turns(script: Script, count: int) -> Script:
    with suppress(StopIteration):
        request = next(script)
        for _ in range(count):
            request = script.send((yield request))


def _describe(difference: Difference, mismatch: Mismatch | None, tokenizer: PreTrainedTokenizerBase) -> str:
    stored = difference.stored
    fresh = difference.fresh
    index = difference.index
    if index is None:
        name = {"prompt": "prompt", "response text": "response"}.get(difference.part, "finish_reason")
        return f"{stored.key}: the {difference.part} was {getattr(stored, name)!r}, now {getattr(fresh, name)!r}."

    def text(ids: Sequence[int]) -> str:
        known = all(isinstance(token_id, int) and 0 <= token_id < len(tokenizer) for token_id in ids)
        return repr(tokenizer.decode(list(ids))) if known else "(no such token)"

    def token(ids: Sequence[int]) -> str:
        return f"{ids[0]} {text(ids[:1])}" if ids else "the end"

    in_response = difference.part == "response"
    stored_ids = stored.response_ids if in_response else stored.added_ids
    fresh_ids = fresh.response_ids if in_response else fresh.added_ids
    position = index + (stored.context_tokens if in_response else stored.kept_tokens)
    now = fresh_ids[index:]
    if not now and mismatch and mismatch.chosen is not None:
        now = [mismatch.chosen]
    lines = [f"{stored.key}, token {index} of the {difference.part} (position {position})"]
    before = stored_ids[max(0, index - _TOKENS_SHOWN) : index]
    if before:
        lines.append(f"after {text(before)}")
    lines.append(f"stored {token(stored_ids[index:])}, now {token(now)}")
    if mismatch is not None and math.isfinite(mismatch.gap):
        lines[-1] += f"; the gap is {mismatch.gap:.2g} in logits"
    elif mismatch is not None:
        lines[-1] += "; the sampling settings rule one of them out"
    return "\n".join(lines)
