"""A response's last committed answer is marked, and one with no answer or several is unanswered."""

import gzip
import json
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.metrics.marks import algebra
from tests.internals import mark
from tests.prompts.files import json_lines

METAL = "Which of these is a metal?\nA. Chalk\nB. Tin\nC. Amber\nD. Slate"
RIGHT, WRONG, UNANSWERED = "right", "wrong", "unanswered"


def outcome(response, reference, prompt="Solve it.", **options):
    found = mark(response, [reference], prompt, **options)
    return UNANSWERED if found.extracted is None else RIGHT if found.correct else WRONG


def test_every_shared_case_gets_its_mark(shared):
    cases = json_lines(shared / "cases" / "marks.jsonl")
    marks = {case["id"]: mark(case["response"], [case["reference"]], case["question"]).correct for case in cases}
    assert marks == {case["id"]: case["right"] for case in cases}


def test_marks_agree_with_the_published_ones_of_big_bench_hard(shared):
    with gzip.open(shared / "data" / "bbh_recorded.jsonl.gz", "rt", encoding="utf-8") as file:
        answers = list(map(json.loads, file))
    agreed = [mark(one["response"], [one["reference"]], one["question"]).correct == one["right"] for one in answers]
    assert len(agreed) == 1000
    assert sum(agreed) >= 980


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        *((text, "B") for text in ("A: Tin", "A: B", "A: (B) Tin", "A: Let me see.\nTin is one.", "A: It is tin.")),
        *((text, "A") for text in ("A: Chalk", "A:", "A", "A. Chalk", "(A) Chalk is soft, unlike tin.")),
        ("A: Chalk is a rock.\nB: Tin is a metal.\nC: Amber is a resin.\nI pick B.", "B"),
        ("A. Chalk is a rock.\nB. Tin is a metal.\nC. Amber is a resin.\nD. Slate is a rock.\n\nB", "B"),
        ("A. Chalk: no.\nB. Tin: yes.\nC. Amber: no.", "B"),
        ("A. Chalk is a rock, so no. B. Tin is a metal. Therefore B.", "B"),
        ("A. Chalk is a rock.\n\nSo the metal is B.", "B"),
        ("So chalk is out.\nAmber is the only resin.\nThe one metal here is tin.", "B"),
        ("Tin is a metal. Chalk is a rock.", None),
        ("Option (B) is the best fit. Option (A) is a rock.", "B"),
        ("**(B) Tin** is the closest. It shines more than (D).", "B"),
        ("The answer is A. Wait, that is a rock. It is B.", "B"),
        ("The answer is B. Wait, let me check: (A) is a rock. Yes.", "B"),
        (r"\boxed{\text{Sn}}, so the answer is B.", "B"),
        ("\\boxed{A}\n\nAnswer: B", "B"),
        (r"\boxed{\text{(B) Tin}}", "B"),
        (r"$\text{Answer: B}$", "B"),
        ("Answer: B\nA metal conducts.", "B"),
        ("The answer is B. A metal conducts.", "B"),
        *(
            (text, "B")
            for text in ("答案\uff1aB", "选B。", "La respuesta correcta es B.", "Die Antwort ist B.", "答えはBです。")
        ),
        *((text, None) for text in ("Answer: B and C", "Answer: B/C", "B, C", "Answer: BC", r"\boxed{B, C}")),
        *((text, None) for text in (r"\boxed{B} or \boxed{C}", "It could be (B) or (D).", "Both B and C are right.")),
        *((text, None) for text in ("Answer: (B) Tin or (C) Amber", "It is tin or amber.", "Is it B?")),
        *(
            (text, None)
            for text in ("We need a plan B here.", "Answer: Definitely not sure.", "I can't say if it is B.")
        ),
        ("The answer is A. Wait, that is wrong.", None),
        ("It melts at 232 C.", None),
        ("It's B. A and C are wrong.", "B"),
    ],
)
def test_a_choice(response, letter):
    assert mark(response, ["B"], METAL).extracted == letter


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        (r"\boxed{\text{Answer: } 12}", "12", RIGHT),
        (r"$\textbf{Final answer: } \frac{3}{8}$", "0.375", RIGHT),
        ("\\[\n\\text{Answer: } x + 1\n\\]", "1+x", RIGHT),
        ("The sum is $a+b$.", "b + a", RIGHT),
        ("So the limit is $e$.", "$e$", RIGHT),
        (r"It grows to $\infty$.", r"\infty", RIGHT),
        ("The result is x + y.", "x+y", RIGHT),
        (r"So the ratio is $\frac{b}{a}$.", r"\frac{a}{b}", WRONG),
        ("She makes 18 dollars. Would you like 3 more examples?", "18", RIGHT),
        ("She makes 18 dollars. Note that this assumes 7 days.", "18", RIGHT),
        ("So she makes 18. To check, 18 / 2 = 9.", "18", RIGHT),
        ("The answer is 18.\n\nThere were 3 steps.", "18", RIGHT),
        ("You start with 20. You have 18 left.", "18", RIGHT),
        ("I can't be sure, but it is 18.", "18", RIGHT),
        ("There are 5 facts. I do not know the answer.", "5", UNANSWERED),
        ("There is not enough information in the 5 facts.", "5", UNANSWERED),
        ("Is it 5?", "5", UNANSWERED),
        ("It takes 5 bolts in all: 2 blue and 3 white.", "5", RIGHT),
        ("So 60% of them (12 out of 20) dance.", "60", RIGHT),
        ("He is 45, which is 30 years older than Tom.", "45", RIGHT),
        ("Taking 7 from 16, she has 9.", "9", RIGHT),
        ("She makes $18.\n\nHere's why: 9 are left to sell.", "18", RIGHT),
        ("First, 9 * 2 = 18. Next, we subtract the", "18", UNANSWERED),
        (r"\boxed{1.6 \times 10^{-19}\,\mathrm{C}}", "1.6e-19", RIGHT),
        ("Sorry, I don't know. There are 5 unknowns.", "5", UNANSWERED),
        ("The answer is greater than 5.", "5", UNANSWERED),
        ("It ended on September 2, 1945, after 6 years.", "1945", RIGHT),
        ("The answer is 18. Sorry, I meant 20.", "20", RIGHT),
        (r"One root is $\boxed{2}$, and the other is $\boxed{5}$.", "2, 5", RIGHT),
        ("Zusammen sind es 1.200 Euro.", "1200", RIGHT),
        ("It is 1.200 m long.", "1200", WRONG),
        *((text, "5", UNANSWERED) for text in ("It is 4 or 5.", "It is between 4 and 5.", "Answer: 5 or maybe 6")),
        *((text, "5", UNANSWERED) for text in ("Either 5 apples or 6 apples.", r"\boxed{5}, \boxed{6}")),
        ("It could be 4, 5 or 6.", "6", UNANSWERED),
        ("It could be 4. It could also be 5.", "5", UNANSWERED),
        (r"\boxed{18}. Hmm, wait. I forgot the tax. It is 20.", "20", RIGHT),
        ("The answer is 18. Wait, let me check: 18 / 2 = 9. Yes, that is right.", "18", RIGHT),
        ("The answer is 18. No, it is 20.", "20", RIGHT),
        ("The answer is 18. Wait, that is wrong.", "18", UNANSWERED),
        (r"So $\boxed{\sqrt{2}}$. The answer is approximately 1.41.", r"\sqrt2", RIGHT),
        (r"We get \boxed{9} eggs, so she makes \boxed{18}.", "18", RIGHT),
        (r"\boxed{5}, that is \boxed{5.0}", "5", RIGHT),
        (r"The roots are $\boxed{5}$ and $\boxed{2}$.", "2, 5", RIGHT),
        (r"$\boxed{1}$, $\boxed{2}$, and $\boxed{5}$", "2, 5", WRONG),
        ("So x = -1 or x = 4.", "-1, 4", RIGHT),
        ("The roots are 2 and 5.", "2, 5", RIGHT),
        ("The roots are 2 and 5.", "5", UNANSWERED),
        *(
            (text, "4", UNANSWERED)
            for text in (r"So \boxed{4", r"It is \boxed{\frac{4}{", "Half of 8 is 4, which we add to")
        ),
        ("The answer is 4 +", "4", UNANSWERED),
        ("The answer is (4,", "4", UNANSWERED),
        ("The answer is 4, because the", "4", RIGHT),
        (r"\boxed{4}. Again, it is \boxed{", "4", RIGHT),
        (r"\boxed{4 \times 10^{-7}}", "0.0000004", RIGHT),
        (r"\boxed{\frac{\sqrt{8}}{2 \cdot 10^{9}}}", r"\frac{\sqrt{2}}{10^{9}}", RIGHT),
        (r"\boxed{\frac{\sqrt{3}}{10^{20}}}", r"\frac{\sqrt{2}}{10^{20}}", WRONG),
        (r"\boxed{0}", "1e-9", WRONG),
        (r"\boxed{10^{-8}}", "1e-9", WRONG),
        ("The speed is 3 x 10^8 m/s.", "300000000", RIGHT),
        ("The charge is 1.6 \u00d7 10⁻¹⁹ C.", "1.6e-19", RIGHT),
        (r"\boxed{4.5 \times 10^{33} \, \mathrm{erg/s}}", "4.5e33", RIGHT),
        (r"It is $6 \times 10^{23}\ \text{mol}^{-1}$.", "6e23", RIGHT),
        (r"\boxed{3 \times 10^{8} \text{ m/s}}", r"3 \times 10^8", RIGHT),
        (r"\boxed{9.8 \text{ m/s}^2}", "9.8", RIGHT),
        ("所以答案是18。", "18", RIGHT),
        ("她每天赚18美元。\n\n问题\uff1a汤姆有5支笔。", "18", RIGHT),
        ("Il reste 3,5 litres.", "3.5", RIGHT),
        ("Il reste 3,5 litres.", "5", WRONG),
        ("Zusammen sind es 1 200 Euro.", "200", WRONG),
        ("Es sind 1.200.000 Euro.", "1200000", RIGHT),
        ("উত্তর হল ১৮।", "18", RIGHT),
        (r"\boxed{0.333333}", r"\frac13", RIGHT),
        (r"\boxed{0.33}", r"\frac13", WRONG),
        (r"\boxed{\sqrt{2}}", "1.4142135623730951", RIGHT),
        (r"\boxed{0.3}", "0.30000000000000004", RIGHT),
        (r"\boxed{0.666}", "0.6666666666666666", WRONG),
        ("It is 35%.", "0.35", RIGHT),
        *(
            (text, "5 cats", RIGHT)
            for text in ("5", "She keeps 5 cats.", "She has 5 black cats.", "There are 5 of them.")
        ),
        *((text, "5 cats", WRONG) for text in ("5 dogs", r"\boxed{5 \text{ dogs}}")),
    ],
)
def test_a_quantity(response, reference, expected):
    assert outcome(response, reference) == expected


