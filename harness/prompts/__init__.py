"""Prompt sets: where they come from and how they are read."""

from harness.prompts.selection import select_prompts

__all__ = ["select_prompts"]
