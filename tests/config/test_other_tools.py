import json

import pytest
import yaml

import harness
from harness.commands.parsing import parse
from harness.config.overrides import spelled
from harness.schema import dotted
from harness.settings.other_tools import OTHER_NAMES, our_key
from harness.wording import suggest
from tests.driving import answer_of, run_folder, write_prompts
from tests.internals import KNOWN_KEYS, Arguments, compose_sweep

# Their name and value, and the same in our words.
PAIRS = [
    ("model_name_or_path", "org/model", "model.name=org/model"),
    ("model_path", "org/model", "model.name=org/model"),
    ("revision", "007", "model.revision=007"),
    ("device", "cpu", "model.device=cpu"),
    ("num_gpus", 2, "model.num_gpus=2"),
    ("max_gpu_memory", "13Gib", "model.max_gpu_memory=13GiB"),
    ("load_8bit", True, "model.load_8bit=true"),
    ("load_4bit", True, "model.load_4bit=true"),
    ("cpu_offloading", True, "model.cpu_offloading=true"),
    ("checkpoint_dir", "one, two", "model.adapters=[one,two]"),
    ("temperature", 0.7, "sampling.temperature=0.7"),
    ("top_p", 0.9, "sampling.top_p=0.9"),
    ("p", 0.9, "sampling.top_p=0.9"),
    ("top_k", -1, "sampling.top_k=0"),
    ("k", 5, "sampling.top_k=5"),
    ("repetition_penalty", 1.1, "sampling.repetition_penalty=1.1"),
    ("max_new_tokens", 9, "sampling.max_new_tokens=9"),
    ("length", 9, "sampling.max_new_tokens=9"),
    ("max_length", 99, "sampling.max_length=99"),
    ("num_beams", 2, "sampling.num_beams=2"),
    ("do_sample", True, "sampling.temperature=1"),
    ("sink_cache", True, "cache=sink"),
    ("window_length", 64, "cache.budget=64"),
    ("num_sink_tokens", 2, "cache.sinks=2"),
    ("message", "Hi, ${you}", 'prompts.message="Hi, ${you}"'),
    ("system_prompt", "1e5", "template.system=1e5"),
    ("debug", True, "runner.verbose=true"),
    ("data_root", "data/", "prompts.path=data/mt_bench.jsonl"),
]


def from_words(*words, config=None):
    flags = parse(list(map(str, words)))
    return compose_sweep(Arguments(flags.overrides, flags.settings, config=config))


def test_the_table_is_whole():
    assert {name for name, *_ in PAIRS} == set(OTHER_NAMES)


@pytest.mark.parametrize(("name", "value", "ours"), PAIRS)
def test_a_name_works_as_a_flag_as_an_override_in_a_file_and_from_python(name, value, ours, tmp_path):
    base = ["cache=sink"] if ours.startswith("cache.") else []
    (tmp_path / "theirs.json").write_text(json.dumps({name: value}))
    words = [] if value is True else [value]
    for sweep in (
        from_words(f"--{name}", *words, *base),
        from_words(*base, f"--{name.replace('_', '-')}={value}"),
        from_words(*base, f"{name}={spelled(our_key(name), value)}"),
        from_words(*base, config=tmp_path / "theirs.json"),
        compose_sweep(Arguments(base, values={name: value})),
    ):
        assert sweep.cells == from_words(*base, ours).cells
        (note,) = sweep.notes
        assert f"reads {name} as " in note.replace("-", "_") and ours.partition("=")[0] in note


def test_a_name_as_an_override_wins_over_a_file_and_can_be_swept(tmp_path):
    (tmp_path / "mine.yaml").write_text("sampling.max_new_tokens: 9\ntemperature: 1")
    cells = from_words("max_new_tokens=3", "top_k=-1,5", config=tmp_path / "mine.yaml").cells
    assert [(cell.sampling.max_new_tokens, cell.sampling.top_k) for cell in cells] == [(3, 0), (3, 5)]
    with pytest.raises(harness.InputError, match=r"top_p and sampling\.top_p both set"):
        from_words("top_p=0.5", "sampling.top_p=0.9")


