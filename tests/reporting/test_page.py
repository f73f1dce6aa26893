import re
import shutil
import subprocess

import pytest

import harness
from tests.driving import edit_journal, run_folder, write_prompts
from tests.internals import write_page
from tests.reporting.conftest import MARKUP, column

LAPTOP = {"width": 1366, "height": 768}
PHONE = {"width": 390, "height": 844}
# Each figure of a table that is not wholly on the screen, or that its own cell cuts off.
OUT_OF_VIEW = """() => [...document.querySelectorAll(".sortable td:not(.key)")].filter(cell => {
    const box = cell.getBoundingClientRect();
    return !box.width || box.left < 0 || box.right > innerWidth || cell.scrollWidth > cell.clientWidth + 1;
}).map(cell => cell.textContent)"""
TURNS = 25
BUDGETS = range(8, 20)


@pytest.fixture(scope="module")
def conversation(tiny_folder, tmp_path_factory):
    """13 runs of one conversation. Only the last run answers its 12th question rightly, and only the first its 3rd."""
    folder = tmp_path_factory.mktemp("conversation")
    records = [{"id": f"q{number}", "question": f"Q{number}?", "answer": "7"} for number in range(TURNS)]
    prompts = [f"prompts.path={write_prompts(folder / 'p.jsonl', *records)}", "prompts.conversation=continuous"]
    sweep = ["cache=full,sink", f"cache.budget={','.join(map(str, BUDGETS))}", "sampling.max_new_tokens=1"]
    plain = [f"out={folder / 'out'}", "runner.report=false", "runner.compare=false"]
    results = harness.run([f"model.name={tiny_folder}", "model.device=cpu", *prompts, *sweep, *plain])
    for run in range(len(results.runs)):

        def plant(turns, run=run):
            for place, turn in enumerate(turns):
                answer = 7 if (run, place) in ((12, 11), (0, 2)) else 8
                lines = "Some context.\n" * 9 * (place % 2)
                response = "I think.\n" * (run % 3 * 3) + f"The answer is {answer}."
                turn.update(prompt=f"{lines}What is number {place}?", response=response, finish_reason="eos")

        edit_journal(run_folder(results, run), plant)
    results = harness.load(results.path)
    write_page(results, [])
    return results


