"""Reading answers and sorting tables in a browser, on runs whose answers are planted."""

import pytest

import harness
from tests.driving import edit_journal, run_folder, write_prompts
from tests.internals import DisplayTable, Entry, write_page
from tests.reporting.conftest import column

NAMES = ["temperature=0.7", "temperature=0.25", "temperature=1.5"]
# Each prompt's reference, and the answers of the three runs.
PLANTED = {
    "product": ("42", "It is 42 in all.", "It is 4 in all.", "It is 42 in all."),
    "sum": ("4", "It is 4 in all.", "It is 4 in all.", "It is 42 in all."),
    "half": ("3.5", "It is 3.5", "It is 3.5 or so", "It is 3.75"),
    "city": ("Zanzibar", "İİ (a.b) Paris now", "İİ (a.b) Paris", "İİ (a.b) Parisian now"),
    "river": ("Nile", "Nile", "Nile", "I cannot say."),
    "smile": ("7", "7 😀 да нет", "7 😁 да нет", "7 😀 даже нет"),
}


@pytest.fixture(scope="module")
def planted(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    records = [{"id": name, "question": f"Name the {name}.", "answer": row[0]} for name, row in PLANTED.items()]
    records[0]["question"] = "line\n" * 40 + "Name the product."
    prompts = write_prompts(folder / "p.jsonl", *records)
    sweep = ["sampling.temperature=0.7,0.25,1.5", "sampling.max_new_tokens=2", f"prompts.path={prompts}"]
    out = folder / "out"
    results = harness.run(
        [f"model.name={tiny_folder}", "model.device=cpu", f"out={out}", "runner.report=false", *sweep]
    )
    for number in range(len(NAMES)):

        def plant(turns, number=number):
            for turn in turns:
                turn["response"] = PLANTED[turn["prompt_id"]][number + 1]

        edit_journal(run_folder(results, number), plant)
    results = harness.load(out)
    write_page(results, [])
    return results


def shown_ids(page):
    return [text.split()[1] for text in page.locator("article > small").all_text_contents()]


def test_each_answer_carries_its_name_and_back_keeps_the_menus_in_step(planted, open_report, tmp_path):
    page = open_report(planted.path)
    page.locator("#choosers select").nth(1).select_option(label=NAMES[2])
    page.select_option("#columns", label="2 runs")
    page.fill("#search", "the sum")
    (tmp_path / "report.html").write_text("<title>Elsewhere</title>")

    def leave_and_return():
        open_report(tmp_path)
        page.go_back()

    def follow_a_link_and_reload():
        page.get_by_role("link", name="Answers", exact=True).click()
        page.reload()

    for move in (leave_and_return, page.reload, follow_a_link_and_reload):
        move()
        menus = page.locator("#choosers select:visible").evaluate_all("all => all.map(s => s.selectedOptions[0].text)")
        assert menus == page.locator("#answers .run-name").all_text_contents() == [NAMES[0], NAMES[2]]
        assert page.locator("#answers .answer").all_text_contents() == ["It is 4 in all.", "It is 42 in all."]
        assert page.input_value("#search") == "the sum"


def test_the_filters_go_by_the_runs_in_view(planted, open_report):
    page = open_report(planted.path)
    page.check("#wrong")
    assert shown_ids(page) == ["product", "sum", "half", "city"]
    assert page.locator("article").first.locator("small b").all_text_contents() == ["right", "wrong", "right"]
    page.select_option("#columns", label="2 runs")
    assert shown_ids(page) == ["product", "city"]
    page.uncheck("#wrong")
    page.check("#differing")
    assert shown_ids(page) == ["product", "half", "city", "smile"]


def test_the_page_lists_the_unanswered_turns(planted, open_report):
    page = open_report(planted.path)
    page.check("#unanswered")
    assert shown_ids(page) == ["river"]
    assert page.locator("article small b").all_text_contents() == ["right", "right", "unanswered"]


def test_the_search_covers_references_and_marks_each_match(planted, open_report):
    page = open_report(planted.path)
    for query, ids, marks in (
        ("zanzi", ["city"], ["Zanzi"]),
        ("(A.B)", ["city"], ["(a.b)"] * 3),
        ("i.", [], []),
        ("is 3.7", ["half"], ["is ", "3.7"]),  # across the mark of divergence
        ("the product", ["product"], ["the product"]),
    ):
        page.fill("#search", query)
        assert (shown_ids(page), page.locator("mark.match").all_text_contents()) == (ids, marks)
    prompt, match = (page.locator(name).bounding_box() for name in ("#answers .prompt", "mark.match"))
    assert prompt["y"] <= match["y"] < prompt["y"] + prompt["height"]
    assert page.locator("#answers .answer").all_text_contents() == list(PLANTED["product"][1:])


def test_the_divergence_mark_is_on_the_first_word_that_differs(planted, open_report):
    page = open_report(planted.path)
    marks = page.locator("mark.divergence").evaluate_all(
        "marks => marks.map(mark => [mark.previousSibling.data, mark.textContent])"
    )
    assert marks == [
        ["It is ", "4"],
        ["It is ", "42"],
        ["It is 3.5", " or"],
        ["It is ", "3.75"],
        ["İİ (a.b) Paris", ""],
        ["İİ (a.b) ", "Parisian"],
        ["", "I"],
        ["7 ", "😁"],
        ["7 😀 ", "даже"],
    ]


def test_runs_that_word_a_turn_differently_show_their_answers_with_their_own_prompts(run, open_report, tmp_path):
    records = [{"id": name, "question": f"Name the {name}.", "answer": "x"} for name in ("river", "city")]
    prompts = f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *records)}"
    results = run(prompts, "prompts.format='Q: {question}','Say: {question}'", "sampling.max_new_tokens=2")
    write_page(results, [])
    page = open_report(results.path)
    assert (shown_ids(page), "no such turn" in page.inner_text("#answers")) == (["river", "city"], False)
    columns = page.locator("article").first.locator(".columns > div")
    assert columns.locator(".prompt").all_text_contents() == ["Q: Name the river.", "Say: Name the river."]
    assert columns.locator(".answer").count() == 2

    page.fill("#search", "Say: Name the city")
    assert shown_ids(page) == ["city"]
    page.select_option("#columns", label="1 run")
    assert shown_ids(page) == []
    page.locator("#choosers select").first.select_option(index=1)
    assert page.locator("article > .prompt").all_text_contents() == ["Say: Name the city."]


