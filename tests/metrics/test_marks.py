"""One answer, extracted and marked; and the figures of several samples."""

import itertools
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.metrics import BUILT_IN, Answer, Kind, builtin
from harness.metrics.marks import Mark
from harness.metrics.requested import majority, pass_at
from harness.views.answers import answers_by_run
from harness.views.charts.heat_maps import by_category_and_turn
from tests.driving import edit_journal, run_folder, write_prompts
from tests.internals import display_tables, headline, mark, pivot
from tests.prompts.files import json_lines

pytestmark = pytest.mark.usefixtures("unrendered_charts")

FRUIT = "Which is a fruit?\nA. Leek\nB. Plum\nC. Kale\nD. 4\nAnswer:"


@pytest.fixture
def answered(run, tmp_path):
    """Runs records through a sweep, and then puts `respond(run, turn)` in place of each response."""

    def answered(records, respond, *overrides):
        path = write_prompts(tmp_path / "set.jsonl", *records)
        results = run(f"prompts.path={path}", "sampling.max_new_tokens=1", *overrides)
        for number in range(len(results.runs)):

            def answer(turns, number=number):
                for turn in turns:
                    turn["response"] = respond(number, turn)

            edit_journal(run_folder(results, number), answer)
        return harness.load(results.path)

    return answered


def test_every_shared_case_gets_its_mark_in_one_mixed_set(shared, answered):
    cases = {case["id"]: case for case in json_lines(shared / "cases" / "answers.jsonl")}
    records = [{"id": name, "prompt": "Well?", "reference": case["reference"]} for name, case in cases.items()]
    results = answered(records, lambda _, turn: cases[turn["prompt_id"]]["response"])
    turns = results.turns.set_index("prompt_id")
    marks = turns["correct"].astype(object).where(turns["correct"].notna(), None)
    assert marks.to_dict() == {name: case["right"] for name, case in cases.items()}
    assert list(turns["extracted_answer"][["numbers-root", "boxed-listed", "thinking-wrong"]]) == [
        r"5\sqrt{3}",
        "D",
        "Cusco",
    ]
    assert not any("failed" in caveat for caveat in results.caveats)


def test_math500_s_solutions_are_right_for_their_own_answers_only(shared):
    problems = json_lines(shared / "data" / "math500.jsonl")
    assert sum(mark(one["solution"], [one["answer"]], one["problem"]).correct for one in problems) == 500
    for one, following in itertools.pairwise([*problems, problems[0]]):
        if mark(one["solution"], [following["answer"]], following["problem"]).correct:
            assert one["answer"] == following["answer"].removeprefix("x=")


def test_marks_agree_with_gsm8k_s_own(shared):
    records = json_lines(shared / "data" / "gsm8k_solutions_200.jsonl")
    solved = [(record, model) for record in records for model in record.values() if isinstance(model, dict)]
    marks = [mark(model["solution"], [record["ground_truth"]]).correct for record, model in solved]
    assert len(marks) == 800
    assert marks == [model["is_correct"] for _, model in solved]


