"""`harness.kept` against a simulation, and against the pages of the run itself."""

import itertools
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import harness
from harness.cache.paged.forward_pass import ForwardPass
from harness.cache.paged.pool import POSITIONS
from harness.engine.backends.packed import PackedBackend
from harness.engine.detokenizer import token_texts
from tests.cache.naive import NaiveCache
from tests.driving import edit_journal, journal, run_folder, write_prompts
from tests.models import (
    SMOLLM2,
    byte_tokenizer,
    encoder_tokenizer,
    save,
    sentencepiece_tokenizer,
    tiny_encoder_decoder,
    tiny_model,
)

pytestmark = pytest.mark.usefixtures("no_table_files")

STORY = "The ferry left the harbour at dawn, and by noon the islands had sunk below the horizon. "
FIXED_LENGTH = ("sampling.max_new_tokens=7", "sampling.min_new_tokens=7")


@pytest.fixture
def talk(tmp_path):
    prompts = write_prompts(tmp_path / "talk.jsonl", [STORY, "And then?", "Who was on board? " * 2])
    return f"prompts.path={prompts}"


@pytest.fixture
def pages(monkeypatch):
    """By context, each head's positions in the page tables, just before the answer's first token is fed."""
    found, streams = {}, {}
    forward, begin_pass = PackedBackend.forward, ForwardPass.__init__

    def look(cache):
        # LongRoPE reads the context again once the answer has taken it past the switch.
        is_read_again = cache.switch and cache.switch.is_long and cache.length <= cache.switch.length
        if cache.prompts and cache.length == cache.prompts[-1].stop and not is_read_again:
            found[tuple(streams[id(cache)][: cache.length])] = [
                group.pool.slots.metadata[POSITIONS][layer][table.tolist()].flatten()[:count].tolist()
                for group in cache.groups
                for layer, (tables, counts) in enumerate(zip(group.slots.ids, group.held, strict=True))
                for table, count in zip(tables, counts, strict=True)
            ]

    def feeding(self, feeds):
        streams.update({id(feed.cache): feed.stream for feed in feeds})
        logits = forward(self, feeds)
        for feed in feeds:  # an answer of one token is never fed
            look(feed.cache)
        return logits

    def beginning(self, stops, *others, **named):
        for cache in stops:
            look(cache)
        begin_pass(self, stops, *others, **named)

    monkeypatch.setattr(PackedBackend, "forward", feeding)
    monkeypatch.setattr(ForwardPass, "__init__", beginning)
    return found


def shares_of(heads, length):
    holders = Counter(itertools.chain(*heads))
    return [holders[position] / len(heads) for position in range(length)]


def kept_of(results, turn, **options):
    place = {"prompt_id": turn["prompt_id"], "turn": turn["turn"], "sample": turn["sample_index"]}
    return harness.kept(results.path, **place, **options)


def assert_as_in_pages(results, pages, capsys, tokenizer=None):
    """Returns the heads' positions in the last turn."""
    live = dict(pages)  # a replay would be seen too
    for turn in journal(results):
        table, heads = kept_of(results, turn), live[tuple(turn["context"])]
        assert list(table["kept_share"]) == shares_of(heads, len(turn["context"]))
        assert list(table["position"]) == list(range(len(turn["context"])))
        assert "".join(table["text"]) == (tokenizer or byte_tokenizer()).decode(turn["context"])
    assert "other losses" not in capsys.readouterr().err
    return heads


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    [
        ("llama", "sink", {"sinks": 3}),
        ("gemma2", "sink", {"sinks": 3}),
        ("gemma2", "full", {"sinks": 0}),
        ("llama", "h2o", {"recent": 6}),
    ],
)
def test_it_agrees_with_a_simulation(run, talk, tmp_path, architecture, kind, options):
    model = tiny_model(architecture)
    keys = [f"cache.{key}={value}" for key, value in options.items()] + ["cache.budget=20"]
    keys += ["cache.schedule=every_token"]
    results = run(
        f"model.name={save(tmp_path / 'model', model)}", talk, f"cache={kind}", *FIXED_LENGTH, *keys * (kind != "full")
    )
    for turn in journal(results)[:2]:
        naive = NaiveCache(model, kind, 20, **options)
        naive.logits(turn["context"])
        expected = shares_of(naive.held(), len(turn["context"]))
        assert min(expected) < 1
        assert list(kept_of(results, turn)["kept_share"]) == expected


