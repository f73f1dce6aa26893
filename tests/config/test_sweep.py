import random
import shlex
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import InputError
from harness.cache import Full, Sink
from harness.config.hydra_bridge import search
from harness.config.overrides import quoted, read_axis
from harness.settings import Settings
from tests.internals import Arguments, Catalogue, compose_sweep

CATALOGUE = Catalogue()
NEEDED = {
    "cache=kvpress": ["cache.press._target_=kvpress.KnormPress"],
    "model=server": ["model.url=http://127.0.0.1:8000/v1", "model.name=small"],
    "template=fastchat": ["template.name=llama-2"],
    "template=jinja": ["template.path=chat.jinja"],
}


def cells(*overrides, catalogue=CATALOGUE, **arguments):
    return compose_sweep(Arguments(overrides, catalogue=catalogue, **arguments)).cells


def only(*overrides, **arguments):
    (cell,) = cells(*overrides, **arguments)
    return cell


@pytest.mark.parametrize(
    "choice", [f"{group}={option}" for group in CATALOGUE.groups for option in CATALOGUE.options(group)]
)
def test_every_option_composes(choice):
    assert all(isinstance(cell, Settings) for cell in cells(choice, *NEEDED.get(choice, [])))


def test_the_yaml_defaults_are_the_schema_s():
    model, prompts = {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"}, {"name": "starter"}
    assert only().as_tree() == Settings(model=model, prompts=prompts, cache=Full(name="full")).as_tree()
    assert only("cache=sink").cache == Sink(name="sink", budget=256, sinks=4, positions="cache")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sampling.temprature=1", "no key sampling.temprature. Did you mean sampling.temperature"),
        ("+sampling.temprature=1", "Did you mean sampling.temperature"),
        ("sampling.temp=1", "Did you mean sampling.temperature"),
        ("sampling.max_tokens=1", "Did you mean sampling.max_new_tokens"),
        ("sampling.seed=1", "Did you mean seed"),
        ("sampling.temperature=0, 1", "no space after their commas"),
        ("model=gpt2", "type model.name=gpt2"),
        ("prompts=data/mine.csv", r"mine.csv\. For a file, type prompts.path=data/mine.csv"),
        ("runs/a/config.yaml", "type --config runs/a/config.yaml"),
        ("min_p=1", "Did you mean sampling.min_p"),
        ("cahce=sink", "Did you mean cache"),
        ("cache=snik", "no option cache=snik. Did you mean sink"),
        ("model=owner/name", "type model.name=owner/name"),
        ("cache=sink cache.positions=orignal", "Did you mean original"),
        ("cache=sink cache.budget=4", "cache.sinks=4 leaves no room in cache.budget=4; use cache.sinks=3"),
        ("cache=sink cache.budget=64,2", "leaves no room"),
        ("cache=window cache.budget=0", "cache.budget=0 is not valid: it must be at least 1"),
        ("sampling.top_p=1.5", "sampling.top_p=1.5 is not valid: it must be at most 1"),
        ("sampling.top_p=0", "above 0"),
        ("sampling.top_k=2.5", "a whole number"),
        ("sampling.top_k=true", "a whole number"),
        ("sampling.temperature=hot", "a number"),
        ("sampling.temperature=nan", "a finite number"),
        ("sampling.temperature=1e-50", "use 0 for greedy"),
        ("sampling.min_new_tokens=300", "above sampling.max_new_tokens=256"),
        ("sampling.max_new_tokens=null", "both null"),
        ("sampling.stop=['']", "not empty"),
        ("runner.batch_size=many", "a whole number or 'auto'"),
        ("runner.stream=yes", "true or false"),
        ("runner.stream=true runner.batch_size=4", "runner.batch_size=1"),
        ("model.dtype=float8", "Did you mean float"),
        ("model.device=gpu", "choose from auto, cpu, cuda"),
        ("template=fastchat", "needs a name"),
        ("prompts.path=a.jsonl prompts.message=Hi", "both set"),
        (
            "cache.budget=64",
            "cache.budget applies to no run here: it belongs to cache=.*h2o, .*sink, .* or window",
        ),
        ("cache=window cache.sinks=2", "belongs to cache=sink"),
        ("template.name=llama-2", "belongs to template=fastchat"),
        ("template=alpaca template.kwargs.x=1", "belongs to template=tokenizer or jinja"),
        ("prompts.input=x", "goes with prompts.message"),
        ("task.max_tokens=9", "belongs to task=score"),
        ("task=score sampling.temperature=1", "generates nothing"),
        ("task=score template=vicuna", "generates nothing"),
        ("task=score runner.on_overflow=truncate", "use stop or continue"),
        ("template.kwargs=thinking", "a mapping"),
        ("sampling.stop=[###,b]", r"""as in 'sampling.stop=\["###","b"\]"""),
        ("hydra.run.dir=x", "out=DIR"),
        ("out=a,b", "one folder"),
        ("~seed", "cannot be deleted"),
        ("sink", "not of the form KEY=VALUE"),
        ("seed=range(0)", "no values"),
        ("seed=sort(range(0))", "no values"),
        ("seed=sort(range(0,1,0))", "never reaches its end"),
        ("seed=int(range(0,inf))", "never reaches its end"),
        ("seed=sort(range(1000000000000))", "the limit is 10,000"),
        ("seed=sort(range(10001))", "the limit is 10,000"),
        ("seed=interval(0,1)", "use range"),
        ("seed=${nowhere}", "seed: .*nowhere"),
    ],
)
def test_bad_input_is_refused_in_two_lines_at_most(arguments, message):
    with pytest.raises(InputError, match=message) as refusal:
        cells(*arguments.split())
    assert len(str(refusal.value).splitlines()) <= 2


