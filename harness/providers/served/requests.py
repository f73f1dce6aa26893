"""What each kind of server takes, and the requests that runs, chats and judges send it.

docs/servers.md says how each kind was checked.
"""

import dataclasses
import hashlib
import json
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.records import TurnKey
from harness.settings import ModelSettings, SamplingSettings
from harness.settings.keys import unread_keys
from harness.settings.model import LIMIT_FIELDS, RETRIES, TIMEOUT_S
from harness.wording import listed

CHAT = "/chat/completions"
COMPLETIONS = "/completions"
OLLAMA_CHAT = "/api/chat"  # beside /v1, where a long prompt would be cut and most options dropped
# Ollama reads these only inside `options`.
OLLAMA_OPTIONS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "num_predict", "draft_num_predict"),
    *("repeat_penalty", "repeat_last_n", "presence_penalty", "frequency_penalty"),
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread"),
)


# These have retired max_tokens. Other servers may ignore its successor, and would then never stop.
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
# Stands for a context whose size the server does not tell. It sets memory aside for so many token ids.
_ANY_CONTEXT = 2**20
_NEUTRAL = SamplingSettings()
# Every server takes the first two, and the harness applies the third by itself.
_APPLIED_APART = ("max_new_tokens", "stop", "samples")


@dataclass(frozen=True)
class Dialect:
    # The request's field for each key of `sampling` that the server applies. It would drop any other.
    fields: Mapping[str, str]
    off: Mapping[str, float] = dataclasses.field(
        default_factory=dict
    )  # what it takes in place of our 0, which means off
    ranges: Mapping[str, tuple[float, float]] = dataclasses.field(
        default_factory=dict
    )  # for a value that is not neutral
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # goes into every request
    chat_path: str = CHAT
    limit_field: str = "max_tokens"
    has_penalty_window: bool = False  # it penalises only the last `repeat_last_n` tokens
    takes_cache_salt: bool = False  # which keeps the prompts of one run out of the next run's cache
    slots: int | None = None  # the requests that it works on at once by default, where it does not tell
    hides_context: bool = False  # only an answer that it cuts short of its limit shows where the context ends
    ban: int | bool = -100  # the logit_bias that rules a token out
    most_stops: float = math.inf
    takes_text: bool = True  # it completes rendered text as it is
    takes_template_variables: bool = False
    takes_stop_tokens: bool = False
    continues_messages: bool = False  # it can go on from the start of an answer
    ignores_model_name: bool = False  # it answers with the model that it has loaded
    # How it differs from the engine, with the keys of `sampling` that must all be in use for that to matter.
    differences: tuple[tuple[tuple[str, ...], str], ...] = ()
    info_paths: tuple[str, ...] = ()  # the pages beside /v1 that describe it, in the order in which they are tried
    version_field: str = "version"  # of such a page
    owner: str | None = None  # the `owned_by` in its list of models


def _same_names(*keys: str) -> dict[str, str]:
    return {key: key for key in keys}


_COMMON = _same_names("temperature", "top_p", "presence_penalty", "frequency_penalty")
_BANS = {"suppress_tokens": "logit_bias"}
_OF_GPU_SERVERS = (
    _COMMON | _BANS | _same_names("top_k", "min_p", "repetition_penalty") | {"min_new_tokens": "min_tokens"}
)
_PENALTY_RANGES = {"presence_penalty": (-2.0, 2.0), "frequency_penalty": (-2.0, 2.0)}
_PROMPT_COUNTED = tuple(
    ((key,), f"counts the prompt's tokens for {key}, where the engine counts only the answer's")
    for key in _PENALTY_RANGES
)
_PENALTIES_IGNORED = tuple(
    ((key,), f"ignores {key} for some models in some versions. Check that it changes the answers")
    for key in ("repetition_penalty", *_PENALTY_RANGES)
)