@pytest.mark.parametrize(
    ("response", "reference", "extracted", "correct"),
    [
        (r"The side is 5\sqrt{3}.", "3", r"5\sqrt{3}", False),
        ("There are $2^{10}$ ways.", "10", "2^{10}", False),
        ("There are 2^{10} ways.", "1024", "2^{10}", True),
        ("It is 6π.", "6", "6π", False),
        (r"\boxed{2k}", "2", "2k", False),
        (r"\boxed{2}", "2k", "2", False),
        ("It costs $5 and then $7.", "7", "7", True),
        ("So $x$ is 5, and $y$ is not.", "5", "5", True),
        ("The answer is 3 + 4 = 7.", "7", "7", True),
        (r"We get $x = \frac{2}{4}$.", r"\frac12", r"\frac{2}{4}", True),
        ("The answer is (1, 4).", "(4,1)", "(1, 4)", False),
        (r"\boxed{1} or \boxed{2", "1", "1", True),
        ("It was 2020.", "2024-03-01", "It was 2020", False),
        ("3, 2, 1", "1, 2, 3", "3, 2, 1", False),
        ("As everyone knows, the capital of Norway is Oslo, on a fjord.", "Oslo", ..., True),
        ("It is not Oslo but Bergen.", "Oslo", ..., False),
        ("Oslo comes to mind.\nAnswer: Bergen", "Oslo", "Bergen", False),
        ("No, although some say yes.", "yes", "no", False),
        ("One might say no, but I say yes.", "Yes", "yes", True),
        ("That is not true.", "true", "false", False),
        ("Beatles", "The Beatles", "The Beatles", True),
        ("", "4", None, False),
        ("Anything", "It depends on who is asking, and on why.", None, None),
    ],
)
def test_an_answer_is_extracted_by_the_kind_of_its_reference(response, reference, extracted, correct):
    found = mark(response, [reference])
    assert found.correct == correct
    assert extracted in (..., found.extracted)


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        *((text, "B") for text in ("b", "B.", "**B. Plum**", "B) Plum is a fruit, unlike A.", "A plum is a fruit.")),
        *((text, "B") for text in ("I think it is B", "The answer is:\n\n(b)", "Option B is correct, and C is not.")),
        *((text, "B") for text in (" B\n\nWhich is blue?\nAnswer: C", r"\boxed{\text{B}}", "The answer is a plum.")),
        ("The answer is 4.", "D"),
        *((text, None) for text in ("A. Leek\nB. Plum\nC. Kale", "Answer: A or B", "A fruit is sweet.", "E")),
    ],
)
def test_the_letter_of_a_choice(response, letter):
    assert mark(response, ["B"], FRUIT).extracted == letter


@given(st.text(alphabet="\\boxed{}$^_ 01.,-eAB(#\n", max_size=30), st.sampled_from(["4", "B", "Oslo", "yes"]))
def test_no_text_makes_a_mark_or_a_metric_raise(text, other):
    for response, reference in ((text, other), (other, text)):
        assert mark(response, [reference]).correct in (True, False, None)
        for name in ("exact_match", "contains", "final_number", "f1", "rouge_l"):
            assert 0 <= (BUILT_IN[name].measure(Answer(response, [reference])) or 0) <= 1


def test_f1_and_rouge_l_by_hand():
    answer = Answer("The cat sat on a mat, the cat!", ["dog", "A cat sat; mat on"])
    assert BUILT_IN["f1"].measure(answer) == pytest.approx(2 * 4 / (5 + 4))
    assert BUILT_IN["rouge_l"].measure(answer) == pytest.approx(2 * 3 / (8 + 5))
    assert BUILT_IN["rouge_l"].measure(Answer("首都是北京", ["北京"])) == pytest.approx(4 / 7)


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [("नई किताब", "नई कातिब", 0.5), ("cafe\u0301 noir", "café noir", 1), ("a_b \u2764\ufe0f", "a b", 1)],
)
def test_rouge_l_keeps_a_word_s_combining_marks(response, reference, expected):
    assert BUILT_IN["rouge_l"].measure(Answer(response, [reference])) == expected


CAPITALS = [{"id": number, "prompt": f"Capital {number}?", "reference": f"Town{'x' * number}"} for number in range(12)]
WORDINGS = "prompts.format='{prompt}','Say: {prompt}'"


def test_a_wordy_right_setting_beats_a_brief_wrong_one(answered):
    def respond(number, turn):
        wordy = f"Well, as far as anybody knows, the capital has always been {turn['references'][0]}, a fine place."
        return wordy if number else turn["references"][0] + "y"

    results = answered(CAPITALS, respond, WORDINGS)
    assert results.summary["chrf"].idxmax() == 0
    assert list(results.ranking.iloc[0][["metric", "setting", "mean"]]) == ["accuracy", "format=Say: {prompt}", 1]
    assert headline(harness.compare(results.path, metric="chrf")).startswith("No setting is named the best by chrf")


def test_chrf_ranks_sentences_and_neither_code_nor_mt_bench(answered, shared):
    def ranked_by(records):
        results = answered(records, lambda number, turn: "Yes" * number, "sampling.repetition_penalty=1,2")
        return results.main_metric, " ".join(results.caveats)

    assert ranked_by([record | {"reference": "The ferry left at dawn today."} for record in CAPITALS])[0] == "chrf"
    metric, caveats = ranked_by([record | {"reference": "    x = a + b\n    return x\n"} for record in CAPITALS])
    assert (metric, "the references are code" in caveats) == (None, True)
    metric, caveats = ranked_by(json_lines(shared / "data" / "mt_bench.jsonl")[20:40])
    assert (metric, "MT-Bench is scored by a judge" in caveats) == (None, True)


