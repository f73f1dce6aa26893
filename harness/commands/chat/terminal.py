"""`chat`: a conversation in the terminal, with commands, or as lines of JSON."""

import io
import json
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from harness.commands.chat.session import Session
from harness.commands.chat.setup import ChatAnswer, ChatSetup, ContextFullError
from harness.config.overrides import as_text_override
from harness.config.single_config import why_not_in_chat
from harness.errors import InputError
from harness.files.readers import read_object
from harness.files.secrets import json_without_secrets
from harness.files.user_code import cause_of
from harness.records import MESSAGE_ID
from harness.schema import dotted
from harness.settings import RunSpec
from harness.settings.validation import applicable
from harness.views.terminal.progress import TerminalObserver, printable
from harness.wording import counted, suggest

_HELP = """\
/set KEY=VALUE ...  change settings, as in /set sampling.temperature=0.7 cache=sink
/system TEXT        change the system prompt; with no text, go back to the template's own
/show               list the settings
/reset              forget the conversation
/save FILE          write the conversation as a prompt file
/exit               leave; so does Ctrl-D
Ctrl-C stops an answer. Alt-Enter starts a new line. Type // for a message that begins with /."""
_ENDINGS = {"length": " (limit)", "overflow": " (overflow)", "interrupted": " (stopped)"}
_EXAMPLE = '{"message": "...", "temperature": 0.7}'


class TerminalChat:
    def __init__(self, session: Session, observer: TerminalObserver) -> None:
        self._session = session
        self._observer = observer
        self._saved: set[Path] = set()  # the files that this conversation wrote, and may write again
        self._with_text: dict[str, Callable[[str], None]] = {
            "/set": self._set,
            "/system": self._system,
            "/save": self._save,
        }
        self._bare: dict[str, Callable[[], None]] = {
            "/help": lambda: observer.say(_HELP),
            "/show": self._show,
            "/reset": self._reset,
        }
        self._commands = [*self._with_text, *self._bare, "/exit"]

    def run(self) -> None:
        """From a pipe, a line that fails ends the chat: the lines after it may have relied on it."""
        interactive = sys.stdin.isatty()
        if interactive:
            self._observer.say(f"{_banner(self._session.settings)}\nType a message, or /help.", "dim")
        for line in edited_lines(self._commands) if interactive else piped_lines():
            if line.strip() in ("/exit", "/quit"):
                break
            try:
                self._take(line, interactive)
            except KeyboardInterrupt:
                if not interactive:
                    raise
                self._observer.say("Stopped. The conversation is as it was.", "dim")
            except Exception as error:  # the conversation outlives a turn that fails
                if not interactive or isinstance(error, BrokenPipeError):
                    raise
                way_out = "\nUse /set for those, or /reset." if isinstance(error, ContextFullError) else ""
                self._observer.say(f"Error: {cause_of(error)}{way_out}")

    def _take(self, line: str, interactive: bool) -> None:
        command = re.fullmatch(r"(/\w+)(?:\s+(.*))?", line.strip(), re.DOTALL)
        if command is None:
            if line.strip():
                self._answer(line[1:] if line.startswith("//") else line, interactive)
            return
        name = command[1]
        text = command[2] or ""
        if name in self._with_text:
            self._with_text[name](text)
        elif name not in self._commands:
            raise InputError(f"There is no command {name}. {suggest(name, self._commands)} To send it, type /{name}")
        elif text:
            raise InputError(f"{name} takes nothing after it.")
        else:
            self._bare[name]()

    def _answer(self, message: str, interactive: bool) -> None:
        session = self._session
        before = session.last
        try:
            with closing(session.stream_chat(message)) as pieces, _first_ctrl_c(session.stop if interactive else None):
                for piece in pieces:
                    self._observer.streamed(piece)
        finally:
            if not sys.stdout.isatty():
                print(flush=True)
        if session.last is None or session.last is before:
            raise KeyboardInterrupt  # before the first token
        self._observer.say(_status(session.last, session.settings), "dim")

    def _set(self, text: str) -> None:
        # Quotes stay in each word, since they are Hydra's own here.
        overrides = re.findall(r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\[[^\]]*\]|\S)+""", text)
        if not overrides:
            raise InputError("/set needs KEY=VALUE, as in /set sampling.temperature=0.7. /show lists the keys.")
        self._configure(overrides)

    def _system(self, text: str) -> None:
        self._configure([as_text_override("template.system", text) if text else "template.system=null"])

    def _configure(self, overrides: list[str]) -> None:
        before = _in_effect(self._session.settings)
        self._session.configure(overrides)
        after = _in_effect(self._session.settings)
        self._observer.say(" ".join(line for line in after if line not in before) or "Nothing changed.", "dim")

    def _show(self) -> None:
        self._observer.say("\n".join(_in_effect(self._session.settings)))

    def _reset(self) -> None:
        self._session.reset()
        self._saved.clear()
        self._observer.say("The conversation starts afresh.", "dim")

    def _save(self, name: str) -> None:
        history = self._session.history
        if not name:
            raise InputError("/save needs a file, as in /save talk.jsonl")
        if not history:
            raise InputError("There is nothing to save yet.")
        path = Path(os.path.expanduser(name.strip("'\"")))  # noqa: PTH111 - Path's own fails on an unknown user
        turns, responses = zip(*history, strict=True)
        line = json.dumps({"question_id": MESSAGE_ID, "turns": turns, "responses": responses}, ensure_ascii=False)
        try:
            with path.open("w" if path.resolve() in self._saved else "x", encoding="utf-8") as file:
                print(json_without_secrets(line), file=file)
        except FileExistsError:
            raise InputError(f"{path} exists already. Name another file.") from None
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}.") from error
        self._saved.add(path.resolve())
        count = counted(len(turns), "turn")
        how = f"--prompts.path {shlex.quote(str(path))}"
        self._observer.say(f"Saved {count}, without the settings. To run them, add {how} to yours.", "dim")


class JsonChat:
    """`chat --json`: one conversation over standard input and output, with a request on each line."""

    def __init__(self, setup: ChatSetup) -> None:
        self._setup = setup
        self._session = Session(setup)

    def run(self) -> None:
        for line in piped_lines():
            try:
                for piece in self._pieces(line):
                    print(json.dumps({"text": piece}), flush=True)
            except BrokenPipeError:
                raise
            except Exception as error:  # one request's failure ends neither the conversation nor the program
                print(json.dumps({"error": cause_of(error)}), flush=True)
            print("[DONE]", flush=True)

    def _pieces(self, line: str) -> Iterator[str]:
        request: dict[str, Any] = read_object(line, _EXAMPLE) if line.lstrip().startswith("{") else {"message": line}
        session = self._session
        resets = request.pop("reset", False)
        if not isinstance(resets, bool):
            raise InputError('"reset" must be true or false.')
        if resets:
            system = request.pop("system", None)
            session = Session(self._setup, session.settings.template.system if system is None else system)
        if request or not resets:
            message = request.pop("message", None)
            if not isinstance(message, str) or not message.strip():
                raise InputError(f"The request has no message. Send plain text, or an object like {_EXAMPLE}")
            if "processors" in request:
                raise InputError("A request cannot name code. Give sampling.processors on the command line.")
            clash = request.keys() & {"self", "query"}
            if clash:
                raise InputError(f"There is no setting {min(clash)} for a call.")
            yield from session.stream_chat(message, **request)
        self._session = session  # only now, so that a request that fails resets nothing


def piped_lines() -> Iterator[str]:
    """Yields the lines of standard input, as UTF-8 whatever the locale. A bad byte spoils only its own line."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    for line in sys.stdin:
        yield line.removesuffix("\n").removesuffix("\r")


