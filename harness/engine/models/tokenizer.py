"""Reads a checkpoint's tokenizer, so that it treats text as the model's makers did."""

import json
import re
import string
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from harness.engine.models.sources import find_file
from harness.errors import InputError

_TEKKEN = "tekken.json"
_WORD_START = "▁"


def read_tokenizer(name: str, revision: str | None, trusted: bool) -> PreTrainedTokenizerBase:
    tekken = find_file(name, _TEKKEN, revision)
    tokenizer: PreTrainedTokenizerBase
    if tekken and not find_file(name, "tokenizer.json", revision):
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(tekken)
        tokenizer.add_bos_token = True  # type: ignore[misc]  # as Tekken does
    else:
        # mistral-common's tokenizer takes no rendered template, and a run must not depend on whether it is installed.
        options: dict[str, Any] = {"mistral_format": False}
        if tekken:
            options["fix_mistral_regex"] = True  # some of these tokenizer.json files split words otherwise than Tekken
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusted, **options)
    if set(tokenizer.encode("a", add_special_tokens=False)[-1:]) <= {tokenizer.unk_token_id}:
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    _keep_added_whitespace(tokenizer)
    return tokenizer


def stand_in_tokenizer(vocabulary: int) -> PreTrainedTokenizerBase:
    """For `model.random_weights`. Each id has a text, and it encodes a character at a time for the checks at load."""
    characters = list(string.printable[:vocabulary])
    texts = characters + [f" {number}" for number in range(len(characters), vocabulary)]
    tokenizer = Tokenizer(models.WordLevel({text: number for number, text in enumerate(texts)}, unk_token=texts[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def processor_template(name: str, revision: str | None) -> str | None:
    """A model for images keeps its chat template with its processor, where the tokenizer does not look."""
    file = find_file(name, "chat_template.json", revision)
    return json.loads(Path(file).read_bytes()).get("chat_template") if file else None


def _keep_added_whitespace(tokenizer: PreTrainedTokenizerBase) -> None:
    """Mends a SentencePiece tokenizer to which a space was added as a token, as FastChat-T5's was.

    Such a model spells out every space and newline. transformers would turn each newline into a space as it encodes,
    and add the next word's own space to each as it decodes.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if not token.special]
    if backend is None or " " not in added or not isinstance(backend.decoder, decoders.Metaspace):
        return
    backend.add_tokens([AddedToken(content, normalized=False) for content in added])
    backend.normalizer = backend.normalizer  # this drops the normalised texts that it would decode them to
    after_added = "|".join(map(re.escape, added))
    backend.decoder = decoders.Sequence(
        [
            decoders.Fuse(),
            decoders.Replace(Regex(rf"(?<=\A|{after_added}){_WORD_START}"), ""),
            decoders.Replace(_WORD_START, " "),
        ]
    )
