"""The samplers beyond top_k, top_p and min_p, and users' own logits processors."""

import json
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig, LogitsProcessor, TopHLogitsWarper

import harness
from examples.my_sampler import TopA
from harness import InputError
from harness.engine.models.checkpoint import sampling_values
from harness.engine.sampling import constrain, gumbel_noise, warp
from tests.driving import journal, stock_greedy, tokens_by_turn
from tests.engine.test_sampling import BOTH_PATHS, CONTEXT, chooser, model, sampler
from tests.models import save
from tests.simulated import OnDevice, simulated

pytestmark = pytest.mark.usefixtures("no_table_files")

SHORT = ("prompts.limit=2", "sampling.max_new_tokens=12")
OWN = "sampling.processors.own"
REPEATING = CONTEXT + CONTEXT[3:5]
SETTINGS = st.fixed_dictionaries(
    {"temperature": st.floats(0.3, 3)},
    optional={
        "top_k": st.sampled_from([5, 50]),
        "top_p": st.floats(0.3, 1),
        "min_p": st.floats(0, 0.1),
        "typical_p": st.floats(0.05, 1),
        "epsilon_cutoff": st.floats(1e-4, 0.9),
        "eta_cutoff": st.floats(1e-4, 0.9),
        "repetition_penalty": st.floats(0.5, 2),
        "no_repeat_ngram_size": st.sampled_from([1, 2, 3, 4, 99]),
        "suppress_tokens": st.lists(st.integers(0, 511), min_size=1, max_size=200),
    },
)


