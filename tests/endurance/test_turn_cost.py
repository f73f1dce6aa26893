"""A turn's work must not grow with its conversation. The work is counted, as the lines of Python that run."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import harness
from harness.prompts.templates import jinja
from tests.driving import write_prompts
from tests.internals import recorder
from tests.templates.test_long_histories import LOCAL

SINK = {"cache": "sink", "cache.budget": 32, "sampling.max_new_tokens": 1}
COUNTED_TURNS = 4


@pytest.fixture
def lengths(soak):
    return (200, 2000) if soak else (20, 200)


@pytest.fixture
def work(monkeypatch):
    """`work.start()` counts lines until `work.stop()`, which gives their number."""
    lines = 0
    earlier = sys.gettrace()

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    def stop():
        nonlocal lines
        sys.settrace(earlier)
        counted, lines = lines, 0
        return counted

    @contextmanager
    def unlimited(messages):  # the limit's own tracer would hide a template's lines
        yield

    monkeypatch.setattr(jinja, "limited_steps", unlimited)
    yield SimpleNamespace(start=lambda: sys.settrace(count), stop=stop)
    sys.settrace(earlier)


def test_in_a_run(run, tmp_path, monkeypatch, work, lengths, record_property):
    append, counts = recorder.append_turn, []

    def counting(path, turn):
        append(path, turn)
        if turn.turn + 1 + COUNTED_TURNS in lengths:
            work.start()
        elif turn.turn + 1 in lengths:
            counts.append(work.stop())

    monkeypatch.setattr(recorder, "append_turn", counting)
    prompts = write_prompts(tmp_path / "talk.jsonl", ["Go on."] * (lengths[1] + 1))  # the last turn does more
    run(f"prompts.path={prompts}", *(f"{key}={value}" for key, value in SINK.items()))
    record_property("lines", dict(zip(lengths, counts, strict=True)))
    assert 0 < counts[1] < 1.1 * counts[0]


@pytest.mark.parametrize("template", ["tokenizer", "vicuna", "jinja"])
def test_in_a_chat(tiny_folder, tmp_path, work, lengths, template):
    settings = {"model.name": tiny_folder, "model.device": "cpu", "template": template, **SINK}
    if template == "jinja":
        settings["template.path"] = tmp_path / "like_qwen3.jinja"
        settings["template.path"].write_text(LOCAL["finds the last question"])
    session, counts = harness.ChatModel(settings).session(), []
    for turn in range(1, lengths[1] + 1):
        session.chat("Go on.")
        if turn + COUNTED_TURNS in lengths:
            work.start()
        elif turn in lengths:
            counts.append(work.stop())
    assert 0 < counts[1] < 1.1 * counts[0]
