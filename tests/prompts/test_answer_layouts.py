"""The layouts of GPQA, TriviaQA, DROP, OlympiadBench and SCBench, with made-up records, as each is usually saved."""

import io
import json
from collections import Counter

import pandas as pd
import pytest

import harness
from harness import InputError
from tests.driving import edit_journal, journal, run_folder, write_prompts
from tests.models import byte_tokenizer
from tests.prompts.files import encoded, notes_on, read, select

SAVED_AS = pytest.mark.parametrize("saved_as", ["jsonl", "parquet", "xlsx", "numpy.csv"])


def read_as(tmp_path, saved_as, *records, **settings):
    """`numpy.csv` is what `datasets` and pandas write of a Parquet file: its lists are printed as arrays."""
    if saved_as == "numpy.csv":
        data = pd.read_parquet(io.BytesIO(encoded(records, "parquet"))).to_csv(index=False)
    elif saved_as == "xlsx":
        cells = [{k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in records]
        data = encoded(cells, saved_as)
    else:
        data = encoded(records, saved_as)
    return read(tmp_path / f"set.{saved_as}", data, **settings)


def picked(prompt, turn=0):
    """The texts of the choices whose letters are the references."""
    lines = prompt.turns[turn].text.splitlines()
    return [line[3:] for line in lines if line[:1] in prompt.references[turn] and line[1:3] == ". "]


@pytest.mark.parametrize(
    ("name", "opening", "references"),
    [
        ("aliases.jsonl", "Which sea", [(("Adriatic Sea", "Adriatic", "Mare Adriatico"),)]),
        ("spans.jsonl", "Ash scored twice and Rowan once.\n\nWho", [(("Ash, Rowan",),)]),
        ("final_answer.jsonl", "Halve", [(("7",),)]),
        ("empty_answer.jsonl", "Which is a fish?\nA. Newt", [(("B",),), (("A",),)]),
        ("multi_turns.jsonl", "The mill key is 41. The barn key is 77.\n\nWhat", [(("41",), ("77",))]),
    ],
)
def test_each_shared_case(shared, name, opening, references):
    path = shared / "cases" / name
    prompts = select(path=str(path))
    assert prompts[0].turns[0].text.startswith(opening)
    assert [prompt.references for prompt in prompts] == references
    assert "Warning" not in notes_on(path)


def gpqa(number):
    wrong = {f"Incorrect Answer {n}": text for n, text in enumerate(("Neon", "Argon\n", "Radon"), start=1)}
    reviews = {f"Feedback_NEV_{n}": "I could not tell these gases apart at all." for n in range(12)}
    earlier = {"Pre-Revision Question": "Which gas is light?", "Pre-Revision Incorrect Answer 1": "Iron"}
    asked = {"Question": "Which gas is lightest?\n", "Correct Answer": "Hydrogen"}
    return earlier | asked | wrong | {"Record ID": f"rec{number}"} | reviews


@pytest.mark.parametrize("saved_as", ["csv", "parquet"])
def test_right_and_wrong_answers_are_shuffled_by_the_id_alone(tmp_path, saved_as):
    prompts = read_as(tmp_path, saved_as, *map(gpqa, range(120)))
    assert "Warning" not in notes_on(tmp_path / f"set.{saved_as}")
    for prompt in prompts:
        question, *choices, cue = prompt.turns[0].text.splitlines()
        assert (question, cue, picked(prompt)) == ("Which gas is lightest?", "Answer:", ["Hydrogen"])
        assert sorted(choice[3:] for choice in choices) == ["Argon", "Hydrogen", "Neon", "Radon"]
    letters = Counter(prompt.references[0][0] for prompt in prompts)
    assert len(letters) == 4 and min(letters.values()) >= 20
    assert read_as(tmp_path, saved_as, gpqa(7), gpqa(3)) == (prompts[7], prompts[3])


@pytest.mark.parametrize(
    ("fields", "right"),
    [
        ({"correct_answer": "Yew", "distractor1": "Fern", "distractor2": "Moss", "distractor3": ""}, ["Yew"]),
        ({"correct_answer": "Yew", "incorrect_answers": ["Fern", "Moss"]}, ["Yew"]),
        ({"answer": 1, "wrong_a": 0, "wrong_b": 2}, ["1"]),
        ({"Right Answer": "B", "Wrong Answer 1": "A", "Wrong Answer 2": "B"}, ["B", "B"]),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"format": "{question}\n{choices}\nAnswer:"}])
