"""One chain from logits to a token, for sampling, beams, chat and verification: `constrain`, `warp`, then the draw.

A new rule is a function here. It joins `_CONSTRAINTS` if it acts on greedy decoding too, and else one of the tables of
filters, under the name of its key in `SamplingSettings`. Scores are [rows, vocabulary] throughout.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from harness.devices import Integers, upload
from harness.engine.draws import RandomStream, exponentials, processor_seed
from harness.errors import InputError, RunError
from harness.files.user_code import cause_of, import_target, is_user_code
from harness.settings import SamplingSettings

_DEFAULTS = vars(SamplingSettings())
_NO_TOKENS: Integers = np.empty(0, np.int64)


@dataclass(frozen=True)
class Choice:
    token_id: int | None  # None if no token has any probability
    nll: float | None  # under the model's own logits, if those were finite
    is_finite: bool


class Sampler:
    """One response's settings and random stream, and the tokens that its penalties count."""

    def __init__(
        self, settings: SamplingSettings, end_ids: Collection[int], context: Iterable[int], random: RandomStream
    ) -> None:
        self.settings = settings
        self.end_ids = end_ids
        self.random = random
        self.temperature = float(settings.temperature)
        self.keys_in_use = frozenset(key for key, off in _DEFAULTS.items() if getattr(settings, key) != off)
        self.chosen = 0  # tokens so far
        self.first_id: int | None = None  # a token that the response is forced to begin with
        self.processors = Processors(settings.processors) if settings.processors else None
        reads_context = bool(settings.no_repeat_ngram_size or settings.processors)
        self._keeps_stream = reads_context or bool(settings.presence_penalty or settings.frequency_penalty)
        self._penalises_repeats = settings.repetition_penalty != 1
        tokens = np.fromiter(context if reads_context or self._penalises_repeats else (), np.int64)
        # Each stays empty unless a setting reads it.
        self.penalised: Integers = np.unique(tokens) if self._penalises_repeats else _NO_TOKENS
        self.stream: Integers = tokens if reads_context else _NO_TOKENS

    @property
    def samples(self) -> bool:
        return self.temperature > 0

    @property
    def fewest_kept(self) -> int:
        """The fewest tokens that a filter leaves, so that each beam has a way to go on."""
        return len(self.end_ids) + 1 if self.settings.num_beams > 1 else 1

    def count(self, token_id: int) -> None:
        self.chosen += 1
        if self._penalises_repeats and token_id not in self.penalised:
            self.penalised = np.append(self.penalised, token_id)
        if self._keeps_stream:
            self.stream = np.append(self.stream, token_id)

    def after(self, token_id: int) -> Self:
        """Branches off with this token. As in generate(), beams share their processors."""
        branch = copy.copy(self)
        branch.count(token_id)
        return branch

    def review(self, choice: Choice, logits: Tensor, row: int) -> Choice:
        """A hook for verification, which may replace the choice that was made from `logits[row]`."""
        return choice


ChooseTokens = Callable[[Sequence[Sampler], Tensor], list[Choice]]

# From the scores and each row's setting [rows, 1] to how the filter ranks the tokens, and which it cuts.
Filter = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def choose_tokens(samplers: Sequence[Sampler], logits: Tensor) -> list[Choice]:
    """Picks each row's token from float32 logits, with one wait for the device.

    It samples by the Gumbel-max trick. Unlike a draw from the cumulative sum, rounding changes that only at a near tie.
    """
    scores = constrain(samplers, guard(logits))
    highest = scores.amax(dim=1, keepdim=True)
    if any(sampler.samples for sampler in samplers):
        scores = warp(samplers, scores - highest) + gumbel_noise(samplers, logits.shape[1], logits.device)
    token_ids = scores.argmax(dim=1, keepdim=True)
    losses = logits.logsumexp(dim=1, keepdim=True) - logits.gather(1, token_ids)
    columns = (token_ids, losses, highest, logits.isfinite().all(dim=1, keepdim=True))
    choices = []
    for token_id, nll, best, is_finite in torch.cat([column.float() for column in columns], dim=1).tolist():
        if best > -math.inf:
            choices.append(Choice(int(token_id), nll if is_finite else None, bool(is_finite)))
        else:
            choices.append(Choice(None, None, bool(is_finite)))
    return choices


