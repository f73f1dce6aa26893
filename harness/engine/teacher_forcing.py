"""Feeds the same conversations through several caches in step, and compares each one's predictions with the first's.

Only a chunk's logits exist at a time, so memory does not grow with tokens times vocabulary.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from harness.cache import Retention
from harness.cache.kv_cache import Cache
from harness.cache.strategies.base import prefill_kind, shared_retention
from harness.devices import upload
from harness.engine.backends.base import Backend, Feed
from harness.records import Predictions, PromptSpan

CHUNK = 128
_TOKENS_AT_ONCE = 16  # whose logits are held in float64

# One of the runs that are compared: its model, and how it keeps its cache.
Side = tuple[Backend, Retention]


@dataclass(frozen=True)
class ForcedTurn:
    stream: Sequence[int]  # from the conversation's start to the turn's last token that is to be predicted
    prompt: PromptSpan  # it starts at 0 where the cache starts afresh
    first: int  # the first position that is to be predicted
    next_kept: int  # the tokens of `stream` that the next turn keeps
    # A chunk ends at each of these lengths, and its function is then shown the sides' caches and the stream.
    pauses: Mapping[int, Callable[[Sequence[Cache], Sequence[int]], None]]

    def feed(self, cache: Cache, stop: int, num_logits: int = 0) -> Feed:
        return Feed(cache, self.stream, stop, num_logits, self.prompt.stop)


@dataclass(frozen=True)
class _Chunk:
    """What one conversation feeds in a step: a feed for each side, and where each side's comparison goes."""

    feeds: Sequence[Feed]
    predictions: Sequence[Predictions]


class ForcedConversation:
    """Once it has been fed, `by_turn` has each turn's comparison for each side but the first."""

    def __init__(self, turns: Iterable[ForcedTurn], on_turn: Callable[[], None]) -> None:
        self._turns = turns
        self._on_turn = on_turn
        self.by_turn: list[list[Predictions]] = []
        self.evicted: set[int] = set()  # the numbers of the sides that evicted a token

    def chunks(self, sides: Sequence[Side]) -> Iterator[_Chunk]:
        caches: list[Cache] = []
        prompts: list[PromptSpan] = []
        for turn in self._turns:
            if not turn.prompt.start:
                caches = [backend.new_cache(retention) for backend, retention in sides]
                prompts = []
            prompts = [*prompts, turn.prompt]
            self.by_turn.append([Predictions([], [], [], []) for _ in sides[1:]])
            last = len(turn.stream) - 1
            if turn.first <= last:
                for cache in caches:
                    cache.open_turn(turn.prompt.stop)
                    cache.prompts = prompts
                if not turn.prompt.start and any(cache.retention.shares_prefill for cache in caches):
                    _read_prompt(sides, caches, turn)
                yield from self._up_to(min(last, turn.next_kept or last), caches, turn)
                if 0 < turn.next_kept < last:  # a stop string's tokens, which the conversation does not keep
                    yield from self._up_to(last, [cache.fork() for cache in caches], turn)
            self._on_turn()

    def _up_to(self, end: int, caches: Sequence[Cache], turn: ForcedTurn) -> Iterator[_Chunk]:
        edges = list(turn.pauses)
        # Such a cache ends a pass with each prompt. The others must too, or they would round otherwise.
        if any(cache.retention.schedule == "while_decoding" for cache in caches):
            edges += [turn.prompt.start, turn.prompt.stop]
        while caches[0].length < end:
            start = caches[0].length
            stop = min(start + CHUNK, end) if caches[0].takes_chunks else end
            stop = min([stop, *(edge for edge in edges if edge > start)])
            wanted = max(0, stop - max(start, turn.first - 1))
            yield _Chunk([turn.feed(cache, stop, wanted) for cache in caches], self.by_turn[-1])
            if stop in turn.pauses:
                turn.pauses[stop](caches, turn.stream)
        self.evicted |= {side for side, cache in enumerate(caches) if cache.evicted}


