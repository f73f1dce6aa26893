import csv
import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

import harness
from harness import Results
from harness.analysis.breakdown import break_down
from harness.settings.validation import to_settings
from harness.tasks.recall import Recall
from tests.driving import manifest, run_folder, write_prompts
from tests.internals import claim_folder

SAMPLES = Path(__file__).parents[1] / "formats" / "2_features"
PROMISED = {
    "turns": "prompt_id turn sample_index category prompt response response_ids finish_reason context_tokens "
    "prefill_tokens response_tokens ttft_s latency_s decode_tokens_per_s batch_size shared_batch past_context "
    "cache_tokens cache_bytes evicted_tokens peak_memory_bytes",
    "tokens": "prompt_id turn sample_index position token_id nll step_s cache_bytes",
    "summary": "status dtype device weights_bytes turns response_tokens ttft_s_p50 ttft_s_p95 latency_s_p50 "
    "latency_s_p95 decode_tokens_per_s cache_bytes peak_memory_bytes evicted_tokens perplexity",
}


@pytest.fixture
def sweep(run):
    return run("cache=full,sink", "cache.budget=16,32", "prompts.limit=2", "sampling.max_new_tokens=4")


def test_the_folder_and_columns_are_as_promised(sweep):
    names = {path.name for path in sweep.path.glob("[!.]*")}
    tables = {"turns.parquet", "turns.csv", "tokens.parquet", "summary.csv", "comparison.csv", "paired_turns.csv"}
    tables |= {"metrics.csv", "ranking.csv"}
    assert names == {"runs", "prompts", *tables}
    assert {path.name for path in (sweep.path / "runs").iterdir()} == set(sweep.summary["run_id"])
    for table, columns in PROMISED.items():
        assert {"run_id", "model", "template", "cache", "cache.budget", *columns.split()} <= set(getattr(sweep, table))
    assert sweep.summary["cache.budget"].tolist() == [pd.NA, 16, 32]
    assert "sampling.max_new_tokens" not in sweep.summary


def test_the_tables_agree_with_each_other_and_with_their_files(sweep):
    by_turn = sweep.tokens.groupby(["run_id", "prompt_id", "turn"], sort=False)
    assert by_turn["token_id"].agg(list).tolist() == sweep.turns["response_ids"].tolist()
    assert by_turn["position"].first().tolist() == sweep.turns["context_tokens"].tolist()
    medians = sweep.turns.groupby("run_id", sort=False)["latency_s"].median()
    assert sweep.summary["latency_s_p50"].tolist() == pytest.approx(medians.tolist())

    stored = pd.read_parquet(sweep.path / "turns.parquet")
    pd.testing.assert_frame_equal(stored.assign(response_ids=stored["response_ids"].map(list)), sweep.turns)
    pd.testing.assert_frame_equal(pd.read_parquet(sweep.path / "tokens.parquet"), sweep.tokens)
    assert pd.read_csv(sweep.path / "summary.csv")["cache_bytes"].tolist() == sweep.summary["cache_bytes"].tolist()


def test_a_saved_config_stands_alone(run):
    text = "Déjà, ${x} ??? # no"
    results = run(f'prompts.message="{text}"', "cache=sink", "sampling=nucleus", "sampling.max_new_tokens=2")
    (path,) = results.path.glob("runs/*/config.yaml")
    settings = to_settings(yaml.safe_load(path.read_text()))
    assert (settings.prompts.message, settings.cache.budget, settings.sampling.top_p) == (text, 256, 0.9)
    left_open = [line.strip() for line in path.read_text().splitlines() if line.endswith(" auto")]
    assert left_open == ["attention: auto", "kernels: auto", "batch_size: auto"]
    copy = results.path / "prompts" / f"{manifest(results)['prompts_sha256']}.jsonl"
    assert json.loads(copy.read_text())["turns"][0]["text"] == text


