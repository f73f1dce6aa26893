"""Finds the classes in a folder of the harness, so that a new strategy or task needs no entry in a list."""

import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


def subclasses_in(package: str, base: type[T]) -> Iterator[type[T]]:
    """Yields each concrete subclass of `base` that a module of the package defines."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for _, cls in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if cls.__module__ == found.name and issubclass(cls, base) and not inspect.isabstract(cls):
                yield cls
