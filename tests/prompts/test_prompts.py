import functools
import hashlib
import http.server
import json
import threading

import pooch
import pytest

from harness import InputError
from tests.config.test_sweep import only
from tests.internals import Message, Prompt
from tests.prompts.files import read, select

LINES = (
    '{"question_id": "007", "category": "a", "turns": [" Grüße\u2028", "b"], "level": 2}\n'
    '{"question_id": 8, "turns": ["c"]}\n'
)
PROMPTS = (
    Prompt("007", (Message(" Grüße\u2028"), Message("b")), "a", {"level": 2}),
    Prompt("8", (Message("c"),), numeric_id=True),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n"])
def test_however_a_file_was_saved_it_gives_the_same_prompts(tmp_path, encoding, newline):
    assert read(tmp_path / "p.jsonl", LINES.replace("\n", newline).encode(encoding)) == PROMPTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"turns": ["a"]', "not JSON"),
        ('["a"]', "one object"),
        ('{"prompt": "a"}', "no turns"),
        ('{"turns": "a"}', "must be a list"),
        ('{"turns": ["a", " "]}', "turn 2 is empty"),
        ('{"turns": [1]}', "turn 1 is not text"),
        ('{"turns": ["a"], "turns": ["b"]}', "appears twice"),
        ('{"turns": ["\\ud83d"]}', "half of a character"),
        ('{"question_id": "8", "turns": ["a"]}', "id 8 is also on line 2"),
        ('{"question_id": 1.5, "turns": ["a"]}', "text or a whole number"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, message):
    with pytest.raises(InputError, match=f"p.jsonl, line 3: .*{message}"):
        read(tmp_path / "p.jsonl", LINES + line)


def test_unreadable_files_are_explained(tmp_path):
    for data, message in (
        (b"\n", "no prompts"),
        (b"a\n\xcf\xf0\xe8\xe2", "line 2: this is not UTF-8"),
        (b"a\0", "NUL"),
    ):
        with pytest.raises(InputError, match=message):
            read(tmp_path / "p.jsonl", data)
    with pytest.raises(InputError, match=r"Did you mean .*p\.jsonl"):
        select(path=str(tmp_path / "p.json"))


def test_a_text_to_score_is_one_prompt(tmp_path):
    assert read(tmp_path / "book.txt", b"\xef\xbb\xbfOne\r\n\r\ntwo ", True) == (
        Prompt("book", (Message("One\n\ntwo "),)),
    )


def test_the_starter_set_and_its_filters():
    prompts = select(name="starter")
    assert len(prompts) == 24
    assert len({prompt.category for prompt in prompts}) >= 6
    assert sum(len(prompt.turns) > 1 for prompt in prompts) >= 8
    assert [prompt.id for prompt in select(name="starter", categories=["math"], limit=2)] == ["bakery", "cyclist"]
    with pytest.raises(InputError, match="Did you mean math"):
        select(name="starter", categories=["maths"])


@pytest.mark.parametrize(("name", "turns"), [("mt_bench", 160), ("vicuna_bench", 80)])
def test_the_public_sets_are_read_whole_and_match_their_presets(shared, name, turns):
    path = shared / "data" / f"{name}.jsonl"
    read_turns = [message.text for prompt in select(path=str(path)) for message in prompt.turns]
    assert read_turns == [turn for line in path.read_text().splitlines() for turn in json.loads(line)["turns"]]
    assert len(read_turns) == turns
    assert only(f"prompts={name}").prompts.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and its address on loopback."""
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    folder = tmp_path / "site"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_named_set_is_downloaded_once_and_only_if_its_hash_is_right(served, tmp_path):
    folder, address = served
    named = {"name": "set", "url": f"{address}/set.jsonl", "sha256": hashlib.sha256(LINES.encode()).hexdigest()}
    with pytest.raises(InputError, match=r"could not be downloaded \(HTTP 404\)"):
        select(**named)
    (folder / "set.jsonl").write_text("<html>Please sign in</html>")
    with pytest.raises(InputError, match=r"prompts\.path=FILE"):
        select(**named)
    (folder / "set.jsonl").write_text(LINES.partition("\n")[0])
    with pytest.raises(InputError, match=r"(?s)another hash.*save it as .*cache"):
        select(**named)
    assert not list((tmp_path / "cache").iterdir())

    (folder / "set.jsonl").write_bytes(LINES.encode())
    assert select(**named) == PROMPTS
    (folder / "set.jsonl").unlink()
    assert select(**named) == PROMPTS


def test_long_text_downloads_its_book_unless_a_text_is_given(served, run, tmp_path):
    folder, address = served
    (folder / "book.txt").write_bytes(b"The ferry left\r\nthe harbour at dawn.")
    book = [
        f"prompts.url={address}/book.txt",
        f"prompts.sha256='{hashlib.sha256((folder / 'book.txt').read_bytes()).hexdigest()}'",
    ]
    turns = run("experiment=long_text", *book).turns
    assert (
        turns[["prompt_id", "prompt"]].to_numpy().tolist()
        == [["news_from_nowhere", "The ferry left\nthe harbour at dawn."]] * 3
    )
    (tmp_path / "mine.txt").write_text("My own text.")
    assert set(run("experiment=long_text", f"prompts.path={tmp_path / 'mine.txt'}").turns["prompt"]) == {"My own text."}
    with pytest.raises(InputError, match="Use task=score"):
        run("prompts=book", *book)


@pytest.mark.parametrize(
    ("name", "prompts", "turns", "references"),
    [
        ("mt_bench.jsonl", 80, 160, 70),
        ("vicuna_bench.jsonl", 80, 80, 0),
        ("gsm8k_test_200.jsonl", 200, 200, 200),
        ("HumanEval.jsonl.gz", 164, 164, 164),
        ("alpaca_identity.json", 91, 91, 91),
        ("sharegpt_dummy_conversation.json", 500, 1000, 1000),
        ("awesome_prompts_150.csv", 150, 150, 0),
    ],
)
def test_each_public_set_needs_only_its_path(shared, name, prompts, turns, references):
    found = select(path=str(shared / "data" / name))
    assert (len(found), sum(len(prompt.turns) for prompt in found)) == (prompts, turns)
    assert sum(bool(answers) for prompt in found for answers in prompt.references) == references


def test_a_sample_is_seeded_nested_and_in_the_file_s_order():
    every = [prompt.id for prompt in select(name="starter")]
    few, more, other = (
        [prompt.id for prompt in select(name="starter", sample=count, sample_seed=seed)]
        for count, seed in ((5, 0), (9, 0), (5, 1))
    )
    assert len(few) == 5
    assert set(few) < set(more)
    assert few not in (other, every[:5])
    assert more == sorted(more, key=every.index)
    assert {prompt.category for prompt in select(name="starter", sample=2, categories=["math"])} == {"math"}


def test_the_reading_set_ships_with_a_question_after_each_passage():
    prompts = select(name="reading")
    assert (len(prompts), all("? Answer" in prompt.turns[0].text for prompt in prompts)) == (24, True)