def teacher_force(
    sides: Sequence[Side], conversations: Iterable[ForcedConversation], context: int, rows: int
) -> Iterator[ForcedConversation]:
    """Feeds `rows` conversations at a time, and yields each as it ends.

    The first side is the baseline. From position `context` on, only losses are kept.
    """
    waiting = iter(conversations)
    running: dict[ForcedConversation, Iterator[_Chunk]] = {}
    while True:
        for joining in itertools.islice(waiting, rows - len(running)):
            running[joining] = joining.chunks(sides)
        if not running:
            return
        chunks = {conversation: next(steps, None) for conversation, steps in running.items()}
        for ended in [conversation for conversation, chunk in chunks.items() if chunk is None]:
            del running[ended]
            yield ended
        if running:
            _step(sides, [chunk for chunk in chunks.values() if chunk is not None], context)


@torch.inference_mode()
def _read_prompt(sides: Sequence[Side], caches: Sequence[Cache], turn: ForcedTurn) -> None:
    """Feeds the empty caches as far as no logits are wanted. Those that compress the prompt share one prefill."""
    stop = turn.first - 1
    sharing = defaultdict(list)
    for (backend, retention), cache in zip(sides, caches, strict=True):
        if retention.shares_prefill:
            sharing[backend, prefill_kind(retention)].append(cache)
    for (backend, _), takers in sharing.items():
        prefill = backend.new_cache(shared_retention([cache.retention for cache in takers]))
        for cache in sorted(takers, key=lambda cache: cache.exact_until):
            _feed(backend, prefill, turn, min(cache.exact_until, stop))
            cache.copy_from(prefill)
    for (backend, _), cache in zip(sides, caches, strict=True):
        _feed(backend, cache, turn, stop)


def _feed(backend: Backend, cache: Cache, turn: ForcedTurn, stop: int) -> None:
    while cache.length < stop:
        backend.forward([turn.feed(cache, min(cache.length + 2 * CHUNK, stop))])


@torch.inference_mode()
def _step(sides: Sequence[Side], chunks: Sequence[_Chunk], context: int) -> None:
    # A side at a time, each in a batch of the same shape, so that equal caches do the very same arithmetic.
    by_side = (backend.forward([chunk.feeds[side] for chunk in chunks]) for side, (backend, _) in enumerate(sides))
    baseline_logits = next(by_side)
    for side, run_logits in enumerate(by_side):
        # All are computed before any is read, since reading waits for the device.
        compared = [
            (chunk, _compare(baseline, run, chunk.feeds[0]))
            for chunk, baseline, run in zip(chunks, baseline_logits, run_logits, strict=True)
            if chunk.feeds[0].num_logits
        ]
        for chunk, table in compared:
            nll, baseline_nll, kl, agrees = table.tolist()
            within_context = max(0, context - _first_predicted(chunk.feeds[0]))
            predictions = chunk.predictions[side]
            predictions.nll.extend(nll)
            predictions.baseline_nll.extend(baseline_nll)
            predictions.kl.extend(kl[:within_context])
            predictions.agrees.extend(map(bool, agrees[:within_context]))


def _first_predicted(feed: Feed) -> int:
    return feed.stop - feed.num_logits + 1


def _compare(baseline_logits: Tensor, run_logits: Tensor, feed: Feed) -> Tensor:
    """Returns [4, tokens]: the run's loss, the baseline's, the KL divergence, and whether the top tokens agree."""
    # In float32, the error of a sum over the vocabulary would be larger than the divergence of 8 bits.
    device = torch.device("cpu") if baseline_logits.is_mps else baseline_logits.device
    targets = upload(np.array(feed.stream[_first_predicted(feed) : feed.stop + 1])[:, None], device)
    parts = []
    for start in range(0, feed.num_logits, _TOKENS_AT_ONCE):
        tokens = slice(start, start + _TOKENS_AT_ONCE)
        baseline = baseline_logits[tokens].to(device).double().log_softmax(dim=1)
        run = run_logits[tokens].to(device).double().log_softmax(dim=1)
        nll = -run.gather(1, targets[tokens])[:, 0]
        baseline_nll = -baseline.gather(1, targets[tokens])[:, 0]
        kl = torch.where(baseline == -torch.inf, 0.0, baseline.exp() * (baseline - run)).sum(dim=1).clamp(min=0)
        agrees = baseline.argmax(dim=1) == run.argmax(dim=1)
        parts.append(torch.stack([nll, baseline_nll, kl, agrees.double()]))
    return torch.cat(parts, dim=1)
