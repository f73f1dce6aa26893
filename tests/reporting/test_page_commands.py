"""The commands on the page are run, and must give the same runs."""

import itertools
import shlex
import shutil
from pathlib import Path

import pytest

import harness
from harness.cli import main
from harness.commands.sweeps import preview
from harness.config.compose import Arguments, compose_sweep
from harness.config.overrides import as_text_override
from harness.runner.claiming import add_runs
from harness.store.out_folder import claim_folder
from harness.store.saved_run import list_runs
from harness.views.page import write_page
from harness.views.page_commands import sweep_arguments
from tests.driving import tokens_by_turn, write_prompts

pytestmark = pytest.mark.usefixtures("unrendered_charts")

SHORT = ["prompts.limit=2", "sampling.max_new_tokens=3"]
PROCESSOR = ["sampling.processors.a._target_=transformers.TopKLogitsWarper", "sampling.processors.a.top_k=3"]
AWKWARD = 'It\'s "5", ${HOME} \\ $(x), 😀\nnull\\'


def plan_of(words):
    return preview(compose_sweep(Arguments([word for word in words if word != "-m"])))


def planned_ids(commands):
    return [sorted(run.run_id for run in plan_of(words).runs) for words in commands]


@pytest.fixture
def planned(tiny_folder, tmp_path):
    """Adds a sweep's runs to one folder without starting them, and gives all that it then holds."""
    out = claim_folder(str(tmp_path / "planned"))

    def planned(*sweep):
        plan = plan_of([f"model.name={tiny_folder}", "model.device=cpu", f"out={out}", *sweep])
        add_runs(out, cells=(), plan=plan, planner=None)
        return list_runs(out)

    return planned


@pytest.mark.parametrize(
    "sweep",
    [
        ["sampling.temperature=0,0.5", "sampling.top_p=0.9,1", "seed=0,1", "prompts=sums"],
        ["cache=full,sink,window,h2o,snapkv", "cache.budget=64,128", "template=vicuna"],
        ["cache=full,sink,keydiff,kvzip", "cache.ratio=0.25,0.5", "cache.schedule=after_prompt"],
        ["cache=random", "cache.budget=8", "seed=3,4", "sampling.temperature=1"],
        [
            "cache=full,knorm",
            "cache.ratio=0.5",
            "prompts=needles",
            "prompts.lengths=[256]",
            "sampling.max_new_tokens=3",
        ],
        ["task=speed", "task.lengths=[16,32]", "runner.batch_size=1,2"],
        ["task=recall", "task.distances=[64]", "task.trials=2", "seed=1,2"],
        ["sampling=beam", "sampling.length_penalty=1,2", r"sampling.stop=['\n','1','a,b']"],
        [as_text_override("template.system", AWKWARD), "prompts.message='12','null'", *PROCESSOR],
    ],
)
def test_a_grid_gives_one_command_that_plans_the_same_runs(planned, sweep):
    runs = planned(*sweep)
    assert planned_ids(sweep_arguments(runs)) == [sorted(run.run_id for run in runs)]


def test_runs_that_form_no_grid_give_several_commands_and_no_other_run(planned):
    planned("sampling.temperature=0.5,1", "sampling.top_k=5")
    planned("sampling.temperature=2", "sampling.top_k=9")
    runs = planned("sampling.temperature=3", "sampling.top_k=5", *PROCESSOR)
    ids = [run.run_id for run in runs]
    assert planned_ids(sweep_arguments(runs)) == [sorted(ids[:2]), ids[2:3], ids[3:]]


@pytest.mark.parametrize("own_limits", [[], ["prompts.own_limits=true"]])
def test_a_typed_limit_does_the_same_to_the_prompts_own(planned, tmp_path, own_limits):
    prompts = write_prompts(tmp_path / "p.jsonl", {"context": "A b.", "question": "Why?", "max_new_tokens": 2})
    runs = planned(f"prompts.path={prompts}", "sampling.max_new_tokens=3", *own_limits)
    assert planned_ids(sweep_arguments(runs)) == [[runs[0].run_id]]


def run_lines(text, *more):
    for line in text.splitlines():
        assert main([*shlex.split(line)[2:], *more]) == 0


def test_both_commands_repeat_a_sweep_with_plug_ins_and_added_metrics(run, open_report, tmp_path, monkeypatch):
    (tmp_path / "page_plugin.py").write_text("from harness.cache import Sink\n\nclass Mine(Sink):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    saved = run(*SHORT, "cache._target_=page_plugin.Mine", "cache.budget=8,16", "runner.compare=false")
    added = [{"_target_": "examples.my_metrics.Mentions", "name": "says_e", "word": "e"}, "examples.my_metrics.words"]
    saved = harness.report(saved.path, metrics=added)
    page = open_report(saved.path)
    assert "the code of page_plugin.Mine" in page.inner_text("#repeating")

    run_lines(page.inner_text("#rerun"), f"out={tmp_path / 'with'}", "runner.report=false")
    tokens = tokens_by_turn(saved)
    shutil.rmtree(saved.path)
    run_lines(page.inner_text("#command"), f"out={tmp_path / 'without'}", "runner.report=false")
    for again in map(harness.load, (tmp_path / "with", tmp_path / "without")):
        assert (tokens_by_turn(again), again.main_metric) == (tokens, "says_e")
        assert again.turns[["says_e", "words"]].equals(saved.turns[["says_e", "words"]])


def test_what_no_command_can_repeat_is_said(run, open_report):
    results = harness.report(run(*SHORT).path, metrics={"size": lambda answer: len(answer.response)})
    write_page(results, [])
    text = open_report(results.path).inner_text("#repeating")
    assert ("No command adds size" in text, "metrics=" in text, "--trust-code" in text) == (True, False, False)


def test_the_runs_of_an_earlier_release_are_planned_again_with_their_ids():
    sample = Path(__file__).parents[1] / "formats" / "1"
    runs = [run for run in list_runs(sample / "results") if not run.settings.get("prompts.path")]
    commands = [[*words, f"model.name={sample / 'model'}"] for words in sweep_arguments(runs)]
    assert runs and sorted(itertools.chain(*planned_ids(commands))) == sorted(run.run_id for run in runs)
