kind: tokenizer
