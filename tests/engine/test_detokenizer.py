"""Turning tokens into text as they come, and stop strings."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.engine.detokenizer import ReasoningFormat, ResponseText
from tests.models import START, VOCABULARY, byte_tokenizer, sentencepiece_tokenizer

TOKENIZERS = st.sampled_from([byte_tokenizer, sentencepiece_tokenizer])
FRAGMENTS = st.sampled_from(
    ["the", " the", " ", "  ", "\n", "a", "b", "in", "é", "😀", "漢字", "USER:", " .", "\ufffd"]
)
TEXTS = st.lists(FRAGMENTS, min_size=1, max_size=20).map("".join)
STOPS = st.lists(st.sampled_from(["\nUSER:", "he", "e t", "😀a", "字", "ab", "aab", "\n\n"]), max_size=3)


def decode(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def stream(tokenizer, ids, stops=()):
    text, pieces = ResponseText(tokenizer, stops), []
    for token_id in ids:
        if not text.stopped:
            pieces.append(text.push(token_id))
    return text, [*pieces, text.finish()]


@settings(max_examples=400)
@given(TOKENIZERS, TEXTS, STOPS, st.integers(0, 20))
def test_pieces_join_to_the_decoded_text_up_to_the_first_stop(make_tokenizer, source, stops, special_at):
    tokenizer = make_tokenizer()
    ids = tokenizer.encode(source, add_special_tokens=False)
    whole = decode(tokenizer, ids)
    if whole.startswith(decode(tokenizer, ids[:special_at])):
        ids.insert(special_at, START)
    text, pieces = stream(tokenizer, ids, stops)

    # Generation ends with the token that completes a stop string; the earliest match by then wins.
    prefixes = (decode(tokenizer, ids[:count]) for count in range(1, len(ids) + 1))
    seen = next((prefix for prefix in prefixes if any(stop in prefix for stop in stops)), whole)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(pieces) == text.text == expected
    assert text.stopped == any(stop in whole for stop in stops)
    assert decode(tokenizer, ids[: text.settled_tokens]) == expected[: text.settled_characters]


@given(st.lists(st.integers(0, VOCABULARY - 1), max_size=30))
def test_any_byte_level_tokens_decode_as_they_do_all_at_once(ids):
    assert "".join(stream(byte_tokenizer(), ids)[1]) == decode(byte_tokenizer(), ids)


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_an_emoji_split_over_tokens_comes_whole(make_tokenizer):
    ids = make_tokenizer().encode("a😀", add_special_tokens=False)
    assert stream(make_tokenizer(), ids)[1] == ["a", "", "", "", "😀", ""]


def test_a_stop_string_inside_a_token_keeps_the_text_before_it():
    tokenizer = sentencepiece_tokenizer()
    text, pieces = stream(tokenizer, tokenizer.convert_tokens_to_ids(["▁a", "▁the", "▁b"]), ["h"])
    assert pieces == ["a", " t", ""]
    assert (text.settled_tokens, text.settled_characters) == (1, 1)


@pytest.mark.parametrize("stop", ["Q:", "\nQ: ", "</think>"])
def test_a_stop_string_that_ends_the_reasoning_is_no_part_of_it(stop):
    tokenizer = byte_tokenizer()
    text = ResponseText(tokenizer, [stop, "</think>"], ReasoningFormat(tokenizer, {}).reader(""))
    for token_id in tokenizer.encode(f"<think>Is it 6?{stop}More", add_special_tokens=False):
        if not text.stopped:
            text.push(token_id)
    assert text.text == "<think>Is it 6?"
    assert (text.parts().reasoning, text.parts().final_response) == ("Is it 6?", "")


def test_what_only_began_like_a_stop_string_is_released():
    tokenizer = sentencepiece_tokenizer()
    _, pieces = stream(tokenizer, tokenizer.convert_tokens_to_ids(list("xabab")), ["abc"])
    assert pieces == ["x", "", "", "ab", "", "ab"]


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("kind", ["words", "stray bytes", "special tokens", "spaces"])
def test_the_cost_of_a_token_does_not_grow_with_the_answer(make_tokenizer, kind):
    tokenizer, lengths = make_tokenizer(), []
    word, emoji, space = (tokenizer.encode(text, add_special_tokens=False) for text in ("the é", "😀", " "))
    ids = {"words": word, "stray bytes": emoji[-1:], "special tokens": [START], "spaces": space}[kind] * 300

    class Counting:
        def decode(self, token_ids, **options):
            lengths.append(len(token_ids))
            return tokenizer.decode(token_ids, **options)

    assert "".join(stream(Counting(), ids, ["the end"])[1]) == decode(tokenizer, ids)
    assert max(lengths) < 40
