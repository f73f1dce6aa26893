"""Builds a press from its `_target_` and arguments, and refuses one that does more than score."""

import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any, get_type_hints

from pydantic import ConfigDict, ValidationError, create_model

from harness.errors import InputError, is_importable
from harness.files.user_code import cause_of, exit_as_failure, import_target, plain_target
from harness.wording import suggest

KEY = "cache.press"
_RATIO = "compression_ratio"
_IMPORTED_BY_KVPRESS = ("cachetools", "datasets", "fire", "requests")
_INSTALL = "pip install '.[kvpress]' && pip install --no-deps kvpress==0.5.5"

# The presses that are no scorers, and what does their job here. A subclass comes before its base.
_EQUIVALENTS = {
    "AdaKVPress": "Name the press inside it, and add cache.allocation=heads",
    "CriticalAdaKVPress": "The nearest is kvpress.CriticalKVPress with cache.allocation=heads",
    "DecodingPress": "Name the press inside it, and add cache.schedule=periodic, cache.budget and cache.interval",
    "PrefillDecodingPress": "Name the press inside it, and add cache.schedule=periodic",
    "DMSPress": "Name the press inside it, and add cache.threshold",
    "KVzipPress": "Use cache=kvzip",
    "ChunkKVPress": "Use the plug-in in examples/chunkkv.py",
    "MergingPress": "Use the plug-in in examples/merging.py",
}
_AS_PLUG_IN = "Write it as a harness.cache.PromptScored, which can also choose and rewrite the tokens that stay"


def require_kvpress() -> None:
    if not all(map(is_importable, ("kvpress", *_IMPORTED_BY_KVPRESS))):
        raise InputError(
            f"a press needs kvpress, which is not installed. In the harness's checkout, run `{_INSTALL}`. "
            "Without --no-deps, pip would downgrade transformers and pandas"
        )


def build_press(settings: Mapping[str, Any], ratio: float) -> Any:
    """The errors' last sentences have no full stop, as those of any validator."""
    press = _built(settings, KEY, {_RATIO: ratio})
    _require_only_scores(type(press), settings)
    try:
        press.compression_ratio = ratio
    except AttributeError:
        raise InputError(f"{_named(settings, KEY)} has a {_RATIO} that cannot be set") from None
    return press


def classes_in(value: object, key: str = KEY) -> Iterator[type]:
    """Yields the class of a press, and then those of the presses inside it."""
    if isinstance(value, Mapping) and "_target_" in value:
        yield _scorer_class(value, key)
    for name, item in _items(value):
        yield from classes_in(item, f"{key}.{name}")


def is_kind_of(found: type, names: tuple[str, ...]) -> bool:
    """Tells whether a class is one of kvpress's presses with these names, or a subclass."""
    return any(base.__name__ in names and base.__module__.startswith("kvpress.") for base in found.__mro__)


def _items(value: object) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _named(settings: Mapping[str, Any], key: str) -> str:
    return f"{key}._target_={plain_target(settings['_target_'])}"


def _scorer_class(settings: Mapping[str, Any], key: str) -> type:
    import kvpress

    target = settings.get("_target_")
    if not isinstance(target, str):
        raise InputError(f"{key}._target_ must name a press, such as kvpress.SnapKVPress")
    package, _, name = target.replace(":", ".").rpartition(".")
    if not package or (package == "kvpress" and not hasattr(kvpress, name)):
        offered = [f"kvpress.{each}" for each in dir(kvpress) if each.endswith("Press")]
        hint = suggest(f"kvpress.{name}", offered).removesuffix(".")
        raise InputError(f"{key}._target_={target} is not one of kvpress's presses. {hint}")
    found = import_target(f"{key}._target_", target)
    if not (isinstance(found, type) and issubclass(found, kvpress.BasePress)):
        raise InputError(f"{_named(settings, key)} is no press. Subclass kvpress.ScorerPress, and give it a score")
    if not issubclass(found, kvpress.ScorerPress):
        advice = _EQUIVALENTS.get(found.__name__, _AS_PLUG_IN)
        raise InputError(
            f"{_named(settings, key)} is no ScorerPress: it changes transformers' cache by itself, where the harness "
            f"needs a score for each token. {advice}"
        )
    return found