def test_several_values_need_the_flag_unless_an_experiment_sweeps():
    with pytest.raises(InputError, match="Add -m"):
        cells("cache=full,sink", multirun=False)
    demo = cells("experiment=sink_vs_full", multirun=False)
    assert [(cell.cache.name, cell.runner.batch_size) for cell in demo] == [("full", 1), ("window", 1), ("sink", 1)]


@pytest.mark.parametrize("step", [1, -1])
def test_a_key_applies_to_the_cells_that_have_it(step):
    budgets = {
        getattr(cell.cache, "budget", None) for cell in cells(*["cache=full,sink", "cache.budget=64,128"][::step])
    }
    assert budgets == {None, 64, 128}


def test_hydra_s_sweep_functions_and_interpolation_work():
    assert [cell.seed for cell in cells("seed=range(3)")] == [0, 1, 2]
    assert [cell.cache.name for cell in cells("cache=glob(*,exclude=[full,h2o,tova,*kv,random,k*,e*])")] == [
        "recompute",
        "sink",
        "window",
    ]
    assert (
        only("cache=sink", "cache.budget=32", "sampling.max_new_tokens=${cache.budget}").sampling.max_new_tokens == 32
    )


def test_streaming_chat_is_as_promised_and_yields_to_what_is_typed():
    cell = only("experiment=streaming_chat")
    assert (cell.template.kind, cell.cache.budget, cell.cache.sinks) == ("user_assistant", 256, 2)
    assert (cell.prompts.name, cell.prompts.conversation, cell.runner.stream) == ("mt_bench", "continuous", True)
    sampling = cell.sampling
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.max_new_tokens) == (1, 0.9, 0, 1000)
    assert only("experiment=streaming_chat", "cache=full").cache == Full(name="full")
    assert only("experiment=streaming_chat", "sampling=greedy").sampling.temperature == 0
    assert only("experiment=sink_vs_full", "cache=sink", "cache.budget=32").cache.budget == 32


@given(st.text(st.sampled_from(list("ab ,'\"\\#$é{}?=\n😀")), min_size=1))
def test_the_quoting_that_errors_suggest_carries_any_text(text):
    assert only(*shlex.split(quoted("prompts.message", text))).prompts.message == text


@pytest.mark.parametrize("text", ["007", "1e5", "true", "${oc.env:HOME}", "???", "Why?"])
def test_unquoted_text_stays_text(text):
    assert only(f"prompts.message={text}").prompts.message == text


@pytest.mark.parametrize("text", ["Hello, world", "It's late"])
def test_text_that_the_grammar_would_misread_gets_its_quoting(text):
    with pytest.raises(InputError) as refusal:
        cells(f"prompts.message={text}")
    assert quoted("prompts.message", text) in str(refusal.value)


def test_stop_strings_take_escapes_and_numbers():
    assert only(r"sampling.stop=['\n\n','\\newline']").sampling.stop == ("\n\n", r"\newline")
    assert only("sampling.stop=10").sampling.stop == ("10",)


