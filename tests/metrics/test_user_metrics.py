import json

import pandas as pd
import pytest

import harness
from harness import InputError
from tests.conftest import UNADORNED
from tests.driving import write_prompts

pytestmark = pytest.mark.usefixtures("no_page")

SMALL = ("prompts.limit=3", "sampling.max_new_tokens=6")
LETTERS = "tests.metrics.user_metrics.letters"


@pytest.mark.parametrize(
    "asked",
    [
        [f"metrics=[{LETTERS},{{_target_:tests.metrics.user_metrics.Longer,than:9,name:long}}]"],
        [
            f"+metrics.letters={LETTERS}",
            "+metrics.long._target_=tests.metrics.user_metrics.Longer",
            "+metrics.long.than=9",
        ],
    ],
    ids=["list", "mapping"],
)
def test_a_user_s_metrics_reach_the_tables(run, asked):
    results = harness.load(run(*SMALL, *asked).path)
    turns, summary = results.turns, pd.read_csv(results.path / "summary.csv")
    first = turns["turn"] == 0
    assert list(turns["letters"]) == [len(text) for text in turns["response"]]
    assert list(turns["long"][first]) == [len(text) > 9 for text in turns["response"][first]]
    assert turns["long"][~first].isna().all()
    assert summary["letters"][0] == pytest.approx(turns["letters"].mean())
    assert 0 <= summary["long_low"][0] < summary["long_high"][0] <= 1
    assert results.main_metric == "letters"


