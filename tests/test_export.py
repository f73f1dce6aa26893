import errno
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import harness
from harness import InputError
from tests.driving import edit_journal, run_folder, write_prompts

pytestmark = pytest.mark.usefixtures("unrendered_charts")

QUESTIONS = [
    {"question_id": 81, "category": "writing", "turns": ["Write of cafés.", "Again."]},
    {"question_id": "007", "category": "writing", "turns": ["Write of spies.", "Shorter."]},
]
AWKWARD = r"50% of $x_1 & {y} | *z* <b> \n ~^#"


@pytest.fixture
def judge(monkeypatch):
    """FastChat's judge, without the clients of the hosted models that it would call."""
    for client in ("openai", "anthropic"):
        monkeypatch.setitem(sys.modules, client, types.ModuleType(client))
    return importlib.import_module("fastchat.llm_judge.common")


def test_fastchat_judges_an_export_and_its_scores_come_back(run, cli, judge, tmp_path, monkeypatch):
    path = write_prompts(tmp_path / "question.jsonl", *QUESTIONS)
    results = run(f"prompts.path={path}", "sampling.max_new_tokens=8", "sampling.temperature=0,2", "sampling.samples=2")
    assert cli("export", results.path, "--format", "fastchat", "--to", tmp_path / "answers")[0] == 0

    answers, models = judge.load_model_answers(tmp_path / "answers"), judge.get_model_list(tmp_path / "answers")
    judge.check_data(judge.load_questions(path, None, None), answers, {}, models, {})
    assert len(models) == 2
    for row in results.turns.to_dict("records"):
        (model,) = (name for name in models if name.endswith(row["run_id"]))
        answer = answers[model][81 if row["prompt_id"] == "81" else "007"]
        assert answer["model_id"] == model
        assert answer["choices"][row["sample_index"]]["turns"][row["turn"]] == row["response"].strip()

    def rate(model, conversation, **settings):
        return f"[[{len(conversation.messages[0][1]) % 10 + 1}]]"

    monkeypatch.setattr(judge, "chat_completion_openai", rate)
    for model, question, turn in ((model, one, turn) for model in models for one in QUESTIONS for turn in (0, 1)):
        prompt = {"name": "single", "type": "single", "system_prompt": "", "output_format": "[[rating]]"}
        rater = judge.Judge("gpt-4", prompt | {"prompt_template": "{answer_2}" if turn else "{answer}"})
        match = judge.MatchSingle(question, model, answers[model][question["question_id"]], rater, None, bool(turn))
        judge.play_a_match_single(match, str(tmp_path / "gpt-4_single.jsonl"))
    with (tmp_path / "gpt-4_single.jsonl").open("a") as file:
        for model, score in (("vicuna-13b", 9), (models[0], -1)):
            file.write(json.dumps({"question_id": 81, "model": model, "score": score, "turn": 1}) + "\n")

    status, printed, told = cli("report", results.path, "--scores", tmp_path / "gpt-4_single.jsonl")
    assert status == 0
    assert "judge_gpt_4" in printed
    assert "vicuna-13b" in told
    turns = harness.load(results.path).turns
    judged = turns[turns["sample_index"] == 0]
    assert list(judged["judge_gpt_4"]) == [len(text.strip()) % 10 + 1 for text in judged["response"]]
    assert turns["judge_gpt_4"].notna().sum() == 8


@pytest.mark.parametrize("format_name", ["fastchat", "latex", "markdown", "mlflow"])
def test_an_unfinished_run_is_not_exported(run, stop_after, tmp_path, format_name):
    with stop_after(1):
        run("prompts.limit=2", "sampling.max_new_tokens=2")
    with pytest.raises(InputError, match="no finished run"):
        harness.export(tmp_path / "out0", format=format_name, to=tmp_path / "answers")
    assert not (tmp_path / "answers").exists()