DIALECTS = {
    "openai": Dialect(_COMMON | _BANS, ranges=_PENALTY_RANGES | {"temperature": (0.0, 2.0)}, most_stops=4),
    "vllm": Dialect(
        _OF_GPU_SERVERS,
        off={"top_k": -1},
        ranges=_PENALTY_RANGES | {"temperature": (0.01, 2.0)},  # it would raise a lower one to 0.01
        most_stops=4,
        takes_cache_salt=True,
        takes_template_variables=True,
        takes_stop_tokens=True,
        continues_messages=True,
        differences=((("min_p", "top_p"), "applies min_p before top_p, where the engine applies it after"),),
        info_paths=("/version",),
        owner="vllm",
    ),
    "llama.cpp": Dialect(
        _COMMON
        | _BANS
        | _same_names("top_k", "min_p", "typical_p", "top_n_sigma")
        | {"repetition_penalty": "repeat_penalty"},
        off={"top_n_sigma": -1},
        fixed={
            # The engine's order. A sampler that is not listed is off.
            "samplers": ["penalties", "temperature", "top_n_sigma", "top_k", "top_p", "min_p", "typ_p"],
            # The server's own flags may have turned these on.
            "mirostat": 0,
            "dynatemp_range": 0,
            "ignore_eos": False,
            # A prompt that an earlier run left in the cache would shorten this run's times, and round otherwise.
            "cache_prompt": False,
        },
        has_penalty_window=True,
        ban=False,
        takes_template_variables=True,
        ignores_model_name=True,
        differences=_PROMPT_COUNTED,
        info_paths=("/props",),
        version_field="build_info",
        owner="llamacpp",
    ),
    "ollama": Dialect(
        _COMMON | _same_names("top_k", "min_p") | {"repetition_penalty": "repeat_penalty"},
        fixed={"truncate": False, "shift": False},  # or it would drop the start of what passes its context
        chat_path=OLLAMA_CHAT,
        limit_field="num_predict",
        has_penalty_window=True,
        slots=1,
        hides_context=True,
        takes_text=False,
        differences=(
            *_PENALTIES_IGNORED,
            *_PROMPT_COUNTED,
            (("top_p",), "may apply top_p before the temperature, where the engine applies it after"),
            (("min_p",), "may apply min_p before the temperature, where the engine applies it after"),
        ),
        info_paths=("/api/version",),
        owner="library",
    ),
    "sglang": Dialect(
        _OF_GPU_SERVERS,
        off={"top_k": -1},
        ranges=_PENALTY_RANGES | {"repetition_penalty": (0.0, 2.0)},
        takes_cache_salt=True,
        takes_template_variables=True,
        takes_stop_tokens=True,
        continues_messages=True,
        ignores_model_name=True,
        differences=(
            (("temperature",), "is reported to ignore the seed, so these samples cannot be repeated"),
            (("top_k", "top_p"), "may measure top_p over all tokens, where the engine does so over those of top_k"),
            (("repetition_penalty",), "may leave the prompt out of repetition_penalty, where the engine counts it"),
        ),
        info_paths=("/server_info", "/get_server_info"),  # the second is deprecated, but old versions have no other
        owner="sglang",
    ),
}


@dataclass(frozen=True)
class ServerRequest:
    path: str
    body: Mapping[str, Any]

    @property
    def text(self) -> str:
        """Its prompt or messages, for people to read."""
        if "messages" not in self.body:
            return str(self.body["prompt"])
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.body["messages"])


@dataclass(frozen=True)
class Session:
    """One run's, chat's or judge's use of a server."""

    context: int | None = None  # the server's, in tokens
    # Random, since a rerun must not find its prompts in the server's cache either.
    cache_salt: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))


@dataclass(frozen=True)
class Endpoint:
    """A model on a server, and how to reach it."""

    server: str
    url: str
    name: str
    fields: Mapping[str, Any]  # that the user adds to each request
    api_key_env: str | None = None
    timeout_s: float = TIMEOUT_S
    retries: int = RETRIES
    group: str = "model"  # whose keys set all this, and are named in messages

    @classmethod
    def of(cls, model: ModelSettings) -> Self:
        server, url = str(model.server), str(model.url)
        return cls(server, url, model.name, model.fields, model.api_key_env, model.timeout_s, model.retries)

    @property
    def dialect(self) -> Dialect:
        return DIALECTS[self.server]

    @property
    def own_fields(self) -> dict[str, Any]:
        """The user's fields. Ollama's options are among the others here, however they were typed."""
        options = self._own_options
        return {name: value for name, value in self.fields.items() if value is not options} | dict(options)

    def limit(self, max_new_tokens: int | None) -> int | None:
        """The limit that is really sent, which the user's fields may have replaced."""
        fields = {self._limit_field: max_new_tokens} | self.own_fields
        return next((fields[name] for name in LIMIT_FIELDS if fields.get(name) is not None), None)

    def request(
        self,
        content: Mapping[str, Any],
        sampling: Mapping[str, Any],
        max_new_tokens: int | None,
        session: Session,
        *,
        seed: int | None = None,
        stops: Sequence[str] = (),
    ) -> ServerRequest:
        """`content` holds the `messages` or the `prompt`. `sampling` has the server's own names."""
        dialect = self.dialect
        user_fields = self.own_fields
        replaced = user_fields.keys() & content.keys()
        if replaced:
            raise InputError(
                f"model.fields.{min(replaced)} would take the place of what the template or the prompts put there. "
                "Leave it out."
            )
        ours = {"model": self.name, **content, **sampling, **dialect.fixed, self._limit_field: max_new_tokens}
        ours |= {"seed": seed, "stop": list(stops) or None}  # an empty list would take the place of the model's own
        if dialect.has_penalty_window:
            ours["repeat_last_n"] = session.context or _ANY_CONTEXT  # builds differ in whether -1 fails or means off
        if dialect.takes_cache_salt:
            ours["cache_salt"] = session.cache_salt
        body = {name: value for name, value in (ours | user_fields).items() if value is not None}
        if dialect.chat_path == OLLAMA_CHAT:
            options = {name: body.pop(name) for name in list(body) if name in (*OLLAMA_OPTIONS, *self._own_options)}
            return ServerRequest(OLLAMA_CHAT, body | {"options": options})
        return ServerRequest(CHAT if "messages" in body else COMPLETIONS, body)

    @property
    def _own_options(self) -> Mapping[str, Any]:
        options = self.fields.get("options")
        return options if self.dialect.chat_path == OLLAMA_CHAT and isinstance(options, Mapping) else {}

    @property
    def _limit_field(self) -> str:
        is_openai = (urlsplit(self.url).hostname or "").endswith(_OPENAI_HOSTS)
        return "max_completion_tokens" if is_openai and "max_tokens" not in self.fields else self.dialect.limit_field


