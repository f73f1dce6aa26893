"""Every dotted key, and the lists of keys that follow from the roles declared on their fields."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, get_origin

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from harness.cache import STRATEGIES, find_strategy
from harness.errors import InputError
from harness.schema import Key, Section, roles_of
from harness.settings.other_tools import our_key
from harness.settings.run import Settings
from harness.settings.sampling import PROCESSORS, SamplingSettings
from harness.tasks import DEFAULT_TASK, TASKS
from harness.wording import nearest

TEMPLATE_VARIABLES = "template.kwargs."
REQUEST_FIELDS = "model.fields."
# Any name may follow these, and any value.
OPEN_PREFIXES = (TEMPLATE_VARIABLES, REQUEST_FIELDS, "metrics.", PROCESSORS)
# In these groups, the option picks a class, and each class has keys and defaults of its own.
CLASSES: dict[str, Collection[type[Section]]] = {"cache": STRATEGIES.values(), "task": TASKS.values()}


def _sections() -> Iterator[tuple[str, Collection[type[Section]]]]:
    for name, field in Settings.model_fields.items():
        if name in CLASSES:
            yield name, CLASSES[name]
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield name, [field.annotation]


_SECTIONS = dict(_sections())
GROUPS = tuple(_SECTIONS)
_FIELDS: dict[str, FieldInfo] = {
    f"{group}.{name}": field
    for group, classes in _SECTIONS.items()
    for section in classes
    for name, field in section.model_fields.items()
}
_FIELDS |= {name: field for name, field in Settings.model_fields.items() if name not in GROUPS}
# The roles of each key, and of each group.
ROLES = {name: roles_of(field) for name, field in (_FIELDS | Settings.model_fields).items()}

KNOWN_KEYS = frozenset({*_FIELDS, "cache._target_"})
_PLAIN_DATA = TypeAdapter(dict[str, Any])


def _defaults(fields: Mapping[str, FieldInfo]) -> dict[str, Any]:
    values = {
        key: field.get_default(call_default_factory=True) for key, field in fields.items() if not field.is_required()
    }
    plain: dict[str, Any] = _PLAIN_DATA.dump_python(values, mode="json")
    return plain


@cache
def section_defaults(group: str, section: type[Section]) -> dict[str, Any]:
    """A built-in strategy's or task's own defaults. For a key that several share, DEFAULTS has only one's."""
    defaults = _defaults({f"{group}.{name}": field for name, field in section.model_fields.items()})
    return {key: value for key, value in defaults.items() if not isinstance(value, dict)}  # its keys are saved whole


DEFAULTS = _defaults(_FIELDS)
DEFAULTS["task.kind"] = DEFAULT_TASK.kind


def _keys_where(has_role: Callable[[Key], object]) -> tuple[str, ...]:
    return tuple(key for key in _FIELDS if has_role(ROLES[key]))


def _dependants(leaders: Callable[[Key], Iterable[str | None]]) -> dict[str, tuple[str, ...]]:
    """For each key that others name in a role, those others."""
    found: dict[str, tuple[str, ...]] = {}
    for key in _FIELDS:
        for leader in filter(None, leaders(ROLES[key])):
            found[leader] = (*found.get(leader, ()), key)
    return found


# What a key can change. `Effect` in schema.py explains each kind.
SPEED_KEYS = _keys_where(lambda key: key.effect == "speed")
VARIANT_KEYS = _keys_where(lambda key: key.effect in ("speed", "source"))
OUTPUT_KEYS = _keys_where(lambda key: key.effect == "output")
NO_EFFECT_KEYS = _keys_where(lambda key: key.effect in ("nothing", "output"))
COMMAND_KEYS = _keys_where(lambda key: key.effect == "command")
SAMPLING_ONLY = _keys_where(lambda key: key.read_by == "sampling")
BEAMS_ONLY = _keys_where(lambda key: key.read_by == "beam search")

# How a value is read.
TEXT_KEYS = frozenset(_keys_where(lambda key: key.text))
PROSE_KEYS = frozenset(_keys_where(lambda key: key.text == "prose"))
PATH_KEYS = frozenset(_keys_where(lambda key: key.text == "path"))
ESCAPED_KEYS = frozenset(_keys_where(lambda key: key.escapes))
LIST_KEYS = frozenset(key for key, field in _FIELDS.items() if get_origin(field.annotation) is tuple) - {"metrics"}
_LITERAL_KEYS = frozenset(_keys_where(lambda key: key.text in ("label", "prose")))
UNSET_WORDS = {key: ROLES[key].unset_as for key in _keys_where(lambda key: key.unset_as)}