def guard(logits: Tensor) -> Tensor:
    """Rules out tokens whose logit is NaN, and lets those at plus infinity share all of their row's probability."""
    is_certain = logits == math.inf
    is_ruled_out = torch.where(is_certain.any(dim=-1, keepdim=True), ~is_certain, logits.isnan())
    return logits.masked_fill(is_certain, 0.0).masked_fill_(is_ruled_out, -math.inf)


def constrain(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Applies the rules that come before the temperature: penalties, bans and users' processors."""
    for constraint in _CONSTRAINTS:
        logits = constraint(samplers, logits)
    return logits


def warp(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Applies the temperature and the filters, in transformers' order and by its rules."""
    # One upload serves the temperature, top_k, top_p and min_p.
    table = np.array([(each.temperature or 1.0, *_top_limits(each, logits.shape[1])) for each in samplers], np.float32)
    temperature, *limits = upload(table.T[:, :, None], logits.device)
    scores: Tensor = logits / temperature
    _filter(samplers, scores, _BEFORE_TOP_K)
    if table[:, -1].any():
        _keep_top(scores, *limits)
    _filter(samplers, scores, _AFTER_MIN_P)
    return scores


def gumbel_noise(samplers: Sequence[Sampler], count: int, device: torch.device) -> Tensor:
    """Added to scores, this noise [rows, count] makes the largest a sample. It is 0 for a greedy row."""
    return -exponentials([sampler.random if sampler.samples else None for sampler in samplers], count, device).log()


def _penalise_repeats(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    if not any(len(sampler.penalised) for sampler in samplers):
        return logits
    penalised = [_within_vocabulary(sampler.penalised, logits) for sampler in samplers]
    places = _places(penalised, logits)
    penalties = np.array([sampler.settings.repetition_penalty for sampler in samplers], np.float32)
    factors = upload(penalties.repeat(list(map(len, penalised))), logits.device)
    scores = logits.flatten()
    seen = scores.index_select(0, places)
    return scores.index_copy(0, places, torch.where(seen < 0, seen * factors, seen / factors)).view_as(logits)


def _penalise_counts(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Applies the presence and frequency penalties. As in vLLM, they count the answer's tokens and not the prompt's."""
    token_ids = [_NO_TOKENS] * len(samplers)
    penalties = []
    for row, sampler in enumerate(samplers):
        settings = sampler.settings
        if sampler.chosen and (settings.presence_penalty or settings.frequency_penalty):
            token_ids[row], counts = np.unique(sampler.stream[-sampler.chosen :], return_counts=True)
            penalties.append(settings.presence_penalty + settings.frequency_penalty * counts)
    if not penalties:
        return logits
    changes = upload(-np.concatenate(penalties).astype(np.float32), logits.device)
    return logits.flatten().index_add(0, _places(token_ids, logits), changes).view_as(logits)


def _ban(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    banned = [_banned(sampler) for sampler in samplers]
    if not any(banned):
        return logits
    token_ids = [_within_vocabulary(np.array(ids, np.int64), logits) for ids in banned]
    return logits.flatten().index_fill(0, _places(token_ids, logits), -math.inf).view_as(logits)


def _banned(sampler: Sampler) -> list[int]:
    settings = sampler.settings
    banned = list(settings.suppress_tokens)
    if sampler.chosen < settings.min_new_tokens:
        banned += sampler.end_ids
    size = settings.no_repeat_ngram_size
    if 0 < size <= len(sampler.stream):
        ngrams = np.lib.stride_tricks.sliding_window_view(sampler.stream, size)
        would_repeat = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
        banned += ngrams[would_repeat, -1].tolist()
    return banned


def _force(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Makes a forced first token certain. As in generate(), it adds nothing to a beam's score."""
    forced = {row: each.first_id for row, each in enumerate(samplers) if each.first_id is not None and not each.chosen}
    if not forced:
        return logits
    rows, token_ids = np.array(list(forced.items()), np.int64).T
    ruled_out = logits.index_fill(0, upload(rows.copy(), logits.device), -math.inf)
    places = upload(rows * logits.shape[1] + token_ids, logits.device)
    return ruled_out.flatten().index_fill(0, places, 0.0).view_as(logits)


def _run_processors(samplers: Sequence[Sampler], logits: Tensor) -> Tensor:
    """Calls each response's processors on its own row, or on all the beams of its search."""
    rows_of: dict[Processors, list[int]] = defaultdict(list)
    for row, sampler in enumerate(samplers):
        if sampler.processors:
            rows_of[sampler.processors].append(row)
    if not rows_of:
        return logits
    scores = logits.clone()
    for processors, rows in rows_of.items():
        first = samplers[rows[0]]
        input_ids = upload(np.stack([samplers[row].stream for row in rows]), logits.device)
        places = upload(np.array(rows), logits.device)
        processed = processors(input_ids, logits.index_select(0, places), processor_seed(first.random, first.chosen))
        scores.index_copy_(0, places, guard(processed))
    return scores


def _places(token_ids: Sequence[Integers], logits: Tensor) -> Tensor:
    """The places of each row's tokens among the flattened logits."""
    vocabulary = logits.shape[1]
    return upload(np.concatenate([row * vocabulary + ids for row, ids in enumerate(token_ids)]), logits.device)


def _within_vocabulary(token_ids: Integers, logits: Tensor) -> Integers:
    return token_ids[token_ids < logits.shape[1]]


def _top_limits(sampler: Sampler, vocabulary: int) -> tuple[float, float, float, float]:
    """One row's arguments for `_keep_top`."""
    settings = sampler.settings
    fewest = sampler.fewest_kept
    below_top_k = max(0, vocabulary - max(settings.top_k, fewest)) if settings.top_k else 0
    cut_mass = 1 - settings.top_p if settings.top_p < 1 else -1.0
    log_min_p = math.log(settings.min_p) if settings.min_p else -math.inf
    cuts = sampler.samples and (settings.top_k > 0 or settings.top_p < 1 or settings.min_p > 0)
    most_cut = max(0, vocabulary - fewest) if cuts else 0
    return below_top_k, cut_mass, log_min_p, most_cut


def _keep_top(scores: Tensor, below_top_k: Tensor, cut_mass: Tensor, log_min_p: Tensor, most_cut: Tensor) -> None:
    """Applies top_k, top_p and min_p in place. They share one sort."""
    ascending, order = scores.sort(dim=1, stable=True)
    is_cut = ascending < ascending.gather(1, below_top_k.long())
    is_cut |= ascending.masked_fill(is_cut, -math.inf).softmax(dim=1).cumsum(dim=1) <= cut_mass
    is_cut |= ascending - ascending[:, -1:] < log_min_p
    is_cut &= torch.arange(scores.shape[1], device=scores.device) < most_cut
    scores.masked_fill_(torch.empty_like(is_cut).scatter_(1, order, is_cut), -math.inf)


def _filter(samplers: Sequence[Sampler], scores: Tensor, filters: dict[str, Filter]) -> None:
    """Applies each filter in place, to only the rows that use it."""
    for key, cut in filters.items():
        rows = [row for row, sampler in enumerate(samplers) if key in sampler.keys_in_use and sampler.samples]
        if not rows:
            continue
        places = upload(np.array(rows), scores.device)
        values = upload(np.array([[getattr(samplers[row].settings, key)] for row in rows], np.float32), scores.device)
        fewest = [min(samplers[row].fewest_kept, scores.shape[1]) for row in rows]
        last_kept = upload(np.array(fewest)[:, None] - 1, scores.device)
        selected = scores.index_select(0, places)
        ranks, is_cut = cut(selected, values)
        is_cut &= ranks < ranks.topk(max(fewest), dim=1).values.gather(1, last_kept)
        scores.index_copy_(0, places, selected.masked_fill_(is_cut, -math.inf))


def _top_n_sigma(scores: Tensor, sigmas: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the scores within so many standard deviations of the highest (arXiv 2411.07641)."""
    possible = scores.masked_fill(scores == -math.inf, math.nan)  # a banned token would make the deviation infinite
    squares = (possible - possible.nanmean(dim=1, keepdim=True)).square().nansum(dim=1, keepdim=True)
    deviation = (squares / (possible.isfinite().sum(dim=1, keepdim=True) - 1)).sqrt()
    return scores, scores < scores.amax(dim=1, keepdim=True) - sigmas * deviation


def _typical(scores: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the tokens whose surprise is nearest to the entropy (arXiv 2202.00666)."""
    log_probabilities = scores.log_softmax(dim=1)
    distances = (log_probabilities + _entropy(log_probabilities)).abs()
    ascending, order = distances.sort(dim=1)
    covered = scores.gather(1, order).softmax(dim=1).cumsum(dim=1)
    last = (covered < mass).sum(dim=1, keepdim=True).clamp_(max=scores.shape[1] - 1)
    return -distances, distances > ascending.gather(1, last)


def _epsilon(scores: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the tokens that have at least this probability (arXiv 2210.15191)."""
    return scores, scores.softmax(dim=1) < epsilon


def _eta(scores: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the tokens above a bound on the probability that falls as the entropy rises (arXiv 2210.15191)."""
    bound = epsilon.sqrt() * (-_entropy(scores.log_softmax(dim=1))).exp()
    return _epsilon(scores, torch.minimum(epsilon, bound))


def _entropy(log_probabilities: Tensor) -> Tensor:
    return -(log_probabilities * log_probabilities.exp()).nansum(dim=1, keepdim=True)


# In transformers' order. A constraint that no row uses returns the logits as they are.
_CONSTRAINTS = (_penalise_repeats, _penalise_counts, _ban, _force, _run_processors)
_BEFORE_TOP_K: dict[str, Filter] = {"top_n_sigma": _top_n_sigma}
_AFTER_MIN_P: dict[str, Filter] = {"typical_p": _typical, "epsilon_cutoff": _epsilon, "eta_cutoff": _eta}


class Processors:
    """The user's logits processors. They are built for one response alone, so each may keep a state."""

    def __init__(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self._built = [_build_processor(f"sampling.processors.{name}", entry) for name, entry in entries.items()]
        self.last_scores: Tensor | None = None  # verification reads these, since a second call could change a state

    def __call__(self, input_ids: Tensor, scores: Tensor, seed: int) -> Tensor:
        with _seeded(seed, scores.device):
            for processor in self._built:
                processed = processor(input_ids, scores)
                if not isinstance(processed, Tensor) or processed.shape != scores.shape:
                    name = type(processor).__name__
                    raise RunError(f"The logits processor {name} must return scores of the shape {[*scores.shape]}.")
                scores = processed.float()
        self.last_scores = scores
        return scores


def _build_processor(key: str, entry: Mapping[str, Any]) -> Any:
    arguments = copy.deepcopy(dict(entry))
    target = arguments.pop("_target_")
    found = import_target(f"{key}._target_", target) if is_user_code(target) else None
    if not (isinstance(found, type) and issubclass(found, LogitsProcessor)):
        raise InputError(
            f"{key}._target_={target} is no logits processor. "
            "Name a subclass of transformers.LogitsProcessor as module.Class."
        )
    try:
        return found(**arguments)
    except Exception as error:  # the user's code
        raise InputError(f"{key}: {target} cannot be built with these arguments: {cause_of(error)}") from error


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Makes a processor's own draws from torch depend on neither the batch nor what ran before."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield
