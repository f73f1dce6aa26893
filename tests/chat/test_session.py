import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import harness
from harness import InputError, RunError
from harness.cache import Sink
from tests.driving import backend_for, chat_ids, journal, logits_under, write_prompts
from tests.internals import PackedBackend
from tests.models import byte_tokenizer, save, tiny_model

TURNS = ["Hello", "Why is the sky blue?", "And the sea?"]


@pytest.fixture(scope="module")
def sink_chat(tiny_folder):
    settings = {"cache": "sink", "cache.budget": 16, "sampling.max_new_tokens": 12}
    return harness.ChatModel({"model.name": tiny_folder, "model.device": "cpu"} | settings)


@pytest.fixture
def contexts(monkeypatch):
    """The stream that each answer began from."""
    seen, forward = [], PackedBackend.forward

    def watching(self, feeds):
        seen.append(list(feeds[0].stream))
        return forward(self, feeds)

    monkeypatch.setattr(PackedBackend, "forward", watching)
    return seen


def assert_goes_on_soundly(session, contexts):
    """The next answer is the one that a fresh cache gives for the same stream. Returns that stream as text."""
    contexts.clear()
    session.chat("Go on.", stop=[])
    context, response = contexts[0], session.last.response_ids
    logits = logits_under(backend_for(tiny_model()), Sink(budget=16), context + response[:-1], 256)
    assert logits[-len(response) :].argmax(-1).tolist() == response
    return byte_tokenizer().decode(context)


@pytest.mark.parametrize("options", [{"temperature": 0.9, "stop": "e"}, {"num_beams": 2}], ids=str)
def test_a_session_equals_the_run_of_its_turns(sink_chat, run, tmp_path, options):
    prompts = write_prompts(tmp_path / "p.jsonl", {"question_id": "message", "turns": TURNS})
    overrides = ["cache=sink", "cache.budget=16", "sampling.max_new_tokens=12", "runner.batch_size=1"]
    turns = journal(run(f"prompts.path={prompts}", *overrides, *(f"sampling.{k}={v}" for k, v in options.items())))
    session = sink_chat.session()
    for query, turn in zip(TURNS, turns, strict=True):
        if turn["finish_reason"] == "length":
            turn["response"] = turn["response"].rstrip("\ufffd")
        assert session.chat(query, **options) == (turn["response"], (len(turn["context"]), len(turn["response_ids"])))
        assert session.last.measures.cache_bytes == turn["measures"]["cache_bytes"]
    assert session.history == [(turn["prompt"], turn["response"]) for turn in turns]


def test_a_turn_feeds_only_what_it_adds(sink_chat, steps):
    session = sink_chat.session()
    for query in TURNS:
        _, (prompt_tokens, response_tokens) = session.chat(query)
    assert sum(steps) == prompt_tokens + response_tokens - 1