@pytest.mark.parametrize(
    ("keys", "is_uneven"),
    [
        ("cache=h2o cache.budget=16", False),
        ("cache=keydiff cache.ratio=0.6 cache.allocation=heads", True),
        ("cache=kvzip cache.ratio=0.5", True),
        ("cache._target_=examples.my_cache.MeanQuery cache.budget=20", True),
        ("cache._target_=tests.cache.uneven.UnevenSink cache.budget=20 cache.positions=original", True),
    ],
)
def test_it_agrees_with_the_run_s_own_pages(run, talk, pages, capsys, keys, is_uneven):
    results = run(talk, *FIXED_LENGTH, *keys.split())
    if "_target_" in keys:
        with pytest.raises(harness.InputError, match="--trust-code"):
            harness.kept(results.path)
        live = dict(pages)
        for turn in journal(results):  # once they are stored, no code has to run
            kept_of(results, turn, trust_code=True)
        pages.update(live)
    heads = assert_as_in_pages(results, pages, capsys)
    assert (len(set(map(len, heads))) > 1) == is_uneven
    assert len(set(map(frozenset, heads))) > 1


CACHES = [
    *("window", "sink", "sink cache.schedule=while_decoding", "sink cache.schedule=periodic cache.interval=3"),
    *("h2o", "h2o cache.schedule=every_token", "tova", "random", "random cache.schedule=after_prompt"),
    *("snapkv cache.window=4", "pyramidkv cache.window=2", "rkv cache.interval=3", "expected_attention"),
    *("knorm cache.schedule=before_question", "keydiff cache.schedule=after_prompt cache.allocation=global"),
]
CIRCUMSTANCES = [
    *("sampling.num_beams=2", "sampling.temperature=1 sampling.samples=2", "template.history=render"),
    *("sampling.max_new_tokens=1", "sampling.stop=[e]", "cache.bits=8", "runner.chunk_size=5"),
    *("prompts.conversation=continuous", "seed=3"),
]


@settings(
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from(CACHES), st.integers(10, 60), st.sets(st.sampled_from(CIRCUMSTANCES), max_size=2), st.booleans())
def test_any_cache_is_shown_as_the_run_held_it(run, tmp_path, pages, capsys, cache, budget, circumstances, is_dialogue):
    questions = ["Where to?", "When? " * 5]
    records = [{"context": STORY, "input": question} for question in questions]
    if is_dialogue:
        records = [{"context": STORY, "multi_turns": [{"input": question, "answer": "Sea"} for question in questions]}]
    keys = dict(word.split("=") for word in " ".join(["sampling.max_new_tokens=7", *sorted(circumstances)]).split())
    prompts = write_prompts(tmp_path / "prompts.jsonl", *records)
    pages.clear()
    keys |= {} if is_dialogue else {"prompts.format": "'{context}{input}'"}
    words = [*f"cache={cache}".split(), *map("=".join, keys.items())]
    results = run(f"prompts.path={prompts}", f"cache.budget={budget}", *words)
    assert journal(results)[0]["span"]["question_start"]
    assert_as_in_pages(results, pages, capsys)


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama4", "cache=window cache.budget=20"),
        ("gemma3", "cache=snapkv cache.budget=20 cache.window=4"),
        ("lfm2", "cache=h2o cache.budget=20"),
        ("longrope", "cache=h2o cache.budget=20"),
        ("llama", "cache=h2o cache.budget=20 runner.on_overflow=truncate"),
    ],
)
def test_other_layers_and_a_truncated_history(run, talk, tmp_path, pages, capsys, architecture, keys):
    truncates = "truncate" in keys
    if architecture == "longrope":  # its switch lies inside the first answer
        rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        model = tiny_model("phi3", original_max_position_embeddings=68, rope_parameters=rope)
    else:
        model = tiny_model(architecture, max_position_embeddings=100 if truncates else 1024)
    results = run(f"model.name={save(tmp_path / 'model', model)}", talk, *FIXED_LENGTH, *keys.split())
    assert_as_in_pages(results, pages, capsys)
    assert results.turns["dropped_turns"].any() == truncates


def test_a_cache_that_goes_by_age_needs_no_weights(run, talk, loads):
    results = run(talk, "cache=full,recompute,sink", "cache.budget=12", *FIXED_LENGTH)
    loads.clear()
    shares = {name: list(harness.kept(results.path, name, 1)["kept_share"]) for name in ("full", "recompute", "sink")}
    assert shares["full"] == [1] * len(journal(results)[-1]["context"])
    assert shares["recompute"] == [0] * (len(journal(results, 1)[-1]["context"]) - 12) + [1] * 12
    assert shares["sink"] == [1] * 4 + [0] * (len(journal(results, 2)[-1]["context"]) - 12) + [1] * 8
    assert not loads


