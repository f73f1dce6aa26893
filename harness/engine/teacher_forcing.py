"""Feeds the same conversations through several caches in step, and compares each one's predictions with the first's.

Only a chunk's logits exist at a time, so memory does not grow with tokens times vocabulary.
"""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.kv_cache import Cache
from harness.cache.retention import prefill_kind, shared_retention
from harness.devices import release, upload
from harness.engine.backends.base import Backend, Feed
from harness.engine.backends.recompute import RecomputedCache
from harness.engine.rounding import float32_logits, other_rounding
from harness.records import Predictions, PromptSpan

CHUNK = 128
PROMPT_CHUNK = 2 * CHUNK  # where no logits are wanted
TOKENS_IN_FLOAT64 = 16  # whose logits are compared at once


@dataclass(frozen=True)
class Side:
    """One of the runs that are compared."""

    backend: Backend
    retention: Retention
    model: PreTrainedModel | None  # None where its logits are read from a file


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
    """What one conversation feeds in a step."""

    conversation: "ForcedConversation"
    feeds: Sequence[Feed]  # one for each side


class ForcedConversation:
    """Once it has been fed, `by_turn` has each turn's comparison for each side but the first."""

    def __init__(
        self,
        turns: Callable[[], Iterable[ForcedTurn]],
        on_turn: Callable[[], None],
        floor_tokens: int,
        opened: Sequence[Cache] = (),
    ) -> None:
        """`on_turn` is called as each turn ends. `floor` grows until it has `floor_tokens`.

        `opened` has a cache for each side that has read some of the first prompt. One that is ahead of the baseline
        must have held all that the baseline would until then, since it is given the baseline's predictions so far.
        """
        self._turns = turns
        self._on_turn = on_turn
        self._opened = opened
        self.floor_tokens = floor_tokens
        self.by_turn: list[list[Predictions]] = []
        self.floor: list[float] = []  # each token's KL between two passes of the baseline that round otherwise
        self.evicted: set[int] = set()  # the numbers of the sides that evicted a token

    def chunks(self, sides: Sequence[Side]) -> Iterator[_Chunk]:
        caches: list[Cache] = []
        prompts: list[PromptSpan] = []
        self.by_turn = []
        for turn in self._turns():
            is_unread = not (turn.prompt.start or self._opened)
            if not turn.prompt.start:
                caches = list(self._opened) or [side.backend.new_cache(side.retention) for side in sides]
                self._opened = ()
                prompts = []
            prompts = [*prompts, turn.prompt]
            self.by_turn.append([Predictions([], [], [], []) for _ in sides[1:]])
            last = len(turn.stream) - 1
            if turn.first <= last:
                for cache in caches:
                    cache.open_turn(turn.prompt.stop)
                    cache.prompts = prompts
                if is_unread and any(cache.retention.shares_prefill for cache in caches):
                    _read_prompt(sides, caches, turn)
                yield from self._up_to(min(last, turn.next_kept or last), caches, turn)
                if 0 < turn.next_kept < last:  # a stop string's tokens, which the conversation does not keep
                    yield from self._up_to(last, [cache.fork() for cache in caches], turn)
            self._on_turn()

    def _up_to(self, end: int, caches: Sequence[Cache], turn: ForcedTurn) -> Iterator[_Chunk]:
        edges = [*turn.pauses, *(cache.length for cache in caches)]
        # Such a cache ends a pass with each prompt. The others must too, or they would round otherwise.
        if any(cache.retention.schedule == "while_decoding" for cache in caches):
            edges += [turn.prompt.start, turn.prompt.stop]
        while caches[0].length < end:
            start = caches[0].length
            stop = min(start + CHUNK, end) if caches[-1].takes_chunks else end
            stop = min([stop, *(edge for edge in edges if edge > start)])
            wanted = max(0, stop - max(start, turn.first - 1))
            yield _Chunk(self, [turn.feed(cache, stop, wanted) for cache in caches])
            if stop in turn.pauses:
                turn.pauses[stop](caches, turn.stream)
        self.evicted |= {side for side, cache in enumerate(caches) if cache.evicted}


class _SavedLogits(Backend):
    """Stands in for a side that has been fed already, and gives back its logits in the order in which they came."""

    name = kernel = "saved"

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._vocabulary = 0

    def add(self, logits: Tensor) -> None:
        self._vocabulary = logits.shape[1]
        self._file.write(logits.float().cpu().numpy().tobytes())

    def refusal(self, retention: Retention) -> str | None:
        return None

    def new_cache(self, retention: Retention) -> Cache:
        return RecomputedCache(retention)  # which holds only a length

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        (feed,) = feeds
        feed.cache.length = feed.stop
        numbers = np.frombuffer(self._file.read(4 * feed.num_logits * self._vocabulary), np.float32)
        return [torch.tensor(numbers).view(feed.num_logits, self._vocabulary)]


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


def teacher_force_apart(
    sides: Sequence[Side], conversations: Iterable[ForcedConversation], context: int, folder: Path
) -> Iterator[ForcedConversation]:
    """Feeds the baseline first and the others afterwards, for caches that do not fit in memory together.

    One conversation's logits wait in a temporary file in `folder`.
    """
    baseline, *others = sides
    for conversation in conversations:
        with tempfile.TemporaryFile(dir=folder) as file:
            saved = _SavedLogits(file)
            _save_baseline(baseline, conversation, context, saved)
            file.seek(0)
            release()
            yield from teacher_force([Side(saved, Retention(), None), *others], [conversation], context, rows=1)
        release()


def takes_prefill(baseline: Retention, prefill: Retention) -> bool:
    """Tells whether a baseline is what the compressors' shared prefill is, and so needs no prefill of its own."""
    return baseline.is_plain and not prefill.bits


