"""`runner.batch_size=auto` keeps the pools within the memory that it may use."""

import json
import random

import pytest

import harness
from harness.providers.local import group_runner, lengths, memory
from harness.providers.local.cache_sizes import Load
from harness.records import Message
from tests.conftest import UNADORNED
from tests.driving import edit_journal, journal, run_folder
from tests.models import byte_tokenizer, save, tiny_model
from tests.pool_watch import PoolWatch

pytestmark = pytest.mark.usefixtures("no_table_files")

TOKEN_BYTES = 4 * 2 * 256 * 4
WORDS = ["the", "ferry", "left", "harbour", "at", "dawn", "7f3a9c", "islands"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Wide keys and values, so that the caches outweigh all else, as a real model's do."""
    sizes = {"head_dim": 256, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 4}
    return save(tmp_path_factory.mktemp("wide"), tiny_model(**sizes, max_position_embeddings=2048))


def write_study(path, rng, prompts, turns=1):
    """Contexts of about 250 tokens, of which some have several questions."""
    records = []
    while len(records) < prompts:
        context = " ".join(rng.choices(WORDS, k=rng.randint(60, 80)))
        for _ in range(rng.choice([1, 1, 1, 1, 2])):
            asked = [{"input": " ".join(rng.choices(WORDS, k=4)), "answer": "a"} for _ in range(turns)]
            questions = {"multi_turns": asked} if turns > 1 else {"question": asked[0]["input"]}
            records.append({"context": context, **questions})
    path.write_text("".join(json.dumps(record) + "\n" for record in records[:prompts]))
    return path


def watched(model, out, usable, *overrides):
    """The results, and the pools' peak as a share of the memory that `auto` may use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "free_bytes", lambda device: 2 * usable)
        patch.setattr(group_runner, "warm_up", lambda *_: None)
        patch.setattr(Load, "working_bytes", lambda *_, **__: 0)  # no pool holds these, so they would hide an error
        watch = PoolWatch(patch)
        fixed = ["model.device=cpu", "model.kernels=torch", "runner.chunk_size=128", "sampling.max_new_tokens=2"]
        results = harness.run([f"model.name={model}", f"out={out}", *UNADORNED, *fixed, *overrides])
    assert (results.summary["status"] == "done").all()
    return results, watch.peak / usable


@pytest.mark.parametrize(
    ("caches", "prompts", "turns", "tokens"),
    [
        ("cache=full", 7, 1, 2400),
        ("cache=sink cache.budget=48 sampling.samples=3", 4, 1, 800),
        ("cache=snapkv cache.budget=80 cache.schedule=after_prompt", 7, 1, 2400),
        # All but h2o copy the prefill, into a pool without statistics.
        ("cache=h2o,knorm,keydiff,tova,random cache.schedule=before_question cache.ratio=0.95", 4, 1, 3600),
        ("cache=knorm cache.ratio=0.8,0.9 cache.schedule=after_prompt template.history=render", 3, 2, 2800),
    ],
)
def test_the_pools_stay_within_the_usable_memory(wide, tmp_path, caches, prompts, turns, tokens):
    path = write_study(tmp_path / "p.jsonl", random.Random(caches), prompts, turns)
    results, used = watched(wide, tmp_path / "out", tokens * TOKEN_BYTES, f"prompts.path={path}", *caches.split())
    assert 1 < results.runs[0].manifest.batch_limit < len(results.turns) / turns
    assert 0.3 < used <= 1


def test_a_resume_that_leaves_each_row_a_prefill_of_its_own_takes_fewer_rows(wide, tmp_path):
    path = write_study(tmp_path / "p.jsonl", random.Random(0), prompts=5)
    shared = ("cache=knorm,keydiff", "cache.schedule=before_question", "cache.ratio=0.8,0.9")
    sweep = (wide, tmp_path / "out", 2000 * TOKEN_BYTES, f"prompts.path={path}", *shared)
    results, _ = watched(*sweep)
    for run in range(4):
        edit_journal(run_folder(results, run), lambda turns, run=run: drop_every_fourth(turns, run))
    resumed, used = watched(*sweep)
    again = [turn for run in range(4) for turn in journal(resumed, run) if turn["conversation"] % 4 == run]
    assert max(turn["measures"]["batch_size"] for turn in again) < results.turns["batch_size"].max() == len(again)
    assert used <= 1


def drop_every_fourth(turns, first):
    turns[:] = [turn for turn in turns if turn["conversation"] % 4 != first]


@pytest.mark.parametrize("template", ["auto", "twice"])
def test_a_conversation_is_never_longer_than_its_estimate_nor_much_shorter(run, tmp_path, monkeypatch, template):
    (tmp_path / "twice.jinja").write_text("{% for m in messages %}{{ m.content }}\nAgain: {{ m.content }}{% endfor %}")
    chosen = ["template=jinja", f"template.path={tmp_path}/twice.jinja"] if template == "twice" else []
    path = write_study(tmp_path / "p.jsonl", random.Random(0), prompts=1, turns=1 if template == "twice" else 3)
    rows = []
    monkeypatch.setattr(memory, "Batch", lambda runs, batch=memory.Batch: rows.extend(runs) or batch(runs))
    sampling = ("sampling.max_new_tokens=2", "sampling.min_new_tokens=2", "runner.on_overflow=continue")
    turns = run(*chosen, "model.kernels=torch", f"prompts.path={path}", *sampling).turns
    (estimates,) = rows[0].driver.extents
    for estimate, real in zip(estimates, turns["context_tokens"] + 2, strict=True):
        assert real <= estimate.length < 1.15 * real


def test_long_texts_are_sampled_once_for_all_runs_and_the_densest_is_not_missed(monkeypatch):
    """As in RULER, the prompt with the most tokens has the fewest characters."""
    rng, tokenizer = random.Random(0), byte_tokenizer()
    texts = [" ".join(rng.choices(["the", "and", "that"], k=6000)) for _ in range(20)]
    texts.append("Find the key. " * 100 + rng.randbytes(6000).hex())
    real = [len(ids) for ids in tokenizer(texts, verbose=False)["input_ids"]]
    assert (real.index(max(real)), min(texts, key=len)) == (20, texts[20])

    read = []
    monkeypatch.setattr(lengths, "_CHARACTERS", 0)
    monkeypatch.setattr(
        lengths, "_sampled", lambda *given, real=lengths._sampled: read.append(real(*given)) or read[-1]
    )
    for _ in range(2):
        counted = lengths.message_tokens(tokenizer, [Message(text) for text in texts])
    assert all(tokens <= counted[Message(text)].rest < 1.3 * tokens for text, tokens in zip(texts, real, strict=True))
    assert 0 < sum(map(len, read)) < sum(map(len, texts)) / 20
