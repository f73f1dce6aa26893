"""Holds the judge to judgments that FastChat asked of GPT-4."""

import hashlib
import importlib
import re
import shutil
import sys
from collections import Counter

import pytest

import harness
from harness.commands.judging import prompts as fastchat_files
from tests.judging.conftest import read_lines, set_answers, sweep, write_lines
from tests.server.mock import MockServer, Status

MODELS = ("phi-3", "phi-3-dpo")


@pytest.fixture(scope="module")
def recorded(shared):
    return {file.stem: read_lines(file) for file in (shared / "data" / "mt_bench_judged").iterdir()}


@pytest.fixture(scope="module")
def both_models(shared, recorded, tiny_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("mt_bench") / "out"
    results = sweep(tiny_folder, out, f"prompts.path={shared}/data/mt_bench.jsonl", "sampling.temperature=0,1")
    for run, model in zip(results.runs, MODELS, strict=True):
        answers = {str(row["question_id"]): row["choices"][0]["turns"] for row in recorded[model]}
        set_answers(run, lambda name, turn, answers=answers: answers[name][turn])
    return out


@pytest.fixture
def phi(both_models, tmp_path):
    """Saved runs with the answers of phi-3, at temperature 0, and of phi-3-dpo."""
    return harness.load(shutil.copytree(both_models, tmp_path / "phi"))


@pytest.fixture
def downloads(shared, monkeypatch):
    """Stands in for the download, with the copies whose hashes are the pinned ones."""
    files = [shared / "data" / name for name in ("judge_prompts.jsonl", "mt_bench_reference_gpt-4.jsonl")]
    by_hash = {hashlib.sha256(file.read_bytes()).hexdigest(): file for file in files}
    monkeypatch.setattr(fastchat_files, "download", lambda url, sha256, advice: by_hash[sha256])
    return {row["name"]: row for row in read_lines(files[0])}


def replaying(judgments):
    return MockServer(lambda request: judgments.get(request.prompt, Status(400, "This prompt was not recorded")))


def whole(results):
    return results.judge[results.judge["by"] == "all"].to_dict("records")


def test_the_single_judgments_are_asked_byte_for_byte_and_give_the_recorded_mean(phi, recorded, downloads, tmp_path):
    rows = recorded["gpt-4_single"]
    with replaying({row["user_prompt"]: row["judgment"] for row in rows}) as server:
        results = harness.judge(phi.runs[1].path, name="gpt-4", url=server.url, out=tmp_path / "tables")

    sent = [[message["content"] for message in request.body["messages"]] for request in server.requests]
    assert sorted(sent) == sorted([downloads[row["judge"][1]]["system_prompt"], row["user_prompt"]] for row in rows)
    assert len(sent) == 160
    assert {(one.body["model"], one.body["temperature"], one.body["max_tokens"]) for one in server.requests} == {
        ("gpt-4", 0, 2048)
    }
    scores = results.turns.set_index(["prompt_id", "turn"])["judge_gpt_4"].to_dict()
    assert scores == {(str(row["question_id"]), row["turn"] - 1): row["score"] for row in rows}
    (total,) = whole(results)
    assert (round(total["mean"], 2), total["judged"], total["failed"]) == (8.20, 160, 0)
    assert not any("judge_gpt_4" in caveat for caveat in results.caveats)
    for end in ("", "_low", "_high"):
        assert results.summary[f"judge_gpt_4{end}"].item() == pytest.approx(total[f"mean{end}"])
    by_turn = [sum(row["score"] for row in rows if row["turn"] == turn) / 80 for turn in (1, 2)]
    assert list(results.judge.query("by == 'turn'")["mean"]) == pytest.approx(by_turn)
    math = [row["score"] for row in rows if 111 <= row["question_id"] <= 120]
    assert results.judge.query("category == 'math'")["mean"].item() == pytest.approx(sum(math) / 20)


def test_the_pairs_are_asked_byte_for_byte_and_give_the_recorded_totals(phi, recorded, downloads):
    games = [(row, game) for row in recorded["gpt-4_pair"] for game in ("g1", "g2")]
    with replaying({row[f"{game}_user_prompt"]: row[f"{game}_judgment"] for row, game in games}) as server:
        baseline = {"sampling.temperature": 1}
        results = harness.judge(phi.path, name="gpt-4", url=server.url, mode="pairwise", baseline=baseline)

    sent = Counter(tuple(message["content"] for message in request.body["messages"]) for request in server.requests)
    wanted = [(downloads[row["judge"][1]]["system_prompt"], row[f"{game}_user_prompt"]) for row, game in games]
    assert [sent[prompt] for prompt in wanted] == [1] * 150
    (total,) = whole(results)
    assert (total["wins"], total["losses"], total["ties"], total["swap_changed"]) == (18, 20, 8 + 27, 27)
    assert total["mean"] == pytest.approx((18 + 35 / 2) / 73)
    assert list(results.summary["win_rate_gpt_4"]) == pytest.approx([total["mean"], 0.5])
    # Only 75 of the 160 pairs were recorded.
    assert total["failed"] == 2 + 85
    assert "leaves out 2 of 160 pairs, for which the judge's reply held no verdict" in " ".join(results.caveats)


def test_the_second_turn_s_pairs_are_those_that_fastchat_writes(phi, recorded, downloads, shared, monkeypatch):
    """None was recorded, so FastChat's own function writes them."""
    monkeypatch.setitem(sys.modules, "anthropic", object())
    fastchat = importlib.import_module("fastchat.llm_judge.common")
    monkeypatch.setattr(fastchat, "chat_completion_openai", lambda *arguments, **settings: "[[C]]")
    references = {row["question_id"]: row for row in read_lines(shared / "data" / "mt_bench_reference_gpt-4.jsonl")}
    answers = [{row["question_id"]: row for row in recorded[model]} for model in MODELS]
    wanted = set()
    for question in read_lines(shared / "data" / "mt_bench.jsonl"):
        reference = references.get(question["question_id"])
        prompt = downloads["pair-math-v1-multi-turn" if reference else "pair-v2-multi-turn"]
        sides = [by_id[question["question_id"]] for by_id in answers]
        for order in (sides, sides[::-1]):
            _, text, _ = fastchat.run_judge_pair(question, *order, fastchat.Judge("gpt-4", prompt), reference, True)
            wanted.add((prompt["system_prompt"], text))

    with MockServer(lambda request: "[[C]]") as server:
        harness.judge(phi.path, name="gpt-4", url=server.url, mode="pairwise", baseline={"sampling.temperature": 0})
    sent = {tuple(message["content"] for message in request.body["messages"]) for request in server.requests}
    assert len(wanted) == 160
    assert wanted <= sent


def test_fastchat_s_own_files_give_the_same_totals(phi, recorded, cli, tmp_path):
    ids = {model: f"{model}-{run.run_id}" for model, run in zip(MODELS, phi.runs, strict=True)}
    single = [row | {"model": ids[row["model"]]} for row in recorded["gpt-4_single"]]
    pairs = [row | {side: ids[row[side]] for side in ("model_1", "model_2")} for row in recorded["gpt-4_pair"]]
    files = [write_lines(tmp_path / "single.jsonl", single), write_lines(tmp_path / "pair.jsonl", pairs)]
    status, printed, _ = cli("report", phi.path, "--scores", files[0], "--scores", files[1])
    assert status == 0
    assert all(figure in printed for figure in ("8.20", "48.6%", "51.4%", "27 of 73"))

    results = harness.load(phi.path)
    totals = [row for row in whole(results) if row["metric"] == "win_rate_gpt_4"]
    counts = [[row[name] for name in ("wins", "losses", "ties", "swap_changed", "failed")] for row in totals]
    assert counts == [[18, 20, 35, 27, 2], [20, 18, 35, 27, 2]]
    lengths = [{row["question_id"]: len(row["choices"][0]["turns"][0]) for row in recorded[model]} for model in MODELS]
    counted = [row["question_id"] for row in pairs if "error" not in (row["g1_winner"], row["g2_winner"])]
    assert totals[0]["length_delta"] == pytest.approx(sum(lengths[0][one] - lengths[1][one] for one in counted) / 73)
    shown_first = results.verdicts.query("metric == 'win_rate_gpt_4' and prompt_id == '81' and shown_as == 'A'")
    assert list(shown_first["explanation"]) == [pairs[0]["g1_judgment"], pairs[0]["g2_judgment"]]


def test_gpt_4_s_references_go_only_with_their_own_questions(shared, downloads, tiny_folder, tmp_path, monkeypatch):
    question = next(row for row in read_lines(shared / "data" / "mt_bench.jsonl") if row["question_id"] == 111)
    other = {"question_id": 112, "category": "math", "turns": ["What is 6 times 7?"], "reference": ["forty-two"]}
    unsorted = {"question_id": 113, "turns": ["Name a bird."]}
    of_vicuna = read_lines(shared / "data" / "vicuna_bench.jsonl")[59:71]
    records = [question | {"turns": question["turns"][:1], "reference": None}, other, unsorted, *of_vicuna]
    results = sweep(tiny_folder, tmp_path / "out", f"prompts.path={write_lines(tmp_path / 'mine.jsonl', records)}")
    references = {
        row["question_id"]: row["choices"][0]["turns"][0]
        for row in read_lines(shared / "data" / "mt_bench_reference_gpt-4.jsonl")
    }
    answers = ({"question_id": number, "choices": [{"turns": [f"Solution {number}"]}]} for number in range(61, 71))
    stand_in = write_lines(tmp_path / "vicuna.jsonl", answers)
    copy_of = fastchat_files.download
    monkeypatch.setattr(
        fastchat_files, "download", lambda url, *rest: stand_in if "/vicuna_bench/" in url else copy_of(url, *rest)
    )

    with MockServer(lambda request: "[[5]]") as server:
        harness.judge(results.path, ["runner.batch_size=1"], name="gpt-4", url=server.url)
    first, second, third, *rest = (request.prompt for request in server.requests)
    assert references[111] in first
    assert "forty-two" in second
    assert references[112] not in second
    assert "Reference" not in third
    assert [re.findall(r"Solution (\d+)", prompt) for prompt in rest] == [[], *([str(n)] for n in range(61, 71)), []]
