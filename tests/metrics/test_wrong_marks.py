"""Responses whose answer is easy to mistake, by the kind of the mistake."""

import pytest

from harness.metrics import BUILT_IN, Answer
from harness.metrics.marks.commitments import continued
from harness.metrics.requested import majority
from tests.internals import mark

EGGS = "Janet's ducks lay 16 eggs a day. She eats 3, bakes with 4 and sells the rest at $2. What does she make?"
FRUIT = "Which is a fruit?\nA. Leek\nB. Plum\nC. Kale\nD. Beet\nAnswer:"
SORT = "Sort the following words alphabetically: List: pear o'neil fig apple kiwi lime date"
SORTED = "apple date fig kiwi lime o'neil pear"


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("October 1973", ["It began in October 1973.", "October, 1973"], ["January 1973", "1973"]),
        ("7 March", ["On 7 March.", "March 7", "the 7th of March"], ["7 February", "17 March", "March 17", "7"]),
        ("7 march", ["7 March"], ["7 February"]),
        ("300 AD", ["About 300 AD."], ["300 BC"]),
        ("Boeing 747", ["A Boeing 747."], ["Airbus 747", "Boeing 737"]),
        ("apollo 11", ["Apollo 11"], ["Gemini 11"]),
        ("30 minutes", ["30", "It takes 30 min.", r"\boxed{30}"], ["30 hours", r"\boxed{30 \text{ hours}}"]),
        ("5 PM", ["At 5 p.m.", "5:00 pm"], ["5 am"]),
        ("18 apples", ["18", "She has 18 left."], ["19 apples"]),
        ("20 degrees Celsius", ["20"], ["20 degrees Fahrenheit"]),
        ("10 N", ["10.0 N", r"\boxed{10}"], ["11 N"]),
        ("about 2 million", ["2,000,000", r"\boxed{2 \text{ million}}", "2 Million"], ["2"]),
    ],
)
def test_the_words_beside_a_number_count_where_they_change_the_answer(reference, right, wrong):
    assert [response for response in right + wrong if mark(response, [reference]).correct] == right


def test_final_number_leaves_out_a_date_or_a_name():
    assert BUILT_IN["final_number"].measure(Answer("January 1973", ["October 1973"])) is None


WORKINGS = [
    " Janet has 16 eggs. She sells 9 of them for $18.",
    " Janet has 16 eggs, sells 9 and makes $18.",
    "\nShe sells 16 - 3 - 4 = 9 eggs.\n\nShe makes 9 * 2 = 18 dollars.",
    "\n1. She has 16 eggs.\n2. She sells 9.\n3. She makes $18.",
    " 1. 16 eggs a day\n2. 9 are sold\n3. That makes 18",
    "\n1. She sells 9 eggs for $18.",
    " 16 - 3 - 4 = 9 eggs.\n9 * 2 = 18",
    " 16 eggs are laid. She sells 9, and since each is $2 she makes $18.",
    "\nAfter 3 weeks, she has **$18** from 9 eggs.",
    "\n\\[\n16 - 7 = 9\n\\]\nSo she makes\n\\[\n9 \\times 2 = 18\n\\]",
    " She makes $18 because she sells 9 eggs.",
    " She makes $18 from her 16 eggs.",
    " She makes $18.\n\nExplanation: 9 eggs are left.",
    " She sells 9 and makes $18.\n\nQuestion: Tom has 5 pens. How many?\nAnswer: 5",
    " 18\n\nShe sells 9 eggs.",
    " 18. She sells 9 eggs.",
    " $18 a day. She sells 9 eggs.",
    " 18 dollars for the 9 eggs.",
    " x = 18\nHalf of that is 9.",
    " 18\n\nHow many pens has Tom?\nAnswer: 5",
]


@pytest.mark.parametrize("working", WORKINGS)
def test_an_answer_label_may_open_the_working(working):
    labelled = [label + working for label in ("Answer:", "**Answer:**", "Here is a step-by-step answer:")]
    for response in (*labelled[: 1 if "Tom?" in working else 3], continued("Answer:", working)):
        assert mark(response, ["18"], EGGS).correct, response


