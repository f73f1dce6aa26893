"""Proves the engine on a GPU, and times it beside generate(), with random weights and no network."""
