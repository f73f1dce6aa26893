"""The keys of `judge`. They come only from the command, so a saved folder never chooses where anything is sent."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from harness.config.compose import Arguments, typed_values
from harness.config.launchers import is_for_hydra
from harness.config.overrides import as_plain_data
from harness.errors import InputError, first_line
from harness.files.yaml_text import YamlReader
from harness.providers.served.requests import DIALECTS, Endpoint
from harness.schema import Count, Positive, Section, Text, dotted, nested, one_or_many
from harness.settings.model import RETRIES, TIMEOUT_S, RequestFields, checked_url, require_variable_name
from harness.settings.other_tools import DO_SAMPLE
from harness.settings.providers import ServerKind
from harness.settings.validation import require_no_secret, validated
from harness.wording import suggest

GROUP = "judge"
_SERVER_KEYS = ("server", "api_key_env", "timeout_s", "retries", "fields")
_HINTS = {
    "api_key": "Put the key in an environment variable, and name that variable by judge.api_key_env.",
    "batch_size": "runner.batch_size is the number of requests at once.",
    "model": "Name the judge by judge.name.",
    "temperature": "A judge answers at temperature 0. A server can be sent another by judge.fields.temperature.",
    **{name: f"For a local judge, type model.{name}." for name in ("device", "dtype", "revision")},
}
_TEXT_KEYS = [f"{GROUP}.{key}" for key in ("name", "label", "prompts", "references", "rubric", "url", "api_key_env")]
_BATCH_SIZE = "runner.batch_size"
_USUAL_BATCH_SIZE = 8
_NOT_FOR_JUDGES = ("model", "model.name", "model.url", "model.api_key_env", "template.system")
_URL_WORD = re.compile(r"[-+]*judge\.url=")
# A number, a word, a list, a mapping or quoted text. YAML could cut or misread any other text.
_YAML_VALUE = re.compile(r"""[-+]?\.?\w[-+.\w]*|[\[{"'].*""", re.DOTALL)


class JudgeSettings(Section):
    name: Text
    label: Text | None = None
    mode: Literal["single", "pairwise"] = "single"
    max_new_tokens: Positive = 2048
    prompts: Text | None = None
    references: Text | None = None
    rubric: Text | None = None
    scale: Annotated[tuple[Annotated[float, Field(ge=0)], ...], BeforeValidator(one_or_many)] = (1, 10)
    url: Text | None = None
    server: ServerKind = "openai"
    api_key_env: Text | None = None
    timeout_s: Annotated[float, Field(gt=0, le=86_400)] = TIMEOUT_S
    retries: Annotated[Count, Field(le=100)] = RETRIES
    fields: RequestFields = Field(default_factory=dict)

    @property
    def is_pairwise(self) -> bool:
        return self.mode == "pairwise"

    @property
    def endpoint(self) -> Endpoint:
        url = checked_url(self.url, GROUP)
        return Endpoint(self.server, url, self.name, self.fields, self.api_key_env, self.timeout_s, self.retries, GROUP)

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        given = self.model_fields_set
        server_key = next((key for key in _SERVER_KEYS if key in given), None)
        if server_key and self.url is None:
            raise ValueError(f"judge.{server_key} is for a judge behind a server. Give its address by judge.url")
        if self.rubric and self.prompts:
            raise ValueError("judge.rubric takes the place of judge.prompts. Give one of them")
        if "scale" in given and (self.is_pairwise or not (self.rubric or self.prompts)):
            raise ValueError("judge.scale goes with ratings by your own judge.rubric or judge.prompts")
        if len(self.scale) != 2 or self.scale[0] >= self.scale[1]:
            raise ValueError("judge.scale is the lowest rating and then the highest, as in judge.scale=[1,5]")
        if self.url and "max_new_tokens" in given and self.endpoint.limit(self.max_new_tokens) != self.max_new_tokens:
            raise ValueError("A limit in judge.fields takes the place of judge.max_new_tokens. Give one of them")
        return self


@dataclass(frozen=True)
class JudgeCommand:
    settings: JudgeSettings
    batch_size: int
    out: str | None
    local: Arguments  # of the chat that a local judge is
    words: tuple[str, ...] | None  # for the page to show


def read_command(arguments: Arguments) -> JudgeCommand:
    """Sorts what was typed after `judge` into the judge's own keys, and those that load a local judge."""
    texts = {}
    other_overrides = []
    for override in arguments.overrides:
        key, _, text = override.lstrip("+").partition("=")
        if _is_judge_key(key):
            texts[key] = _unquoted(text) if key in _TEXT_KEYS else text
        else:
            other_overrides.append(override)
    texts |= {key: text for key, text in arguments.flags if _is_judge_key(key)}
    given = dotted(arguments.values)
    judge_values = {key: _read(key, text) for key, text in texts.items()}
    judge_values |= {key: as_plain_data(value) for key, value in given.items() if _is_judge_key(key)}
    if GROUP in judge_values:
        raise InputError("Name the judge by judge.name=NAME.")
    settings = _judge_settings(judge_values)

    others = replace(
        arguments,
        overrides=other_overrides,
        flags=[(key, text) for key, text in arguments.flags if not _is_judge_key(key)],
        values={key: value for key, value in given.items() if not _is_judge_key(key)},
    )
    launching = next(filter(is_for_hydra, other_overrides), None)
    if launching:
        raise InputError(f"judge launches nothing, so it takes no {launching.partition('=')[0]}.")
    values = typed_values(others)
    out = values.pop("out", None)
    batch_size = _batch_size(values.pop(_BATCH_SIZE, "auto"), settings)
    for key in values:
        _require_applicable(key, settings)
    values |= {"model.name": settings.name, "sampling.max_new_tokens": settings.max_new_tokens}
    local = Arguments(values=values, catalogue=arguments.catalogue)
    return JudgeCommand(settings, batch_size, out, local, _recorded_words(arguments))


def _recorded_words(arguments: Arguments) -> tuple[str, ...] | None:
    """The words as typed, but for the judge's address, which a folder never holds."""
    words = replace(arguments, multirun=False).as_words()
    return words and tuple("judge.url=ADDRESS" if _URL_WORD.match(word) else word for word in words)


def _judge_settings(values: Mapping[str, Any]) -> JudgeSettings:
    """Checks the dotted keys of the group. A null stands for the default, but in `fields` it leaves a field out."""
    for key in values:
        name = key.split(".")[1]
        if name not in JudgeSettings.model_fields:
            known = [f"{GROUP}.{field}" for field in JudgeSettings.model_fields]
            raise InputError(f"There is no key {key}. {_HINTS.get(name) or suggest(key, known)}")
    tree = {name: value for name, value in nested(values).get(GROUP, {}).items() if value is not None}
    if "name" not in tree:
        raise InputError(
            "judge needs judge.name: a server's model, with judge.url=ADDRESS, or the hub id or folder of a local one."
        )
    # These come first, since their messages do not repeat a secret that was typed in the wrong place.
    if "url" in tree:
        checked_url(tree["url"], GROUP)
    require_variable_name(tree.get("api_key_env"), GROUP)
    require_no_secret({f"{GROUP}.{key}": tree.get(key) for key in ("name", "label", "rubric", "api_key_env")})
    return validated(JudgeSettings, tree, GROUP)


def _is_judge_key(key: str) -> bool:
    return key.partition(".")[0] == GROUP


def _unquoted(text: str) -> str:
    """Takes off the quotes that Hydra's grammar asks for around other keys' text."""
    return text[1:-1] if re.fullmatch(r"""(['"]).*\1""", text) else text


def _read(key: str, text: str) -> Any:
    """Reads a value as a config file would, so that `1e-3` is a number and `no` is text."""
    if key in _TEXT_KEYS:
        return None if text == "null" else text
    if not _YAML_VALUE.fullmatch(text):
        return text
    try:
        reader = YamlReader(text, Path(key))
        return reader.value(reader.documents[0], "typed")
    except InputError as error:
        cause = first_line(error).partition(": ")[2]
        raise InputError(
            f"{key}={text:.80} cannot be read: {cause}\nWrite a number, a word or a list such as [1,5]."
        ) from None


def _batch_size(value: object, settings: JudgeSettings) -> int:
    if value == "auto":
        return DIALECTS[settings.server].slots or _USUAL_BATCH_SIZE  # a request that waits for a slot may time out
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InputError(f"{_BATCH_SIZE}={value} is not valid: it must be a whole number from 1 on.")
    return value


def _require_applicable(key: str, settings: JudgeSettings) -> None:
    if key == "model.server" or key.startswith("model.fields"):
        raise InputError(f"judge takes no {key}. For the judge's server, type judge.{key.removeprefix('model.')}.")
    if key in _NOT_FOR_JUDGES:
        raise InputError(f"judge takes no {key}. judge.name and judge.url name the judge, and its prompts instruct it.")
    if key in (DO_SAMPLE, "sampling.temperature"):
        raise InputError(f"judge takes no sampling.temperature or do_sample. {_HINTS['temperature']}")
    if key.partition(".")[0] not in ("model", "template"):
        hint = " The limit of its replies is judge.max_new_tokens." if key.startswith("sampling") else ""
        raise InputError(f"judge works on the runs as they were saved, and takes no {key}.{hint}")
    if settings.url is not None:
        raise InputError(f"{key} is for a local judge, and this one is behind judge.url.")
