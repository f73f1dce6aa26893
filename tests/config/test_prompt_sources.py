"""What each source of settings says of the prompts holds: their set, their limits and their cut."""

import json

import pytest

from harness import InputError
from tests.config.test_sweep import CATALOGUE, only
from tests.driving import write_prompts
from tests.internals import Arguments, Catalogue, CellReader, compose_sweep


@pytest.fixture
def longbench(tmp_path):
    """The overrides for one prompt of LongBench, whose answer has a limit of 4 tokens."""
    (tmp_path / "dataset2prompt.json").write_text(json.dumps({"qasper": "{context}\n\n{input}"}))
    (tmp_path / "dataset2maxlen.json").write_text(json.dumps({"qasper": 4}))
    record = {"_id": "a", "dataset": "qasper", "context": "A text.", "input": "Why?", "answers": ["So"]}
    path = write_prompts(tmp_path / "qasper.jsonl", record)
    return ["prompts=longbench", f"prompts.path={path}", f"prompts.protocol_dir={tmp_path}"]


def planned(overrides, config=None, catalogue=CATALOGUE):
    (cell,) = CellReader(compose_sweep(Arguments(overrides, config=config, catalogue=catalogue))).cells()
    return cell.settings.runner.on_overflow, cell.prompts[0].max_new_tokens


@pytest.mark.parametrize(
    ("base", "file", "expected"),
    [
        ("seed: 1", "", ("cut_middle", 4)),
        ("runner.on_overflow: stop", "", ("stop", 4)),
        ("runner.on_overflow: continue", "", ("continue", 4)),
        ("sampling.max_new_tokens: 9", "", ("cut_middle", None)),
        ("sampling.max_new_tokens: 9", "prompts.own_limits: true", ("cut_middle", 4)),
        ("prompts.own_limits: true", "sampling.max_new_tokens: 9", ("cut_middle", None)),
    ],
)
def test_a_base_config_wins_over_a_benchmark_s_protocol(longbench, tmp_path, base, file, expected):
    (tmp_path / "base.yaml").write_text(base)
    (tmp_path / "mine.yaml").write_text(f"base_config: base.yaml\n{file}")
    assert planned(longbench, tmp_path / "mine.yaml") == expected


def test_an_experiment_s_overflow_mode_wins_over_longbench_s_cut(longbench, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\nrunner: {on_overflow: continue}")
    assert planned([*longbench, "experiment=mine"], catalogue=Catalogue(str(tmp_path))) == ("continue", 4)


def test_an_experiment_s_sweep_of_answer_limits_replaces_the_benchmark_s(longbench, tmp_path):
    (tmp_path / "experiment").mkdir()
    sweep = "# @package _global_\nhydra: {sweeper: {params: {sampling.max_new_tokens: '8,9'}}}"
    (tmp_path / "experiment" / "mine.yaml").write_text(sweep)
    arguments = Arguments([*longbench, "experiment=mine"], catalogue=Catalogue(str(tmp_path)))
    cells = CellReader(compose_sweep(arguments)).cells()
    limits = [(cell.settings.sampling.max_new_tokens, cell.prompts[0].max_new_tokens) for cell in cells]
    assert limits == [(8, None), (9, None)]


def test_a_length_to_cut_to_is_refused_where_longbench_is_told_not_to_cut(longbench, cli):
    assert cli(*longbench, "runner.cut_to=80", "--dry-run")[0] == 0
    status, _, printed = cli(*longbench, "runner.cut_to=80", "runner.on_overflow=stop", "--dry-run")
    assert (status, "runner.cut_to applies to no run" in printed) == (2, True)


@pytest.mark.parametrize(
    "text",
    ["prompts.message: Hi", "prompts.path: mine.jsonl", "prompts.dataset: a/b", f"prompts.sha256: {'a' * 64}"],
    ids=lambda text: text.partition(":")[0],
)
def test_needles_replace_the_prompts_of_a_file(text, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    assert only("prompts=needles", config=tmp_path / "mine.yaml").prompts == only("prompts=needles").prompts


def test_needles_take_no_file_beside_them():
    with pytest.raises(InputError, match=r"reads no file.*prompts=starter"):
        only("prompts=needles", "prompts.path=mine.jsonl")
    with pytest.raises(InputError, match=r"prompts\.sha256 applies to no run"):
        only("prompts=needles", f"prompts.sha256={'a' * 64}")


def test_a_folder_refuses_examples_that_have_changed(run, tmp_path):
    asked = write_prompts(tmp_path / "set.jsonl", {"question": "1+1?", "answer": "2"})
    examples = write_prompts(tmp_path / "examples.jsonl", *({"question": f"{n}+0?", "answer": "0"} for n in (0, 1)))
    given = (f"prompts.path={asked}", f"prompts.shots_path={examples}", f"out={tmp_path / 'out'}")
    run(*given, "prompts.shots=1", "sampling.max_new_tokens=1")
    assert len(run(*given, "prompts.shots=1,2", "sampling.max_new_tokens=2").runs) == 3
    write_prompts(examples, {"question": "2+2?", "answer": "4"})
    with pytest.raises(InputError, match=r"examples\.jsonl has changed since"):
        run(*given, "prompts.shots=1", "sampling.max_new_tokens=1")
