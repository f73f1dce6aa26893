import json
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from harness.metrics import BUILT_IN, Answer
from harness.metrics.builtin import stated_number
from harness.metrics.parsing import only_number
from tests.internals import mark
from tests.prompts.files import json_lines


def final_number(response, is_cut=False):
    return only_number(mark(response, ["0"], is_cut=is_cut).extracted or "")


@pytest.mark.parametrize(
    ("response", "number"),
    [
        ("She makes $1,234.50.", "1234.5"),
        ("It is 16-3", None),
        ("It is stage-3", "3"),
        ("So x = -5.", "-5"),
        ("A loss of -$20", "-20"),
        ("1,2,3", None),
        ("about .5 of it", "0.5"),
        ("Version 2. Then...7", "7"),
        ("It is 3/4 of a cup", "0.75"),
        ("It is 0\n#### 0\n\nQuestion: and 5 more?", "0"),
        ("#### 1. Add them\nThat gives 9", "9"),
        (r"So \boxed{\frac{1}{2}} in 3 steps", "0.5"),
        (r"\boxed{1{,}000}", "1000"),
        (r"\boxed{18 \text{ cm}^2}", "18"),
        (r"\boxed{\frac{-1}{2}}", "-0.5"),
        (r"\boxed{1\frac12}", "1.5"),
        (r"\boxed{1\,200}", "1200"),
        ("1 1/2 hours", "1.5"),
        ("It is \N{EN DASH}5", "-5"),
        ("2.5 million", "2500000"),
        ("I cannot say.", None),
    ],
)
def test_the_final_number_of_a_response(response, number):
    assert final_number(response) == (number and Fraction(number))


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "{:,}", "{:.2f}", "**{:,}**", "{} apples"]))
def test_a_number_is_found_however_it_is_written(number, form):
    assert final_number(f"First 12, then 7. The answer is {form.format(number)}.") == number
    assert stated_number(form.format(number)) == number


@pytest.mark.parametrize("response", ["5/0", "The answer is 5/0.", r"\boxed{\frac{5}{0}}"])
def test_a_division_by_zero_is_not_its_numerator(response):
    assert not BUILT_IN["final_number"].measure(Answer(response, ["5"]))
    assert BUILT_IN["final_number"].measure(Answer(response.replace("0", "1"), ["5"]))


def test_only_a_reference_that_states_a_number_has_one():
    for reference in ("Crick stated the dogma in 1958.", "3 or 4", "H2O", "x = y + 1", "2024-03-01", "Paris"):
        assert stated_number(reference) is None, reference


def test_each_gsm8k_solution_is_right_by_its_own_reference_and_by_no_other(shared):
    solutions = [record["answer"] for record in json_lines(shared / "data" / "gsm8k_test_200.jsonl")]
    numbers = [int(solution.split("#### ")[1].replace(",", "")) for solution in solutions]
    assert [stated_number(solution) for solution in solutions] == numbers
    for solution, number in zip(solutions, numbers, strict=True):
        assert BUILT_IN["final_number"].measure(Answer(solution, [solutions[0]])) == (number == numbers[0])


@pytest.mark.parametrize(
    ("response", "reference", "exact", "contained"),
    [
        (" **paris**.\n", "Paris", True, True),
        ("It is Paris, I think", "paris.", False, True),
        ("A comparison", "Paris", False, False),
        ("42, 4.5, -4, 0.4, 3/4 or 4,000", "4", False, False),
        ("$1,200 in all", "1200", False, True),
        ("It is 4.00.", "Half of 8\n#### 4", False, True),
        ("5", "-5", False, False),
        ("C", "C++", False, False),
        ("It is a cat, so B", "A", False, False),
        ("首都是北京市", "北京", False, True),
        ("", "?", False, False),
    ],
)
def test_exact_match_and_contains(response, reference, exact, contained):
    answer = Answer(response, ["something else", reference])
    assert (BUILT_IN["exact_match"].measure(answer), BUILT_IN["contains"].measure(answer)) == (exact, contained)


def test_repetition_and_diversity_by_hand():
    assert BUILT_IN["repetition"].measure(Answer("", response_ids=[1, 2, 1, 2, 1, 2, 1])) == 0.5
    assert BUILT_IN["repetition"].measure(Answer("", response_ids=[1, 1])) == 0
    others = [[1, 2, 3], [7, 8], [1, 2, 4]]
    assert BUILT_IN["diversity"].measure(Answer("", response_ids=[1, 2, 3], other_samples=others)) == 0.5


def test_the_tables_hold_each_turn_s_metrics_and_their_means(run, tmp_path):
    common = ("sampling.max_new_tokens=12", "sampling.temperature=1")
    (path := tmp_path / "p.jsonl").write_text("".join(f'{{"prompt": "Say {n}"}}\n' for n in range(30)))
    first = run(f"prompts.path={path}", *common).turns
    said = first["response"]
    numbers = list(map(final_number, said, first["finish_reason"] == "length"))
    right = [number is not None and number.denominator == 1 and n % 3 > 0 for n, number in enumerate(numbers)]
    references = [str(number) if is_right else "-123456" for number, is_right in zip(numbers, right, strict=True)]
    path.write_text(
        "".join(json.dumps({"prompt": f"Say {n}", "answer": text}) + "\n" for n, text in enumerate(references))
    )

    results = run(f"prompts.path={path}", *common)
    turns, (summary,) = results.turns, results.summary.to_dict("records")
    assert 0 < sum(right) < 30
    assert list(turns["correct"]) == list(turns["final_number"]) == right
    wilson = binomtest(sum(right), 30).proportion_ci(method="wilson")
    assert [summary[f"accuracy{end}"] for end in ("", "_low", "_high")] == pytest.approx([np.mean(right), *wilson])
    assert list(turns["length"]) == list(turns["response_tokens"])
    assert summary["truncated"] == (turns["finish_reason"] == "length").mean()
    losses = results.tokens.groupby("prompt_id", sort=False)["nll"].mean()
    assert list(turns["mean_logprob"]) == pytest.approx(list(-losses))
    assert summary["mean_logprob_low"] < summary["mean_logprob"] < summary["mean_logprob_high"]
    assert np.isnan(summary["diversity"])
    assert any("The length limit cut" in caveat for caveat in results.caveats)

    (tmp_path / "references").write_text("\n".join(references))
    answers = "\n".join(" ".join(text.split()) for text in said).encode()
    command = [sys.executable, "-m", "sacrebleu", tmp_path / "references", "-m", "chrf", "-sl", "-b", "-w", "4"]
    printed = subprocess.run(command, input=answers, capture_output=True, check=True).stdout
    assert list(turns["chrf"]) == pytest.approx(list(map(float, printed.split())), abs=1e-4)


def test_samples_are_diverse_only_when_sampled(run):
    summary = run(
        "prompts.limit=2", "sampling.max_new_tokens=8", "sampling.samples=3", "sampling.temperature=0,2"
    ).summary
    assert summary["diversity"][0] == 0
    assert summary["diversity"][1] > 0.5
    assert summary["chrf"].isna().all()
