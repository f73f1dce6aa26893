"""What a reader must know before comparing a sweep's rows."""

from collections.abc import Sequence

from harness.results.saved import SavedRun
from harness.results.tables import varying_keys


def run_labels(runs: Sequence[SavedRun]) -> list[str]:
    """A short name for each run: its cache, and the settings that set it apart from others with that cache."""
    labels: dict[str, str] = {}
    for cache in {run.manifest["cache"] for run in runs}:
        peers = [run for run in runs if run.manifest["cache"] == cache]
        templates_vary = len({run.manifest["template"] for run in peers}) > 1
        keys = [key for key in varying_keys(peers) if key != "template.name"]
        if "model.name" in keys:
            keys = [key for key in keys if key != "model.revision"]
        labels |= {run.manifest["run_id"]: _label(run, templates_vary, keys) for run in peers}
    return [labels[run.manifest["run_id"]] for run in runs]


def _label(run: SavedRun, with_template: bool, keys: Sequence[str]) -> str:
    words = [run.manifest["cache"]]
    if with_template:
        words.append(f"template={run.manifest['template']}")
    for key in keys:
        if (value := run.manifest["settings"].get(key)) is not None:
            shown = str(value).rstrip("/").rpartition("/")[2] if key.endswith((".name", ".path")) else value
            words.append(f"{'model' if key == 'model.name' else key.rpartition('.')[2]}={shown}")
    return " ".join(words)


def caveats(runs: Sequence[SavedRun]) -> list[str]:
    notes = []
    for run, label in zip(runs, run_labels(runs), strict=True):
        measures = [turn["measures"] for turn in run.turns]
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
        if overflows := sum(turn["finish_reason"] == "overflow" for turn in run.turns):
            notes.append(
                f"{label}: {overflows} of {len(run.turns)} turns overflowed the context. "
                "Its figures cover only what came before, so they do not compare with a run that went on."
            )
        if dropped := max((turn["dropped_turns"] for turn in run.turns), default=0):
            notes.append(f"{label}: up to {dropped} earlier turns were dropped to fit the context.")
        if past := sum(turn["past_context"] for turn in run.turns):
            notes.append(f"{label}: {past} of {len(run.turns)} turns ran past the trained context.")
        if guarded := sum(turn["guarded_tokens"] for turn in measures):
            notes.append(
                f"{label}: the logits of {guarded} tokens held NaN or infinity (see guarded_tokens). "
                "Check the weights, or try a wider model.dtype."
            )
    return notes + _sweep_caveats(runs)


def _sweep_caveats(runs: Sequence[SavedRun]) -> list[str]:
    notes = []
    if any(run.manifest["settings"]["task.kind"] == "score" and run.manifest["dtype"] != "float32" for run in runs):
        notes.append(
            "In 16 bits, rounding can move a perplexity as far as a cache does. Check it with model.dtype=float32."
        )
    on_cpu = [run for run in runs if run.manifest["device"] == "cpu"]
    batched = any((turn["measures"]["batch_size"] or 1) > 1 for run in on_cpu for turn in run.turns)
    if len(on_cpu) > 1 and (batched or len({(run.manifest["model"], run.manifest["dtype"]) for run in on_cpu}) > 1):
        notes.append(
            "With batches or several models on a CPU, peak memory varies by up to a tenth from run to run. "
            "Compare cache_bytes, or use runner.batch_size=1 and one model."
        )
    return notes
