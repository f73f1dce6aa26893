"""The engine's clock and memory meter, without timing anything real."""

import itertools
import sys

import pytest
import torch

from tests.internals import MemoryMeter, recorder

SHORT = ("sampling.max_new_tokens=5", "sampling.min_new_tokens=5", "prompts.limit=2")


@pytest.fixture
def slow_start(clock, monkeypatch):
    """A forward pass takes a second, the first three a hundred; writing a turn takes a thousand."""
    passes = itertools.count(1)
    # Three passes check the model at load; the next three are the first in the engine.
    clock.cost = lambda feeds: 100 if next(passes) <= 6 else 1
    append = recorder.append_turn

    def slow_append(run, record):
        clock.now += 1000
        append(run, record)

    monkeypatch.setattr(recorder, "append_turn", slow_append)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_times_leave_out_warm_up_queueing_and_writing(slow_start, run, batch_size):
    results = run(*SHORT, f"runner.batch_size={batch_size}")
    columns = ["ttft_s", "latency_s", "decode_tokens_per_s", "batch_size"]
    assert results.turns[columns].to_numpy().tolist() == [[1, 5, 1, batch_size]] * 4
    assert results.summary[["ttft_s_p95", "latency_s_p50", "decode_tokens_per_s"]].iloc[0].tolist() == [1, 5, 1]


def test_the_first_token_waits_for_every_chunk_of_the_prompt(slow_start, run):
    results = run(*SHORT, "runner.chunk_size=8")
    assert results.turns["ttft_s"].tolist() == (-(-results.turns["prefill_tokens"] // 8)).tolist()
    assert results.tokens["step_s"].sum() == results.turns["latency_s"].sum()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process reset its peak")
def test_the_meter_sees_a_passing_peak_once():
    meter = MemoryMeter(torch.device("cpu"))
    before = meter.take_peak()
    torch.ones(50_000_000)
    assert meter.take_peak() - before == pytest.approx(200e6, rel=0.1)
    assert meter.take_peak() - before < 20e6
