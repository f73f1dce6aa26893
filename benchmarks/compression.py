"""Benchmarks of caches that compress a prompt once: what they save, and what a sweep of them shares."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from benchmarks.contest import Result, Worker, interleaved
from benchmarks.setting import SMALL, Setting
from harness.cache import Full, Strategy
from harness.cache.strategies.keydiff import KeyDiff

_CONTEXT_TOKENS = 4096
_NEW_TOKENS = 33
_CONTEXTS = 2
_SWEEP = (
    "cache=snapkv,keydiff,knorm,expected_attention",
    "cache.ratio=0.25,0.5,0.75,0.875",
    "cache.schedule=before_question",
    "prompts=needles",
    "prompts.subset=single",
    "prompts.lengths=[2048]",
    "prompts.depths=[0.5]",
    f"prompts.repeats={_CONTEXTS}",
    f"model.name={SMALL}",
    "model.device=cpu",
    "runner.compare=false",
    "runner.report=false",
)


def allocations(setting: Setting) -> Iterator[Result]:
    """A prompt is compressed in the step after its first token, so that step stands apart from the later ones."""
    _, ids = setting.text_of(_CONTEXT_TOKENS)
    caches: dict[str, Strategy] = {"full": Full()}
    for allocation in ("uniform", "pyramid", "heads", "global"):
        caches[allocation] = KeyDiff(ratio=0.5, schedule="after_prompt", allocation=allocation)
    first_steps: dict[str, list[float]] = defaultdict(list)

    def later_step(name: str) -> float:
        first, *later = ours.call("steps", SMALL, caches[name], 1, ids, _NEW_TOKENS)
        first_steps[name].append(first)
        return float(statistics.mean(later))

    with Worker("ours") as ours:
        contenders = {name: partial(later_step, name) for name in caches}
        interleaved(contenders, 1)
        sizes = {name: [ours.call("allocated", SMALL, cache, 1, ids)] for name, cache in caches.items()}
        steps = interleaved(contenders, setting.quick_rounds)
    for name in list(caches)[1:]:
        work = f"`keydiff` with half of {_CONTEXT_TOKENS:,} tokens removed, `{name}`"
        yield Result(f"{work}: allocated", "`full`", "MB", sizes[name], sizes["full"], "1.67")
        yield Result(
            f"{work}: the step that compresses", "`full`", "ms", first_steps[name][:1], first_steps["full"][:1]
        )
        yield Result(f"{work}: a later step", "`full`", "ms", steps[name], steps["full"], "above 1")


def shared_prefill(setting: Setting) -> Iterator[Result]:
    with Worker("ours") as ours:
        sweep = partial(ours.call, "sweep", setting.scratch)
        sweep(*_SWEEP, "prompts.lengths=[256]")  # imports and compiles
        contenders = {
            "shared": partial(sweep, *_SWEEP),
            "one by one": partial(sweep, *_SWEEP, f"runner.batch_size={_CONTEXTS}"),
        }
        figures = interleaved(contenders, setting.rounds, slow=["one by one"])
    work = f"4 methods at 4 ratios on {_CONTEXTS} contexts of 2,048 tokens"
    yield Result(work, "The cells one by one, with one loading", "s", figures["shared"], figures["one by one"], "5")
