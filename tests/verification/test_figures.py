"""--verify on all that a folder holds besides its tokens."""

import dataclasses
import json
import shutil

import pandas as pd
import pytest

import harness
from harness.commands import analysis
from harness.commands.verification import figures
from harness.commands.verification.tables import DerivedTables
from harness.commands.verification.verdicts import Flaw
from harness.records import Measures, TurnRecord
from tests.driving import edit_journal, run_folder, write_prompts

pytestmark = pytest.mark.usefixtures("elsewhere", "no_page")

QUESTIONS = [
    {"id": number, "turns": [f"The ferry left the harbour {number} times. How often?"], "reference": str(number)}
    for number in range(3)
]
SINK = 1


@pytest.fixture(scope="module")
def original(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    prompts = write_prompts(folder / "prompts.jsonl", *QUESTIONS)
    sweep = [
        "cache=full,sink",
        "cache.budget=16",
        "sampling.max_new_tokens=4",
        "metrics=tests.verification.test_figures.size",
    ]
    return harness.run(
        [*sweep, f"model.name={tiny_folder}", f"prompts.path={prompts}", "runner.report=false", f"out={folder}/out"]
    )


def size(answer):
    return len(answer.response)


@pytest.fixture
def saved(original, tmp_path):
    return harness.load(shutil.copytree(original.path, tmp_path / "saved"))


def check_of(saved, *overrides):
    (check,) = harness.verify(run_folder(saved, SINK), list(overrides), trust_code=True).runs
    return check


def edit_predictions(saved, change):
    file = run_folder(saved, SINK) / "followed.jsonl"
    lines = [json.loads(line) for line in file.read_text().split("\n") if line]
    for line in lines:
        change(line["turns"][0])
    file.write_text("\n".join(map(json.dumps, lines)))


def test_an_untouched_folder_has_only_times_and_pictures_unchecked(saved, cli):
    status, out, _ = cli("rerun", saved.path, "--verify", "--trust-code", "out=again")
    listed = out.partition("Not checked:\n")[2].partition("Results:")[0].splitlines()
    assert (status, [line.split()[0] for line in listed]) == (0, ["times,", "the"])
    assert out.endswith("Verdict: identical\n")


def test_no_field_of_the_journal_is_forgotten():
    names = {field.name for field in dataclasses.fields(TurnRecord)} - {"measures", "tokens"}
    names |= {f"measures.{field.name}" for field in dataclasses.fields(Measures)}
    listed = {*figures.BY_PROMPT, *figures.BY_TOKENS, *figures.BY_CACHE, *figures.BY_ARITHMETIC}
    checked_apart = {"prompt_id", "turn", "sample_index", "conversation", "temperature", "prompt", "response"}
    checked_apart |= {"response_ids", "finish_reason", "kept_tokens", "added_ids", "parsed"}
    of_the_machine = {
        "answer_compression_s",
        "ttft_s",
        "latency_s",
        "decode_tokens_per_s",
        "step_share_s",
        "peak_memory_bytes",
    }
    of_the_machine |= {"batch_size", "shared_prefill_tokens", "capturing_tokens", "compression_s"}
    assert names - listed - checked_apart == {
        "served",
        "shared_batch",
        *(f"measures.{name}" for name in of_the_machine),
    }


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda turn: turn.update(references=["9"]), "references was ('9',), now ('0',)"),
        (lambda turn: turn.update(held=[[0, 1, 1.0]]), "held was"),
        (lambda turn: turn["measures"].update(cache_bytes=1), "cache_bytes was 1, now"),
        (lambda turn: turn["tokens"]["cache_bytes"].__setitem__(2, 1), "token 2: cache_bytes was 1, now"),
    ],
)
def test_an_edited_journal_is_different_although_the_tables_follow_it(saved, alter, message):
    edit_journal(run_folder(saved, SINK), lambda turns: alter(min(turns, key=lambda turn: turn["conversation"])))
    harness.report(saved.path)
    check = check_of(saved)
    assert (check.verdict, message in check.first_difference) == ("different", True), check


