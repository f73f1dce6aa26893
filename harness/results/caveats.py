"""What a reader must know before comparing a sweep's rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from harness.results.labels import run_labels
from harness.store.saved_run import SavedRun, attempts_of, draws_of, environment


def caveats(runs: Sequence[SavedRun]) -> list[str]:
    notes = []
    for run, label in zip(runs, run_labels([run.manifest for run in runs]), strict=True):
        measures = [turn["measures"] for turn in run.turns]
        if run.manifest["status"] != "done":
            notes.append(
                f"{label}: its status is {run.manifest['status']}, so its figures cover only {len(run.turns)} turns."
            )
        budget = run.manifest["settings"].get("cache.budget")
        if (
            budget is not None
            and run.manifest["status"] == "done"
            and not any(turn["evicted_tokens"] for turn in measures)
        ):
            notes.append(
                f"{label}: nothing was evicted, so this run tells nothing about eviction. It held at most "
                f"{max(turn['cache_tokens'] for turn in measures)} tokens, with a budget of {budget}. "
                "Lower cache.budget, or use longer input (prompts.conversation=continuous)."
            )
        if budget is not None and (most := max((turn["cache_tokens"] for turn in measures), default=0)) > budget:
            question = " It has read a trial's question by then, which the other caches have not." * (
                run.task == "recall"
            )
            notes.append(
                f"{label}: it held up to {most:,} tokens, with a budget of {budget}, since it reads a prompt whole "
                f"before it compresses.{question}"
            )
        if overflows := sum(turn["finish_reason"] == "overflow" for turn in run.turns):
            notes.append(
                f"{label}: {overflows} of {len(run.turns)} turns overflowed the context. "
                "Its figures cover only what came before, so they do not compare with a run that went on."
            )
        if dropped := max((turn["dropped_turns"] for turn in run.turns), default=0):
            notes.append(f"{label}: up to {dropped} earlier turns were dropped to fit the context.")
        if len(devices := dict.fromkeys(attempt["device"] for attempt in attempts_of(run.manifest))) > 1:
            notes.append(f"{label}: it ran on {' and then '.join(devices)}, so its times and peaks are a mixture.")
        if past := sum(turn["past_context"] for turn in run.turns):
            notes.append(f"{label}: {past} of {len(run.turns)} turns ran past the trained context.")
        if offloaded := _offloaded_share(run):
            notes.append(
                f"{label}: {offloaded:.0%} of the weights were offloaded, and its times include fetching them."
            )
        if idle := idle_gpus(run.manifest.get("placement") or {}, run.manifest["settings"]["model.num_gpus"]):
            notes.append(f"{label}: {idle}")
        if guarded := sum(turn["guarded_tokens"] for turn in measures):
            notes.append(
                f"{label}: the logits of {guarded} tokens held NaN or infinity (see guarded_tokens). "
                "Check the weights, or try a wider model.dtype."
            )
    return notes + _sweep_caveats(runs)


def idle_gpus(placement: Mapping[str, int], asked: int) -> str | None:
    used = sum(place.startswith("cuda") for place in placement)
    return f"the layers filled only {used} of the {asked} GPUs in model.num_gpus." if 0 < used < asked else None


def _offloaded_share(run: SavedRun) -> float:
    sizes: dict[str, int] = run.manifest.get("placement") or {}
    away = sizes.get("disk", 0) + (sizes.get("cpu", 0) if run.manifest["device"] != "cpu" else 0)
    return away / sum(sizes.values()) if away else 0.0


def _loaded_as(run: SavedRun) -> str:
    """Equal for runs that use one load of a model."""
    return str(sorted(item for item in run.manifest["settings"].items() if item[0].startswith("model.")))


def _sweep_caveats(runs: Sequence[SavedRun]) -> list[str]:
    notes = []
    if any(run.task == "score" and run.manifest["dtype"] != "float32" for run in runs):
        notes.append(
            "In 16 bits, rounding can move a perplexity as far as a cache does. Check it with model.dtype=float32."
        )
    if len({run.settings["task.score_from"] for run in runs if run.task == "score"}) > 1:
        notes.append(
            "These runs differ in task.score_from, so their perplexities cover other tokens and do not compare."
        )
    if len({draws_of(run.manifest) for run in runs if run.turns and "seed" in run.settings}) > 1:
        notes.append(
            "Some of these runs made their random draws on the host and others on a GPU, so one seed gives them "
            "other samples. Their answers are not paired."
        )
    sharing = [any(turn.get("shared_batch") for turn in run.turns) for run in runs]
    if any(sharing):
        notes.append(
            f"{sum(sharing)} runs shared batches, so their times and peak memory are the batch's. "
            "To time each run alone, give runner.batch_size a number."
        )
    copies = {
        run.manifest["cache"]: any(turn["measures"].get("shared_prefill_tokens") for turn in run.turns) for run in runs
    }
    if any(copies.values()) and (lacking := [cache for cache, copied in copies.items() if not copied]):
        notes.append(
            f"{lacking[0]} encoded its prompts in full, while other caches copied a part, so first-token times do "
            "not compare. To time them alike, give runner.batch_size a number."
        )
    notes += _uneven_batches(runs) + _uneven_backends(runs) + _uneven_paths(runs) + _uneven_machines(runs)
    on_cpu = [run for run, shares in zip(runs, sharing, strict=True) if run.manifest["device"] == "cpu" and not shares]
    batched = any(run.largest_batch > 1 for run in on_cpu)
    if len(on_cpu) > 1 and (batched or len(set(map(_loaded_as, on_cpu))) > 1):
        notes.append(
            "With batches or several models on a CPU, peak memory varies by up to a tenth from run to run. "
            "Compare cache_bytes, or use runner.batch_size=1 and one model."
        )
    return notes


def _uneven_batches(runs: Sequence[SavedRun]) -> list[str]:
    by_model: dict[tuple[str, str], list[SavedRun]] = defaultdict(list)
    for run in runs:
        if run.manifest["settings"]["runner.batch_size"] == "auto" and run.manifest.get("batch_limit"):
            by_model[run.manifest["model"], run.manifest["dtype"]].append(run)
    notes = []
    for (model, _), peers in by_model.items():
        lowest = min(run.manifest["batch_limit"] for run in peers)
        if any(run.largest_batch > lowest for run in peers):
            notes.append(
                f"Memory held some batches of {model} to {lowest}, and others were larger, so their times do not "
                f"compare. To time them alike, use runner.batch_size={lowest}."
            )
    return notes


def _uneven_backends(runs: Sequence[SavedRun]) -> list[str]:
    backends: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        if run.turns:
            backends[run.manifest["model"]].add(run.manifest["backend"])
    return [
        f"{model} ran on the {' and the '.join(sorted(names))} back end, which differ in more than their attention "
        "kernel. The stock one feeds a conversation at a time, so compare them only at runner.batch_size=1."
        for model, names in backends.items()
        if len(names) > 1
    ]


def _uneven_paths(runs: Sequence[SavedRun]) -> list[str]:
    notes, by_default = [], [run for run in runs if run.turns and run.settings["model.kernels"] == "auto"]
    by_default = [run for run in by_default if not run.settings["model.cuda_graphs"]]
    if len(paths := {run.manifest.get("compute_path") or "torch" for run in by_default}) > 1:
        notes.append(
            f"These runs took the compute paths {' and '.join(sorted(paths))}, which differ in speed and memory by "
            "themselves. To measure them alike, add model.kernels=torch."
        )
    kernels = {run.manifest.get("attention") for run in by_default if run.settings["model.attention"] == "auto"}
    if {"native", "eager"} <= kernels:
        notes.append(
            "Some of these runs attended in torch's plain products, and others in a faster native kernel, "
            "so their times do not compare. To time them alike, add model.attention=eager."
        )
    return notes


def _uneven_machines(runs: Sequence[SavedRun]) -> list[str]:
    notes = []
    attempts = [attempt for run in runs if run.turns for attempt in attempts_of(run.manifest)]
    # A sweep over devices differs in its GPU on purpose.
    gpus = {attempt["hardware"]["gpu"] for attempt in attempts} - {None}
    environments = [environment(attempt) for attempt in attempts]
    differing = [
        name
        for name in (environments[0] if environments else ())
        if name not in ("gpu", "platform", "memory_bytes") and len({values.get(name) for values in environments}) > 1
    ]
    if differing or len(gpus) > 1:
        names = ", ".join(differing + ["gpu"] * (len(gpus) > 1))
        notes.append(f"These turns were not all run alike: they differ in {names}. Their times may not compare.")
    if any(attempt.get("workers_on_machine", 1) > 1 for attempt in attempts):
        notes.append("Workers shared a machine, so a run's times depend on what ran beside it.")
    return notes