# The steps of reading prompts.
ORIGIN_KEYS = _keys_where(lambda key: key.stage == "origin")
FILE_KEYS = _keys_where(lambda key: key.stage in ("file", "fields"))
FIELD_KEYS = _keys_where(lambda key: key.stage == "fields")

# How keys depend on one another.
FOLLOWERS_OF = _dependants(lambda key: [key.follows])
FOLLOWER_KEYS = _keys_where(lambda key: key.follows)
RESET_BY = _dependants(lambda key: [key.reset_by])
REPLACED_BY = _dependants(lambda key: key.replaced_by)


def is_seed(key: str) -> bool:
    """Tells whether a key is the run's seed or a strategy's, at any depth."""
    return key == "seed" or (key.startswith("cache.") and key.endswith(".seed"))


def is_literal_text(key: str) -> bool:
    """Tells whether `${...}` in the key's value is left as it is."""
    return key in _LITERAL_KEYS or f"{key}.".startswith((TEMPLATE_VARIABLES, REQUEST_FIELDS))


def unread_keys(sampling: SamplingSettings) -> tuple[str, ...]:
    """The keys that have no effect because these settings do not sample, or do not search with beams."""
    unread: tuple[str, ...] = ()
    if sampling.temperature == 0:
        unread += SAMPLING_ONLY
    if sampling.num_beams == 1:
        unread += BEAMS_ONLY
    return unread


def user_keys(trees: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    strategies = {find_strategy(tree["cache"].get("_target_")) for tree in trees}
    return frozenset(f"cache.{key}" for strategy in strategies for key in strategy.model_fields) - KNOWN_KEYS


def _unknown(keys: Iterable[str], others: Collection[str]) -> list[str]:
    fields = {key: _field_of(key) for key in keys if not key.startswith(OPEN_PREFIXES)}
    return [key for key, field in fields.items() if field not in KNOWN_KEYS and field not in others]


def _field_of(key: str) -> str:
    """A key such as `cache.press.window_size` belongs to the field `cache.press`, whose type checks the rest."""
    inside = re.fullmatch(r"(cache\.(?!_target_)\w+)(\.\w+)+", key)
    return inside[1] if inside else key


def require_all_known(keys: Iterable[str], others: Collection[str] = ()) -> None:
    """Refuses all the unknown keys in one message, with a line for each."""
    lines = []
    for key in _unknown(keys, others):
        meant = _nearest_key(key) or nearest(key, {*KNOWN_KEYS, *others})
        lines.append(f"There is no key {key}. " + (f"Did you mean {meant}?" if meant else "--help lists the keys."))
    if lines:
        raise InputError("\n".join(lines))


def require_possible(key: str, groups: Collection[str]) -> None:
    require_all_possible([key], groups)


def require_all_possible(keys: Collection[str], groups: Collection[str]) -> None:
    """Refuses unknown keys, except in `cache`, whose keys can be checked only once its strategy is known."""
    checked = [key for key in keys if _field_of(key).rpartition(".")[0] != "cache"]
    if _unknown(checked, groups):
        # The user is to mend some keys anyway, so those that look like slips in `cache` are named with them.
        require_all_known([key for key in keys if key in checked or nearest(key, KNOWN_KEYS)], groups)


def _nearest_key(key: str) -> str | None:
    """Finds the one key that has more words than the typed one, or the same name in another group."""
    if our_key(key) in KNOWN_KEYS:
        return our_key(key)
    words = ".*".join(map(re.escape, key.split("_")))
    longer = [known for known in KNOWN_KEYS if "." in key and re.match(words, known)]
    if len(longer) == 1:
        return longer[0]
    leaf = key.rpartition(".")[2]
    if leaf in KNOWN_KEYS:
        return leaf
    same_leaf = [known for known in KNOWN_KEYS if known.rpartition(".")[2] == leaf]
    return same_leaf[0] if len(same_leaf) == 1 else None
