"""--config, base_config and --KEY VALUE."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.cache import Full, Sink
from harness.files.yaml_text import as_yaml
from harness.settings.validation import applicable
from tests.config.test_sweep import cells, only

AWKWARD = ["${x}", "${oc.env:HOME}", "\\${x}", "???", "a, b", "# no", "no", "007", "1e5", "null", "'é\"", "- x", "\x85"]
TEXTS = st.lists(st.sampled_from([*AWKWARD, *"\\ \n\r\t:{}$😀\u2028\ufeff"]), min_size=1, max_size=4).map("".join)


@pytest.fixture
def write(tmp_path):
    def write(text, name="mine.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def test_later_sources_win(write):
    write("sampling: {max_new_tokens: 1, top_k: 1, min_new_tokens: 1}\nseed: 1", "common/base.yaml")
    file = write("base_config: common/base.yaml\nsampling: {max_new_tokens: 2, top_k: 2}\nseed: 2")
    typed = ("experiment=streaming_chat", "sampling.max_new_tokens=3", "seed=3")
    cell = only(*typed, config=file, flags=[("sampling.max_new_tokens", "4")])
    sampling = cell.sampling
    assert (sampling.min_p, sampling.top_p) == (0, 0.9)  # the default, and the experiment's
    assert (sampling.min_new_tokens, sampling.top_k, cell.seed, sampling.max_new_tokens) == (1, 2, 3, 4)
    assert only("experiment=streaming_chat", config=write("sampling.max_new_tokens: 5")).sampling.max_new_tokens == 5


@pytest.mark.parametrize(
    "text",
    [
        "cache: sink\ncache.budget: 64",
        "defaults:\n  - override /cache: sink\n  - _self_\ncache:\n  budget: 64",
        "cache: {_target_: harness.cache.Sink, budget: 64}",
        "cache:\n  <<: {budget: 32, _target_: harness.cache.Sink}\n  budget: 64\ntemplate:\n",
        '{"cache": "sink", "cache.budget": 64}',
    ],
)
def test_a_file_picks_options_and_sets_keys_and_yields_to_an_option(write, text):
    assert only(config=write(text)).cache == Sink(name="sink", budget=64)
    assert only("cache=full", config=write(text)).cache == Full(name="full")


def test_what_belongs_to_a_file_s_model_or_prompts_does_not_pass_to_others(write):
    file = write("model: distilgpt2\nmodel.revision: abc\nprompts: mt_bench")
    assert only("model.name=distilbert/distilgpt2", config=file).model.revision == "abc"
    for other in ("model=pythia_160m", "model.name=HuggingFaceTB/SmolLM2-135M-Instruct"):
        assert only(other, config=file).model.revision is None
    for other in ("prompts=starter", "prompts.path=mine.jsonl"):
        assert (only(other, config=file).prompts.url, only(other, config=file).prompts.sha256) == (None, None)


def test_a_file_may_hold_a_sweep_or_name_an_experiment(write):
    file = write("hydra:\n  sweeper:\n    params:\n      seed: range(3)")
    assert [cell.seed for cell in cells(config=file, multirun=False)] == [0, 1, 2]
    assert only("seed=7", config=file).seed == 7
    assert len(cells(config=write("experiment: sink_vs_full"), multirun=False)) == 3


@pytest.mark.parametrize("text", ["no", "007", "1e5", "true", "???", "${oc.env:HOME}", "12:30", "2020-01-02", "C#, é"])
def test_unquoted_text_in_a_file_stays_text(write, text):
    file = write(f"prompts.message: {text}\nsampling:\n  temperature: 1e-1\n  stop:\n    - {text}")
    cell = only("seed=${sampling.top_k}", config=file)
    assert (cell.prompts.message, cell.sampling.stop, cell.sampling.temperature) == (text, (text,), 0.1)


@given(TEXTS)
def test_text_survives_the_command_line_saving_and_loading(tmp_path_factory, text):
    """Pitfall: sweep grammar. The seed interpolates, so the text has to come through OmegaConf."""
    cell = only("seed=${sampling.top_k}", flags=[("template.system", text), ("prompts.message", text)])
    assert (cell.template.system, cell.prompts.message) == (text, text)
    tree = applicable(cell.as_tree())
    tree["template"]["kwargs"] = {"one": text, "many": [{"a.b": text}, 1e-7, True]}
    assert yaml.safe_load(as_yaml(tree)) == tree
    file = tmp_path_factory.getbasetemp() / "saved.yaml"
    for saved in (as_yaml(tree), json.dumps(tree)):
        file.write_text(saved)
        assert applicable(only("seed=${sampling.top_k}", config=file).as_tree()) == tree


def test_flags_take_lists_numbers_options_and_sweeps():
    flags = {"cache": "sink", "cache.budget": "64", "sampling.stop": '["a,b","\\n"]', "template.kwargs.mood": "a, b"}
    cell = only(flags=list(flags.items()))
    assert (cell.cache.budget, cell.sampling.stop, cell.template.kwargs) == (64, ("a,b", "\n"), {"mood": "a, b"})
    assert [cell.seed for cell in cells(flags=[("seed", "1,2")])] == [1, 2]


BOMB = "template.kwargs:\n  a0: &a0 [x, x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("seed: 1\nseed: 2", "line 2: seed appears twice"),
        ("sampling: {top_k: 1}\nsampling.top_k: 2", "line 2: sampling.top_k is set twice"),
        ("seed: 1\nprompts.message: a: b", "line 2: not valid YAML"),
        ("sampling:\n  temprature: 1", "mine.yaml: There is no key sampling.temprature. Did you mean"),
        ("cache: sink\ncache.budgte: 3", "Did you mean cache.budget"),
        ("cache: snik", "Did you mean sink"),
        ("cache.budget: 64", "mine.yaml: cache.budget applies to no run"),
        ("seed: [1, 2]", "hydra.sweeper.params.seed: 1,2"),
        ("seed: 010", 'seed="010", which is text, is not valid: it must be a whole number'),
        ("runner.stream: no", "true or false"),
        ("out: ${oc.env:HOME}/x", "do not interpolate"),
        ("base_config: mine.yaml", "goes in a circle"),
        ("base_config: absent.yaml", "there is no file"),
        ("seed: !!python/object/apply:os.getpid []", "is not read"),
        ("hydra.launcher.setup: [ls]", "a file cannot set it"),
        ("template.kwargs.x: &x [*x]", "holds itself"),
        (BOMB, "over 100,000 values"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_its_cause(write, text, message):
    with pytest.raises(InputError, match=message):
        cells(config=write(text))


@pytest.mark.parametrize(
    "text",
    ["model.trust_remote_code: true", "hydra.sweeper.params.model.trust_remote_code: true", "base_config: b.yaml"],
)
def test_a_file_cannot_trust_code_for_the_user(write, text):
    write("model: {trust_remote_code: true}", "b.yaml")
    with pytest.raises(InputError, match="--trust-code"):
        cells(config=write(text))
    assert only(config=write(text), trust_code=True).model.trust_remote_code
    assert only("model.trust_remote_code=true", config=write(text)).model.trust_remote_code
    assert not only("model.trust_remote_code=false", config=write(text)).model.trust_remote_code


def test_a_flag_drops_no_other_typed_key():
    assert only("sampling.temperature=0.7", flags=[("sampling", "greedy")]).sampling.temperature == 0.7
    assert only("model.revision=abc", flags=[("model.name", "a/b")]).model.revision == "abc"
    assert only(flags=[("prompts.message", "a\\\n")]).prompts.message == "a\\\n"