def test_mt_bench_s_hints_give_no_marks_and_no_figure_in_the_tables(answered):
    def study(ids):
        records = [{"question_id": id_, "category": "math", "turns": ["2 + 2?"], "reference": ["4"]} for id_ in ids]
        results = answered(records, lambda number, turn: "4", "sampling.repetition_penalty=1,2")
        return results, {heading for table in display_tables(results) for heading in table.headings}

    results, headings = study(range(111, 114))
    assert results.summary["accuracy"].isna().all()
    assert results.turns["correct"].isna().all()
    assert headings.isdisjoint({"accuracy", "chrf", "exact_match", "contains", "f1"})
    with pytest.raises(harness.InputError, match="MT-Bench's are only hints"):
        harness.compare(results.path, metric="accuracy")

    # MT-Bench's question 81 is not one of math, so this is a user's own file.
    results, headings = study([81, 111])
    assert list(results.summary["accuracy"]) == [1, 1]
    assert "accuracy" in headings


def test_sorted_words_are_ranked_by_their_marks_and_other_lists_by_nothing(answered):
    words = [[f"{letter}word{'x' * number}" for letter in "abcdefg"] for number in range(12)]
    records = [
        {"id": number, "prompt": f"Sort: {' '.join(reversed(listed))}", "reference": " ".join(listed)}
        for number, listed in enumerate(words)
    ]

    def respond(number, turn):
        first, second, *rest = turn["references"][0].split()
        wordy = f"Going by the first letter of each, as a dictionary would, the order is {first}, {second}, "
        return wordy + ", ".join(rest) if number else " ".join([second, first, *rest])

    results = answered(records, respond, WORDINGS)
    assert list(results.summary["accuracy"]) == [0, 1]
    assert (results.summary["chrf"].idxmax(), results.main_metric) == (0, "accuracy")
    assert harness.compare(results.path, metric="chrf").main_ranking.unfit

    results = answered([record | {"prompt": "Name seven words."} for record in records], respond, WORDINGS)
    assert (results.main_metric, "the references are lists" in " ".join(results.caveats)) == (None, True)


def rating(answer):
    if answer.prompt_id == "2":
        raise ZeroDivisionError("no verdict")
    return {"0": 1, "1": 2, "3": 1, "4": 11}[answer.prompt_id]


rating.kind = Kind(1, 10)


def test_a_metric_that_raises_loses_only_that_value_and_its_interval_stays_in_its_range(answered, monkeypatch):
    monkeypatch.setattr(builtin, "squad_words", lambda text: [1 / len(text)])
    results = answered(CAPITALS[:5], lambda _, turn: "x" * int(turn["prompt_id"]))
    results = harness.report(results.path, metrics=[rating])
    assert list(results.turns["rating"].fillna(0)) == [1, 2, 0, 1, 0]
    assert list(results.turns["f1"].isna()) == [True, False, False, False, False]
    assert results.summary["rating_low"][0] == 1
    caveats = " ".join(harness.load(results.path).caveats)
    assert "2 turns, the first of them prompt 2, turn 0: ZeroDivisionError: no verdict\nIt was raised in" in caveats
    assert "The metric f1 has no value where it failed" in caveats


def test_a_user_s_metric_keeps_a_name_that_is_now_built_in(answered):
    results = answered(CAPITALS[:2], lambda *_: "Town")
    namesakes = {name: lambda answer: 7 for name in ("f1", "reasoning_tokens", "pass_at_1", "answered")}
    results = harness.report(results.path, metrics=namesakes)
    assert (results.turns[list(namesakes)] == 7).all(axis=None)
    assert (results.summary[list(namesakes)] == 7).all(axis=None)


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(marks, k):
    k = min(k, len(marks))
    assert pass_at(k, sum(marks), len(marks)) == pytest.approx(fmean(map(any, itertools.combinations(marks, k))))


def test_a_vote_pools_equal_values_and_shares_a_tie():
    def vote(*answers):
        return majority([mark(f"\\boxed{{{answer}}}" if answer else "No idea", ["0.5"]) for answer in answers])

    assert vote("1/2", r"\frac{2}{4}", "0.50", "3", "3") == 1
    assert vote("0.5", "3", None, None) == 0.5
    assert vote(None) == majority([Mark()]) == 0


