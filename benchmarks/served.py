"""A run against a mock server on loopback, with many requests at once and with one."""

import itertools
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import harness
from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import Setting
from tests.server.mock import Answer, MockServer

_AT_ONCE = 16
_REQUESTS = 160  # as many as MT-Bench has turns
_REPLY = Answer("A reply of ten words, which comes after a wait.", delay_s=0.1)


def serve() -> str:
    """Starts the server, which ends with its process, and gives its address."""
    return MockServer(lambda request: _REPLY).__enter__().url


def requests_at_once(setting: Setting) -> Iterator[Result]:
    prompts = setting.scratch / "served.jsonl"
    turns = itertools.islice(itertools.cycle(setting.turns), _REQUESTS)
    records = ({"question_id": number, "turns": [turn]} for number, turn in enumerate(turns))
    prompts.write_text("".join(json.dumps(record) + "\n" for record in records))
    numbers = itertools.count()
    call_s = defaultdict(list)

    def requests_s(url: str, at_once: int) -> float:
        settings = {"model": "server", "model.url": url, "model.name": "mock", "prompts.path": str(prompts)}
        runner = {"runner.batch_size": at_once, "runner.report": False}
        began = time.perf_counter()
        results = harness.run({**settings, **runner, "out": str(setting.scratch / f"served{next(numbers)}")})
        call_s[at_once].append(time.perf_counter() - began)
        assert len(results.turns) == _REQUESTS
        return float(results.runs[0].step_seconds or 0)

    with Worker("served") as server:
        url = server.call("serve")
        requests_s(url, _AT_ONCE)  # the first run pays for the imports
        call_s.clear()
        contenders = {str(at_once): partial(requests_s, url, at_once) for at_once in (_AT_ONCE, 1)}
        times = interleaved(contenders, setting.rounds)
    work = f"{_REQUESTS} replies of {_REPLY.delay_s * 1000:g} ms, {_AT_ONCE} requests at once"
    peer = "One request at a time"
    yield Result(work, peer, "s", times[str(_AT_ONCE)], times["1"], "10")
    yield Result("The same, from the settings to the tables", peer, "s", call_s[_AT_ONCE], call_s[1])
