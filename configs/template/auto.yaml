# The tokenizer's template, else FastChat's for this model, else raw.
kind: auto
