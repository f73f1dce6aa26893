"""The page keeps to its size, says what it leaves out, and gives ways to read that which work."""

import json
import re
import shlex
from collections import Counter
from types import SimpleNamespace

import pytest

import harness
from harness.views.page.turns import PageTurns
from tests.driving import edit_journal, run_folder, write_prompts
from tests.internals import DisplayTable, Entry, write_page

TEN_MB = 10_000_000
LIMIT = 1_400_000  # in its place, so that a small sweep is too large
RUNS = 3
# The first category would fill the page by itself. A shell or a flag parser could misread each id.
CATEGORIES = {f"-{number}'$x=": "common" if number < 50 else f"rare {number % 2}" for number in range(70)}
SPLIT = [name for number, name in enumerate(CATEGORIES) if number % 10 == 9]  # only the first run is right
DIFFERING = [name for number, name in enumerate(CATEGORIES) if number % 10 == 8]  # all are wrong, in other words
FILLER = "😀" * 300  # each takes 12 bytes of the page, and two units of a string in its script


def prompt_of(name):
    return f"Start of {name}. {FILLER} The middle of {name}. {'And so on. ' * 150} End of {name}?"


def answer_of(name, run):
    figure = 7 if name in SPLIT and run == 0 else 8
    return f"So {FILLER} {'abc'[run] if name in DIFFERING else 'the same'} {FILLER} The answer is {figure}."


