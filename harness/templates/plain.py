"""The templates that are a few lines of plain text."""

from harness.records import Message
from harness.templates.template import History, Template

# The two preambles that Alpaca models were trained on.
_ALPACA_TASK = "Below is an instruction that describes a task"
_ALPACA_INPUT = ", paired with an input that provides further context"
_ALPACA_REQUEST = ". Write a response that appropriately completes the request."


def _raw(system: str | None, history: History, message: Message) -> str:
    return "".join(asked.whole + answer for asked, answer in history) + message.whole


def _user_assistant(system: str | None, history: History, message: Message) -> str:
    earlier = "".join(f"USER: {asked.whole}\nASSISTANT: {answer} \n\n" for asked, answer in history)
    # No space after the last colon: tokenizers join it to the answer's first word.
    return f"{_paragraph(system)}{earlier}USER: {message.whole}\nASSISTANT:"


def _alpaca(system: str | None, history: History, message: Message) -> str:
    if system is None:
        first = history[0][0] if history else message
        system = _ALPACA_TASK + (_ALPACA_INPUT if first.input else "") + _ALPACA_REQUEST
    earlier = "".join(f"{_alpaca_question(asked)}{answer}\n\n" for asked, answer in history)
    return _paragraph(system) + earlier + _alpaca_question(message)


def _alpaca_question(message: Message) -> str:
    given = f"### Input:\n{message.input}\n\n" if message.input else ""
    return f"### Instruction:\n{message.text}\n\n{given}### Response:\n"


def _paragraph(text: str | None) -> str:
    return f"{text}\n\n" if text else ""


PLAIN_TEMPLATES = {
    "raw": Template("raw", _raw),
    "user_assistant": Template("user_assistant", _user_assistant, ("\nUSER:",), strips_answers=True),
    "alpaca": Template("alpaca", _alpaca, ("\n### Instruction:",), strips_answers=True),
}
