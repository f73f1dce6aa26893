"""What a reader must know before comparing a sweep's rows."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from harness.analysis.run_state import can_evict, evicted_nothing, is_finished, schedule_of, state_of
from harness.analysis.timing import disturbance_of, disturbed_share, speed_runs, took_turns, unlike_batches_caveat
from harness.cache.strategies.base import ONCE_A_PROMPT
from harness.store.contexts import describe_missing
from harness.store.saved_run import SavedRun, missing_contexts
from harness.wording import counted, listed


def run_caveats(runs: Sequence[SavedRun], labels: Mapping[str, str]) -> Iterator[str]:
    waiting = {run.run_id for run in runs if run.manifest.status == "pending" and not run.turns}
    names = defaultdict(list)
    for run in runs:
        if run.run_id not in waiting:
            for caveat in (*_of_the_cache(run), *_of_the_turns(run), *_of_the_devices(run)):
                names[caveat].append(labels[run.run_id])
    for caveat, affected in names.items():
        yield f"{affected[0]}: {caveat}" if len(affected) == 1 else f"For each of {listed(affected)}: {caveat}"
    if waiting:
        yield f"{len(waiting):,} of {counted(len(runs), 'run')} did not start."
    missing = missing_contexts(runs)
    if missing:
        yield f"{describe_missing(missing)} Until then, the turns table lacks any such text."
    yield from _above_the_budget(runs)
    yield from _unlike_schedules(runs)
    if not took_turns(runs):
        yield (
            "These runs of task=speed were not all timed in turns, so a change in the machine may have moved them "
            "apart. To compare them, run them in one command into a new folder."
        )
    yield from _cut_prompts(runs)
    local = [run for run in runs if run.capabilities.has_cache]
    served = [run for run in runs if not run.capabilities.has_cache and run.turns]
    yield from _unlike_tokens(local)
    yield from _unlike_back_ends(local)
    yield from _unlike_compute_paths(local)
    yield from _unlike_machines(local)
    yield from _unlike_machines(served)
    yield from _unlike_served_models(served)


def own_time_caveats(runs: Sequence[SavedRun], labels: Mapping[str, str]) -> Iterator[str]:
    """What disturbs the runs' own times and peak memory, and not their paired timing."""
    local = [run for run in runs if run.capabilities.has_cache]
    served = [run for run in runs if not run.capabilities.has_cache and run.turns]
    yield from busy_machine(runs, labels)
    yield from _unlike_batches([run for run in local if not speed_runs([run])])
    yield from _served_times(served, bool(local))
    if any(process.workers_on_machine > 1 for run in runs if run.turns for process in run.manifest.processes):
        yield "Workers shared a machine, so a run's times depend on what ran beside it."
    yield from _unsteady_peaks(runs)


def idle_gpus(placement: Mapping[str, int], asked: int) -> str | None:
    used = sum(place.startswith("cuda") for place in placement)
    return f"the layers filled only {used} of the {asked} GPUs in model.num_gpus." if 0 < used < asked else None


def _of_the_cache(run: SavedRun) -> Iterator[str]:
    if is_finished(run) and evicted_nothing(run):
        yield f"nothing was evicted, so this run tells nothing about eviction. {_how_to_evict(run)}"


def _how_to_evict(run: SavedRun) -> str:
    if run.spec.budget is None:
        return "Raise cache.ratio, or use longer input." if run.spec.threshold is None else "Raise cache.threshold."
    held = f"It held at most {_most_held(run)} tokens"
    if schedule_of(run) in ONCE_A_PROMPT:
        longest = max(turn.context_tokens for turn in run.turns)
        held = f"It compresses only prompts, and the longest had {longest} tokens"
    advice = "Lower cache.budget, or use longer input (prompts.conversation=continuous)."
    if schedule_of(run) == "periodic":
        advice = "Lower cache.budget or cache.interval, or allow longer answers."
    return f"{held}, with a budget of {run.spec.budget}. {advice}"


def _most_held(run: SavedRun) -> int:
    return max((turn.measures.cache_tokens or 0 for turn in run.turns), default=0)


def _above_the_budget(runs: Sequence[SavedRun]) -> Iterator[str]:
    # Where all grow by their interval, that favours none of them.
    all_grow = all(run.spec.interval for run in runs if can_evict(run))
    limits = {run: (run.spec.budget or math.inf) + (run.spec.interval or 0) * all_grow for run in runs}
    above = [run for run in runs if _most_held(run) > limits[run]]
    if not above:
        return
    caches = listed(list(dict.fromkeys(run.manifest.method for run in above)))
    caveat = f"{caches} held up to {max(map(_most_held, above)):,} tokens, which is more than the budget."
    reasons = (
        "A periodic cache grows by cache.interval before it compresses again."
        if run.spec.interval and not _reads_past_budget(run)
        else "Such a cache reads a prompt whole before it compresses."
        for run in above
    )
    seeing = (run for run in above if run.spec.schedule != "before_question" and _reads_past_budget(run))
    read_ahead = (run.task.read_ahead_caveat for run in seeing)
    yield " ".join([caveat, *dict.fromkeys(reasons), *dict.fromkeys(filter(None, read_ahead))])


