"""RULER's and LongBench's own scores."""

import json
import sys

import pytest

import harness
from harness import InputError
from harness.metrics import BUILT_IN, Answer
from harness.metrics.benchmarks import LONGBENCH_SETS
from tests.driving import edit_journal, run_folder, write_prompts
from tests.prompts.files import json_lines

pytestmark = pytest.mark.usefixtures("unrendered_charts")


def score(benchmark, task, response, references, **meta):
    answer = Answer(response, references, category=task, meta={"benchmark": benchmark, **meta})
    return BUILT_IN[benchmark].measure(answer)


def test_each_answer_gets_the_score_that_longbench_s_scorer_gave_it(shared):
    rows = json_lines(shared / "reference" / "longbench_scores.jsonl")
    assert {row["dataset"] for row in rows} == set(LONGBENCH_SETS)
    scores = [
        score("longbench", row["dataset"], row["pred"], row["answers"], all_classes=row["all_classes"]) for row in rows
    ]
    assert scores == pytest.approx([row["score"] for row in rows], abs=5.1e-5)


@pytest.mark.parametrize(
    ("task", "response", "references", "expected"),
    [
        ("niah_single_1", "It is 1234567.", ["1234567"], 1),
        ("niah_single_1", "It is 123456.", ["1234567"], 0),
        ("niah_single_1", "It is 912345678.", ["1234567"], 1),
        ("niah_multivalue", "11, 44 and 22", ["11", "22", "33", "44"], 0.75),
        ("vt", "abcde and FGHIJ", ["ABCDE", "fghij", "KLMNO"], 2 / 3),
        ("cwe", "", ["fig", "pear"], 0),
        ("qa_1", "In NORMANDY.", ["France", "Normandy"], 1),
        ("qa_2", "In Spain.", ["France", "Normandy"], 0),
    ],
)
def test_ruler_s_score_is_the_share_found_or_for_a_question_any(task, response, references, expected):
    assert score("ruler", task, response, references) == pytest.approx(expected)


def test_neither_scores_other_prompts():
    for name in ("ruler", "longbench"):
        assert BUILT_IN[name].measure(Answer("Oslo", ["Oslo"], category="qasper")) is None


@pytest.fixture
def longbench(tmp_path):
    """Gives the overrides that run summaries in LongBench's layout."""
    (tmp_path / "dataset2prompt.json").write_text(json.dumps({"multi_news": "Sum up: {context}"}))
    (tmp_path / "dataset2maxlen.json").write_text(json.dumps({"multi_news": 1}))
    common = {"dataset": "multi_news", "input": "", "all_classes": None, "answers": ["The ferry left at dawn today."]}
    path = write_prompts(tmp_path / "multi_news.jsonl", *(common | {"context": f"Day {day}."} for day in range(8)))
    return "prompts=longbench", f"prompts.path={path}", f"prompts.protocol_dir={tmp_path}"


@pytest.fixture
def ruler(tmp_path):
    """Gives the overrides that run needles in RULER's layout, whose references are too long for a mark."""
    common = {"outputs": ["The ferry left at dawn today."], "length": 20}
    records = (common | {"input": f"Day {day}. What is it?", "index": day} for day in range(8))
    path = write_prompts(tmp_path / "niah_single_1.jsonl", *records)
    return "prompts=ruler", f"prompts.path={path}", "sampling.max_new_tokens=1"


@pytest.mark.parametrize("name", ["ruler", "longbench"])
def test_each_ranks_its_own_benchmark(name, run, request):
    results = run(*request.getfixturevalue(name), "sampling.repetition_penalty=1,2")

    def answer_rightly(turns):
        for turn in turns:
            turn["response"] = turn["references"][0]

    edit_journal(run_folder(results, 1), answer_rightly)
    ranked = harness.compare(results.path, metric=name).main_ranking
    assert ranked.unfit is None
    assert list(ranked.table["mean"]) == pytest.approx([1, 0])


def test_longbench_without_its_extra_is_refused_before_it_runs(longbench, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "rouge", None)
    with pytest.raises(InputError, match=r"scoring multi_news needs .* pip install '\.\[longbench\]'"):
        run(*longbench)


def test_scoring_a_saved_run_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "jieba", None)
    with pytest.raises(InputError, match=r"scoring dureader needs .* pip install '\.\[longbench\]'"):
        score("longbench", "dureader", "北京", ["北京"])
    assert score("longbench", "qasper", "Oslo", ["Oslo"]) == 1