def test_the_page_stands_alone_and_shows_markup_as_typed(cache_sweep, open_report, tmp_path):
    shutil.copy(cache_sweep.path / "report.html", tmp_path)
    page = open_report(tmp_path)
    assert page.locator("#answers .prompt").first.text_content() == MARKUP
    assert "prompt <b>id</b>" in page.locator("article small").first.text_content()
    assert (page.title().startswith("Report"), page.locator("article img, article b").count()) == (True, 0)
    assert page.locator("#rerun").text_content() == f"harness rerun {cache_sweep.path}"
    widths = page.locator("figure img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert (len(widths), all(widths)) == (len(list(cache_sweep.path.glob("figures/*.png"))), True)
    assert (page.locator("#unfinished").count(), "5 of 5 runs finished" in page.inner_text("header")) == (0, True)
    assert page.locator(".partial:visible").count() == 0


def test_every_download_works_without_the_folder(cache_sweep, open_report, tmp_path):
    shutil.copy(cache_sweep.path / "report.html", tmp_path)
    page = open_report(tmp_path)
    links = page.locator("a").evaluate_all("links => links.map(link => [link.download, link.getAttribute('href')])")
    assert {name for name, _ in links if name} == {file.name for file in cache_sweep.path.glob("figures/*")}
    assert all(page.locator(address).count() == 1 for name, address in links if not name)
    for link in page.locator("figure").first.locator("a").all():
        with page.expect_download() as event:
            link.click()
        saved = cache_sweep.path / "figures" / event.value.suggested_filename
        assert event.value.path().read_bytes() == saved.read_bytes()


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_the_first_screen_has_the_verdict_and_one_figure_and_no_table_is_clipped(cache_sweep, open_report, screen):
    page = open_report(cache_sweep.path, unfolded=False, screen=screen)
    assert page.locator("figure:visible").count() == 1
    assert page.locator("table:visible, pre:visible, article:visible").count() == 0
    for part in ("#finding", "#caveats summary", "header img"):
        box = page.locator(part).bounding_box()
        assert 0 <= box["y"] < box["y"] + box["height"] <= screen["height"], part
    assert page.locator("header img").bounding_box()["width"] > 350

    for link in page.locator("nav a").all():
        link.click()
    page.wait_for_function("document.querySelector('#comparison').offsetWidth <= innerWidth")
    assert page.locator(".sortable:visible").count() == page.locator(".sortable").count() > 3
    assert page.evaluate(OUT_OF_VIEW) == []
    assert page.evaluate("document.documentElement.scrollWidth") == screen["width"]
    if screen == PHONE:  # each figure then carries its heading, and the answers stand one below another
        first = page.locator("#comparison td:not(.text, .key)").first
        assert first.evaluate("cell => getComputedStyle(cell, '::before').content") == '"compressed ratio"'
        answers = page.locator("article").first.locator(".answer").all()
        assert [answer.bounding_box()["width"] > 300 for answer in answers] == [True] * 2
    else:
        assert page.locator("#comparison.wrapped").count() == 0


def test_an_address_opens_the_fold_that_it_points_into(cache_sweep, open_report):
    page = open_report(cache_sweep.path, unfolded=False, place="#rerun")
    assert page.locator("details[open]").evaluate_all("folds => folds.map(fold => fold.id)") == ["repeating"]
    assert 0 <= page.locator("#rerun").bounding_box()["y"] < LAPTOP["height"]
    page.evaluate("location.hash = 'comparison'")
    page.wait_for_selector("#comparison")
    for _ in range(2):  # the second click leaves the address as it is
        page.get_by_role("link", name="Answers", exact=True).click()
        assert page.is_visible("#search")
        page.click("#reading > summary")


def test_the_tables_lead_with_one_figure_of_memory_which_their_ratio_follows(cache_sweep, open_report):
    page = open_report(cache_sweep.path)
    headings = {name: page.locator(f"#{name} th").all_text_contents() for name in ("summary", "comparison", "memory")}
    assert [text for text in headings["summary"] if "MB" in text] == ["cache after compression, MB"]
    assert {"cache ratio", "compressed ratio"} & set(headings["comparison"]) == {"compressed ratio"}
    assert headings["memory"][2:5] == ["cache after compression, MB", "compressed ratio", "cache at its peak, MB"]

    def values(table, number):
        cells = page.locator(f"#{table} td:nth-child({number})")
        return cells.evaluate_all("cells => cells.map(cell => Number(cell.dataset.value))")

    full, *sizes = values("summary", 3)
    assert values("comparison", 3) == values("memory", 4)[1:] == pytest.approx([size / full for size in sizes])
    assert values("memory", 5) == list(cache_sweep.summary["cache_bytes"])
    # h2o reads a prompt whole, so its peak is not what it answers with.
    assert [peak > size for peak, size in zip(values("memory", 5)[1:], sizes, strict=True)] == [
        False,
        False,
        True,
        True,
    ]


def test_a_mark_has_a_key_only_where_it_occurs(cache_sweep, conversation, open_report):
    page = open_report(cache_sweep.path)
    assert page.locator("#table-comparison dt").first.text_content() == "A to B"
    assert cache_sweep.runs[0].run_id in page.locator("#table-summary dt").all_text_contents()
    for fold in page.locator("#tables .fold").all():
        assert ("Bold" in fold.locator("dt").all_text_contents()) == (fold.locator(".best").count() > 0)
    assert not {"tells nothing", "right", "wrong"} & set(page.locator("dt:visible").all_text_contents())
    page.locator("#summary th").first.click()
    assert "↑ marks a rising order" in page.inner_text("#table-summary")

    page = open_report(conversation.path)
    assert page.locator("#featured dt").all_text_contents() == ["right", "wrong", "taken as", "eos"]
    assert (page.is_visible("dt .divergence"), page.is_visible("dt .match")) == (True, False)
    page.select_option("#columns", label="1 run")
    page.fill("#search", "number 4")
    assert (page.is_visible("dt .divergence"), page.is_visible("dt .match")) == (False, True)
    assert page.locator("#answer-marks [data-word]:visible dt").all_text_contents() == ["wrong", "taken as", "eos"]


def test_featured_turns_are_named_by_their_place_and_show_the_one_right_answer(conversation, open_report, cli):
    page = open_report(conversation.path, unfolded=False)
    names = page.locator(".featured-turn > small").all_text_contents()
    assert set(names[:2]) == {"3rd turn (prompt q2)", "12th turn (prompt q11)"}
    turn = page.locator(".featured-turn", has_text="12th turn")
    assert turn.locator(".prompt").inner_text().endswith("What is number 11?")
    assert turn.locator(".reference").inner_text() == "Right answer: 7"
    assert turn.locator(".reply:visible:has(.right) .run-name").all_text_contents() == ["sink budget=19"]
    assert (turn.locator(".reply").count(), turn.locator("summary").first.inner_text()) == (13, "9 more runs: 9 wrong")

    assert cli("show", conversation.path, "--id", "q21")[1].startswith("22nd turn (prompt q21)")
    printed = cli("diff", run_folder(conversation, 0), run_folder(conversation, 3))[1]
    assert "The first is 3rd turn (prompt q2)" in " ".join(printed.split())
    assert set(conversation.turns["turn"]) == {0}


@pytest.mark.parametrize("screen", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_a_cut_prompt_says_so_and_another_run_keeps_the_reader_s_place(conversation, open_report, screen):
    page = open_report(conversation.path, screen=screen)
    page.click("#more")
    short, long = (page.locator("article", has_text=f"(prompt q{number})") for number in (20, 21))
    assert short.get_by_role("button").count() == 0
    is_whole = "box => box.scrollHeight === box.clientHeight"
    assert not long.locator(".prompt").evaluate(is_whole)
    long.get_by_role("button", name="Show the whole text").click()
    long.evaluate("article => scrollBy(0, article.getBoundingClientRect().top - 20)")

    before = long.bounding_box()["y"]
    chooser = page.locator("#choosers select").nth(1)
    assert 0 <= chooser.bounding_box()["y"] < 100
    chooser.select_option(label="sink budget=15")
    assert long.locator(".run-name").nth(1).text_content() == "sink budget=15"
    assert long.bounding_box()["y"] == pytest.approx(before, abs=1)
    assert long.locator(".prompt").evaluate(is_whole)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs Poppler's pdftotext")
@pytest.mark.parametrize(("sweep", "screen"), [("cache_sweep", LAPTOP), ("conversation", PHONE)])
def test_a_print_has_every_figure_and_question_and_says_what_it_lacks(sweep, screen, open_report, request, tmp_path):
    results = request.getfixturevalue(sweep)
    page = open_report(results.path, unfolded=False, screen=screen)
    page.pdf(path=tmp_path / "page.pdf", format="A4")
    printed = subprocess.check_output(["pdftotext", "-raw", tmp_path / "page.pdf", "-"], text=True)
    printed = "".join(printed.split())
    assert (page.locator("details[open]").count(), page.locator("article").count()) == (0, 20)

    def is_printed(text):
        return "".join(text.split()) in printed

    # A row is printed as one run of text, unless it is wrapped, when each figure follows its heading.
    rows = page.locator(".sortable tbody tr").evaluate_all(
        """rows => rows.map(row => {
            const cells = [...row.cells].filter(cell => !cell.matches(".key"));
            const heading = cell => row.closest("table").rows[0].cells[cell.cellIndex].textContent;
            const labelled = cells.map((cell, number) => (number ? heading(cell) : "") + cell.textContent);
            return [row.textContent, cells.map(cell => cell.textContent).join(""), labelled.join("")];
        })"""
    )
    assert len(rows) > 3 * len(results.runs)
    assert [forms[0] for forms in rows if not any(map(is_printed, forms))] == []
    questions = [prompt for prompt in results.turns["prompt"].unique() if prompt != MARKUP]
    texts = [*questions, *results.caveats, *page.locator("figure > :first-child, pre").all_text_contents()]
    assert [text for text in texts if not is_printed(text)] == []
    turns = len(results.runs[0].turns)
    columns = 4 if screen == LAPTOP else 2
    assert is_printed(f"This print has {turns} of the {turns} turns and {columns} of the {len(results.runs)} runs")


def luminance(colour):
    """By WCAG 2, from a computed `rgb(...)`."""
    shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


COLOURS = """() => [...document.querySelectorAll(
    "h1, h2, h3, p, li, pre, a, td, th, small, b, dt, dd, summary, .quiet, .expander, mark, .run-name, img"
)].map(node => {
    let behind = node;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    return [node.className || node.tagName, getComputedStyle(node).color, getComputedStyle(behind).backgroundColor];
})"""


@pytest.mark.parametrize("sweep", ["cache_sweep", "conversation"])
def test_both_themes_are_readable_and_charts_stay_on_white(sweep, open_report, request):
    page = open_report(request.getfixturevalue(sweep).path)
    page.fill("#search", "number")
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        for name, text, behind in set(map(tuple, page.evaluate(COLOURS))):
            darker, lighter = sorted(map(luminance, (text, behind)))
            if name == "IMG":
                assert behind == "rgb(255, 255, 255)"
            else:
                assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (theme, name)
                assert (luminance(behind) == darker) == (theme == "dark"), (theme, name)


@pytest.mark.usefixtures("unrendered_charts")
def test_a_swept_key_has_a_column_that_sorts_as_numbers(run, open_report):
    swept = ("sampling.temperature=0.7,0.25,1.5", "sampling.top_p=0.9,0.85", "prompts.limit=1")
    page = open_report(run(*swept, "sampling.max_new_tokens=2", "runner.report=true").path)
    page.locator("#summary").get_by_role("button", name="temperature").click()
    assert column(page, "summary", 2) == ["0.25", "0.25", "0.7", "0.7", "1.5", "1.5"]
    page.locator("#summary").get_by_role("button", name="top_p").click()
    assert column(page, "summary", 3) == ["0.85"] * 3 + ["0.9"] * 3


def test_tables_sort_and_answers_are_searched_and_marked(cache_sweep, open_report):
    page, comparison = open_report(cache_sweep.path), cache_sweep.comparison
    by_kl = comparison.sort_values("kl")["run_id"].map(cache_sweep.labels).tolist()
    for expected in (by_kl, by_kl[::-1]):
        page.get_by_role("button", name="KL, nats").click()
        assert column(page, "comparison", 1) == expected
    page.locator("#summary th").first.click()
    assert column(page, "summary", 1) == ["full", "h2o budget=8", "h2o budget=32", "sink budget=8", "sink budget=32"]

    assert (page.locator("article").count(), page.locator("#count").text_content()) == (20, "23 of 23 turns")
    page.get_by_role("button", name="Show more").click()
    assert (page.locator("article").count(), page.locator("#more").is_visible()) == (23, False)
    page.fill("#search", "NUMBER 7.")
    assert page.locator("#answers .prompt").all_text_contents() == ["Tell me of thing number 7."]
    responses = cache_sweep.turns.query("prompt_id == '7' and turn == 0")["response"].tolist()
    assert page.locator("#answers .answer").all_text_contents() == responses[:4]
    before, word = (
        page.locator("#answers .answer").nth(1).evaluate("answer => [...answer.childNodes].map(n => n.textContent)")[:2]
    )
    assert (responses[0].startswith(before), responses[0].startswith(before + word)) == (True, False)
    page.locator("#choosers select").nth(1).select_option(label="h2o budget=32")
    assert page.locator("#answers .answer").nth(1).text_content() == responses[4]
    page.fill("#search", responses[4])
    assert "Tell me of thing number 7." in page.locator("#answers .prompt").all_text_contents()
    page.fill("#search", "no such words")
    assert page.locator("#count").text_content() == "0 of 23 turns"
