"""Talking to a model that stays loaded."""
