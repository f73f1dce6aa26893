"""Where a sweep has several classes under one key, gives each the arguments that it takes."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress

from harness.cache import STRATEGIES
from harness.files.user_code import import_target, is_user_code
from harness.schema import Tree
from harness.settings.validation import why_unused


def arguments_taken(cells: Iterable[Tree]) -> frozenset[str]:
    """The keys, such as `cache.inner.window`, that the class of some cell takes. It imports those classes."""
    return frozenset(key for cell in cells for key, _, is_taken in _arguments(cell, cell["cache"], "cache") if is_taken)


def drop_others_arguments(cell: Tree, taken: frozenset[str]) -> None:
    """An argument that no class takes stays, and is refused when its strategy is checked."""
    for key, owner, is_taken in list(_arguments(cell, cell["cache"], "cache")):
        if key in taken and not is_taken:
            del owner[key.rpartition(".")[2]]


def _arguments(cell: Tree, parent: Tree, parent_key: str) -> Iterator[tuple[str, Tree, bool]]:
    """Yields each argument's key, the mapping that holds it, and whether that mapping's class takes it."""
    for field, owner in parent.items():
        key = f"{parent_key}.{field}"
        if isinstance(owner, dict) and not why_unused(key, cell):
            names = _parameters(key, owner.get("_target_"))
            for name in owner.keys() - {"_target_"}:
                yield f"{key}.{name}", owner, names is None or name in names
            yield from _arguments(cell, owner, key)


def _parameters(key: str, target: object) -> set[str] | None:
    """None stands for any name. So it does for a class that cannot be imported, whose strategy will say why."""
    with suppress(TypeError, ValueError):
        found = import_target(f"{key}._target_", str(target)) if is_user_code(target) else STRATEGIES.get(str(target))
        parameters = inspect.signature(found).parameters  # type: ignore[arg-type]
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            return set(parameters)
    return None
