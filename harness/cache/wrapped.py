"""`Wrapped`, the type of a field that holds another strategy, and the defaults of any field that holds a `_target_`."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, ValidationInfo

from harness.cache.registry import find_strategy
from harness.cache.strategies.base import Evicting
from harness.errors import InputError
from harness.files.user_code import plain_target

# The inner strategy is given the outer one's, since its score and its checks may depend on them.
_INHERITED = ("budget", "ratio", "threshold", "schedule", "interval")
_OUTER_KEYS = (*_INHERITED, "allocation", "positions", "bits", "name")


def over_defaults(owner: type[BaseModel], values: Mapping[str, Any]) -> dict[str, Any]:
    """Lays each mapping over its field's default, unless it names another `_target_`."""
    laid = dict(values)
    for name, field in owner.model_fields.items():
        if isinstance(values.get(name), Mapping) and not field.is_required():
            laid[name] = _over(field.get_default(call_default_factory=True), values[name])
    return laid


def _over(default: Any, given: Any) -> Any:
    if isinstance(default, Evicting):
        default = _as_mapping(default)
    if not (isinstance(default, Mapping) and isinstance(given, Mapping) and "_target_" in default):
        return given
    if plain_target(str(given.get("_target_", default["_target_"]))) != plain_target(default["_target_"]):
        return given
    return {**default, **{name: _over(default.get(name), value) for name, value in given.items()}}


def _outer_keys(strategy: type[Evicting]) -> list[str]:
    """A user's field that only has such a name stays the inner strategy's own."""
    return [key for key in _OUTER_KEYS if key in strategy.model_fields and strategy.has_built_in(key)]


def _as_mapping(strategy: Evicting) -> dict[str, Any]:
    return {"_target_": strategy.target(), **strategy.model_dump(exclude=set(_outer_keys(type(strategy))))}


def _inner_strategy(value: object, info: ValidationInfo) -> Evicting:
    outer = info.data
    if isinstance(value, Evicting):
        found = type(value)
        keys = _outer_keys(found)
        own = {key: getattr(value, key) for key in value.model_fields_set}
        values = {key: item for key, item in own.items() if key not in keys or item != outer.get(key, item)}
    elif isinstance(value, Mapping) and isinstance(value.get("_target_"), str):
        found = _evicting_class(value["_target_"])
        keys = _outer_keys(found)
        values = over_defaults(found, {key: item for key, item in value.items() if key != "_target_"})
    else:
        raise ValueError("it needs a _target_ that names a strategy, such as harness.cache.KeyDiff")
    for key in keys:
        if key in values:
            raise ValueError(f"a wrapped strategy only scores, so its {key} would have no effect; set cache.{key}")
    return found.model_validate(values | {key: outer[key] for key in _INHERITED if key in keys and key in outer})


def _evicting_class(target: str) -> type[Evicting]:
    try:
        found = find_strategy(target, key="_target_")
    except InputError as error:
        raise ValueError(str(error).rstrip(".")) from error
    if not issubclass(found, Evicting):
        raise ValueError(f"{plain_target(target)} evicts nothing, and so has no score to wrap")
    return found


Wrapped = Annotated[
    Evicting, PlainValidator(_inner_strategy), PlainSerializer(_as_mapping), Field(validate_default=True)
]
