"""`experiment=reasoning_cache`, and the benchmarks that it takes."""

import json

import pytest

from tests.config.test_sweep import cells

EXPERIMENT = "experiment=reasoning_cache"
REASONER = "model.name=deepseek-ai/DeepSeek-R1-Distill-Qwen-7B"
TRIAL = ({(48, 16), (64, 24), (96, 32)}, 256, 12)
STUDY = ({(512, 64), (1024, 128), (2048, 256)}, 32768, None)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ((), TRIAL),
        (("prompts=math500",), TRIAL),
        (("model=pythia_160m",), TRIAL),
        (("prompts=math500", REASONER), STUDY),
        (("prompts.path=aime.jsonl", REASONER), STUDY),
    ],
)
def test_other_prompts_with_another_model_get_the_size_of_a_study(keys, expected):
    found = cells(EXPERIMENT, "cache=rkv", *keys)
    sizes = {(cell.cache.budget, cell.cache.interval) for cell in found}
    assert (sizes, found[0].sampling.max_new_tokens, found[0].prompts.limit) == expected


@pytest.mark.usefixtures("no_table_files", "unrendered_charts")
def test_the_caches_evict_in_the_answer_and_hold_equally_many_tokens(run, tmp_path):
    problem = {"problem": "What is 1 + 1?", "answer": "2", "subject": "Algebra", "unique_id": "test/1.json"}
    (tmp_path / "math.jsonl").write_text(json.dumps(problem))
    lengths = ("sampling.min_new_tokens=60", "sampling.max_new_tokens=60", "sampling.samples=1", "prompts.limit=1")
    sizes = ("cache.budget=96", "cache.interval=8")
    turns = run(EXPERIMENT, "prompts=math500", f"prompts.path={tmp_path / 'math.jsonl'}", *lengths, *sizes).turns
    assert list(turns["cache"]) == ["full", "sink", "keydiff", "rkv"]
    assert (turns["prompt_id"][0], turns["prompt"][0].endswith(r"\boxed{}.")) == ("test/1.json", True)
    assert turns["context_tokens"][0] < 96
    full, *evicted = turns["evicted_tokens"]
    assert (full, len(set(evicted)), evicted[0] > 0) == (0, 1, True)
