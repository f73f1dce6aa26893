"""Exports into a SQLite store in the test's own folder, and reads it back with MLflow's client."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness import InputError
from harness.views import mlflow_export as mlflow_store
from tests.driving import write_prompts

pytestmark = pytest.mark.usefixtures("unrendered_charts")

SUMS = (f"prompts.path={Path(__file__).parents[1]}/examples/sums.csv", "prompts.limit=3", "sampling.max_new_tokens=4")


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME", raising=False)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """One store for all, since its tables take seconds to make. Each test has an experiment of its own."""
    return tmp_path_factory.mktemp("tracker") / "my runs"


@pytest.fixture
def logged(store, monkeypatch, request):
    """Gives MLflow's client, and the runs of this test's experiment by the harness's run id."""
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", request.node.name)

    def logged():
        from mlflow import MlflowClient

        client = MlflowClient(f"sqlite:///{store}/mlflow.db")
        runs = client.search_runs([client.get_experiment_by_name(request.node.name).experiment_id])
        return client, sorted(runs, key=lambda run: run.info.run_name)

    return logged


def test_runs_arrive_with_their_settings_metrics_and_files(run, cli, store, logged, tmp_path, monkeypatch):
    results = run("cache=full,sink", "cache.budget=16", "runner.compare=true", *SUMS)
    (tmp_path / "private").write_text("Not for the tracker")
    (results.runs[1].path / "link.txt").symlink_to(tmp_path / "private")
    (results.runs[1].path / "code").mkdir()
    (results.runs[1].path / "code" / "mine.py").write_text("")
    monkeypatch.chdir(tmp_path)
    status, printed, told = cli("export", results.path, "--format", "mlflow", "--to", store)
    client, (full, sink) = logged()
    assert (status, printed.split(), "Added 2 runs" in told) == (0, [full.info.run_id, sink.info.run_id], True)

    assert (sink.info.run_name, sink.info.status) == ("sink", "FINISHED")
    assert {"cache": "sink", "cache.budget": "16", "prompts.limit": "3"}.items() <= sink.data.params.items()
    assert sink.data.tags["harness.baseline_run_id"] == full.data.tags["harness.run_id"] == results.runs[0].run_id
    summary = pd.read_csv(results.path / "summary.csv")
    for name in ("mean_nll", "accuracy", "accuracy_high", "cache_bytes", "turns"):
        assert [full.data.metrics[name], sink.data.metrics[name]] == pytest.approx(list(summary[name]))
    assert sink.data.metrics["comparison/kl"] == pytest.approx(pd.read_csv(results.path / "comparison.csv")["kl"][0])
    assert not {"cache.budget", "perplexity"} & sink.data.metrics.keys()

    files = Path(client.download_artifacts(sink.info.run_id, "", str(tmp_path)))
    assert (files / "journal.jsonl").read_bytes() == (results.runs[1].path / "journal.jsonl").read_bytes()
    assert list(pd.read_csv(files / "turns.csv")["cache"]) == ["sink"] * 3
    assert (files / "config.yaml").is_file()
    assert (files / "code" / "mine.py").is_file()
    assert not (files / "link.txt").exists()
    assert not (tmp_path / "mlruns").exists()


def test_a_run_s_files_hold_its_long_prompts_and_no_other_run_s(run, cli, store, logged, tmp_path):
    texts = [f"{word} " * 400 for word in ("river", "mountain")]
    records = [{"question": text, "source": text.upper()} for text in texts]
    settings = (f"prompts.path={write_prompts(tmp_path / 'p.jsonl', *records)}", "sampling.max_new_tokens=1")
    results = run(*settings, "prompts.limit=1,2")
    ids = harness.export(results.path, format="mlflow", to=store)
    client, _ = logged()
    copies = [Path(client.download_artifacts(one, "", str(tmp_path / one))) for one in ids]
    for count, copy in enumerate(copies, start=1):
        assert len(list(copy.glob("contexts/*"))) == 3 * count  # a prompt's text, its ids and its field
        turns = harness.load(copy).turns
        assert list(turns["prompt"].str.strip()) == [text.strip() for text in texts[:count]]
        assert list(turns["meta.source"]) == [record["source"] for record in records[:count]]

    linked = next(results.path.glob("contexts/*.int32.gz"))
    linked.symlink_to(linked.rename(tmp_path / "private"))
    told = cli("export", results.path, "--format", "mlflow", "--to", store)[2]
    assert "lacks 1 file with long prompts" in " ".join(told.split())


