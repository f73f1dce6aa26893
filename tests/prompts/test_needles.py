"""`prompts=needles`. Each test reads the text that the model saw."""

import re

import pytest

import harness
from harness import InputError
from tests.driving import journal, tokens_by_turn
from tests.models import byte_tokenizer, save, sentencepiece_tokenizer
from tests.prompts.files import select

TASKS = {"single", "multikey", "multivalue", "variables"}
LONGEST_SENTENCE = 45  # tokens, under the tiny tokenizers


def solved(text):
    """Answers a prompt from its text alone."""
    question = re.search(r"\n\n(Wh[^\n]*\?)", text)[1]
    if question.startswith("Which names"):
        values = re.findall(r"\d+", question)
        for name, value in re.findall(r"Let (\w+) be (\w+)\.", text):  # a name is known only after it is set
            if value == values[-1]:
                values.append(name)
        return values[1:]
    return re.findall(rf"secret code of the {question.split()[-1][:-1]} is (\d+)\.", text)


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_each_task_has_its_length_depth_and_references(run, tmp_path, tokenizer):
    model = save(tmp_path / "model", tokenizer=tokenizer())
    given = ("prompts.lengths=[500,1000]", "prompts.depths=[0,0.3334,1]", "prompts.repeats=1")
    results = run(f"model.name={model}", "prompts=needles", *given, "sampling.max_new_tokens=2")
    cells = results.turns[["meta.task", "meta.length", "meta.depth"]].itertuples(index=False, name=None)
    assert sorted(cells) == [(t, n, d) for t in sorted(TASKS) for n in (500, 1000) for d in (0, 0.3334, 1)]
    for turn in journal(results):
        meta = turn["meta"]
        assert meta["length"] - LONGEST_SENTENCE < len(turn["context"]) + 2 <= meta["length"]
        text = tokenizer().decode(turn["context"])
        answers = solved(text)
        assert sorted(answers) == sorted(turn["references"])
        assert len(set(answers)) == (4 if meta["task"] in ("multivalue", "variables") else 1)
        sentences = re.findall(r"[^.]+\.", text.split("\n\n")[1])
        is_filler = [not re.search(r"code|Let", sentence) for sentence in sentences]
        assert is_filler.count(False) == (1 if meta["task"] == "single" else 4)
        place = next(index for index, sentence in enumerate(sentences) if turn["references"][0] in sentence)
        assert abs(sum(is_filler[:place]) - meta["depth"] * sum(is_filler)) <= 0.5


def test_a_length_counts_the_task_s_own_limit_and_the_system_prompt(run):
    given = ("prompts.subset=multivalue", "prompts.lengths=600", "prompts.depths=0.5", "prompts.repeats=1")
    (turn,) = journal(run("prompts=needles", *given, f"template.system='{'Be brief. ' * 20}'"))
    assert 600 - LONGEST_SENTENCE < len(turn["context"]) + 40 <= 600
    assert len(turn["response_ids"]) == 40 or turn["finish_reason"] == "eos"


def test_a_needle_is_the_same_in_any_set_and_differs_from_the_next():
    few = select(benchmark="needles", subset="multikey", lengths=(300,), depths=(0.5,), repeats=2)
    many = select(benchmark="needles", lengths=(200, 300), repeats=3)
    assert all(prompt in many for prompt in few)
    assert len({prompt.turns[0].text for prompt in many}) == len(many) == 4 * 2 * 5 * 3


def test_needles_resume_and_verify(run, stop_after, tmp_path):
    given = ("prompts=needles", "prompts.lengths=400", "prompts.depths=0.5", "prompts.repeats=1", "runner.batch_size=1")
    with stop_after(2):
        run(*given, f"out={tmp_path / 'stopped'}")
    resumed = harness.resume(tmp_path / "stopped")
    assert tokens_by_turn(resumed) == tokens_by_turn(run(*given))
    assert list(resumed.turns["correct"]) == [False] * 4
    assert harness.verify(resumed.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prompts.lengths=50", r"prompts.lengths has 50, but the prompt single-50-0-0 takes \d+ tokens with no filler"),
        ("prompts.lengths=[500,500]", "names a value twice"),
        ("prompts.lengths=10000000", "the limit is 100,000,000"),
        ("prompts.depths=50", "prompts.depths"),
        ("prompts.subset=variable", "Did you mean variables"),
        ("prompts.path=set.jsonl", "reads no file"),
        ("prompts.shots=1", "asks each prompt alone"),
        ("task=score", "holds no text to score"),
    ],
)
def test_what_needles_refuse(run, override, message):
    with pytest.raises(InputError, match=message):
        run("prompts=needles", override)
