"""Saved results are never handed back, extended or compared as if changed code had made them."""

import itertools
import json
import shutil
import sys
from types import ModuleType

import pytest

import harness
from harness import InputError
from harness.cache import Sink
from harness.commands.verification import reuse
from harness.runner import plugin_code as sources
from tests.driving import edit_journal, run_folder, tokens_by_turn

pytestmark = pytest.mark.usefixtures("unrendered_charts", "no_table_files")

SHORT = ("prompts.limit=2", "sampling.max_new_tokens=6", "sampling.min_new_tokens=6")
READER = """import json
from pathlib import Path

from harness.cache import Scored

SIGN = json.loads(Path(__file__).with_name("sign.json").read_text())


class Mine(Scored):
    def score(self, held):
        return SIGN * held.positions.float()
"""
NOTEBOOK = """
import os

from harness.cache import Scored

WEIGHTS = {"age": [1.0]}
CALLS = []


class Cell(Scored):
    def score(self, held):
        CALLS.append(held.position)
        return WEIGHTS["age"][0] * int(os.environ.get("AGE_SIGN", "1")) * held.positions.float()
"""
METRIC = """from pathlib import Path

import helper


def worth(answer):
    return helper.SIGN * int(Path(__file__).with_name("factor.txt").read_text())
"""


@pytest.fixture
def reader(author):
    (author.folder / "mine.py").write_text(READER)
    (author.folder / "sign.json").write_text("1")
    return ("cache._target_=mine.Mine", "cache.budget=12", *SHORT)


@pytest.fixture
def notebook():
    module = sys.modules["a_notebook"] = ModuleType("a_notebook")
    exec(NOTEBOOK, vars(module))
    yield module
    del sys.modules["a_notebook"]


@pytest.fixture
def worth(author):
    (author.folder / "mine.py").write_text(METRIC)
    (author.folder / "factor.txt").write_text("1")
    return (*SHORT, "metrics=mine.worth")


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("with_table_files")
def test_a_changed_data_file_is_named_wherever_its_runs_would_be_used(run, cli, author, reader, tmp_path):
    saved = run(*reader)
    out = f"out={saved.path}"
    run(*SHORT, out)
    before = files_of(saved.path)
    author.edit("sign.json", "1", "-1")
    named = r"the file .*sign\.json has changed"
    for more in ((), ("cache.budget=16",)):  # the same run, and a new one beside it
        with pytest.raises(InputError, match=named):
            run(*reader, *more, out)
    with pytest.raises(InputError, match=named):
        harness.compare(saved.path, trust_code=True)
    assert files_of(saved.path) == before
    status, output, _ = cli("rerun", run_folder(saved), "--verify", "--trust-code", f"out={tmp_path / 'again'}")
    assert (status, "sign.json has changed" in output) == (1, True)
    author.edit("sign.json", "-1", "1.0")  # other bytes, and the same results
    assert tokens_by_turn(run(*reader, out)).items() >= tokens_by_turn(saved).items()


def test_a_stopped_run_is_not_finished_by_changed_code(run, author, reader, stop_after, tmp_path):
    words = (*reader, f"out={tmp_path / 'stopped'}", "runner.batch_size=1")
    with stop_after(2):
        run(*words)
    author.edit("sign.json", "1", "-1")
    with pytest.raises(InputError, match=r"sign\.json has changed"):
        harness.resume(tmp_path / "stopped", trust_code=True)


@pytest.mark.parametrize("task", [SHORT, ("task=score", "prompts.limit=2")])
@pytest.mark.usefixtures("with_table_files")
def test_a_notebook_s_dict_and_what_no_hash_covers_are_found_out(run, notebook, monkeypatch, task):
    words = ("cache._target_=a_notebook.Cell", "cache.budget=8", *task)
    saved = run(*words)
    words += (f"out={saved.path}",)
    assert saved.runs[0].manifest.sources.objects.keys() == {"WEIGHTS"}
    assert run(*words).labels == saved.labels
    with monkeypatch.context() as patch:
        patch.setenv("AGE_SIGN", "-1")
        with pytest.raises(InputError, match="its code reads something that has changed"):
            run(*words)
    notebook.WEIGHTS["age"][0] = -1.0
    with pytest.raises(InputError, match="the value of WEIGHTS has changed"):
        run(*words)
    assert (
        "the value of WEIGHTS has changed"
        in harness.verify(saved.path, [f"out={saved.path}2"], trust_code=True).runs[0].changes
    )


