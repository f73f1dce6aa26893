"""Runs a model before anything is timed, so that no run pays for the first use of a kernel or a buffer."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from harness.cache import GROUP, Full, Strategy
from harness.engine.beams import BeamSearch
from harness.engine.detokenizer import ResponseText
from harness.engine.draws import default_draws, random_stream
from harness.engine.jobs import Generation, Job, Limit, Scoring
from harness.engine.loaded_model import LoadedModel
from harness.engine.sampling import Sampler
from harness.models.positions import PositionScheme
from harness.planning.planner import PlannedRun
from harness.records import PromptSpan
from harness.user_code import exit_as_failure

_NEW_TOKENS = 3
# Small enough that a short stream is evicted from.
_SMALL_CACHE = {"budget": 16, "sinks": 4}
_SHORT_STREAM = 20
_QUANTISED_STREAM = GROUP + 2
# About what a step feeds when a batch of prompts enters.
_TOKENS_A_ROW = 80
_FEWEST_TOKENS = 256


def warm_up(model: LoadedModel, runs: Sequence[tuple[PlannedRun, int]]) -> None:
    """Rehearses all of a model's runs, so that their order does not matter. Each comes with its batch's rows."""
    run_by_kind = {_kind_of_work(run): run for run, _ in runs}
    for kind, run in run_by_kind.items():
        cache = run.settings.cache
        small = cache.model_copy(update={key: size for key, size in _SMALL_CACHE.items() if getattr(cache, key, 0)})
        tokens = _QUANTISED_STREAM if cache.retention().bits else _SHORT_STREAM
        _once(model, kind, partial(_rehearse, model, run, small, rows=1, tokens=tokens))

    if model.compute_path == "fused":  # its kernels are the same for every shape, and keep no buffers
        return
    widest, rows = max(runs, key=lambda pair: pair[1])
    # Rows that share a prompt feed it once.
    fed = max(_FEWEST_TOKENS, _TOKENS_A_ROW * min(rows, widest.driver.conversation_count))
    _once(model, (rows, fed), partial(_rehearse, model, widest, Full(), rows, tokens=max(2, fed // rows)))


def _once(model: LoadedModel, kind: object, rehearsal: Callable[[], None]) -> None:
    if kind not in model.rehearsed:
        model.rehearsed.add(kind)
        # The run that it stands for meets the same error, and records it.
        with suppress(Exception), exit_as_failure():
            rehearsal()


def _kind_of_work(run: PlannedRun) -> tuple[object, ...]:
    cache = run.settings.cache
    retention = cache.retention()
    sampling = run.settings.sampling
    return (
        type(cache),
        retention.schedule,
        retention.renumbers,
        retention.bits,
        run.settings.task.kind,
        sampling.temperature != 0,
        sampling.top_p < 1,
        sampling.typical_p < 1,
        bool(sampling.top_n_sigma or sampling.epsilon_cutoff or sampling.eta_cutoff),
        tuple(entry["_target_"] for entry in sampling.processors.values()),
        sampling.num_beams,
    )


def _rehearse(model: LoadedModel, run: PlannedRun, strategy: Strategy, rows: int, tokens: int) -> None:
    chunk_size = run.settings.runner.chunk_size
    context = PositionScheme.of(run.checkpoint.config).context
    tokens = min(tokens, max(chunk_size, _QUANTISED_STREAM), context - _NEW_TOKENS)
    ids = list(itertools.islice(itertools.cycle(model.sample_ids), tokens))
    backend = model.backend(strategy)
    engine = model.engine(strategy, chunk_size)
    for _ in range(rows):
        cache = backend.new_cache(strategy.retention())
        cache.prompts = [PromptSpan(0, tokens)]
        job: Job
        if run.settings.task.scores_text:
            job = Scoring(cache, ids, "eos")
        else:
            random = random_stream(0, "", 0, 0, default_draws(model.device.type))
            sampler = Sampler(run.settings.sampling.for_category(None), (), ids, random)
            text = ResponseText(run.checkpoint.tokenizer, ())
            limit = Limit(tokens + _NEW_TOKENS, "length")
            kind = BeamSearch if run.settings.sampling.num_beams > 1 else Generation
            job = kind(cache, ids, sampler, text, frozenset(), limit)
        engine.submit(job)
    for _ in engine.events():
        pass
