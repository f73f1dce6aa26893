"""The check's steps, in the order in which they run, and the sizes that they run at."""

from dataclasses import dataclass
from typing import Any

STOCK = "generate()"
PERIODIC = ("periodic keydiff", "rkv")
PERIODIC_STEP = "speed of periodic caches"


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    weight_std: float
    window: int | None = None  # of the last layer


@dataclass(frozen=True)
class Size:
    device: str
    proved: Shape
    prompt_tokens: tuple[int, ...]  # of the rows of a proof: below the budget, about to reach it, and far above it
    budget: int
    proof_steps: int
    timed: Shape
    rows: tuple[int, int]  # a few, and many
    contexts: tuple[int, int, int]  # the first is just past the budget, where the sink has the least to gain
    round_steps: int
    rounds: int
    interval: int  # of the periodic caches


FULL = Size(
    device="cuda",
    # Llama-3.1-8B's heads. Its weights are large enough to make attention sharp, so that a wrong key shows.
    proved=Shape(2, 1024, 512, 8, 2, 512, weight_std=0.04, window=200),
    prompt_tokens=(20, 236, 1_500),
    budget=256,
    proof_steps=40,
    timed=Shape(32, 4096, 14_336, 32, 8, 128_256, weight_std=0.02),  # Llama-3.1-8B
    rows=(4, 32),
    contexts=(300, 1_000, 16_000),
    round_steps=32,  # a page, so that each round pays for one new one
    rounds=3,
    interval=128,
)
SMALL = Size(
    device="cpu",
    proved=Shape(2, 128, 32, 4, 2, 512, weight_std=0.11, window=48),
    prompt_tokens=(38, 62),
    budget=40,
    proof_steps=3,
    timed=Shape(1, 64, 32, 2, 1, 128, weight_std=0.02),
    rows=(2, 3),
    contexts=(44, 70, 100),
    round_steps=1,
    rounds=2,
    interval=2,
)


@dataclass(frozen=True)
class Contender:
    cache: str
    kernel: bool = True
    graphs: bool = True

    @property
    def name(self) -> str:
        lacking = [path for path, is_on in (("the kernel", self.kernel), ("graphs", self.graphs)) if not is_on]
        return f"{self.cache} without {' or '.join(lacking)}" if lacking else self.cache


@dataclass(frozen=True)
class Step:
    name: str
    function: str  # as module:name. It takes a `Report`, the size and the arguments
    arguments: tuple[Any, ...] = ()
    runs_alone: bool = False  # in a process that holds no model, and for all the time that is left


def timing_name(rows: int, tokens: int) -> str:
    return f"speed at {rows} x {tokens} tokens"


def steps(size: Size) -> list[Step]:
    """The most telling come first, since the deadline may leave out the rest."""
    few, many = size.rows
    short, middle, long = size.contexts
    full = (Contender("full"), Contender("full", graphs=False))
    by_torch = (Contender("full", kernel=False), Contender("full", kernel=False, graphs=False))
    # The sink takes as many steps as the full cache, so that their texts stay equally long.
    everyone = (Contender(STOCK), *full, *by_torch, Contender("sink"), Contender("sink", graphs=False))

    def timing(rows: int, tokens: int, contenders: tuple[Contender, ...] = everyone, name: str = "") -> Step:
        return Step(name or timing_name(rows, tokens), f"{__package__}.timings:decoding", (rows, tokens, contenders))

    return [
        Step("machine", f"{__package__}.machine:describe"),
        Step("kernel, bfloat16", f"{__package__}.proofs:kernel_against_torch", ("bfloat16",)),
        Step("graphs, bfloat16", f"{__package__}.proofs:graphs_against_plain_steps", ("bfloat16",)),
        Step("stock, the timed model", f"{__package__}.proofs:against_stock", (size.timed, "bfloat16")),
        timing(1, middle),
        timing(many, long, full),  # a card of 80 GB has room for nothing else
        timing(1, long),
        timing(1, short),
        Step("stock, float32", f"{__package__}.proofs:against_stock", (size.proved, "float32")),
        Step("kernel, float32", f"{__package__}.proofs:kernel_against_torch", ("float32",)),
        timing(many, short),
        timing(few, long),
        timing(1, long, tuple(map(Contender, ("full", "h2o", "4 bits"))), "speed of other caches"),
        Step(PERIODIC_STEP, f"{__package__}.timings:periodic", (many // 2, short)),
        Step("tests", f"{__package__}.suite:run_tests", runs_alone=True),
    ]
