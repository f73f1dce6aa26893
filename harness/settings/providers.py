"""What each provider of answers can do. The engine is one provider, and a server is the other."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Abilities:
    has_tokenizer: bool  # it can count and cut a prompt beforehand, and gives an answer's token ids
    has_logits: bool  # it gives losses, and can be fed another run's tokens
    has_cache: bool  # its KV cache can be chosen and measured


ENGINE = Abilities(has_tokenizer=True, has_logits=True, has_cache=True)
SERVER = Abilities(has_tokenizer=False, has_logits=False, has_cache=False)


def abilities_of(server: str | None) -> Abilities:
    """Gives the abilities that go with a value of `model.server`."""
    return ENGINE if server is None else SERVER
