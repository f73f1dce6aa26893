import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import InputError
from tests.driving import answer_of, chat_ids, stock_greedy
from tests.internals import PackedBackend
from tests.models import END, EOS, byte_tokenizer, save, sentencepiece_tokenizer, tiny_model

QUERIES = st.lists(st.sampled_from(["Hello", " the", "\n", "😀", "漢字", "é", " "]), min_size=1, max_size=6).map(
    "".join
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "temperature": st.sampled_from([0, 1.5]),
        "seed": st.integers(0, 9),
        "num_beams": st.integers(1, 3),
        "stop": st.lists(st.sampled_from(["e", " t", "in", "he ", "\n", "a b"]), max_size=3),
    },
)


@pytest.fixture(scope="module")
def sampling_chat(tiny_folder):
    sampling = {"temperature": 1.0, "top_k": 1, "max_new_tokens": 12, "stop": ["e"]}
    return harness.ChatModel({"model.name": tiny_folder, "model.device": "cpu", "sampling": sampling})


@pytest.fixture(scope="module")
def sentencepiece_chat(tmp_path_factory):
    tokenizer = sentencepiece_tokenizer()
    folder = save(tmp_path_factory.mktemp("spm"), tiny_model(vocab_size=len(tokenizer)), tokenizer)
    return harness.ChatModel([f"model.name={folder}", "template=vicuna", "sampling.max_new_tokens=12"])


def test_history_system_and_input_reach_the_model_as_the_tokenizer_lays_them_out(tiny_chat):
    tokenizer = byte_tokenizer()
    ids = chat_ids(tokenizer, "Hi", "Yes?", "Sum up.\n\nA text.", system="Be brief.")
    expected = stock_greedy(tiny_model(), ids, 12, eos_token_id=[EOS, END])
    reply = tiny_chat.chat("Sum up.", history=[("Hi", "Yes?")], system="Be brief.", input="A text.")
    assert reply == (tokenizer.decode(expected, skip_special_tokens=True), (len(ids), len(expected)))
    assert tiny_chat.chat("Hi")[1][0] == len(chat_ids(tokenizer, "Hi"))


def test_a_call_s_system_prompt_replaces_the_configured_one(tiny_folder):
    text = "Déjà, ${x} ???"
    model = harness.ChatModel({"model.name": tiny_folder, "template.system": text, "sampling.max_new_tokens": 1})
    for given_system, seen in ((None, text), ("Other.", "Other."), ("", "")):
        assert model.chat("Hi", system=given_system)[1][0] == len(chat_ids(byte_tokenizer(), "Hi", system=seen))


def test_a_chat_equals_the_run_of_its_message(tiny_chat, run):
    turns = run("prompts.message=Hello", "sampling.temperature=0.9", "seed=3", "sampling.max_new_tokens=12").turns
    assert answer_of(tiny_chat, "Hello", temperature=0.9, seed=3).response_ids == list(turns["response_ids"].item())


@given(st.booleans(), QUERIES, OPTIONS)
def test_the_pieces_join_to_the_response(tiny_chat, sentencepiece_chat, byte_level, query, options):
    model = tiny_chat if byte_level else sentencepiece_chat
    pieces, (response, _) = list(model.stream_chat(query, **options)), model.chat(query, **options)
    assert ("".join(pieces), all(pieces)) == (response, True)
    assert not any(stop in response for stop in options.get("stop", ()))


def test_zero_and_false_are_values(sampling_chat, tiny_chat):
    """Pitfall: a setting is not applied."""

    def tokens(model=sampling_chat, **options):
        return answer_of(model, "Hello", stop=[], **options).response_ids

    greedy, sampled = tokens(tiny_chat), tokens(top_k=0)
    assert tokens() == tokens(top_k=None) == greedy != sampled
    assert tokens(top_k=0, temperature=0) == tokens(top_k=0, do_sample=False) == greedy
    assert tokens(tiny_chat, do_sample=True) == tokens(top_k=np.int64(0), do_sample=True, seed=0) == sampled
    assert tokens(tiny_chat, do_sample=True, temperature=0) == greedy
    assert tokens(top_k=0, seed=1) != sampled
    assert tokens(top_k=0, top_p=1e-9) == tokens(top_k=0, min_p=1) == greedy
    assert "e" not in sampling_chat.chat("Hello")[0]
    assert "e" in sampling_chat.chat("Hello", stop=[])[0]


