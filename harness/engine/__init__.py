"""Loads models and runs them, a batched step at a time. The only package that calls transformers' models."""
