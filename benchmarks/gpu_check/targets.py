"""Sets the timings against the targets for an 8B model in bfloat16 on an H100."""

import statistics
from collections.abc import Mapping
from typing import Any

from benchmarks.gpu_check.plan import PERIODIC, PERIODIC_STEP, STOCK, Size, timing_name

_LEAST_SPEED_UP = 3.0  # over generate(), at one row
_LEAST_PERIODIC_SPEED = 0.87  # over the sink's, so that a step costs at most 1.15 times as much
_MOST_OVER_LIMIT = 1.3  # a step's time, over that of reading its bytes


def targets(size: Size, steps: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each figure is the median of the rounds' ratios. It and `is_met` are None where it was not measured."""
    few, many = size.rows
    short, _, long = size.contexts

    def cases(name: str) -> dict[str, Any]:
        found = steps.get(name, {}).get("cases", {})
        return {title: case for title, case in found.items() if case["status"] == "measured"}

    def speed_up(rows: int, tokens: int, ours: str, other: str, least: float, step: str = "") -> dict[str, Any]:
        timed = cases(step or timing_name(rows, tokens))
        pairs = zip(timed[ours]["step_s"], timed[other]["step_s"], strict=True) if {ours, other} <= set(timed) else ()
        ratios = [other_s / our_s for our_s, other_s in pairs]
        return _target(f"speed of {ours} over {other}", rows, tokens, timed.get(ours), ratios, "at least", least)

    largest = cases(timing_name(many, long)).get("full")
    bandwidth = cases("machine").get("bandwidth")
    over_limit = []
    if largest and bandwidth:
        over_limit = [seconds * bandwidth["bytes_per_s"] / largest["step_bytes"] for seconds in largest["step_s"]]
    one_row = [(1, tokens) for tokens in size.contexts]
    return [
        *(speed_up(*case, "full", STOCK, _LEAST_SPEED_UP) for case in one_row),
        _target(
            "step of full over the bandwidth's limit", many, long, largest, over_limit, "at most", _MOST_OVER_LIMIT
        ),
        *(speed_up(*case, "sink", "full", 1.0) for case in (*one_row, (many, short), (few, long))),
        *(speed_up(many // 2, short, name, "sink", _LEAST_PERIODIC_SPEED, PERIODIC_STEP) for name in PERIODIC),
    ]


def describe_target(target: Mapping[str, Any]) -> str:
    rows, asked = target["rows_that_fit"], target["rows"]
    fewer = "" if rows == asked else f" ({asked} rows did not fit)"
    return (
        f"The {target['what']} at {rows} x {target['tokens']} tokens{fewer} is {target['figure']:.3f} "
        f"({min(target['rounds']):.3f} to {max(target['rounds']):.3f}), "
        f"which {'meets' if target['is_met'] else 'MISSES'} the target of {target['target']}."
    )


def _target(
    what: str, rows: int, tokens: int, timing: Mapping[str, Any] | None, ratios: list[float], side: str, bound: float
) -> dict[str, Any]:
    figure = statistics.median(ratios) if ratios else None
    return {
        "what": what,
        "rows": rows,
        "rows_that_fit": timing["rows"] if timing else None,
        "tokens": tokens,
        "target": f"{side} {bound:g}",
        "figure": figure,
        "rounds": ratios,
        "is_met": None if figure is None else figure >= bound if side == "at least" else figure <= bound,
    }
