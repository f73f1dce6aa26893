"""The registry of providers: what answers a run's prompts, and what each can measure."""

from dataclasses import dataclass
from typing import Literal, get_args

ServerKind = Literal["openai", "vllm", "llama.cpp", "ollama", "sglang"]


@dataclass(frozen=True)
class Capabilities:
    has_tokenizer: bool = False  # it can count and cut a prompt beforehand, and gives an answer's token ids
    has_logits: bool = False  # it gives losses, and can be fed another run's tokens
    has_cache: bool = False  # its KV cache can be chosen and measured


@dataclass(frozen=True)
class ProviderKind:
    """Its classes are named and not imported, so that settings, results and a server's runs load no torch."""

    provider: str  # a subclass of `runner.provider.Provider`
    chat: str | None = None  # a subclass of `commands.chat.setup.ChatSetup`, if it can chat
    capabilities: Capabilities = Capabilities()
    needs_url: bool = False


_ENGINE = ProviderKind(
    "harness.providers.local.provider.EngineProvider",
    "harness.commands.chat.local.LocalSetup",
    Capabilities(has_tokenizer=True, has_logits=True, has_cache=True),
)
_SERVER = ProviderKind(
    "harness.providers.served.provider.ServerProvider", "harness.commands.chat.served.ServedSetup", needs_url=True
)
# By the value of `model.server`.
PROVIDERS: dict[str | None, ProviderKind] = {
    None: _ENGINE,
    **dict.fromkeys(get_args(ServerKind), _SERVER),
}


def provider_kind(server: str | None) -> ProviderKind:
    """A saved run may name a provider that only its author's copy has. Its results are read as a server's."""
    return PROVIDERS.get(server, _SERVER)
