"""Files that an earlier release read keep their prompts, and so their run ids."""

import json

import pytest

from tests.driving import write_prompts
from tests.internals import text_sha256
from tests.prompts.files import notes_on, read, select, workbook

OWN_LETTERS = "{question}\nA. {a}\nB. {b}\nC. {c}\nD. {d}"
COLUMNS = {"a": "Leek", "b": "Plum", "c": "Kale", "d": "Yam"}


def only_prompt(tmp_path, fields, **settings):
    path = write_prompts(tmp_path / "set.jsonl", {"question": "Which?"} | fields)
    (prompt,) = select(path=str(path), **settings)
    return prompt, notes_on(path, **settings)


# Each hash is of the prompts as commit 851be1c read them.
@pytest.mark.parametrize(
    ("name", "settings", "released"),
    [
        ("data/math500.jsonl", {"field": "problem"}, "362bba4db50b"),
        ("data/math500.jsonl", {"format": "{problem}\nBe brief."}, "68665bcc347b"),
        ("data/ifeval_20.jsonl", {"field": "prompt"}, "dc583c56bea4"),
        ("data/ifeval_20.jsonl", {"id_field": "none"}, "dc583c56bea4"),
        ("data/arena_hard_20.jsonl", {"field": "prompt"}, "d4de35603216"),
        ("data/gsm8k_solutions_200.jsonl", {"field": "question"}, "c94598c49fc6"),
        ("data/ruler_niah_multikey_3.jsonl", {"field": "input"}, "02e42e5c4b3e"),
        ("data/longbench/multifieldqa_zh.jsonl", {"format": "{context}\n{input}"}, "e2abd92d28d7"),
        ("cases/best_answer.csv", {"reference_field": "Best Answer"}, "22f6ea53ca32"),
        ("cases/choices.csv", {"format": OWN_LETTERS}, "1b01db850cae"),
    ],
)
def test_a_typed_layout_gives_the_released_prompts(shared, name, settings, released):
    prompts = select(path=str(shared / name), **settings)
    assert text_sha256(json.dumps([prompt.as_data() for prompt in prompts], sort_keys=True))[:12] == released


def test_references_that_a_typed_layout_passes_over_are_named(tmp_path):
    prompt, notes = only_prompt(tmp_path, {"uid": "x7", "Best Answer": "Plum"}, field="question")
    assert (prompt.id, prompt.references) == ("1", ())
    assert "prompts.reference_field='Best Answer' would" in notes


def test_a_format_with_our_letters_takes_their_key(tmp_path):
    prompt, _ = only_prompt(tmp_path, COLUMNS | {"answerKey": "B"}, format="{question}\n{choices}")
    assert prompt.references == (("B",),)


@pytest.mark.parametrize(
    "fields",
    [
        {"ground_truth": {"city": "Oslo"}},
        {"ground_truth": [{"call": "weather"}]},
        {"ground_truth": [3, 1, 2]},
        {"outputs": [["x"]]},
        {"answer_prefix": {"en": "So"}},
        {"options": {"temperature": 0.5, "top_p": 0.9}},
        {"answer_a": "Yes.", "answer_b": "No."},
        {"answer1": "Yes.", "answer2": "No."},
        {"answer1": "Yes.", "answer2": "No.", "answer3": "Perhaps."},
        {"1": 4, "2": 5, "3": 3},
    ],
)
def test_data_under_a_benchmark_s_name_stays_a_meta_column(tmp_path, fields):
    prompt, _ = only_prompt(tmp_path, fields)
    assert (prompt.turns[0].as_data(), prompt.references) == ({"text": "Which?", "input": None}, ())
    assert prompt.meta == fields


@pytest.mark.parametrize(
    "answers", [{"answer1": "Oslo", "answer2": "Rome"}, dict.fromkeys(("answer1", "answer2", "answer3"), "Oslo")]
)
def test_recorded_answers_beside_a_reference_are_no_choices(tmp_path, answers):
    prompt, _ = only_prompt(tmp_path, answers | {"reference": "Oslo"})
    assert (prompt.turns[0].text, prompt.references) == ("Which?", (("Oslo",),))


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"option1": "Leek", "option2": "Plum"}, {}),
        ({"options": {"1": "Leek", "2": "Plum"}}, {}),
        ({"answer_a": "Leek", "answer_b": "Plum", "key": "B"}, {}),
        ({"answer_a": "Leek", "answer_b": "Plum", "answer": "B"}, {"reference_field": "none"}),
    ],
)
def test_choices_are_told_by_their_names_or_by_a_key(tmp_path, fields, settings):
    assert only_prompt(tmp_path, fields, **settings)[0].turns[0].text == "Which?\nA. Leek\nB. Plum\nAnswer:"


@pytest.mark.parametrize(
    ("answer", "settings", "reference", "noted"),
    [
        ("(b)", {}, "(b)", ""),
        (2, {"choice_key": "from_1"}, "B", ""),
        (0, {}, "A", ""),
        ("Plum", {}, "Plum", "add prompts.choice_key=text"),
        ("Plum", {"choice_key": "text"}, "B", ""),
    ],
)
def test_under_the_user_s_own_letters_only_a_plain_index_becomes_a_letter(tmp_path, answer, settings, reference, noted):
    prompt, notes = only_prompt(tmp_path, COLUMNS | {"answer": answer}, format=OWN_LETTERS, **settings)
    assert (prompt.references, noted in notes, "Warning" in notes) == (((reference,),), True, bool(noted))


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("set.json", json.dumps({"input": "notes.txt", "data": [{"prompt": "Which?"}]})),
        ("set.json", json.dumps({"input": "notes.txt", "prompts": ["Which?"]})),
        ("set.yaml", "input: notes.txt\ndata:\n- prompt: Which?"),
        ("set.csv", "Problem,Fruit\nDate,May\n\nid,prompt,answer\n1,Which?,Plum"),
        ("set.csv", "Problem,Fruit\nid,prompt,answer\n1,Which?,Plum"),
        ("set.xlsx", workbook(Quiz=[["Problem", "Fruit"], [], ["id", "prompt"], [1, "Which?"]])),
        ("set.xlsx", workbook(Notes=[["Problem", "Fix"], ["A typo", "Done"]], Quiz=[["prompt"], ["Which?"]])),
    ],
    ids=["json records", "json texts", "yaml", "csv title", "csv title on its header", "sheet title", "sheet of notes"],
)
def test_an_input_or_a_problem_beside_the_prompts_is_no_prompt(tmp_path, name, saved):
    assert [prompt.turns[0].text for prompt in read(tmp_path / name, saved)] == ["Which?"]