def test_a_second_export_adds_only_what_is_new(run, store, logged, tmp_path):
    results = run("sampling.temperature=0,1", *SUMS)
    first = harness.export(results.path, format="mlflow", to=store)
    moved = shutil.move(results.path, tmp_path / "moved")
    harness.report(moved, metrics={"letters": lambda answer: len(answer.response)})
    assert harness.export(moved, format="mlflow", to=f"sqlite:///{store}/mlflow.db") == first

    client, runs = logged()
    assert [one.info.run_id for one in runs] == first
    assert len(client.get_metric_history(first[0], "mean_nll")) == 1
    assert runs[0].data.metrics["letters"] == pytest.approx(results.turns["response"][:3].str.len().mean())
    assert "latency_s_p50" not in runs[0].data.metrics  # the runs shared batches

    again = run("sampling.temperature=0,1", *SUMS)
    assert list(again.labels) == list(results.labels)
    assert set(harness.export(again.path, format="mlflow", to=store)).isdisjoint(first)


def test_an_unfinished_run_arrives_only_once_it_is_resumed(run, cli, stop_after, store, logged, tmp_path):
    with stop_after(4):
        run("sampling.temperature=0,1", "runner.batch_size=1", *SUMS)
    assert "1 of 2 runs finished" in cli("export", tmp_path / "out0", "--format", "mlflow", "--to", store)[2]
    client, (greedy,) = logged()
    caveats = Path(client.download_artifacts(greedy.info.run_id, "caveats.txt", str(tmp_path)))
    assert "leaves out temperature=1.0 (stopped after 1 of 3 turns)" in caveats.read_text()

    harness.resume(tmp_path / "out0")
    harness.export(tmp_path / "out0", format="mlflow", to=store)
    assert [one.data.metrics["turns"] for one in logged()[1]] == [3, 3]
    assert "leaves out" not in Path(client.download_artifacts(greedy.info.run_id, "caveats.txt")).read_text()


def test_a_speed_run_has_a_point_for_each_context_length(run, store, logged):
    results = run("task=speed", "task.lengths=[16,32]", "task.repeats=1", "sampling.max_new_tokens=3")
    for _ in range(2):
        (run_id,) = harness.export(results.path, format="mlflow", to=store)
    history = logged()[0].get_metric_history(run_id, "speed/token_s")
    expected = pd.read_csv(results.path / "speed.csv")
    assert sorted(point.step for point in history) == [16, 32]
    assert [point.value for point in sorted(history, key=lambda point: point.step)] == pytest.approx(
        expected["token_s"]
    )


def test_a_setting_that_mlflow_would_refuse_is_made_to_fit(run, cli, store, logged):
    results = run(*SUMS)
    file = results.runs[0].path / "manifest.json"
    manifest = json.loads(file.read_text())
    manifest["settings"]["template.kwargs.a@b"] = "x" * 7000
    file.write_text(json.dumps(manifest))
    assert "config.yaml has it whole" in cli("export", results.path, "--format", "mlflow", "--to", store)[2]
    assert logged()[1][0].data.params["template.kwargs.a_b"] == "x" * 6000


def test_telemetry_is_off_during_an_export_and_the_environment_is_restored(store, logged, monkeypatch):
    import mlflow  # while telemetry is off for certain

    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    before = dict(os.environ)
    with mlflow_store.open_experiment(str(store)):
        assert mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get() is True
    assert dict(os.environ) == before


def test_a_store_that_cannot_be_used_is_named(run, tmp_path):
    results = run(*SUMS)
    (tmp_path / "notes.db").write_text("These are my own notes, and no database.")
    (tmp_path / "mlruns" / "0").mkdir(parents=True)
    (tmp_path / "mlruns" / "0" / "meta.yaml").touch()
    for to, message in (
        (tmp_path / "notes.db", r"notes\.db cannot be opened: file is not a database"),
        (tmp_path / "notes.db" / "below", "below cannot be made"),
        (tmp_path / "mlruns", "MLFLOW_ALLOW_FILE_STORE"),
        ("nonsense://me:secret@place", r"store nonsense://\[login\]@place cannot be used"),
    ):
        with pytest.raises(InputError, match=message) as refusal:
            harness.export(results.path, format="mlflow", to=to)
        assert "secret" not in str(refusal.value)
    with pytest.raises(InputError, match="takes no --metric"):
        harness.export(results.path, format="mlflow", to=tmp_path / "new", metric="accuracy")
    with pytest.raises(InputError, match="Only mlflow takes a URI"):
        harness.export(results.path, format="latex", to=f"sqlite:///{tmp_path}/new.db")


def test_without_the_extra_only_that_format_is_refused(tmp_path):
    saved = Path(__file__).parent / "formats" / "2" / "results"
    program = (
        "import sys; sys.modules['mlflow'] = None; from harness.cli import main; "
        "print([main(['export', sys.argv[1], '--format', name, '--to', name]) for name in ('mlflow', 'markdown')])"
    )
    done = subprocess.run([sys.executable, "-c", program, saved], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("[2, 0]\n")
    assert "pip install '.[mlflow]'" in done.stderr
