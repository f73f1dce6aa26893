"""Reads other tools' names as our keys, and tells the user which those are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from harness.config.merging import Layer
from harness.config.overrides import Axis
from harness.errors import InputError
from harness.settings.other_tools import DO_SAMPLE, other_name
from harness.wording import listed

_TEMPERATURE = "sampling.temperature"


def read_named(name: str, value: object, read: Callable[[str], Axis]) -> Axis:
    """Reads a value that may have another tool's name. `read` reads the value under a key of ours."""
    other = other_name(name)
    if other is None:
        return read(name)
    axis = Axis(other.key, (_as_switch(name, value),)) if other.is_switch else read(other.key)
    return replace(axis, values=tuple(map(other.convert, axis.values)), typed_as=name)


def _as_switch(name: str, value: object) -> bool:
    word = str(value).lower()
    if word not in ("true", "false"):
        raise InputError(f"{name}={value} is not valid: it must be true or false.")
    return word == "true"


def by_key(axes: Iterable[Axis]) -> dict[str, Axis]:
    """Lets the later of two axes of one key win, unless they go by two names, which would hide that from the user."""
    found: dict[str, Axis] = {}
    for axis in axes:
        earlier = found.get(axis.key, axis)
        if earlier.typed_as != axis.typed_as:
            names = listed([one.typed_as or one.key for one in (earlier, axis)])
            raise InputError(f"{names} both set {axis.key}; keep one of them.")
        found[axis.key] = axis
    return found


def renaming_notes(layers: Sequence[Layer]) -> Iterator[str]:
    sources = [layer.axes for layer in layers]
    renamed = {axis.typed_as: _meaning(axis) for axes in sources for axis in axes.values() if axis.typed_as}
    if renamed:
        readings = [f"{name} as {meaning}" for name, meaning in renamed.items()]
        yield f"The harness reads {listed(readings)}."
    for axes in sources:
        if DO_SAMPLE in axes and _TEMPERATURE in axes:
            (samples,) = axes[DO_SAMPLE].values
            if samples and 0 in axes[_TEMPERATURE].values:
                yield "Warning: temperature=0 makes the answer greedy, although do_sample is true."
            if not samples and any(axes[_TEMPERATURE].values):
                yield "Warning: do_sample is false, which makes the answer greedy, whatever the temperature."


def _meaning(axis: Axis) -> str:
    if axis.key == DO_SAMPLE:
        return f"a {_TEMPERATURE} above 0" if axis.values[0] else f"{_TEMPERATURE}=0"
    return f"cache={axis.values[0]}" if axis.key == "cache" else axis.key