def edit_the_harness(monkeypatch):
    for module in (sources, reuse):
        monkeypatch.setattr(module, "harness_sha256", lambda: "edited")


def test_our_own_code_is_replayed_once_after_it_has_changed_and_else_never(run, loads, monkeypatch):
    words = ("cache=full,sink", "cache.budget=12", *SHORT)
    words += (f"out={run(*words).path}",)
    run(*words)
    assert len(loads) == 1
    edit_the_harness(monkeypatch)
    run(*words)
    run(*words)
    assert len(loads) == 2


def test_an_edited_built_in_strategy_is_refused(run, monkeypatch):
    saved = run("cache=sink", "cache.budget=12", *SHORT)
    edit_the_harness(monkeypatch)
    hashed = sources._module_sha256
    monkeypatch.setattr(sources, "_module_sha256", lambda file: "edited" if file.endswith("sink.py") else hashed(file))
    monkeypatch.setattr(Sink, "_sinks", lambda self: 1)
    named = r"the code of harness\.cache\.strategies\.sink has changed"
    for cache in ("cache=sink", "cache=window"):
        with pytest.raises(InputError, match=named):
            run(cache, "cache.budget=12", *SHORT, f"out={saved.path}")


def test_an_edit_that_acts_only_late_in_a_conversation_is_found(run, author):
    (author.folder / "mine.py").write_text(READER.replace("SIGN * held", "(SIGN if held.position > 250 else 1) * held"))
    (author.folder / "sign.json").write_text("1")
    lengths = (f"sampling.{end}_new_tokens=280" for end in ("min", "max"))
    words = ("cache._target_=mine.Mine", "cache.budget=12", "prompts.limit=1", *lengths)
    saved = run(*words)
    author.edit("sign.json", "1", "-1")
    with pytest.raises(InputError, match=r"sign\.json has changed"):
        run(*words, f"out={saved.path}")


def test_an_edit_that_changes_no_answer_has_its_speed_ratio_measured_again(run, monkeypatch, clock):
    words = ("cache=full,sink", "cache.budget=12", *SHORT, "runner.compare=true")
    saved = run(*words)
    assert saved.comparison["decode_speed_ratio"].item() == pytest.approx(1)
    edit_the_harness(monkeypatch)
    hashed = sources._module_sha256
    monkeypatch.setattr(sources, "_module_sha256", lambda file: "edited" if file.endswith("sink.py") else hashed(file))
    clock.cost = lambda feeds: 0.02 if feeds[0].cache.retention.budget == 12 else 0.01
    assert run(*words, f"out={saved.path}").comparison["decode_speed_ratio"].item() == pytest.approx(0.5)


def test_times_are_not_reused_for_another_method(run, author, reader):
    words = (*reader[:2], "task=speed", "task.lengths=[32]", "task.repeats=1", "sampling.max_new_tokens=3")
    words += (f"out={run(*words).path}",)
    run(*words)
    author.edit("sign.json", "1", "2")
    with pytest.raises(InputError, match="Its times are those of other code"):
        run(*words)


def test_compare_runs_the_code_that_the_runs_saved(run, author):
    words = ("cache._target_=harness.cache.Full,mine.Mine", "cache.budget=12", *SHORT)
    expected = run(*words, "runner.compare=true").comparison["kl"].item()
    saved = run(*words)
    author.edit("helper.py", "1", "-1")
    assert harness.compare(saved.path, trust_code=True).comparison["kl"].item() == pytest.approx(expected)


def test_compare_runs_no_logits_processor_unless_it_is_trusted(run, author):
    saved = run("cache=full,sink", "cache.budget=12", "sampling.processors=mine.Favour", *SHORT)
    author.restart()
    with pytest.raises(InputError, match="--trust-code"):
        harness.compare(saved.path)
    assert author.imported() == []


