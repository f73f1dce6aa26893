"""From a model's settings to its config, its tokenizer and its weights on their devices."""
