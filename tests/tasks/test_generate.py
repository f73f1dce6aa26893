import itertools
import math

import pytest
import torch
import yaml

from harness import InputError
from harness.cache import Full, Recompute, Sink, Window
from tests.driving import backend_for, journal, logits_under, manifest, stock_greedy, write_prompts
from tests.internals import RecomputeBackend
from tests.models import END, EOS, byte_tokenizer, save, tiny_model

pytestmark = pytest.mark.usefixtures("no_table_files")

CONTINUOUS = ("prompts.conversation=continuous", "prompts.limit=3", "sampling.max_new_tokens=12")
SAMPLED = ("sampling.temperature=1", "sampling.max_new_tokens=10")
ENDS = [EOS, END]


def ids_by_turn(results):
    return {(row.prompt_id, row.turn, row.sample_index): row.response_ids for row in results.turns.itertuples()}


def assert_losses_are_those_of_one_token_at_a_time(turns, strategy):
    backend = backend_for(tiny_model())
    backend = RecomputeBackend(backend) if isinstance(strategy, Recompute) else backend
    for turn in turns:
        stream = turn["context"] + turn["response_ids"]
        logits = logits_under(backend, strategy, stream[:-1], 1)[len(turn["context"]) - 1 :]
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(turn["response_ids"]), reduction="none")
        assert turn["tokens"]["nll"] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("history", ["append", "render"])
def test_greedy_tokens_equal_stock_generate(run, batch_size, history):
    results = run(
        "prompts.limit=5",
        "sampling.max_new_tokens=12",
        "sampling.repetition_penalty=1.3",
        "runner.chunk_size=16",
        f"runner.batch_size={batch_size}",
        f"template.history={history}",
    )
    assert len(results.turns) == 10
    for turn in journal(results):
        expected = stock_greedy(tiny_model(), turn["context"], 12, eos_token_id=ENDS, repetition_penalty=1.3)
        assert turn["response_ids"] == expected
        assert turn["response"] == byte_tokenizer().decode(expected, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("overrides", "strategy"),
    [
        ("cache=full", Full()),
        ("cache=window cache.budget=20", Window(budget=20)),
        ("cache=sink cache.budget=20", Sink(budget=20)),
        ("cache=sink cache.budget=20 cache.positions=original", Sink(budget=20, positions="original")),
        ("cache=recompute cache.budget=20", Recompute(budget=20)),
    ],
)
def test_generation_across_turns_equals_scoring_its_own_output(run, overrides, strategy):
    """The stop strings span tokens, so some are fed and then taken back."""
    stops = [f"'{first}{second}'" for first in "aeioustn" for second in " aeiostnr"]
    results = run(*CONTINUOUS, *overrides.split(), "sampling=nucleus", f"sampling.stop=[{','.join(stops)}]")
    assert {"stop", "length"} & set(results.turns["finish_reason"])
    assert_losses_are_those_of_one_token_at_a_time(journal(results), strategy)


def test_the_sink_levels_off_and_both_arms_feed_only_what_a_turn_adds(run):
    results = run(*CONTINUOUS, "cache=full,sink", "cache.budget=64", "sampling.min_new_tokens=12")
    full, sink = (results.turns[results.turns["cache"] == name] for name in ("full", "sink"))
    token_bytes = 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, channels, float32
    fed = (full["context_tokens"] + full["response_tokens"] - 1).tolist()
    assert full["cache_bytes"].tolist() == [count * token_bytes for count in fed]
    assert sink["cache_bytes"].tolist() == [min(count, 64) * token_bytes for count in fed]
    assert sink["evicted_tokens"].tolist() == [max(0, count - 64) for count in fed]
    assert results.summary["evicted_tokens"].tolist() == [0, fed[-1] - 64]
    for arm in (full, sink):
        assert arm["prefill_tokens"].tolist() == (arm["context_tokens"] - [0, *fed[:-1]]).tolist()


