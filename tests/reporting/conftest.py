import shutil

import pytest
from playwright.sync_api import sync_playwright

import harness
from tests.driving import write_prompts

MARKUP = '</script><img src=x onerror="document.title=1"><!-- {{ 7*7 }} $x^$ &amp; 😀\u2028'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def column(page, table, number):
    """The texts in a column of a table on the page, counted from 1."""
    cells = page.locator(f"#{table} tbody td:nth-child({number})")
    return cells.evaluate_all("cells => cells.map(cell => cell.firstChild.data)")


@pytest.fixture(scope="session")
def cache_sweep(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("caches")
    records = [
        {"turns": [f"Tell me of thing number {n}.", "Go on."], "category": MARKUP if n % 2 else "plain"}
        for n in range(11)
    ]
    prompts = write_prompts(
        folder / "p.jsonl", {"id": "<b>id</b>", "turns": [MARKUP]}, *({"id": n} | r for n, r in enumerate(records))
    )
    sweep = ["cache=full,sink,h2o", "cache.budget=8,32", "sampling.max_new_tokens=6", f"prompts.path={prompts}"]
    return harness.run([f"model.name={tiny_folder}", "model.device=cpu", f"out={folder / 'out'}", *sweep])


@pytest.fixture(scope="session")
def budgets(tiny_folder, tmp_path_factory):
    """17 runs, without a page."""
    swept = ["cache=full,sink,window,h2o,tova", "cache.budget=8,12,16,24", "cache.schedule=every_token"]
    fixed = ["model.device=cpu", "runner.report=false", "sampling.max_new_tokens=3", "prompts.limit=2"]
    return harness.run([f"model.name={tiny_folder}", f"out={tmp_path_factory.mktemp('budgets')}", *fixed, *swept])


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop in this thread, which must be gone before other modules' tests start theirs."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=QUIET) as browser:
        yield browser


@pytest.fixture
def open_report(browser, with_page):
    """In Chromium with no network. Any error in its console, and any request for another file, fails the test."""
    faults = []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: "/report.html" in request.url or faults.append(request.url))

        def open_report(folder, unfolded=True, screen=None, place=""):
            if screen:
                page.set_viewport_size(screen)
            page.goto((folder / "report.html").as_uri() + place)
            if unfolded:
                page.evaluate("document.querySelectorAll('details[id]').forEach(fold => fold.open = true)")
            return page

        yield open_report
    assert not faults