def require_supported(sampling: SamplingSettings, server: str) -> None:
    dialect = DIALECTS[server]
    if sampling.from_checkpoint:
        raise InputError("sampling=checkpoint reads the model's files, and a server shows none. Set the keys yourself.")
    for name, value in _in_use(sampling).items():
        if name not in dialect.fields:
            takers = [other for other in DIALECTS if name in DIALECTS[other].fields]
            where = f"model.server={listed(takers, 'or')}, or a local model" if takers else "a local model"
            raise InputError(
                f"sampling.{name} cannot be applied by model.server={server}, which would drop it. "
                f"Leave it out, or use {where}."
            )
        low, high = dialect.ranges.get(name, (-math.inf, math.inf))
        if isinstance(value, float | int) and not low <= value <= high:
            span = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise InputError(f"sampling.{name}={value:g} is out of range for model.server={server}: it must be {span}.")


def require_not_replaced(sampling: SamplingSettings, endpoint: Endpoint) -> None:
    """Refuses model.fields that would take the place of a setting, since the tables would still show the setting."""
    user_fields = endpoint.own_fields
    in_use = _in_use(sampling)
    if sampling.temperature == 1:  # what a model that takes no temperature samples at
        del in_use["temperature"]
    if sampling.stop:
        in_use["stop"] = sampling.stop
    keys = {field: name for name, field in endpoint.dialect.fields.items()} | {"stop": "stop"}
    for field in sorted(user_fields.keys() & keys.keys()):
        name = keys[field]
        if name in in_use:
            raise InputError(f"model.fields.{field} would take the place of sampling.{name}. Leave one of them out.")
        if user_fields[field] is not None and name != "suppress_tokens":  # a logit_bias can do more than that key
            raise InputError(f"model.fields.{field} would not show as the run's sampling. Use sampling.{name}.")
    if user_fields.get("seed") is not None:
        raise InputError("model.fields.seed would give every sample the same seed. Use seed.")
    limit = endpoint.limit(sampling.max_new_tokens)
    if sampling.max_new_tokens not in (limit, _NEUTRAL.max_new_tokens):
        remedy = f"Set sampling.max_new_tokens={limit} too" if limit else "Add model.fields.max_completion_tokens"
        raise InputError(
            f"model.fields would take the place of the limit of {sampling.max_new_tokens} tokens, which "
            f"sampling.max_new_tokens or a prompt sets. {remedy}, or leave that field out."
        )


def sampling_warnings(sampling: SamplingSettings, endpoint: Endpoint) -> Iterator[str]:
    """Describes where the server will treat these settings otherwise than the engine."""
    in_use = _in_use(sampling)
    for keys, difference in endpoint.dialect.differences:
        if all(key in in_use for key in keys):
            yield f"Warning: model.server={endpoint.server} {difference}."
    if endpoint.limit(sampling.max_new_tokens) != sampling.max_new_tokens:
        yield "Warning: model.fields sets the limit of the answers, so sampling.max_new_tokens is not sent."
    if "temperature" in endpoint.own_fields and sampling.temperature == 0:
        yield (
            "Warning: no temperature is sent, so the server may sample although the tables show 0. "
            "For a model that always samples at 1, add sampling.temperature=1."
        )


def sampling_fields(sampling: SamplingSettings, server: str) -> dict[str, Any]:
    """Neutral values are sent too, since a field that is left out would get the server's own default."""
    dialect = DIALECTS[server]
    values = dict(_NEUTRAL) | _in_use(sampling)
    values["suppress_tokens"] = dict.fromkeys(map(str, sampling.suppress_tokens), dialect.ban)
    fields = {}
    for name, field in dialect.fields.items():
        if values[name] != {}:
            fields[field] = values[name] or dialect.off.get(name, values[name])
    return fields


def turn_seed(seed: int, key: TurnKey) -> int:
    """A seed for this turn and sample alone, in the 31 bits that every server takes."""
    digest = hashlib.sha256(json.dumps([seed, *key]).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1


def _in_use(sampling: SamplingSettings) -> dict[str, Any]:
    """The values that can change an answer."""
    unread = unread_keys(sampling)
    return {
        name: value
        for name, value in sampling
        if value != getattr(_NEUTRAL, name) and name not in _APPLIED_APART and f"sampling.{name}" not in unread
    }
