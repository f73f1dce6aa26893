"""Takes a group of runs that share batches through the engine: sizes the batch, warms up, and recovers from errors."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from harness.analysis.baselines import Pair
from harness.cache import GROUP, Full, Recompute, Retention, Strategy
from harness.cache.retention import shared_retention
from harness.contention import foreign_gpu_bytes
from harness.devices import is_out_of_memory, release
from harness.engine.backends.base import Backend
from harness.engine.draws import default_draws
from harness.engine.loaded_model import LoadedModel
from harness.engine.models.checkpoint import PositionScheme
from harness.errors import OUTPUT_LOST
from harness.files.user_code import exit_as_failure
from harness.providers.local.driver import RunHooks, Script, engine_driver
from harness.providers.local.in_batch import InBatchComparison
from harness.providers.local.memory import BatchLimits
from harness.providers.local.scheduler import PrefixCache, Scheduler
from harness.records import PromptSpan
from harness.runner.observer import Observer
from harness.runner.plan import PlannedRun, batch_groups
from harness.runner.recorder import RunRecorder, Setup
from harness.settings.run import chunk_tokens

_NEW_TOKENS = 3
# Small enough that a short stream is evicted from.
_SMALL_CACHE = {"budget": 16, "sinks": 4}
_SHORT_STREAM = 20
_QUANTISED_STREAM = GROUP + 2
# About what a step feeds when a batch of prompts enters.
_TOKENS_A_ROW = 80
_FEWEST_TOKENS = 256


class GroupRunner:
    def __init__(self, model: LoadedModel, runs: Sequence[PlannedRun], limits: BatchLimits, observer: Observer) -> None:
        """`runs` are all that the model has left to do."""
        self._model = model
        self._runs = runs
        self._limits = limits
        self._observer = observer
        self._reserves = model.compute_path == "cuda_graphs"
        self._warm_up()

    def run(self, recorders: Sequence[RunRecorder], activity: str, pairs: Sequence[Pair] = ()) -> None:
        """Runs the group, and on the way compares what it can of these `pairs`.

        After an error the runs go on from their journals. A comparison that failed is left for later. If memory ran
        out, they do without a reservation, and then take smaller batches. Otherwise they go in two halves, until
        only the run at fault has failed.
        """
        recorders = [recorder for recorder in recorders if recorder.is_open]
        if not recorders:
            return
        group = [recorder.run for recorder in recorders]
        rows = self._limits.rows(group)
        comparison = InBatchComparison(self._model, group, pairs, self._observer)
        try:
            self._observer.working_on(activity)
            with exit_as_failure():
                self._attempt(recorders, rows, comparison)
            return
        except OUTPUT_LOST:
            raise
        except Exception as error:
            exhausted = is_out_of_memory(error)
            frees_room = exhausted and self._reserves
            backs_off = exhausted and rows > 1 and recorders[0].run.driver.shares_batches
            if len(recorders) == 1 and not (frees_room or backs_off):
                key = "runner.batch_size" if rows > 1 else "runner.chunk_size or cache.budget"
                recorders[0].fail(error, f"\nMemory ran out. Lower {key}." if exhausted else "")
                return

        was_comparing = comparison.has_failed
        del comparison
        release()  # out here, where the error no longer holds the batch's tensors
        if was_comparing:
            self.run(recorders, activity)
        elif frees_room:
            self._reserves = False
            self.run(recorders, activity, pairs)
        elif backs_off:
            self._limits.lower(group, rows // 2)
            for recorder in recorders:
                recorder.note(f"Warning: memory ran out in a batch of {rows}, so batches now hold {rows // 2}.")
            self._warm_up()
            self.run(recorders, activity, pairs)
        else:
            half = len(recorders) // 2
            self.run(recorders[:half], activity, pairs)
            self.run(recorders[half:], activity, pairs)

    def _warm_up(self) -> None:
        runs_with_rows = []
        for group in batch_groups(self._runs):
            rows = self._limits.rows(group)
            runs_with_rows += [(run, rows) for run in group]
        warm_up(self._model, runs_with_rows)

    def _attempt(self, recorders: Sequence[RunRecorder], rows: int, comparison: InBatchComparison) -> None:
        group = [recorder.run for recorder in recorders]
        first = group[0]
        strategy = first.spec.cache
        backend = self._model.backend(strategy)
        limit = self._limits.of(group)
        journals = {recorder: recorder.begin(engine_setup(self._model, recorder.run), limit) for recorder in recorders}
        unfinished = [recorder for recorder in recorders if recorder.is_open]

        hooks = {
            recorder: RunHooks(
                partial(backend.new_cache, recorder.run.spec.cache.retention()),
                recorder.record,
                recorder.note,
                journals[recorder],
                shared_batch=len(unfinished) > 1,
                show_prompt=self._observer.prompted if recorder.run.spec.runner.verbose else None,
                draws=recorder.manifest.draws,
            )
            for recorder in unfinished
        }
        scripts_by_prompt = (_claimed_scripts(hooks, part, comparison) for part in recorders[0].parts)

        retention = _prefix_retention(group)
        prefix_cache = None
        if retention is not None:
            prefix_cache = PrefixCache(engine_driver(first).common_prefix(), partial(backend.new_cache, retention))
        engine = self._model.engine(strategy, first.spec.runner.chunk_size)
        with _reserving(backend, self._limits.reservations(group, rows) if self._reserves else ()):
            # After a resume, fewer conversations may share a prompt, and so a batch holds more prefills.
            for fitting, prompts in itertools.groupby(
                filter(None, scripts_by_prompt), lambda scripts: self._limits.rows(group, sharers=len(scripts))
            ):
                prints_tokens = first.spec.runner.stream
                Scheduler(engine, prompts, self._observer, prints_tokens, prefix_cache, comparison).run(fitting)


def _claimed_scripts(hooks: Mapping[RunRecorder, RunHooks], part: int, comparison: InBatchComparison) -> list[Script]:
    """Claims one part of each run, once the batch has room for it."""
    claimed = [
        (recorder.run, number, engine_driver(recorder.run).converse(number, of_run))
        for recorder, of_run in hooks.items()
        for number in recorder.claim(recorder.run.driver.parts[part])
    ]
    comparison.expect(claimed)
    return [script for _, _, script in claimed]


@contextmanager
def _reserving(backend: Backend, reservations: Iterable[tuple[Retention, int, int]]) -> Iterator[None]:
    with ExitStack() as stack:
        for retention, caches, tokens in reservations:
            stack.enter_context(backend.reserving(retention, caches, tokens))
        yield


def _prefix_retention(runs: Sequence[PlannedRun]) -> Retention | None:
    """The retention of the prefixes that a group shares, or None if it shares none."""
    strategy = runs[0].spec.cache
    # `recompute` keeps no keys that could be shared, and an encoder's depend on what follows.
    if (
        not runs[0].driver.shares_batches
        or isinstance(strategy, Recompute)
        or engine_driver(runs[0]).checkpoint.is_encoder_decoder
    ):
        return None
    retention = strategy.retention()
    if retention.shares_prefill:
        return shared_retention([run.spec.cache.retention() for run in runs])
    return None if retention.compressor else retention


def engine_setup(model: LoadedModel, run: PlannedRun) -> Setup:
    backend = model.backend(run.spec.cache)
    devices = model.devices  # not the model itself, which a recorder would then keep in memory
    return Setup(
        backend=backend.name,
        attention=backend.kernel,
        compute_path=model.compute_path,
        weights_bytes=model.weights_bytes,
        placement=model.placement,
        notes=model.notes,
        runs_in_process=True,
        foreign_gpu_bytes=lambda: sum(map(foreign_gpu_bytes, devices)),
    )


def warm_up(model: LoadedModel, runs: Sequence[tuple[PlannedRun, int]]) -> None:
    """Rehearses all of a model's runs, so that none pays for the first use of a kernel or a buffer.

    Each comes with its batch's rows.
    """
    run_by_kind = {_kind_of_work(run): run for run, _ in runs}
    for kind, run in run_by_kind.items():
        cache = run.spec.cache
        small = cache.model_copy(update={key: size for key, size in _SMALL_CACHE.items() if getattr(cache, key, 0)})
        tokens = _QUANTISED_STREAM if cache.retention().bits else _SHORT_STREAM
        _once(model, kind, partial(_rehearse, model, run, small, rows=1, tokens=tokens))

    if model.compute_path == "fused":  # its kernels are the same for every shape, and keep no buffers
        return
    widest, rows = max(runs, key=lambda pair: pair[1])
    # Rows that share a prompt feed it once.
    fewest = chunk_tokens("auto", 1) if widest.spec.runner.chunk_size == "auto" else _FEWEST_TOKENS
    fed = max(fewest, _TOKENS_A_ROW * min(rows, widest.driver.conversation_count))
    _once(model, (rows, fed), partial(_rehearse, model, widest, Full(), rows, tokens=max(2, fed // rows)))


def _once(model: LoadedModel, kind: object, rehearsal: Callable[[], None]) -> None:
    if kind not in model.rehearsed:
        model.rehearsed.add(kind)
        # The run that it stands for meets the same error, and records it.
        with suppress(Exception), exit_as_failure():
            rehearsal()


def _kind_of_work(run: PlannedRun) -> tuple[object, ...]:
    cache = run.spec.cache
    retention = cache.retention()
    sampling = run.spec.sampling
    return (
        type(cache),
        tuple(run.spec.plugins.values()),  # such as its press
        retention.schedule,
        retention.renumbers,
        retention.bits,
        run.spec.task.kind,
        sampling.temperature != 0,
        sampling.top_p < 1,
        sampling.typical_p < 1,
        bool(sampling.top_n_sigma or sampling.epsilon_cutoff or sampling.eta_cutoff),
        tuple(entry["_target_"] for entry in sampling.processors.values()),
        sampling.num_beams,
    )


def _rehearse(model: LoadedModel, run: PlannedRun, strategy: Strategy, rows: int, tokens: int) -> None:
    chunk_size = run.spec.runner.chunk_size
    context = PositionScheme.of(engine_driver(run).checkpoint.config).context
    tokens = min(tokens, max(chunk_tokens(chunk_size, rows), _QUANTISED_STREAM), context - _NEW_TOKENS)
    ids = list(itertools.islice(itertools.cycle(model.sample_ids), tokens))
    backend = model.backend(strategy)
    engine = model.engine(strategy, chunk_size)
    for _ in range(rows):
        cache = backend.new_cache(strategy.retention())
        cache.prompts = [PromptSpan(0, tokens)]
        engine.submit(engine_driver(run).rehearsal(cache, ids, _NEW_TOKENS, default_draws(model.device.type)))
    for _ in engine.events():
        pass