def test_other_spellings_of_right_and_wrong(tmp_path, fields, right, settings):
    (prompt,) = read_as(tmp_path, "jsonl", {"question": "Which?"} | fields, **settings)
    assert (picked(prompt), prompt.turns[0].text.count("\n")) == (right, 4)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"best_answer": "Yew", "correct_answers": ["Yew"], "incorrect_answers": ["Fern", "Moss"]}, {}),
        ({"answer": "Yew", "wrong_answer": "Fern"}, {}),
        ({"answer": "Yew", "wrong1": "Fern", "wrong2": "Moss"}, {"field": "question"}),
    ],
)
def test_wrong_answers_that_are_no_choices(tmp_path, fields, settings):
    (prompt,) = read_as(tmp_path, "jsonl", {"question": "Which?"} | fields, **settings)
    assert (prompt.turns[0].text, prompt.references) == ("Which?", (("Yew",),))


def drop_answer(number="", spans=(), **date):
    return {"number": number, "date": {"day": "", "month": "", "year": ""} | date, "spans": list(spans)}


def hub_spans(*spans, types=None):
    return {"answers_spans": {"spans": list(spans), "types": types or ["span"] * len(spans)}}


TRIVIA = {"aliases": ["Po", "Eridanus's bed", "River Po"], "normalized_aliases": ["po"], "type": "X", "value": "Po"}
VALIDATED = {"number": ["", "2"], "date": [drop_answer()["date"]] * 2, "spans": [["Ash", "Rowan"], []]}


@SAVED_AS
@pytest.mark.parametrize(
    ("fields", "references"),
    [
        ({"answer": TRIVIA}, ("Po", "Eridanus's bed", "River Po")),
        ({"answer.value": "Po", "answer.aliases": ["Padus", "Po"]}, ("Po", "Padus")),
        ({"answer": {"aliases": [], "value": "<unk>"}}, None),
        ({"answers": {"text": ["Mia", "Mia Ek"], "answer_start": [0, 0]}}, ("Mia", "Mia Ek")),
        (hub_spans("Ash", "Rowan", "ash", "Rowan"), ("Ash, Rowan",)),
        (hub_spans("3", "4", "3", "three", types=[*["number"] * 3, "span"]), ("3", "4", "three")),
        ({"answer": drop_answer(month="May", year="1901")}, ("May 1901",)),
        ({"answer": drop_answer("0"), "validated_answers": VALIDATED}, ("0", "Ash, Rowan", "2")),
        ({"solution": ["So 1."], "final_answer": ["$\\frac{1}{2}$"], "context": None}, ("$\\frac{1}{2}$",)),
        ({"solution": ["So 1."], "final_answer": ["2", "3"], "is_multiple_answer": True}, ("2, 3",)),
        ({"answer": None, "correct_answer": "Yew"}, ("Yew",)),
        ({"answer": '{"city": "Oslo"}'}, ('{"city": "Oslo"}',)),
    ],
)
def test_an_answer_is_read_however_it_is_saved(tmp_path, saved_as, fields, references):
    (prompt,) = read_as(tmp_path, saved_as, {"question": "Which?"} | fields)
    assert prompt.references == ((references,) if references else ())
    notes = notes_on(tmp_path / f"set.{saved_as}")
    assert ("no answer is marked" in notes) == (references is None)
    assert ("several annotators" in notes, "does not reach" in notes) == ("answers_spans" in fields, False)


def test_the_authors_own_files(tmp_path):
    pairs = [
        {"question": "Who?", "answer": drop_answer(spans=["Ash", "Rowan"]), "query_id": "q1"},
        {"question": "How many?", "answer": drop_answer("2"), "query_id": "q2"},
    ]
    pairs[0]["validated_answers"] = [drop_answer(spans=["Ash Lee", "Rowan"])]
    drop = {"nfl_1": {"passage": "A game.", "qa_pairs": pairs[:1]}, "nfl_2": {"passage": "B.", "qa_pairs": pairs[1:]}}
    asked = {"Question": "Which?", "QuestionId": "t1", "QuestionSource": "quiz"}
    trivia = {"Data": [asked | {"Answer": {"Aliases": ["Padus"], "Value": "Po"}}], "Version": 1.0}
    prompts = [prompt for file in (drop, trivia) for prompt in read(tmp_path / "set.json", json.dumps(file))]
    assert [(prompt.id, prompt.turns[0].text, *prompt.references) for prompt in prompts] == [
        ("q1", "A game.\n\nWho?", ("Ash, Rowan", "Ash Lee, Rowan")),
        ("q2", "B.\n\nHow many?", ("2",)),
        ("t1", "Which?", ("Po", "Padus")),
    ]


