"""Chat, beam search and the ways of loading, on real models."""

import peft
import psutil
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import harness
from tests.driving import answer_of, chat_ids, stock_greedy
from tests.models import FLAN_T5, SMOLLM2, save_adapter
from tests.prompts.files import select

pytestmark = pytest.mark.pretrained

QUERY = "Name three rivers in Europe."
FRAGMENTS = st.sampled_from(["😀", "🎉👍🏽", "漢字", "你好,世界", "\n", "\n\n", " café", " the end.", "  ", "Привет"])
STOPS = st.lists(st.sampled_from(["\n", "\n\n", "字", "👍", "e e", " the", ". ", "世界!"]), max_size=2)


def load(name, **model):
    return harness.ChatModel({"model": {"name": name, "device": "cpu", **model}})


@pytest.fixture(scope="module")
def smollm2_ids():
    return chat_ids(AutoTokenizer.from_pretrained(SMOLLM2), QUERY)


def stock_smollm2(dtype="float32"):
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)


@pytest.mark.parametrize("name", [SMOLLM2, FLAN_T5])
def test_the_joined_stream_equals_chat_and_the_decoded_tokens(name):
    model = harness.ChatModel({"model.name": name, "model.device": "cpu", "template": "raw"})
    tokenizer, answers = AutoTokenizer.from_pretrained(name), []

    @settings(max_examples=6)
    @given(st.lists(FRAGMENTS, min_size=1, max_size=4).map("".join), STOPS, st.sampled_from([0, 0.8]))
    @example("😀 漢字\n", [], 0)
    @example("one, two\nthree, four\n", ["wo,", "e, f"], 0)
    def check(text, stops, temperature):
        # A model goes on with a text that repeats, which puts the hard characters in its answer.
        query, options = text * 4, {"stop": stops, "temperature": temperature, "max_new_tokens": 12}
        response, _ = model.chat(query, **options)
        assert "".join(model.stream_chat(query, **options)) == response
        assert not any(unwanted in response for unwanted in ("\ufffd", "<0x", *stops))
        answers.append(response)

    check()
    # Flan-T5 has no tokens for these. SmolLM2's answer is cut inside the character that would come next.
    assert name == FLAN_T5 or "😀 漢字\n😀 " in answers
    answer = answer_of(model, "Translate to German: Good morning, how are you?", max_new_tokens=12)
    assert answer.response == tokenizer.decode(answer.response_ids, skip_special_tokens=True)


def test_thirty_turns_through_a_sink_cache_stay_fluent_in_flat_memory():
    """Fluent: a model that sees all of an answer and its question, and nothing else, finds the answer likely.

    Under `cache=window`, which loses the thread, that loss is 3.
    """
    settings = {"model.device": "cpu", "cache": "sink", "cache.budget": 128, "sampling.max_new_tokens": 12}
    session, sizes, resident = harness.ChatModel(settings).session(), [], []
    prompts = select(name="starter")
    for query in [turn.text for prompt in prompts for turn in prompt.turns][:30]:
        prompt_tokens, _ = session.chat(query)[1]
        sizes.append(session.last.measures.cache_bytes)
        resident.append(psutil.Process().memory_info().rss)
    assert (len(sizes), len(set(sizes[3:])), session.last.measures.cache_tokens) == (30, 1, 128)
    full_cache_bytes = sizes[-1] / 128 * prompt_tokens
    assert resident[-1] - max(resident[:10]) < 0.25 * full_cache_bytes

    judge, tokenizer, losses = stock_smollm2(), AutoTokenizer.from_pretrained(SMOLLM2), []
    for query, response in session.history[-10:]:
        context, answer = chat_ids(tokenizer, query), tokenizer.encode(response)
        with torch.inference_mode():
            losses.append(
                judge(torch.tensor([context + answer]), labels=torch.tensor([[-100] * len(context) + answer])).loss
            )
    assert sum(losses) / len(losses) < 1.5


def test_beam_search_gives_the_tokens_of_generate(smollm2_ids):
    expected = stock_greedy(stock_smollm2(), smollm2_ids, 16, num_beams=3)
    assert answer_of(load(SMOLLM2), QUERY, max_new_tokens=16, num_beams=3).response_ids == expected


def test_flan_t5_gives_the_tokens_of_generate():
    model, stock = (
        harness.ChatModel({"model": "flan_t5_small", "model.device": "cpu"}),
        AutoModelForSeq2SeqLM.from_pretrained(FLAN_T5),
    )
    query = "Write a sentence about the sea and the wind."
    for options in ({}, {"repetition_penalty": 1.0}, {"num_beams": 4}):
        ids = AutoTokenizer.from_pretrained(FLAN_T5).encode(query)
        expected = stock_greedy(stock, ids, 24, **{"repetition_penalty": 1.2} | options)
        assert answer_of(model, query, max_new_tokens=24, **options).response_ids == expected


def test_an_adapter_and_offloading_give_the_tokens_of_generate(smollm2_ids, tmp_path):
    stock = stock_smollm2()
    plain = stock_greedy(stock, smollm2_ids, 8)
    assert answer_of(load(SMOLLM2, max_cpu_memory="400MB"), QUERY, max_new_tokens=8).response_ids == plain
    adapter = save_adapter(tmp_path, stock, target_modules=["q_proj", "v_proj"])
    expected = stock_greedy(peft.PeftModel.from_pretrained(stock, adapter).get_base_model(), smollm2_ids, 8)
    assert answer_of(load(SMOLLM2, adapters=tmp_path), QUERY, max_new_tokens=8).response_ids == expected != plain


def test_8_bit_weights_take_under_half_and_keep_the_perplexity(run, shared):
    text = f"prompts.path={shared / 'reference' / 'passage.txt'}"
    summary = run(
        f"model.name={SMOLLM2}",
        "task=score",
        text,
        "task.max_tokens=769",
        "model.load_8bit=false,true",
        "model.kernels=torch",
    ).summary
    (whole, small), (exact, rounded) = summary["weights_bytes"], summary["perplexity"]
    assert small < whole / 2
    assert 0 < abs(rounded / exact - 1) < 0.03


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gives_the_tokens_of_generate_in_that_dtype(smollm2_ids, dtype):
    """Up to a tie: the order of a sum, which differs between CPUs, moves a 16-bit logit by a few of its steps."""
    stock, ours = stock_smollm2(dtype), answer_of(load(SMOLLM2, dtype=dtype), QUERY, max_new_tokens=8).response_ids
    with torch.inference_mode():
        logits = stock(torch.tensor([smollm2_ids + ours[:-1]])).logits[0, -len(ours) :].float()
    behind = logits.max(dim=1).values - logits[range(len(ours)), ours]
    assert behind.max() <= 2 * torch.finfo(getattr(torch, dtype)).eps * logits.max()
