"""Prompt sets: where they come from and how they are read."""

from harness.prompts.source import Source, read_source, select_prompts

__all__ = ["Source", "read_source", "select_prompts"]