@pytest.mark.parametrize("options", [{}, {"stop": ["e!", " ?"]}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("count", [1, 3])
def test_leaving_the_loop_keeps_what_was_yielded(sink_chat, contexts, options, count):
    session = sink_chat.session()
    session.chat("Hello")
    text = "".join(
        itertools.islice(session.stream_chat("More", max_new_tokens=60, min_new_tokens=60, **options), count)
    )
    assert (session.history[1], session.last.finish_reason) == (("More", text), "interrupted")
    assert f"assistant\n{text}<|end|>\n<|start|>user\nGo on." in assert_goes_on_soundly(session, contexts)


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_turn_that_fails_leaves_the_conversation_as_it_was(sink_chat, contexts, monkeypatch, error):
    session, forward = sink_chat.session(), PackedBackend.forward
    session.chat("Hello")
    pieces = session.stream_chat("Lost words", system="A lost rule.")
    next(pieces)

    def failing(self, feeds):
        forward(self, feeds)
        raise error

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(PackedBackend, "forward", failing)
        next(pieces)
    assert (len(session.history), "ost" in assert_goes_on_soundly(session, contexts)) == (1, False)


def test_logits_that_leave_no_token_raise(tmp_path):
    model = tiny_model()
    model.lm_head.weight.data.fill_(torch.nan)
    session = harness.ChatModel({"model.name": save(tmp_path, model)}).session()
    with pytest.raises(RunError, match="no token to choose"):
        session.chat("Hello")
    assert not session.history


def test_a_later_call_cuts_this_thread_s_open_stream_and_tells_its_reader(sink_chat, contexts):
    session = sink_chat.session()
    pieces = session.stream_chat("Hello")
    first = next(pieces)
    assert_goes_on_soundly(session, contexts)
    assert session.history[0] == ("Hello", first)
    with pytest.raises(RunError, match="cut short"):
        next(pieces)


def test_another_thread_s_call_lets_an_open_stream_finish(sink_chat):
    alone, session = sink_chat.session(), sink_chat.session()
    expected = [alone.chat(query)[0] for query in TURNS[:2]]
    pieces = session.stream_chat(TURNS[0])
    first = next(pieces)
    with ThreadPoolExecutor(1) as pool:
        first += pool.submit(next, pieces).result()  # the next thread may get this one's number
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(session.chat, TURNS[1]).result(timeout=60)[0]
    assert [first + "".join(pieces), second] == expected


def test_threads_that_share_a_session_make_one_conversation(sink_chat):
    session, alone = sink_chat.session(), sink_chat.session()
    with ThreadPoolExecutor(4) as pool:
        responses = dict(pool.map(lambda query: (query, "".join(session.stream_chat(query))), map(str, range(8))))
    assert dict(session.history) == responses
    assert [(query, alone.chat(query)[0]) for query, _ in session.history] == session.history


def test_stop_ends_an_answer_and_before_its_first_token_drops_the_turn(sink_chat, contexts, monkeypatch):
    session, forward = sink_chat.session(), PackedBackend.forward
    pieces = session.stream_chat("Hello")
    first = next(pieces)
    session.stop()
    assert (list(pieces), session.history) == ([], [("Hello", first)])
    unread = session.stream_chat("Never read")
    session.stop()
    assert (list(unread), len(session.history)) == ([], 1)
    with monkeypatch.context() as patch:
        patch.setattr(PackedBackend, "forward", lambda *arguments: session.stop() or forward(*arguments))
        assert session.chat("long " * 400)[0] == ""
    assert "long" not in assert_goes_on_soundly(session, contexts)


def test_a_new_system_prompt_holds_from_its_turn_on_and_outlives_a_reset(sink_chat, contexts):
    session = sink_chat.session(system="First.")
    session.chat("Hello")
    session.chat("More", system="Second.")
    assert assert_goes_on_soundly(session, contexts).startswith(
        "<s><|start|>system\nSecond.<|end|>\n<|start|>user\nHello"
    )
    session.reset()
    assert session.chat("Hi")[1][0] == len(chat_ids(byte_tokenizer(), "Hi", system="Second."))


def test_settings_change_in_mid_conversation(tiny_chat, contexts):
    session = tiny_chat.session(system="Be brief.")
    session.chat("Hello")
    session.configure(["sampling.max_new_tokens=5"])
    prompt_tokens, response_tokens = session.chat("More")[1]
    assert (response_tokens, session.last.measures.prefill_tokens < prompt_tokens / 2) == (5, True)
    session.configure(["cache=sink", "cache.budget=16"])
    assert "Be brief." in assert_goes_on_soundly(session, contexts)
    session.configure(["template=user_assistant"])
    assert assert_goes_on_soundly(session, contexts).startswith("<s>Be brief.\n\nUSER: Hello")
    before = session.settings
    for overrides in (["cache.sinks=16"], ["model.dtype=bfloat16"], ["seed=1,2"], ["template=raw"], ["out=x"]):
        with pytest.raises(InputError):
            session.configure(overrides)
    assert (session.settings, tiny_chat.settings.cache.name) == (before, "full")


def test_a_new_option_drops_what_the_last_one_brought_and_keeps_what_was_typed(tmp_path):
    model = tiny_model()
    model.generation_config.repetition_penalty = 1.3
    settings = {"sampling": "checkpoint", "cache": "sink", "cache.budget": np.int64(64), "sampling.temperature": 0.5}
    session = harness.ChatModel({"model.name": save(tmp_path, model)} | settings).session()
    assert session.settings.sampling.repetition_penalty == 1.3
    session.configure(["sampling=greedy", "cache=full"])
    session.configure(["cache=sink"])
    sampling = session.settings.sampling
    assert (sampling.repetition_penalty, sampling.temperature, session.settings.cache.budget) == (1, 0, 64)


def test_a_short_answer_does_not_wait_for_a_long_one(sink_chat):
    long = sink_chat.session()
    pieces = long.stream_chat("Hello", max_new_tokens=10**6, min_new_tokens=10**6)
    with ThreadPoolExecutor(1) as pool:
        next(pieces)
        reading = pool.submit(list, pieces)
        assert sink_chat.chat("Hi", max_new_tokens=2)[1][1] == 2
        long.stop()
        reading.result()
    assert len(long.last.response_ids) < 500


def test_a_conversation_past_the_context_is_refused_and_can_go_on_another_way(tmp_path, capsys):
    """Pitfall: input longer than the context."""
    session = harness.ChatModel({"model.name": save(tmp_path, tiny_model(max_position_embeddings=64))}).session()
    assert sum(session.chat("Hello", min_new_tokens=100)[1]) == 64
    assert (session.last.finish_reason, "ends at the model's context" in capsys.readouterr().err) == ("overflow", True)
    with pytest.raises(InputError, match=r"no room.*on_overflow=truncate"):
        session.chat("More")
    session.configure(["runner.on_overflow=truncate"])
    assert session.chat("More", max_new_tokens=4)[1] == (len(chat_ids(byte_tokenizer(), "More")), 4)
    assert "no longer sees 1 more" in capsys.readouterr().err
    session.chat("Yet more", max_new_tokens=30)
    assert (session.last.dropped_turns, "no longer sees 1 more" in capsys.readouterr().err) == (2, True)


def test_a_message_that_loses_its_middle_is_warned_of(tiny_chat, capsys):
    session = tiny_chat.session()
    session.configure(["runner.on_overflow=cut_middle", "runner.cut_to=64"])
    session.chat("Hello")
    assert "cut_middle" not in capsys.readouterr().err
    session.reset()
    assert session.chat("word " * 200)[1][0] <= 64
    assert "tokens out of the middle of the message" in capsys.readouterr().err


def test_a_session_holds_one_cache_and_frees_it_with_no_collection(sink_chat, monkeypatch):
    caches, new_cache = weakref.WeakSet(), PackedBackend.new_cache

    def watched(self, retention):
        caches.add(cache := new_cache(self, retention))
        return cache

    monkeypatch.setattr(PackedBackend, "new_cache", watched)
    gc.disable()
    try:
        session = sink_chat.session()
        for query in TURNS:
            session.chat(query)
            sink_chat.chat(query)
            next(sink_chat.stream_chat(query))
        assert len(caches) == 1
        session.reset()
        assert not caches
    finally:
        gc.enable()