def test_a_saved_config_runs_a_metric_only_when_trusted(run, tmp_path):
    saved = run(*SMALL, f"metrics={LETTERS}")
    assert list(saved.labels) == list(run(*SMALL).labels)
    with pytest.raises(InputError, match="--trust-code"):
        harness.rerun(saved.path)
    assert "letters" not in harness.rerun(saved.path, ["metrics=[]", f"out={tmp_path / 'a'}"]).turns
    checked = harness.verify(saved.path, [f"out={tmp_path / 'b'}"], trust_code=True)
    assert (checked.verdict, list(checked.results.turns["letters"])) == ("identical", list(saved.turns["letters"]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("metrics=chrff", "Did you mean chrf"),
        ("metrics=exact_match", "no references"),
        ("metrics=tests.metrics.user_metrics.absent", "cannot be imported"),
        ("metrics=tests.metrics.user_metrics.Longer", "cannot be called with an answer"),
        (f"metrics.length={LETTERS}", "own use for the name length"),
        (f"metrics=[{LETTERS},{LETTERS}]", "two metrics are called letters"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_a_model_loads(run, loads, override, message):
    with pytest.raises(InputError, match=message):
        run(*SMALL, override)
    assert not loads


@pytest.mark.parametrize(("name", "cause"), [("broken", "ZeroDivisionError"), ("wordy", "no finite number")])
def test_a_metric_that_fails_loses_nothing(cli, tmp_path, name, cause):
    status, _, errors = cli(*SMALL, f"metrics=[tests.metrics.user_metrics.{name},{LETTERS}]")
    assert status == 1
    assert cause in " ".join(errors.split())
    assert pd.read_parquet(tmp_path / "out" / "turns.parquet")["letters"].notna().sum() == 6


def test_report_adds_a_metric_without_a_model(run, cli, loads):
    saved = run(*SMALL)
    loads.clear()
    assert cli("report", saved.path, f"metrics={LETTERS}")[0] == 0
    harness.report(saved.path, metrics={"spaces": lambda answer: answer.response.count(" ")})
    turns = pd.read_parquet(saved.path / "turns.parquet")
    assert turns[["letters", "spaces"]].to_numpy().tolist() == [
        [len(text), text.count(" ")] for text in turns["response"]
    ]
    assert not loads


def test_a_metric_is_a_search_s_objective(cli, tmp_path):
    search = ("hydra/sweeper=optuna", "sampling.temperature=interval(0.1,2)", "hydra.sweeper.n_trials=3", *SMALL)
    assert cli(*search, f"metrics={LETTERS}", "objective=letters", *UNADORNED)[0] == 0
    best = harness.load(tmp_path / "out").summary["letters"].max()
    assert f"best_value: {best}" in (tmp_path / "out" / "optimization_results.yaml").read_text()
    assert "have no references" in cli(*search, "objective=chrf")[2]
    assert cli(*search, "objective=response_tokens", "--dry-run")[0] == 0


def test_a_table_of_scores_comes_back_in(run, tmp_path):
    saved, file = run(*SMALL, "sampling.temperature=0,1"), tmp_path / "scores.csv"
    table = pd.read_csv(saved.path / "turns.csv", dtype=str, keep_default_na=False)
    table.assign(Quality=[*range(11), ""], remark="fine").sample(frac=1, random_state=0).to_csv(
        file, sep=";", index=False
    )
    turns = harness.report(saved.path, scores=file).turns
    assert list(turns["quality"][:11]) == list(range(11))
    assert turns["quality"].isna().sum() == 1

    run_id = turns["run_id"][0]
    for rows, message in (
        ([{"run_id": run_id, "prompt_id": "tides", "turn": 2, "quality": 1}], "line 1: the run has no prompt tides"),
        (
            [{"run_id": run_id, "prompt_id": "tides", "turn": 0, "quality": n} for n in (1, 2)],
            "line 2: .* is scored twice",
        ),
        (
            [
                {"run_id": run_id, "prompt_id": "tides", "turn": n, "quality": text}
                for n, text in enumerate(("1", "7,5"))
            ],
            "7,5",
        ),
        ([{"run_id": run_id, "prompt_id": "tides", "quality": 1}], "there is no turn"),
        ([{"run_id": "0123456789ab", "prompt_id": "tides", "quality": 1}], "no score for these runs"),
        ([{"question_id": 1, "model_1": "a", "model_2": "b"}], "its fields are question_id, model_1, model_2"),
    ):
        (bad := tmp_path / "bad.jsonl").write_text("\n".join(map(json.dumps, rows)))
        with pytest.raises(InputError, match=message):
            harness.report(saved.path, scores=bad)
    pd.testing.assert_series_equal(harness.load(saved.path).turns["quality"], turns["quality"])


def test_scores_neither_replace_a_metric_nor_vanish_for_their_name(run, tmp_path):
    saved, file = run(*SMALL, f"metrics={LETTERS}"), tmp_path / "scores.csv"
    pd.read_csv(saved.path / "turns.csv").assign(letters=-1, human=2).to_csv(file)
    results = harness.report(saved.path, scores=file)
    assert (results.main_metric, list(results.turns["letters"])) == ("human", list(saved.turns["letters"]))
    saved.turns[["run_id", "prompt_id", "turn"]].assign(correct=True, **{"GPT-3.5": 4}).to_csv(file, index=False)
    assert harness.report(saved.path, scores=file).summary[["correct_score", "gpt_3_5"]].to_numpy().tolist() == [[1, 4]]


def test_runs_are_never_left_scored_in_two_ways(run):
    saved, calls = run(*SMALL, "sampling.temperature=0,1", f"metrics={LETTERS}"), iter(range(8))
    with pytest.raises(harness.RunError, match="ZeroDivisionError"):
        harness.report(saved.path, metrics={"letters": lambda answer: 1 / 0})
    assert list(harness.load(saved.path).turns["letters"]) == list(saved.turns["letters"])
    harness.report(saved.path, metrics={"letters": lambda answer: next(calls)})
    assert list(harness.load(saved.path).turns["letters"].fillna(-1)) == [*range(8), *[-1] * 4]


def test_a_metric_that_a_resumed_run_outgrew_is_flagged(run, stop_after, tmp_path):
    with stop_after(2):
        run(*SMALL)
    (row,) = harness.report(tmp_path / "out0", metrics={"none": lambda answer: 0}).summary.to_dict("records")
    assert (row["none"], pd.isna(row["none_high"])) == (0, True)
    assert any("gone on since none" in caveat for caveat in harness.resume(tmp_path / "out0").caveats)


def test_accuracy_is_refused_at_once_on_mt_bench(run, tmp_path):
    question = {"question_id": 111, "category": "math", "turns": ["Add 1 and 2."], "reference": ["3"]}
    with pytest.raises(InputError, match="only hints"):
        run(f"prompts.path={write_prompts(tmp_path / 'question.jsonl', question)}", "metrics=accuracy")