def test_runs_sort_by_the_numbers_in_their_names(planted, open_report):
    page = open_report(planted.path)
    page.locator("#summary th").first.click()
    assert column(page, "summary", 1) == [NAMES[1], NAMES[0], NAMES[2]]


def test_every_kind_of_column_sorts_by_number_with_empty_cells_last(planted, open_report, monkeypatch, tmp_path):
    columns = [
        [Entry(text) for text in ("p=-1.5", "p=-0.5", "p=1e-05", "p=0.25", "p=0.7 step-90", "p=0.7 step-500")],
        [Entry(text) for text in ("0.25", "0.7", "900", "1,024", "auto", "")],
        [Entry("a", -2.0), Entry("9 ms", 0.009), Entry("1 s", 1.0), Entry("∞", float("inf")), Entry("no"), Entry("")],
    ]
    rows = [[entries[index] for entries in columns] for index in (4, 1, 5, 3, 0, 2)]
    table = DisplayTable("mixed", "Mixed", ["run", "key"], ["value"], rows, "")
    monkeypatch.setattr("harness.views.page.writing.display_tables", lambda results: [table])
    monkeypatch.setattr(planted, "path", tmp_path)
    write_page(planted, [])
    page = open_report(tmp_path)
    names = [entry.text for entry in columns[0]]
    for number, heading in enumerate(page.locator("#mixed th").all()):
        heading.click()
        assert column(page, "mixed", 1) == names
        heading.click()
        assert column(page, "mixed", 1) == ([*names[-2::-1], names[-1]] if number else names[::-1])