@pytest.mark.parametrize(
    "response",
    [
        "She sells 9.\n\n### Final Answer:\nAfter 3 weeks she has **$18**.\n\nAsk me 1 more!",
        "The answer is 18, since 16 - 7 = 9 eggs are sold.",
        "The answer is about 18 for 9 eggs. This answer is plausible for 9 eggs.",
        "The answer is that after 5 weeks she has 18.",
        "The answer is 20. No, wait.\nFinal answer: she makes $18.",
        "She makes 18. A common wrong answer is 32.",
        "It is 18, not 20.",
        " 18\n\nQuestion: Tom has 5 pens. How many?\nAnswer: 5",
        "Given: 16 eggs\nQuestion: her earnings\nShe makes $18.",
        "She sells 9 eggs.\nHow much is that?\nAnswer: 18",
        '{"answer": 18, "confidence": 0.9}',
        '```json\n{"steps": "The answer is 9?", "final_answer": "$18", "confidence": 1}\n```',
        "The answer is 18 (9 * 2).",
        "She makes $18/h.",
        "It falls at 18 m/s^2.",
        "The area is 18 m^2.",
        "It is $18 - a fine sum.",
        "The answer is 18 or 18.0.",
    ],
)
def test_the_number_that_a_response_stands_by(response):
    assert mark(response, ["18"], EGGS).correct


@pytest.mark.parametrize(
    ("answer", "parts", "whole"),
    [
        (r"2 + 3\sqrt{5}", "235", r"3\sqrt5+2"),
        ("2 + 3 √5", "235", r"3\sqrt5+2"),
        ("sqrt(2)", "2", r"\sqrt{2}"),
        ("3*sqrt(2)/4", "324", r"\frac{3\sqrt{2}}{4}"),
        ("the square root of 2", "2", "sqrt(2)"),
        ("2 pi", "2", r"2\pi"),
        ("(3, 4)", "34", "(3, 4)"),
        ("[-3, 4)", "34", "[-3,4)"),
        (r"(1, 2) \cup (3, 4)", "1234", r"(1,2)\cup(3,4)"),
        (r"3 \frac{1}{2}", "312", "3.5"),
        (".5", "5", "0.5"),
        ("2x + 1", "21", "1+2x"),
        ("3 or 4", "34", None),
        ("$3$ or $4$", "34", None),
        ("x = 3 or x = 4", "34", None),
        ("3-4", "34", None),
        ("3:4", "34", None),
        ("±3", "3", None),
        ("3 + 4", "347", None),
        ("8 / 4", "842", None),
        (r"\boxed{2 \text{ million}}", "2", "2000000"),
        (r"\boxed{2\,\text{million}}", "2", "2000000"),
    ],
)
@pytest.mark.parametrize("form", ["The answer is {}.", "Answer: {}", "Therefore the point is {}.", "{}"])
def test_a_part_of_an_answer_is_not_the_answer(form, answer, parts, whole):
    response = form.format(answer)
    assert [part for part in parts if mark(response, [part]).correct] == []
    assert whole is None or mark(response, [whole]).correct


def test_several_stated_numbers_are_one_answer():
    for response in ("The answer is 3 and 4.", "Answer: 3, 4"):
        assert [mark(response, [reference], "Solve $x$.").correct for reference in ("3", "4", "4, 3")] == [0, 0, 1]
    assert mark("It is 3/4 or 75%.", ["0.75"]).correct


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        (" B. Plum\n\nWhich is blue?\nA. Grass\nB. Coal\nC. Sky\nAnswer: C", "B"),
        (" A. Leek\n\nThe sky is\nA. green\nB. black\nC. blue\nThe answer is C", "A"),
        (" B. Plum\n\nWhich is blue? Answer: C", "B"),
        ("Answer: B. Plum\n\nWhich is blue?\nAnswer: C", "B"),
        ("The answer is B.\n\nQuestion: Which is blue?\nThe answer is C.", "B"),
        ("B. Plum\n\nExplanation:\nA. Leek is a vegetable.\nC. Kale is one too.", "B"),
        ("A. Leek\n\nExplanation:\nB. Plum is too sweet.", "A"),
        ("A. Leek: a vegetable\nB. Plum: a fruit\n\nAnswer: B", "B"),
        ("Answer:\nA. Leek is a vegetable.\nB. Plum is a fruit.\nSo B is correct.", "B"),
        ("C. Kale\n\nNo, sorry. The answer is B.", "B"),
        ("The correct answer is **B**. The most tempting wrong answer is D.", "B"),
        ("The incorrect answer is D, but the correct answer is B.", "B"),
        ("It is not A. It is B.", "B"),
        ("Answer: A is wrong, so B.", "B"),
        ("I pick B rather than option C.", "B"),
        ('{"answer": "B", "runner_up": "C"}', "B"),
        *((text, None) for text in ("It is not A.", "It can't be (A).", "The answer is not A.", "A is incorrect.")),
        *((text, None) for text in ("A. Leek is wrong.", "It is not A. Leek", "Neither A nor C.")),
    ],
)
def test_the_choice_that_a_response_stands_by(response, letter):
    assert mark(response, ["B"], FRUIT).extracted == letter


