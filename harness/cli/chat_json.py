"""`chat --json`: one conversation over standard input and output, a request on each line."""

import json
from collections.abc import Iterator
from typing import Any

from harness.chat.session import Session
from harness.chat.setup import ChatSetup
from harness.cli.chat_input import piped_lines
from harness.errors import InputError
from harness.readers.json_records import read_object
from harness.user_code import cause_of

_EXAMPLE = '{"message": "...", "temperature": 0.7}'


class JsonChat:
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
