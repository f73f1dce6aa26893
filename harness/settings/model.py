"""The keys of the group `model`."""

import ipaddress
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, JsonValue, field_validator, model_validator

from harness.errors import InputError
from harness.schema import Count, Key, Positive, Section, Sha256, Text, Texts
from harness.settings.providers import Capabilities, provider_kind

Precision = Literal["float32", "float16", "bfloat16"]

_EXAMPLE_URL = "http://localhost:8000/v1"
TIMEOUT_S = 300.0
RETRIES = 6
# Of a request. The harness could not read the reply if a user changed these.
RESERVED_FIELDS = ("model", "messages", "prompt", "n", "stream", "stream_options")
# The names of an answer's limit. A server that is sent several goes by the first.
LIMIT_FIELDS = ("num_predict", "max_completion_tokens", "max_tokens")


def _checked_fields(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    options = fields.get("options")
    for name, value in (*fields.items(), *(options.items() if isinstance(options, dict) else ())):
        if name in RESERVED_FIELDS:
            raise ValueError(f"it cannot set {name}, which the harness sets itself")
        if name in LIMIT_FIELDS and value is not None and type(value) is not int:
            raise ValueError(f"{name} must be a whole number, or null")
    return fields


RequestFields = Annotated[dict[str, JsonValue], AfterValidator(_checked_fields)]


def unused_on_server(reason: str) -> Callable[[Mapping[str, Any]], str | None]:
    return lambda tree: None if tree.get("model", {}).get("server") is None else reason


def _is_local(tree: Mapping[str, Any]) -> str | None:
    return "it belongs to model=server" if tree["model"].get("server") is None else None


def _has_no_url(tree: Mapping[str, Any]) -> str | None:
    server = tree["model"].get("server")
    return None if provider_kind(server and str(server)).needs_url else "it belongs to model=server"


_LOCAL = partial(Key, unused_when=unused_on_server("a server loads and runs its model by itself"))
_SPEED = _LOCAL(effect="speed")
# A local model's runs lack these keys, and so keep their ids.
_SERVED = partial(Key, unused_when=_has_no_url)


class ModelSettings(Section):
    name: Annotated[Text, Key(effect="source", text="path")]
    revision: Annotated[Text | None, _LOCAL(text="name", follows="model.name", reset_by="model.name")] = None
    sha256: Annotated[Sha256 | None, _LOCAL(text="name", follows="model.name", reset_by="model.name")] = None
    dtype: Annotated[Literal["auto", Precision], _LOCAL()] = "auto"
    device: Annotated[str, _LOCAL(effect="speed")] = "auto"
    attention: Annotated[Literal["auto", "sdpa", "eager", "flash_attention_2"], _SPEED] = "auto"
    kernels: Annotated[Literal["auto", "torch", "triton"], _SPEED] = "auto"
    cuda_graphs: Annotated[bool | Literal["auto"], _SPEED] = "auto"
    num_gpus: Annotated[Positive, _SPEED] = 1
    max_gpu_memory: Annotated[str | None, _SPEED] = None
    cpu_offloading: Annotated[bool, _SPEED] = False
    max_cpu_memory: Annotated[str | None, _SPEED] = None
    load_8bit: Annotated[bool, _LOCAL()] = False
    load_4bit: Annotated[bool, _LOCAL()] = False
    random_weights: Annotated[bool, _LOCAL(not_in_chat="its answers would be noise")] = False
    adapters: Annotated[Texts, _LOCAL(effect="source", text="path")] = ()
    adapter_revisions: Annotated[Texts, _LOCAL(text="name", follows="model.adapters", reset_by="model.adapters")] = ()
    trust_remote_code: Annotated[bool, _LOCAL(effect="source", reset_by="model.name")] = False
    server: Annotated[Text | None, Key(unused_when=_is_local)] = None
    url: Annotated[Text | None, _SERVED(effect="source", text="name")] = None
    api_key_env: Annotated[Text | None, _SERVED(effect="nothing", text="name")] = None
    timeout_s: Annotated[float, Field(gt=0, le=10**6), _SERVED(effect="output")] = TIMEOUT_S
    retries: Annotated[Count, Field(le=100), _SERVED(effect="output")] = RETRIES
    # Without any it makes no dotted key, and so is no part of a run's id.
    fields: Annotated[RequestFields, _SERVED()] = Field(default_factory=dict)

    def __hash__(self) -> int:
        return hash(tuple(value for name, value in self if name != "fields"))  # a mapping has no hash

    @property
    def capabilities(self) -> Capabilities:
        return provider_kind(self.server).capabilities

    @property
    def quantising_key(self) -> str | None:
        """The key that has the weights quantised as they are loaded, if one is set."""
        return "model.load_4bit" if self.load_4bit else "model.load_8bit" if self.load_8bit else None

    @field_validator("url")
    @classmethod
    def _one_spelling(cls, url: str | None) -> str | None:
        return url and checked_url(url)

    @field_validator("max_gpu_memory", "max_cpu_memory", mode="before")
    @classmethod
    def _has_unit(cls, size: object) -> object:
        if size is not None and not re.fullmatch(r"\d+(\.\d+)?[KMG]i?B", str(size)):
            raise ValueError("write a size with its unit, such as 13GiB or 500MB")
        return size

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d{1,4})?", device):
            raise ValueError("choose from auto, cpu, cuda, cuda:N and mps")
        return device

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.adapter_revisions and len(self.adapter_revisions) != len(self.adapters):
            raise ValueError("model.adapter_revisions needs one entry for each of model.adapters, or none")
        if self.kernels == "triton" and self.attention != "auto":
            raise ValueError("model.kernels=triton is an attention kernel itself; drop it or model.attention")
        if self.load_8bit and self.load_4bit:
            raise ValueError("weights have one size; drop model.load_8bit or model.load_4bit")
        if self.quantising_key and self.max_cpu_memory is not None:
            raise ValueError(
                f"quantised weights cannot stay on disk; drop {self.quantising_key} or model.max_cpu_memory"
            )
        if self.load_4bit and self.cpu_offloading:
            raise ValueError("4-bit weights cannot be offloaded; drop model.load_4bit or model.cpu_offloading")
        if self.random_weights and self.max_cpu_memory is not None:
            raise ValueError("random weights have no file to stay in; drop model.random_weights or max_cpu_memory")
        return self