@pytest.mark.parametrize(
    ("response", "reference", "verdict"),
    [
        ("Based on the passage, yes, he did, and there was no other witness.", "no", "yes"),
        ("Based on the passage, yes he did, with no other witness.", "no", "yes"),
        ("There is no doubt that he did.", "no", None),
        ("No doubt about it: yes.", "no", "yes"),
        ("No-one saw it.", "no", None),
        ("No it was not", "no", "no"),
        ("No\nWitnesses say yes.", "no", "no"),
        ("I cannot say yes or no.", "no", None),
        ("Answer: Let us think it through.\nHe lied. So no.", "no", "no"),
        ("The argument is not valid.", "invalid", "invalid"),
        ("Not valid.", "valid", "invalid"),
        ("It isn't a deductively valid argument.", "valid", "invalid"),
        ("It is invalid, as a valid one needs a premise.", "valid", "invalid"),
        ("It is not invalid.", "valid", "valid"),
        ("It is not only valid, it is sound.", "valid", "valid"),
        ("It is not positive.", "negative", None),
        ('{"answer": false, "sure": true}', "False", "false"),
    ],
)
def test_the_verdict_of_a_response(response, reference, verdict):
    found = mark(response, [reference])
    assert (found.extracted, found.correct) == (verdict, verdict == reference.lower())


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "] )",
            ["] )", "])", "The answer is ] ).", "It needs `] )` (two more).", "] )\nThe ( [ were open."],
            ["] ] )", "} ] )", "] ) )", "The answer is ] ] ).", ") ]", "]"],
        ),
        (">", ["It is >"], ["> >"]),
        ("2, 3, 5, 7, 11, 13", ["[2, 3, 5, 7, 11, 13]", "2, 3, 5, 7, 11 and 13."], ["1, 2, 3, 5, 7, 11, 13"]),
        ("3 5 7", ["3, 5, 7"], ["357", "105", "3 5 7 9"]),
        (
            SORTED,
            [
                SORTED,
                f"{SORT}\nThe order is {SORTED.replace(' ', ', ')}.",
                "The answer is:\n" + "".join(f"{n}. {word.title()}\n" for n, word in enumerate(SORTED.split(), 1)),
                "Sorted:\n\n" + "".join(f"- {word}\n" for word in SORTED.split()) + "\nThat is all.",
                "The answer is:\n" + SORTED.replace(" ", "\n"),
            ],
            [SORT, f"{SORTED} pear", f"{SORTED} plum", "date apple fig kiwi lime o'neil pear", SORTED[:-5]],
        ),
    ],
)
def test_a_sequence_is_right_only_whole_and_in_order(reference, right, wrong):
    assert [response for response in right + wrong if mark(response, [reference], SORT).correct] == right


def test_a_short_text_is_marked_on_the_answer_to_its_own_question():
    asked = "What is the capital of Norway?"
    assert not mark(" Bergen\n\nAnd of Norway in 1900?\nAnswer: Oslo", ["Oslo"], asked).correct
    assert mark(f"Sure.\n\nQuestion: {asked}\nAnswer: Oslo", ["Oslo"], asked).correct
    assert mark("Answer: Let me think about it.\nIt is Oslo.", ["Oslo"], asked).correct


def test_a_vote_keeps_units_apart():
    assert majority([mark(response, ["30 minutes"]) for response in ("30", "30 hours", "30 hours")]) == 0