def test_a_call_s_length_limit_replaces_either_configured_one(tiny_chat, tiny_folder):
    prompt_tokens = len(chat_ids(byte_tokenizer(), "Hello"))
    by_length = harness.ChatModel({"model.name": tiny_folder, "sampling.max_length": prompt_tokens + 2})
    assert by_length.chat("Hello")[1] == (prompt_tokens, 2)
    assert by_length.chat("Hello", max_new_tokens=15, min_new_tokens=15)[1][1] == 15
    assert tiny_chat.chat("Hello", max_length=prompt_tokens + 15, min_new_tokens=15)[1][1] == 15
    assert tiny_chat.chat("Hello", max_length=prompt_tokens + 5, max_new_tokens=3)[1][1] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"temperature": -1}, "at least 0"),
        ({"temperature": -1, "do_sample": False}, "at least 0"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"top_k": True}, "whole number"),
        ({"do_sample": "no"}, "true or false"),
        ({"seed": -1}, "seed=-1"),
        ({"stop": ""}, "not empty"),
        ({"history": ["ab"]}, "pairs"),
        ({"history": [("Hi", None)]}, "A response in history must be text"),
        ({"system": 1}, "system must be text"),
        ({"input": "\ud800"}, "half of a character"),
    ],
    ids=str,
)
def test_bad_arguments_are_refused_before_anything_is_read(tiny_chat, arguments, message):
    for method in (tiny_chat.chat, tiny_chat.stream_chat):
        with pytest.raises(InputError, match=message):
            method("Hello", **arguments)


def test_an_unknown_keyword_is_a_type_error_too(tiny_chat):
    with pytest.raises(TypeError):
        tiny_chat.session().chat("Hello", history=[])


def test_settings_that_change_nothing_are_reported(tiny_folder, capsys):
    model = harness.ChatModel({"model.name": tiny_folder, "sampling.min_p": 0.1, "sampling.max_new_tokens": 1})
    assert "sampling.min_p cannot change" in capsys.readouterr().err
    model.chat("Hi", top_k=0, top_p=1.0)
    assert not capsys.readouterr().err
    model.chat("Hi", top_p=0.5, do_sample=False, temperature=0.7)
    notes = capsys.readouterr().err
    assert ("sampling.top_p cannot change" in notes, "whatever the temperature" in notes) == (True, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cache.budgt": 8}, "Did you mean cache.budget"),
        ({"cache.budget": 8}, "belongs to cache=.*h2o, "),
        ({"cache": "snk"}, "Did you mean sink"),
        ({"prompts.limit": 1}, "does not apply to chat"),
        ({"sampling": {"samples": 2}}, "does not apply to chat"),
        ({"experiment": "sink_vs_full"}, "make a sweep"),
        (["cache=full,sink"], "make a sweep"),
        (["hydra/launcher=joblib"], "launches nothing"),
        ("gpt2", "must be a mapping"),
    ],
    ids=str,
)
def test_settings_that_cannot_apply_are_refused(settings, message, loads):
    with pytest.raises(InputError, match=message):
        harness.ChatModel(settings)
    assert not loads


def test_a_saved_config_or_an_experiment_brings_the_settings_that_apply(run, tiny_folder):
    saved = run("task=score", "prompts.limit=1", "cache=window", "cache.budget=9")
    model = harness.ChatModel({"seed": 0}, config=next(saved.path.glob("runs/*/config.yaml")))
    assert (model.settings.cache.budget, model.chat("Hi", max_new_tokens=2)[1][1]) == (9, 2)
    preset = harness.ChatModel({"experiment": "streaming_chat", "model.name": tiny_folder}).settings
    assert (preset.cache.sinks, preset.template.kind) == (2, "user_assistant")


def test_a_stream_works_only_while_it_is_read(tiny_chat, steps):
    pieces = tiny_chat.stream_chat("Hello", max_new_tokens=200, min_new_tokens=200)
    assert not steps
    next(pieces)
    taken = len(steps)
    pieces.close()
    assert len(steps) == taken < 10


def test_an_error_reaches_the_reader_at_once(tiny_chat, monkeypatch):
    """Pitfall: sweep grammar and failures."""
    pieces = tiny_chat.stream_chat("Hello")
    next(pieces)
    monkeypatch.setattr(PackedBackend, "forward", lambda *arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(pieces)


def test_threads_get_the_answers_that_they_would_get_alone(tiny_chat):
    def ask(number):
        options = {"temperature": 1.0, "seed": number, "system": f"Rule {number}.", "num_beams": 1 + number % 2}
        if number % 3:
            return tiny_chat.chat(f"Question {number}", **options)[0]
        return "".join(tiny_chat.stream_chat(f"Question {number}", **options))

    expected, interval = [ask(number) for number in range(16)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(ask, range(16))) == expected
    finally:
        sys.setswitchinterval(interval)
    assert len(set(expected)) == 16
