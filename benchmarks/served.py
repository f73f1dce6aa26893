"""A whole run against a mock server on loopback, with many requests at once and with one."""

import itertools
import json
import time
from collections.abc import Iterator
from functools import partial

import harness
from benchmarks.contest import Result, interleaved
from benchmarks.setting import Setting
from tests.server.mock import Answer, MockServer

_AT_ONCE = 16
_REQUESTS = 160
_REPLY = Answer("A reply of ten words, which comes after a wait.", delay_s=0.1)


def requests_at_once(setting: Setting) -> Iterator[Result]:
    """Times `harness.run` from its settings to its tables. The mock server shares its process."""
    prompts = setting.scratch / "served.jsonl"
    turns = itertools.islice(itertools.cycle(setting.turns), _REQUESTS)
    prompts.write_text("".join(json.dumps({"turns": [turn]}) + "\n" for turn in turns))
    numbers = itertools.count()

    def seconds(url: str, at_once: int) -> float:
        settings = {"model": "server", "model.url": url, "model.name": "mock", "prompts.path": str(prompts)}
        runner = {"runner.batch_size": at_once, "runner.report": False}
        began = time.perf_counter()
        results = harness.run({**settings, **runner, "out": str(setting.scratch / f"served{next(numbers)}")})
        passed = time.perf_counter() - began
        assert len(results.turns) == _REQUESTS
        return passed

    with MockServer(lambda request: _REPLY) as server:
        seconds(server.url, _AT_ONCE)  # the first run pays for the imports
        contenders = {str(at_once): partial(seconds, server.url, at_once) for at_once in (_AT_ONCE, 1)}
        times = interleaved(contenders, setting.rounds)
    work = f"{_REQUESTS} replies of {_REPLY.delay_s * 1000:g} ms, {_AT_ONCE} requests at once"
    yield Result(work, "One request at a time", "s", times[str(_AT_ONCE)], times["1"], "10")
