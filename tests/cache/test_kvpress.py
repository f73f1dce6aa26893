"""The methods against kvpress's own runs on SmolLM2, alone and in a ragged batch, on both paths."""

import json
from functools import cache

import pytest

import harness
from harness.cache.retention import shared_retention
from harness.config.compose import Arguments, compose_sweep
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import random_stream
from harness.engine.jobs import Generation, Limit, Prefill
from harness.engine.loaded_model import LoadedModel
from harness.engine.loop import Finished
from harness.engine.models.checkpoint import open_checkpoint
from harness.engine.sampling import Sampler
from harness.records import PromptSpan
from harness.settings import ModelSettings, SamplingSettings
from tests.driving import journal, write_prompts
from tests.models import SMOLLM2
from tests.remembered import remember_products

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def reference(shared):
    """The runs of presses.json are on the same prompt, and come first."""
    found, more = (
        json.loads((shared / "reference" / f"{name}.json").read_text()) for name in ("compression", "presses")
    )
    presses = [run for run in more["runs"] if "cache=kvpress" in (run["settings"] or ())]
    assert len(presses) == 4
    return found | {"runs": presses + found["runs"]}


@cache
def loaded(kernels):
    checkpoint = open_checkpoint(ModelSettings(name=SMOLLM2, device="cpu", kernels=kernels))
    return LoadedModel(checkpoint), checkpoint.tokenizer


def strategy_of(run, reference):
    values = {"cache.instruction": reference["kvzip_instruction"]} if "cache=kvzip" in run["settings"] else {}
    if "cache=kvpress" in run["settings"]:  # as planning would settle it
        values["cache.schedule"] = "before_question"
    return compose_sweep(Arguments(run["settings"], values=values)).cells[0].cache


def job_for(kernels, strategy, context, question):
    model, tokenizer = loaded(kernels)
    store = model.backend(strategy).new_cache(strategy.retention())
    ids = context + question
    tail = tuple(tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n"))
    store.prompts = [PromptSpan(0, len(ids), len(context), head_tokens=24, tail_ids=tail)]
    sampler = Sampler(SamplingSettings(), (), (), random_stream(0, "", 0, 0))
    return Generation(store, ids, sampler, ResponseText(tokenizer, ()), frozenset({2}), Limit(len(ids) + 12, "length"))


def finished(kernels, strategy, jobs):
    engine = loaded(kernels)[0].engine(strategy, 256, metered=False)
    for job in jobs:
        engine.submit(job)
    return {event.job: event for event in engine.events() if isinstance(event, Finished)}


def assert_as_kvpress(ended, run, context_tokens):
    fed_since = ended.job.cache.length - context_tokens
    assert (ended.job.cache.groups[0].held - fed_since).tolist() == run["kept"], run["settings"]
    ids, losses = ended.job.response_ids, [token.nll for token in ended.tokens]
    assert ids == run["response_ids"], run["settings"]
    assert losses == pytest.approx(run["nll"], abs=2e-3), run["settings"]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_each_run_alone(reference, kernels, request, monkeypatch):
    remember_products(monkeypatch)
    # The portable path takes every third run here, and all of them in the batch below.
    step = 1 if kernels == "auto" or request.config.getoption("whole") else 3
    for run in reference["runs"][::-step]:
        strategy = strategy_of(run, reference)
        job = job_for(kernels, strategy, reference["context_ids"], reference["question_ids"])
        assert_as_kvpress(finished(kernels, strategy, [job])[job], run, len(reference["context_ids"]))


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_all_runs_from_one_prefill_in_a_ragged_batch(reference, kernels, monkeypatch):
    remember_products(monkeypatch)
    context, question = reference["context_ids"], reference["question_ids"]
    strategies = [strategy_of(run, reference) for run in reference["runs"]]
    retention = shared_retention([strategy.retention() for strategy in strategies])
    prefill = Prefill(loaded(kernels)[0].backend(strategies[0]).new_cache(retention), context)
    jobs = [job_for(kernels, strategy, context, question) for strategy in strategies]
    for job in jobs:
        job.prefix = prefill
    others = [
        job_for(kernels, strategies[number], context[:length], question)
        for number, length in ((17, 150), (11, 99), (1, 120))
    ]
    ended = finished(kernels, strategies[0], [others[0], *jobs, *others[1:]])
    for job, run in zip(jobs, reference["runs"], strict=True):
        assert_as_kvpress(ended[job], run, len(context))


def test_a_record_is_fed_and_replayed_as_kvpress_does(reference, tmp_path, monkeypatch):
    remember_products(monkeypatch)
    record = {name: reference[name] for name in ("context", "question", "answer_prefix")}
    results = harness.run(
        [
            f"prompts.path={write_prompts(tmp_path / 'one.jsonl', record)}",
            *("model.device=cpu", "cache=kvzip", "cache.ratio=0.5,0.75", "sampling.max_new_tokens=12"),
            *(f"cache.instruction={json.dumps(reference['kvzip_instruction'])}", f"out={tmp_path / 'out'}"),
            "runner.report=false",
        ]
    )
    for number, run in enumerate(reference["runs"][-2:]):
        (turn,) = journal(results, number)
        assert turn["context"] == reference["context_ids"] + reference["question_ids"]
        assert turn["response_ids"] == run["response_ids"]
        assert turn["tokens"]["nll"] == pytest.approx(run["nll"], abs=2e-3)
        assert turn["measures"]["compressed_cache_bytes"] == sum(map(sum, run["kept"])) * 2 * 64 * 4


def test_tova_recalls_beyond_its_budget_by_default(tmp_path):
    given = ["task=recall", "task.distances=[192]", "cache=tova", "cache.budget=128", "model.device=cpu"]
    results = harness.run([*given, f"out={tmp_path}", "runner.report=false"])
    assert results.turns["correct"].sum() >= 6
