"""Finds the task that `task.kind` names. Each file of this folder that defines a task is found by itself."""

from harness.errors import InputError
from harness.schema import subclasses_in
from harness.tasks.base import Task
from harness.tasks.generate import Generate
from harness.wording import suggest

TASKS = {str(task.model_fields["kind"].default): task for task in subclasses_in("harness.tasks", Task)}
DEFAULT_TASK: Task = Generate()


def find_task(kind: object) -> type[Task]:
    if str(kind) not in TASKS:
        raise InputError(f"task.kind={kind} is not a choice. {suggest(str(kind), TASKS)}")
    return TASKS[str(kind)]