def test_render_encodes_the_whole_history_under_every_cache(run):
    turns = run(*CONTINUOUS, "cache=full,sink", "cache.budget=64", "template.history=render").turns
    assert turns["prefill_tokens"].tolist() == turns["context_tokens"].tolist()


def test_the_penalty_counts_evicted_tokens(run):
    results = run(*CONTINUOUS, "cache=sink", "cache.budget=8", "sampling.repetition_penalty=1000")
    for turn in journal(results):
        assert not set(turn["response_ids"]) & set(turn["context"])


class TestTurnsAreClosedAsTheTemplateWould:
    """Pitfall: cache and history disagree."""

    @pytest.fixture
    def two_turns(self, run, tmp_path):
        path = write_prompts(tmp_path / "p.jsonl", ["Tell me about the sea.", "More?"])
        return lambda *overrides: journal(run(f"prompts.path={path}", "sampling.max_new_tokens=20", *overrides))

    @staticmethod
    def assert_closed(first, second):
        decode = byte_tokenizer().decode
        closing = "<|end|>\n<|start|>user\nMore?<|end|>\n<|start|>assistant\n"
        assert decode(second["context"]) == decode(first["context"]) + first["response"] + closing

    def test_after_the_length_limit(self, two_turns):
        first, second = two_turns()
        assert (first["finish_reason"], len(first["response_ids"])) == ("length", 20)
        self.assert_closed(first, second)

    @pytest.mark.parametrize(("cache", "strategy"), [("full", Full()), ("sink", Sink(budget=10))])
    def test_after_a_stop_string_that_begins_inside_a_token(self, two_turns, cache, strategy):
        overrides = [f"cache={cache}", *(["cache.budget=10"] if cache == "sink" else [])]
        free = two_turns(*overrides)[0]
        pieces = [byte_tokenizer().decode([token_id]) for token_id in free["response_ids"]]
        left, right = next(
            pair for pair in itertools.pairwise(pieces) if len(pair[0]) > 1 and "".join(pair).replace(" ", "").isalpha()
        )
        stop = left[-1] + right
        first, second = two_turns(*overrides, f"sampling.stop=['{stop}']")
        assert (first["finish_reason"], first["response"]) == ("stop", free["response"].partition(stop)[0])
        assert second["kept_tokens"] <= len(first["context"]) + len(first["response_ids"]) - 2
        self.assert_closed(first, second)
        assert_losses_are_those_of_one_token_at_a_time([first, second], strategy)

    def test_after_any_of_several_end_tokens(self, two_turns, tmp_path):
        free = two_turns()[0]["response_ids"]
        model = tiny_model()
        model.generation_config.eos_token_id = [EOS, free[3]]
        name = f"model.name={save(tmp_path / 'm', model)}"
        first, second = two_turns(name)
        assert (first["finish_reason"], first["response_ids"]) == ("eos", free[:4])
        self.assert_closed(first, second)
        assert len(two_turns(name, "sampling.min_new_tokens=6")[0]["response_ids"]) > 6


