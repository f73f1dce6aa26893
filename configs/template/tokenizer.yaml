kind: tokenizer
kwargs: {} # variables such as enable_thinking