class Alternating(LogitsProcessor):
    """It keeps a state, draws from torch, and changes the scores in place."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        scores[:, self.calls % 2 :: 2] = -math.inf
        return scores + torch.rand_like(scores)


class Broken(LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores[0]


@given(st.lists(SETTINGS, min_size=1, max_size=3))
def test_each_row_of_a_mixed_batch_has_the_distribution_of_generate(rows):
    wanted = {"max_new_tokens": 1, "output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    outputs = [
        model().generate(torch.tensor([REPEATING]), do_sample=True, **wanted, **{"top_k": 0} | row) for row in rows
    ]
    batch = [sampler(REPEATING, typical_p=0.1), *(sampler(REPEATING, **row) for row in rows)]
    logits = outputs[0].logits[0]
    greedy, *ours = warp(batch, constrain(batch, logits.expand(len(batch), -1)))
    assert greedy.equal(logits[0])
    for scores, output in zip(ours, outputs, strict=True):
        torch.testing.assert_close(scores.softmax(0), output.scores[0][0].softmax(0), atol=1e-6, rtol=0)


@given(st.floats(0.1, 4), st.floats(0.2, 3), st.floats(-2, 2), st.floats(-2, 2), st.lists(st.integers(1, 9)))
def test_top_n_sigma_and_the_count_penalties_follow_their_formulas(sigmas, temperature, presence, frequency, answer):
    logits = torch.randn(200, generator=torch.Generator().manual_seed(len(answer)))
    settings = {"presence_penalty": presence, "frequency_penalty": frequency, "suppress_tokens": [0]}
    tested = sampler([11, 12], temperature=temperature, top_n_sigma=sigmas, no_repeat_ngram_size=99, **settings)
    expected = logits.clone()
    for token_id in answer:
        tested.count(token_id)
    for token_id, count in Counter(answer).items():
        expected[token_id] -= presence + frequency * count
    expected[0] = -math.inf
    expected[expected < expected.max() - sigmas * expected[1:].std()] = -math.inf
    batch = [sampler(temperature=1.0, eta_cutoff=0.1), tested]
    ours = warp(batch, constrain(batch, logits.expand(2, -1)))[1]
    torch.testing.assert_close(ours.softmax(0), (expected / temperature).softmax(0))


@BOTH_PATHS
@given(st.lists(SETTINGS, min_size=1, max_size=3), st.sampled_from([0.0, 1.0]))
def test_both_paths_draw_from_that_chain(kernels, rows, sigmas):
    def batch():
        return [sampler(REPEATING, seed=seed, top_n_sigma=sigmas, **row) for seed, row in enumerate(rows)]

    logits = torch.randn(len(rows), 512, generator=torch.Generator().manual_seed(0))
    drawn = warp(batch(), constrain(batch(), logits)) + gumbel_noise(batch(), 512, logits.device)
    assert [choice.token_id for choice in chooser(kernels)(batch(), logits)] == drawn.argmax(dim=1).tolist()


def test_unused_samplers_cost_no_operation(monkeypatch):
    logits = torch.zeros(2, 50)
    batch = [sampler(CONTEXT, temperature=1.0), sampler(CONTEXT)]
    assert constrain(batch, logits) is logits
    assert not len(batch[0].stream)
    operations = []
    for rows in (batch, [sampler(temperature=1.0, top_n_sigma=1.0), sampler()]):
        on_device = OnDevice(logits)
        with simulated(monkeypatch) as simulation:
            warp(rows, on_device)
        operations.append(simulation.operations)
        assert simulation.waits == 0
    assert operations[0] <= 4 < operations[1]  # an upload, its views, and the division


@pytest.mark.parametrize("beams", [1, 3])
def test_bans_and_processors_give_the_tokens_of_generate(run, beams):
    results = run(
        *SHORT,
        f"sampling.num_beams={beams}",
        "sampling.no_repeat_ngram_size=1",
        "sampling.suppress_tokens=[" + ",".join(map(str, range(100, 300))) + "]",
        "sampling.processors=[{_target_:transformers.SequenceBiasLogitsProcessor,sequence_bias:[[[400],4.0]]}]",
    )
    settings = {"num_beams": beams, "no_repeat_ngram_size": 1, "suppress_tokens": list(range(100, 300))}
    for turn in journal(results):
        expected = stock_greedy(
            model(), turn["context"], 12, eos_token_id=[1, 3], sequence_bias=[[[400], 4.0]], **settings
        )
        assert turn["response_ids"] == expected


def test_processors_run_in_their_order_before_the_temperature():
    logits = 3 * torch.randn(1, 512, generator=torch.Generator().manual_seed(0))
    entries = [{"_target_": "examples.my_sampler.TopA", "a": 0.05}, {"_target_": "transformers.TopHLogitsWarper"}]
    entries[1]["top_h"] = 0.6
    batch = [sampler(CONTEXT, temperature=2.0, processors=entries)]
    assert warp(batch, constrain(batch, logits)).equal(TopHLogitsWarper(0.6)(None, TopA(0.05)(None, logits)) / 2)


@pytest.mark.usefixtures("with_table_files")
def test_a_sweep_of_every_sampler_verifies_and_does_not_depend_on_its_batch(run, tmp_path):
    sweep = (
        *SHORT,
        *("sampling.temperature=1.5", "sampling.typical_p=0.8", "sampling.top_n_sigma=0,2", "sampling.eta_cutoff=0.01"),
        *("sampling.presence_penalty=0.5", "sampling.frequency_penalty=0.2", "sampling.epsilon_cutoff=0.001"),
        f"{OWN}._target_=null,tests.engine.test_samplers.Alternating",
    )
    results = run(*sweep)
    assert len(set(map(str, results.turns.groupby("run_id")["response_ids"].agg(list)))) == 4
    assert "top_n_sigma=2.0 processor=Alternating" in results.labels.values()
    assert tokens_by_turn(run(*sweep, "runner.batch_size=1")) == tokens_by_turn(results)
    with pytest.raises(InputError, match=r"(?s)names the logits processor tests.*Alternating.*\n.*--trust-code"):
        harness.verify(results.path, [f"out={tmp_path / 'again'}"])
    again = [f"out={tmp_path / 'again'}", "runner.report=false"]
    assert harness.verify(results.path, again, trust_code=True).verdict == "identical"


def test_a_list_s_arguments_are_swept_by_their_place_and_order_is_part_of_the_id(run):
    sampled = (*SHORT, "sampling.temperature=1")
    results = run(*sampled, "sampling.processors=[examples.my_sampler.TopA]", "sampling.processors.0.a=0.1,0.9")
    assert list(results.summary["sampling.processors.0.a"]) == [0.1, 0.9]
    both = (f"{OWN}=examples.my_sampler.TopA", "sampling.processors.other=tests.engine.test_samplers.Alternating")
    assert run(*sampled, *both).runs[0].run_id != run(*sampled, *reversed(both)).runs[0].run_id


def test_a_chat_takes_the_same_chain(run, tiny_chat):
    options = {"temperature": 2.0, "typical_p": 0.5, "presence_penalty": 1.0, "processors": "examples.my_sampler.TopA"}
    results = run("prompts.message=Hello", SHORT[1], *(f"sampling.{key}={value}" for key, value in options.items()))
    assert tiny_chat.chat("Hello", **options)[0] == results.turns["response"][0].rstrip("\ufffd")
    assert tiny_chat.chat("Hello", temperature=2.0)[0] != tiny_chat.chat("Hello", **options)[0]


def test_a_checkpoint_gives_every_sampler_but_names_no_code(run, tmp_path):
    stated = {"typical_p": 0.9, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02, "no_repeat_ngram_size": 2}
    stated |= {"suppress_tokens": [7], "presence_penalty": 1.5, "frequency_penalty": 0.5, "top_n_sigma": 2.0}
    folder = save(tmp_path / "model")
    GenerationConfig(do_sample=True, processors=["os.system"], **stated).save_pretrained(folder)
    settings = run(*SHORT, f"model.name={folder}", "sampling=checkpoint").runs[0].spec.by_key
    assert {key: settings[f"sampling.{key}"] for key in stated} == stated
    assert "os.system" not in json.dumps(settings)


@pytest.mark.parametrize("stated", [{"force_words_ids": [[7]]}, {"dola_layers": "high"}, {"token_healing": True}])
def test_a_checkpoint_s_other_ways_of_decoding_are_refused(stated):
    (key,) = stated
    with pytest.raises(InputError, match=f"cannot apply {key}="):
        sampling_values(GenerationConfig(**stated), "model")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"{OWN}=os.system"], "is no logits processor"),
        ([f"{OWN}=harness.run"], "is no logits processor"),
        ([f"{OWN}.a=1"], "the processor own has no _target_"),
        ([f"{OWN}=examples.my_sampler.TopA", f"{OWN}.b=1"], "cannot be built.*keyword argument 'b'"),
        (["sampling.processors=3"], "each processor is a class's name"),
        (["sampling.suppress_tokens=[512]"], "end at 511"),
        (["sampling.eta_cutoff=1"], "below 1"),
    ],
)
def test_a_bad_sampler_is_refused_before_the_model_loads(run, loads, overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)
    assert not loads


def test_a_processor_that_returns_another_shape_is_named(cli):
    status, _, printed = cli(*SHORT, f"{OWN}=tests.engine.test_samplers.Broken")
    assert (status, "Broken must return scores of the shape [1, 512]" in " ".join(printed.split())) == (1, True)