def test_users_values_come_back_as_they_went_in(run, tmp_path):
    records = [
        {"question_id": "007", "turns": ["=1+1"], "level": 1, "mixed": 1, "tags": ["é"], "=sum": "x"},
        {"question_id": "NA", "turns": ["=1+1"], "mixed": "1"},
        {"question_id": "1e5", "turns": ["a\rb"], "level": 3, "mixed": 2**70},
    ]
    results = run(f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *records)}", "sampling.max_new_tokens=1")
    turns = pd.read_parquet(results.path / "turns.parquet")
    assert turns["prompt_id"].tolist() == ["007", "NA", "1e5"]
    assert turns["prompt"].tolist() == ["=1+1", "=1+1", "a\rb"]
    assert turns["meta.level"].tolist() == [1, pd.NA, 3]
    assert turns["meta.mixed"].map(json.loads).tolist() == [1, "1", 2**70]
    assert json.loads(turns["meta.tags"][0]) == ["é"]
    with (results.path / "turns.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == ["'=1+1", "'=1+1", "a\rb"]


def test_loading_needs_no_torch_and_survives_a_move(sweep, tmp_path):
    moved = sweep.path.rename(tmp_path / "moved")
    program = "import sys, harness; print(len(harness.load(sys.argv[1]).turns), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, moved], text=True).split() == ["12", "False"]
    assert len(harness.load(moved / "runs" / sweep.summary["run_id"][1]).turns) == 4


def test_a_torn_last_line_is_passed_over_and_other_damage_is_named(sweep):
    folder = sweep.path / "runs" / sweep.summary["run_id"][0]
    journal = folder / "journal.jsonl"
    journal.write_text(journal.read_text()[:-30])
    assert harness.load(sweep.path).summary["turns"].tolist() == [3, 4, 4]
    journal.write_text(journal.read_text() + "\n")
    with pytest.raises(harness.InputError, match="line 4 is damaged"):
        harness.load(sweep.path)
    (folder / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(harness.InputError, match="has format 99"):
        harness.load(sweep.path)
    with pytest.raises(harness.InputError, match="holds no results"):
        harness.load(sweep.path / "prompts")


def test_a_run_that_never_started_is_not_said_to_lack_the_prefix_cache(run, tmp_path, stop_after):
    sweep = ("cache=full,sink", "sampling=nucleus", "sampling.samples=2", "prompts.limit=1")
    with stop_after(4):
        run(*sweep, "sampling.max_new_tokens=2", f"out={tmp_path / 'stopped'}")
    results = harness.load(tmp_path / "stopped")
    assert [saved.used_prefix_cache for saved in results.runs] == [True, False]
    assert "1 of 2 runs did not start." in results.caveats
    assert not any("prefix cache" in caveat for caveat in results.caveats)


def test_sweeps_started_in_one_second_get_their_own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len({claim_folder(None) for _ in range(5)}) == 5


def test_a_task_that_writes_its_prompts_leaves_the_intervals_of_other_runs_alone():
    """Beside such a run, each turn of a conversation was resampled as if it were a prompt of its own."""

    def intervals(*folders):
        table = break_down(Results(*(SAMPLES / name for name in folders)), "mean_nll", ["run_id"]).table
        return table.set_index("run_id")[["mean_nll_low", "mean_nll_high"]]

    assert Results(SAMPLES / "caches").turns["turn"].max() > 0
    alone = intervals("caches")
    pd.testing.assert_frame_equal(intervals("caches", "recall").loc[alone.index], alone)


def test_a_task_adds_a_table_under_a_name_of_its_own(monkeypatch):
    def table_rows(task, turns, batch_size):
        yield {"trials": len(turns), "accuracy": [task.mark(turn) for turn in turns]}

    monkeypatch.setattr(Recall, "table", "codes")
    monkeypatch.setattr(Recall, "table_rows", table_rows)
    results = Results(SAMPLES / "recall")
    codes = results.task_table("codes")

    assert list(codes["trials"]) == list(results.summary["turns"])
    assert list(codes["accuracy"]) == pytest.approx(list(results.summary["accuracy"]))
    assert (codes["accuracy_low"] < codes["accuracy_high"]).all()


@pytest.mark.parametrize(
    ("graphs", "fields", "remedy"),
    [
        (False, {"attention": "triton"}, "add model.kernels=torch."),
        ("auto", {"compute_path": "cuda_graphs"}, "add model.cuda_graphs=false."),
    ],
)
def test_runs_whose_checks_at_load_chose_different_paths_are_pointed_out(run, graphs, fields, remedy):
    results = run("cache=full,sink", "prompts.limit=1", "sampling.max_new_tokens=2")
    assert not any(caveat.endswith(remedy) for caveat in results.caveats)
    for number, changes in enumerate(({}, fields)):
        saved = manifest(results, number)
        saved["settings"]["model.cuda_graphs"] = graphs
        (run_folder(results, number) / "manifest.json").write_text(json.dumps(saved | changes))
    assert any(caveat.endswith(remedy) for caveat in harness.load(results.path).caveats)
