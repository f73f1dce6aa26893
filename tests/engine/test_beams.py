import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness.cache import Sink
from tests.driving import (
    answer_of,
    backend_for,
    chat_ids,
    edit_journal,
    journal,
    logits_under,
    run_folder,
    stock_greedy,
    tokens_by_turn,
)
from tests.models import END, EOS, byte_tokenizer, save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

QUERIES = st.sampled_from(["Hello", "Why is the sky blue?", "Count to three.", "a", "漢字 and 😀"])
BEAMS = ("sampling=beam", "prompts.limit=2", "sampling.max_new_tokens=8")


@pytest.fixture(scope="module")
def terse():
    """Its answers often end by themselves, at many lengths, which is where the rules of a search differ."""
    model = tiny_model()
    model.lm_head.weight.data[[EOS, END]] *= 2.5
    return model


@pytest.fixture(scope="module")
def terse_chat(terse, tmp_path_factory):
    return harness.ChatModel({"model.name": save(tmp_path_factory.mktemp("terse"), terse), "model.device": "cpu"})


def until_the_end(ids):
    """generate() pads an answer that ended before the search did."""
    return ids[: next((index + 1 for index, token_id in enumerate(ids) if token_id in (EOS, END)), None)]


@given(
    QUERIES,
    st.fixed_dictionaries(
        {
            "num_beams": st.integers(2, 5),
            "length_penalty": st.sampled_from([-1.0, 0.0, 1.0, 2.0]),
            "early_stopping": st.sampled_from([False, True, "never"]),
            "repetition_penalty": st.sampled_from([1.0, 1.5]),
            "min_new_tokens": st.sampled_from([0, 3]),
        }
    ),
)
def test_beam_search_gives_the_tokens_of_generate(terse, terse_chat, query, options):
    expected = stock_greedy(terse, chat_ids(byte_tokenizer(), query), 12, eos_token_id=[EOS, END], **options)
    assert answer_of(terse_chat, query, max_new_tokens=12, **options).response_ids == until_the_end(expected)


def test_the_searches_above_end_in_both_ways_and_differ_from_greedy(terse_chat):
    short, long = (
        answer_of(terse_chat, "Hello", max_new_tokens=12, num_beams=4, length_penalty=power) for power in (-1.0, 2.0)
    )
    assert (short.finish_reason, len(short.response_ids) < len(long.response_ids)) == ("eos", True)
    assert long.response_ids != answer_of(terse_chat, "Hello", max_new_tokens=12).response_ids


def test_a_stop_string_ends_a_beam_as_in_generate(tiny_chat):
    model, tokenizer, reasons = tiny_model(), byte_tokenizer(), set()
    for query, stop in itertools.product(["Hello", "Count to three."], ["e", "t", "in"]):
        options = {"eos_token_id": [EOS, END], "num_beams": 3, "stop_strings": [stop], "tokenizer": tokenizer}
        expected = stock_greedy(model, chat_ids(tokenizer, query), 12, **options)
        answer = answer_of(tiny_chat, query, num_beams=3, stop=stop)
        assert (answer.response_ids, stop in answer.response) == (expected, False)
        reasons.add(answer.finish_reason)
    assert "stop" in reasons


def test_a_search_under_eviction_equals_a_naive_one(run):
    overrides = ("cache=sink", "cache.budget=16", "sampling.num_beams=3", "sampling.min_new_tokens=8")
    backend = backend_for(tiny_model())
    for turn in journal(run(*BEAMS, *overrides, "prompts.limit=1")):
        beams = [(0.0, [])]
        for _ in range(8):
            extended = []
            for score, ids in beams:
                scores = logits_under(backend, Sink(budget=16), turn["context"] + ids, 256)[-1].log_softmax(0)
                scores[[EOS, END]] = -torch.inf
                extended += [
                    (score + float(value), [*ids, int(index)]) for value, index in zip(*scores.topk(3), strict=True)
                ]
            beams = sorted(extended, reverse=True)[:3]
        assert turn["response_ids"] == beams[0][1]
        assert sum(turn["tokens"]["nll"]) == pytest.approx(-beams[0][0], abs=1e-3)


def test_the_figures_of_a_search_count_all_its_beams_and_steps(run):
    results = run(*BEAMS, "sampling.num_beams=1,4", "runner.batch_size=1", "sampling.min_new_tokens=8")
    greedy, search = results.summary["cache_bytes"]
    assert search > 3.5 * greedy
    for turn in journal(results, 1):
        assert sum(turn["tokens"]["step_s"]) == pytest.approx(turn["measures"]["latency_s"])


@pytest.mark.usefixtures("with_table_files")
def test_searches_do_not_depend_on_batch_or_resume_and_verify(run, tmp_path, stop_after):
    sweep = (*BEAMS, "sampling.temperature=0,1", "cache=sink", "cache.budget=24")
    with stop_after(3):
        run(*sweep, f"out={tmp_path / 'saved'}")
    saved = run(*sweep, f"out={tmp_path / 'saved'}")
    assert len(set(map(tuple, tokens_by_turn(saved).values()))) == 8
    assert harness.verify(saved.path, ["runner.batch_size=1", f"out={tmp_path / 'same'}"]).verdict == "identical"

    def alter(turns):
        last = max(turns, key=lambda turn: turn["turn"])
        last["response_ids"][-1] = last["tokens"]["token_id"][-1] = last["response_ids"][-1] + 1

    edit_journal(run_folder(saved), alter)
    for table in saved.path.glob("*.parquet"):
        table.unlink()
    checks = harness.verify(saved.path, [f"out={tmp_path / 'other'}"]).runs
    assert [check.verdict for check in checks] == ["different", "identical"]


@pytest.mark.usefixtures("with_table_files")
def test_a_search_in_another_dtype_is_equal_up_to_near_ties(run, tmp_path):
    saved = run(*BEAMS, "prompts.limit=6", "sampling.max_new_tokens=12")
    assert harness.verify(saved.path, ["model.dtype=bfloat16", f"out={tmp_path / 'half'}"]).verdict.endswith(
        "near ties"
    )


def test_the_keys_of_a_search_are_reported_where_there_is_none(run, capsys):
    results = run("prompts.message=Hi", "sampling.max_new_tokens=1", "sampling.length_penalty=1,2")
    assert (len(results.summary), "there is no beam search" in capsys.readouterr().err) == (1, True)
