"""The comparison in the middle of a shared batch, against the separate pass and a count of the tokens fed."""

from collections import Counter

import pytest
import torch
from transformers import PreTrainedTokenizerBase

import harness
from harness.engine.backends import packed
from harness.providers.local import in_batch, teacher_forcing
from harness.store.comparisons import read_predictions
from harness.views.terminal import progress
from tests.driving import tokens_by_turn, write_prompts

pytestmark = pytest.mark.usefixtures("no_table_files", "no_page")

PLACES = ("ferry left the harbour", "train crossed the river", "road climbed the hill")
ANSWERS = ("sampling.max_new_tokens=5", "sampling.min_new_tokens=5")
METHODS = ("cache=keydiff,tova,sink,full", "cache.ratio=0.25,0.5", "cache.schedule=before_question", *ANSWERS)


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(teacher_forcing, "plan_timings", lambda *_: [])


@pytest.fixture
def contexts(tmp_path):
    records = [{"context": f"The {place} at dawn. " * 6, "question": "When?"} for place in PLACES]
    return f"prompts.path={write_prompts(tmp_path / 'contexts.jsonl', *records)}"


@pytest.fixture
def talks(tmp_path):
    talks = [[f"The {place} at dawn. " * length, "Go on."] for place, length in zip(PLACES, (1, 5, 7), strict=True)]
    return f"prompts.path={write_prompts(tmp_path / 'talks.jsonl', *talks)}"


def assert_same_predictions(one, other):
    assert tokens_by_turn(one) == tokens_by_turn(other)
    assert one.comparison["kl"].min() > 0
    for pair, other_pair in zip(one.pairs, other.pairs, strict=True):
        found, expected = read_predictions(pair.run.path), read_predictions(other_pair.run.path)
        assert {key: line.evicted for key, line in found.items()} == {k: v.evicted for k, v in expected.items()}
        assert any(line.floor for line in found.values())
        for key, line in found.items():
            for turn, expected_turn in zip(line.turns, expected[key].turns, strict=True):
                assert vars(turn) == {name: pytest.approx(row, abs=2e-4) for name, row in vars(expected_turn).items()}


@pytest.mark.parametrize(
    ("prompts", "settings"),
    [
        ("contexts", ("cache=full,keydiff,tova,kvzip", "cache.ratio=0.5", "cache.schedule=before_question")),
        ("contexts", ("cache=full,keydiff", "cache.ratio=0.5", "cache.schedule=before_question,after_prompt")),
        ("talks", ("cache=full,h2o,sink", "cache.budget=60", "cache.schedule=while_decoding,after_prompt")),
        ("talks", ("cache=full,keydiff", "cache.budget=60", "cache.schedule=after_prompt", "cache.allocation=heads")),
    ],
)
def test_it_predicts_what_the_separate_pass_does(run, request, monkeypatch, prompts, settings):
    sampled = ("sampling.temperature=1", "seed=0,1", "sampling.stop=[' e']") if "heads" in settings[-1] else ()
    sweep = (request.getfixturevalue(prompts), *settings, *sampled, *ANSWERS)
    separate = harness.compare(run(*sweep).path)
    monkeypatch.setattr(teacher_forcing.TeacherForcingPass, "_carry_out", lambda *_: pytest.fail("a second pass"))
    assert_same_predictions(run(*sweep, "runner.compare=true"), separate)


def test_no_context_is_read_or_compressed_again(run, contexts, fed, monkeypatch):
    compressions, compress = [], packed.compress
    monkeypatch.setattr(packed, "compress", lambda *given: compressions.append(1) or compress(*given))
    results = run(contexts, *METHODS)
    alone = (sum(map(sum, fed)), len(compressions))
    fed.clear(), compressions.clear()
    run(contexts, *METHODS, "runner.compare=true")
    after_context = sum(turn.context_tokens - turn.span.question_start + 4 for turn in results.runs[0].turns)
    # The six runs, their baseline, and its second pass for the floor.
    assert 7 * after_context < sum(map(sum, fed)) - alone[0] < 8 * after_context
    assert len(compressions) == alone[1]