def _require_only_scores(found: Any, settings: Mapping[str, Any]) -> None:
    """Only the outermost press is checked, since kvpress too calls no more than the `score` of one inside it."""
    from kvpress import PyramidKVPress, ScorerPress

    for method in ("compress", "forward_hook", "__call__"):
        if getattr(found, method) not in (getattr(ScorerPress, method), getattr(PyramidKVPress, method)):
            raise InputError(
                f"{_named(settings, KEY)} has a `{method}` of its own, and the harness calls only its `score`. "
                f"{_AS_PLUG_IN}"
            )
    if found.score is ScorerPress.score:
        raise InputError(f"{_named(settings, KEY)} has no `score`. Subclass it, and give it one")


def _built(settings: Mapping[str, Any], key: str, ours: Mapping[str, float]) -> Any:
    """`ours` are the arguments that the harness gives, where the class takes them."""
    found = _scorer_class(settings, key)
    parameters = inspect.signature(found).parameters.values()
    named = {each.name: each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
    choices = [name for name in named if not name.startswith("_") and name not in ours]
    # A press such as CriticalKVPress keeps its ratio in the press inside it.
    passed_on = ours if isinstance(getattr(found, _RATIO, None), property) else {}
    hints = _type_hints(found)

    arguments: dict[str, Any] = {name: value for name, value in ours.items() if name in named}
    for name, value in settings.items():
        inner_key = f"{key}.{name}"
        if name == "_target_":
            continue
        if name in ours:
            raise InputError(f"{inner_key} is set by the harness. Use cache.ratio={value}")
        if name not in choices and not takes_any:
            hint = suggest(name, choices).removesuffix(".") if choices else "It takes none"
            if _lacks_decorator(found, name):
                hint = "Put @dataclass above the class that declares it"
            raise InputError(f"{inner_key} is no argument of {found.__name__}. {hint}")
        if value is None and name in named and named[name].default is None:
            arguments[name] = None
        else:
            arguments[name] = _argument(value, hints.get(name, Any), inner_key, passed_on)
    for name in choices:
        if name not in arguments and named[name].default is inspect.Parameter.empty:
            leaf = f"{name}._target_" if _is_press_type(hints.get(name)) else name
            raise InputError(f"{key}.{leaf} needs a value, for {found.__name__}")
    try:
        with exit_as_failure():
            return found(**arguments)
    except Exception as error:  # the constructor may be a user's
        raise InputError(f"{_named(settings, key)} cannot be built: {cause_of(error).removesuffix('.')}") from error


def _lacks_decorator(found: type, field: str) -> bool:
    """A subclass of a dataclass passes for one, but its own fields become arguments only by the decorator."""
    plain = (base for base in found.__mro__ if not vars(base).keys() & {"__dataclass_fields__", "__init__"})
    return any(field in inspect.get_annotations(base) for base in plain)


def _type_hints(found: Any) -> dict[str, Any]:
    try:
        return get_type_hints(found.__init__)
    except NameError:  # a name that is imported only for type checkers
        return {}


def _is_press_type(hint: object) -> bool:
    return isinstance(hint, type) and is_kind_of(hint, ("BasePress",))


def _argument(value: Any, hint: Any, key: str, ours: Mapping[str, float]) -> Any:
    if _is_press_type(hint) or (isinstance(value, Mapping) and "_target_" in value):
        return _built(value if isinstance(value, Mapping) else {}, key, ours)
    if any(classes_in(value, key)):
        built = {name: _argument(item, Any, f"{key}.{name}", ours) for name, item in _items(value)}
        return built if isinstance(value, Mapping) else list(built.values())
    config = ConfigDict(strict=True, arbitrary_types_allowed=True)
    try:
        # Read as JSON, a list may stand for a tuple and text for a path, but no text for a number.
        checked = create_model("Argument", __config__=config, value=(hint, ...))
        return vars(checked.model_validate_json(json.dumps({"value": value})))["value"]
    except ValidationError as error:
        needs = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
        raise InputError(f"{key}={json.dumps(value)} is not valid: it must be {' or '.join(needs)}") from None