@SAVED_AS
@pytest.mark.parametrize("answers", [(None, None), (None, "Yew")])
def test_a_label_stands_in_for_an_empty_answer(tmp_path, saved_as, answers):
    asked = {"question": "Which?", "options": ["Yew", "Pike"]}
    records = [asked | {"answer": answer, "label": label} for answer, label in zip(answers, "BA", strict=True)]
    assert [prompt.references for prompt in read_as(tmp_path, saved_as, *records)] == [(("B",),), (("A",),)]


def turns(*answers, **others):
    return {"multi_turns": [{"answer": answer, "input": f"Q{n}?", **others} for n, answer in enumerate(answers)]}


@SAVED_AS
@pytest.mark.parametrize(
    ("record", "context", "ending", "references"),
    [
        ({"context": "Keys."} | turns("41", "77"), "Keys.", "", ("41", "77")),
        ({"context": "A book."} | turns("A", "B", options=["B", "A"]), "A book.", "\nA. B\nB. A\nAnswer:", "BA"),
        ({"input": "VAR X = 1"} | turns(["X", "Y"], ["Z"]), "VAR X = 1", "", ("X, Y", "Z")),
    ],
)
def test_several_questions_on_one_context(tmp_path, saved_as, record, context, ending, references):
    (prompt,) = read_as(tmp_path, saved_as, record)
    assert [(turn.text, turn.context_end) for turn in prompt.turns] == [
        (f"{context}\n\nQ0?{ending}", len(context)),
        (f"Q1?{ending}", None),
    ]
    assert prompt.references == tuple((reference,) for reference in references)


def test_a_record_that_lacks_its_context_is_counted(tmp_path):
    read_as(tmp_path, "jsonl", {"context": "Keys."} | turns("41"), {"context": None} | turns("77"))
    assert "2 prompts from `context` and `multi_turns`" in (notes := notes_on(tmp_path / "set.jsonl"))
    assert "1 with no context" in notes


def test_a_context_of_numbers_and_questions_by_column(tmp_path):
    record = {"context": [3, 9], "multi_turns": {"input": ["Most?", "Least?"], "answer": [9, 3]}}
    (prompt,) = read_as(tmp_path, "parquet", record)
    assert ([turn.text for turn in prompt.turns], prompt.references) == (
        ["[3, 9]\n\nMost?", "Least?"],
        (("9",), ("3",)),
    )


@pytest.mark.parametrize(
    ("record", "settings", "message"),
    [
        (gpqa(1) | {"Correct Answer": ""}, {}, "line 1: its correct_answer is empty"),
        (gpqa(1), {"choice_key": "from_1"}, "choice_key would have no effect"),
        ({"question": "See.", "final_answer": ["1"], "image_1": {"path": "a.png"}}, {}, "it has image_1"),
        ({"question": "See <img_12>.", "final_answer": ["1"]}, {}, "it has <img_12>"),
        (turns("Oak", options=["Yew", "Elm"]), {}, "question 1 of multi_turns: its answer 'Oak' is none of"),
        ({"multi_turns": [{"input": "Why?"}, {"answer": "So"}]}, {}, "question 2 of multi_turns: it has no text"),
        ({"multi_turns": "Why?"}, {}, "multi_turns must be a list"),
    ],
)
def test_what_is_refused(tmp_path, record, settings, message):
    with pytest.raises(InputError, match=message):
        read_as(tmp_path, "jsonl", record, **settings)


@pytest.mark.parametrize("history", ["append", "render"])
def test_a_shared_context_is_compressed_once_for_all_its_questions(tmp_path, run, history):
    context = "The mill key is 41. The barn key is 77."
    path = write_prompts(tmp_path / "set.jsonl", {"context": context} | turns("41", "77", "9"))
    cache = ("cache=keydiff", "cache.ratio=0.5", f"template.history={history}")
    results = run(f"prompts.path={path}", *cache, "sampling.max_new_tokens=3")
    whole = journal(results)
    decode = byte_tokenizer().decode
    length = next(end for end in range(200) if decode(whole[0]["context"][:end]).endswith(context))
    removed = length - length // 2
    assert [turn["measures"]["evicted_tokens"] for turn in whole] == [removed] * 3
    assert [turn["measures"]["removed_share"] for turn in whole] == pytest.approx([removed / length] * 3)
    assert all(share == 1 for start, stop, share in whole[-1]["held"] if stop > length)

    edit_journal(folder := run_folder(results), list.pop)
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"status": "running"}))
    resumed = journal(harness.resume(results.path))[-1]
    assert [resumed[name] for name in ("response_ids", "held")] == [
        whole[-1][name] for name in ("response_ids", "held")
    ]
    assert resumed["measures"]["removed_share"] == whole[-1]["measures"]["removed_share"]