class ResolvedModelSettings(ModelSettings):
    """The settings of a checkpoint that has been opened. They name its commit or hash, its device and its dtype."""

    dtype: Precision


def checked_url(url: object, group: str = "model") -> str:
    """Drops a last slash. No message repeats an address that may hold a secret."""
    key = f"{group}.url"
    if not isinstance(url, str) or not url:
        raise InputError(f"{key} needs the server's address, such as {key}={_EXAMPLE_URL}. There is no default.")
    if re.search(r"[@?#]", url):
        raise InputError(
            f"{key} holds a login or a query, which would be saved with the results. "
            f"Put the key in an environment variable, and name that variable by {group}.api_key_env."
        )
    if not _is_web_address(url):
        raise InputError(f"{key}={url} is not an address. Write it as in {key}={_EXAMPLE_URL}")
    address = url.rstrip("/")
    if not urlsplit(address).path.endswith("/v1"):
        nearest = address.rpartition("/v1/")[0] or address
        raise InputError(f"{key}={url} must end in /v1. Did you mean {nearest}/v1?")
    return address


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.isprintable() and " " not in url


def require_variable_name(name: object, group: str = "model") -> None:
    if name is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", str(name)):
        raise InputError(
            f"{group}.api_key_env takes the name of an environment variable, such as OPENAI_API_KEY, "
            "and never the key itself."
        )


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
