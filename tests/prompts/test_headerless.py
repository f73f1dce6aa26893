"""Tables that have no header: titles above them, and columns around their questions."""

import pytest

from harness import InputError
from tests.prompts.files import notes_on, read, workbook

ROWS = [["Fruit?", "Leek", "Plum", "Kale", "Yam", "B"], ["Bird?", "Wren", "Cod", "Ant", "Eel", "A"]]
EXPECTED = [
    ("Fruit?\nA. Leek\nB. Plum\nC. Kale\nD. Yam\nAnswer:", (("B",),)),
    ("Bird?\nA. Wren\nB. Cod\nC. Ant\nD. Eel\nAnswer:", (("A",),)),
]


@pytest.fixture(params=["csv", "xlsx"])
def sheet(request, tmp_path):
    def sheet(rows, **settings):
        path = tmp_path / f"sheet.{request.param}"
        data = workbook(Quiz=rows) if request.param == "xlsx" else "\n".join(",".join(map(str, row)) for row in rows)
        return read(path, data, header=False, **settings), notes_on(path, header=False, **settings)

    return sheet


def gist(prompts):
    return [(prompt.turns[0].text, prompt.references) for prompt in prompts]


def after(cells, rows=ROWS):
    return [[cell, *row] for cell, row in zip(cells, rows, strict=False)]


@pytest.mark.parametrize("ids", [(1, 2), (7,), ("q10", "q4"), ("bio/3f2a", "bio/91cc")])
def test_a_first_column_of_ids_is_no_question(sheet, ids):
    prompts, notes = sheet(after(ids))
    assert (gist(prompts), [prompt.id for prompt in prompts]) == (EXPECTED[: len(ids)], list(map(str, ids)))
    assert "from `c2` with the choices in `c3` to `c6`, ids from `c1`" in notes


def test_ids_that_count_up_need_no_question_mark_after_them(sheet):
    prompts, _ = sheet([[1, "2+2", 30, 4, "B"], [2, "3+3", 6, 70, "A"]])
    assert prompts[0].turns[0].text == "2+2\nA. 30\nB. 4\nAnswer:"


def test_a_question_may_be_one_word(sheet):
    prompts, _ = sheet([["abate", "to grow less", "to grow more", "A"]])
    assert prompts[0].turns[0].text == "abate\nA. to grow less\nB. to grow more\nAnswer:"


@pytest.mark.parametrize("first", [("botany", "birds"), ("plant life", "animal life"), (1, 1)])
def test_another_first_column_is_asked_about(sheet, first):
    with pytest.raises(InputError, match=r"may not be a question.*prompts\.field=c2"):
        sheet(after(first))
    for settings in ({"field": "c2"}, {"category_field": "c1"}, {"format": "{c2}\n{choices}\nAnswer:"}):
        assert gist(sheet(after(first), **settings)[0]) == EXPECTED


def test_a_format_may_show_several_columns_before_the_choices(sheet):
    rows = after(["botany"], [["Fruit?", "Leek", "Plum", 0]])
    for text in ("{c1}: {c2}\n{choices}", "{c1}: {c2}\nA. {c3}\nB. {c4}"):
        assert gist(sheet(rows, format=text)[0]) == [("botany: Fruit?\nA. Leek\nB. Plum", (("A",),))]


def test_a_number_after_the_key_is_not_taken_for_it(sheet):
    rows = [[*row, 0] for row in ROWS]
    with pytest.raises(InputError, match=r"prompts\.reference_field=c6"):
        sheet(rows)
    assert gist(sheet(rows, reference_field="c6")[0]) == EXPECTED


def test_a_named_column_of_other_data_runs_alone(sheet):
    assert gist(sheet([["Name a tree.", "nature", "easy", 1]], field="c1")[0]) == [("Name a tree.", ())]


def test_an_empty_first_column_is_passed_over(sheet):
    assert gist(sheet(after(["", ""]))[0]) == EXPECTED


@pytest.mark.parametrize(
    "titles", [[["Quiz"]], [["Quiz", *[""] * 5]], [["Quiz"], ["Date:", "May"], []], [[], ["One"], ["Two"], ["Three"]]]
)
def test_titles_are_left_out_with_a_note(sheet, titles):
    prompts, notes = sheet(titles + ROWS)
    assert gist(prompts) == EXPECTED
    assert f" {len(titles) + 1}, and what is above it is left out" in notes


def test_a_title_among_the_questions_is_refused(sheet):
    rows = [ROWS[0], ["Part two", *[""] * 5], ROWS[1]]
    with pytest.raises(InputError, match="2: it has no choices, so it may be a title"):
        sheet(rows)
    assert gist(sheet(rows, skip_invalid=True)[0]) == EXPECTED


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([["Sums", ""], ["1+1?", 2], ["2+2?", 4]], "may be a title"),
        ([["Sums"], [], ["1+1?"], ["2+2?"]], "may be a title"),
        ([["question"], ["1+1?"], ["2+2?"]], "looks like a header"),
    ],
)
def test_a_first_row_that_may_be_no_record_is_kept_with_a_warning(sheet, rows, warning):
    prompts, notes = sheet(rows, **({"field": "c1"} if len(rows[0]) > 1 else {}))
    assert (len(prompts), f" 1 {warning}, but is read as a record" in notes) == (3, True)


def test_short_records_above_a_wide_one_are_no_titles(tmp_path):
    rows = [["1+1?"], ["2+2?"], ["3+3?", 6, "easy"], ["4+4?"], ["5+5?"]]
    assert len(read(tmp_path / "sheet.xlsx", workbook(Sums=rows), header=False, field="c1")) == 5