class TestSettingsAreAppliedAndNoneIsHidden:
    """Pitfall: a setting is not applied, or a hidden one is."""

    @pytest.fixture
    def opinionated(self, tmp_path):
        model = tiny_model()
        model.generation_config.update(
            do_sample=True, temperature=0.5, top_k=2, repetition_penalty=3.0, max_new_tokens=7
        )
        return f"model.name={save(tmp_path / 'm', model)}"

    @pytest.mark.parametrize("sampling", ["greedy", "nucleus"])
    def test_a_generation_config_changes_nothing(self, run, opinionated, sampling):
        common = ("prompts.limit=2", "sampling.max_new_tokens=12", f"sampling={sampling}")
        assert ids_by_turn(run(*common, opinionated)) == ids_by_turn(run(*common))

    def test_unless_it_is_asked_for(self, run, opinionated):
        asked = run("prompts.limit=2", opinionated, "sampling=checkpoint")
        spelt_out = ["temperature=0.5", "top_k=2", "repetition_penalty=3", "max_new_tokens=7"]
        typed = run("prompts.limit=2", opinionated, *(f"sampling.{setting}" for setting in spelt_out))
        assert ids_by_turn(asked) == ids_by_turn(typed)
        assert asked.summary["run_id"].equals(typed.summary["run_id"])

    def test_zero_is_a_value(self, run, opinionated):
        common = ("prompts.limit=2", opinionated, "sampling=checkpoint")
        for turn in journal(run(*common, "sampling.temperature=0")):
            expected = stock_greedy(tiny_model(), turn["context"], 7, eos_token_id=ENDS, repetition_penalty=3.0)
            assert turn["response_ids"] == expected
        unlimited = run(*common, "sampling.top_k=0")
        assert manifest(unlimited)["settings"]["sampling.top_k"] == 0
        assert ids_by_turn(unlimited) != ids_by_turn(run(*common))

    def test_null_and_empty_are_values(self, run, tmp_path):
        model = tiny_model()
        model.generation_config.update(max_length=40, stop_strings=["e"])
        common = (f"model.name={save(tmp_path / 'm', model)}", "sampling=checkpoint", "prompts.message=Hi")

        def limits(*typed):
            settings = manifest(run(*common, *(f"sampling.{setting}" for setting in typed)))["settings"]
            return [settings[f"sampling.{key}"] for key in ("stop", "max_length", "max_new_tokens")]

        assert limits() == [["e"], 40, 256]
        assert limits("stop=[]", "max_length=null", "max_new_tokens=3") == [[], None, 3]
        assert limits("max_length=30", "max_new_tokens=null") == [["e"], 30, None]

    def test_what_the_sampler_lacks_is_refused(self, run, tmp_path):
        model = tiny_model()
        model.generation_config.min_length = 3
        with pytest.raises(InputError, match="cannot apply min_length=3"):
            run(f"model.name={save(tmp_path / 'm', model)}", "sampling=checkpoint")

    def test_a_temperature_samples_under_greedy_and_a_moot_key_is_reported(self, run, capsys):
        greedy = run("prompts.limit=1", "sampling.max_new_tokens=10", "sampling.top_p=0.5,0.9")
        assert len(greedy.summary) == 1
        assert "sampling.top_p cannot change these results" in capsys.readouterr().err
        assert ids_by_turn(run("prompts.limit=1", *SAMPLED)) != ids_by_turn(greedy)


@pytest.mark.parametrize("name", ["checkpoint-500", "my-vicuna-test"])
def test_a_folder_s_name_does_not_choose_its_template(run, tmp_path, name):
    results = run(f"model.name={save(tmp_path / name)}", "prompts.message=Hi", "sampling.max_new_tokens=1")
    assert results.turns["template"].tolist() == ["tokenizer"]
    assert (
        byte_tokenizer().decode(journal(results)[0]["context"]) == "<s><|start|>user\nHi<|end|>\n<|start|>assistant\n"
    )


def test_sampled_tokens_depend_on_neither_batch_nor_order(run, tmp_path):
    """Pitfall: output depends on batch or order."""
    prompts = [{"question_id": size, "turns": ["word " * size, "and?"]} for size in (1, 30, 7, 90)]
    common = (*SAMPLED, "sampling.top_p=0.9", "sampling.samples=2", "cache=sink", "cache.budget=24")

    def sampled(selection, *overrides):
        return ids_by_turn(run(*common, f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *selection)}", *overrides))

    alone = sampled(prompts, "runner.batch_size=1")
    assert len({tuple(ids) for ids in alone.values()}) == 16
    assert sampled(prompts[::-1], "runner.batch_size=3", "runner.chunk_size=5") == alone
    assert sampled(prompts[2:3]).items() < alone.items()
    assert not any(ids == alone[key] for key, ids in sampled(prompts, "seed=1").items())