def edited_lines(commands: Collection[str]) -> Iterator[str]:
    """Yields lines from a line editor until Ctrl-D. Ctrl-C clears the line."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold ansicyan", "> ")],
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            yield editor.prompt()
        except KeyboardInterrupt:
            print("To leave, press Ctrl-D or type /exit.", file=sys.stderr)
        except EOFError:
            return


@contextmanager
def _first_ctrl_c(stop: Callable[[], None] | None) -> Iterator[None]:
    """The first Ctrl-C calls `stop`, which lets the step end and so keeps the cache whole. A second does not wait."""
    if stop is None:
        yield
        return

    def stop_softly(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()

    earlier = signal.signal(signal.SIGINT, stop_softly)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _banner(spec: RunSpec) -> str:
    model = spec.model
    if not model.capabilities.has_cache:
        return f"{model.name} · {model.url}"
    return f"{model.name} · {model.dtype} · {model.device} · {spec.cache.name} cache"


def _in_effect(spec: RunSpec) -> list[str]:
    values = dotted(applicable(spec.as_tree()))
    return [
        f"{key}={printable(json.dumps(value, ensure_ascii=False))}"
        for key, value in values.items()
        if not why_not_in_chat(key) and key != "cache._target_"
    ]


def _status(answer: ChatAnswer, spec: RunSpec) -> str:
    measures = answer.measures
    count = answer.response_tokens
    evicted = f", {measures.evicted_tokens:,} evicted" if measures.evicted_tokens else ""
    parts = [
        ("Answered" if count is None else counted(count, "token")) + _ENDINGS.get(answer.finish_reason, ""),
        f"{measures.decode_tokens_per_s:,.1f} tok/s" if measures.decode_tokens_per_s else "",
    ]
    if measures.cache_bytes is not None:
        parts.append(f"{_fill(measures.cache_tokens, spec)}, {measures.cache_bytes / 1e6:,.1f} MB{evicted}")
    return " · ".join(filter(None, parts))


def _fill(peak: int | None, spec: RunSpec) -> str:
    """Only a cache that evicts at every token, or never, is sure to end its turn at its peak."""
    if spec.cache.retention().compressor is None:
        return f"cache {peak:,}" + (f"/{spec.budget:,}" if spec.budget else "")
    return f"cache peaked at {peak:,}" + (f" (budget {spec.budget:,})" if spec.budget else "")
