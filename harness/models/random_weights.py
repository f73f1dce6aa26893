"""What `model.random_weights=true` uses in place of a checkpoint's tokenizer."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast


def stand_in_tokenizer(vocabulary: int) -> PreTrainedTokenizerBase:
    """Gives each id of the vocabulary a text. It encodes a character at a time, which serves the checks at load."""
    characters = list(string.printable[:vocabulary])
    texts = characters + [f" {number}" for number in range(len(characters), vocabulary)]
    tokenizer = Tokenizer(models.WordLevel({text: number for number, text in enumerate(texts)}, unk_token=texts[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