def test_a_further_question_gives_no_answer_even_where_it_repeats_an_example():
    prompt = "Question: What is 2 + 3?\nAnswer: 5\n\nQuestion: What is 9 + 9?\nAnswer:"
    run_on = "\n\nQuestion: What is 2 + 3?\nAnswer: 5"
    assert [mark(said + run_on, ["18"], prompt).extracted for said in (" 18", " Hard to say.")] == ["18", None]


def test_the_last_step_of_working_that_was_cut_is_no_answer():
    working = "Janet has 16 eggs. She sells 16 - 7 = 9 eggs. Now multiply that number"
    assert outcome(working, "9", "Janet has 16 eggs.", is_cut=True) != RIGHT
    assert outcome(f"She makes 9 * 2 = 18. So she makes $18. {working}", "18", is_cut=True) == RIGHT
    assert outcome("B", "B", METAL, is_cut=True) == RIGHT
    assert outcome("To find the change from $20, we need a sum.", "13", "I pay $7 of $20.", is_cut=True) == UNANSWERED


def test_yes_and_no_answer_a_question_that_is_labelled_true_or_false():
    assert [outcome(text, "false") for text in ("No, it cannot.", "Yes.", "No one knows.")] == [
        RIGHT,
        WRONG,
        UNANSWERED,
    ]


