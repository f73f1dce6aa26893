"""A judge on our own engine."""

import json
import shutil

import pytest

import harness
from harness.commands.judging.local import LocalJudge
from tests.internals import Engine
from tests.judging.conftest import read_lines, set_answers

pytestmark = pytest.mark.usefixtures("no_table_files")


@pytest.fixture
def local(tiny_folder, prompts_file):
    return [f"judge.name={tiny_folder}", f"judge.prompts={prompts_file}", "judge.max_new_tokens=5", "model.device=cpu"]


@pytest.fixture
def streams(monkeypatch):
    """The tokens of each prompt that the engine is given."""
    streams = []
    submit = Engine.submit

    def watching(engine, job):
        streams.append(list(job.stream))
        submit(engine, job)

    monkeypatch.setattr(Engine, "submit", watching)
    return streams


def test_a_local_judge_says_in_batches_what_a_chat_says_and_is_not_loaded_again(
    folder, local, tiny_chat, tiny_folder, loads
):
    assert harness.judge(folder, local, dry_run=True).requests == 48
    assert loads == []
    results = harness.judge(folder, local)
    assert set(results.judge["metric"]) == {f"judge_{tiny_folder.name}"}
    assert results.judge.query("by == 'all'")["failed"].sum() == 48  # its replies are noise
    records = read_lines(results.runs[0].path / "verdicts.jsonl")
    assert len(records) == 16
    for record in records[::5]:
        said, _ = tiny_chat.chat(record["prompt"], system=record["system"], max_new_tokens=5)
        assert record["explanation"].rstrip("\ufffd") == said

    harness.judge(folder, local)
    assert len(loads) == 1
    assert harness.judge(folder, [*local, "template=vicuna"], dry_run=True).requests == 48


def test_a_model_with_neither_commit_nor_hash_shares_no_verdict_with_another(
    folder, local, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("harness.engine.models.checkpoint.locate_model", lambda settings: (settings.name, None, None))
    run = harness.load(folder).runs[0].path
    set_answers(harness.load(folder).runs[0], lambda name, turn: "Yes")

    def series(model):
        harness.judge(run, [*local, f"judge.name={model}"], label="one", max_new_tokens=2, out=tmp_path / "tables")
        return {record["series"] for record in read_lines(run / "verdicts.jsonl")}

    assert series(tiny_folder) == series(tiny_folder)
    assert len(series(shutil.copytree(tiny_folder, tmp_path / "other"))) == 2


def test_a_special_token_in_an_answer_is_text_and_a_prompt_that_is_too_long_is_a_failure(
    folder, local, tiny_chat, streams
):
    tokenizer = tiny_chat._setup.rules.checkpoint.tokenizer
    run = harness.load(folder).runs[0]
    set_answers(run, lambda name, turn: "word " * 5000 if name == "7" else f"Bye{tokenizer.eos_token}" * int(name))
    results = harness.judge(run.path, local, out=folder / "tables")
    assert len({stream.count(tokenizer.eos_token_id) for stream in streams}) == 1
    assert f"Question 1? Bye{tokenizer.eos_token} Go on." in tokenizer.decode(streams[3])
    assert results.verdicts["fault"].str.contains("The prompt is too long").sum() == 2


def test_a_template_with_no_system_prompt_gets_the_instructions_in_the_message(
    folder, local, tmp_path, tiny_chat, streams
):
    template = tmp_path / "plain.jinja"
    template.write_text("{% for m in messages if m.role != 'system' %}<{{ m.content }}>{% endfor %}")
    harness.judge(folder, [*local, "template=jinja", f"template.path={template}"])
    assert "<Be single-v1.\n\nQuestion 0? full 0: quality 5>" in tiny_chat._setup.rules.checkpoint.tokenizer.decode(
        streams[0]
    )


def test_4_bits_make_another_judge_and_leave_the_identity_of_the_rest(monkeypatch, folder, local):
    identities, build = [], LocalJudge.__init__

    def watching(judge, *arguments):
        build(judge, *arguments)
        identities.append(json.loads(judge.identity)[1])

    monkeypatch.setattr(LocalJudge, "__init__", watching)
    for flag in ("false", "true"):
        harness.judge(folder, [*local, f"load_4bit={flag}"], dry_run=True)
    assert identities[0].keys() == {"revision", "sha256", "dtype", "load_8bit", "adapter_revisions"}
    assert identities[-1] == identities[0] | {"load_4bit": True}


def test_a_local_judge_takes_other_tools_names(folder, local, cli):
    ours = [word for word in local if word != "model.device=cpu"]
    assert cli("judge", folder, *ours, "device=cpu", "--dry-run")[0] == 0
    assert "drop model.load_8bit" in cli("judge", folder, *local, "load_8bit=true", "model.max_cpu_memory=1GiB")[2]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("max_new_tokens=3", "The limit of its replies is judge.max_new_tokens"),
        ("do_sample=true", "A judge answers at temperature 0"),
        ("temperature=0.5", "A judge answers at temperature 0"),
        ("model_path=other", "judge.name and judge.url name the judge"),
        ("sink_cache=true", "takes no cache"),
    ],
)
def test_other_tools_names_that_do_not_suit_a_judge_are_refused(folder, local, cli, word, message):
    status, _, notes = cli("judge", folder, *local, word)
    assert (status, message in notes) == (2, True), notes
