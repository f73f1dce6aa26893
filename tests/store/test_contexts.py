"""Long prompts and their ids, which a folder keeps once."""

import gzip
import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import harness
from benchmarks import large_study, made_up_study
from harness import InputError
from harness.analysis import long_columns
from harness.records import PromptSpan
from harness.store import contexts, prompt_copies
from harness.store.journal import append_turn, read_journal
from harness.store.manifest import Sources
from harness.store.saved_run import list_runs
from harness.store.sizes import folder_bytes
from tests.driving import edit_journal, stored_ids

pytestmark = pytest.mark.usefixtures("no_page")

FORMATS = Path(__file__).parents[1] / "formats"
MOVED = [f"model.name={FORMATS / '2_long' / 'model'}", "runner.report=false"]
# Format 2 has them all in its lines.
INLINE = [json.loads(line) for line in min(FORMATS.glob("2_long/long/runs/*/journal.jsonl")).open()]
INLINE.sort(key=lambda turn: turn["conversation"])
TEMPLATE = list_runs(FORMATS / "2_long" / "long")[0].turns[-1]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The sample of format 2, run again today."""
    out = tmp_path_factory.mktemp("contexts") / "out"
    verification = harness.verify(FORMATS / "2_long" / "long", [*MOVED, f"out={out}"])
    assert verification.verdict in ("identical", "equal up to near ties")
    assert not [what for run in verification.runs for what in run.unchecked if "teacher forcing" in what]
    return out


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


def files_of(out, pattern="contexts/*"):
    return {file.relative_to(out): file.read_bytes() for file in out.glob(pattern)}


def new_run(folder):
    (folder / "runs" / "a").mkdir(parents=True)
    return folder / "runs" / "a"


def around(limit, parts):
    lengths = st.sampled_from([0, 3, limit, limit + 1, 2 * limit + 7])
    return st.builds(lambda part, length: (part * length)[:length], parts, lengths)


TEXTS = around(2000, st.text(min_size=1, max_size=5))
IDS = around(500, st.lists(st.integers(0, 2**31 - 1), min_size=1, max_size=5))
RANGES = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.sampled_from([0.0, 0.123, 1 / 3])), max_size=2)
META = st.dictionaries(st.text(max_size=2), TEXTS | IDS | st.just({"sha256": "0" * 64, "length": 3000}), max_size=2)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(TEXTS, IDS, META, RANGES, st.none() | st.integers(0, 4100), st.none() | st.integers(0, 1100))
def test_a_turn_comes_back_as_it_was(tmp_path_factory, text, ids, meta, held, context_end, question_start):
    run = new_run(tmp_path_factory.mktemp("turn"))
    span = PromptSpan(5, 5 + len(ids), question_start)
    changes = {"meta": meta, "held": tuple(held), "context_end": context_end, "span": span, "kept_tokens": 5}
    turn = replace(TEMPLATE, prompt=text, added_ids=ids, **changes)
    append_turn(run, turn)
    (saved,) = read_journal(run).turns
    assert (saved.prompt, saved.added_ids, list(saved.meta.items())) == (text, ids, list(meta.items()))
    assert [saved.held[index] for index in range(-len(held), len(held))] == held * 2
    assert (saved, saved.prompt_text, saved.added) == (turn, turn.prompt_text, turn.added)
    assert saved.prompt_text != replace(turn, prompt=text[:-1] + "no").prompt_text


def test_the_runs_and_questions_share_one_copy_of_a_context(made):
    kinds = sorted(file.name.split(".")[1] for file in made.glob("contexts/*"))
    assert kinds == ["int32", "json", "txt", "txt"]  # the context, its ids, and the fields `pages` and `notes`
    for file in made.glob("contexts/*"):
        assert file.name.startswith(hashlib.sha256(gzip.decompress(file.read_bytes())).hexdigest())
    for journal in made.glob("runs/*/journal.jsonl"):
        assert "followed by 33" not in journal.read_text()
        lines = sorted(map(json.loads, journal.open()), key=lambda turn: turn["conversation"])
        for line, inline in zip(lines, INLINE, strict=True):
            assert line["turn"] or stored_ids(made, line["added_ids"]) == inline["added_ids"]


def test_the_tables_have_the_whole_texts_and_the_csv_their_ends(out, monkeypatch):
    monkeypatch.setattr(long_columns, "_CHARACTERS_AT_ONCE", 3000)
    turns = harness.report(out).turns
    texts = ["prompt", "meta.notes", "meta.pages"]
    expected = pd.read_parquet(FORMATS / "2_long" / "long" / "turns.parquet")[texts]
    assert turns[texts].astype("str").equals(expected)
    assert turns["prompt"].str.contains("followed by 33").sum() == 4
    assert turns.groupby("prompt").size().tolist() == [2] * 4
    assert turns["prompt"][0] is turns["prompt"][4]

    assert pq.ParquetFile(out / "turns.parquet").num_row_groups > 1
    stored = pd.read_parquet(out / "turns.parquet")
    in_order = turns[["run_id", "conversation", "turn"]].merge(stored)
    assert (len(stored), in_order[texts].equals(expected)) == (len(turns), True)

    for cell, whole in zip(pd.read_csv(out / "turns.csv")["prompt"], expected["prompt"], strict=True):
        if len(whole) > 2000:
            mark = (
                f"[... {len(whole) - 600:,} characters cut from text {hashlib.sha256(whole.encode()).hexdigest()[:16]}"
            )
            whole = f"'{whole[:200]}\n{mark} ...]\n{whole[-400:]}"
        assert cell == whole


def test_figures_read_no_context(made, monkeypatch):
    monkeypatch.setattr(contexts, "_unpacked", lambda *arguments: 1 / 0)
    results = harness.load(made)
    assert results.comparison[["kl", "decode_speed_ratio"]].notna().all(axis=None)
    assert results.summary["accuracy"].notna().all()


def test_a_run_that_is_copied_out_keeps_its_figures_and_names_what_it_lacks(made, tmp_path):
    copies = [shutil.copytree(run.path, tmp_path / run.run_id) for run in list_runs(made)]
    whole, copied = harness.load(made), harness.report(copies[0], copies[1], out=tmp_path / "both")
    assert copied.summary.equals(whole.summary)
    assert copied.comparison.equals(whole.comparison)
    with pytest.warns(UserWarning, match="missing.*`rerun` repeats"):
        assert copied.turns["prompt"].isna().tolist() == [True, False, True, False] * 2
    assert sum(f"{copies[0] / 'contexts'}" in caveat for caveat in copied.caveats) == 1

    (copies[0] / "metrics.json").unlink()
    alone = harness.report(copies[0], out=tmp_path / "tables")
    assert alone.summary["accuracy"].isna().all()  # and not that of the short prompts
    assert any("accuracy has no value" in caveat and "is missing" in caveat for caveat in alone.caveats)
    with pytest.raises(InputError, match=r"txt\.gz is missing"):
        _ = alone.runs[0].turns[0].prompt
    shutil.copytree(made / "contexts", copies[0] / "contexts")
    assert harness.load(copies[0]).summary["accuracy"].equals(whole.summary["accuracy"][:1])


@pytest.mark.parametrize("damage", [b"", gzip.compress(b"other"), None], ids=["empty", "changed", "lost"])
def test_resume_mends_the_contexts_and_keeps_the_turns(out, damage):
    before, journals = files_of(out), files_of(out, "runs/*/journal.jsonl")
    for file in before:
        (out / file).unlink() if damage is None else (out / file).write_bytes(damage)
    with pytest.raises(InputError, match=r"contexts/\w+\.\w+\.gz is (damaged|missing).*`resume`"):
        harness.verify(out, [*MOVED, f"out={out.parent / 'again'}"]) if damage is None else harness.report(out)
    harness.resume(out, MOVED)
    assert (files_of(out), files_of(out, "runs/*/journal.jsonl")) == (before, journals)


@pytest.mark.parametrize(
    "task",
    [
        ["task=score", f"prompts.message={'So it goes. ' * 200}"],
        ["task=speed", "task.lengths=[600]", "task.repeats=2", "sampling.max_new_tokens=2"],
    ],
)
def test_other_tasks_are_mended_too(run, no_table_files, task):
    out = run(*task, "runner.on_overflow=continue").path
    before = files_of(out)
    shutil.rmtree(out / "contexts")
    harness.resume(out, ["runner.report=false"])
    assert files_of(out) == before != {}


def test_the_estimate_of_a_folder_s_size_holds(tmp_path):
    _, out = made_up_study.build(tmp_path, prompts=13, tokens=8000)
    harness.report(out)
    of_nothing = folder_bytes(prompts=0, characters=0, tokens=0, runs=0, turns=0, answer_tokens=0, compared_runs=0)
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    assert large_study.estimated_bytes(out) - of_nothing == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("key", ["sha256", "context"])
def test_a_reference_cannot_lead_out_of_the_folder(out, key):
    edit_journal(
        list_runs(out)[0].path, lambda turns: turns[0].update(prompt={"sha256": "0" * 64, "length": 3000, key: "../x"})
    )
    with pytest.raises(InputError, match="line 1 is damaged: its prompt is not valid"):
        harness.load(out)


def test_a_secret_does_not_reach_a_context(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", secret := "not-a-real-secret-1234")
    text = f"{'word ' * 500}{secret} Why?"
    append_turn(run := new_run(tmp_path), replace(TEMPLATE, prompt=text, context_end=2510, meta={"pages": [text]}))
    (saved,) = read_journal(run).turns
    assert [saved.prompt] == saved.meta["pages"] == [text.replace(secret, "[MY_TOKEN]")]


def test_writers_of_one_context_never_show_half_of_it(tmp_path):
    def write_and_read(number):
        run = tmp_path / "runs" / str(number)
        run.mkdir(parents=True)
        for seed in range(10):
            ids = np.random.default_rng(seed).integers(50_000, size=5000).tolist()
            append_turn(run, replace(TEMPLATE, turn=seed, added_ids=ids))
            assert read_journal(run).turns[-1].added_ids == ids

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, range(4)))
    assert len(files_of(tmp_path)) == 10


def test_a_long_run_of_format_2_keeps_its_comparison_when_it_is_resumed(tmp_path, monkeypatch):
    # A method whose code has changed is timed again. Here only the format may differ.
    monkeypatch.setattr(Sources, "changes_of_method", lambda self, now: [])
    out = shutil.copytree(FORMATS / "2_long" / "long", tmp_path / "out")
    figures = ["kl", "top1_agreement", "decode_speed_ratio"]
    expected, measured = pd.read_csv(out / "comparison.csv")[figures], files_of(out, "runs/*/[ft]*.json*")
    edit_journal(
        list_runs(out)[0].path, lambda turns: turns.pop(max(range(4), key=lambda n: turns[n]["conversation"] == 1))
    )
    pd.testing.assert_frame_equal(harness.resume(out, MOVED).comparison[figures], expected)
    assert files_of(out, "runs/*/[ft]*.json*") == measured
    baseline = list_runs(out)[0].path
    assert json.loads((baseline / "manifest.json").read_text())["format_version"] == 3
    assert '"sha256"' in (baseline / "journal.jsonl").read_text()


def forgiving(answer):
    try:
        return len(answer.prompt)
    except Exception:
        return 0


def test_nothing_that_was_made_without_the_contexts_outlives_their_return(out, tmp_path):
    aside = (out / "contexts").rename(tmp_path / "aside")
    held = harness.load(out)
    assert held.brief_turns["prompt"].str.contains("is missing").any()
    with pytest.raises(InputError, match="missing"):
        harness.report(out, metrics=[forgiving])
    aside.rename(out / "contexts")
    assert "forgiving" not in harness.report(out).turns
    assert "is missing" not in (out / "turns.csv").read_text()


def test_a_copied_run_finds_its_own_contexts_in_any_folder(made, tmp_path):
    copy = shutil.copytree(list_runs(made)[0].path, tmp_path / "runs" / "full")
    shutil.copytree(made / "contexts", copy / "contexts")
    assert harness.load(copy).turns["prompt"].notna().all()


def test_the_copy_of_any_prompt_file_within_its_limit_can_be_read(run, tmp_path, monkeypatch, no_table_files):
    file = tmp_path / "p.jsonl"
    file.write_text((json.dumps({"context": "潮" * 99, "question": "?"}, ensure_ascii=False) + "\n") * 4, "utf-8")
    (saved,) = run(f"prompts.path={file}", "sampling.max_new_tokens=1").runs
    room = prompt_copies._MOST_BYTES / prompt_copies.MOST_DATA_BYTES
    monkeypatch.setattr(prompt_copies, "_MOST_BYTES", int(room * file.stat().st_size))
    assert len(saved.prompts()) == 4
