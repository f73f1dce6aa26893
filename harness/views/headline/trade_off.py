"""What one cache saves against its baseline, in memory and in time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from harness.analysis.comparison import AlignedPair
from harness.analysis.labels import with_cache_settings
from harness.analysis.number_formats import (
    interval,
    megabytes,
    percent,
    ratio,
)
from harness.analysis.results import Results
from harness.views.display import (
    Row,
    paragraph,
    run_by_id,
)
from harness.views.headline.phrases import compression_cost, times_as_fast
from harness.wording import with_brackets

_ONLY_COMMON_TURNS = "These figures cover only the turns and tokens that all the compared runs have."


class TradeOff(NamedTuple):
    """One setting against its baseline, over the turns and tokens that all the compared runs have."""

    name: str
    baseline: str
    seeds: Sequence[AlignedPair]
    figures: Row  # its row of the comparison, with the means of its seeds

    @property
    def memory(self) -> str:
        size = self.figures["cache_bytes"]
        baseline_size = self.figures["baseline_cache_bytes"]
        if not (size and baseline_size):  # a server tells none
            return ""
        if size == baseline_size:
            return "saved no cache memory"
        share = percent(abs(1 - size / baseline_size))
        words = f"saved {share} of the cache memory" if size < baseline_size else f"took {share} more cache memory"
        if pd.notna(self.figures["compressed_bytes_ratio"]):
            words += " after compression"
        at_length = f"at {self.figures['longest_tokens']:,} tokens"
        return with_brackets(words, f"{megabytes(size)} MB against {megabytes(baseline_size)} {at_length}")

    @property
    def speed(self) -> str:
        if pd.isna(self.figures["decode_speed_ratio"]):
            return ""
        difference = times_as_fast(self.figures)
        span = interval(self.figures, "decode_speed_ratio", ratio)
        return (
            f"decoded {difference}"
            if difference
            else with_brackets("was not measurably faster or slower", span and f"speed ratio {span}")
        )

    @property
    def savings(self) -> list[str]:
        return list(filter(None, (self.memory, self.speed)))

    def provisos(self, results: Results) -> str:
        has_unseen_cost = self.speed and pd.notna(self.figures["compression_s"])
        return paragraph(
            compression_cost(self.figures["compression_s"]) if has_unseen_cost else "",
            _ONLY_COMMON_TURNS if results.standings.leaves_out_turns else "",
        )


def trade_off(results: Results, run_ids: Sequence[str], beside_kl: bool = False) -> TradeOff:
    """`run_ids` are the seeds of one compared setting. A size `beside_kl` ends with the trained context, as KL does."""
    standings = results.standings
    rows = standings.comparison[standings.comparison["run_id"].isin(run_ids)]
    seeds = [aligned for aligned in standings.aligned_pairs if aligned.pair.run.run_id in run_ids and aligned.turns]
    measure = AlignedPair.decoding_caches_within if beside_kl else AlignedPair.decoding_caches
    size, baseline_size = np.max(list(map(measure, seeds)), axis=0)
    sizes = {"cache_bytes": size, "baseline_cache_bytes": baseline_size, "longest_tokens": _longest(seeds, beside_kl)}
    figures = rows.select_dtypes("float64").mean().to_dict() | sizes
    return TradeOff(in_full(results, run_ids), standings.settings[seeds[0].pair.baseline.run_id], seeds, figures)


def _longest(seeds: Sequence[AlignedPair], beside_kl: bool) -> int:
    """The tokens of the baseline's longest stream. What a cache saves depends on that above all."""
    if beside_kl and any(aligned.tokens.past_context.any() for aligned in seeds):
        return max(int(aligned.within.position.max(initial=0)) for aligned in seeds)
    return max(max(base.tokens.position, default=0) for aligned in seeds for _, base in aligned.turns)


def in_full(results: Results, run_ids: Sequence[str]) -> str:
    """The label with the settings of its cache that the label leaves out, so that a reader can copy them."""
    run_id, *other_seeds = run_ids
    label = results.standings.settings[run_id] if other_seeds else results.labels[run_id]
    return with_cache_settings(label, run_by_id(results, run_id).manifest)
