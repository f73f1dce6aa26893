"""Warns of sampling keys that the other settings leave without effect."""

from collections.abc import Collection, Iterator

from harness.settings.keys import BEAMS_ONLY, SAMPLING_ONLY
from harness.wording import listed


def unread_warnings(keys: Collection[str], generates: bool = True) -> Iterator[str]:
    """Warns of keys that the user set and that nothing reads."""
    for group, cause, advice in (
        (SAMPLING_ONLY, "nothing is sampled", "To sample, set sampling.temperature above 0."),
        (BEAMS_ONLY, "there is no beam search", "To search, set sampling.num_beams above 1."),
    ):
        unread = sorted(key for key in keys if key in group)
        if unread:
            warning = f"Warning: {listed(unread)} cannot change these results, since {cause}."
            yield f"{warning} {advice}" if generates else warning
