"""Periodic compression, a threshold and the example plug-ins, against kvpress's and R-KV's own runs on SmolLM2."""

import json
from pathlib import Path

import pytest

import harness
from harness.config.compose import Arguments, compose_sweep
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation, Limit
from harness.engine.sampling import Sampler
from harness.records import PromptSpan
from harness.settings import SamplingSettings
from tests.cache.test_kvpress import assert_as_kvpress, finished, job_for, loaded
from tests.driving import journal, write_prompts
from tests.remembered import remember_products

pytestmark = pytest.mark.pretrained

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = {"ChunkKV on KeyDiff": "examples.chunkkv.ChunkKV", "Merging on KeyDiff": "examples.merging.Merging"}


def read(shared, name):
    return json.loads((shared / "reference" / f"{name}.json").read_text())


def strategy_of(settings):
    return compose_sweep(Arguments(settings)).cells[0].cache


def answer(strategy, ids, tokens):
    model, tokenizer = loaded("torch")
    store = model.backend(strategy).new_cache(strategy.retention())
    store.prompts = [PromptSpan(0, len(ids))]
    sampler = Sampler(SamplingSettings(min_new_tokens=tokens), {2}, ids, random_stream(0, "", 0, 0))
    return Generation(store, ids, sampler, ResponseText(tokenizer, ()), frozenset(), Limit(len(ids) + tokens, "length"))


def test_each_decoding_run_alone_from_the_command_line(shared, tmp_path):
    reference = read(shared, "decoding")
    tokens = reference["new_tokens"]
    common = [f"prompts.path={write_prompts(tmp_path / 'one.jsonl', [reference['prompt']])}", "model.device=cpu"]
    common += [f"sampling.max_new_tokens={tokens}", f"sampling.min_new_tokens={tokens}", "runner.report=false"]
    for number, run in enumerate(reference["runs"]):
        (turn,) = journal(harness.run([*common, *run["settings"], f"out={tmp_path / str(number)}"]))
        assert turn["context"] == reference["prompt_ids"]
        assert turn["response_ids"] == run["response_ids"], run["settings"]
        assert turn["tokens"]["nll"] == pytest.approx(run["nll"], abs=2e-3), run["settings"]
        assert len(turn["context"]) + tokens - 1 - turn["measures"]["evicted_tokens"] == run["held_at_end"]


def test_the_decoding_runs_in_a_batch_whose_rows_compress_at_different_steps(shared):
    reference = read(shared, "decoding")
    ids, tokens = reference["prompt_ids"], reference["new_tokens"]
    strategies = [strategy_of(run["settings"]) for run in reference["runs"]]
    jobs = [answer(strategy, ids, tokens) for strategy in strategies]
    other = answer(strategy_of(["cache=rkv", "cache.budget=20", "cache.interval=7"]), ids[:29], 60)
    ended = finished("torch", strategies[0], [other, *jobs])
    for job, run in zip(jobs, reference["runs"], strict=True):
        assert job.response_ids == run["response_ids"], run["settings"]
        assert [token.nll for token in ended[job].tokens] == pytest.approx(run["nll"], abs=2e-3), run["settings"]


def test_the_threshold_and_the_examples_alone_and_in_a_batch(shared, monkeypatch):
    remember_products(monkeypatch)
    monkeypatch.chdir(ROOT)
    context, question = (read(shared, "compression")[name] for name in ("context_ids", "question_ids"))
    runs = [run for run in read(shared, "presses")["runs"] if "cache=kvpress" not in (run["settings"] or ())]
    assert len(runs) == 3
    settings = [run["settings"] or [f"cache._target_={EXAMPLES[run['name']]}", "cache.ratio=0.5"] for run in runs]
    strategies = [strategy_of([*given, "cache.schedule=before_question"]) for given in settings]
    for strategy, run in zip(strategies, runs, strict=True):
        job = job_for("auto", strategy, context, question)
        assert_as_kvpress(finished("auto", strategy, [job])[job], run, len(context))

    jobs = [job_for("auto", strategy, context, question) for strategy in strategies]
    ended = finished("auto", strategies[0], [job_for("auto", strategies[2], context[:99], question), *jobs])
    for job, run in zip(jobs, runs, strict=True):
        assert_as_kvpress(ended[job], run, len(context))


@pytest.mark.parametrize("target", EXAMPLES.values())
def test_each_example_is_under_forty_lines(target):
    assert len((ROOT / "examples" / f"{target.split('.')[1]}.py").read_text().splitlines()) < 40
