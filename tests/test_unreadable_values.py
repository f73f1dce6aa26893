"""Values that Python itself cannot convert get a message that names their cause, or the right result."""

import json
import shutil
from pathlib import Path

import pytest

import harness
from harness import InputError
from harness.store.comparisons import predictions_for, read_predictions
from harness.store.saved_run import list_runs
from tests.internals import Arguments, compose_sweep

LONG = "9" * 5000
SAMPLE = Path(__file__).parent / "formats" / "2" / "results"
FOLLOWER = "8dfb108fc070"


@pytest.mark.parametrize(
    "words",
    [
        "seed=N",
        "--seed N",
        "seed=range(N)",
        "sampling.stop=[N]",
        "seed=${oc.decode:N}",
        "compare . --baseline seed=N",
        "judge . judge.name=x judge.retries=N",
    ],
)
def test_a_long_number_in_an_argument(cli, words):
    status, _, told = cli(*words.replace("N", LONG).split())
    assert status == 2
    assert "a number has" in told


def test_a_number_that_no_saved_config_could_hold_is_refused_and_text_stays_text():
    with pytest.raises(InputError, match="seed: a number has over 100 digits"):
        compose_sweep(Arguments([f"seed={LONG[:101]}"]))
    with pytest.raises(InputError, match="seed: a number has over 100 digits"):
        harness.run({"seed": 10**5000})
    assert LONG in repr(compose_sweep(Arguments([f"prompts.message={LONG}"])))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"seed: {LONG}", "a number has over 100 digits"),
        (f"%YAML 1.{LONG}\n---", "a number has thousands of digits"),
        (r'seed: "\U99999999"', r"a \U escape names no character"),
        (r'seed: "\U00110000"', r"a \U escape names no character"),
    ],
    ids=["number", "directive", "overflow", "past_unicode"],
)
def test_yaml(cli, tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(f"# Mine\n{text}\n")
    status, _, told = cli("--config", tmp_path / "mine.yaml")
    assert status == 2
    assert f"mine.yaml, line 2: {cause}" in told


@pytest.mark.parametrize("name", ["manifest.json", "journal.jsonl"])
def test_a_long_number_in_a_stored_file(tmp_path, name):
    run = shutil.copytree(SAMPLE / "runs" / FOLLOWER, tmp_path / "run")
    (run / name).write_text((run / name).read_text().replace("{", f'{{"turn": {LONG}, ', 1))
    with pytest.raises(InputError, match="is damaged: a number has thousands of digits"):
        harness.load(run)


def in_turn(**changes):
    return lambda line: line | {"turns": [line["turns"][0] | changes, *line["turns"][1:]]}


@pytest.mark.parametrize(
    "damage",
    [
        lambda line: line | {"evicted": "no"},
        lambda line: line | {"stream_sha256": 5},
        lambda line: line | {"turns": line["turns"][:-1]},
        lambda line: line | {"turns": line["turns"] * 2},
        in_turn(kl="text"),
        in_turn(kl=["0.5"] * 5),
        in_turn(nll=[None] * 5),
        in_turn(nll=[10**400] * 5),
        in_turn(agrees=[0.5] * 5),
        in_turn(agrees=[True]),
        in_turn(baseline_nll=[1.0]),
        in_turn(nll=[1.0] * 99, baseline_nll=[1.0] * 99),
    ],
)
def test_a_damaged_line_of_teacher_forcing_is_left_out(tmp_path, damage):
    run = SAMPLE / "runs" / FOLLOWER
    baseline = next(other for other in list_runs(SAMPLE) if predictions_for(run, other))
    assert predictions_for(run, baseline) == read_predictions(run)
    first, *others = map(json.loads, (run / "followed.jsonl").read_text().strip().split("\n"))
    (tmp_path / "followed.jsonl").write_text("\n".join(map(json.dumps, [damage(first), *others])))
    assert list(predictions_for(tmp_path, baseline)) == [line["stream_sha256"] for line in others]
