"""Describes each task: its keys, its prompts, and how its results are read. It imports no torch."""

from harness.tasks.base import Task
from harness.tasks.registry import DEFAULT_TASK, TASKS, find_task

__all__ = ["DEFAULT_TASK", "TASKS", "Task", "find_task"]
