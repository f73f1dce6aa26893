"""Builds every request that is sent to a server, for runs, chats and judges."""

import dataclasses
import hashlib
import json
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.providers.served.dialects import CHAT, COMPLETIONS, DIALECTS, OLLAMA_CHAT, OLLAMA_OPTIONS, Dialect
from harness.records import TurnKey
from harness.settings import SamplingSettings
from harness.settings.keys import unread_keys
from harness.settings.model import LIMIT_FIELDS
from harness.wording import listed

# These have retired max_tokens. Other servers may ignore its successor, and would then never stop.
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
# Stands for a context whose size the server does not tell. It sets memory aside for so many token ids.
_ANY_CONTEXT = 2**20


@dataclass(frozen=True, eq=False)
class ServerRequest:
    path: str
    body: Mapping[str, Any]


@dataclass(frozen=True)
class Session:
    """One run's, chat's or judge's use of a server."""

    context: int | None = None  # the server's, in tokens
    # Random, since a rerun must not find its prompts in the server's cache either.
    cache_salt: str = dataclasses.field(default_factory=lambda: secrets.token_hex(16))


@dataclass(frozen=True)
class Endpoint:
    """A model on a server, with the fields that the user adds to its requests."""

    server: str
    url: str
    name: str
    fields: Mapping[str, Any]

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


# ~ Turns the sampling settings into a request's fields, and refuses those that the server would drop.


_NEUTRAL = SamplingSettings()
# Every server takes the first two, and the harness applies the third by itself.
_APPLIED_APART = ("max_new_tokens", "stop", "samples")


def _in_use(sampling: SamplingSettings) -> dict[str, Any]:
    """Gives the values that can change an answer."""
    unread = unread_keys(sampling)
    return {
        name: value
        for name, value in sampling
        if value != getattr(_NEUTRAL, name) and name not in _APPLIED_APART and f"sampling.{name}" not in unread
    }


def require_taken(sampling: SamplingSettings, server: str) -> None:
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


def differences(sampling: SamplingSettings, endpoint: Endpoint) -> Iterator[str]:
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
    """Gives every value that the server takes. One that is left out would get the server's own default."""
    dialect = DIALECTS[server]
    values = dict(_NEUTRAL) | _in_use(sampling)
    values["suppress_tokens"] = dict.fromkeys(map(str, sampling.suppress_tokens), dialect.ban)
    fields = {}
    for name, field in dialect.fields.items():
        if values[name] != {}:
            fields[field] = values[name] or dialect.off.get(name, values[name])
    return fields


def turn_seed(seed: int, key: TurnKey) -> int:
    """Gives each turn and sample a seed of its own, in the 31 bits that every server takes."""
    digest = hashlib.sha256(json.dumps([seed, *key]).encode()).digest()
    return int.from_bytes(digest[:4]) >> 1
