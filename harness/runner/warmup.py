"""Runs a model before anything is timed, so that no run pays for another's first use of a kernel or a buffer."""

import itertools
from collections.abc import Sequence

import numpy as np

from harness.cache import UNBOUNDED
from harness.engine.jobs import Generation, Job, Limit, Scoring
from harness.engine.loop import Engine
from harness.engine.model import LoadedModel
from harness.engine.positions import PositionScheme
from harness.engine.sampling import Sampler
from harness.engine.text import ResponseText
from harness.runner.plan import PlannedRun

_PROMPT_TOKENS, _NEW_TOKENS = 96, 3
# Small enough that the warm-up's prompt is evicted from.
_SMALL_CACHE = {"budget": 64, "sinks": 4}


def warm_up(model: LoadedModel, runs: Sequence[PlannedRun]) -> None:
    """Tries each kind of work in the sweep once, all before the first run, so that their order does not matter."""
    kinds = {
        (type(cache), cache.retention().renumbers, run.settings.task.kind, run.settings.sampling.temperature > 0): run
        for run in runs
        for cache in [run.settings.cache]
    }
    for run in kinds.values():
        cache = run.settings.cache
        cache = cache.model_copy(update={key: size for key, size in _SMALL_CACHE.items() if getattr(cache, key, 0)})
        backend, retention = model.backend(cache), cache.retention()
        context = PositionScheme.of(run.checkpoint.config).context
        ids = list(itertools.islice(itertools.cycle(model.sample_ids), min(_PROMPT_TOKENS, context - _NEW_TOKENS)))
        engine = Engine(backend, model.device, chunk_size=UNBOUNDED)
        for _ in range(min(2, int(run.settings.runner.batch_size))):
            job: Job
            if run.settings.task.kind == "score":
                job = Scoring(backend.new_cache(retention), ids[: _SMALL_CACHE["budget"] + _NEW_TOKENS], "eos")
            else:
                sampler = Sampler(run.settings.sampling, (), ids, np.random.default_rng(0))
                text, limit = ResponseText(run.checkpoint.tokenizer, ()), Limit(len(ids) + _NEW_TOKENS, "length")
                job = Generation(backend.new_cache(retention), ids, sampler, text, frozenset(), limit)
            engine.submit(job)
        for _ in engine.events():
            pass
