"""Asks a model that an OpenAI-style server runs. It needs no torch."""
