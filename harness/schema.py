"""What settings are built from: a frozen section of keys, the roles of a key, and the common value types."""

import copy
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.fields import FieldInfo

# A run's settings as plain data, laid out as in the YAML files.
Tree = dict[str, Any]

# What a key can change, which decides whether it is part of a run's id.
Effect = Literal[
    "tokens",  # It is part of the id.
    "speed",  # It changes speed or a label, and tokens by rounding at most. A sweep over it gets an id for each value.
    "source",  # It says where the model comes from. It is treated like "speed", but runs that differ in it do not pair.
    "nothing",  # It changes no token, or only says where to find something whose content is hashed.
    "output",  # Like "nothing", and it does not appear in labels or columns.
    "command",  # It belongs to the command, and a manifest does not hold it.
]
# How a key's value is read. Each of these stays text even where it looks like a number.
TextKind = Literal[
    "name",  # `${...}` is interpolated.
    "path",  # The same, and a config file may hold `${` in it.
    "label",  # `${...}` stays as it is.
    "prose",  # The same, and a comma in it is not taken for a sweep by accident.
]


class Section(BaseModel):
    """A frozen group of settings that converts nothing silently and takes no unknown key."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


SectionT = TypeVar("SectionT", bound=Section)


@dataclass(frozen=True)
class Key:
    """The roles of a setting, declared on its field: `budget: Annotated[int, Key(...)] = 256`."""

    effect: Effect = "tokens"
    text: TextKind | None = None
    escapes: bool = False  # On the command line, \n stands for a newline and \t for a tab.
    unset_as: str | None = None  # A word that leaves the key for the model to fill. It is the default in a config.
    # Gives the reason why the key does not apply to a run, or None where it does apply.
    unused_when: Callable[[Mapping[str, Any]], str | None] | None = None
    hint: str | None = None  # Added to the message that says that the key does not apply.
    read_by: Literal["sampling", "beam search"] | None = None  # Greedy decoding ignores it.
    follows: str | None = None  # It changes along with that key, and so is no second difference between two runs.
    reset_by: str | None = None  # It goes back to its default when a later source changes that key.
    replaced_by: tuple[str, ...] = ()  # It is dropped when a later source sets one of these.
    stage: Literal["origin", "file", "fields", "selection"] | None = None  # The step of reading prompts that uses it.
    not_in_chat: str | None = None  # The reason why `chat` refuses it.


def roles_of(field: FieldInfo) -> Key:
    return next((item for item in field.metadata if isinstance(item, Key)), Key())


def one_or_many(value: object) -> object:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, list | tuple) else (value,)


Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
# The limits below are far above real use. They catch a slip at once, which would else show as a hang or a crash.
MOST_TOKENS = 1_000_000_000  # in a cache
Tokens = Annotated[Positive, Field(le=MOST_TOKENS)]
Lengths = Annotated[  # of prompts that the harness writes
    tuple[Annotated[Positive, Field(le=10_000_000)], ...],
    BeforeValidator(one_or_many),
    Field(min_length=1, max_length=1000),
]
Text = Annotated[str, Field(min_length=1)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Texts = Annotated[tuple[Text, ...], BeforeValidator(one_or_many)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(one_or_many)]


T = TypeVar("T")


def subclasses_in(package: str, base: type[T]) -> Iterator[type[T]]:
    """Yields each concrete subclass of `base` that a module of the package defines."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for _, cls in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if cls.__module__ == found.name and issubclass(cls, base) and not inspect.isabstract(cls):
                yield cls


def dotted(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Turns `{"cache": {"budget": 64}}` into `{"cache.budget": 64}`."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": leaf for inner, leaf in dotted(value).items()}
        else:
            flat[key] = value
    return flat


def nested(values: Mapping[str, Any], tree: Tree | None = None) -> Tree:
    """Lays dotted keys into `tree`, or into a new one."""
    tree = {} if tree is None else tree
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = tree
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section[leaf] = copy.deepcopy(value)
    return tree


def group_of(values: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Picks one group's keys from dotted ones, and drops their prefix."""
    prefix = f"{group}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def replaced(section: SectionT, **values: Any) -> SectionT:
    """Copies a section with some other values, which are not checked."""
    return section.model_copy(update=values)
