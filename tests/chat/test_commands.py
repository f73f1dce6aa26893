import io
import json
import os
import re
import subprocess
import sys

import pexpect
import pytest

from harness.cli import main
from tests.internals import PackedBackend
from tests.test_cli import RUN


@pytest.fixture
def chat(cli, monkeypatch):
    def chat(lines, *arguments):
        data = b"".join((line if isinstance(line, bytes) else line.encode()) + b"\n" for line in lines)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))
        return cli("chat", "sampling.max_new_tokens=12", "model.device=cpu", *arguments)

    return chat


def replies(output):
    *answers, rest = output.split("[DONE]\n")
    assert not rest
    return [[json.loads(line) for line in answer.splitlines()] for answer in answers]


def text_of(reply):
    return "".join(line["text"] for line in reply)


def test_json_holds_one_conversation_with_per_call_settings(chat, tiny_chat):
    second = {"message": "More", "temperature": 0.9, "seed": 2, "input": "A text.", "system": "Be brief."}
    status, output, _ = chat(["Héllo 😀\r", json.dumps(second), '{"message": "42", "reset": true}'], "--json")
    session = tiny_chat.session()
    expected = [session.chat("Héllo 😀")[0], session.chat(second.pop("message"), **second)[0]]
    expected.append(tiny_chat.chat("42", system="Be brief.")[0])
    assert (status, [text_of(reply) for reply in replies(output)]) == (0, expected)
    assert len(replies(output)[0]) > 1


def test_a_bad_request_gets_one_error_and_changes_nothing(chat, tiny_chat):
    bad = {
        "": "no message",
        "{oops": "not JSON",
        '{"message": 1}': "no message",
        '{"message": "Hi", "temprature": 1, "reset": true}': "Did you mean temperature",
        '{"message": "Hi", "query": "Hi"}': "no setting query",
        '{"message": "Hi", "top_p": NaN}': "top_p",
        '{"message": "Hi", "seed": ' + "9" * 5000 + "}": "digits",
        json.dumps({"message": "x " * 2000, "reset": True}): "no room",
        '{"message": "Hi", "history": []}': "keeps its own",
        '{"reset": 1}': "true or false",
        b"caf\xe9": "not UTF-8",
    }
    status, output, _ = chat(["Hello", *bad, "More"], "--json")
    _, *errors, last = replies(output)
    for (error,), message in zip(errors, bad.values(), strict=True):
        assert message in error["error"]
    session = tiny_chat.session()
    assert (status, text_of(last)) == (0, [session.chat(query)[0] for query in ("Hello", "More")][1])


def test_json_reports_a_failure_of_the_model_and_goes_on(chat, monkeypatch):
    forward = PackedBackend.forward
    monkeypatch.setattr(
        PackedBackend, "forward", lambda self, feeds: 1 / 0 if feeds[0].stop > 100 else forward(self, feeds)
    )
    failed, next_one = replies(chat(["long " * 100, "Hello"], "--json")[1])
    assert (failed, bool(text_of(next_one))) == ([{"error": "ZeroDivisionError: division by zero"}], True)


def test_json_is_flushed_piece_by_piece(chat, monkeypatch, steps):
    steps_at_flush = []
    monkeypatch.setattr(type(sys.stdout), "flush", lambda self: steps_at_flush.append(len(steps)), raising=False)
    (reply,) = replies(chat(["Hello"], "--json")[1])
    assert len(set(steps_at_flush)) >= len(reply) > 3


def test_a_saved_conversation_runs_again_as_a_prompt_file(chat, run, tmp_path):
    path = tmp_path / "my talk.jsonl"
    settings = ["sampling.temperature=0.9", "cache=sink", "cache.budget=16"]
    lines = ["Forget me", "/reset", f"/set {' '.join(settings)}", "/system Be brief, please.", "Héllo", f"/save {path}"]
    status, _, notes = chat([*lines, "//etc is a folder", f"/save {path}", "/exit", "Never read"])
    saved = json.loads(path.read_text())
    turns = run(
        f"prompts.path={path}", *settings, "sampling.max_new_tokens=12", "template.system='Be brief, please.'"
    ).turns
    assert (status, turns["prompt"].tolist()) == (0, ["Héllo", "/etc is a folder"])
    assert [text.rstrip("\ufffd") for text in turns["response"]] == [
        text.rstrip("\ufffd") for text in saved["responses"]
    ]
    assert notes.count("tok/s") == 3
    assert notes.count("cache 16/16,") == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/rest", "Did you mean /reset?"),
        ("/reset now", "takes nothing"),
        ("/set", "needs KEY=VALUE"),
        ("/set min_p=0.1", "Did you mean sampling.min_p?"),
        ("/set device=cpu", "model.device does not apply to a chat that has begun"),
        ("/set message=Hi", "its messages come from you"),
        ("/set model=distilgpt2", "start chat again"),
        ("/save {folder}/absent/talk.jsonl", "cannot be written"),
        ("/save ~nobody_here/talk.jsonl", "cannot be written"),
        ("/save {folder}/precious", "exists already"),
    ],
)
def test_a_bad_command_from_a_pipe_ends_the_chat(chat, tmp_path, line, message):
    (tmp_path / "precious").write_text("mine")
    status, _, notes = chat(["Hello", line.format(folder=tmp_path), "More"])
    assert (status, message in notes, notes.count("tok/s")) == (2, True, 1)
    assert (tmp_path / "precious").read_text() == "mine"