def test_a_user_s_own_options(tmp_path):
    for name, text in {
        "cache/tight": "_target_: harness.cache.Sink\nbudget: 16",
        "model/pinned": "name: a/b\nrevision: abc\ntrust_remote_code: true",
        "sampling/typo": "top_q: 1",
        "sampling/torn": "a: [",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    catalogue = Catalogue(str(tmp_path))
    (cell,) = cells("cache=tight", "model=pinned", "model.name=c/d", catalogue=catalogue)
    assert cell.cache == Sink(name="tight", budget=16)
    assert (cell.model.revision, cell.model.trust_remote_code) == (None, False)
    for option, message in (("typo", "no key sampling.top_q"), ("torn", "not valid YAML")):
        with pytest.raises(InputError, match=message):
            cells(f"sampling={option}", catalogue=catalogue)


def test_a_typed_option_beats_an_experiment_in_what_the_option_sets(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text(
        "# @package _global_\nmodel: {name: a/b, revision: abc}\nprompts: {path: p.jsonl}\ncache: {sinks: 2}\n"
        "sampling: {temperature: 0.7, max_new_tokens: 9}"
    )
    typed = ["experiment=mine", "model=distilgpt2", "sampling=greedy", "prompts=starter", "cache=sink"]
    catalogue = Catalogue(str(tmp_path))
    (cell,) = cells(*typed, catalogue=catalogue)
    assert (cell.model.name, cell.model.revision, cell.prompts.path) == ("distilbert/distilgpt2", None, None)
    assert (cell.sampling.temperature, cell.sampling.max_new_tokens, cell.cache.sinks) == (0, 9, 2)
    assert cells("sampling.temperature=2", *typed, catalogue=catalogue)[0].sampling.temperature == 2


def test_a_cache_is_never_labelled_as_another():
    assert only("cache._target_=harness.cache.Window").cache.name == "window"
    assert only("cache=sink", "cache.name=null").cache.name == "sink"


def test_a_range_of_decimals_has_round_values_and_leaves_out_its_end():
    assert [cell.sampling.temperature for cell in cells("sampling.temperature=range(0.1,0.4,0.1)")] == [0.1, 0.2, 0.3]


def test_functions_of_a_range_give_what_python_gives():
    functions = {
        "sort({})": sorted,
        "sort(sweep={},reverse=true)": lambda values: sorted(values, reverse=True),
        "shuffle({})": list,
        "tag(mine,{})": list,
        "int({})": lambda values: list(map(int, values)),
        "float({})": lambda values: list(map(float, values)),
    }
    draw = random.Random(0)
    for _ in range(300):
        unit, kind = draw.choice([(Decimal(1), int), (Decimal("0.1"), float), (Decimal("0.001"), float)])
        step = draw.choice([-1, 1]) * draw.randint(1, 12)
        start = draw.randint(-30, 30) + draw.choice([0, 10**7])
        stop = start + draw.randint(1, 40) * (1 if step > 0 else -1)
        text, is_ordered = f"range({start * unit},{stop * unit},{step * unit})", True
        expected = [kind(number * unit) for number in range(start, stop, step)]
        for call in draw.choices(list(functions), k=draw.randint(0, 3)):
            text, expected = call.format(text), functions[call](expected)
            is_ordered = "sort" in call or (is_ordered and "shuffle" not in call)
        order = list if is_ordered else sorted
        assert repr(order(read_axis(f"seed={text}", CATALOGUE).values)) == repr(order(expected)), text


def test_a_search_takes_the_values_of_a_sorted_range(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    keys = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=20", "hydra.sweeper.sampler.seed=0"]
    tried = set()

    def evaluate(trials):
        tried.update(override for trial in trials for override in trial)
        return [0.0] * len(trials)

    search(CATALOGUE.hydra_node(keys, None), ["t=sort(range(1.3,0,-0.5))"], evaluate, str(tmp_path))
    assert tried == {"t=0.3", "t=0.8", "t=1.3"}


def test_an_option_that_ends_an_experiment_s_sweep_says_so():
    sweep = compose_sweep(Arguments(["experiment=sampling_sweep", "sampling=greedy"], catalogue=CATALOGUE))
    assert [(cell.sampling.temperature, cell.sampling.top_p) for cell in sweep.cells] == [(0, 0.8), (0, 0.95)]
    assert sweep.notes == ("Warning: sampling=greedy sets sampling.temperature, which is therefore not swept.",)


def test_a_trial_s_option_drops_no_typed_key():
    space = ["hydra/sweeper=optuna", "objective=turns", "sampling=greedy,nucleus", "sampling.temperature=0.7"]
    search = compose_sweep(Arguments(space, catalogue=CATALOGUE)).search
    sampling = search.cell_at(["sampling=nucleus"]).sampling
    assert (search.space, sampling.temperature, sampling.top_p) == (("sampling=greedy,nucleus",), 0.7, 0.9)


@pytest.mark.parametrize("overrides", ["seed=1", None, ["seed", 1]])
def test_overrides_from_python_must_be_a_list_of_texts(overrides):
    with pytest.raises(InputError, match="must be a list"):
        harness.run(overrides)


def test_a_baseline_from_python_must_be_a_mapping(tmp_path):
    with pytest.raises(InputError, match="baseline takes a mapping"):
        harness.compare(tmp_path, baseline=["cache=full"])