@pytest.mark.parametrize(
    ("file", "words", "temperatures"),
    [
        ("temperature: 0.7", "--do_sample", [0.7]),
        ("hydra.sweeper.params.sampling.temperature: 0.5,0.7", "--do_sample True", [0.5, 0.7]),
        ("temperature: 0.7", "--do_sample False", [0]),
        ("do_sample: False", "--temperature 0.5", [0.5]),
        ("do_sample: false\ntemperature: 0.7", "", [0]),
        ("do_sample: true\ntemperature: 0", "", [0]),
    ],
)
def test_do_sample_acts_as_in_a_chat_call(file, words, temperatures, tmp_path):
    (tmp_path / "theirs.yaml").write_text(file)
    sweep = from_words(*words.split(), config=tmp_path / "theirs.yaml")
    assert [cell.sampling.temperature for cell in sweep.cells] == temperatures
    assert any("greedy" in note for note in sweep.notes) == (not words)


def test_the_demos_command_runs_and_is_saved_under_our_keys(cli, run, tmp_path):
    questions = write_prompts(tmp_path / "mt_bench.jsonl", ["Tell a long story.", "Go on."])
    theirs = ("--data_root", tmp_path, "--sink_cache", "--window_length", 16, "--num_sink_tokens", 2, "--length", 4)
    status, _, notes = cli(*theirs)
    ours = run(
        f"prompts.path={questions}", "cache=sink", "cache.budget=16", "cache.sinks=2", "sampling.max_new_tokens=4"
    )

    saved = harness.load(tmp_path / "out")
    assert (status, " ".join(notes.split()).count("window_length as cache.budget")) == (0, 1)
    assert saved.summary["run_id"].item() == ours.summary["run_id"].item()
    assert set(dotted(yaml.safe_load((run_folder(saved) / "config.yaml").read_text()))) <= KNOWN_KEYS


def test_run_and_chat_take_the_same_mapping(tiny_folder, tmp_path):
    theirs = {"model_name_or_path": tiny_folder, "device": "cpu", "do_sample": False, "max_new_tokens": 5}
    results = harness.run({**theirs, "message": "Hi", "out": tmp_path, "runner": {"report": False}})
    assert results.turns["response_ids"].item() == answer_of(harness.ChatModel(theirs), "Hi").response_ids
    assert results.turns["response_tokens"].item() == 5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--k 3 --top_k 4", "k and top_k both set sampling.top_k"),
        ("cache=h2o --sink_cache", "cache and sink_cache both set cache"),
        ("--window_length 8", "cache.budget applies to no run"),
        ("--do_sample task=score", "sampling.temperature applies to no run"),
        ("--do_sample sampling=checkpoint", "do_sample=true needs a temperature"),
        ("--sink_cache=maybe", "must be true or false"),
        ("--length --debug", "--length needs a value"),
        ("window_length=8", "cache.budget applies to no run here"),
        ("--style rich --sink_cach --judge-sent-end", r"(?s)--style\. --help.*mean --sink_cache.*--judge-sent-end"),
        ("sampling.colour=1 cache.budgt=8 sed=1", r"(?s)colour\. --help.*mean cache.budget.*mean seed"),
        ("cache=sink cache.colour=1 cache.size=2", r"(?s)cache.colour.*cache.size"),
    ],
)
def test_what_cannot_apply_is_refused_with_all_its_causes(words, cause):
    with pytest.raises(harness.InputError, match=cause):
        from_words(*words.split())


def test_all_of_a_files_unknown_keys_are_named_at_once(tmp_path):
    (tmp_path / "theirs.yaml").write_text("model_path: org/model\nfinetuning_type: lora\nstyle: rich\n")
    with pytest.raises(harness.InputError, match=r"(?s)no key finetuning_type\. --help.*no key style\. --help"):
        from_words(config=tmp_path / "theirs.yaml")


def test_only_a_near_name_is_suggested():
    choices = [f"sampling.{word}{number}" for word in ("top", "stop") for number in range(15)]
    assert suggest("sampling.tpo3", choices) == "Did you mean sampling.top3?"
    assert suggest("sampling.colour", choices).endswith("sampling.top12, and 10 more.")