def test_a_replay_feeds_only_the_turn_s_stream_and_is_not_repeated(run, talk, steps, loads):
    results = run(talk, "cache=tova", "cache.budget=12", "template.history=render", *FIXED_LENGTH)
    turn = journal(results)[1]
    steps.clear()
    first = kept_of(results, turn)
    assert steps[-2:] == [len(turn["context"]), 6]
    loads.clear()
    assert kept_of(results, turn).equals(first)
    assert not loads


def test_a_replay_that_gives_other_losses_says_so(run, talk, capsys):
    results = run(talk, "cache=h2o", "cache.budget=12", *FIXED_LENGTH)
    edit_journal(run_folder(results), lambda turns: turns[0]["tokens"]["nll"].__setitem__(3, 99.0))
    for _ in ("replayed", "stored"):
        harness.kept(results.path, turn=0)
        assert "other losses" in capsys.readouterr().err


def test_a_scored_text_is_shown_as_its_last_token_was_predicted(run):
    results = run("task=score", f"prompts.message='{STORY}'", "cache=h2o", "cache.budget=10", "cache.recent=4")
    *context, _ = journal(results)[0]["context"]
    naive = NaiveCache(tiny_model(), "h2o", 10, recent=4)
    naive.logits(context)
    assert list(harness.kept(results.path)["kept_share"]) == shares_of(naive.held(), len(context))


def test_an_encoder_holds_all(run, tmp_path):
    folder = save(tmp_path / "t5", tiny_encoder_decoder(), encoder_tokenizer())
    table = harness.kept(run(f"model.name={folder}", "prompts.message=Hello", "template=raw", *FIXED_LENGTH).path)
    assert ("".join(table["text"]), set(table["kept_share"])) == ("Hello</s>", {1})


@pytest.mark.parametrize("tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
@given(
    st.lists(st.text(max_size=8) | st.sampled_from([" ", "  the", "<|end|>", "<s>", "東京", "🙂", "\n"]), min_size=1)
)
def test_the_texts_join_to_the_context(tokenizer, parts):
    ids = tokenizer().encode("".join(parts))
    texts = token_texts(tokenizer(), ids)
    assert len(texts) == len(ids)
    assert "".join(texts) == tokenizer().decode(ids, clean_up_tokenization_spaces=False)


def test_a_character_belongs_to_its_last_token():
    tokenizer = sentencepiece_tokenizer()
    assert token_texts(tokenizer, tokenizer.encode("the€ a")) == ["<s>", " the", "", "", "€", " a"]


@pytest.mark.parametrize("name", ["1/results", "2/results", "2_features/caches", "2_features/recall", "2_long/long"])
def test_released_folders_are_replayed(name, tmp_path, capsys, monkeypatch):
    sample = shutil.copytree(Path(__file__).parents[1] / "formats" / name.split("/")[0], tmp_path / "sample")
    monkeypatch.delitem(sys.modules, "sample_code", raising=False)
    results = harness.load(sample / name.split("/")[1])
    for saved in results.runs:
        turn = saved.turns[-1]
        moved = {"model.name": str(sample / "model")}
        table = harness.kept(results.path, saved.run_id, *turn.key[:2], trust_code=True, overrides=moved)
        assert len(table) == turn.context_tokens - saved.task.scores_text
        budget = json.loads((saved.path / "manifest.json").read_text())["settings"].get("cache.budget")
        if budget and saved.spec.schedule != "before_question":
            assert table["kept_share"].sum() == pytest.approx(min(budget, len(table)))
    assert "other losses" not in capsys.readouterr().err


@pytest.mark.pretrained
def test_a_real_model_s_heads_keep_the_first_token_and_differ_on_the_rest(run, pages, capsys):
    keys = ("cache=h2o", "cache.budget=24", "sampling.max_new_tokens=3")
    results = run(f"model.name={SMOLLM2}", f"prompts.message='{STORY} Où? 🙂'", *keys)
    heads = assert_as_in_pages(results, pages, capsys, AutoTokenizer.from_pretrained(SMOLLM2))
    first, *others = shares_of(heads, 30)
    assert first > 0.9
    assert len(set(others)) > 10