def test_raw_examples_are_spaced_even_where_an_answer_is_empty(run, tmp_path):
    def chat(*texts):
        roles = itertools.cycle(["user", "assistant"])
        return {"messages": [{"role": next(roles), "content": text} for text in texts]}

    path = write_prompts(tmp_path / "p.jsonl", chat("One", "", "Two", "2"), chat("Three"))
    shots = ("template=raw", "prompts.shots=1", "prompts.recorded=history")
    (turn,) = journal(run(f"prompts.path={path}", *shots, "sampling.max_new_tokens=1"))
    assert byte_tokenizer().decode(turn["context"]) == "<s>One \n\nTwo 2\n\nThree"


def test_max_length_counts_the_whole_stream(run, capsys):
    turns = run(*CONTINUOUS, "sampling.max_length=100", "cache=sink", "cache.budget=16").turns
    room = (100 - turns["context_tokens"]).clip(0, 12)
    assert turns["response_tokens"].tolist() == room.tolist()
    assert set(turns["finish_reason"]) == {"length"}
    assert "its answer is empty" in capsys.readouterr().err


class TestOverflow:
    """Pitfall: input longer than the context."""

    @pytest.fixture
    def short(self, run, tmp_path):
        folder = save(tmp_path / "m", tiny_model(max_position_embeddings=150))
        return lambda *overrides: run(f"model.name={folder}", *CONTINUOUS, "sampling.min_new_tokens=12", *overrides)

    def test_full_stops_and_names_the_choices_while_sink_goes_on(self, short, capsys):
        results = short("cache=full,sink", "cache.budget=32")
        full, sink = (results.turns[results.turns["cache"] == name] for name in ("full", "sink"))
        reasons = full["finish_reason"].tolist()
        first = reasons.index("overflow")
        assert 0 < first < 5
        assert reasons[first:] == ["overflow"] * (6 - first)
        assert full["latency_s"].iloc[first + 1 :].isna().all()
        assert results.tokens.query("cache == 'full'")["position"].max() < 150
        assert (set(sink["finish_reason"]), sink["past_context"].any()) == ({"length"}, False)
        assert results.summary["status"].tolist() == ["done", "done"]
        assert "runner.on_overflow=truncate, cut_middle or continue" in capsys.readouterr().err
        assert "do not compare" in results.caveats[0]

    @pytest.mark.parametrize("cache", ["cache.positions=original", "cache.budget=151"])
    def test_a_sink_whose_positions_pass_the_context_stops_too(self, short, cache):
        assert "overflow" in set(short("cache=sink", "cache.budget=32", cache).turns["finish_reason"])

    def test_an_answer_is_cut_where_the_context_ends(self, short):
        first = short("sampling.max_new_tokens=200", "sampling.min_new_tokens=200").turns.iloc[0]
        assert (first["finish_reason"], first["context_tokens"] + first["response_tokens"]) == ("overflow", 150)

    def test_an_answer_that_the_context_cuts_counts_as_one_that_its_limit_cuts(self, short, tmp_path):
        records = (
            {"id": "fits", "prompt": "Add", "reference": "7"},
            {"id": "long", "prompt": "a " * 200, "reference": "7"},
        )
        common = (f"prompts.path={write_prompts(tmp_path / 'sums.jsonl', *records)}", "prompts.conversation=separate")

        def answering(tokens):
            return short(*common, f"sampling.max_new_tokens={tokens}", f"sampling.min_new_tokens={tokens}")

        by_context = answering(200)
        by_limit = answering(by_context.turns["response_tokens"].iloc[0])
        assert by_context.turns["finish_reason"].tolist() == ["overflow", "overflow"]
        assert by_limit.turns["finish_reason"].tolist() == ["length", "overflow"]
        figures = [one.metrics.set_index("metric")[["mean", "turns"]] for one in (by_context, by_limit)]
        assert figures[0].equals(figures[1])
        assert figures[0].loc["truncated"].tolist() == [1, 1]
        assert figures[0].loc["accuracy", "turns"] == 1
        assert "The model's context cut 100%" in " ".join(by_context.caveats)
        assert "in 1 of 2 turns the answer ran into the context" in " ".join(by_context.caveats)

    def test_no_renumbering_cache_is_offered_under_a_schedule_that_rules_it_out(self, short, capsys):
        short("cache=sink", "cache.budget=32", "cache.schedule=periodic", "cache.interval=8")
        warning = " ".join(capsys.readouterr().err.split())
        assert ("recorded as overflow" in warning, "renumbers" in warning) == (True, False)

    def test_truncate_drops_the_oldest_whole_turns(self, short):
        results = short("runner.on_overflow=truncate", "template.system=Brief")
        turns = journal(results)
        assert {turn["finish_reason"] for turn in turns} == {"length"}
        assert turns[-1]["dropped_turns"] > 0
        for index, turn in enumerate(turns):
            text = byte_tokenizer().decode(turn["context"])
            assert len(turn["context"]) + 12 <= 150
            assert text.startswith(
                f"<s><|start|>system\nBrief<|end|>\n<|start|>user\n{turns[turn['dropped_turns']]['prompt']}"
            )
            assert text.count("<|start|>user") == index + 1 - turn["dropped_turns"]
        assert_losses_are_those_of_one_token_at_a_time(turns, Full())

    def test_truncate_never_cuts_a_message(self, short, tmp_path):
        path = write_prompts(tmp_path / "p.jsonl", ["word " * 200, "Short."])
        turns = short("runner.on_overflow=truncate", f"prompts.path={path}").turns
        assert turns["finish_reason"].tolist() == ["overflow", "length"]

    def test_continue_marks_the_rows(self, short):
        turns = short("runner.on_overflow=continue").turns
        assert turns["past_context"].tolist() == (turns["context_tokens"] + 12 > 150).tolist()
        assert set(turns["past_context"]) == {False, True}