def test_a_reason_answers_a_question_for_one():
    assert outcome("Great question! It is red because it holds iron oxide.", "iron oxide", "Why is Mars red?") == RIGHT


@pytest.mark.parametrize(
    ("reference", "right", "wrong", "unanswered"),
    [
        (
            "Virginia",
            ["virginia", "It is probably Virginia.", "Sure! The state is **Virginia**. It lies east of West Virginia."],
            ["West Virginia", "It is west virginia.", "Virginia Beach", "Ohio. It lies west of Virginia."],
            ["Virginia or Ohio", "It could be Ohio, Texas or Virginia.", "Ohio, Virginia, Texas", "Virginia/Ohio"],
        ),
        (
            "Virginia",
            [
                "Virginia, USA",
                "Virginia, which lies on the coast.",
                "Let me think.\nIt has a coast.\nSo it is Virginia.",
            ],
            ["It is not Virginia; it is Ohio.", "The state is Ohio. Virginia is larger."],
            [
                "Maybe Virginia. Maybe Ohio.",
                "- Ohio\n- Virginia\n- Texas",
                "Virginia and Ohio",
                "I don't know.",
                "Is it Virginia?",
                "",
            ],
        ),
        ("Guinea", ["The Republic of Guinea"], ["Guinea-Bissau", "Equatorial Guinea."], ["Ghana or Mali"]),
        ("Severn", ["The River Severn.", "The Severn flows there."], ["The Wye"], ["It is not the Severn."]),
        ("bear", ["A bear.", "It is a bear, I think.", "She saw a bear there."], ["polar bear"], ["a bear or a wolf"]),
        ("carbon", ["Carbon", "Plants need carbon to grow."], ["It is carbon dioxide."], []),
        ("Henry", ["Henry"], ["Henry VIII"], []),
        ("Trinidad and Tobago", ["It is Trinidad and Tobago."], ["Trinidad"], []),
        ("北京", ["首都是北京。"], ["上海"], []),
        ("Ash, Rowan", ["Rowan and Ash", "Ash scored twice and Rowan once."], ["Ash"], ["Ash, Rowan and Elm"]),
    ],
)
def test_a_short_text_is_right_only_as_a_whole_answer(reference, right, wrong, unanswered):
    expected = dict.fromkeys(right, RIGHT) | dict.fromkeys(wrong, WRONG) | dict.fromkeys(unanswered, UNANSWERED)
    assert {text: outcome(text, reference, "Which state, river or other is it?") for text in expected} == expected


