"""--verify on a folder that nobody has edited, after other commands have worked on its runs."""

import shutil

import pandas as pd
import pytest

import harness
from tests.driving import run_folder, write_prompts
from tests.internals import headline

pytestmark = pytest.mark.usefixtures("elsewhere", "no_page")

SINK = 1


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("analysed")
    questions = [{"id": number, "turns": [f"The ferry left the harbour {number} times."]} for number in range(3)]
    prompts = write_prompts(folder / "prompts.jsonl", *questions)
    sweep = ["cache=full,sink", "cache.budget=16", "sampling.max_new_tokens=4", "runner.report=false"]
    return harness.run([*sweep, f"model.name={tiny_folder}", f"prompts.path={prompts}", f"out={folder}/out"])


@pytest.fixture
def saved(original, tmp_path):
    return harness.load(shutil.copytree(original.path, tmp_path / "saved"))


def write_grades(saved, grade, column="grade"):
    saved.turns[["run_id", "prompt_id"]].assign(**{column: grade}).to_csv("grades.csv", index=False)
    return "grades.csv"


def write_ratings(saved, rating):
    rows = [
        {"model": run.run_id, "question_id": turn.prompt_id, "judge": "critic", "score": rating}
        for run in saved.runs
        for turn in run.turns
    ]
    return write_prompts(saved.path.with_name("ratings.jsonl"), *rows)


def rank_against_a_baseline(saved):
    for out in (None, "ranked"):
        harness.compare(saved.path, metric="length", baseline={"cache": "sink"}, out=out)


def compare_with_another_baseline(saved):
    harness.compare(saved.path, baseline={"cache": "sink"})


def time_again(saved):
    (run_folder(saved, SINK) / "timings.json").unlink()
    harness.compare(saved.path, out="timed")


def correct_the_scores(saved):
    harness.report(saved.path, scores=write_grades(saved, 3))
    harness.report(saved.path, scores=write_grades(saved, 7), out="corrected")


def judge_again(saved):
    harness.report(saved.path, scores=write_ratings(saved, 3))
    harness.report(run_folder(saved, SINK), scores=write_ratings(saved, 7))


def replace_a_built_in_column(saved):
    harness.report(run_folder(saved, SINK), scores=write_grades(saved, 3, "cut_tokens"))
    harness.report(saved.path)


def replace_a_judge_s_ratings(saved):
    harness.report(saved.path, scores=write_ratings(saved, 3))
    harness.report(saved.path, scores=write_grades(saved, 7, "judge_critic"))


@pytest.mark.parametrize(
    ("analyse", "is_outdated"),
    [
        (rank_against_a_baseline, False),
        (compare_with_another_baseline, False),
        (time_again, True),
        (correct_the_scores, True),
        (judge_again, True),
        (replace_a_built_in_column, False),
        (replace_a_judge_s_ratings, False),
    ],
)
def test_no_analysis_makes_a_folder_different(saved, analyse, is_outdated):
    analyse(saved)
    verification = harness.verify(saved.path)
    assert verification.verdict == "identical", [check.first_difference for check in verification.runs]
    assert any("writes the tables again" in what for what in verification.runs[SINK].unchecked) == is_outdated


def test_a_table_that_no_longer_has_rows_is_deleted_unless_it_is_the_user_s(saved, tmp_path):
    out = tmp_path / "chosen"
    harness.compare(saved.path, within="kl=1000", out=out)
    assert (out / "decision.csv").is_file()
    (out / "tasks.csv").write_text("mine")
    harness.compare(saved.path, baseline={"cache": "sink"}, out=out)
    assert not (out / "decision.csv").exists()
    assert (out / "tasks.csv").read_text() == "mine"


def test_a_saved_finding_lapses_when_scores_of_the_same_size_replace_its_own(saved):
    correct_the_scores(saved)
    assert harness.list_runs(saved.path)["finding"].item() == headline(harness.load(saved.path))


@pytest.mark.parametrize("deleted", ["runs/*/metrics.json", ".tables.json", "summary.csv"])
def test_deleting_a_file_does_not_excuse_an_edited_interval(saved, deleted):
    for file in list(saved.path.glob(deleted)):
        file.unlink()
    table = pd.read_csv(saved.path / "comparison.csv", dtype=str)
    table.assign(kl_high="0.001").to_csv(saved.path / "comparison.csv", index=False)
    check = harness.verify(saved.path).runs[SINK]
    assert (check.verdict, "holds '0.001' as kl_high" in check.first_difference) == ("different", True)
