"""`Wrapped`, the type of a field that holds another strategy, and the defaults of any field that holds a `_target_`."""

from collections.abc import Mapping
from typing import Annotated, Any, get_args

from pydantic import BaseModel, Field, PlainSerializer, PlainValidator, ValidationInfo

from harness.cache.registry import find_strategy
from harness.cache.strategies.base import Evicting, PromptScored, Strategy
from harness.errors import InputError
from harness.files.user_code import plain_target
from harness.schema import roles_of

# The inner strategy is given the outer one's, since its score and its checks may depend on them.
_INHERITED = ("budget", "ratio", "threshold", "schedule", "interval")
_OUTER_KEYS = (*_INHERITED, "allocation", "positions", "bits", "name")


def with_defaults(owner: type[BaseModel], values: Mapping[str, Any], seed: object) -> dict[str, Any]:
    """Lays each mapping over its field's default, unless it names another `_target_`. `seed` is the run's."""
    laid = dict(values)
    for name, field in owner.model_fields.items():
        if _holds_bare_strategy(field.rebuild_annotation()):
            raise InputError(
                f"{owner.__name__}.{name} holds a strategy, which a run can save only in a field of the type "
                f"harness.cache.Wrapped. Declare it as in `{name}: Wrapped = KeyDiff()`."
            )
        if isinstance(values.get(name), Mapping) and not field.is_required():
            laid[name] = _over(field.get_default(call_default_factory=True), values[name])
        if roles_of(field).follows == "seed" and seed is not None:
            laid.setdefault(name, seed)
    return laid


def _holds_bare_strategy(annotation: Any) -> bool:
    parts = get_args(annotation)
    if any(isinstance(part, PlainValidator) and part.func is _inner_strategy for part in parts):
        return False
    return any(map(_holds_bare_strategy, parts)) if parts else Strategy in getattr(annotation, "__mro__", ())


def _over(default: Any, given: Any) -> Any:
    if isinstance(default, Evicting):
        # Only what its author set, so that a seed which was left open still follows the run's.
        set_keys = default.model_fields_set.difference(_outer_keys(type(default)))
        default = {"_target_": default.target(), **{key: getattr(default, key) for key in set_keys}}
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
        given = {key: getattr(value, key) for key in value.model_fields_set}
        values = {key: item for key, item in given.items() if key not in keys or item != outer.get(key, item)}
    elif isinstance(value, Mapping) and isinstance(value.get("_target_"), str):
        found = _evicting_class(value["_target_"])
        keys = _outer_keys(found)
        values = {key: item for key, item in value.items() if key != "_target_"}
    else:
        raise ValueError("it needs a _target_ that names a strategy, such as harness.cache.KeyDiff")
    for key in keys:
        if key in values:
            raise ValueError(f"a wrapped strategy only scores, so its {key} would have no effect; set cache.{key}")
    values |= {key: outer[key] for key in _INHERITED if key in keys and key in outer}
    inner = found.model_validate(with_defaults(found, values, (info.context or {}).get("seed")), context=info.context)
    _require_only_scores(inner)
    return inner


def _require_only_scores(inner: Evicting) -> None:
    refusal = f"a wrapped strategy only scores, so {plain_target(inner.target())} would lose its"
    hooks = [name for name in ("choose_tokens", "rewrite_states") if inner._overrides(name)]
    if isinstance(inner, PromptScored) and inner._has_layer_budget():
        hooks.append("layer_budget")
    if hooks:
        raise ValueError(f"{refusal} {hooks[0]}; subclass it, or make it the outer strategy")
    if inner._is_pyramid():
        raise ValueError(f"{refusal} pyramid; wrap SnapKV's score, and set cache.allocation=pyramid")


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
