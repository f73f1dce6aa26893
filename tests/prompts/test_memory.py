"""`prompts=memory`. Each test reads the stream that the model saw."""

import itertools
import random
import re

import pytest

import harness
from harness import InputError
from harness.analysis.featured import featured_turns
from harness.views.headline import finding
from tests.driving import journal, tokens_by_turn
from tests.models import byte_tokenizer, save, sentencepiece_tokenizer
from tests.prompts.files import select

LONGEST_WORD = 11  # tokens under the tiny tokenizers, with its space
SMALL = ("prompts=memory", "prompts.distances=[140,260]", "sampling.max_new_tokens=3")
CONTINUOUS = "prompts.conversation=continuous"


def fact_and_distance(turn, tokenizer):
    """Finds the fact that the last question asks for, and counts the tokens from its first to the answer."""
    ids = turn["added_ids"]
    subject = re.findall(r"What is my ([^?]+)\?", tokenizer.decode(ids))[-1]
    fact = re.compile(rf"My {subject} is (\d+)\.")
    (code,) = fact.findall(tokenizer.decode(ids))
    return code, next(count for count in range(1, len(ids) + 1) if fact.search(tokenizer.decode(ids[-count:])))


@pytest.mark.parametrize(
    ("tokenizer", "template", "conversation"),
    [
        (byte_tokenizer, "auto", "separate"),
        (byte_tokenizer, "vicuna", "continuous"),
        (sentencepiece_tokenizer, "auto", "continuous"),
        (sentencepiece_tokenizer, "alpaca", "separate"),
    ],
)
def test_a_fact_lies_at_its_distance_and_nowhere_else(run, tmp_path, tokenizer, template, conversation):
    model = save(tmp_path / "model", tokenizer=tokenizer())
    distances = sorted(random.Random(template + conversation).sample(range(150, 420), 3))
    given = (f"prompts.distances={distances}", f"template={template}", f"prompts.conversation={conversation}")
    results = run(f"model.name={model}", "prompts=memory", *given, "prompts.repeats=1", "sampling.max_new_tokens=2")
    turns = journal(results)
    assert list(results.turns["meta.distance"]) == distances
    for turn in turns:
        code, distance = fact_and_distance(turn, tokenizer())
        assert turn["references"] == [code]
        assert tokenizer().decode(turn["added_ids"]).count(code) == 1
        assert turn["meta"]["distance"] - LONGEST_WORD <= distance <= turn["meta"]["distance"] + 1
        assert len(turn["context"]) - distance > 64  # clear of the sinks


def test_separate_conversations_are_equally_long_and_every_cache_reads_the_same(run):
    results = run(*SMALL, "cache=full,sink", "cache.budget=64", "runner.compare=false")
    full, sink = ([turn["context"] for turn in journal(results, number)] for number in (0, 1))
    assert full == sink
    assert max(map(len, full)) - min(map(len, full)) <= LONGEST_WORD


def test_recorded_turns_join_a_stream_as_the_template_would_write_them(run):
    turns = journal(run(*SMALL, CONTINUOUS, "sampling.suppress_tokens=[0,1,2]", "sampling.max_new_tokens=1"))
    tokenizer = byte_tokenizer()
    for before, turn in itertools.pairwise(turns):
        assert turn["kept_tokens"] == len(before["context"]) + len(before["response_ids"])
        added = tokenizer.decode(turn["added_ids"])
        texts = [text for text in re.split(r"\n?<\|?[^>]*>\w*\n?", added) if text.strip()]
        assert texts[0] == turn["meta"]["fact"]
        assert texts[-2:] == [turn["prompt"], turn["answer_prefix"]]


def test_no_subject_or_code_comes_twice_in_one_conversation():
    prompts = select(benchmark="memory", distances=(64, 65), repeats=120, conversation="continuous")
    assert len({prompt.turns[0].text for prompt in prompts}) == len({prompt.references for prompt in prompts}) == 240


def test_a_fact_is_one_trial_however_many_samples_ask_for_it(run):
    recall = run(*SMALL, "sampling.temperature=1", "sampling.samples=3").recall
    assert recall[["distance", "trials", "accuracy"]].to_numpy().tolist() == [[140, 2, 0], [260, 2, 0]]


def test_a_conversation_of_facts_resumes_and_verifies(run, stop_after, tmp_path):
    given = (*SMALL, CONTINUOUS, "cache=sink", "cache.budget=100")
    with stop_after(2):
        run(*given, f"out={tmp_path / 'stopped'}")
    resumed = harness.resume(tmp_path / "stopped")
    assert tokens_by_turn(resumed) == tokens_by_turn(run(*given))
    assert harness.verify(resumed.path, [f"out={tmp_path / 'again'}", "runner.report=false"]).verdict == "identical"


@pytest.mark.pretrained
def test_a_real_model_forgets_at_the_budget_and_the_first_screen_says_so(cli, tmp_path):
    given = ("prompts.distances=[64,160]", "prompts.repeats=3", "cache=full,sink", "cache.budget=112")
    status, out, err = cli("experiment=memory", "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", *given)
    results = harness.load(tmp_path / "out")
    assert (status, "Warning" in err) == (0, False)
    assert list(results.recall["accuracy"]) == [1, 1, 1, 0]
    assert list(results.turns["correct"]) == [True] * 6 + [True, False] * 3
    verdict = finding(results).verdict
    full, sink = results.summary["cache_bytes"]
    assert f"saved {1 - sink / full:.0%} of the cache memory" in verdict
    assert (
        "forgot: it recalled 3 of 3 facts from the last 112 tokens and 0 of 3 older ones, where full recalled 6 of 6"
        in verdict
    )
    assert " ".join(out.split()).startswith(verdict)
    assert [key.prompt_id[:3] for key in featured_turns(results)] == ["160"] * 3
    assert re.search(r"\nfull +right +Your .*\nsink +wrong +Your ", out)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["prompts.distances=20"], r"prompts.distances has 20, .* takes at least \d+ tokens"),
        (["prompts.distances=[500,500]"], "names a value twice"),
        (["prompts.distances=10000000", "prompts.repeats=11"], "the limit is 100,000,000"),
        ([CONTINUOUS, "prompts.repeats=49"], "holds up to 240 facts"),
        (["prompts.path=set.jsonl"], "reads no file"),
        (["prompts.subset=single"], "prompts.subset"),
        (["prompts.depths=0.5"], "it goes with prompts=needles"),
        (["prompts.shots=1"], "writes its own earlier turns"),
        (["task=score"], "holds no text to score"),
        (["prompts=starter", "prompts.distances=99"], "it goes with prompts=memory"),
    ],
)
def test_what_is_refused(run, overrides, message):
    with pytest.raises(InputError, match=message):
        run("prompts=memory", *overrides)
