"""LongRoPE, which rotates every token by other frequencies once a text is longer than its switch.

The keys of the two sides do not mix, so each side has a back end of its own, and a cache that crosses is fed again.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from harness.cache import Retention
from harness.cache.kv_cache import Cache, Switch
from harness.engine.backends.base import Backend, Feed
from harness.errors import InputError

_FED_AT_ONCE = 256


class LongFrequencies:
    """Makes a model rotate as for a long text. By itself it goes by the highest position of each pass."""

    def __init__(self, model: PreTrainedModel, switch: int) -> None:
        self.switch = switch
        self.modules = list(filter(_is_longrope, model.modules()))

    @contextmanager
    def forced(self) -> Iterator[None]:
        """Shows the rotary modules one more position, past the switch, and drops its angles."""
        if not self.modules:
            raise InputError(
                f"The model changes its rotary frequencies past {self.switch} tokens, in code of its own that the "
                "harness cannot follow. Drop model.trust_remote_code, or keep within that length."
            )
        with ExitStack() as hooks:
            for module in self.modules:
                hooks.enter_context(module.register_forward_pre_hook(self._add_position, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(_drop_position))
            yield

    def _add_position(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        padded = partial(nn.functional.pad, pad=(0, 1), value=self.switch)
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": padded(kwargs["position_ids"])}
        return (args[0], padded(args[1]), *args[2:]), kwargs


class LongRopeBackend(Backend):
    def __init__(self, short: Backend, long: Backend, frequencies: LongFrequencies) -> None:
        self.short = short
        self.long = long
        self.frequencies = frequencies
        self.name = short.name
        self.kernel = short.kernel

    @property
    def parts(self) -> Sequence[Backend]:
        return (self.short,) if self.long is self.short else (self.short, self.long)

    def reserving(self, retention: Retention, rows: int, tokens: int) -> AbstractContextManager[None]:
        """Room on one side would be of no use to a cache that crosses to the other."""
        can_cross = min(tokens, retention.last_position + 1) > self.frequencies.switch
        return nullcontext() if can_cross else self.short.reserving(retention, rows, tokens)

    def refusal(self, retention: Retention) -> str | None:
        return self.short.refusal(retention) or self.long.refusal(retention)

    def new_cache(self, retention: Retention, is_long: bool = False) -> Cache:
        cache = (self.long if is_long else self.short).new_cache(retention)
        # A cache that renumbers within the switch never shows the model a long text.
        if retention.last_position >= self.frequencies.switch:
            cache.switch = Switch(self.frequencies.switch, is_long, partial(self.new_cache, retention, not is_long))
        return cache

    def forward(self, feeds: Sequence[Feed]) -> list[Tensor]:
        parts = [_by_side(feed) for feed in feeds]
        logits: list[list[Tensor]] = [[] for _ in feeds]
        for is_long in (False, True):
            rows = [row for row, by_side in enumerate(parts) if is_long in by_side]
            if rows:
                fed = self._forward([parts[row][is_long] for row in rows], is_long)
                for row, piece in zip(rows, fed, strict=True):
                    logits[row].append(piece)
        return [pieces[0] if len(pieces) == 1 else torch.cat(pieces) for pieces in logits]

    def _forward(self, feeds: Sequence[Feed], is_long: bool) -> list[Tensor]:
        backend = self.long if is_long else self.short
        with self.frequencies.forced() if is_long else ExitStack():
            for feed in feeds:
                cache = feed.cache
                length = cache.length
                cache.go_to_side(is_long)
                while cache.length < length:
                    # Tokens that may yet be taken back go singly, since a cache rewinds only to where a step began.
                    stop = min(cache.length + _FED_AT_ONCE, length, max(cache.rewindable_from, cache.length + 1))
                    backend.forward([Feed(cache, feed.stream, stop, 0)])
            return backend.forward(feeds)


def _is_longrope(module: nn.Module) -> bool:
    kind = getattr(module, "rope_type", None)
    return "longrope" in (kind.values() if isinstance(kind, dict) else [kind])


def _drop_position(module: nn.Module, args: Any, cos_and_sin: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(table[..., :-1, :] for table in cos_and_sin)


def _by_side(feed: Feed) -> dict[bool, Feed]:
    """Splits a feed by whether its parts are long. It has two where it wants logits from both sides."""
    switch = feed.cache.switch
    if switch is None or max(feed.text_length, feed.stop) <= switch.length:
        return {False: feed}
    long_logits = feed.stop - switch.length
    if feed.text_length > switch.length or feed.num_logits <= long_logits:
        return {True: feed}
    short = replace(feed, stop=switch.length, num_logits=feed.num_logits - long_logits)
    return {False: short, True: replace(feed, num_logits=long_logits)}
