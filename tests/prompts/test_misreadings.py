"""Files that could be read in a way that gives wrong marks get the right reading, or are refused."""

import pytest

from harness import InputError
from tests.driving import write_prompts
from tests.prompts.files import encoded, notes_on, read, select

FOOD = ["Leek", "Plum", "Kale", "Yam"]


def prompts_of(tmp_path, *records, **settings):
    return select(path=str(write_prompts(tmp_path / "set.jsonl", *records)), **settings)


@pytest.mark.parametrize(
    "fields", [{"question": "Is it?"}, {"prompt": "Is it?"}, {"prompt": "Snow is white.\n\nIs it?"}]
)
def test_a_passage_reaches_the_model_once(tmp_path, fields):
    (prompt,) = prompts_of(tmp_path, fields | {"passage": "Snow is white.", "answer": "yes"})
    assert (prompt.turns[0].text, prompt.references) == ("Snow is white.\n\nIs it?", (("yes",),))


def numbered(choices, key, count, **others):
    return [{"question": f"Q{n}?", choices: FOOD, key: n % 3 + 1, **others} for n in range(count)]


@pytest.mark.parametrize(
    ("records", "settings"),
    [
        (numbered("options", "answer", 1), {}),
        (numbered("choices", "correct", 3), {}),
        (numbered("choices", "answer", 6), {}),
        (numbered("options", "answer", 3), {"format": "{question}\nA. {options[0]}\nB. {options[1]}"}),
        ([{"question": "0 + 1?", "choices": [1, 2, 3, 4], "answer": 1}], {}),
    ],
)
def test_numbers_that_may_count_from_1_are_refused_until_a_key_settles_them(tmp_path, records, settings):
    with pytest.raises(InputError, match=r"choice_key=from_0 or prompts\.choice_key=from_1"):
        prompts_of(tmp_path, *records, **settings)
    assert prompts_of(tmp_path, *records, **settings, choice_key="from_1")[0].references == (("A",),)


@pytest.mark.parametrize(
    "records",
    [
        numbered("choices", "answer", 5),
        numbered("choices", "answer", 12, subject="botany"),
        numbered("endings", "label", 12),
        numbered("options", "answer_index", 12),
    ],
)
def test_a_known_layout_counts_from_0_though_it_holds_none(tmp_path, records):
    assert prompts_of(tmp_path, *records)[0].references == (("B",),)


def sums(*questions):
    return [{"question": question, "answer": "2"} for question in questions]


def test_a_repeat_of_the_set_s_own_example_is_not_asked(tmp_path):
    prompts = prompts_of(tmp_path, *sums("Add 1 and 1", "Halve 4", "add 1  and 1 "), shots=1)
    assert [prompt.id for prompt in prompts] == ["2"]
    assert "left out: 1 prompt with the same question" in notes_on(tmp_path / "set.jsonl", shots=1)
    with pytest.raises(InputError, match="the rest repeat the examples"):
        prompts_of(tmp_path, *sums("Halve 4", "Halve 4"), shots=1)


def test_a_common_follow_up_is_no_repeat(tmp_path):
    records = [{"turns": [first, "Why?"], "reference": ["2", "So"]} for first in ("Halve 4", "Add 1 and 1")]
    assert len(prompts_of(tmp_path, *records, shots=1)) == 1


def test_an_example_from_elsewhere_that_the_set_asks_gives_way_to_the_next(tmp_path):
    examples = str(write_prompts(tmp_path / "examples.jsonl", *sums("Halve 4", "Add 1 and 1")))
    (prompt,) = prompts_of(tmp_path, *sums("Halve 4"), shots=1, shots_path=examples)
    assert [asked.text for asked, _ in prompt.history] == ["Add 1 and 1"]
    with pytest.raises(InputError, match="holds 1 prompt that the set does not ask"):
        prompts_of(tmp_path, *sums("Halve 4"), shots=2, shots_path=examples)


@pytest.mark.parametrize(
    ("name", "saved", "told"),
    [
        ("p.yaml", "- a\n- prompt: What is the #1 song", "line 2: a # ends the text after 'What is the'"),
        ("p.yaml", "- What is the # of moons?", "a # ends the text"),
        ("p.yaml", "- Explain #include", "a # ends the text"),
        ("p.yaml", "- prompt: Red?\n  answer: #ff0000", "line 2: a # ends the text"),
        ("p.yaml", "- {prompt: Hello, who are you}", "line 1: a comma ends the text"),
        ("p.tsv", 'id\tprompt\n1\t"open\n2\tmiddle\n3\tend"\n', "line 2: a quote opens a cell"),
        ("p.tsv", 'prompt\tanswer\n"open\ta\nend"\tb\n', "line 2: a quote opens a cell"),
    ],
)
def test_text_that_may_be_cut_or_joined_is_refused(tmp_path, name, saved, told):
    with pytest.raises(InputError, match=told):
        read(tmp_path / name, saved)


@pytest.mark.parametrize(
    ("name", "saved", "text"),
    [
        ("p.yaml", "- prompt: Name a tree  # easy\n  id: a # first\n  level: 1 #low", "Name a tree"),
        ("p.yaml", "- Is C# fast? # easy", "Is C# fast?"),
        ("p.yaml", "- {prompt: 'The #1, please', answer: } #x", "The #1, please"),
        ("p.tsv", 'id\tprompt\n1\t"""Hi"" she said"\n', '"Hi" she said'),
        ("p.tsv", encoded([{"id": 1, "prompt": "def f():\n\treturn 1"}], "tsv"), "def f():\n\treturn 1"),
    ],
)
def test_plain_comments_and_sound_quotes_are_read(tmp_path, name, saved, text):
    assert [prompt.turns[0].text for prompt in read(tmp_path / name, saved)] == [text]


def test_a_field_with_no_name_plays_no_part(tmp_path):
    """A table's index becomes such a field when csv.DictReader turns the table into JSON."""
    (prompt,) = read(tmp_path / "p.jsonl", '{"": "0", "prompt": "Why?"}')
    assert (prompt.id, prompt.category, prompt.system, prompt.references) == ("1", None, None, ())
    assert (prompt.turns[0].whole, prompt.meta) == ("Why?", {"": "0"})