@pytest.mark.parametrize("file", ["mine.py", "helper.py", "factor.txt"])
def test_one_table_holds_one_version_of_a_metric(run, author, worth, file):
    saved = run(*worth, "sampling.temperature=0,1")
    author.edit(file, *{"mine.py": ("return ", "return 5 * ")}.get(file, ("1", "5")))
    results = run(*worth, "sampling.temperature=2", f"out={saved.path}")
    assert results.summary["worth"].tolist() == [5, 5, 5]
    assert "clear of every other" not in harness.list_runs(saved.path)["finding"].item()


def test_one_table_holds_one_version_of_a_metric_that_reads_what_no_hash_covers(run, author):
    source = "import importlib\n\n\ndef worth(answer):\n    return importlib.import_module('helper').SIGN\n"
    (author.folder / "mine.py").write_text(source)
    saved = run(*SHORT, "metrics=mine.worth", "sampling.temperature=0,1")
    author.edit("helper.py", "1", "5")
    results = run(*SHORT, "metrics=mine.worth", "sampling.temperature=2", f"out={saved.path}")
    assert results.summary["worth"].tolist() == [5, 5, 5]


def test_no_part_of_a_key_is_saved_where_a_metric_s_value_is_shortened(run, monkeypatch):
    key = "ZZQdddd4444eeee5555kkkk0000llll1111mm"
    monkeypatch.setenv("HF_TOKEN_READ", key)
    saved = run(*SHORT)
    answers = itertools.count()
    harness.report(saved.path, metrics={"said": lambda answer: 1 if next(answers) else f"{'Bad key. ' * 6}{key}"})
    scores = (run_folder(saved) / "scores.json").read_text()
    assert ("[HF_TOKEN_READ]" in scores, key[:8] in scores) == (True, False)


@pytest.mark.usefixtures("with_table_files")
def test_two_folders_with_two_versions_of_a_metric_are_not_ranked_together(run, author, worth, tmp_path):
    first = run(*worth, "sampling.temperature=0")
    author.edit("helper.py", "1", "5")
    second = run(*worth, "sampling.temperature=1")
    results = harness.report(first.path, second.path, out=tmp_path / "both")
    assert (results.summary["worth"].isna().tolist(), results.ranking.empty) == ([True, False], True)
    assert any("left out for 1 run that another version of it scored" in caveat for caveat in results.caveats)


@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.usefixtures("with_table_files")
def test_a_colleague_verifies_a_metric_from_its_saved_source(run, author, tmp_path, is_added_later):
    (author.folder / "mine.py").write_text("import helper\n\n\ndef worth(answer):\n    return helper.SIGN\n")
    saved = run(*SHORT, *([] if is_added_later else ["metrics=mine.worth"]))
    if is_added_later:
        harness.report(saved.path, metrics="mine.worth")
    author.leave()
    verification = harness.verify(saved.path, [f"out={tmp_path / 'again'}"], trust_code=True)
    assert (verification.verdict, verification.results.summary["worth"].item()) == ("identical", 1)
    assert not any("worth" in what for what in verification.runs[0].unchecked)
    file = run_folder(saved) / "scores.json"
    scores = json.loads(file.read_text())
    scores["worth"]["values"][0][-1] = 9
    file.write_text(json.dumps(scores))
    check = harness.verify(saved.path, [f"out={tmp_path / 'third'}"], trust_code=True).runs[0]
    assert "the metric worth was 9.0, now 1.0" in check.first_difference


@pytest.mark.parametrize("lost", [0, 3])
@pytest.mark.usefixtures("with_table_files")
def test_a_doubled_line_hides_no_missing_turn(run, tmp_path, lost):
    saved = run(*SHORT)
    copy = shutil.copytree(saved.path, tmp_path / "copy")
    edit_journal(copy / "runs" / saved.runs[0].run_id, lambda turns: turns.__setitem__(lost, turns[1]))
    damaged = harness.load(copy)
    assert (len(damaged.turns), damaged.completeness.sentence) == (3, "0 of 1 run finished.")
    assert tokens_by_turn(run(*SHORT, f"out={copy}")) == tokens_by_turn(saved)
    assert harness.verify(copy, [f"out={tmp_path / 'again'}"]).verdict == "identical"
    edit_journal(copy / "runs" / saved.runs[0].run_id, lambda turns: turns.append(turns[0] | {"response": "Other"}))
    with pytest.raises(InputError, match="line 5 is damaged: an earlier line has another record of prompt"):
        harness.load(copy)