def _reads_past_budget(run: SavedRun) -> bool:
    return any(turn.context_tokens > (run.spec.budget or math.inf) for turn in run.turns)


def _unlike_schedules(runs: Sequence[SavedRun]) -> Iterator[str]:
    caches = defaultdict(list)
    for run in runs:
        if can_evict(run) and run.spec.ratio != 0 and schedule_of(run):
            caches[schedule_of(run)].append(run.manifest.method)
    if len(caches) > 1:
        arms = [f"{schedule} for {listed(list(dict.fromkeys(names)))}" for schedule, names in caches.items()]
        yield (
            f"These runs evict on different schedules: {'; '.join(arms)}. A cache that evicts later has read more "
            "when it chooses. To compare the methods alone, give them all one cache.schedule."
        )


def _cut_prompts(runs: Sequence[SavedRun]) -> Iterator[str]:
    cuts = [[turn.cut_tokens for turn in run.turns] for run in runs if is_finished(run)]
    most = max((max(tokens, default=0) for tokens in cuts), default=0)
    if most:
        count = max(sum(map(bool, tokens)) for tokens in cuts)
        caveat = f"Up to {most:,} tokens were cut from the middle of {counted(count, 'prompt')} (see cut_tokens)."
        yield f"{caveat} The runs were not all cut alike." if len(set(map(sum, cuts))) > 1 else caveat


def _of_the_turns(run: SavedRun) -> Iterator[str]:
    turns = run.turns
    if not run.is_done:
        yield f"its status is {run.manifest.status}, so its figures cover only {len(turns)} turns."
    elif not is_finished(run):
        yield f"its journal {state_of(run)}, so its figures cover only those. `resume` makes the rest again."
    overflows = [turn for turn in run.task.evaluated_turns(turns) if turn.finish_reason == "overflow"]
    cut = sum(turn.is_cut_short for turn in overflows)
    if len(overflows) > cut:
        yield (
            f"{len(overflows) - cut} of {len(turns)} turns overflowed the context. "
            "Its figures cover only what came before, so they do not compare with a run that went on."
        )
    if cut:
        yield f"in {cut} of {len(turns)} turns the answer ran into the context, and counts as one that was cut short."
    dropped = max((turn.dropped_turns for turn in turns), default=0)
    if dropped:
        yield f"up to {dropped} earlier turns were dropped to fit the context."
    past_context = sum(turn.past_context for turn in turns)
    if past_context:
        yield f"{past_context} of {len(turns)} turns ran past the trained context."
    guarded = sum(turn.measures.guarded_tokens or 0 for turn in turns)
    if guarded:
        yield (
            f"the logits of {guarded} tokens held NaN or infinity (see guarded_tokens). "
            "Check the weights, or try a wider model.dtype."
        )


def _of_the_devices(run: SavedRun) -> Iterator[str]:
    devices = dict.fromkeys(process.device for process in run.manifest.processes)
    if len(devices) > 1:
        yield f"it ran on {' and then '.join(devices)}, so its times and peaks are a mixture."
    placement = run.manifest.placement or {}
    offloaded = placement.get("disk", 0)
    if run.manifest.device != "cpu":
        offloaded += placement.get("cpu", 0)
    if offloaded:
        share = offloaded / sum(placement.values())
        yield f"{share:.0%} of the weights were offloaded, and its times include fetching them."
    idle = idle_gpus(placement, run.spec.model.num_gpus)
    if idle:
        yield idle


def busy_machine(runs: Sequence[SavedRun], labels: Mapping[str, str]) -> Iterator[str]:
    disturbed = [run for run in runs if disturbance_of(run)]
    if not disturbed:
        return
    worst = max(disturbed, key=lambda run: disturbed_share(run) or 0)
    caveat = f"The machine was busy during {labels[worst.run_id]}: {disturbance_of(worst)}."
    whose = f"{len(disturbed)} runs were disturbed, so their" if len(disturbed) > 1 else "Its"
    yield f"{caveat} {whose} own times may be too long."


def _unlike_tokens(runs: Sequence[SavedRun]) -> Iterator[str]:
    scoring = [run for run in runs if run.task.has_column("perplexity")]
    if any(run.manifest.dtype != "float32" for run in scoring):
        yield "In 16 bits, rounding can move a perplexity as far as a cache does. Check it with model.dtype=float32."
    if len({run.task.first_scored for run in scoring}) > 1:
        yield "These runs differ in task.score_from, so their perplexities cover other tokens and do not compare."
    if len({run.manifest.draws for run in runs if run.turns and "seed" in run.spec.by_key}) > 1:
        yield (
            "Some of these runs made their random draws on the host and others on a GPU, so one seed gives them "
            "other samples. Their answers are not paired."
        )


