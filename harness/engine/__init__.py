"""Runs a model a batched step at a time. No other package calls a model's forward pass."""