@given(
    st.sampled_from([("B", "C", METAL), ("18", "20", "Sum?"), ("Oslo", "Bergen", "Where?"), ("yes", "no", "Is it?")]),
    st.sampled_from(["", "A: ", "Sure!\n\n", "Let's think step by step.\n", "Answer: Let me see.\n"]),
    st.sampled_from(["The answer is {}.", "Answer: {}", r"\boxed{{{}}}", "**Final answer:** {}", "Ответ: {}"]),
    st.sampled_from(["", "\n\nI hope that this helps with all 3.", "\n\nQuestion: What else?\nAnswer: {}"]),
)
def test_a_model_s_habits_change_no_mark(case, opening, statement, ending):
    given_answer, other, prompt = case
    response = opening + statement.format(given_answer) + ending.format(other)
    assert [outcome(response, reference, prompt) for reference in (given_answer, other)] == [RIGHT, WRONG]


def test_mathematics_is_marked_within_its_time_limit_off_the_main_thread_too():
    marks = []

    def marking():
        marks.extend(mark(rf"\boxed{{{given}}}", [r"2\sqrt3"]).correct for given in ("9^{9^{9^{9}}}", r"\sqrt{12}"))

    thread = threading.Thread(target=marking, daemon=True)
    thread.start()
    thread.join(60 * algebra._SECONDS)
    assert marks == [False, True]
