"""Users' own logits processors."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from harness.errors import InputError, RunError
from harness.user_code import cause_of, import_target, is_user_code


class Processors:
    """One response's processors. They are built for it alone, so each may keep a state."""

    def __init__(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self._built = [_build(f"sampling.processors.{name}", entry) for name, entry in entries.items()]
        self.last_scores: Tensor | None = None  # verification reads these, since a second call could change a state

    def __call__(self, input_ids: Tensor, scores: Tensor, seed: int) -> Tensor:
        with _seeded(seed, scores.device):
            for processor in self._built:
                processed = processor(input_ids, scores)
                if not isinstance(processed, Tensor) or processed.shape != scores.shape:
                    name = type(processor).__name__
                    raise RunError(f"The logits processor {name} must return scores of the shape {[*scores.shape]}.")
                scores = processed.float()
        self.last_scores = scores
        return scores


def _processor_class(key: str, target: str) -> type[LogitsProcessor]:
    found = import_target(f"{key}._target_", target) if is_user_code(target) else None
    if not (isinstance(found, type) and issubclass(found, LogitsProcessor)):
        raise InputError(
            f"{key}._target_={target} is no logits processor. "
            "Name a subclass of transformers.LogitsProcessor as module.Class."
        )
    return found


def _build(key: str, entry: Mapping[str, Any]) -> Any:
    arguments = copy.deepcopy(dict(entry))
    target = arguments.pop("_target_")
    found = _processor_class(key, target)
    try:
        return found(**arguments)
    except Exception as error:  # the user's code
        raise InputError(f"{key}: {target} cannot be built with these arguments: {cause_of(error)}") from error


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Makes a processor's own draws from torch depend on neither the batch nor what ran before."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in gpus)):
            generator.manual_seed(seed)
        yield