def _unlike_batches(runs: Sequence[SavedRun]) -> Iterator[str]:
    sharing = sum(run.shared_batches for run in runs)
    if sharing:
        yield (
            f"{sharing} runs shared batches, so they have no times or peak memory of their own. "
            "To time each run alone, give runner.batch_size a number."
        )
    with_prefix_cache = {run.manifest.method for run in runs if run.used_prefix_cache}
    without = [run.manifest.method for run in runs if run.turns and run.manifest.method not in with_prefix_cache]
    if without and with_prefix_cache:
        yield (
            f"{without[0]} encoded its prompts in full, while other caches copied a part from the prefix cache, so "
            "first-token times do not compare. To time them alike, give runner.batch_size a number."
        )
    yield from filter(None, [unlike_batches_caveat(runs)])


def _unlike_back_ends(runs: Sequence[SavedRun]) -> Iterator[str]:
    backends: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        if run.turns:
            backends[run.manifest.model].add(str(run.manifest.backend))
    for model, names in backends.items():
        if len(names) > 1:
            yield (
                f"{model} ran on the {' and the '.join(sorted(names))} back end, which differ in more than their "
                "attention kernel. The stock one feeds a conversation at a time, so compare them only at "
                "runner.batch_size=1."
            )


def _unlike_compute_paths(runs: Sequence[SavedRun]) -> Iterator[str]:
    """A check at load picks the path, so runs with the same settings may have taken different ones."""
    by_default = [run for run in runs if run.turns and run.spec.model.kernels == "auto"]
    for graphs in ("auto", False):
        paths = {run.manifest.compute_path or "torch" for run in by_default if run.spec.model.cuda_graphs == graphs}
        if len(paths) > 1:
            remedy = "model.cuda_graphs=false" if graphs else "model.kernels=torch"
            yield (
                f"These runs took the compute paths {' and '.join(sorted(paths))}, which differ in speed and memory by "
                f"themselves. To measure them alike, add {remedy}."
            )
    kernels = {run.manifest.attention for run in by_default if run.spec.model.attention == "auto"}
    if "triton" in kernels and len(kernels) > 1:
        yield (
            "Only some of these runs attended in the Triton kernel, so their times do not compare. "
            "To time them alike, add model.kernels=torch."
        )
    if {"native", "eager"} <= kernels:
        yield (
            "Some of these runs attended in torch's plain products, and others in a faster native kernel, "
            "so their times do not compare. To time them alike, add model.attention=eager."
        )


def _unlike_machines(runs: Sequence[SavedRun]) -> Iterator[str]:
    processes = [process for run in runs if run.turns for process in run.manifest.processes]
    environments = [process.environment for process in processes]
    # Only a run that uses an optional library, such as kvpress, lists it.
    differing = [
        name
        for name in dict.fromkeys(name for values in environments for name in values)
        if name not in ("gpu", "platform", "memory_bytes")
        and len({values[name] for values in environments if name in values}) > 1
    ]
    # A sweep over the CPU and a GPU differs in this on purpose.
    if len({values.get("gpu") for values in environments} - {None}) > 1:
        differing.append("gpu")
    if differing:
        yield f"These turns were not all run alike: they differ in {', '.join(differing)}. Their times may not compare."


def _unlike_served_models(served: Sequence[SavedRun]) -> Iterator[str]:
    answering = defaultdict(set)
    for run in served:
        manifest = run.manifest
        told = {"model": manifest.served_model, "weights": manifest.versions.get("server_weights")}
        for fact, name in told.items():
            if name is not None:
                answering[manifest.model, run.spec.model.url, fact].add(name)
    for (model, url, _), names in answering.items():
        if len(names) > 1:
            yield f"{url} answered for {model} with {listed(sorted(names))}, so these runs are not of one model."


def _served_times(served: Sequence[SavedRun], has_local: bool) -> Iterator[str]:
    if served and has_local:
        yield "A server's times include the network and its queue, so they do not compare with a local model's."
    if len(served) > 1 and any(run.used_prefix_cache for run in served):
        yield (
            "The server took parts of prompts from its own cache (see shared_prefill_tokens), so a later run's "
            "first-token times may be shorter for that reason alone."
        )


def _unsteady_peaks(runs: Sequence[SavedRun]) -> Iterator[str]:
    on_cpu = [run for run in runs if run.manifest.device == "cpu" and not run.shared_batches]
    models = {repr(run.spec.model) for run in on_cpu}
    if len(on_cpu) > 1 and (len(models) > 1 or any(run.largest_batch > 1 for run in on_cpu)):
        yield (
            "With batches or several models on a CPU, peak memory varies by up to a tenth from run to run. "
            "Compare cache_bytes, or use runner.batch_size=1 and one model."
        )
