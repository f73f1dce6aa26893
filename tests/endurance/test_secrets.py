"""No secret reaches a results folder, and no ordinary value is taken for one."""

import html
import json
from urllib.parse import quote

import pytest

import harness
from harness import InputError
from harness.files import secrets
from harness.files.writing import append, write_json, write_pinned, write_text
from tests.server.conftest import prompts_file, served, server, words  # noqa: F401

KEY = "notARealKeyButAsLongAsOne0123"
SHAPED = "sk-" + "aB3" * 14


@pytest.fixture(autouse=True)
def no_key_variables(monkeypatch):
    monkeypatch.setattr(secrets, "_key_variables", set())


def leaking(answer):
    if answer.turn:
        raise ValueError(f"401 for {KEY}")
    return 1


@pytest.mark.parametrize(
    "name", ["OPENAI_API_KEY_2", "HF_TOKEN_READ", "API_KEY2", "GH_PAT", "PGPASSWORD", "hf_token", "API_KEYS"]
)
def test_a_secret_is_known_by_any_word_of_its_name(name, monkeypatch):
    monkeypatch.setenv(name, f"{KEY}\n")
    assert secrets.without_secrets(f"a {KEY} b") == f"a [{name}] b"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, KEY) for name in ("TOKENIZERS_PARALLELISM", "MAX_TOKENS", "GIT_AUTHOR_EMAIL", "MONKEY", "PWD")),
        *((name, "/no/such/folder/file") for name in ("SSH_AUTH_SOCK", "HF_TOKEN_PATH", "KEY_FILE", "SECRETS_DIR")),
        ("SSH_KEY", __file__),
        ("EOS_TOKEN", "<|endoftext|>"),
        ("OPENAI_API_KEY", "EMPTY"),
    ],
)
def test_an_ordinary_value_is_no_secret(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert secrets.without_secrets(value) == value


def test_a_secret_is_blanked_however_it_is_escaped_and_json_stays_whole(tmp_path, monkeypatch):
    awkward = "pa\"ss\\wo'rd/<é>&+=tail"
    monkeypatch.setenv("DB_PASSWORD", awkward)
    monkeypatch.setenv("PIN_KEY", "123456789012")
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{KEY}@127.0.0.1:9")
    spellings = [awkward, repr(awkward)[1:-1], json.dumps(awkward)[1:-1], html.escape(awkward), quote(awkward)]
    made_up = "postgres://user:password@localhost"
    value = {"texts": [*spellings, KEY, made_up], "number": 0.123456789012}
    write_json(tmp_path / "a.json", value)
    append(tmp_path / "a.jsonl", json.dumps(value).encode())
    for name in ("a.json", "a.jsonl"):
        stored = json.loads((tmp_path / name).read_text())
        assert stored == value | {"texts": [*["[DB_PASSWORD]"] * 5, "[HTTPS_PROXY]", made_up]}
    write_text(tmp_path / "a.html", html.escape(json.dumps(awkward)[1:-1]))
    assert (tmp_path / "a.html").read_text() == "[DB_PASSWORD]"


def test_a_copy_that_its_hash_pins_is_refused_and_not_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN_READ", KEY)
    text = json.dumps({"text": KEY})
    for name in ("mine.py", "template.jinja", "prompts.jsonl", "prompts.jsonl.gz"):
        with pytest.raises(InputError, match=f"{name} holds the value of the environment variable HF_TOKEN_READ"):
            write_pinned(tmp_path / name, [text]) if "prompts" in name else write_text(tmp_path / name, text)
    with pytest.raises(InputError, match=r"mine\.py holds an API key on line 2"):
        write_text(tmp_path / "mine.py", f"import os\nkey = '{SHAPED}'\n")
    assert not list(tmp_path.iterdir())
    assert secrets.redacted(f"401 for {SHAPED}") == "401 for [key]"


def test_neither_a_server_s_echo_nor_a_metric_s_error_is_saved_and_the_run_verifies(
    served,  # noqa: F811
    server,  # noqa: F811
    prompts_file,  # noqa: F811
    tmp_path,
    cli,
    monkeypatch,
):
    monkeypatch.setenv("INNOCENT", KEY)
    server.reply = lambda request: f"You sent {request.headers['authorization']}"
    results = served("model.api_key_env=INNOCENT", f"metrics={__name__}.leaking")
    assert set(harness.load(results.path).turns["response"]) == {"You sent Bearer [INNOCENT]"}
    assert "401 for [INNOCENT]" in (results.runs[0].path / "scores.json").read_text()
    assert any("source of the metric leaking is not saved" in caveat for caveat in results.caveats)  # it holds the key
    assert not any(KEY.encode() in file.read_bytes() for file in results.path.rglob("*") if file.is_file())
    assert cli("rerun", results.path, "--verify", "--trust-code", f"out={tmp_path / 'again'}")[0] == 0

    with pytest.raises(InputError, match="The prompt 7 holds the value of the environment variable INNOCENT"):
        served("model.api_key_env=INNOCENT", prompts_file({"id": 7, "prompt": f"Is {KEY} valid?"}))