@pytest.mark.parametrize("why", [("cache=full,keydiff", "cache.ratio=0.5"), ("prompts.conversation=continuous",)])
def test_a_run_with_times_of_its_own_or_a_long_conversation_is_compared_afterwards(run, contexts, monkeypatch, why):
    monkeypatch.setattr(in_batch, "teacher_force", lambda *_, **__: pytest.fail("it was compared in its batch"))
    assert run(contexts, *METHODS, *why, "runner.compare=true").comparison["kl"].notna().all()


def test_a_lack_of_memory_leaves_it_for_later_and_spares_the_batch(run, contexts, monkeypatch):
    expected = run(contexts, *METHODS, "runner.compare=true")

    def cramped(*arguments, **named):
        raise torch.OutOfMemoryError("CUDA")

    monkeypatch.setattr(in_batch, "teacher_force", cramped)
    results = run(contexts, *METHODS, "runner.compare=true")
    assert_same_predictions(results, expected)
    assert not any(saved.manifest.notes for saved in results.runs)


def test_a_resumed_sweep_compares_each_conversation_once(run, contexts, tmp_path, stop_after):
    sweep = (contexts, *METHODS, "runner.compare=true", f"out={tmp_path / 'o'}")
    with stop_after(5):
        run(*sweep)
    assert [(pair.run.path / "followed.jsonl").read_text().count("\n") for pair in run(*sweep).pairs] == [3] * 6


@pytest.mark.parametrize(("caches", "turns", "compared"), [(METHODS, 21, 18), (("cache=full,sink", *ANSWERS), 6, 3)])
def test_the_progress_counts_it_from_the_start(cli, contexts, monkeypatch, caches, turns, compared):
    monkeypatch.setattr(progress, "_LOG_EVERY_S", 0)
    lines = cli("-m", contexts, *caches)[2]
    assert f"(0/{turns} turns, 0/{compared} compared)" in lines
    assert f"{compared}/{compared} compared, about " in lines


def test_the_time_left_includes_it(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    observer = progress.TerminalObserver()
    observer.planned(10, 10)
    for now[0], count in ((120, observer.advanced), (160, observer.compared)):
        count(2)
    first, second = capsys.readouterr().err.splitlines()
    assert "2/10 turns, 0/10 compared, about 0:13:00 left" in first  # 8 of 60 s, and 10 at half of that
    assert "2/10 turns, 2/10 compared, about 0:10:40 left" in second  # 8 of 60 s, and 8 of 20 s


def test_it_goes_on_after_the_batch_has_been_halved(run, contexts, monkeypatch):
    forward = packed.PackedBackend.forward

    def cramped(self, feeds):
        if len(feeds) > 9:
            raise torch.OutOfMemoryError("CUDA")
        return forward(self, feeds)

    monkeypatch.setattr(packed.PackedBackend, "forward", cramped)
    monkeypatch.setattr(teacher_forcing.TeacherForcingPass, "_carry_out", lambda *_: pytest.fail("a second pass"))
    results = run(contexts, *METHODS, "runner.compare=true")
    assert (results.comparison["kl"].notna().all(), results.runs[0].manifest.batch_limit) == (True, 9)


def test_a_long_prompt_is_not_encoded_again_for_each_run(run, tmp_path, monkeypatch):
    record = {"context": "understanding " * 150, "question": "When?"}
    sweep = (f"prompts.path={write_prompts(tmp_path / 'long.jsonl', record)}", *METHODS, "runner.on_overflow=continue")
    long, encode = [], PreTrainedTokenizerBase.encode
    monkeypatch.setattr(
        PreTrainedTokenizerBase,
        "encode",
        lambda self, text, **named: long.append(text * (len(text) > 2000)) or encode(self, text, **named),
    )
    run(*sweep)
    assert set(Counter(filter(None, long)).values()) == {1}
