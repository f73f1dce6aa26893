"""Verdicts are reused only for the judge that gave them, and a column holds one judge's scores."""

import itertools
import json

import pytest

import harness
from harness import InputError, RunError
from harness.analysis.run_metrics import separate_judges
from harness.store.scores import read_scores
from tests.judging.conftest import by_quality, read_lines, set_answers, write_lines
from tests.server.mock import Answer, MockServer

VERDICTS = 16


@pytest.fixture(autouse=True)
def no_tables(monkeypatch):
    monkeypatch.setattr("harness.commands.analysis.rebuild", lambda paths, out: None)


@pytest.fixture
def runs(folder):
    """Their answers are alike, so they share their verdicts."""
    runs = harness.load(folder).runs
    for run in runs:
        set_answers(run, lambda name, turn: f"quality {int(name) + 2}")
    return [run.path for run in runs]


def ratings(runs):
    return {value for run in runs for value in read_scores(run)["judge_wise_1"].values.values()}


def serving(server, weights):
    server.pages["/v1/models"] = {"data": [{"id": "Wise-1", "owned_by": "vllm", "root": weights}]}


@pytest.mark.parametrize(
    "reply",
    [
        lambda request: "Poor. [[1]]",
        lambda request: Answer(by_quality(request), model="Wise-1-turbo"),
        lambda request: Answer(by_quality(request), fingerprint="mock-2"),
    ],
    ids=["weights", "model", "fingerprint"],
)
def test_another_model_at_the_same_address_is_asked_again(folder, runs, server, keys, reply, capsys):
    harness.judge(folder, keys)
    server.reply = reply
    harness.judge(folder, keys)
    assert "Not using 16 saved verdicts of Wise-1" in capsys.readouterr().err
    assert len(read_lines(runs[0] / "verdicts.jsonl")) == 2 * VERDICTS

    server.reply = by_quality
    harness.judge(folder, keys)
    assert (len(read_lines(runs[0] / "verdicts.jsonl")), ratings(runs)) == (2 * VERDICTS, set(range(2, 10)))


@pytest.mark.parametrize(
    ("before", "now", "requests"),
    [(None, None, VERDICTS), ("/a/model", "/b/model", VERDICTS), ("/a/model", "/a/model", 3)],
)
def test_another_port_is_the_same_judge_only_if_it_names_the_same_weights(
    folder, runs, server, keys, before, now, requests
):
    serving(server, before)
    harness.judge(folder, keys)
    with MockServer(by_quality) as other:
        serving(other, now)
        assert harness.judge(folder, keys, url=other.url, dry_run=True).requests == VERDICTS
        harness.judge(folder, keys, url=other.url)
    assert len(other.requests) == requests


def test_a_server_that_never_repeats_itself_is_not_paid_twice(folder, runs, server, keys):
    numbers = itertools.count()
    server.reply = lambda request: f"Reply {next(numbers)}. {by_quality(request)}"
    harness.judge(folder, keys)
    harness.judge(folder, keys)
    assert len(server.requests) == VERDICTS + 6


def test_a_judge_that_changes_half_way_gives_no_scores(folder, runs, server, keys):
    server.script = [Answer("[[1]]", model="Wise-0")]
    with pytest.raises(RunError, match="began as Wise-0, and now answers as Wise-1"):
        harness.judge(folder, [*keys, "runner.batch_size=1"])
    assert not read_scores(runs[0])
    harness.judge(folder, keys)
    assert 1 not in ratings(runs)


def test_part_of_a_sweep_is_judged_again_only_by_the_judge_of_the_rest(folder, runs, server, keys, tmp_path):
    for run in runs:
        harness.judge(run, keys, out=tmp_path / "tables")
    assert len(server.requests) == VERDICTS + 6

    server.reply = lambda request: "Poor. [[1]]"
    with pytest.raises(InputError, match="has judge_wise_1 from another judge"):
        harness.judge(runs[0], keys, out=tmp_path / "tables")
    assert 1 not in ratings(runs)
    harness.judge(folder, keys)
    assert ratings(runs) == {1}


def test_verdicts_that_name_no_server_load_and_are_not_reused(folder, runs, server, keys):
    harness.judge(folder, keys)
    for run in runs:
        records = read_lines(run / "verdicts.jsonl")
        write_lines(run / "verdicts.jsonl", [dict(list(record.items())[:-4]) for record in records])
    harness.judge(folder, keys)
    assert len(server.requests) == 2 * VERDICTS


def test_runs_that_were_judged_apart_get_a_column_for_each_judge(folder, runs, keys):
    harness.judge(folder, keys)
    stored = json.loads((runs[1] / "scores.json").read_text())
    stored["judge_wise_1"]["judging"]["protocol"] = "another"
    (runs[1] / "scores.json").write_text(json.dumps(stored))
    columns = separate_judges(list(map(read_scores, runs)))
    assert list(map(list, columns)) == [["judge_wise_1"], ["judge_wise_1_2"], ["judge_wise_1"]]
