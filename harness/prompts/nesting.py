"""The layouts that keep several messages or questions inside one record."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.errors import InputError, error_prefix
from harness.files.data_files import Record, folded
from harness.prompts.choices import read_choices
from harness.prompts.field_values import Values, all_of, alternatives, as_rows, parsed_cell
from harness.settings import PromptSettings
from harness.wording import Note

_REQUEST_PROMPTS = ("messages", "input", "prompt")
_SPREAD_ANSWERS = ("answer.aliases", "answers_spans.spans")

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
}
_TOOL_ROLES = ("tool", "function", "function_call", "tool_call", "observation")
_MESSAGE_FIELDS = ("role", "from", "content", "value")

QUESTIONS = "multi_turns"
_ASKED = ("input", "question")
_SHARED_CONTEXT_FIELDS = (*_ASKED, "answer", "options")


@dataclass
class Transcript:
    """The messages of one record. Each list has an entry for each turn."""

    system: str | None = None
    asked: list[str] = field(default_factory=list)
    answers: list[str | None] = field(default_factory=list)  # as recorded
    references: list[tuple[str, ...]] = field(default_factory=list)
    unread: set[str] = field(default_factory=set)  # the names of the messages' other fields

    def add_turn(self, text: str, references: tuple[str, ...] = ()) -> None:
        self.asked.append(text)
        self.answers.append(next(iter(references), None))
        self.references.append(references)

    def set_last_answer(self, answer: str | None) -> None:
        self.answers[-1] = answer
        self.references[-1] = alternatives(answer)


def flatten(records: list[Record], wanted: Sequence[str], settings: PromptSettings, warn: Note) -> list[Record]:
    """Makes a record of each question in SQuAD's, DROP's and ARC's files, and in OpenAI's batches.

    `wanted` are the fields that may hold the prompt.
    """
    first = records[0].fields
    names = set(map(folded, first))
    is_typed = bool(settings.field or settings.format)
    spread = next((name.partition(".")[0] for name in _SPREAD_ANSWERS if name in first), None)
    if spread and spread not in names and settings.reference_field is None:
        return [Record(place, _with_gathered(fields, spread)) for place, fields in records]
    if is_typed and names.issuperset(wanted):
        is_whole_stem = "question" in wanted and "{question[" not in (settings.format or "").lower()
        if not (is_whole_stem and _has_stem(first)):
            return records  # the user has said where to look
    if _has_stem(first):
        return [Record(place, _with_stem(fields)) for place, fields in records]
    if not is_typed and names.intersection(wanted):
        return records
    if _are_objects(first.get("paragraphs"), "qas") or _are_objects(first.get("qas"), "question"):
        return [question for record in records for question in _squad_questions(record)]
    if first and all(map(_has_pairs, first.values())):
        records = [
            Record(f"section {name}", {"section_id": name} | (section if _has_pairs(section) else {}))
            for record in records
            for name, section in record.fields.items()
        ]
    if _has_pairs(records[0].fields):
        return [question for record in records for question in _drop_questions(record)]
    if isinstance(first.get("body"), dict) and first["body"].keys() & _REQUEST_PROMPTS:
        return _requests(records, warn)
    return records


def read_messages(messages: Sequence[Any]) -> Transcript:
    """Reads OpenAI's or ShareGPT's list of messages."""
    transcript = Transcript()
    if all(isinstance(given, dict) and given.keys() == {"content"} for given in messages):  # Arena-Hard's turns
        messages = [given | {"role": "user"} for given in messages]
    for number, given in enumerate(messages, start=1):
        with error_prefix(f"message {number} "):
            _add_message(transcript, given)
    if not transcript.asked:
        raise InputError("no message is the user's.")
    return transcript


def read_questions(value: Any, needs_all: bool) -> Transcript:
    """Reads SCBench's questions about one context, which are asked in one conversation.

    With `needs_all`, an answer that is a list has parts, and not alternatives.
    """
    value = parsed_cell(value)
    items = as_rows(value) if isinstance(value, dict) else value
    if not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        raise InputError(f'{QUESTIONS} must be a list, in JSON: [{{"input": "Question", "answer": "Answer"}}].')
    transcript = Transcript()
    for number, item in enumerate(items, start=1):
        # Parquet gives every question all the fields that any has.
        fields = {folded(name): part for name, part in item.items() if part is not None}
        with error_prefix(f"question {number} of {QUESTIONS}: "):
            transcript.add_turn(*_question(fields, needs_all))
        transcript.unread.update(name for name in fields if name not in _SHARED_CONTEXT_FIELDS)
    return transcript


def _are_objects(value: Any, key: str) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and key in item for item in value)


def _with_gathered(fields: dict[str, Any], name: str) -> dict[str, Any]:
    """Makes one answer again of the columns over which pandas or datasets has spread it."""
    prefix = f"{name}."
    parts = {key.removeprefix(prefix): value for key, value in fields.items() if key.startswith(prefix)}
    return fields | {name: {key: value if key == "value" else parsed_cell(value) for key, value in parts.items()}}


def _has_pairs(section: Any) -> bool:
    return isinstance(section, dict) and _are_objects(section.get("qa_pairs"), "question")


def _drop_questions(record: Record) -> Iterator[Record]:
    section = dict(record.fields)
    pairs: list[dict[str, Any]] = section.pop("qa_pairs") if _has_pairs(section) else [{}]
    for number, pair in enumerate(pairs, start=1):
        yield Record(f"{record.place}, question {number}", section | pair)


def _has_stem(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("question"), dict) and "stem" in fields["question"]


def _with_stem(fields: dict[str, Any]) -> dict[str, Any]:
    if not _has_stem(fields):
        return fields
    inner = dict(fields["question"])
    return fields | {"question": inner.pop("stem")} | inner


def _squad_questions(record: Record) -> Iterator[Record]:
    article = dict(record.fields)
    paragraphs = article.pop("paragraphs") if _are_objects(article.get("paragraphs"), "qas") else [{}]
    for number, paragraph in enumerate(paragraphs, start=1):
        shared = article | paragraph
        questions = shared.pop("qas") if _are_objects(shared.get("qas"), "question") else [{}]
        for question in questions:
            yield Record(f"{record.place}, paragraph {number}", shared | question)


def _requests(records: Sequence[Record], warn: Note) -> list[Record]:
    flat = []
    unapplied: dict[str, None] = {}
    for place, fields in records:
        body = dict(fields["body"]) if isinstance(fields.get("body"), dict) else {}
        prompt = next((body.pop(name) for name in _REQUEST_PROMPTS if name in body), None)
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        lifted = {"system": body.pop("instructions", None), "tools": body.pop("tools", None)}
        unapplied |= dict.fromkeys(body)
        others = {name: value for name, value in fields.items() if name != "body"}
        others |= {name: value for name, value in lifted.items() if value}
        flat.append(Record(place, others | {"messages": prompt} | {f"body.{name}": body[name] for name in body}))
    if unapplied:
        warn(
            f"of each request's body, {', '.join(unapplied)} is not applied. "
            "The run's own model and sampling settings hold."
        )
    return flat


def _add_message(transcript: Transcript, given: Any) -> None:
    if not isinstance(given, dict):
        raise InputError('is no object like {"role": "user", "content": "..."}.')
    # Parquet gives every message all the fields that any has.
    message = {folded(name): value for name, value in given.items() if value is not None}
    speaker = folded(str(message.get("role", message.get("from", ""))))
    if speaker in _TOOL_ROLES or message.get("tool_calls") or message.get("function_call"):
        raise InputError("is a tool call or its result, and tools are not supported.")
    media = next((name for name in ("images", "audio") if message.get(name)), None)
    if media:
        raise InputError(f"holds {media}, and only text is supported.")
    if speaker not in _ROLES:
        role = f"the role {speaker}" if speaker else "no role"
        raise InputError(f"has {role}. Use system, user or assistant.")
    text = _text(message.get("content", message.get("value", "")))
    role = _ROLES[speaker]
    transcript.unread.update(name for name in message if name not in _MESSAGE_FIELDS)

    if role == "user":
        if not text.strip():
            raise InputError("is empty.")
        transcript.add_turn(text)
    elif role == "system":
        if transcript.asked or transcript.system is not None:
            raise InputError("is a system message, and only the first may be.")
        transcript.system = text
    elif not transcript.asked or transcript.answers[-1] is not None:
        raise InputError("is the assistant's, and follows no message of the user's.")
    else:
        transcript.set_last_answer(text)


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InputError("is not text.")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        text = part.get("text") if isinstance(part, dict) else part
        if kind not in ("text", "input_text", "output_text") or not isinstance(text, str):
            raise InputError(f"holds {'a part' if kind == 'text' else kind} that is not text, which is not supported.")
        texts.append(text)
    return "\n".join(texts)


def _question(fields: Values, needs_all: bool) -> tuple[str, tuple[str, ...]]:
    text = next((fields[name] for name in _ASKED if name in fields), None)
    if not isinstance(text, str) or not text.strip():
        raise InputError("it has no text in `input`.")
    references = alternatives(fields.get("answer"), "its answer")
    if needs_all and references:
        references = (all_of(references),)
    if not fields.get("options"):
        return text, references
    choices = read_choices(fields, ["options"])
    if choices is None:
        raise InputError("its options must be a list of 2 to 26 texts.")
    # SCBench's answer is an option's text, which may itself be a letter.
    key = "text" if set(references) <= set(choices.texts) else "auto"
    letters = tuple(choices.letter(reference, key) for reference in references)
    return text if choices.are_shown_in(text) else choices.added_to(text), letters