def test_the_guard_is_reported_and_a_run_whose_logits_are_never_finite_fails(run, tmp_path):
    one, every = tiny_model(), tiny_model()
    one.lm_head.weight.data[7] = math.nan
    every.lm_head.weight.data[:] = math.nan
    folders = f"{save(tmp_path / 'every', every)},{save(tmp_path / 'one', one)}"
    results = run(f"model.name={folders}", "prompts.limit=1", *SAMPLED)
    assert results.summary["status"].tolist() == ["failed", "failed"]
    assert "the logits of every token held NaN" in results.summary["error"].iloc[1]
    assert results.turns["finish_reason"].tolist() == ["error", "error", "length", "length"]
    assert results.summary["guarded_tokens"].tolist() == [1, 20]
    assert results.tokens["nll"].isna().all()
    assert any("20 tokens held NaN or infinity" in caveat for caveat in results.caveats)


@pytest.mark.parametrize(("spoilt", "status"), [(slice(None), "failed"), (slice(EOS, EOS + 1), "done")])
def test_scoring_fails_only_if_no_token_s_logits_are_finite(run, tmp_path, spoilt, status):
    model = tiny_model()
    model.model.embed_tokens.weight.data[spoilt] = math.nan
    model.model.embed_tokens.weight.data[byte_tokenizer().encode("~")[-1]] = math.nan
    texts = write_prompts(tmp_path / "texts.jsonl", ["Some words"], ["~ and more"])
    summary = run(f"model.name={save(tmp_path / 'm', model)}", "task=score", f"prompts.path={texts}").summary
    assert (summary["status"].item(), summary["guarded_tokens"].item() > 0) == (status, True)


def test_a_rewriting_template_is_reported_once(run, tmp_path, capsys):
    source = tmp_path / "t.jinja"
    source.write_text("{{ messages | length }}{% for m in messages %}[{{ m.content }}]{% endfor %}")
    results = run(*CONTINUOUS, "template=jinja", f"template.path={source}")
    assert capsys.readouterr().err.count("would rewrite earlier turns") == 1
    folder = results.path / "runs" / manifest(results)["run_id"]
    assert (folder / "template.jinja").read_text() == source.read_text()
    assert yaml.safe_load((folder / "config.yaml").read_text())["template"]["path"] == str(source)
