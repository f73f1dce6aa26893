"""The harness with its defaults, timed from outside. Each timing is in seconds."""

import tempfile
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

import harness
from benchmarks.conversations import Conversations
from harness.cache import UNBOUNDED, Full, Sink, Strategy
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation, Limit, Scoring
from harness.engine.loaded_model import LoadedModel
from harness.engine.loop import Engine, Finished
from harness.engine.models.checkpoint import Checkpoint, open_checkpoint
from harness.engine.sampling import Sampler
from harness.records import PromptSpan
from harness.settings import ModelSettings, SamplingSettings
from harness.settings.run import RunnerSettings


@cache
def _chat(name: str, template: str, budget: int | None) -> harness.ChatModel:
    sink = {"cache": "sink", "cache.budget": budget} if budget else {}
    model = harness.ChatModel({"model.name": name, "model.device": "cpu", "template": template, **sink})
    model.chat("Hello", max_new_tokens=4)
    return model


def _per_token(session: harness.Session, text: str, tokens: int) -> float:
    times = [time.perf_counter() for _ in session.stream_chat(text, min_new_tokens=tokens, max_new_tokens=tokens)]
    assert len(times) == tokens, "each token should give a piece of text"
    return (times[-1] - times[0]) / (tokens - 1)


def decode(name: str, text: str, tokens: int) -> float:
    """Times each token after the first."""
    return _per_token(_chat(name, "raw", None).session(), text, tokens)


@cache
def _after(name: str, budget: int, text: str) -> harness.Session:
    session = _chat(name, "raw", budget).session()
    session.chat(text, max_new_tokens=1)
    return session


def decode_after(name: str, budget: int, text: str, tokens: int) -> float:
    """Each call goes on with the stream that began with `text`."""
    return _per_token(_after(name, budget, text), "\nTell a story.", tokens)


def converse(name: str, turns: Sequence[str], tokens: int, budget: int) -> float:
    session = _chat(name, "auto", budget).session()
    started = time.perf_counter()
    for turn in turns:
        assert session.chat(turn, min_new_tokens=tokens, max_new_tokens=tokens)[1][1] == tokens
    return time.perf_counter() - started


@cache
def _checkpoint(name: str) -> Checkpoint:
    return open_checkpoint(ModelSettings(name=name, device="cpu"))


@cache
def _model(name: str) -> LoadedModel:
    return LoadedModel(_checkpoint(name))


def score(name: str, ids: Sequence[int], budget: int, sinks: int) -> float:
    """Times what task=score does once the model has loaded."""
    model = _model(name)
    strategy = Sink(budget=budget, sinks=sinks)
    backend = model.backend(strategy)
    engine = model.engine(strategy, RunnerSettings().chunk_size)
    started = time.perf_counter()
    engine.submit(Scoring(backend.new_cache(strategy.retention()), ids, "eos"))
    (finished,) = (event for event in engine.events() if isinstance(event, Finished))
    assert len(finished.tokens) == len(ids) - 1
    return time.perf_counter() - started


@cache
def _conversations(name: str, strategy: Strategy, rows: int, ids: tuple[int, ...]) -> Conversations:
    """Starts each row a token shorter than the last, so that their pages and groups fill at different steps."""
    return _begin(name, strategy, [ids[row:] for row in range(rows)])


def _begin(name: str, strategy: Strategy, prompts: Sequence[Sequence[int]]) -> Conversations:
    model = _model(name)
    caches = [model.backend(strategy).new_cache(strategy.retention()) for _ in prompts]
    engine = model.engine(strategy, RunnerSettings().chunk_size)
    return Conversations(engine, _checkpoint(name).tokenizer, caches, prompts)


def step(name: str, strategy: Strategy, rows: int, ids: Sequence[int], tokens: int) -> float:
    """Times the mean decode step of one more turn in conversations that began with `ids`."""
    return _conversations(name, strategy, rows, tuple(ids)).turn(tokens).step_s


def steps(name: str, strategy: Strategy, rows: int, ids: Sequence[int], tokens: int) -> Sequence[float]:
    """Times each decode step of such a turn."""
    return _conversations(name, strategy, rows, tuple(ids)).turn(tokens).steps_s


@cache
def _staggered(name: str, strategy: Strategy, rows: int, ids: tuple[int, ...], interval: int) -> Engine:
    """Endless answers to one prompt that began at even distances in an interval, and so compress at different steps."""
    model = _model(name)
    engine = model.engine(strategy, RunnerSettings().chunk_size, metered=False)
    prefill = model.backend(strategy).new_cache(strategy.retention())
    prefill.prompts = [PromptSpan(0, len(ids))]
    engine.catch_up(prefill, ids[:-1])
    for row in range(rows):
        store = prefill.fork()
        with torch.inference_mode():
            type(store).unshare([store], coming_tokens=1)
        sampler = Sampler(SamplingSettings(temperature=1.0), (), (), random_stream(0, "", 0, row))
        text = ResponseText(_checkpoint(name).tokenizer, ())
        engine.submit(Generation(store, ids, sampler, text, frozenset(), Limit(UNBOUNDED, "length")))
        for _ in range(interval // rows):
            engine.step()
    return engine


def steps_in_turn(
    name: str, strategies: Sequence[Strategy], rows: int, ids: Sequence[int], interval: int
) -> list[float]:
    """Times each cache's mean step over one interval. They take their steps in turn, so that a drift falls on all."""
    engines = [_staggered(name, strategy, rows, tuple(ids), interval) for strategy in strategies]
    totals = [0.0] * len(engines)
    for _ in range(interval):
        for number, engine in enumerate(engines):
            started = time.perf_counter()
            engine.step()
            totals[number] += time.perf_counter() - started
    return [total / interval for total in totals]


def allocated(name: str, strategy: Strategy, rows: int, ids: Sequence[int]) -> float:
    """Gives the bytes that the caches of those conversations occupy."""
    return _conversations(name, strategy, rows, tuple(ids)).allocated_bytes


def sweep(scratch: Path, *overrides: str) -> float:
    """Times a sweep from its settings to its tables."""
    started = time.perf_counter()
    results = harness.run([*overrides, f"out={tempfile.mkdtemp(dir=scratch)}"])
    assert (results.summary["status"] == "done").all()
    return time.perf_counter() - started


def batch_step(name: str, rows: int, ids: Sequence[int], tokens: int) -> float:
    """Times the mean decode step of new conversations under the full cache."""
    return _begin(name, Full(), [ids] * rows).turn(tokens).step_s


def prefill(name: str, ids: Sequence[int]) -> float:
    """Times a prompt up to its first token."""
    return _begin(name, Full(), [ids]).turn(1).first_token_s


@cache
def _as_large_as_weights(name: str) -> torch.Tensor:
    return torch.ones(_model(name).weights_bytes // 4)


def read_weights(name: str, times: int) -> float:
    """Times a sum over as many bytes as a step must read. That is about what the memory allows."""
    block = _as_large_as_weights(name)
    started = time.perf_counter()
    for _ in range(times):
        block.sum()
    return (time.perf_counter() - started) / times