@pytest.fixture(scope="module")
def large(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    records = [{"id": name, "category": kind, "question": name, "answer": "7"} for name, kind in CATEGORIES.items()]
    prompts = write_prompts(folder / "p.jsonl", *records)
    sweep = ["sampling.temperature=0.5,1,1.5", "sampling.max_new_tokens=1", f"prompts.path={prompts}"]
    out = folder / "my out"
    results = harness.run(
        [f"model.name={tiny_folder}", "model.device=cpu", f"out='{out}'", "runner.report=false", *sweep]
    )
    for run in range(RUNS):

        def plant(turns, run=run):
            for turn in turns:
                name = turn["prompt_id"]
                response = f"<think>{FILLER} Thought {run}. {FILLER}</think>{answer_of(name, run)}"
                turn.update(prompt=prompt_of(name), response=response, finish_reason="eos")

        edit_journal(run_folder(results, run), plant)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.views.charts.saving.save_figures", lambda results: [])
        patch.setattr("harness.views.page.writing._MOST_BYTES", LIMIT)
        return harness.report(out)


def turns_on(page):
    return json.loads(page.locator("#answer-data").text_content())["turns"]


def test_a_large_sweep_s_page_has_a_telling_choice_and_says_so(large, open_report):
    assert 0.9 * LIMIT < (large.path / "report.html").stat().st_size <= LIMIT
    page = open_report(large.path)
    ids = [turn["id"] for turn in turns_on(page)]
    assert ids == [name for name in CATEGORIES if name in ids]
    assert {*SPLIT, *DIFFERING} < set(ids) < set(CATEGORIES)
    assert sorted(Counter(map(CATEGORIES.get, ids)).values())[:2] == [10, 10]

    notice = page.inner_text("#partial")
    assert f"shows {len(ids)} of the 70 turns, and they are not a fair sample" in notice
    assert ("cover only what is here" in notice, "its two ends" in notice) == (True, True)
    assert "in turn: first those that only some runs got right" in notice
    assert page.inner_text("#count") == f"{len(ids)} of {len(ids)} turns on this page"
    start, cut, end = re.split(
        r"\n\[\.\.\. ([\d,]+) characters cut.*\]\n", page.locator("#answers .prompt").first.text_content()
    )
    whole = prompt_of(ids[0])
    assert (whole.startswith(start), whole.endswith(end)) == (True, True)
    assert len(start) + int(cut.replace(",", "")) + len(end) == len(whole)


def test_answers_that_part_within_a_cut_are_not_called_the_same(large, open_report):
    page = open_report(large.path)
    page.check("#differing")
    assert page.inner_text("#count").startswith(f"{len(SPLIT) + len(DIFFERING)} of")
    page.fill("#search", f"Start of {DIFFERING[0]}")
    assert page.inner_text("#answers").count("differs from the first, at or after the cut") == RUNS - 1
    assert (page.locator("mark.divergence").count(), "same as" in page.inner_text("#answers")) == (0, False)


def test_the_page_s_command_and_its_python_give_a_turn_that_it_lacks_whole(large, open_report, cli):
    page = open_report(large.path)
    words = shlex.split(page.inner_text("#show"))
    name = words[-1].removeprefix("--id=")
    assert name in CATEGORIES.keys() - {turn["id"] for turn in turns_on(page)}
    status, printed, _ = cli(*words[1:])
    assert (status, printed.count(prompt_of(name)), printed.count("Reference: 7\n")) == (0, 1, 1)
    for run, label in enumerate(large.labels.values()):
        assert f"{label}\nReasoning: {FILLER} Thought {run}. {FILLER}\n{answer_of(name, run)}\nwrong · " in printed

    names = {}
    exec(page.inner_text("#show-python"), names)
    rows = names["rows"][["prompt", "final_response"]].to_numpy().tolist()
    assert rows == [[prompt_of(name), answer_of(name, run)] for run in range(RUNS)]
    with pytest.raises(harness.InputError, match="No run has a prompt with the id 5"):
        harness.read_turns(large.path, id=5)


def test_show_picks_a_turn_and_says_what_it_cannot_find(cache_sweep, cli):
    def headings(*flags):
        return re.findall(r"^\w+ turn .*", cli("show", cache_sweep.path, "--id", "3", *flags)[1], re.MULTILINE)

    names = ["1st turn (prompt 3, --turn 0)", "2nd turn (prompt 3, --turn 1)"]
    assert (headings(), headings("--turn", "1")) == (names, names[1:])
    for flags, message in (
        (["--id", "33"], "No run has a prompt with the id 33. They have 12 prompts"),
        (["--id", "3", "--turn", "2"], "its last is 1"),
        (["--id", "3", "--turn", "last"], "--turn takes a turn's number"),
        ([], "show PATH ... --id ID"),
    ):
        status, _, told = cli("show", cache_sweep.path, *flags)
        assert (status, message in " ".join(told.split())) == (2, True)


def test_the_turns_fit_any_room_and_then_leave_out_runs(run):
    results = run("seed=range(10)", "sampling.temperature=1", "prompts.limit=2", "sampling.max_new_tokens=1")
    turns = PageTurns(results)
    whole = turns.within(TEN_MB)
    seen = set()
    for room in (*range(0, len(whole.data), 97), len(whole.data) - 1):
        part = turns.within(room)
        assert (len(part.data) <= room, part.is_whole) == (True, False)
        if part.shown:
            data = json.loads(part.data)
            assert (len(data["turns"]), len(data["runs"])) == (part.shown, part.shown_runs)
        seen.add((part.shown, part.shown_runs))
    assert (whole.is_whole, {(0, 8), (1, 8), (4, 8)} <= seen) == (True, True)


def test_no_table_text_or_chart_makes_the_page_too_large(large, open_report, monkeypatch, tmp_path):
    rows = [[Entry(f"run {number} {'&' * 900}"), Entry("1", 1.0)] for number in range(1100)]
    table = DisplayTable("long", "Long", ["run"], ["value"], rows, "")
    monkeypatch.setattr("harness.views.page.writing.display_tables", lambda results: [table])
    monkeypatch.setattr(large, "path", tmp_path)
    monkeypatch.setattr(large, "caveats", ["😀" * (TEN_MB // 4)])
    (tmp_path / "figures").mkdir()
    for name, size in (("wide.png", TEN_MB), ("wide.pdf", 2_000_000), ("wide.csv", 1_900_000)):
        (tmp_path / "figures" / name).write_bytes(bytes(size))
    write_page(large, [SimpleNamespace(name="wide", title="Wide", caption="")])

    assert (tmp_path / "report.html").stat().st_size < TEN_MB
    page = open_report(tmp_path)
    shown = page.locator("#long tbody tr").count()
    assert f"Only the first {shown:,} of 1,100 rows fit this page" in page.inner_text("#tables .partial")
    assert "characters cut" in page.inner_text("#caveats")
    assert re.findall(r"figures/(\S+) is too large", page.inner_text("figcaption")) == ["wide.pdf", "wide.png"]
    assert page.locator("figure a").all_text_contents() == ["data"]
    assert f"shows {len(turns_on(page))} of the 70 turns" in page.inner_text("#partial")