def agreement(answer):
    assert len(answer.other_responses) == len(answer.other_samples) == 5
    return answer.other_extracted_answers.count(answer.extracted_answer)


def test_pass_at_k_can_be_the_report_s_main_metric(answered):
    records = [{"id": name, "category": name, "prompt": "2 + 2?", "reference": "4"} for name in ("some", "none")]

    def respond(_, turn):
        return "4" if (turn["prompt_id"], turn["sample_index"]) == ("some", 0) else "5"

    results = answered(records, respond, "sampling.samples=2", "sampling.temperature=1,2")
    (chart,) = by_category_and_turn(harness.compare(results.path, metric="pass_at_2"))
    assert chart.data.groupby("category")["pass_at_2"].mean().to_dict() == {"some": 1, "none": 0}


def test_the_summary_has_pass_at_k_and_the_majority_with_intervals(answered):
    said = {"0": "444555", "1": "455555", "2": "555666", "3": "444456"}
    records = [{"id": name, "prompt": "2 + 2?", "reference": "4"} for name in said]
    sampled = ("sampling.samples=6", "sampling.temperature=1,2")
    results = answered(records, lambda _, turn: f"It is {said[turn['prompt_id']][turn['sample_index']]}.", *sampled)
    row = results.summary.iloc[0]
    assert list(row[["pass_at_1", "accuracy", "pass_at_6"]]) == pytest.approx([8 / 24, 8 / 24, 3 / 4])
    assert row["pass_at_2"] == pytest.approx((12 + 5 + 0 + 14) / 15 / 4)
    assert row["majority_accuracy"] == (0.5 + 0 + 0 + 1) / 4
    for name in ("pass_at_4", "majority_accuracy"):
        assert 0 <= row[f"{name}_low"] < row[name] < row[f"{name}_high"] <= 1
    assert "pass_at_2" not in results.turns
    assert harness.compare(results.path, metric="pass_at_4").ranking["mean"][0] == pytest.approx(row["pass_at_4"])
    assert list(harness.report(results.path, metrics=[agreement]).turns["agreement"][6:12]) == [0, 4, 4, 4, 4, 4]


SUMS = [{"id": number, "prompt": f"What is {number} + 30?", "reference": f"{number + 30}"} for number in range(20)]


@pytest.mark.parametrize(("silent", "could_reverse"), [(16, True), (4, False)])
def test_unanswered_turns_are_told_from_wrong_ones_everywhere(answered, silent, could_reverse):
    def respond(number, turn):
        prompt = int(turn["prompt_id"])
        if number and prompt < silent:
            return "It is 7 or 8."
        return turn["references"][0] if prompt >= (16 if number else 2) else "It is 99."

    results = answered(SUMS, respond, WORDINGS)
    assert list(results.summary["accuracy"]) == [0.9, 0.2]
    assert list(results.summary["answered"]) == list(results.ranking["answered"]) == [1, (20 - silent) / 20]
    unanswered = results.turns[results.turns["extracted_answer"].isna()]
    assert list(unanswered["correct"]) == [False] * silent
    assert ("Unanswered turns alone could reverse" in headline(results)) == could_reverse
    with_accuracy = [table for table in display_tables(results) if "accuracy" in table.headings]
    assert ["answered" in table.headings for table in with_accuracy] == [True] * 3
    assert f"{100 - 5 * silent:.1f}% to 100.0% were answered" in pivot(results, ["setting"], None, ["accuracy"]).caption
    second = answers_by_run(results)[1]
    marks = [second.answer(key).mark for key in second.rows]
    assert marks == ["unanswered"] * silent + ["wrong"] * (16 - silent) + ["right"] * 4


def test_an_unanswered_sample_may_hide_a_pass(answered):
    def respond(number, turn):
        if number and turn["sample_index"]:
            return "No idea."
        return "99" if number or turn["prompt_id"] == "0" else turn["references"][0]

    results = answered(SUMS[:4], respond, "sampling.samples=2", "sampling.temperature=1,2")
    assert "Unanswered" not in headline(results)  # at best 50% against 75%
    assert "Unanswered" in headline(harness.compare(results.path, metric="pass_at_2"))