@pytest.mark.parametrize(
    ("alter", "message"),
    [
        (lambda turn: turn.update(kl=[0.8 * kl for kl in turn["kl"]]), "the square root of KL was"),
        (lambda turn: turn.update(nll=[nll - 0.005 for nll in turn["nll"]]), "in the mean, the loss was"),
        (lambda turn: turn["agrees"].__setitem__(0, not turn["agrees"][0]), "top-token agreement differs at 3 of"),
        (lambda turn: [values.pop() for values in turn.values()], "figures for other tokens"),
    ],
)
def test_edited_teacher_forcing_is_different_although_the_tables_follow_it(saved, alter, message):
    edit_predictions(saved, alter)
    harness.report(saved.path)
    check = check_of(saved)
    assert (check.verdict, message in check.first_difference) == ("different", True), check


def test_a_shift_that_rounding_explains_is_not_called_identical(saved):
    edit_predictions(saved, lambda turn: turn.update(nll=[nll + 0.0005 for nll in turn["nll"]]))
    harness.report(saved.path)
    assert check_of(saved).verdict == "equal up to near ties"


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("comparison.csv", "kl"),
        ("comparison.csv", "kl_high"),
        ("paired_turns.csv", "nll_delta"),
        ("summary.csv", "cache_bytes"),
        ("summary.csv", "accuracy"),
        ("metrics.csv", "mean"),
        ("ranking.csv", "mean"),
        ("turns.csv", "reference"),
        ("turns.parquet", "size"),
    ],
)
def test_an_edited_table_is_different(saved, name, column):
    file = saved.path / name
    if file.suffix == ".csv":
        pd.read_csv(file, dtype=str, na_filter=False).assign(**{column: "0.125"}).to_csv(file, index=False)
    else:
        pd.read_parquet(file).assign(**{column: 0.125}).to_parquet(file)
    (finding,) = DerivedTables(saved.path).findings(saved.runs[SINK])
    assert f"{name} holds '0.125' as {column}," in finding.where
    if column == "kl":
        assert (check_of(saved).verdict, type(finding)) == ("different", Flaw)


def test_an_edited_score_is_different(saved):
    file = run_folder(saved, SINK) / "scores.json"
    scores = json.loads(file.read_text())
    scores["size"]["values"][0][-1] = 99
    file.write_text(json.dumps(scores))
    harness.report(saved.path)
    assert "the metric size was 99.0, now" in check_of(saved).first_difference


def test_what_cannot_be_reproduced_is_listed_and_is_no_difference(saved, tmp_path):
    analysis.report([saved.path], metric="size", ascending=True)
    assert len([what for what in check_of(saved).unchecked if "held" not in what]) == 2

    alone = shutil.copytree(run_folder(saved, SINK), tmp_path / "alone")
    manifest = json.loads((alone / "manifest.json").read_text())
    (alone / "manifest.json").write_text(json.dumps(manifest | {"backend": "stock"}))
    edit_journal(alone, lambda turns: turns[0]["measures"].update(cache_bytes=1))
    (check,) = harness.verify(alone, trust_code=True).runs
    listed = "\n".join(check.unchecked)
    assert (check.verdict, "another back end" in listed, "baseline is in another folder" in listed) == (
        "identical",
        True,
        True,
    )


@pytest.mark.parametrize(("allocated", "verdict"), [(None, "identical"), (1, "different")])
def test_only_an_earlier_release_s_quantised_cache_may_have_other_bytes(run, allocated, verdict):
    saved = run_folder(
        run("cache=h2o", "cache.budget=16", "cache.bits=4", "prompts.limit=1", "sampling.max_new_tokens=4")
    )

    def pad_scales(turns):
        for turn in turns:
            turn["tokens"]["cache_bytes"] = [size + 64 for size in turn["tokens"]["cache_bytes"]]
            turn["measures"]["cache_bytes"] += 64
            turn["measures"]["allocated_cache_bytes"] = allocated

    edit_journal(saved, pad_scales)
    (check,) = harness.verify(shutil.copytree(saved, "alone")).runs
    assert (check.verdict, "equally many scales" in "".join(check.unchecked)) == (verdict, allocated is None)
