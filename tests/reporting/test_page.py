import re
import shutil

import pytest

from tests.reporting.conftest import MARKUP, column


def test_the_page_stands_alone_and_shows_markup_as_typed(cache_sweep, open_report, tmp_path):
    shutil.copy(cache_sweep.path / "report.html", tmp_path)
    page = open_report(tmp_path)
    assert page.locator("#answers .prompt").first.text_content() == MARKUP
    assert "prompt <b>id</b>" in page.locator("article small").first.text_content()
    assert (page.title().startswith("Report"), page.locator("article img, article b").count()) == (True, 0)
    assert page.locator("#rerun").text_content() == f"python run.py rerun {cache_sweep.path}"
    widths = page.locator("figure img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert (len(widths), all(widths)) == (len(list(cache_sweep.path.glob("figures/*.png"))), True)
    assert (page.locator("#unfinished").count(), "5 of 5 runs finished" in page.inner_text("header")) == (0, True)
    assert page.locator(".partial").count() == 0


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


def test_on_a_phone_answers_are_stacked_and_run_names_stay_in_view(cache_sweep, open_report):
    page = open_report(cache_sweep.path)
    page.set_viewport_size({"width": 375, "height": 700})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    boxes = [*page.locator("article").first.locator(".answer").all(), *page.locator("#choosers select:visible").all()]
    assert [box.bounding_box()["width"] > 300 for box in boxes] == [True] * 4

    name, last = (page.locator(f"#summary tbody td:{which}-child").first for which in ("first", "last"))
    before = name.bounding_box()["x"]
    assert last.bounding_box()["x"] > 375
    page.locator("#summary").evaluate("table => table.parentNode.scrollLeft = table.scrollWidth")
    box = name.bounding_box()
    assert box["x"] == before
    assert box["x"] + box["width"] <= last.bounding_box()["x"] < 375


def luminance(colour):
    """By WCAG 2, from a computed `rgb(...)`."""
    shares = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


COLOURS = """() => [...document.querySelectorAll("h1, p, li, pre, a, td, small, mark, .run-name, img")].map(node => {
    let behind = node;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    return [node.className || node.tagName, getComputedStyle(node).color, getComputedStyle(behind).backgroundColor];
})"""


def test_both_themes_are_readable_and_charts_stay_on_white(cache_sweep, open_report):
    page = open_report(cache_sweep.path)
    page.fill("#search", "thing")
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
