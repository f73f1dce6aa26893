"""A config file is data: what would run code needs the user's word on the command line."""

from collections.abc import Sequence

from harness.cache import is_outside
from harness.config.layers import Layer, Tree
from harness.errors import InputError


def require_trust(layers: Sequence[Layer], cells: Sequence[Tree]) -> None:
    """Call this before any strategy is imported."""
    for key, runs_code in (("model.trust_remote_code", bool), ("cache._target_", is_outside)):
        source = next((layer for layer in reversed(layers) if key in layer.axes), None)
        if source is None or source.file is None:
            continue
        group, leaf = key.split(".")
        for value in (cell[group].get(leaf) for cell in cells):
            if value in source.axes[key].values and runs_code(value):
                typed = f"{key}={'true' if value is True else value}"
                raise InputError(
                    f"{source.file} sets {typed}, which runs code from outside the harness.\n"
                    f"If you trust that code, add --trust-code, or type {typed} yourself."
                )
