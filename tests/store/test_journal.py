"""The journal and the manifest, as types and on disk."""

import contextlib
import json
import math
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import harness
from harness import InputError
from harness.records import Token, TokenColumns
from harness.store.journal import JournalReader
from harness.store.saved_run import read_runs
from tests.driving import edit_journal, manifest, run_folder, tokens_by_turn
from tests.internals import FORMAT_VERSION

QUICK = ("prompts.limit=3", "sampling.max_new_tokens=4", "runner.batch_size=1")
WHOLE = st.integers(0, 2**62)
TOKENS = st.builds(Token, WHOLE, WHOLE, st.none() | st.floats(0, 1e30), st.floats(0, 1e6), WHOLE)


@given(st.lists(TOKENS, max_size=8))
def test_tokens_come_back_from_json_as_they_were(tokens):
    text = json.dumps(TokenColumns.of(tokens).as_lists(), allow_nan=False)
    columns = TokenColumns.from_lists(json.loads(text))
    assert list(map(Token, *columns.as_lists().values())) == tokens
    assert list(map(math.isnan, columns.nll)) == [token.nll is None for token in tokens]


def test_a_run_of_format_1_is_resumed_without_rewriting_its_lines(run):
    whole = run(*QUICK)
    expected, folder = tokens_by_turn(whole), run_folder(whole)

    def as_format_1(turns):
        del turns[2:]
        for turn in turns:
            columns = turn["tokens"]
            turn["tokens"] = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    edit_journal(folder, as_format_1)
    (folder / "manifest.json").write_text(json.dumps(manifest(whole) | {"format_version": 1, "mine": "kept"}))
    before = (folder / "journal.jsonl").read_bytes()
    resumed = harness.resume(whole.path)
    assert tokens_by_turn(resumed) == expected
    assert resumed.tokens["token_id"].tolist() == whole.tokens["token_id"].tolist()
    assert (folder / "journal.jsonl").read_bytes().startswith(before)
    assert (manifest(resumed)["format_version"], manifest(resumed)["mine"]) == (FORMAT_VERSION, "kept")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda turn: turn.pop("response"), "it has no response"),
        (lambda turn: turn.pop("tokens"), "it has no tokens"),
        (lambda turn: turn["measures"].pop("cache_bytes"), "it has no cache_bytes"),
        (lambda turn: turn.update(finish_reason="bored"), "its finish_reason is not valid"),
        (lambda turn: turn.update(added_ids=[1.5]), "its added_ids is not valid"),
        (lambda turn: turn["tokens"]["nll"].pop(), "the columns differ in length"),
        (lambda turn: turn["tokens"].update(step_s=["slow"] * 4), "must be real number"),
    ],
)
def test_a_damaged_line_is_named_with_its_cause(run, change, cause):
    results = run(*QUICK)
    edit_journal(run_folder(results), lambda turns: change(turns[1]))
    with pytest.raises(InputError, match=f"journal.jsonl, line 2 is damaged: {cause}"):
        harness.load(results.path)


def test_a_run_that_was_opened_is_read_again_only_if_it_has_changed(run):
    results = run(*QUICK)
    assert read_runs(results.path, opened=results.runs)[0] is results.runs[0]
    edit_journal(run_folder(results), lambda turns: turns.pop())
    assert len(read_runs(results.path, opened=results.runs)[0].turns) == len(results.turns) - 1


def test_a_manifest_may_hold_a_path_that_is_not_utf_8(run):
    results = run(*QUICK)
    odd = {"error": "/caf\udce9", "settings": manifest(results)["settings"] | {"prompts.path": "/caf\udce9/p.csv"}}
    (run_folder(results) / "manifest.json").write_text(json.dumps(manifest(results) | odd))
    assert harness.load(results.path).runs[0].manifest.error == "/caf\udce9"


def test_a_line_that_is_being_written_is_read_once_it_is_whole(run):
    path = run("prompts.limit=1", "sampling.max_new_tokens=1").runs[0].path
    first, second = (path / "journal.jsonl").read_bytes().splitlines(keepends=True)

    def growing(*_):
        return contextlib.nullcontext(mock.MagicMock(__iter__=lambda _: iter(pieces)))

    reader, pieces = JournalReader(path), [first, second[:20], second[20:]]
    with mock.patch.object(type(path), "open", growing):
        assert [turn.turn for turn in reader.new_turns()] == [0]
    assert [turn.turn for turn in reader.new_turns()] == [1]
