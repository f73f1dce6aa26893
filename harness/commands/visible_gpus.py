"""Shows submitit's local workers the GPUs that their caller sees. It must import no torch.

That launcher hides every GPU from a worker, or shows it those that its user had hidden.
"""

import os
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def with_visible_gpus(work: Callable[[int], T], most: int | None) -> Callable[[int], T]:
    """Wraps `work` so that it runs on this process's GPUs, or on the first `most` of them."""
    import cloudpickle  # submitit's own, which can send a class that a user's script defines

    visible = os.environ.get(_VARIABLE)
    if most is not None:
        visible = ",".join(map(str, range(most)) if visible is None else visible.split(",")[:most])
    # CUDA reads the variable once, and unpickling the work imports libraries that make it do so.
    return partial(_run, visible, cloudpickle.dumps(work))


def _run(visible: str | None, pickled_work: bytes, number: int) -> Any:
    os.environ.pop(_VARIABLE, None)
    if visible is not None:
        os.environ[_VARIABLE] = visible
    return pickle.loads(pickled_work)(number)