def test_every_export_of_an_interrupted_sweep_leaves_out_the_partial_runs_and_says_so(run, cli, stop_after, tmp_path):
    shared = ("prompts.path=examples/sums.csv", "prompts.limit=3", "runner.batch_size=1", "sampling.max_new_tokens=3")
    with stop_after(8):
        run("sampling.temperature=0.5,0.75", "sampling.top_p=0.9,1", *shared)
    out = tmp_path / "out0"
    summary = harness.load(out).summary
    assert list(summary["turns"]) == [3, 3, 2, 0]
    finished = list(summary["run_id"][:2])

    texts = {}
    for format_name in ("fastchat", "latex", "markdown"):
        status, _, told = cli("export", out, "--format", format_name, "--to", tmp_path / format_name)
        assert status == 0
        assert "2 of 4 runs finished" in told
        assert "temperature=0.75 top_p=0.9 (stopped after 2 of 3 turns) and 1 other run." in told
        assert "Every finished run has sampling.temperature=0.5." in told
        texts[format_name] = {file.stem: file.read_text() for file in (tmp_path / format_name).iterdir()}
    assert sorted(name.rpartition("-")[2] for name in texts["fastchat"]) == sorted(finished)
    for text in texts["latex"].values():
        assert "2 of 4 runs finished" in re.search(r"^\\caption.*", text, re.MULTILINE)[0]
        assert "temperature=0.75" not in text.partition(r"\midrule")[2]
    for text in texts["markdown"].values():
        assert "2 of 4 runs finished" in text
        assert "| temperature=0.75" not in text
    # The finished runs share a temperature, which their names still have to give.
    assert "| temperature=0.5 top_p=0.9 |" in texts["markdown"]["metrics"]

    _, _, told = cli("export", out, "--format", "markdown", "--rows", "top_p", "--to", tmp_path / "pivot.md")
    for text in (told, (tmp_path / "pivot.md").read_text()):
        assert "2 of 4 runs finished" in text
        assert "Every finished run has sampling.temperature=0.5." in text


def test_a_run_whose_journal_lost_its_end_is_not_exported(run, tmp_path):
    results = run("sampling.temperature=0,1", "prompts.path=examples/sums.csv", "sampling.max_new_tokens=2")
    edit_journal(run_folder(results, 1), list.pop)
    (file,) = harness.export(results.path, format="fastchat", to=tmp_path / "answers")
    assert file.stem.endswith(results.runs[0].run_id)


@pytest.fixture
def labelled(run):
    sweep = ("cache=full,sink", "cache.budget=16", "template=vicuna", f"template.system='{AWKWARD}',Plain")
    return run(*sweep, "prompts.limit=2", "sampling.max_new_tokens=4", "runner.compare=true")


def test_markdown_tables_parse_to_the_summary_s_numbers(labelled, tmp_path):
    files = harness.export(labelled.path, format="markdown", to=tmp_path / "paper", metric="mean_logprob")
    assert [file.name for file in files] == ["ranking.md", "comparison.md", "summary.md", "memory.md", "metrics.md"]
    tokens = MarkdownIt().enable("table").parse(files[-1].read_text())
    cells = [
        "".join(part.content for part in tokens[at + 1].children)
        for at, one in enumerate(tokens)
        if one.type == "td_open"
    ]
    width = len(cells) // 4
    assert cells[::width] == list(labelled.labels.values())
    assert cells[width - 1 :: width] == [
        f"{row.mean_logprob:.3f} ({row.mean_logprob_low:.3f} to {row.mean_logprob_high:.3f})"
        for row in labelled.summary.itertuples()
    ]
    harness.export(labelled.path, format="markdown", to=tmp_path / "paper")
    files[1].write_text("My own notes")
    with pytest.raises(InputError, match="would be overwritten"):
        harness.export(labelled.path, format="markdown", to=tmp_path / "paper")


def test_latex_tables_are_well_formed(labelled, tmp_path):
    files = harness.export(labelled.path, format="latex", to=tmp_path)
    for file in files:
        columns = len(re.search(r"\\begin\{tabular\}\{(\w+)\}", file.read_text())[1])
        rows = [line for line in file.read_text().splitlines() if line.endswith(r"\\")]
        assert {len(re.split(r"(?<!\\)&", row)) for row in rows} == {columns}
    assert r"50\% of \$x\_1 \& \{y\}" in files[0].read_text()
    if shutil.which("pdflatex"):
        inputs = "".join(rf"\input{{{file.name}}}" for file in files)
        document = (
            rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{inputs}\end{{document}}"
        )
        (tmp_path / "paper.tex").write_text(document)
        subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize(("number", "status"), [(errno.ENOSPC, 1), (errno.EDQUOT, 1), (errno.EACCES, 2)])
def test_a_full_disk_is_no_bad_input(run, cli, monkeypatch, tmp_path, number, status):
    saved = run("cache=full,sink", "prompts.limit=1", "sampling.max_new_tokens=2")

    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(Path, "replace", refuse)
    for command, *words in (
        ("report",),
        ("export", "--format", "latex", "--to", tmp_path / "tables"),
        ("plot", "--x", "cache", "--y", "length", "--to", tmp_path / "figure.svg"),
    ):
        found, _, errors = cli(command, saved.path, *words)
        assert (found, os.strerror(number) in " ".join(errors.split())) == (status, True), command