def _save_baseline(baseline: Side, conversation: ForcedConversation, context: int, saved: _SavedLogits) -> None:
    for chunk in conversation.chunks([baseline]):
        (logits,) = _step([baseline], [chunk], context)
        if chunk.feeds[0].num_logits:
            saved.add(logits)


@torch.inference_mode()
def _read_prompt(sides: Sequence[Side], caches: Sequence[Cache], turn: ForcedTurn) -> None:
    """Feeds the empty caches as far as no logits are wanted. Those that compress the prompt share one prefill."""
    stop = turn.first - 1
    # All end their chunks at the same places, so that equal caches round alike.
    edges = sorted({stop, *(min(cache.exact_until, stop) for cache in caches)})

    def feed(backend: Backend, cache: Cache, end: int) -> None:
        while cache.length < end:
            edge = next(edge for edge in edges if edge > cache.length)
            backend.forward([turn.feed(cache, min(cache.length + PROMPT_CHUNK, edge))])

    sharing = defaultdict(list)
    for side, cache in zip(sides, caches, strict=True):
        if side.retention.shares_prefill:
            sharing[side.backend, prefill_kind(side.retention)].append(cache)
    for (backend, _), takers in sharing.items():
        prefill = backend.new_cache(shared_retention([cache.retention for cache in takers]))
        if backend is sides[0].backend and takes_prefill(sides[0].retention, prefill.retention):
            takers.append(caches[0])
        for cache in sorted(takers, key=lambda cache: cache.exact_until):
            feed(backend, prefill, min(cache.exact_until, stop))
            cache.copy_from(prefill)
    for side, cache in zip(sides, caches, strict=True):
        feed(side.backend, cache, stop)


@torch.inference_mode()
def _step(sides: Sequence[Side], chunks: Sequence[_Chunk], context: int) -> list[Tensor]:
    """Returns the baseline's logits for each chunk."""
    baseline, *others = sides
    feeds = [chunk.feeds[0] for chunk in chunks]
    # The second pass is on forks, so it needs neither a prefill nor a cache of its own.
    again = {
        row: replace(feed, cache=feed.cache.fork())
        for row, (chunk, feed) in enumerate(zip(chunks, feeds, strict=True))
        if baseline.model and _within(feed, context) and len(chunk.conversation.floor) < chunk.conversation.floor_tokens
    }
    baseline_logits = _forward(baseline, feeds)

    def compared(logits: Iterable[tuple[int, Tensor]]) -> Iterator[tuple[ForcedConversation, Predictions]]:
        # All are computed before any is read, since reading waits for the device.
        tables = {row: _compare(baseline_logits[row], run, feeds[row]) for row, run in logits if feeds[row].num_logits}
        for row, table in tables.items():
            nll, baseline_nll, kl, agrees = table.tolist()
            within = _within(feeds[row], context)
            yield chunks[row].conversation, Predictions(kl[:within], [*map(bool, agrees[:within])], nll, baseline_nll)

    if again and baseline.model:
        with other_rounding(baseline.model):
            for conversation, found in compared(zip(again, _forward(baseline, [*again.values()]), strict=True)):
                conversation.floor += found.kl
        again.clear()
    # A side at a time, each in a batch of the same shape, so that equal caches do the very same arithmetic.
    for number, side in enumerate(others):
        side_feeds = [chunk.feeds[1 + number] for chunk in chunks]
        is_ahead = all(feed.cache.length >= feed.stop for feed in side_feeds)
        side_logits = baseline_logits if is_ahead else _forward(side, side_feeds)
        for conversation, found in compared(enumerate(side_logits)):
            for name, values in vars(conversation.by_turn[-1][number]).items():
                values += getattr(found, name)
        del side_logits  # or they would be held through the next side's pass
    return baseline_logits


def _forward(side: Side, feeds: Sequence[Feed]) -> list[Tensor]:
    with side.backend.without_graphs(), float32_logits(side.model) if side.model else ExitStack():
        return side.backend.forward(feeds)


def _within(feed: Feed, context: int) -> int:
    """Counts the tokens that a feed predicts before the position `context`."""
    return min(feed.num_logits, max(0, context - _first_predicted(feed)))


def _first_predicted(feed: Feed) -> int:
    return feed.stop - feed.num_logits + 1


def _compare(baseline_logits: Tensor, run_logits: Tensor, feed: Feed) -> Tensor:
    """Returns [4, tokens]: the run's loss, the baseline's, the KL divergence, and whether the top tokens agree."""
    # In float32, the error of a sum over the vocabulary would be larger than the divergence of 8 bits.
    device = torch.device("cpu") if run_logits.is_mps else run_logits.device
    targets = upload(np.array(feed.stream[_first_predicted(feed) : feed.stop + 1])[:, None], device)
    parts = []
    for start in range(0, feed.num_logits, TOKENS_IN_FLOAT64):
        tokens = slice(start, start + TOKENS_IN_FLOAT64)
        baseline = baseline_logits[tokens].to(device).double().log_softmax(dim=1)
        run = run_logits[tokens].to(device).double().log_softmax(dim=1)
        nll = -run.gather(1, targets[tokens])[:, 0]
        baseline_nll = -baseline.gather(1, targets[tokens])[:, 0]
        kl = torch.where(baseline == -torch.inf, 0.0, baseline.exp() * (baseline - run)).sum(dim=1).clamp(min=0)
        agrees = baseline.argmax(dim=1) == run.argmax(dim=1)
        parts.append(torch.stack([nll, baseline_nll, kl, agrees.double()]))
    return torch.cat(parts, dim=1)