def test_set_takes_other_tools_names(chat):
    theirs = "/set max_new_tokens=3 do_sample=true top_k=5 sink_cache=true window_length=16 system_prompt=Hush"
    ours = "/set sampling.max_new_tokens=3 sampling.temperature=1 sampling.top_k=5 cache=sink cache.budget=16"
    status, output, notes = chat([theirs, "Hello"])
    assert (status, output) == chat([f"{ours} template.system=Hush", "Hello"])[:2]
    assert (status, "3 tokens (limit)" in notes, "cache 16/16," in notes) == (0, True, True)


def test_verbose_prints_each_prompt_as_the_model_sees_it(chat, cli):
    _, output, notes = chat(["Hello", "More"], "--verbose", "--json")
    assert "<s><|start|>user\nHello<|end|>\n<|start|>assistant\n" in notes
    assert "earlier tokens:\n<|end|>\n<|start|>user\nMore<|end|>" in notes
    assert len(replies(output)) == 2
    assert "<s><|start|>user\nHi<|end|>" in cli("--verbose", "prompts.message=Hi", "sampling.max_new_tokens=1")[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["chta"], "Did you mean chat?"),
        (["--json"], "goes with chat"),
        (["chat", "--dry-run"], "goes with runs, rerun, resume or judge, and not with chat"),
        (["chat", "prompts.limit=2"], "does not apply to chat"),
        (["templates", "vicunna"], "Did you mean vicuna?"),
        (["templates", "vicuna", "cache=sink"], "does not apply to templates"),
        (["templates", "vicuna", "template=raw"], "Keep one"),
    ],
)
def test_arguments_that_cannot_apply_are_refused(capsys, words, message):
    assert (main(words), message in capsys.readouterr().err) == (2, True)


def test_templates_are_listed_without_torch():
    program = "import sys; from harness.cli import main; sys.exit(main(['templates']) or 'torch' in sys.modules)"
    listed = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert {"vicuna", "tokenizer", "llama-2"} <= set(listed.split())


def test_templates_show_whitespace_and_special_tokens(cli, tmp_path):
    (tmp_path / "own.jinja").write_text("{% for m in messages %}\t{{ m.content }}  {{ eos_token }}{% endfor %}")
    status, output, _ = cli("templates", "tokenizer", "user_assistant", "fastchat:alpaca", tmp_path / "own.jinja")
    assert status == 0
    assert "⟦<s>⟧⟦<|start|>⟧user↵\nWhat is the capital of Peru?⟦<|end|>⟧↵\n" in output
    assert "ASSISTANT: Lima.·↵\n↵\nUSER: And of Chile?↵\nASSISTANT:\nStops at: ⟦</s>⟧  ↵USER:" in output
    assert "### Response: Lima.⟦</s>⟧" in output
    assert "→Lima.··⟦</s>⟧" in output


def test_a_template_that_fails_spares_the_others(cli):
    status, output, notes = cli("templates", "raw", "vicuna", "template.system=Hush")
    assert (status, "Hush USER:" in output, "raw cannot carry" in notes) == (2, True, True)


def test_a_terminal_edits_lines_and_outlives_ctrl_c(tiny_folder, tmp_path):
    endless = ["sampling.max_new_tokens=1000000", "sampling.min_new_tokens=1000000", "cache=sink"]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": "1"}
    arguments = [str(RUN), "chat", f"model.name={tiny_folder}", *endless]
    with pexpect.spawn(
        sys.executable, arguments, env=environment, cwd=tmp_path, timeout=60, dimensions=(24, 200)
    ) as screen:

        def type_at_the_prompt(keys):
            screen.expect_exact("\x1b[?2004h")  # the editor has taken the terminal
            screen.send(keys)

        type_at_the_prompt("never sent\x03")
        type_at_the_prompt("ello\x01H\x05\x1b\rthere\r")  # Ctrl-A, Ctrl-E and Alt-Enter
        screen.expect_exact("\x1b[?2004l")
        screen.read(400)
        screen.sendintr()
        screen.expect(r"\(stopped\).*tok/s")
        type_at_the_prompt("/set cache.budget=0\r")
        screen.expect("Error: cache.budget=0")
        type_at_the_prompt("/set sampling.min_new_tokens=3 sampling.max_new_tokens=3\r")
        type_at_the_prompt("\x1b[A\x1b[A\x1b[A\r")  # three lines back
        screen.expect("3 tokens")
        type_at_the_prompt("/save talk.jsonl\r")
        type_at_the_prompt("\x04")
        screen.expect(pexpect.EOF)
    assert screen.exitstatus == 0
    assert json.loads((tmp_path / "talk.jsonl").read_text())["turns"] == ["Hello\nthere"] * 2


def test_a_threshold_names_its_way_out_and_a_compressed_cache_shows_its_peak(chat):
    _, _, notes = chat(["/set cache.threshold=0", "/set cache.budget=48"], "cache=rkv")
    assert "unless you set cache.threshold=null" in notes
    _, _, notes = chat(["/set cache.threshold=0", "/set cache.threshold=null cache.budget=40", "Hello"], "cache=rkv")
    assert re.search(r"cache peaked at \d+ \(budget 40\)", notes)
